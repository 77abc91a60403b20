"""Defines what is stored about a job's end until its webhook and traces have been sent."""

from enum import StrEnum

from msgspec import Struct

from dibs.model.states import Reason, State


class JobEnd(Struct, frozen=True):
    """A copy of a job's state when it ended, which is needed because a retry changes the job itself."""

    id: str
    """A random id, by which a receiver can recognise a notification that is sent twice."""
    name: str
    user: str
    state: State
    reason: Reason | None
    exit_code: int | None
    submitted_at: int
    started_at: int | None
    ended_at: int
    tasks: dict[State, int]
    detail: str | None = None


class DeliveryState(StrEnum):
    WAITING = "waiting"
    """The job has not ended yet."""
    PENDING = "pending"
    DELIVERED = "delivered"
    FAILED = "failed"


class Delivery(Struct, frozen=True):
    """The progress of delivering one call of a webhook, or one message of `dibs notify`."""

    state: DeliveryState
    tries: int = 0
    detail: str | None = None
    due_at: int | None = None
