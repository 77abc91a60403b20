"""Which idle hosts may stay. One keeps the room of its last call, but only until anything else needs it."""

from collections.abc import Callable
from typing import Generic, TypeVar

from msgspec import Struct

from dibs.model.protocol.worker_messages import Result
from dibs.model.resources import GPU, KIND, MEM, PEAK, Amounts, device_ids
from dibs.system import clock
from dibs.worker.keeper.journal import Launch, StopInterpreter, ToKeeper

K = TypeVar("K")

_IDLE_MS = 30_000
_GPU_IDLE_MS = 3000
"""Short, as whoever leases the GPU may use it without starting a job, which no worker would hear of."""
_TRUST_MS = 10_000
"""An attached keeper is its user's to freeze, so it may hold up others' jobs for only this long."""


class _KeptInterpreter(Struct):
    kind: object
    grant: Amounts
    trusted: bool
    mem_bytes: int = 0
    """The most that it was seen to use. Calls that ask for no memory still leave some taken."""
    since: int = 0


class IdleInterpreters(Generic[K]):
    """A worker's hosts, by their keepers."""

    def __init__(self, free: Callable[[], dict[str, int]], send: Callable[[K, list[ToKeeper]], None]) -> None:
        """`free` gives the room that no attempt has, counting one that is being launched."""
        self._free = free
        self._send = send
        self._busy: dict[K, _KeptInterpreter] = {}
        self._idle: dict[K, _KeptInterpreter] = {}
        self._leaving: dict[K, _KeptInterpreter] = {}
        self._held: dict[K, list[ToKeeper]] = {}
        """Launches that wait for hosts to leave their room, and the orders that have come since."""

    def kind(self, keeper: K) -> object:
        host = self._idle.get(keeper) or self._busy.get(keeper)
        return host.kind if host else None

    def grants(self) -> list[Amounts]:
        return [host.grant for host in (*self._idle.values(), *self._leaving.values())]

    def make_way(self) -> None:
        """Ends those for which there is no longer room. The latest to be used are the first to stay."""
        for keeper in self._in_the_way(dict(reversed(self._idle.items()))):
            self.cool(keeper)

    def _in_the_way(self, hosts: dict[K, _KeptInterpreter]) -> list[K]:
        left, going = self._free() if hosts else {}, []
        for keeper, host in hosts.items():
            room = {MEM: host.mem_bytes} | dict(host.grant)
            after = {name: left[name] - amount for name, amount in room.items() if amount and name in left}
            if min(after.values(), default=0) < 0:
                going.append(keeper)
            else:
                left |= after
        return going

    def launch(self, keeper: K, launch: Launch, kind: object, trusted: bool) -> None:
        grant, warm = launch.start.grant, self._idle.pop(keeper, None)
        if kind and not launch.last_call and (warm or self._may_stay(grant)):
            self._busy[keeper] = warm or _KeptInterpreter(kind, grant, trusted)
        else:
            launch.last_call = True
        if not warm and self._leaving and self._in_the_way(self._idle | self._leaving):
            self._held[keeper] = []
        self.send(keeper, launch)

    def _may_stay(self, grant: Amounts) -> bool:
        """Not with part of a site's pool, such as a licence, which could be given out on any other worker."""
        own = {*self._free(), GPU, PEAK}
        return all(name in own or name.startswith(KIND) for name, _ in grant)

    def send(self, keeper: K, order: ToKeeper) -> None:
        if keeper in self._held:
            self._held[keeper].append(order)
        else:
            self._send(keeper, [order])

    def ended(self, keeper: K, result: Result | None) -> None:
        """A host outlives only an attempt that has a reply."""
        if (host := self._busy.pop(keeper, None)) and result and result.reply:
            host.mem_bytes = max(host.mem_bytes, result.outcome.peak_mem_bytes or 0)
            host.since, self._idle[keeper] = clock.steady(), host

    def cool(self, keeper: K) -> bool:
        """Has the keeper end its idle host. True if there is one to wait for."""
        if host := self._idle.pop(keeper, None):
            host.since, self._leaving[keeper] = clock.steady(), host
            self._send(keeper, [StopInterpreter()])
        return keeper in self._leaving

    def gone(self, keeper: K) -> None:
        self._leaving.pop(keeper, None)
        if not (self._leaving and self._in_the_way(self._idle | self._leaving)):
            while self._held:
                self._send(*self._held.popitem())

    def lose(self, keeper: K) -> None:
        """The keeper died between two calls, just as it was given the second."""
        if host := self._busy.pop(keeper, None):
            self._idle[keeper] = host
            self.cool(keeper)

    def forget(self, keeper: K) -> None:
        self._busy.pop(keeper, None)
        self._idle.pop(keeper, None)
        self.gone(keeper)

    def tidy(self) -> None:
        now = clock.steady()
        for keeper, host in list(self._idle.items()):
            if now - host.since > (_GPU_IDLE_MS if device_ids(host.grant) else _IDLE_MS):
                self.cool(keeper)
        for keeper, host in list(self._leaving.items()):
            if not host.trusted and now - host.since > _TRUST_MS:
                self.gone(keeper)
