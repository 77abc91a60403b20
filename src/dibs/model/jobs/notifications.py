"""What is kept of a job's end until the world outside has been told of it."""

from enum import StrEnum

from msgspec import Struct

from dibs.model.states import Reason, State


class JobEnd(Struct, frozen=True):
    """How things stood when it ended, since a retry changes the job itself."""

    id: str
    """Random, so that a receiver can tell a repeat."""
    name: str
    user: str
    state: State
    reason: Reason | None
    exit_code: int | None
    submitted_at: int
    started_at: int | None
    ended_at: int
    tasks: dict[State, int]


class DeliveryState(StrEnum):
    WAITING = "waiting"
    """For the job to end."""
    PENDING = "pending"
    DELIVERED = "delivered"
    FAILED = "failed"


class Delivery(Struct, frozen=True):
    """How far the call of a webhook has got."""

    state: DeliveryState
    tries: int = 0
    detail: str | None = None
    due_at: int | None = None
