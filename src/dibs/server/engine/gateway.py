"""The commit loop's side of its dealings with workers: it holds orders back until their commit is done."""

import logging
from collections.abc import Callable, Iterable
from typing import Protocol

from dibs.config.settings import Settings
from dibs.core.events import Dispatch, Joined, Order, Reported
from dibs.core.view import Worker
from dibs.model.access.tokens import JOB_TOKEN_VARIABLE
from dibs.model.errors import unexpected
from dibs.model.protocol.packets import Connect, Up, mismatch
from dibs.model.protocol.worker_messages import Ack, CannotRunHere, Start, ToWorker, UnknownAttempts
from dibs.model.records import AttemptKey
from dibs.server.engine.sessions import Outgoing, Sessions, WorkerEvent
from dibs.server.engine.start_message import input_is_spent, launch, too_old
from dibs.store.store import Store

log = logging.getLogger(__name__)


class PacketSender(Protocol):
    @property
    def built_in(self) -> str | None:
        """The name of the worker on the server's own machine."""

    def transmit(self, worker: str, packet: Outgoing) -> None:
        """Sends a packet, which may be lost."""


class WorkerGateway:
    """Turns workers' packets into events, and the scheduler's orders into packets."""

    def __init__(
        self,
        store: Store,
        sessions: Sessions,
        sender: PacketSender,
        steady: Callable[[], int],
        settings: Callable[[], Settings],
    ) -> None:
        self._store = store
        self.sessions = sessions
        self.built_in = sender.built_in
        self.job_token: Callable[[AttemptKey, str, bool], str] | None = None
        """Makes the token of an attempt, given its user and whether it runs on the built-in worker."""
        self._sender = sender
        self._steady = steady
        self._settings = settings
        self._orders: dict[str, list[Order | Ack | UnknownAttempts]] = {}

    def receive(self, name: str, packet: Connect | Up, known: Worker | None) -> list[WorkerEvent]:
        """Gives the events that a packet holds. `known` is the scheduler's record of the worker, if any."""
        if (
            isinstance(packet, Connect)
            and (reason := mismatch(packet.protocol))
            and known
            and known.machine.incarnation == packet.incarnation
        ):
            self.sessions.await_upgrade(name, reason, self._steady())
        return self.sessions.receive(name, packet, self._steady())

    def send(self, worker: str, message: ToWorker) -> None:
        """Sends at once a message that depends on no commit, such as the keys typed into a shell."""
        self.sessions.send(worker, [message], self._steady())
        self.flush()

    def dismiss(self, worker: str) -> None:
        """Ends a worker's session, and ignores what it has already sent. Call it inside a step."""
        self.sessions.forget(worker)

    def restart(self, workers: Iterable[str]) -> None:
        """Ends every session, so that each worker opens a new one and says again what it holds."""
        self.sessions.restart(workers, self._steady())
        self.flush()

    def flush(self) -> None:
        for worker, packet in self.sessions.take_packets():
            self._sender.transmit(worker, packet)

    def begin_batch(self) -> None:
        self._orders = {}

    def acknowledge(self, name: str, event: Joined | Reported, known: Worker | None) -> None:
        """Prepares the answer to a report. Call it before the scheduler forgets the attempts that ended."""
        if isinstance(event, Joined):
            self._orders[name] = []  # Orders for its last session must not reach the new one.
        if results := [result.key for result in event.report.results]:
            orders = self._orders.setdefault(name, [])
            unknown = [key for key in results if not (known and known.held(key))]
            if unknown and isinstance(event, Reported):
                orders.append(UnknownAttempts(unknown))
            orders.append(Ack(results))

    def hold(self, orders: Iterable[tuple[str, Order]]) -> None:
        for worker, order in orders:
            self._orders.setdefault(worker, []).append(order)

    def deliver(self) -> list[tuple[str, CannotRunHere]]:
        """Sends the orders of a batch that has been committed. Gives the starts that could not be sent."""
        now, unsent = self._steady(), list[tuple[str, CannotRunHere]]()
        for worker, orders in self._orders.items():
            messages: list[ToWorker] = []
            for order in orders:
                message = self._start(worker, order) if isinstance(order, Dispatch) else order
                if isinstance(message, CannotRunHere):
                    unsent.append((worker, message))
                else:
                    messages.append(message)
            self.sessions.send(worker, messages, now)
        self.flush()
        return unsent

    def _start(self, worker: str, dispatch: Dispatch) -> Start | CannotRunHere:
        key, session = dispatch.attempt.key, self.sessions.open.get(worker)
        try:
            start = launch(dispatch, self._store, worker == self.built_in)
            start.max_log_bytes = self._settings().max_log_bytes
            is_command = not (start.call or (start.files and start.files.action))
            if self.job_token and is_command and JOB_TOKEN_VARIABLE not in start.variables:
                start.variables[JOB_TOKEN_VARIABLE] = self.job_token(key, start.user, worker == self.built_in)
            if not (cause := input_is_spent(start) or (session and too_old(start, worker, session.version))):
                return start
        except Exception as error:
            self._store.raise_if_own(error)
            log.exception("cannot start a task of job %d", key[0], extra={"job": key[0]})
            cause = unexpected(error)
        return CannotRunHere(key, cause)
