"""Models an attempt that has not ended: what it holds, until when, and to whom it yields."""

from typing import TYPE_CHECKING

from dibs.core.queue.queue import Lane, precedence
from dibs.core.workers.capacity import Capacity
from dibs.model.jobs.pauses import Pause, PausePhase, given_back, while_paused
from dibs.model.records import Attempt, SchedulingSpec, TaskRange
from dibs.model.resources import MEM, PEAK, Amounts
from dibs.model.states import State
from dibs.model.text.timestamps import NEVER
from dibs.model.text.units import MINUTE, SECOND

if TYPE_CHECKING:
    from dibs.core.workers.worker import WorkerState

RESUME_MS = MINUTE
"""The time that plans allow for a paused attempt to start running again."""
_QUICKEST_PAUSE_MS, _LONGEST_PAUSE_MS = 5 * SECOND, MINUTE


def time_to_pause_ms(spec: SchedulingSpec, on_gpus: bool) -> int:
    return _LONGEST_PAUSE_MS if on_gpus else max(_QUICKEST_PAUSE_MS, min(spec.grace_ms, _LONGEST_PAUSE_MS))


def shortest_gap_ms(pause_ms: int) -> int:
    """Returns how long a pausable attempt must have before a booking. Its pause may begin halfway there."""
    return 2 * pause_ms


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
        "key",
        "own_guarantee_applies",
        "pause",
        "pool_deadline",
        "resumes_by",
        "short_grace_ms",
        "spare",
        "spared_until",
        "task_range",
        "waived",
        "worker",
        "worker_deadline",
    )

    def __init__(self, attempt: Attempt, task_range: TaskRange, worker: "WorkerState") -> None:
        self.attempt = attempt
        self.key = attempt.key
        self.task_range = task_range
        self.worker = worker
        self.grant = attempt.grant
        """What is held now. During a pause, that differs from the attempt's own grant."""
        self.pause: Pause | None = None
        self.resumes_by: int | None = None
        """When a paused attempt's CPUs and GPUs are certain to be free, or None if it has no way back yet."""
        self.spare: Capacity = {}
        """The CPUs and GPUs that others may still hold at that time."""
        self.own_guarantee_applies = False
        """Whether the way back is within its group's guarantee. `WaysBack` sets these three."""
        self.drawn_from: WorkerState | None = None
        """The inside of the pool booking that gives the attempt its site resources. `grant` omits them."""
        self.worker_deadline = self.pool_deadline = self.deadline = NEVER
        """When a booking needs this capacity, or when the claim that the attempt runs inside ends.

        That is the earlier of the two times for the worker and for the site's pools.
        """
        self.ends_at = self.own_end(task_range.spec)
        self.beyond_quota = self.guaranteed = False
        """Whether a preemptible attempt exceeds a quota, and whether it is within its group's guarantee."""
        self.spared_until = 0
        """Until when `Placement` puts off preempting the attempt."""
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
        end = self.own_end(spec)
        return end if end < self.deadline else self.deadline

    def own_end(self, spec: SchedulingSpec) -> int:
        """Returns when the attempt must end by its time limit or by being stopped, ignoring bookings."""
        attempt = self.attempt
        end = (attempt.started_at or 0) + spec.claim_ms
        if attempt.pauses:
            end += attempt.pauses.stopped_ms + self._pause_length_ms()
        if attempt.stop_at is not None:
            end = min(end, attempt.stop_at + self.grace_ms)
        return end if end < NEVER else NEVER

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

    def stays_paused_for(self, lane: Lane) -> bool:
        """Whether the lane's first task may take what this attempt needs for its way back.

        Guarantees count what a paused attempt has given back as reclaimable, even if it cannot be preempted.
        """
        if self.task_range.spec.preemptible:
            return self.yields_to(lane)
        return lane.guaranteed and self.attempt.group != lane.user_group and not self.own_guarantee_applies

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
        return time_to_pause_ms(self.task_range.spec, bool(self.gpu_bytes))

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
