"""The states of a task, and the reasons for which one fails.

    waiting <-> queued -> running -> succeeded
       |          |         |-----> failed, cancelled, or back to waiting or queued
       '----------'---------------> failed, cancelled

A task that has something to prepare goes from queued to preparing, and back, before it runs.
`retry` takes a failed or cancelled task back to waiting.
"""

from collections.abc import Mapping
from enum import StrEnum


class State(StrEnum):
    WAITING = "waiting"
    QUEUED = "queued"
    PREPARING = "preparing"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"


class Reason(StrEnum):
    EXIT = "exit"
    SIGNAL = "signal"
    SPAWN = "spawn"
    TIMEOUT = "timeout"
    MEMORY = "memory"
    GPU_MEMORY = "gpu-memory"
    QUEUE_TIMEOUT = "queue-timeout"
    DEADLINE = "deadline"
    DEPENDENCY = "dependency"
    PREPARE = "prepare"
    OUTPUT = "output"
    LOST = "lost"
    EXPIRED = "expired"
    IDLE = "idle"
    # These end an attempt without themselves failing its task.
    SIBLING = "sibling"
    PREEMPTED = "preempted"
    CANCELLED = "cancelled"
    REQUEUED = "requeued"


_NEAREST_RELEASED: dict[Reason | None, Reason] = {
    Reason.GPU_MEMORY: Reason.MEMORY,
    Reason.REQUEUED: Reason.PREEMPTED,
    Reason.IDLE: Reason.EXPIRED,
    Reason.DEADLINE: Reason.QUEUE_TIMEOUT,
}
"""For each reason that version 0.1.0 cannot decode, the nearest one that it can."""
_BY_NAME: dict[str | None, Reason] = {reason.value: reason for reason in Reason}


def encode_reason(reason: Reason | None) -> tuple[Reason | None, str | None]:
    """Returns a reason that every server and peer can decode, and the name of the exact one if it differs."""
    nearest = _NEAREST_RELEASED.get(reason, reason)
    return nearest, None if nearest is reason else str(reason)


def decode_reason(nearest: Reason | None, exact: str | None) -> Reason | None:
    """Undoes `encode_reason`. A reason of a later version stays the nearest one."""
    return _BY_NAME.get(exact, nearest)


class After(StrEnum):
    """The kinds of dependency."""

    SUCCESS = "after"
    ANY = "after_any"
    EACH = "after_each"
    FAILURE = "after_failure"

    def is_met(self, succeeded: bool) -> bool:
        """Whether a dependency of this kind is met by a job or task that has ended in this way."""
        return self is After.ANY or succeeded is not (self is After.FAILURE)


class Kind(StrEnum):
    """The kinds of claim that are stored in the database."""

    LEASE = "lease"
    BOOKING = "booking"
    DOWNTIME = "downtime"


class ClaimState(StrEnum):
    """The states of a lease or a booking.

    A lease is waiting, active, then expired or released. A booking begins as confirmed. A multi-site
    booking is tentative before that: it holds its capacity, but does not open.
    """

    WAITING = "waiting"
    TENTATIVE = "tentative"
    CONFIRMED = "confirmed"
    ACTIVE = "active"
    EXPIRED = "expired"
    RELEASED = "released"
    ENDED = "ended"
    CANCELLING = "cancelling"
    """Shown but never stored: the booking is cancelled here, and a peer has not yet confirmed that."""
    CANCELLED = "cancelled"
    DISPLACED = "displaced"


LIVE_CLAIM = frozenset((ClaimState.WAITING, ClaimState.TENTATIVE, ClaimState.CONFIRMED, ClaimState.ACTIVE))
GPU_MAY_CAUSE = frozenset((Reason.EXIT, Reason.SIGNAL, Reason.SPAWN))
"""The ways in which an attempt may end when its GPU fails."""
ENDED = frozenset((State.SUCCEEDED, State.FAILED, State.CANCELLED))


def job_state(counts: Mapping[State, int], started: bool) -> State:
    """The state of a job, from the number of its tasks in each state."""
    if counts[State.RUNNING]:
        return State.RUNNING
    if counts[State.QUEUED] or counts[State.WAITING] or counts[State.PREPARING]:
        if started and sum(counts.values()) > 1:
            return State.RUNNING
        if counts[State.PREPARING]:
            return State.PREPARING
        return State.QUEUED if counts[State.QUEUED] else State.WAITING
    if counts[State.FAILED]:
        return State.FAILED
    return State.CANCELLED if counts[State.CANCELLED] else State.SUCCEEDED
