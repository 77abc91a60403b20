"""Runs failed or cancelled tasks again, and revives what failed because of them."""

from collections.abc import Sequence
from copy import copy
from heapq import heappop, heappush

from msgspec.structs import replace

from dibs.core.events import Revive, Target
from dibs.model.errors import InvalidError, NotAllowedError, nearest
from dibs.model.jobs.marks import MarkKind
from dibs.model.records import Changes, Dependency, SchedulingSpec, TaskRange
from dibs.model.resources import parse_shape
from dibs.model.states import ENDED, LIVE_CLAIM, After, Reason, State
from dibs.model.text.escaping import quote_short
from dibs.model.text.timestamps import NEVER
from dibs.server.api.ids import task_id, upstream_id
from dibs.server.api.principal import Principal
from dibs.server.api.schemas import Changed, Retry
from dibs.server.engine.commit_loop import CommitLoop
from dibs.server.jobs import validate
from dibs.server.jobs.control import JobControl, choose_for_retry
from dibs.server.jobs.hints import only_with_rerun
from dibs.server.jobs.submit import endings
from dibs.store.tables.jobs import Queries

_NOTES = 10
RETRYABLE = (State.FAILED, State.CANCELLED)
_REASONS = [reason.value for reason in Reason if reason is not Reason.PREEMPTED]


def retry_tasks(
    commit_loop: CommitLoop, caller: Principal, targets: Sequence[Target], request: Retry
) -> Changed:
    """Queues the targets' failed or cancelled tasks again, and returns their number with any notes."""
    check_failure_reason(request.reason)
    positions: dict[int, set[int | None]] = {}
    for target in targets:
        multi_node = commit_loop.store.queries.task_range(target.job, 0).spec.nodes > 1
        positions.setdefault(target.job, set()).add(None if multi_node else target.position)
    splits = Changes()
    chosen = {
        job: _select_ranges(commit_loop, job, wanted, request.reason, splits)
        for job, wanted in positions.items()
    }
    task_ranges = [task_range for task_ranges in chosen.values() for task_range in task_ranges]
    if not task_ranges:
        what = (
            task_id(commit_loop.store, targets[0].job, targets[0].position)
            if len(targets) == 1
            else "those jobs"
        )
        how = f"with the reason {request.reason}" if request.reason else "or was cancelled"
        raise InvalidError(
            f"no task of {what} has failed {how}", "only failed or cancelled tasks can be retried"
        )
    _check_dependencies(commit_loop, chosen)
    for job in filter(chosen.get, chosen):
        if upstream := _pruned_upstream(commit_loop, job):
            raise InvalidError(
                f"job {job} needs the outputs of job {upstream}, which has been pruned", "submit both again"
            )
    amended = {
        spec: _spec_for_retry(commit_loop, spec, request)
        for spec in {task_range.spec for task_range in task_ranges}
    }
    control = JobControl(commit_loop, caller)
    for task_range in task_ranges:
        task_range.spec = amended[task_range.spec]
        if request.time is not None and not caller.admin:
            _check_admin_time_limit(control, task_range)
        validate.check_warning(
            commit_loop.store.programs.get(task_range.job).program.warning, task_range.spec.limit_ms
        )
    commit_loop.view.check_queue_limits(task_ranges)
    tasks = sum(task_range.size for task_range in task_ranges)
    commit_loop.store.write(splits)
    chosen = {job: task_ranges for job, task_ranges in chosen.items() if task_ranges}
    for job, task_ranges in chosen.items() if request.time is not None else ():
        spec = task_ranges[0].spec
        control.limit(
            job, MarkKind.TIME, spec.user, [(one.first, one.end) for one in task_ranges], spec.limit_ms or 0
        )
    notes = _revive(commit_loop, caller, chosen)
    control.record(
        "retry",
        "retried",
        {job: choose_for_retry(ranges[0].spec.user, [*positions[job]]) for job, ranges in chosen.items()},
        ", ".join(
            f"{name} {value}"[:50]
            for name, value in (request.given() | {"time": request.time}).items()
            if value is not None
        ),
    )
    return Changed(tasks, notes[:_NOTES])


def check_failure_reason(reason: str | None) -> None:
    if reason is not None and reason not in _REASONS:
        hint = nearest(reason, _REASONS) or f"the reasons are {', '.join(_REASONS)}"
        raise InvalidError(f"no task fails with the reason {quote_short(reason)}", hint)


def _check_admin_time_limit(control: JobControl, task_range: TaskRange) -> None:
    mark = control.binding_mark(MarkKind.TIME, task_range)
    if mark and (task_range.spec.limit_ms or 0) > mark.value:
        raise NotAllowedError(
            f"job {task_range.job} was {mark}, so only an admin can raise that limit", "leave out --time"
        )


def _carry_marks_over(
    commit_loop: CommitLoop, caller: Principal, task_ranges: list[TaskRange], notes: list[str]
) -> set[TaskRange]:
    """Applies an admin's time limit and priority to ranges of one job, and returns those that stay held.

    An admin's change to a whole array also binds the tasks that had ended by then, so the marks decide this,
    and not the ranges' old specs.
    """
    control, job = JobControl(commit_loop, caller), task_ranges[0].job
    limited = any(one.spec.admin_limit_ms or one.spec.admin_priority is not None for one in task_ranges)
    if not (limited or commit_loop.store.marks.summary(job, 0, NEVER)):
        return set()
    for kind in (MarkKind.CANCEL, MarkKind.HOLD):
        positions = [(task_range.first, task_range.end) for task_range in task_ranges]
        commit_loop.store.marks.put(job, kind, positions, None, caller.admin or kind is MarkKind.CANCEL)
    for task_range in task_ranges:
        spec = replace(task_range.spec, admin_limit_ms=None, admin_priority=None)
        if mark := control.binding_mark(MarkKind.TIME, task_range):
            spec = replace(spec, cut_short=spec.cut_short or mark.value < (spec.limit_ms or NEVER))
            spec = replace(spec, admin_limit_ms=mark.value, limit_ms=min(spec.limit_ms or NEVER, mark.value))
        else:
            spec = replace(spec, cut_short=False)
        if mark := control.binding_mark(MarkKind.PRIORITY, task_range):
            spec = replace(spec, admin_priority=mark.value, priority=min(spec.priority, mark.value))
        task_range.spec = spec
    if held := {one: mark for one in task_ranges if (mark := control.binding_mark(MarkKind.HOLD, one))}:
        notes.append(control.still_held(job, held))
    return set(held)


def _select_ranges(
    commit_loop: CommitLoop, job: int, wanted: set[int | None], reason: str | None, splits: Changes
) -> list[TaskRange]:
    """Returns the task ranges to run again.

    If a single task must be cut out of a range, the pieces of that range are added to `splits`.
    """
    queries = commit_loop.store.queries
    if None in wanted:
        return [
            task_range
            for task_range in queries.task_ranges(job, states=RETRYABLE)
            if ended_for(task_range, reason)
        ]
    chosen = []
    task_range = None
    for position in sorted(position for position in wanted if position is not None):
        if task_range is None or position >= task_range.end:
            task_range = queries.task_range(job, position)
        if task_range.state in RETRYABLE and ended_for(task_range, reason):
            before, task = copy(task_range), copy(task_range)
            before.end = task.first = position
            task.end = task_range.first = position + 1
            splits.task_ranges.update(
                {(job, part.end): part for part in (before, task, task_range) if part.size}
            )
            chosen.append(task)
    return chosen


def _check_dependencies(commit_loop: CommitLoop, chosen: dict[int, list[TaskRange]]) -> None:
    """Refuses a retry in which every task would fail again at once, because of a failed dependency.

    A dependency that is part of the same retry does not count as failed.
    """
    queries, cause = commit_loop.store.queries, None
    for job, task_ranges in chosen.items():
        after = queries.after(job)
        for task_range in task_ranges:
            unmet = (
                one
                for bit, one in enumerate(after)
                if task_range.unmet >> bit & 1 and not chosen.get(one.upstream)
            )
            failed = next((one for one in unmet if _cannot_meet(queries, one, task_range)), None)
            if failed is None:
                return
            cause = job, failed
    if cause:
        job, dependency = cause
        name = upstream_id(commit_loop.store, dependency)
        if queries.job(dependency.upstream) is None:
            raise InvalidError(f"job {job} depends on job {name}, which has been pruned", "submit it again")
        if dependency.kind is After.FAILURE:
            raise InvalidError(
                f"job {job} waits for job {name} to fail, and that job succeeded",
                f"dibs rerun {job} --without after-failure runs a copy",
            )
        raise InvalidError(
            f"job {job} depends on job {name}, which did not succeed", f"dibs retry {name} revives both"
        )


def _pruned_upstream(commit_loop: CommitLoop, job: int) -> int | None:
    upstreams = commit_loop.store.programs.get(job).program.passed_from
    return next(
        (upstream for upstream, _ in upstreams if commit_loop.store.queries.job(upstream) is None), None
    )


def _cannot_meet(queries: Queries, dependency: Dependency, task_range: TaskRange) -> bool:
    kind, upstream, position = dependency
    entry = queries.job(upstream)
    if kind is After.ANY or entry is None:
        return kind is not After.ANY
    position = task_range.first if kind is After.EACH else position
    state = entry.state if position is None else queries.task_range(upstream, position).state
    return state in ENDED and not kind.is_met(state is State.SUCCEEDED)


def ended_for(task_range: TaskRange, reason: str | None) -> bool:
    return reason is None or reason == (
        (task_range.outcome and task_range.outcome.reason) or Reason.CANCELLED
    )


def _spec_for_retry(commit_loop: CommitLoop, spec: SchedulingSpec, request: Retry) -> SchedulingSpec:
    limit_ms = spec.limit_ms if request.time is None else validate.parse_limit(request.time)
    needs = validate.needs_to_replace(request, spec.shape, commit_loop.settings)
    amended = replace(spec, shape=parse_shape(needs, spec.shape), limit_ms=limit_ms, keepalive_ms=None)
    amended = _without_ended_claim(commit_loop, amended)
    # The limits may have changed since the job was submitted.
    amended, _ = commit_loop.view.within_limits(amended, request.time is not None, grace_given=False)
    amended = _without_missed_deadline(commit_loop, amended)
    commit_loop.view.check_times(amended)
    if (amended.shape, amended.claim) != (spec.shape, spec.claim) or amended.claim:
        with only_with_rerun("--wait-for-worker", "--preemptible", "--nodes"):
            commit_loop.view.check_needs(amended)
    return amended


def _spec_for_revival(commit_loop: CommitLoop, spec: SchedulingSpec) -> SchedulingSpec:
    spec = _without_missed_deadline(commit_loop, _without_ended_claim(commit_loop, spec))
    return commit_loop.view.within_limits(spec, time_given=False, grace_given=False)[0]


def _without_missed_deadline(commit_loop: CommitLoop, spec: SchedulingSpec) -> SchedulingSpec:
    """Drops a deadline that can no longer be met, since the task would only fail again."""
    return spec if spec.last_start > commit_loop.now else replace(spec, end_by=None)


def _without_ended_claim(commit_loop: CommitLoop, spec: SchedulingSpec) -> SchedulingSpec:
    """Drops a lease or booking that has ended from a spec, so that the task joins the ordinary queue."""
    claim = commit_loop.view.claims.get(spec.claim or 0)
    return spec if claim and claim.state in LIVE_CLAIM else replace(spec, claim=None, least_gap_ms=0)


def _revive(commit_loop: CommitLoop, caller: Principal, chosen: dict[int, list[TaskRange]]) -> list[str]:
    """Revives the chosen tasks, and the tasks that failed because they depend on those. Returns any notes.

    Jobs are visited in the order of their ids, so each comes after all the jobs that it depends on.
    """
    queries = commit_loop.store.queries
    pending, downstream, notes = sorted(chosen), set[int](), list[str]()
    while pending:
        job_id = heappop(pending)
        task_ranges = {task_range.end: task_range for task_range in chosen.get(job_id, ())}
        if job_id in downstream:
            for task_range in queries.task_ranges(job_id, states=[State.FAILED]):
                if ended_for(task_range, Reason.DEPENDENCY):
                    task_ranges.setdefault(
                        task_range.end,
                        replace(task_range, spec=_spec_for_revival(commit_loop, task_range.spec)),
                    )
        if not task_ranges or (entry := queries.job(job_id)) is None:
            continue
        if (entry.user != caller.user and not caller.admin) or _pruned_upstream(commit_loop, job_id):
            continue
        entry.job.after = queries.after(job_id)
        held = _carry_marks_over(commit_loop, caller, revived := sorted(task_ranges.values()), notes)
        commit_loop.apply(Revive(entry.job, revived, endings(queries, entry.job.after), held))
        for dependent in queries.dependents(job_id):
            if dependent not in downstream and dependent not in chosen:
                heappush(pending, dependent)
            downstream.add(dependent)
    return notes
