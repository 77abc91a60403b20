"""The pool of a worker's keepers: gives each attempt to one, reuses them, and adopts those of old workers."""

import logging
import os
import secrets
import socket
from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING

from msgspec.structs import replace

from dibs.link import unix
from dibs.model.errors import InvalidError, unexpected
from dibs.model.protocol.worker_messages import (
    CannotRunHere,
    InputTaken,
    Notice,
    PauseState,
    Recall,
    Result,
    SendSignal,
    Start,
)
from dibs.model.records import AttemptKey, Outcome
from dibs.model.resources import CPU, Amounts
from dibs.model.states import Reason
from dibs.system import background, clock
from dibs.system.home import Home
from dibs.worker.enforce.cpus import Pinning
from dibs.worker.keeper import journal
from dibs.worker.keeper.calls.interpreter_reuse import interpreter_signature
from dibs.worker.keeper.journal import Begun
from dibs.worker.keeper.protocol import (
    AttemptOrder,
    ChangePause,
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
from dibs.worker.pool.keeper_handle import KeeperHandle
from dibs.worker.pool.leftovers import Leftovers
from dibs.worker.pool.listener import AttemptListener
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
        self._keepers: dict[str, KeeperHandle] = {}
        self._busy: dict[AttemptKey, KeeperHandle] = {}
        self._idle: list[KeeperHandle] = []
        self._interpreters = IdleInterpreters[KeeperHandle](state.free)
        self._held: dict[KeeperHandle, list[ToKeeper]] = {}
        """Launches that wait for interpreters to stop, each followed by any later orders for its keeper."""
        self._leftovers = Leftovers(run_as, self._pids)
        self._deaths: Counter[AttemptKey] = Counter()
        self.declined_at: int | None = None
        os.makedirs(home.keepers, 0o700, exist_ok=True)
        self.incarnation, self._rebooted = keeper_files.incarnation(home)

    async def adopt(self) -> None:
        """Learns what the keepers of earlier workers hold, whether they are alive or not."""
        for name in sorted(os.listdir(self._home.keepers)):
            keeper_id, _, kind = name.partition(".")
            if kind == "journal":
                keeper = self._keepers[keeper_id] = KeeperHandle(
                    self._home, keeper_id, keeper_files.given(self._home, keeper_id)[0], True
                )
                try:
                    keeper.connect(
                        unix.connect(keeper.path("sock")), self._on_message, self._on_keeper_closed
                    )
                except OSError:
                    self._on_keeper_closed(keeper)
        for keeper in list(self._keepers.values()):
            await keeper.known.wait()

    def send(self, orders: Iterable[Start | AttemptOrder | Recall | Fetched]) -> None:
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

    def change_pause(self, change: ChangePause) -> bool:
        """Passes on an order to pause or resume. Returns False if the keeper is not ready for it yet."""
        keeper = self._busy.get(change.key)
        if keeper is None or keeper.key != change.key or keeper.can_pause is None:
            return False
        if not keeper.can_pause:
            raise InvalidError("it was started by dibs 0.1.0, before its worker was upgraded")
        if not change.order.paused:
            self._stop_interpreters(self._interpreters.to_evict())
            if self._enforcer and keeper.pinning.cpus:
                keeper.pinning = self._enforcer.pinning_again(keeper.pinning, self._taken_cpus(but=keeper))
        self._send_to(keeper, replace(change, cpus=keeper.pinning.cpus))
        return True

    def _send_to(self, keeper: KeeperHandle, order: ToKeeper) -> None:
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

    def _taken_cpus(self, but: KeeperHandle | None = None) -> list[Pinning]:
        return [
            one.pinning
            for one in self._keepers.values()
            if one is not but
            and (not self._state.is_paused(one.key) if one.key else self._interpreters.signature(one))
        ]

    def _stop_interpreters(self, keepers: list[KeeperHandle]) -> None:
        for keeper in keepers:
            self._interpreters.mark_stopping(keeper)
            keeper.send([StopInterpreter()])

    def _on_interpreter_stopped(self, keeper: KeeperHandle) -> None:
        self._interpreters.mark_stopped(keeper)
        self._release_held_launches()

    def _release_held_launches(self) -> None:
        if self._held and not self._interpreters.block_launches():
            while self._held:
                keeper, orders = self._held.popitem()
                keeper.send(orders)

    def _take_idle(self, user: str | None, signature: object) -> KeeperHandle | None:
        """Takes an idle keeper whose interpreter has this signature, or for None one with no interpreter."""
        for keeper in reversed(self._idle):
            if keeper.user == user and self._interpreters.signature(keeper) == signature:
                self._idle.remove(keeper)
                return keeper
        return None

    def _spawn(self, user: str | None) -> KeeperHandle:
        keeper = KeeperHandle(self._home, secrets.token_hex(8), user, adopted=False)
        keeper.connect(keeper.spawn(self._run_as), self._on_message, self._on_keeper_closed)
        self._keepers[keeper.id] = keeper
        return keeper

    def _on_message(self, keeper: KeeperHandle, message: FromKeeper) -> None:
        if isinstance(message, Ready):
            keeper.greeted(message)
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
        elif isinstance(message, PauseState):
            if message.key == keeper.key:
                self._listener.on_pause_state(message)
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

    def _on_measured(self, keeper: KeeperHandle, answer: Measured) -> None:
        keeper.measuring = False
        if answer.key != keeper.key:
            return
        if answer.container_pid and (root := attempt_pids.checked_root(answer.container_pid, keeper.user)):
            keeper.container_root = root, answer.key
        self._listener.on_measured(answer)

    def _refill_prefetch(self, keeper: KeeperHandle, last: Result) -> None:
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

    def _advance_prefetch(self, keeper: KeeperHandle, result: Result) -> None:
        del self._busy[result.key]
        keeper.key = keeper.prefetch.keys.popleft()
        self._interpreters.note_memory(keeper, result)
        self._report_result(keeper, result, keeper.key)

    def _drop_prefetch(self, keeper: KeeperHandle) -> None:
        for key in keeper.prefetch.keys:
            del self._busy[key]
        self._listener.on_prefetch_dropped(keeper.prefetch.keys)
        keeper.prefetch.keys.clear()

    def _read_journal(self, keeper: KeeperHandle, ready: Ready) -> None:
        contents = keeper.holdings(ready)
        if not (contents.whole or keeper.user or self._rebooted):
            # The server then counts what is missing as lost, and not as never started.
            log.warning("the journal of keeper %s is damaged", keeper.id)
            self.incarnation = keeper_files.new_incarnation(self._home)
        for result in contents.results.values():
            self._report_result(keeper, result)
        if begun := contents.unfinished:
            keeper.key, keeper.grace_ms, self._busy[begun.key] = begun.key, begun.grace_ms, keeper
            keeper.root = keeper.root or attempt_pids.checked_root(begun.keeper_pid, keeper.user)
            keeper.pinning = Pinning(begun.cpus, dict(begun.grant).get(CPU, 0))
            self._listener.on_adopted(begun.key, begun.at, begun.grant)
            if (change := ready.last_change) and change.key == begun.key:
                keeper.pinning = keeper.pinning._replace(cpus=change.cpus)
                self._listener.on_pause_adopted(change.order, ready.pause_state)

    def _free(self, keeper: KeeperHandle) -> None:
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
        self, keeper: KeeperHandle, result: Result, successor: AttemptKey | None = None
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

    def _on_keeper_closed(self, keeper: KeeperHandle) -> None:
        """Handles a keeper that has died. Its journal shows how far its attempts got."""
        keeper.channel = None
        if keeper in self._idle:
            self._idle.remove(keeper)
        if not keeper.known.is_set():
            self._read_journal(keeper, Ready([]))
        if keeper.key:
            contents = journal.read(keeper.path("journal"))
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

    async def _clean_up_interpreter(self, keeper: KeeperHandle) -> None:
        await self._leftovers.of_interpreter(keeper)
        self._on_interpreter_stopped(keeper)

    async def _clean_up_attempt(self, keeper: KeeperHandle, begun: Begun) -> None:
        """Kills the processes of an attempt whose keeper has died, and then reports the attempt as lost."""
        before_reboot = self._rebooted and keeper.adopted
        await self._leftovers.of_attempt(keeper, begun, before_reboot)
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
                keeper.remove_files()
                del self._keepers[keeper.id]

    def shut_down(self) -> None:
        """Retires the idle keepers. The busy ones run their attempts to the end."""
        self._idle.clear()
        self.tidy()
