"""Explains in plain words why a task waits, for `dibs why`.

Nothing here decides anything. A new rule that can hold a task back needs a reason here too, or users will see
a task that waits with no cause.
"""

from itertools import product

from msgspec.structs import replace

from dibs.core.explain import start_estimate
from dibs.core.explain.answer import Why, job_ids
from dibs.core.explain.blockers import Obstacles, closed_gpus
from dibs.core.explain.pauses import explain_pause, ways_back
from dibs.core.explain.pools import short_of_pools
from dibs.core.explain.selectors import accepted_workers
from dibs.core.explain.sharing import SharingRules
from dibs.core.explain.unschedulable import why_unschedulable
from dibs.core.jobs.retry_policy import SHORT_RUNS, expiry
from dibs.core.jobs.tasks import needs_cache_key
from dibs.core.queue.queue import Lane
from dibs.core.scheduler import Scheduler
from dibs.core.workers.active_attempt import ActiveAttempt
from dibs.core.workers.capacity import lacking
from dibs.core.workers.worker import WorkerState
from dibs.model.jobs import prepare_needs
from dibs.model.records import Claim, JobRecord, SchedulingSpec, TaskRange
from dibs.model.resources import PEAK, Amounts, Shape, describe
from dibs.model.states import After, ClaimState, State
from dibs.model.text.escaping import listed, plural
from dibs.model.text.timestamps import NEVER
from dibs.model.text.units import format_duration

_WORKERS_SHOWN = 3
_WAITS_FOR = {
    After.SUCCESS: "It waits for {} to succeed.",
    After.ANY: "It waits for {} to end.",
    After.EACH: "Each task waits for the task with the same index in {} to succeed.",
    After.FAILURE: "It waits for {} to fail or be cancelled.",
}


def explain(
    core: Scheduler,
    task_range: TaskRange,
    now: int,
    offset: int = 0,
    briefly: bool = False,
    admin: bool = False,
) -> Why:
    """Explains the wait of the task at `offset` in a task range. `briefly` stops at the short reason."""
    why = Why()
    if task_range.state is State.WAITING:
        _waiting(why, core.tasks.jobs[task_range.job], task_range, now)
    elif task_range.state is State.PREPARING:
        _preparing(why, core.runs.by_range[task_range])
    elif (run := core.runs.by_range.get(task_range)) and run.pause:
        explain_pause(why, core, run, now)
        return why
    elif run:
        why.add("next", f"It has been sent to {run.worker.name}, and starts when a task there ends.")
    elif task_range.spec.claim in core.claims.expired_tasks.unfinished:
        why.add("about to fail", f"It is about to fail, because {expiry(task_range.spec.claim)}.")
    elif task_range.spec.claim and core.fleet.confines(task_range.spec):
        _step_waits(why, task_range.spec)
        _inside(why, core, core.claims.live[task_range.spec.claim], task_range.spec.shape, now)
    else:
        _Queued(why, core, task_range, now, admin).explain(offset, briefly)
    if task_range.spec.end_by is not None and not (task_range.source or task_range.verdict):
        left = format_duration(max(0, task_range.spec.last_start - now))
        why.add("deadline", f"It fails unless it starts within {left}, because of its --deadline.")
    return why


def _preparing(why: Why, run: ActiveAttempt) -> None:
    holding = f", and its prepare step holds {_amounts(run.grant)}" if run.runs_step else ""
    why.add("preparing", f"It is preparing on {run.worker.name}{holding}.")


def _step_waits(why: Why, spec: SchedulingSpec) -> None:
    if spec.deferred:
        needs = "every CPU" if spec.shape.all_cpu else _amounts(spec.shape.amounts)
        why.add("waits to prepare", f"Its prepare step waits for {needs} on {spec.shape.staged_on}.")


def _amounts(amounts: Amounts) -> str:
    return " and ".join(describe(*pair) for pair in amounts if pair[0] != PEAK)


def _waiting(why: Why, job: JobRecord, task_range: TaskRange, now: int) -> None:
    if task_range.source:
        why.add(
            f"same as job {task_range.source[0]}",
            f"It shares the run of job {task_range.source[0]}, which is identical.",
            [task_range.source[0]],
        )
    elif task_range.spec.cache and needs_cache_key(task_range):
        why.add("looking for a result", "Its inputs are being compared with those of earlier jobs.")
    if task_range.verdict:
        why.add("other ranks", "This rank has ended, and waits for the other ranks to end.")
    if task_range.held:
        why.add("held", "It is held.", hint=f"dibs unhold {job.id} releases it.")
    unmet = [one for bit, one in enumerate(job.after) if task_range.unmet >> bit & 1]
    for (kind, sentence), whole in product(_WAITS_FOR.items(), (True, False)):
        ids = [one.upstream for one in unmet if one.kind is kind and (one.position is None) == whole]
        if ids:
            jobs = listed("job", list(dict.fromkeys(ids)))
            named = jobs if whole else f"{plural(len(ids), 'task')} of {jobs}"
            why.add(f"after {named}", sentence.format(named), ids)
    if task_range.wake_at is not None:
        left = format_duration(task_range.wake_at - now)
        if task_range.delayed:
            why.add(
                f"delayed for {left}",
                f"It was given a start time with --at, and joins the queue in {left}.",
                hint=f"dibs update {job.id} --at now queues it at once.",
            )
        elif short_runs := task_range.spec.short_runs:
            why.add(
                f"requeued in {left}",
                f"Its last {short_runs} attempts ended almost at once, so it is requeued in {left}. "
                f"It fails at {SHORT_RUNS} in a row.",
            )
        elif task_range.spec.cron:
            why.add(
                f"next run in {left}",
                f"Its next run ({task_range.spec.cron}, {task_range.spec.timezone}) is in {left}.",
            )
        else:
            why.add(f"restarts in {left}", f"The service ended, and restarts in {left}.")
        if not (task_range.held or task_range.unmet or task_range.wake_at == NEVER):
            why.start = task_range.wake_at


def _inside(why: Why, core: Scheduler, claim: Claim, shape: Shape, now: int) -> None:
    name = f"{claim.kind} {claim.id}"
    if claim.state is ClaimState.TENTATIVE:
        confirmed = f"{name} is confirmed" if claim.awaits_its_series else f"every site has confirmed {name}"
        why.add(f"until {name}", f"It starts when {confirmed}, and it opens.", [claim.id])
    elif claim.state is ClaimState.CONFIRMED:
        why.add(
            f"until {name}",
            f"It starts when {name} opens, in {format_duration(claim.start - now)}.",
            [claim.id],
        )
        why.start = max(now, claim.start)
    elif inner := core.claims.open.get(claim.id):
        ids = job_ids(list(inner.runs.values()))
        ways_back(why, inner, [], now)
        trouble = inner.parent_claim and inner.parent_claim.worker.fault
        cause = (
            f"its worker takes no work: {trouble}" if trouble else f"it is in use by {core.claims.named(ids)}"
        )
        closed_gpus(why, inner, shape)
        if trouble or ids or not why.reasons:
            why.add(f"{name} is full", f"It waits for capacity in {name}: {cause}.", ids)
    else:
        why.add(f"until {name}", f"It starts when {name} is granted.", [claim.id])


class _Queued:
    """Collects the reasons why a queued task has not started."""

    def __init__(self, why: Why, core: Scheduler, task_range: TaskRange, now: int, admin: bool) -> None:
        self._why = why
        self._top_priority = (
            NEVER if admin else core.shares.max_priority(task_range.spec.user, task_range.spec.group)
        )
        self._core = core
        self._task_range = task_range
        self._spec = task_range.spec
        self._now = now
        self._named = core.claims.named
        self._lane = core.queue.lanes.get(task_range.spec) if task_range.in_lane else None
        self._sharing = SharingRules(why, core, task_range.spec, self._lane, now)

    def explain(self, offset: int, briefly: bool) -> None:
        core, why, shape = self._core, self._why, self._spec.shape
        whole = (
            self._spec if shape.staged_on else replace(self._spec, shape=prepare_needs.covering(self._spec))
        )
        found, may_borrow = why_unschedulable(whole, core.fleet), core.providers.can_supply(self._spec)
        if found and may_borrow:
            if not self._max_running() | self._sharing.quota() | self._pools():
                self._borrowing()
            return
        if found := None if may_borrow else core.providers.why_unschedulable(self._spec, found, self._now):
            hint = None if "--wait-for-worker" in found[1] else f"{found[1][0].upper()}{found[1][1:]}."
            counting = ", counting its prepare step" * (whole.shape != shape)
            why.add("no worker fits", f"No worker can run it{counting}: {found[0]}.", hint=hint)
            return
        candidates = accepted_workers(why, core, self._spec, list(core.fleet.eligible_workers(whole.shape)))
        if not candidates:
            return
        if unprepared := core.tasks.unprepared.lanes.get(self._spec):
            self._to_prepare(unprepared, candidates)
            if may_borrow and not core.prepare_placement.blocking_limit(unprepared):
                self._borrowing()
            return
        _step_waits(why, self._spec)
        if shape.staged_on and not self._spec.deferred:
            why.add("", f"It has prepared on {shape.staged_on}, and waits for capacity there.")
        usable = sorted((worker for worker in candidates if worker.usable), key=self._distance)
        limited = self._max_running() | self._sharing.quota() | self._pools()
        limited |= self._sharing.guarantee(usable)
        if (nodes := self._spec.nodes) > 1:
            ready = sum(worker.fit(shape, worker.free) is not None for worker in usable)
            why.add(
                f"needs {nodes} workers",
                f"It needs capacity on {nodes} workers at once; {ready} have it now.",
            )
        for worker in usable[: 1 if briefly else _WORKERS_SHOWN]:
            Obstacles(why, core, self._task_range, self._lane, self._now, self._top_priority).on(worker)
        if len(usable) > _WORKERS_SHOWN:
            why.add(
                "",
                f"None of the {len(usable) - _WORKERS_SHOWN:,} other workers "
                "that are large enough can take it.",
            )
        for worker in [worker for worker in candidates if not worker.usable][:_WORKERS_SHOWN]:
            why.add("worker unavailable", f"{worker.name} takes no work: {worker.unusable_reason}.")
        if may_borrow and not limited:
            self._borrowing()
        if self._lane and not (briefly and why.short):
            ahead = start_estimate.ahead_of(core, self._lane, self._task_range)
            ahead += [(self._task_range, offset)] if offset else []
            self._order(ahead)
            if not (limited or briefly):
                why.forecast = start_estimate.forecast(
                    core, self._lane, self._task_range, ahead, usable, self._now
                )

    def _borrowing(self) -> None:
        for short, reason in self._core.providers.explain_borrowing(self._spec, self._now):
            self._why.add(short, reason)

    def _to_prepare(self, lane: Lane, candidates: list[WorkerState]) -> None:
        if cause := self._core.prepare_placement.blocking_limit(lane):
            words = {
                "max-running": "its job's --max-running",
                "quota": "the quota",
                "pool": "a site resource",
            }
            self._why.add(
                cause, f"It waits to prepare: the tasks that run or have prepared take all of {words[cause]}."
            )
            return
        for worker in candidates[:_WORKERS_SHOWN]:
            ids = job_ids([*worker.staged.values()] or [*worker.runs.values()])
            if not worker.fit(self._spec.shape, worker.total):
                closed_gpus(self._why, worker, self._spec.shape)
                continue
            cause = worker.unusable_reason or f"{self._named(ids)} must go first"
            self._why.add(
                "waits to prepare",
                f"It waits for a place in the prefetch window of {worker.name}: {cause}.",
                ids,
            )

    def _distance(self, worker: WorkerState) -> tuple[bool, int, float]:
        own = any(earmark.lane is self._lane for earmark in self._core.earmarks.get(worker, ()))
        return not own, len(lacking(worker.free, self._spec.shape.least)), worker.load

    def _max_running(self) -> bool:
        if capped := self._core.tasks.capped(self._task_range):
            reason = f"Its job is at its --max-running of {self._spec.max_running}."
            if self._spec.executor:
                reason = f"Its executor is at its max_workers of {self._spec.max_running}."
            self._why.add("max-running", reason, [self._task_range.job])
        return capped

    def _pools(self) -> bool:
        lane, job = self._lane, self._task_range.job
        return lane is not None and short_of_pools(self._why, self._core, lane, job, self._now)

    def _order(self, ahead: list[tuple[TaskRange, int]]) -> None:
        groups: dict[str, list[tuple[TaskRange, int]]] = {}
        for entry in ahead:
            groups.setdefault(self._precedence(entry[0].spec), []).append(entry)
        for cause, entries in groups.items():
            ids = list(dict.fromkeys(task_range.job for task_range, _ in entries))
            tasks = sum(count for _, count in entries)
            reason = f"It is behind {plural(tasks, 'task')} of {self._named(ids)}: {cause}."
            self._why.add(f"behind {self._named(ids[:1])}", reason, ids)
        top = max((task_range.spec.priority for task_range, _ in ahead), default=0) + 1
        lanes = [self._core.queue.lanes[task_range.spec] for task_range, _ in ahead]
        helps = self._lane and not self._lane.beyond_quota and not any(lane.guaranteed for lane in lanes)
        if ahead and helps and top <= self._top_priority:
            self._why.hints.append(
                f"It would go first after: dibs update {self._task_range.job} --priority {top}"
            )

    def _precedence(self, other: SchedulingSpec) -> str:
        spec, shares, lane = self._spec, self._core.shares, self._core.queue.lanes[other]
        if lane.guaranteed and lane is not self._lane:
            return f"it is within the guarantee of group {lane.user_group}"
        if self._lane and self._lane.beyond_quota and not lane.beyond_quota:
            return "work within a quota goes first"
        if other.priority > spec.priority:
            return "a higher priority"
        if not self._core.policy.fair or (other.user, other.limit_ms) == (spec.user, spec.limit_ms):
            return "queued earlier"
        (their_top, theirs), (our_top, ours) = (shares.usage_rank(one, self._now) for one in (other, spec))
        top = shares.of(spec.user, spec.group)[-1]
        if their_top < our_top and (lane.user_group or top is not shares[spec.user]):
            return f"groups or users who have had less of their fair share than {top.name}"
        if (their_top, theirs) < (our_top, ours):
            return f"users who have had less of their fair share than {spec.user}"
        return "they have waited longer for their expected run time"
