"""The worker's link to the server: runs its session over a transport, and decides when to send reports."""

import asyncio
import logging
import secrets
from collections.abc import Iterable
from typing import Protocol

from dibs.config.settings import WorkerSettings
from dibs.model.protocol.packets import Answer, FromServer, LogsGrew, Question
from dibs.model.protocol.samples import Samples
from dibs.model.protocol.worker_messages import Goodbye, Hello, UnknownAttempts
from dibs.model.records import AttemptKey
from dibs.system import background, clock
from dibs.system.home import Home
from dibs.worker.connection.session import WorkerSession
from dibs.worker.connection.transport import SocketTransport, Transport
from dibs.worker.process.state import KeeperOrder, WorkerStateMachine

log = logging.getLogger(__name__)

_BATCH_S = 0.04
"""How long a report may wait while the prefetch window is well stocked. Fewer reports mean fewer commits."""


class LinkListener(Protocol):
    """The methods that a `ServerLink` calls on the rest of the worker."""

    def hello(self) -> Hello:
        """Describes the machine and all its attempts, for the first message of a session."""

    def route(self, orders: Iterable[KeeperOrder]) -> None:
        """Carries out the orders that the state machine returned for a message from the server."""

    async def answer(self, question: Question) -> Answer:
        """Answers a question from the server, such as a request for part of a log."""


class ServerLink:
    """Feeds the server's messages to the state machine, and sends the state machine's reports back."""

    def __init__(
        self,
        home: Home,
        settings: WorkerSettings,
        state: WorkerStateMachine,
        listener: LinkListener,
        failure_delay_ms: int,
    ) -> None:
        """A failed attempt is reported only after `failure_delay_ms`, in case the worker is being killed."""
        self._name = settings.name
        self._state = state
        self._listener = listener
        self._failure_delay_ms = failure_delay_ms
        self._loop = asyncio.get_running_loop()
        self._session = WorkerSession(secrets.randbits(62), listener.hello, state.disconnected)
        self._transport = self._make_transport(home, settings.token)
        self._started = self._said_goodbye = False
        self._report_timer: asyncio.TimerHandle | None = None
        self._heartbeat_timer: asyncio.TimerHandle | None = None
        self.joined = asyncio.Event()
        """Set when the server first accepts this worker."""

    def _make_transport(self, home: Home, token: str | None) -> Transport:
        if token is None:
            return SocketTransport(home, self._on_packet)
        from dibs.worker.connection.nats_transport import NatsTransport

        return NatsTransport(home, token, self._on_packet)

    @property
    def connected(self) -> bool:
        return self._session.confirmed

    @property
    def takes_samples(self) -> bool:
        return self.connected and self._session.takes_samples

    @property
    def refused(self) -> bool:
        """Whether the server has refused this worker for a reason that will not pass."""
        return self._session.refusal is not None and self._session.refusal.final

    @property
    def problem(self) -> str:
        """Why the worker is not connected, in words for an error message."""
        refusal = self._session.refusal
        return refusal.reason if refusal else self._transport.problem or "the server does not answer"

    @property
    def own_address(self) -> str:
        """This machine's address on the route to the server."""
        return self._transport.address

    async def run(self, incarnation: str) -> None:
        """Stays connected until cancelled. Raises NotAllowedError if the site revokes this worker."""
        self._session.incarnation, self._started = incarnation, True
        await self._transport.run(self.open_session)

    def open_session(self) -> None:
        """Opens a new session, whose Hello tells the server everything about this worker again."""
        if self._started:
            self._session.restart(clock.steady())
            self._transmit()

    def schedule_report(self) -> None:
        """Arranges to send whatever the state machine has yet to report. Call it after each change."""
        if self._state.report_can_wait:
            self._report_timer = self._report_timer or self._loop.call_later(_BATCH_S, self._report)
        elif self._state.has_report:
            self._loop.call_soon(self._report)

    def send_logs_grew(self, keys: list[AttemptKey]) -> None:
        self._transport.send(LogsGrew(keys))

    def send_samples(self, samples: Samples) -> None:
        if self.takes_samples:
            self._transport.send(samples)

    async def say_goodbye(self, report: bool) -> None:
        """Tells the server that the worker is stopping, after a last report if `report` is true."""
        if report:
            self._report()
        self._session.send([Goodbye()], clock.steady())
        self._transmit()
        self._said_goodbye = True
        await self._transport.flush()

    def _on_packet(self, packet: FromServer) -> None:
        if self._said_goodbye:
            return
        if isinstance(packet, Question):
            background.start("answering the server", self._answer(packet))
            return
        was_refused, was_confirmed = self._session.refusal, self._session.confirmed
        for order in self._session.receive(packet, clock.steady()):
            if isinstance(order, UnknownAttempts):
                log.error(
                    "the server ignored results of attempts that it does not have here: %s",
                    order.keys[:10],
                )
            else:
                self._listener.route(self._state.apply(order, clock.now()))
        if self._session.refusal and not was_refused:
            log.error("the server refused this worker: %s", self._session.refusal.reason)
        if self._session.confirmed and not was_confirmed:
            log.info("joined as %s", self._name)  # `dibs.cli.admin.boot.waiting` looks for these words.
            self.joined.set()
        self._transmit()
        self.schedule_report()

    async def _answer(self, question: Question) -> None:
        self._transport.send(await self._listener.answer(question))

    def _report(self) -> None:
        if self._report_timer:
            self._report_timer.cancel()
            self._report_timer = None
        if self._failure_delay_ms and any(
            result.outcome.reason and 0 <= clock.now() - result.outcome.ended_at < self._failure_delay_ms
            for result in self._state.results.values()
        ):
            self._report_timer = self._loop.call_later(_BATCH_S, self._report)
        elif self._session.session and (report := self._state.take_report(clock.now())):
            self._session.send([report], clock.steady())
            self._transmit()

    def _transmit(self) -> None:
        """Sends the session's pending packets, and sets the timer for its next heartbeat or Connect."""
        for packet in self._session.take_packets(clock.steady()):
            self._transport.send(packet)
        due_s = self._loop.time() + max(1, self._session.next_due - clock.steady()) / 1000
        if self._heartbeat_timer is None or due_s < self._heartbeat_timer.when() - 0.01:
            if self._heartbeat_timer:
                self._heartbeat_timer.cancel()
            self._heartbeat_timer = self._loop.call_at(due_s, self._on_heartbeat_timer)

    def _on_heartbeat_timer(self) -> None:
        self._heartbeat_timer = None
        self._transmit()
