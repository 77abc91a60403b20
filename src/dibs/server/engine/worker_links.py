"""Sends packets to workers: to the built-in worker on its Unix socket, and to the rest on NATS."""

import asyncio
import secrets
from typing import TYPE_CHECKING

from dibs.link.channel import Channel
from dibs.model.protocol.packets import (
    Answer,
    Forget,
    FromServer,
    FromWorker,
    ListKept,
    OpenTunnel,
    Probe,
    Question,
    ReadLog,
)
from dibs.model.protocol.worker_messages import WriteInput
from dibs.server.api.token_cache import TokenCache
from dibs.server.engine.sessions import Sessions

if TYPE_CHECKING:
    from dibs.link.nats import Bus

_ANSWER_TIMEOUT_S = 5.0


class WorkerLinks:
    """The connections to workers. `WorkerListener` opens them, and reads what comes in."""

    def __init__(self, built_in: str, token_cache: TokenCache) -> None:
        self.built_in = built_in
        self._token_cache = token_cache
        self.channel: Channel[FromWorker] | None = None
        self.bus: Bus[FromWorker] | None = None

    def transmit(self, worker: str, packet: FromServer) -> None:
        if self.channel and worker == self.built_in:
            self.channel.send([packet])
        elif self.bus and (token := self._token_cache.workers.get(worker)):
            self.bus.send_to_worker(token.id, packet)


class WorkerQuestions:
    """Sends workers questions that need no commit, such as for a part of a log, and awaits the answers."""

    def __init__(self, links: WorkerLinks, sessions: Sessions) -> None:
        self._links = links
        self._sessions = sessions
        self._asked: dict[tuple[str, int], asyncio.Future[Answer]] = {}

    async def ask(
        self, worker: str, about: ReadLog | ListKept | Forget | Probe | WriteInput | OpenTunnel
    ) -> Answer | None:
        """Returns the worker's answer, or None if it is offline or does not answer in time."""
        if worker not in self._sessions.open:
            return None
        question = Question(secrets.randbits(62), about)
        future = self._asked[worker, question.id] = asyncio.Future[Answer]()
        self._links.transmit(worker, question)
        try:
            return await asyncio.wait_for(future, _ANSWER_TIMEOUT_S)
        except TimeoutError:
            return None
        finally:
            del self._asked[worker, question.id]

    def on_answer(self, worker: str, answer: Answer) -> None:
        if (future := self._asked.get((worker, answer.id))) and not future.done():
            future.set_result(answer)
