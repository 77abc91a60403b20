"""What the routes for workers and tokens take and give."""

from msgspec import Struct, field

from dibs.model.access.roles import Role
from dibs.model.providers import Allocation
from dibs.model.text.timestamps import rfc3339
from dibs.model.text.units import Quantity
from dibs.server.api.schemas import Amounts


class Door(Struct):
    """Where people attach to a worker: an abstract socket on its machine, and the account that listens."""

    socket: str
    uid: int


class DeviceView(Struct):
    id: str
    model: str | None
    mem: int | None
    free: float
    foreign: bool
    """It is in use outside dibs."""


class AllocationView(Struct):
    provider: str
    id: str | None
    """What the provider calls it."""
    ends_at: str | None
    """When all that runs there must have gone. Null until the provider has said."""


def allocation_view(allocation: Allocation | None) -> AllocationView | None:
    if allocation is None:
        return None
    ends_at = None if allocation.ends_at is None else rfc3339(allocation.ends_at)
    return AllocationView(allocation.provider, allocation.id, ends_at)


class WorkerView(Struct):
    name: str
    pid: int | None
    version: str | None
    state: str
    """`ready`, `paused`, `draining`, `drained`, `offline` or `lost`."""
    status: str | None
    total: Amounts
    free: Amounts
    labels: dict[str, str]
    devices: list[DeviceView]
    running: int
    address: str
    users: list[str] | None
    """The only people whose jobs it runs, or null if it runs anyone's."""
    attached: list[str]
    door: Door | None
    allocation: AllocationView | None
    """Null unless it is borrowed."""


class ProviderView(Struct):
    name: str
    total: Amounts
    """Of the largest worker that it lends."""
    labels: dict[str, str]
    max_allocations: int


class Joining(Struct):
    """Unknown fields are let through, so that a later worker hears of the mismatch and not of those."""

    protocol: int
    name: str
    exact: bool = False
    """If the name is taken, refuse instead of choosing another."""


class Credential(Struct):
    name: str
    token: str
    owner: str | None


class Removal(Struct, forbid_unknown_fields=True):
    force: bool = False


class TokenSpec(Struct, forbid_unknown_fields=True):
    role: Role
    user: str | None = None
    ttl: Quantity | None = None
    require: list[str] = field(default_factory=list)
    """For a peer: the workers that it may use."""
    priority: Quantity | None = None
    """That of a peer's bookings."""


class TokenView(Struct):
    id: str
    role: Role
    user: str | None
    worker: str | None
    """The worker whose own credential this is."""
    joined_with: str | None
    created_at: str
    expires_at: str | None
    require: list[str]
    priority: int


class NewToken(TokenView):
    token: str
    notes: list[str]


class Revocation(Struct, forbid_unknown_fields=True):
    ids: list[str]


class Identity(Struct):
    site: str
    role: Role
    user: str | None
