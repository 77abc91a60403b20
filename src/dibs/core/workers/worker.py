"""Models one worker for the scheduler: its capacity, its attempts, and how a shape is fitted to it.

A rule about which workers may run a task belongs in `WorkerState.matches`, and a rule about the amounts and
GPUs that the task gets belongs in `WorkerState.fit`. `WorkerIndex` caches `matches` by the fields of the
shape that it reads.
"""

from collections.abc import Sequence

from dibs.core.claims.calendar import Calendar
from dibs.core.queue.queue import Lane
from dibs.core.workers.active_attempt import ActiveAttempt
from dibs.core.workers.capacity import Capacity, give, take
from dibs.core.workers.gpu_access import Consider, GpuAccess
from dibs.core.workers.gpu_links import closest
from dibs.model.labels import NAME, condition
from dibs.model.protocol.worker_messages import Status
from dibs.model.providers import Allocation
from dibs.model.records import AttemptKey, Claim, WorkerInfo
from dibs.model.resources import CPU, DEVICE, GPU, MEM, PEAK, Amounts, Device, Shape
from dibs.model.states import ClaimState, Kind
from dibs.model.text.timestamps import NEVER
from dibs.model.text.units import WHOLE

CLOSING = 0
"""The id of the downtime that follows an allocation's end. That downtime is not stored, and never opens."""


class WorkerState:
    """Capacity on which tasks can be placed.

    Most are the machines of the fleet. Four other things use this class, so that placing a task on them
    needs no code of its own, and they have `in_fleet` false:

    - the inside of an open lease or booking, which has a `parent_claim`;
    - the site's pools, which are a `SitePools`;
    - a proxy worker, which stands for capacity that is booked at another site;
    - a worker that a provider has yet to start, which the autoscaler plans with.
    """

    def __init__(self, machine: WorkerInfo, granted: Amounts = (), in_fleet: bool = False) -> None:
        """`granted` is what the site gives every worker: its pools, and the caps on kinds."""
        self.in_fleet = in_fleet
        self.slot = -1
        """The worker's position in the fleet's `WorkerIndex`."""
        self._granted = granted
        self.name = machine.name
        self.runs: dict[AttemptKey, ActiveAttempt] = {}
        self.paused: dict[ActiveAttempt, None] = {}
        """Those of `runs` that have given their CPUs and GPUs back."""
        self.window: dict[AttemptKey, ActiveAttempt] = {}
        """The prefetch window: attempts that were sent ahead of their turn and have not started."""
        self.recalled = False
        self.staged: dict[AttemptKey, ActiveAttempt] = {}
        """The attempts that are preparing here, or have prepared and not started."""
        self.cached_inputs: dict[tuple[int, int], None] = {}
        """Marks of the inputs that the worker probably has.

        Each comes with the position of the task that made the input.
        """
        self.calendar = Calendar()
        self.claim_attempts: dict[AttemptKey, ActiveAttempt] = {}
        """The attempts that run inside the worker's leases and bookings."""
        self.parent_claim: ActiveAttempt | None = None
        """For the inside of an open claim, the capacity that the claim holds on the real worker."""
        self.unknown_attempts: set[AttemptKey] = set()
        """Attempts that run here but are not in the database.

        Their grants are unknown, so nothing counts as free.
        """
        self.online = False
        self.lost = machine.lost
        self.refusals = 0
        """How many times in a row the worker has refused tasks. It gets none while it is `backing_off`."""
        self.backing_off = False
        self.usable = False
        self.used_at = 0
        """Orders the workers by when each last started something."""
        self.status = Status()
        self.gpus = GpuAccess()
        self.set_aside: str | None = None
        """Why the worker gets no work for now, if tasks keep failing to start on it."""
        self.version = 0
        """Rises whenever the worker's free capacity or its claims change."""
        self.allocation: Allocation | None = None
        self._closing: Claim | None = None
        self.resize(machine)

    def set_allocation(self, allocation: Allocation | None) -> None:
        """Puts the allocation's end on the worker's calendar. While that end is unknown, no time is free."""
        if self._closing:
            self.calendar.drop(self._closing)
        self.allocation, self._closing = allocation, None
        if allocation:
            closing = self._closing = Claim(CLOSING, Kind.DOWNTIME, "", Shape(()), ClaimState.CONFIRMED, 0)
            closing.worker, closing.grant, closing.priority = self.name, self.whole, NEVER
            closing.start, closing.end = self.ends_at, NEVER
            self.calendar.add(closing)

    @property
    def ends_at(self) -> int:
        return (self.allocation.ends_at or 0) if self.allocation else NEVER

    def resize(self, machine: WorkerInfo) -> None:
        self.machine = machine
        self.labels = machine.labels | {NAME: machine.name}
        self.total: Capacity = dict(machine.total + self._granted)
        """The worker's capacity, with the whole of each site pool. `Quotas` limits the sum over workers."""
        if MEM in self.total:
            self.total[PEAK] = self.total[MEM] + machine.swap_bytes
        if machine.devices:
            self.total[GPU] = WHOLE * len(machine.devices)
            give(self.total, tuple((device.resource, device.units) for device in machine.devices))
        self.free = dict(self.total)
        for run in self.runs.values():
            take(self.free, run.grant)

    @property
    def whole(self) -> Amounts:
        """The worker's own capacity, without the site's pools and the caps on kinds."""
        return tuple(pair for pair in self.total.items() if pair not in self._granted)

    def part(self, grant: Amounts, parent_claim: ActiveAttempt | None = None) -> "WorkerState":
        """Returns the inside of a claim with this grant, as a worker."""
        granted = dict(grant)
        devices = tuple(device for device in self.machine.devices if device.resource in granted)
        inner = WorkerState(WorkerInfo(self.name, (), devices, labels=self.machine.labels))
        inner.total, inner.free, inner.parent_claim = granted, dict(granted), parent_claim
        inner.gpus = self.gpus
        return inner

    def taken_by(self, run: ActiveAttempt) -> Amounts:
        """Returns what one of the `runs` takes of the capacity here."""
        return run.grant

    def attempt(self, key: AttemptKey) -> ActiveAttempt | None:
        return (self.runs.get(key) or self.claim_attempts.get(key)) if key[2] else None

    def held(self, key: AttemptKey) -> ActiveAttempt | None:
        """Finds an attempt that the worker runs, has staged or has in its prefetch window."""
        return self.window.get(key) or self.staged.get(key) or self.attempt(key)

    def attempts(self) -> list[ActiveAttempt]:
        """Lists the attempts whose commands have started."""
        runs = self.runs | self.claim_attempts
        return [run for key, run in runs.items() if not run.is_claim and key not in self.staged]

    @property
    def host(self) -> "WorkerState":
        """For the inside of a claim, the worker that the claim is on, and otherwise this worker."""
        return self.parent_claim.worker if self.parent_claim else self

    @property
    def fault(self) -> str | None:
        """Why nothing can start on the worker, even inside a lease or booking, or None."""
        if not self.online:
            if self.machine.drained and not self.attempts():
                return f"it is stopped, and {self.machine.drain_note}"
            return "it is lost" if self.lost else "it is offline"
        if self.unknown_attempts:
            return "it is ending processes that are not in the database"
        if self.set_aside:
            return f"it is set aside, as {self.set_aside}"
        return "it turned a task away for lack of capacity" if self.backing_off else self.status.paused

    @property
    def unusable_reason(self) -> str | None:
        """Why the worker can be given no new work outside its claims, or None."""
        if self.allocation and self.allocation.returning:
            return self.fault or "it is being given back"
        return self.fault or (f"it is {self.machine.drain_note}" if self.machine.drained else None)

    def matches(self, shape: Shape) -> bool:
        """Whether the worker meets all that a shape asks besides amounts."""
        if (shape.worker and shape.worker != self.name) or self.name in shape.avoid:
            return False
        if shape.staged_on and shape.staged_on != self.name:
            return False
        if self.machine.kinds is not None and shape.kind not in self.machine.kinds:
            return False
        if shape.require and not all(condition(text).holds(self.labels) for text in shape.require):
            return False
        return self.machine.users is None or shape.user is None or shape.user in self.machine.users

    def staying_paused_for(self, lane: Lane | None) -> list[ActiveAttempt]:
        """Lists the paused attempts whose ways back do not hold the lane's first task up."""
        return [run for run in self.paused if run.stays_paused_for(lane)] if lane else []

    def can_pause(self, grant: Amounts) -> bool:
        return self.machine.pauses_gpus if GPU in dict(grant) else self.machine.pauses

    def gpu_bytes(self, grant: Amounts) -> int:
        """Returns the most GPU memory that an attempt with this grant can use, where that is known."""
        granted = dict(grant)
        return sum(granted.get(device.resource, 0) for device in self.machine.devices if device.mem_bytes)

    def preference_score(self, shape: Shape) -> int:
        """Counts the shape's preferred labels that the worker has."""
        return sum(condition(text).holds(self.labels) for text in shape.prefer)

    @property
    def available(self) -> Capacity:
        """The free capacity, without the GPUs that are set aside or kept for an outside process."""
        left = dict(self.free)
        for device in self.machine.devices:
            if device.id in self.gpus.closed:
                left[GPU] -= max(0, left[device.resource]) * WHOLE // device.units
                left[device.resource] = 0
        return left

    def free_share(self, device: Device) -> int:
        """Returns the largest share of this GPU that is free, in thousandths."""
        return min(WHOLE, ((self.free[device.resource] + 1) * WHOLE - 1) // device.units)

    @property
    def load(self) -> float:
        return 1 - self.free.get(CPU, 0) / max(1, self.total.get(CPU, 0))

    def could_hold(self, shape: Shape) -> Amounts | None:
        """Returns the least that the shape would be granted if the worker were empty and its GPUs well."""
        return self.fit(shape, self.total, stretch=False, gpus=Consider.ALL)

    def fit(
        self, shape: Shape, capacity: Capacity, stretch: bool = True, gpus: Consider = Consider.OPEN
    ) -> Amounts | None:
        """Returns what a task of this shape would be granted out of `capacity`, or None if it does not fit.

        A shape that asks for a range, such as 2 to 8 CPUs, gets as much as possible with `stretch`, and
        otherwise its minimum.
        """
        for name, amount in shape.amounts:
            if capacity.get(name, 0) < amount:
                return None
        if not self.matches(shape):
            return None
        if shape.fixed:
            return shape.amounts
        grant = dict(shape.amounts)
        if shape.all_cpu:
            if capacity[CPU] < self.total[CPU]:
                return None
            grant[CPU] = self.total[CPU]
        most = dict(shape.most) if stretch else {}
        for name in grant:
            if name in most:
                grant[name] = min(most[name], capacity[name])
        if MEM in most:
            grant[MEM] = min(grant[MEM], grant.get(PEAK, grant[MEM]))
            if PEAK in most:
                grant[PEAK] = max(grant[MEM], dict(shape.amounts)[PEAK])
        if shape.needs_gpu:
            if self.gpus.closed:
                capacity = capacity | {
                    DEVICE + one: 0 for one in self.gpus.denied(self.gpus.closed, shape.user, gpus)
                }
            if shape.gpu >= WHOLE:
                devices = self._whole_devices(shape, most.get(GPU, shape.gpu), capacity)
            else:
                devices = self._shared_device(shape, capacity)
            if not devices:
                return None
            grant.update(devices)
        return tuple(grant.items())

    def devices_for(self, shape: Shape) -> list[Device]:
        """Returns the GPUs that suit a shape. Of those that are large enough, the smallest come first."""
        ids = shape.devices
        devices = [device for device in self.machine.devices if not ids or device.id in ids]
        if shape.gpu and shape.gpu_mem_bytes:
            devices = [device for device in devices if device.nominal_bytes >= shape.gpu_mem_bytes]
            devices.sort(key=lambda device: device.nominal_bytes)
        return devices

    def closed_gpus(self, shape: Shape, consider: Consider = Consider.OPEN) -> list[str]:
        """Describes each GPU that would suit the shape, but that its user cannot be given."""
        ids = [device.id for device in self.devices_for(shape)] if shape.needs_gpu else []
        denied = self.gpus.denied(ids, shape.user, consider)
        return [f"GPU {one} of {self.name} {self.gpus.state_of(one)}" for one in denied]

    def _whole_devices(self, shape: Shape, most: int, capacity: Capacity) -> Capacity | None:
        idle = [device for device in self.devices_for(shape) if capacity[device.resource] >= device.units]
        idle.sort(key=self._device_rank)
        count = min(len(idle), max(0, min(most, capacity.get(GPU, 0))) // WHOLE)
        if count * WHOLE < shape.gpu:
            return None
        linked = count < len(idle) and any(device.distances for device in idle)
        chosen = self._best_linked(shape, idle, count) if linked else idle[:count]
        return {GPU: count * WHOLE} | {device.resource: device.units for device in chosen}

    def _best_linked(self, shape: Shape, idle: list[Device], count: int) -> Sequence[Device]:
        """Takes the first `count` GPUs, but lets links decide among those that rank with the last of them."""
        ranks = [(self._device_rank(one), shape.gpu_mem_bytes and one.nominal_bytes) for one in idle]
        first, equals = ranks.index(ranks[count - 1]), ranks.count(ranks[count - 1])
        return closest(tuple(idle[:first]), tuple(idle[first : first + equals]), count)

    def _shared_device(self, shape: Shape, capacity: Capacity) -> Capacity | None:
        """Picks the fullest GPU that has enough free, so that idle GPUs stay whole."""
        best: tuple[tuple[bool, bool, int], Capacity] | None = None
        for device in self.devices_for(shape):
            if shape.gpu_mem_bytes and not device.mem_bytes:
                continue
            units = shape.gpu_mem_bytes or device.units * shape.gpu // WHOLE
            share = shape.gpu or units * WHOLE // device.units
            if capacity[device.resource] >= units and capacity[GPU] >= share:
                foreign = device.id in self.gpus.foreign
                rank = (foreign, self.free[device.resource] < units, capacity[device.resource])
                if best is None or rank < best[0]:
                    best = rank, {GPU: share, device.resource: units}
        return best[1] if best else None

    def _device_rank(self, device: Device) -> tuple[bool, float]:
        # For an earmark the capacity lies in the future, and the GPU that is nearest to free now is ready
        # soonest.
        return device.id in self.gpus.foreign, 1 - self.free[device.resource] / device.units
