"""Models one worker for the scheduler: its capacity, its attempts, and how a shape is fitted to it.

A rule about which workers may run a task belongs in `WorkerState.matches`, and a rule about the amounts and
GPUs that the task gets belongs in `WorkerState.fit`. `WorkerIndex` caches `matches` by the fields of the
shape that it reads.
"""

from collections.abc import Sequence

from dibs.core.claims.calendar import Calendar
from dibs.core.queue.queue import Lane, precedence
from dibs.core.workers.capacity import Capacity, give, take
from dibs.core.workers.gpu_access import Consider, GpuAccess
from dibs.core.workers.gpu_links import closest
from dibs.model.jobs.pauses import Pause, PausePhase, given_back, while_paused
from dibs.model.labels import NAME, condition
from dibs.model.protocol.worker_messages import Status
from dibs.model.providers import Allocation
from dibs.model.records import Attempt, AttemptKey, Claim, SchedulingSpec, TaskRange, WorkerInfo
from dibs.model.resources import CPU, DEVICE, GPU, MEM, PEAK, Amounts, Device, Shape
from dibs.model.states import ClaimState, Kind, State
from dibs.model.text.timestamps import NEVER
from dibs.model.text.units import MINUTE, SECOND, WHOLE

CLOSING = 0
"""The id of the downtime that follows an allocation's end. That downtime is not stored, and never opens."""
RESUME_MS = MINUTE
"""The time that plans allow for a paused attempt to start running again."""
_QUICKEST_PAUSE_MS, _LONGEST_PAUSE_MS = 5 * SECOND, MINUTE


class ActiveAttempt:
    """An attempt that has not ended, or an open claim, which holds capacity in the same way."""

    __slots__ = (
        "attempt",
        "beyond_quota",
        "counted",
        "deadline",
        "drawn_from",
        "ends_at",
        "grant",
        "guaranteed",
        "pause",
        "pool_deadline",
        "resumes_by",
        "short_grace_ms",
        "spare",
        "task_range",
        "waived",
        "worker",
        "worker_deadline",
    )

    def __init__(self, attempt: Attempt, task_range: TaskRange, worker: "WorkerState") -> None:
        self.attempt = attempt
        self.task_range = task_range
        self.worker = worker
        self.grant = attempt.grant
        """What is held now. During a pause, that differs from the attempt's own grant."""
        self.pause: Pause | None = None
        self.resumes_by: int | None = None
        """When a paused attempt's CPUs and GPUs are certain to be free, or None if it has no way back yet."""
        self.spare: Capacity = {}
        """The CPUs and GPUs that others may still hold at that time. `WaysBack` sets these two."""
        self.drawn_from: WorkerState | None = None
        """The inside of the pool booking that gives the attempt its site resources. `grant` omits them."""
        self.worker_deadline = self.pool_deadline = self.deadline = NEVER
        """When a booking needs this capacity, or when the claim that the attempt runs inside ends.

        That is the earlier of the two times for the worker and for the site's pools.
        """
        self.ends_at = self.end_under(task_range.spec)
        self.beyond_quota = self.guaranteed = False
        """Whether a preemptible attempt exceeds a quota, and whether it is within its group's guarantee."""
        self.short_grace_ms = task_range.spec.grace_ms
        """The grace period that applies to `notice_ms`."""
        self.counted, self.waived = attempt.grant, Amounts()
        """What counts against quotas, and what fair share ignores of it. `Shares` sets these five."""
        if attempt.pauses:
            self.follow_pause()

    @property
    def is_claim(self) -> bool:
        return not self.attempt.number

    @property
    def runs_step(self) -> bool:
        """Whether the grant is held for the task's prepare step. The attempt is then also still staged."""
        return self.task_range.state is State.PREPARING and self.attempt.started_at is not None

    @property
    def pausable(self) -> bool:
        """Whether the attempt makes way by being paused. A prepare step is stopped, and runs again."""
        return self.task_range.spec.pausable and not self.runs_step

    @property
    def flexible(self) -> bool:
        """Whether a booking may count on stopping this attempt."""
        return self.attempt.yields or self.task_range.spec.preemptible

    @property
    def grace_ms(self) -> int:
        """The time from the order to stop until the attempt is killed."""
        shortened = self.attempt.grace_ms
        return self.task_range.spec.grace_ms if shortened is None else shortened

    def end_under(self, spec: SchedulingSpec) -> int:
        return min(self.deadline, self.own_end(spec))

    def own_end(self, spec: SchedulingSpec) -> int:
        """Returns when the attempt must end by its time limit or by being stopped, ignoring bookings."""
        attempt = self.attempt
        end = (attempt.started_at or 0) + spec.claim_ms
        if attempt.pauses:
            end += attempt.pauses.stopped_ms + self._pause_length_ms()
        end = min(NEVER, end)
        return end if attempt.stop_at is None else min(end, attempt.stop_at + self.grace_ms)

    @property
    def never_ends(self) -> bool:
        """Whether this is a service with no end in view, so that nothing may wait for its capacity."""
        return self.ends_at == NEVER and self.task_range.spec.service

    def yields_to(self, lane: Lane) -> bool:
        """Whether the lane's first task may preempt this attempt."""
        own = self.task_range.spec
        if not own.preemptible:
            return False
        if self.pausable and not (self.is_paused or self.can_pause or self.owes(lane)):
            return False
        guaranteed, borrowed = self.guaranteed and not self.beyond_quota, self.attempt.lender == lane.head.job
        if (guaranteed or lane.guaranteed) and self.attempt.group != lane.user_group:
            return lane.guaranteed and (borrowed or not guaranteed)
        return precedence(own.priority, self.beyond_quota) < lane.precedence + borrowed

    def notice_ms(self, for_guarantee: bool = False) -> int:
        """Returns how long the attempt may take to stop when it is preempted.

        A long grace period must not let anyone keep what is beyond their quota, or guaranteed to others.
        """
        if self.pausable:
            return self.pause_ms
        return self.short_grace_ms if self.beyond_quota or for_guarantee else self.task_range.spec.grace_ms

    # Pauses

    def follow_pause(self) -> None:
        """Derives what is held, and until when, from the attempt's record of its pauses."""
        attempt = self.attempt
        self.pause = pause = attempt.pauses.current if attempt.pauses else None
        self.grant, self.resumes_by, self.spare = self.whole, None, {}
        if pause:
            self.grant = self.lent * (not self.is_paused) + while_paused(self.whole, pause.gpu_bytes)
        self.ends_at = self.end_under(self.task_range.spec)

    def _pause_length_ms(self) -> int:
        """Returns for how long the current pause stops the time limit, as far as that is known."""
        if not (pause := self.pause):
            return 0
        if pause.held_by or (self.is_paused and self.resumes_by is None):
            return NEVER
        return (pause.retaken_at or self.resumes_by or pause.asked_at) + RESUME_MS - pause.asked_at

    @property
    def is_paused(self) -> bool:
        """Whether the attempt has given its CPUs and GPUs back."""
        return self.pause is not None and self.pause.phase is PausePhase.PAUSED

    @property
    def is_pausing(self) -> bool:
        return self.pause is not None and self.pause.phase is PausePhase.PAUSING and not self.attempt.stop

    @property
    def supports_pause(self) -> bool:
        history = self.attempt.pauses
        if self.task_range.state is not State.RUNNING or (history and history.failure):
            return False
        return self.worker.host.can_pause(self.attempt.grant)

    @property
    def can_pause(self) -> bool:
        """Whether an attempt that is not paused could be paused now, or is being paused."""
        if self.attempt.stop or not self.supports_pause:
            return False
        more = 0 if self.is_pausing else self.gpu_bytes - (self.pause.gpu_bytes if self.pause else 0)
        return not more or more <= min(self.worker.free.get(MEM, 0), self.worker.free.get(PEAK, 0))

    @property
    def pauses_for_bookings(self) -> bool:
        """An attempt that its user has paused may have come to overlap a booking, so it is paused again."""
        return self.pausable or self.attempt.pauses is not None

    @property
    def pause_ms(self) -> int:
        """The time that a pause is given. If the pause fails, what is left of it is the grace period."""
        if self.gpu_bytes:
            return _LONGEST_PAUSE_MS
        return max(_QUICKEST_PAUSE_MS, min(self.task_range.spec.grace_ms, _LONGEST_PAUSE_MS))

    @property
    def gpu_bytes(self) -> int:
        return self.worker.gpu_bytes(self.attempt.grant) if self.worker.machine.devices else 0

    @property
    def whole(self) -> Amounts:
        """What the attempt holds while it runs."""
        drawn = self.drawn_from.total if self.drawn_from else ()
        return tuple(pair for pair in self.attempt.grant if pair[0] not in drawn)

    @property
    def lent(self) -> Amounts:
        """What a pause gives back."""
        return given_back(self.attempt.grant)

    @property
    def kept(self) -> Amounts:
        """What the attempt holds once it is paused."""
        under_way = self.pause and self.pause.phase is not PausePhase.RESUMING
        gpu_bytes = self.pause.gpu_bytes if self.pause and under_way else self.gpu_bytes
        return while_paused(self.whole, gpu_bytes)

    def just_paused_in_vain(self, now: int) -> bool:
        """Whether the attempt was just resumed as soon as it had paused, which must not repeat itself."""
        history = self.attempt.pauses
        last = history and (history.current or (history.past[-1] if history.past else None))
        return bool(last and last.retaken_at and last.freed_at == last.retaken_at > now - RESUME_MS)

    def owes(self, lane: Lane) -> bool:
        """Whether a quota or a guarantee is at stake, which justifies a stop if a pause will not do."""
        return self.beyond_quota or (lane.guaranteed and self.attempt.group != lane.user_group)

    def kept_from(self, lane: Lane) -> Amounts:
        """Returns what the attempt still holds after it has yielded to the lane."""
        return self.kept if self.pausable and not self.owes(lane) else ()

    def ran_ms(self, now: int) -> int:
        """Returns how much of its time limit the attempt has used."""
        stopped_ms = self.attempt.pauses.stopped_ms if self.attempt.pauses else 0
        return (self.pause.asked_at if self.pause else now) - (self.attempt.started_at or 0) - stopped_ms

    def remaining_ms(self, now: int) -> int:
        """Returns for how long the attempt may hold its grant from when it next resumes."""
        claim_ms = self.task_range.spec.claim_ms
        return NEVER if claim_ms >= NEVER else max(0, claim_ms - self.ran_ms(now)) + RESUME_MS

    def allowance_ms(self, now: int) -> int:
        """Returns for how much longer the attempt may be paused for short jobs."""
        used_ms = self.attempt.pauses.lent_ms if self.attempt.pauses else 0
        if self.pause and self.is_paused:
            used_ms += now - (self.pause.freed_at or 0)
        return (self.task_range.spec.limit_ms or self.ran_ms(now)) // 4 - used_ms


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
        if shape.gpu or shape.gpu_mem_bytes:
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
        ids = [device.id for device in self.devices_for(shape)] if shape.gpu or shape.gpu_mem_bytes else []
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
