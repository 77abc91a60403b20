"""The pool of a worker's keepers: starts and reuses them, adopts old ones, and cleans up after dead ones."""

import asyncio
import logging
import os
import secrets
import shutil
import socket
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Protocol

from dibs.link import unix
from dibs.link.channel import Channel
from dibs.model.errors import InvalidError, unexpected
from dibs.model.protocol.worker_messages import (
    CannotRunHere,
    InputTaken,
    Keys,
    Limit,
    Notice,
    Recall,
    Result,
    SendSignal,
    Start,
    StopAttempt,
    WriteInput,
)
from dibs.model.records import AttemptKey, Outcome
from dibs.model.resources import CPU, Amounts
from dibs.model.states import Reason
from dibs.system import background, clock
from dibs.system.home import Home, open_private
from dibs.worker.containers import engines
from dibs.worker.enforce.cpus import Pinning
from dibs.worker.keeper import journal
from dibs.worker.keeper.calls.interpreter_reuse import interpreter_signature
from dibs.worker.keeper.journal import Begun
from dibs.worker.keeper.protocol import (
    Declined,
    Dropped,
    Enter,
    Fetched,
    FromKeeper,
    Measure,
    Measured,
    NeedPickle,
    OverGpuMemory,
    Ready,
    Retire,
    Stalled,
    StopInterpreter,
    ToKeeper,
)
from dibs.worker.pool import attempt_pids, keeper_files, orphans
from dibs.worker.pool.idle_interpreters import IdleInterpreters
from dibs.worker.pool.prefetch_feeder import PrefetchFeeder
from dibs.worker.process.state import WorkerStateMachine
from dibs.worker.users.run_as import RunAs

if TYPE_CHECKING:
    from dibs.worker.enforce.enforcer import Enforcer

log = logging.getLogger(__name__)

_IDLE_MS = 60_000
_MOST_ATTEMPTS = 10_000
"""A keeper is replaced after this many attempts, which limits the size of its journal."""
_REPLY_BYTES_PER_ATTEMPT = 4096
"""A function call's reply is journalled too, so it counts as one more attempt for each 4 KiB of its size."""
_MOST_DEATHS = 3
"""An attempt whose keeper has died this often before it began is not tried here again."""


class AttemptListener(Protocol):
    """Receives what becomes of the pool's attempts. `user` is set if an attached user's keeper ran one."""

    def on_adopted(self, key: AttemptKey, started_at: int, grant: Amounts) -> None:
        """A keeper of an earlier worker is still running an attempt."""

    def on_result(self, result: Result, user: str | None, successor: AttemptKey | None) -> None:
        """An attempt has ended. `successor` was next in its keeper's prefetch queue, and has begun."""

    def on_not_started(self, refusal: Declined | CannotRunHere) -> None:
        """An attempt could not begin, and goes back to the server."""

    def on_input_taken(self, taken: InputTaken) -> None:
        """A keeper has answered a block of its attempt's standard input."""

    def on_prefetch_dropped(self, keys: Iterable[AttemptKey]) -> None:
        """These attempts were in a keeper's prefetch queue, and will not begin there."""

    def on_pickle_needed(self, request: NeedPickle, user: str | None) -> None:
        """A function call waits for a pickle from the file store. The answer is a `Fetched`."""

    def on_measured(self, answer: Measured) -> None:
        """A keeper has answered `Pool.ask_to_measure`."""

    def is_pending(self, key: AttemptKey) -> bool:
        """Whether the server has yet to acknowledge the attempt's result."""


class _KeeperHandle:
    """The pool's record of one keeper, and its connection to that keeper."""

    def __init__(self, keeper_id: str, user: str | None, adopted: bool) -> None:
        self.id = keeper_id
        self.user = user
        """The attached user under whose account the keeper runs, or None for the worker's own account."""
        self.adopted = adopted
        self.pid: int | None = None
        """The keeper's process id, if it is this worker's child."""
        self.root: int | None = None
        """The keeper's process id, whoever started it, once the keeper has greeted this worker."""
        self.container_root: tuple[int, AttemptKey] | None = None
        """The first process of the last Docker container that the keeper named, and its attempt."""
        self.is_recent = False
        """Whether the keeper is known to be newer than 0.1.0, whose keepers die of an unknown message."""
        self.measuring = False
        self.channel: Channel[FromKeeper] | None = None
        self.key: AttemptKey | None = None
        """The attempt that the keeper is running."""
        self.prefetch = PrefetchFeeder()
        self.pinning = Pinning()
        """The CPUs of the keeper's last attempt. They are taken while that or its interpreter lasts."""
        self.attempts = 0
        self.has_tunnels = not adopted
        self.idle_since = self.busy_since = self.grace_ms = 0
        self.stall: int | None = None
        """The errno that keeps the attempt's output from being stored."""
        self.unacknowledged: list[AttemptKey] = []
        self.known = asyncio.Event()
        """Set once the listener has been told of every attempt that the keeper holds."""

    def send(self, orders: list[ToKeeper]) -> None:
        if self.channel:
            self.channel.send(orders)


class Pool:
    """Hands attempts to keepers, and passes what the keepers report on to an `AttemptListener`."""

    def __init__(
        self,
        home: Home,
        state: WorkerStateMachine,
        run_as: RunAs,
        listener: AttemptListener,
        enforcer: "Enforcer | None",
    ) -> None:
        self._home = home
        self._state = state
        self._listener = listener
        self._run_as = run_as
        self._enforcer = enforcer
        self._keepers: dict[str, _KeeperHandle] = {}
        self._busy: dict[AttemptKey, _KeeperHandle] = {}
        self._idle: list[_KeeperHandle] = []
        self._interpreters = IdleInterpreters[_KeeperHandle](state.free)
        self._held: dict[_KeeperHandle, list[ToKeeper]] = {}
        """Launches that wait for interpreters to stop, each followed by any later orders for its keeper."""
        self._deaths: Counter[AttemptKey] = Counter()
        self.declined_at: int | None = None
        os.makedirs(home.keepers, 0o700, exist_ok=True)
        self.incarnation, self._rebooted = keeper_files.incarnation(home)

    def _path(self, keeper: _KeeperHandle, kind: str) -> str:
        return self._home.keeper_file(keeper.id, kind)

    async def adopt(self) -> None:
        """Learns what the keepers of earlier workers hold, whether they are alive or not."""
        for name in sorted(os.listdir(self._home.keepers)):
            keeper_id, _, kind = name.partition(".")
            if kind == "journal":
                keeper = self._keepers[keeper_id] = _KeeperHandle(
                    keeper_id, keeper_files.given(self._home, keeper_id)[0], True
                )
                try:
                    self._connect(keeper, unix.connect(self._path(keeper, "sock")))
                except OSError:
                    self._on_keeper_closed(keeper)
        for keeper in list(self._keepers.values()):
            await keeper.known.wait()

    def send(
        self,
        orders: Iterable[
            Start
            | StopAttempt
            | OverGpuMemory
            | Limit
            | Keys
            | Notice
            | SendSignal
            | WriteInput
            | Recall
            | Fetched
        ],
    ) -> None:
        """Passes each order to the keeper that it concerns. A `Start` gets an idle or a new keeper."""
        for order in orders:
            if isinstance(order, Start):
                try:
                    self._start(order)
                except Exception as error:
                    log.exception("cannot start a task of job %d", order.key[0], extra={"job": order.key[0]})
                    if keeper := self._busy.get(order.key):
                        self._interpreters.attempt_ended(keeper, None)
                        self._free(keeper)
                    self._listener.on_not_started(CannotRunHere(order.key, unexpected(error)))
            elif isinstance(order, Recall):
                for handle in [keeper for keeper in self._keepers.values() if keeper.prefetch.keys]:
                    self._send_to(handle, order)
            elif (keeper := self._busy.get(order.key)) and (
                keeper.is_recent or not isinstance(order, Notice | SendSignal | OverGpuMemory)
            ):
                self._send_to(keeper, order)

    def enter(self, key: AttemptKey, tunnel: socket.socket) -> bool:
        """Hands a tunnel to an attempt's keeper. Returns False if the keeper is not ready for it yet."""
        if (keeper := self._busy.get(key)) is None or keeper.key != key or keeper in self._held:
            return False
        if not keeper.has_tunnels:
            raise InvalidError("it was started by dibs 0.1.0, before its worker was upgraded")
        return keeper.channel is not None and keeper.channel.send_with_fd(Enter(key), tunnel.fileno())

    def _send_to(self, keeper: _KeeperHandle, order: ToKeeper) -> None:
        if keeper in self._held:
            self._held[keeper].append(order)
        else:
            keeper.send([order])

    def _start(self, start: Start) -> None:
        user = start.user if self._run_as.is_attached(start.user) else None
        try:
            if isinstance(launch := self._run_as.launch(start), CannotRunHere):
                self._listener.on_not_started(launch)
                return
            if self._enforcer:
                self._enforcer.confine(launch)
            signature = interpreter_signature(launch)
            if not (reused := self._take_idle(user, signature) if signature else None):
                self._stop_interpreters(self._interpreters.to_evict())
            keeper = reused or self._take_idle(user, None) or self._spawn(user)
            if user:
                keeper_files.note_given(self._home, keeper.id, user, start.key)
        except OSError as error:
            self._decline(start.key, f"it cannot start a keeper: {error.strerror}", user)
            return
        assert keeper.channel
        if self._enforcer and not reused:
            keeper.pinning = self._enforcer.pinning(start, self._taken_cpus())
        launch.cpus = keeper.pinning.cpus
        keeper.key, keeper.prefetch, self._busy[start.key] = start.key, PrefetchFeeder(launch), keeper
        keeper.attempts, keeper.busy_since = keeper.attempts + 1, clock.steady() - start.prepared_ms
        keeper.grace_ms = start.grace_ms
        last = keeper.attempts >= _MOST_ATTEMPTS
        stays = signature and self._interpreters.begin_call(
            keeper, signature, start.grant, user is None, last
        )
        launch.last_call, launch.hears_stalls = not stays, True
        if not reused and self._interpreters.block_launches():
            self._held[keeper] = []
        self._send_to(keeper, launch)

    def _taken_cpus(self) -> list[Pinning]:
        return [one.pinning for one in self._keepers.values() if one.key or self._interpreters.signature(one)]

    def _stop_interpreters(self, keepers: list[_KeeperHandle]) -> None:
        for keeper in keepers:
            self._interpreters.mark_stopping(keeper)
            keeper.send([StopInterpreter()])

    def _on_interpreter_stopped(self, keeper: _KeeperHandle) -> None:
        self._interpreters.mark_stopped(keeper)
        self._release_held_launches()

    def _release_held_launches(self) -> None:
        if self._held and not self._interpreters.block_launches():
            while self._held:
                keeper, orders = self._held.popitem()
                keeper.send(orders)

    def _take_idle(self, user: str | None, signature: object) -> _KeeperHandle | None:
        """Takes an idle keeper whose interpreter has this signature, or for None one with no interpreter."""
        for keeper in reversed(self._idle):
            if keeper.user == user and self._interpreters.signature(keeper) == signature:
                self._idle.remove(keeper)
                return keeper
        return None

    def _spawn(self, user: str | None) -> _KeeperHandle:
        keeper = _KeeperHandle(secrets.token_hex(8), user, adopted=False)
        try:
            # The socket listens before its keeper exists, so no worker can take a starting keeper for dead.
            with (
                open(self._path(keeper, "journal"), "wb", opener=open_private) as file,
                unix.listen(self._path(keeper, "sock")) as listener,
            ):
                connection = unix.connect(self._path(keeper, "sock"))
                if user:
                    self._run_as.spawn_keeper(user, keeper.id, listener.fileno(), file.fileno())
                else:
                    keeper.pid = keeper_files.spawn(self._home, keeper.id, listener.fileno(), file.fileno())
        except Exception:
            self._remove_files(keeper)
            raise
        self._keepers[keeper.id] = keeper
        keeper.known.set()
        self._connect(keeper, connection)
        return keeper

    def _connect(self, keeper: _KeeperHandle, connection: socket.socket) -> None:
        channel = keeper.channel = Channel[FromKeeper](
            FromKeeper,
            lambda message: self._on_message(keeper, message),
            lambda: self._on_keeper_closed(keeper),
        )
        connecting = asyncio.get_running_loop().create_unix_connection(lambda: channel, sock=connection)
        background.start("connecting to a keeper", connecting)

    def _on_message(self, keeper: _KeeperHandle, message: FromKeeper) -> None:
        if isinstance(message, Ready):
            keeper.has_tunnels = message.has_tunnels
            keeper.root = attempt_pids.checked_root(message.pid, keeper.user)
            keeper.is_recent = bool(message.pid)
            if not keeper.known.is_set():
                self._read_journal(keeper, message)
                keeper.known.set()
        elif isinstance(message, StopInterpreter):
            self._on_interpreter_stopped(keeper)
        elif isinstance(message, NeedPickle):
            if message.key == keeper.key:
                self._listener.on_pickle_needed(message, keeper.user)
        elif isinstance(message, Measured):
            self._on_measured(keeper, message)
        elif isinstance(message, InputTaken):
            if message.key == keeper.key:
                self._listener.on_input_taken(message)
        elif isinstance(message, Stalled):
            keeper.stall = message.error
        elif isinstance(message, Dropped):
            self._drop_prefetch(keeper)
        elif message.key == keeper.key and isinstance(message, Result) and keeper.prefetch.keys:
            self._advance_prefetch(keeper, message)
            self._refill_prefetch(keeper, message)
        elif message.key == keeper.key:
            self._interpreters.attempt_ended(keeper, message if isinstance(message, Result) else None)
            self._free(keeper)
            if isinstance(message, Declined):
                self._decline(message.key, message.reason, keeper.user)
            elif isinstance(message, CannotRunHere):
                self._listener.on_not_started(message)
            else:
                self._report_result(keeper, message)
                self._refill_prefetch(keeper, message)

    def runs(self, key: AttemptKey) -> bool:
        return key in self._busy and self._busy[key].key == key

    def ask_to_measure(self, key: AttemptKey) -> bool:
        """Asks a running attempt's keeper for a `Measured`, unless it is too old or still owes one."""
        keeper = self._busy[key]
        if asked := keeper.is_recent and not keeper.measuring and keeper not in self._held:
            keeper.measuring = True
            keeper.send([Measure(key)])
        return asked

    def _on_measured(self, keeper: _KeeperHandle, answer: Measured) -> None:
        keeper.measuring = False
        if answer.key != keeper.key:
            return
        if answer.container_pid and (root := attempt_pids.checked_root(answer.container_pid, keeper.user)):
            keeper.container_root = root, answer.key
        self._listener.on_measured(answer)

    def _refill_prefetch(self, keeper: _KeeperHandle, last: Result) -> None:
        """Sends a busy keeper more tasks for its prefetch queue.

        An attached user's keeper gets none, because it could report that it had dropped an attempt and still
        run it.
        """
        if not keeper.key or keeper.user or keeper.attempts >= _MOST_ATTEMPTS:
            return
        if more := keeper.prefetch.more(keeper.key, last, self._take_from_window):
            self._send_to(keeper, more)
            keeper.attempts += len(more.launches)
            self._busy.update((launch.start.key, keeper) for launch in more.launches)

    def _take_from_window(self, like: Start, most: int) -> tuple[int, list[Start]]:
        return self._state.take_for_prefetch(like, most, clock.now())

    def _advance_prefetch(self, keeper: _KeeperHandle, result: Result) -> None:
        del self._busy[result.key]
        keeper.key = keeper.prefetch.keys.popleft()
        self._report_result(keeper, result, keeper.key)

    def _drop_prefetch(self, keeper: _KeeperHandle) -> None:
        for key in keeper.prefetch.keys:
            del self._busy[key]
        self._listener.on_prefetch_dropped(keeper.prefetch.keys)
        keeper.prefetch.keys.clear()

    def _read_journal(self, keeper: _KeeperHandle, ready: Ready) -> None:
        contents = journal.read(self._path(keeper, "journal"))
        if contents.unfinished and ready.idle:
            contents.give_up(contents.unfinished)
        if not (contents.whole or keeper.user or self._rebooted):
            # The server then counts what is missing as lost, and not as never started.
            log.warning("the journal of keeper %s is damaged", keeper.id)
            self.incarnation = keeper_files.new_incarnation(self._home)
        results = contents.results | {result.key: result for result in ready.unwritten}
        if keeper.user:
            _, given = keeper_files.given(self._home, keeper.id)
            results = {key: result for key, result in results.items() if key in given}
            if contents.unfinished and contents.unfinished.key not in given:
                contents.unfinished = None
        for result in results.values():
            self._report_result(keeper, result)
        if (begun := contents.unfinished) and begun.key not in results:
            keeper.key, keeper.grace_ms, self._busy[begun.key] = begun.key, begun.grace_ms, keeper
            keeper.root = keeper.root or attempt_pids.checked_root(begun.keeper_pid, keeper.user)
            keeper.pinning = Pinning(begun.cpus, dict(begun.grant).get(CPU, 0))
            self._listener.on_adopted(begun.key, begun.at, begun.grant)

    def _free(self, keeper: _KeeperHandle) -> None:
        assert keeper.key
        del self._busy[keeper.key]
        keeper.key, keeper.idle_since, keeper.stall = None, clock.steady(), None
        if (
            not keeper.adopted
            and keeper.channel
            and (self._interpreters.signature(keeper) or keeper.attempts < _MOST_ATTEMPTS)
        ):
            self._idle.append(keeper)

    def _report_result(
        self, keeper: _KeeperHandle, result: Result, successor: AttemptKey | None = None
    ) -> None:
        keeper.unacknowledged.append(result.key)
        if keeper.user:  # The user is charged by this time, so their own keeper is not trusted with it.
            result.ran_ms = None if keeper.adopted else clock.steady() - keeper.busy_since
        keeper.attempts += len(result.reply.data) // _REPLY_BYTES_PER_ATTEMPT if result.reply else 0
        self._listener.on_result(result, keeper.user, successor)

    def _decline(self, key: AttemptKey, reason: str, user: str | None) -> None:
        if user:  # One user's problem must not pause the worker for everyone.
            self._listener.on_not_started(CannotRunHere(key, f"under {user}'s own account, {reason}"))
            return
        self.declined_at = clock.steady()
        self._listener.on_not_started(Declined(key, reason))

    def _on_keeper_closed(self, keeper: _KeeperHandle) -> None:
        """Handles a keeper that has died. Its journal shows how far its attempts got."""
        keeper.channel = None
        if keeper in self._idle:
            self._idle.remove(keeper)
        if not keeper.known.is_set():
            self._read_journal(keeper, Ready([]))
        if keeper.key:
            contents = journal.read(self._path(keeper, "journal"))
            prefetched = keeper.prefetch.keys
            while prefetched and keeper.key in contents.results and contents.has(prefetched[0]):
                self._advance_prefetch(keeper, contents.results[keeper.key])
            self._drop_prefetch(keeper)
            key = keeper.key
            if contents.unfinished and contents.unfinished.key == key:
                # Its attempt holds the capacity until its processes have been killed.
                self._interpreters.forget(keeper)
                self._release_held_launches()
                begun = contents.unfinished
                background.keep_running(
                    "killing a dead keeper's job", lambda: self._clean_up_attempt(keeper, begun)
                )
                return
            self._interpreters.mark_stopping(keeper)  # It may have died just as it was given a call.
            self._free(keeper)
            if key in contents.results:
                self._report_result(keeper, contents.results[key])
            else:
                self._on_death_before_start(key, keeper.user)
        self._interpreters.mark_stopping(keeper)
        if self._interpreters.is_stopping(keeper):
            background.keep_running(
                "killing a dead keeper's interpreter", lambda: self._clean_up_interpreter(keeper)
            )
        keeper.known.set()

    def _on_death_before_start(self, key: AttemptKey, user: str | None) -> None:
        cause = "a keeper died before it could begin; see the worker's log"
        self._deaths[key] += 1
        if self._deaths[key] < _MOST_DEATHS:
            self._decline(key, cause, user)
        else:
            del self._deaths[key]
            self._listener.on_not_started(CannotRunHere(key, cause, machine_fault=not user))

    async def _clean_up_interpreter(self, keeper: _KeeperHandle) -> None:
        """Kills what a dead keeper's function calls started. The idle interpreter itself exits unasked."""
        if not keeper.user:
            await orphans.kill(keeper.id, keeper.pid, self._pids)
        else:
            await self._run_as.kill_orphans(keeper.user, keeper.id, None, lambda: True)
        self._on_interpreter_stopped(keeper)

    async def _clean_up_attempt(self, keeper: _KeeperHandle, begun: Begun) -> None:
        """Kills the processes of an attempt whose keeper has died, and then reports the attempt as lost."""
        before_reboot = self._rebooted and keeper.adopted
        if keeper.user and not before_reboot:
            session = begun.keeper_pid
            keeper.known.set()  # The wait may last until the user attaches again.
            await self._run_as.kill_orphans(
                keeper.user, keeper.id, session, lambda: orphans.session_is_empty(session)
            )
        elif not before_reboot:
            await orphans.kill(keeper.id, begun.keeper_pid or None, self._pids)
        if begun.container and not keeper.user:
            await asyncio.to_thread(engines.remove, *begun.container)
            await asyncio.to_thread(shutil.rmtree, begun.container_home or "", ignore_errors=True)
        self._free(keeper)
        detail = "its machine restarted" if before_reboot else "its keeper died"
        self._report_result(
            keeper, Result(begun.key, begun.at, Outcome(clock.now(), Reason.LOST, detail=detail))
        )
        keeper.known.set()

    def _pids(self) -> set[int]:
        return {keeper.pid for keeper in self._keepers.values() if keeper.pid and keeper.channel}

    @property
    def busy(self) -> bool:
        return bool(self._busy)

    @property
    def longest_grace_ms(self) -> int:
        return max((keeper.grace_ms for keeper in self._busy.values()), default=0)

    @property
    def stalled(self) -> tuple[tuple[AttemptKey, str], ...]:
        busy = self._busy.items()
        return tuple((key, os.strerror(one.stall % 256)) for key, one in busy if one.stall and one.key == key)

    def idle_grants(self) -> list[Amounts]:
        """Lists the resources that interpreters occupy between function calls."""
        return self._interpreters.grants()

    def process_roots(self) -> attempt_pids.Roots:
        """Lists the processes from which attempts' processes descend, for `attempt_pids.attempts_of`."""
        living = [keeper for keeper in self._keepers.values() if keeper.channel]
        containers = (one.container_root for one in living if one.container_root)
        return {root: key for root, key in containers if key in self._busy} | {
            root: keeper.key for keeper in living if (root := keeper.pid or keeper.root)
        }

    def user_of(self, key: AttemptKey) -> str | None:
        return self._busy[key].user if key in self._busy else None

    def tidy(self) -> None:
        """Retires keepers that are of no more use, and deletes the journals that nobody needs."""
        orphans.reap()
        self._stop_interpreters(self._interpreters.idle_too_long())
        for keeper in self._interpreters.stopping_too_long():
            self._on_interpreter_stopped(keeper)
        self._idle = [keeper for keeper in self._idle if clock.steady() - keeper.idle_since < _IDLE_MS]
        for keeper in list(self._keepers.values()):
            keeper.unacknowledged = [key for key in keeper.unacknowledged if self._listener.is_pending(key)]
            if not (keeper.key or keeper.unacknowledged or keeper in self._idle):
                keeper.send([Retire()])
                self._interpreters.forget(keeper)
                self._release_held_launches()
                self._remove_files(keeper)
                del self._keepers[keeper.id]

    def shut_down(self) -> None:
        """Retires the idle keepers. The busy ones run their attempts to the end."""
        self._idle.clear()
        self.tidy()

    def _remove_files(self, keeper: _KeeperHandle) -> None:
        for kind in keeper_files.KINDS:
            with suppress(FileNotFoundError):
                os.unlink(self._path(keeper, kind))
