"""Says how quotas and guarantees hold a queued task back."""

from dibs.core.explain.answer import Why, job_ids
from dibs.core.queue.fair_share import Share
from dibs.core.queue.queue import Lane
from dibs.core.scheduler import Scheduler
from dibs.core.workers.capacity import exceeded, within
from dibs.core.workers.worker import WorkerState
from dibs.model.records import SchedulingSpec
from dibs.model.resources import MEM, PEAK, describe
from dibs.model.text.units import format_duration

_BEYOND = "Submitted with --preemptible, it could run beyond the quota while nobody else needs the capacity."


class SharingRules:
    """Adds to an answer the reasons that come from quotas and guarantees."""

    def __init__(self, why: Why, core: Scheduler, spec: SchedulingSpec, lane: Lane | None, now: int) -> None:
        self._now = now
        self._why = why
        self._core = core
        self._spec = spec
        self._lane = lane
        self._least = core.shares.least(spec)

    def quota(self) -> bool:
        """Adds a reason for each quota that the task would exceed. Returns whether one keeps it waiting."""
        spec, lane, held_back = self._spec, self._lane, False
        for share in self._core.shares.limiting(spec.user, spec.group) if lane else ():
            if spec.preemptible:
                for name in exceeded(share.quota_unused(), self._least)[:1]:
                    reason = "so it runs only in capacity that no work within a quota needs"
                    self._why.add("beyond quota", f"{_in_use(share, name, share.held)}, {reason}.")
            elif lane:
                over = exceeded(self._core.quotas.allowance(share, lane), self._least)
                for name in (name for name in over if name != PEAK or MEM not in over):
                    self._exceeds(share, name)
                    held_back = True
        return held_back

    def _exceeds(self, share: Share, name: str) -> None:
        core, spec, reason = self._core, self._spec, _in_use(share, name, share.charged)
        firm = [run for run in share.runs if not run.task_range.spec.preemptible]
        ids = job_ids([run for run in firm if name in dict(run.grant)])
        if name in exceeded(share.quota_left(), self._least):
            pass
        elif name in exceeded(core.shares.left_for(share, self._now, spec.claim_ms), self._least):
            booking = min(
                (one for one in share.bookings.values() if name in dict(one.grant)), key=lambda one: one.start
            )
            left = format_duration(max(0, booking.start - self._now))
            reason += f", and it might still run when booking {booking.id} needs the rest, in {left}"
            ids.append(booking.id)
            if booking.start > self._now and not spec.lease:
                hint = "With a --time that ends before the booking, it would fit in the quota."
                self._why.hints.append(hint)
        elif first := core.quotas.first(share):
            reason += f" and the rest kept for {core.claims.named([first.head.job])}, which is ahead of it"
            ids.append(first.head.job)
        self._why.add("quota", reason + ".", ids, None if spec.lease or spec.action else _BEYOND)

    def guarantee(self, workers: list[WorkerState]) -> bool:
        """Says whether a guarantee is for the task or against it. Returns whether one keeps it waiting."""
        guarantees, spec, lane = self._core.guarantees, self._spec, self._lane
        most = format_duration(self._core.policy.reclaim_within_ms)
        if lane and lane.guaranteed:
            reason = (
                f"It is within the guarantee of group {lane.user_group}, so it goes first and may preempt"
            )
            rule = f"Others may start only work there that can be preempted or that ends within {most}."
            self._why.add("", f"{reason}. {rule}")
        if not (lane and guarantees.restrict(lane)):
            return False
        workers = [worker for worker in workers if worker.fit(spec.shape, worker.total)]
        barred = [w for w in workers if not w.fit(spec.shape, within(w.total, guarantees.caps(lane, w)))]
        free = [worker for worker in barred if worker.fit(spec.shape, worker.free)]
        if not (free or (barred and len(barred) == len(workers))):
            return False
        alone, first = guarantees.for_spec(spec, self._now), None if lane.guaranteed else guarantees.first
        hint: str | None = f"With --preemptible, or a --time of at most {most}, it could use that capacity."
        hint = None if spec.lease or spec.action else hint  # Only a job has those flags.
        if first and any(w.fit(spec.shape, within(w.total, alone.caps(w, spec.nodes))) for w in barred):
            job = self._core.claims.named([first.head.job])
            reason = f"What the site has outside its guarantees is kept for {job}, which is ahead of it."
            self._why.add("guarantee", reason, [first.head.job], hint)
        else:
            due = [describe(*pair) for owed in alone.owed.values() for pair in owed.items() if pair[1] > 0]
            amounts = f", which may still take {' and '.join(due)}" if due else ""
            reason = (
                f"It needs capacity that is guaranteed to {alone.owed_to}{amounts}. Others may use that "
                f"only with work that can be preempted or that ends within {most}."
            )
            self._why.add("guarantee", reason, hint=hint)
        return True


def _in_use(share: Share, name: str, held: dict[str, int]) -> str:
    shown = MEM if name == PEAK else name
    quota, used = describe(shown, share.most[name]), describe(name, held.get(name, 0))
    name = share.name[0].upper() + share.name[1:] if " " in share.name else share.name
    return f"{name}'s quota is {quota}, with {used} in use"
