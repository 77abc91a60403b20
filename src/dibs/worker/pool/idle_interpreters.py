"""Decides which Python interpreters may stay alive between function calls.

An idle interpreter still occupies the resources of its last call, although the server counts them as free. It
must therefore stop as soon as another task needs them. This module only keeps the accounts and answers
questions. The pool sends the orders.
"""

from collections.abc import Callable
from typing import Generic, TypeVar

from msgspec import Struct

from dibs.model.protocol.worker_messages import Result
from dibs.model.resources import GPU, KIND, MEM, PEAK, Amounts, device_ids
from dibs.system import clock

K = TypeVar("K")

_IDLE_MS = 30_000
_GPU_IDLE_MS = 3000
"""Short, because someone who leases the GPU may use it without a job, and no worker would be notified."""
_UNTRUSTED_STOP_MS = 10_000
"""How long other jobs wait for an attached user's interpreter to stop. That user could freeze its keeper."""


class _KeptInterpreter(Struct):
    signature: object
    grant: Amounts
    trusted: bool
    mem_bytes: int = 0
    """The most memory that it was seen to use. A call that requests no memory still leaves some in use."""
    since: int = 0
    """When it became idle or was told to stop, on the monotonic clock."""


class IdleInterpreters(Generic[K]):
    """The reusable interpreters of a worker, by keeper. Each is busy, idle or stopping."""

    def __init__(self, free: Callable[[], dict[str, int]]) -> None:
        """`free` returns the free capacity, from which an attempt that is being launched is already taken."""
        self._free = free
        self._busy: dict[K, _KeptInterpreter] = {}
        self._idle: dict[K, _KeptInterpreter] = {}
        self._stopping: dict[K, _KeptInterpreter] = {}

    def signature(self, keeper: K) -> object:
        """Returns the `interpreter_signature` of the keeper's interpreter, or None if there is none."""
        interpreter = self._idle.get(keeper) or self._busy.get(keeper)
        return interpreter.signature if interpreter else None

    def grants(self) -> list[Amounts]:
        """Lists the resources that idle and stopping interpreters still occupy."""
        return [interpreter.grant for interpreter in (*self._idle.values(), *self._stopping.values())]

    def is_stopping(self, keeper: K) -> bool:
        return keeper in self._stopping

    def to_evict(self) -> list[K]:
        """Lists the keepers whose idle interpreters do not fit. The most recently used get to stay."""
        return self._not_fitting(dict(reversed(self._idle.items())))

    def block_launches(self) -> bool:
        """Whether new attempts must wait, because interpreters that are stopping still occupy resources."""
        return bool(self._stopping and self._not_fitting(self._idle | self._stopping))

    def idle_too_long(self) -> list[K]:
        now = clock.steady()
        return [
            keeper
            for keeper, interpreter in self._idle.items()
            if now - interpreter.since > (_GPU_IDLE_MS if device_ids(interpreter.grant) else _IDLE_MS)
        ]

    def stopping_too_long(self) -> list[K]:
        """Lists the attached keepers that have had long enough to stop their interpreters."""
        now = clock.steady()
        return [
            keeper
            for keeper, interpreter in self._stopping.items()
            if not interpreter.trusted and now - interpreter.since > _UNTRUSTED_STOP_MS
        ]

    def _not_fitting(self, interpreters: dict[K, _KeptInterpreter]) -> list[K]:
        """Fits the interpreters into the free capacity in order, and lists the keepers of the rest."""
        free, rest = self._free() if interpreters else {}, []
        for keeper, interpreter in interpreters.items():
            used = {MEM: interpreter.mem_bytes} | dict(interpreter.grant)
            after = {name: free[name] - amount for name, amount in used.items() if amount and name in free}
            if min(after.values(), default=0) < 0:
                rest.append(keeper)
            else:
                free |= after
        return rest

    def begin_call(self, keeper: K, signature: object, grant: Amounts, trusted: bool, last: bool) -> bool:
        """Notes that a keeper is given a call, and returns whether its interpreter may outlive the call."""
        reused = self._idle.pop(keeper, None)
        if last or not (reused or self._may_stay(grant)):
            return False
        self._busy[keeper] = reused or _KeptInterpreter(signature, grant, trusted)
        return True

    def _may_stay(self, grant: Amounts) -> bool:
        """False if the grant draws on a site-wide pool, such as licences, which any worker may get next."""
        local = {*self._free(), GPU, PEAK}
        return all(name in local or name.startswith(KIND) for name, _ in grant)

    def attempt_ended(self, keeper: K, result: Result | None) -> None:
        """Notes that a keeper's attempt has ended. Its interpreter is still alive only if it gave a reply."""
        if result:
            self.note_memory(keeper, result)
        if (interpreter := self._busy.pop(keeper, None)) and result and result.reply:
            interpreter.since, self._idle[keeper] = clock.steady(), interpreter

    def note_memory(self, keeper: K, result: Result) -> None:
        if interpreter := self._busy.get(keeper):
            interpreter.mem_bytes = max(interpreter.mem_bytes, result.outcome.peak_mem_bytes or 0)

    def mark_stopping(self, keeper: K) -> None:
        """Notes that the keeper's interpreter, if it has one, is being stopped."""
        if interpreter := self._busy.pop(keeper, None) or self._idle.pop(keeper, None):
            interpreter.since, self._stopping[keeper] = clock.steady(), interpreter

    def mark_stopped(self, keeper: K) -> None:
        self._stopping.pop(keeper, None)

    def forget(self, keeper: K) -> None:
        for interpreters in (self._busy, self._idle, self._stopping):
            interpreters.pop(keeper, None)
