"""The request and response bodies of the routes for workers and tokens."""

from msgspec import UNSET, Struct, UnsetType, field

from dibs.model.access.roles import Role
from dibs.model.partitions import Partitions
from dibs.model.providers import Allocation
from dibs.model.text.timestamps import rfc3339
from dibs.model.text.units import Quantity
from dibs.server.api.schemas import Amounts


class Door(Struct):
    """The abstract Unix socket at which user agents attach to a worker, and the uid that listens on it."""

    socket: str
    uid: int


class OutsiderView(Struct):
    """A process on a GPU that dibs has not granted to it. Program and account are null if it is hidden."""

    pid: int
    program: str | None
    account: str | None
    job: int | None
    """The job that the process belongs to, if it is one of dibs's own that has strayed."""


class HolderView(Struct):
    """A job, a lease, a booking or a downtime that holds all or a part of a GPU."""

    kind: str
    id: str
    user: str
    idle_s: float | None
    """For how long it has left the GPU idle. Null unless that was measured within the last 5 seconds."""


class DeviceView(Struct):
    id: str
    model: str | None
    mem: int | None
    free: float
    foreign: bool
    """True if a process outside dibs is using the device."""
    fault: str | None = None
    """Why the device is set aside, such as `is lost`."""
    outsiders: list[OutsiderView] = field(default_factory=list)
    status: str | None = None
    """The fault or the outsiders, in words that follow the device's name."""
    holders: list[HolderView] | UnsetType = UNSET
    """This is given on the timeline, and in a list of workers if `holders` is asked for."""


class AllocationView(Struct):
    provider: str
    id: str | None
    """The provider's id for the allocation, such as a Slurm job id."""
    ends_at: str | None
    """The time by which all tasks on the allocation must have ended. Null until the provider reports it."""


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
    """`ready`, `paused`, `draining`, `drained`, `offline` or `lost`. A drained worker may be stopped."""
    online: bool
    drained_by: str | None
    drain_reason: str | None
    status: str | None
    total: Amounts
    free: Amounts
    labels: dict[str, str]
    devices: list[DeviceView]
    running: int
    address: str
    users: list[str] | None
    """The only users whose jobs the worker runs, or null if it runs anyone's."""
    attached: list[str]
    door: Door | None
    allocation: AllocationView | None
    """The allocation that the worker runs in. Null unless the worker is borrowed from a provider."""
    enforces: list[str]
    """What the worker enforces, such as `pinning`. Empty without `--enforce`, and while it is offline."""
    not_enforced: dict[str, str]
    """What `--enforce` cannot enforce on the worker's machine, each with the reason."""
    pauses_gpus: bool
    """Whether the worker can pause jobs that have GPUs."""
    gpu_pause_trouble: str | None
    """Why it cannot, although it was started with `--pause-gpus`."""


class ProviderView(Struct):
    name: str
    total: Amounts
    """The resources of the largest worker that the provider can supply."""
    labels: dict[str, str]
    max_allocations: int


class PartitionsView(Partitions, frozen=True):
    max_time_s: float | None = None
    """The longest time limit that the caller's jobs may have, in any partition."""


class Joining(Struct):
    """A worker's request to join the site.

    Unknown fields are ignored, so that a newer worker gets an error about its protocol version and not about
    those fields.
    """

    protocol: int
    name: str
    exact: bool = False
    """If the name is taken, refuse instead of choosing another."""


class Credential(Struct):
    name: str
    token: str
    owner: str | None


class Draining(Struct, forbid_unknown_fields=True):
    reason: str | None = None


class Removal(Struct, forbid_unknown_fields=True):
    force: bool = False


class TokenSpec(Struct, forbid_unknown_fields=True):
    role: Role
    user: str | None = None
    ttl: Quantity | None = None
    require: list[str] = field(default_factory=list)
    """The label conditions that select the workers that a peer may use. Only for the role `peer`."""
    priority: Quantity | None = None
    """The priority of a peer's bookings. Only for the role `peer`."""
    resource: dict[str, Quantity] = field(default_factory=dict)
    """The most of each site resource that a peer may hold at once. Only for the role `peer`."""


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
    invited: str | None
    """The site that this token invites, if it is an invitation."""
    resource: dict[str, int]
    """The site resources that are lent to the peer."""


class NewToken(TokenView):
    token: str
    notes: list[str]


class Revocation(Struct, forbid_unknown_fields=True):
    ids: list[str]


class Identity(Struct):
    site: str
    role: Role
    user: str | None
