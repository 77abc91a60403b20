"""Runs failed or cancelled tasks again, and revives what failed because of them.

A retry is first planned and checked in full, which changes nothing. Carrying out the plan refuses nothing, so
a large plan can be stored and carried out in pieces.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from functools import cache, partial
from heapq import heappop, heappush, merge
from itertools import islice

from msgspec import Struct
from msgspec.structs import replace

from dibs.core.events import Revive, Target
from dibs.model import limits
from dibs.model.errors import InvalidError, NotAllowedError, nearest
from dibs.model.jobs.marks import Mark, MarkKind, Positions
from dibs.model.jobs.program import Program
from dibs.model.records import Changes, Dependency, SchedulingSpec, TaskRange
from dibs.model.resources import parse_shape
from dibs.model.states import ENDED, LIVE_CLAIM, After, Reason, State
from dibs.model.text.escaping import quote_short
from dibs.model.text.timestamps import NEVER
from dibs.server.api.ids import task_id, upstream_id
from dibs.server.api.principal import Principal
from dibs.server.api.schemas import Changed, Retry
from dibs.server.engine.commit_loop import CommitLoop
from dibs.server.engine.pacing import split
from dibs.server.jobs import validate
from dibs.server.jobs.control import ChosenTasks, JobControl, choose_for_retry
from dibs.server.jobs.hints import only_with_rerun
from dibs.store.tables.jobs import Queries

_NOTES = 10
_RANGES_IN_A_PART = 250
RETRYABLE = (State.FAILED, State.CANCELLED)
_REASONS = [reason.value for reason in Reason if reason is not Reason.PREEMPTED]


class RetriedTasks(Struct, array_like=True):
    """Tasks of one job that are to run again. The pieces of a large retry store this."""

    job: int
    windows: list[Positions]
    dependent: bool = False
    """Whether the request did not name the tasks, which failed because of tasks that it did name."""
    named: Sequence[int | None] = ()
    """What the request named of the job, for the audit log. Only the job's first part has this."""


class RetryPlan:
    """Works out and checks a retry."""

    def __init__(self, commit_loop: CommitLoop, caller: Principal, request: Retry) -> None:
        self._commit_loop = commit_loop
        self._queries = commit_loop.store.queries
        self._control = JobControl(commit_loop, caller)
        self._caller = caller
        self._request = request
        self._named: dict[int, set[int | None]] = {}
        self._programs: dict[int, Program] = {}
        self.chosen: dict[int, list[TaskRange]] = {}
        """The task ranges that the request names, and that can be retried."""
        self.parts: list[tuple[RetriedTasks, int]] = []
        """What to revive, in order, each with its number of task ranges."""
        self.answer = Changed(0, [])

    def work_out(self, targets: Sequence[Target]) -> Iterator[None]:
        """Fills in the plan, or refuses the retry. It yields wherever its caller may pause."""
        check_failure_reason(self._request.reason)
        for target in targets:
            self._named.setdefault(target.job, set()).add(target.position)
            yield
        for job in self._named:
            yield from self._choose(job)
        if not self.chosen:
            raise self._nothing_to_retry(targets)
        yield from _check_dependencies(self._commit_loop, self.chosen)
        yield from self._check_specs()
        yield from self._follow_dependents()

    def _choose(self, job: int) -> Iterator[None]:
        queries, reason = self._queries, self._request.reason
        if not queries.job(job):
            return
        self._programs[job] = self._commit_loop.store.programs.get(job).program
        if None in self._named[job] or queries.task_range(job, 0).spec.nodes > 1:
            self._named[job] = {None}
            found: Iterable[TaskRange] = queries.task_ranges(job, states=RETRYABLE)
        else:
            windows = [(one, one + 1) for one in sorted(one or 0 for one in self._named[job])]
            parts = (part for part in split(windows, _RANGES_IN_A_PART) if queries.job(job))
            found = (one for part in parts for one in _cut_out(queries, job, part, reason, Changes()))
        for task_range in found:
            if ended_for(task_range, reason):
                self.chosen.setdefault(job, []).append(task_range)
            yield
        yield

    def _nothing_to_retry(self, targets: Sequence[Target]) -> InvalidError:
        store, reason = self._commit_loop.store, self._request.reason
        what = task_id(store, targets[0].job, targets[0].position) if len(targets) == 1 else "those jobs"
        how = f"with the reason {reason}" if reason else "or was cancelled"
        return InvalidError(
            f"no task of {what} has failed {how}", "only failed or cancelled tasks can be retried"
        )

    def _check_specs(self) -> Iterator[None]:
        commit_loop, request = self._commit_loop, self._request
        checked, everything = cache(partial(_checked_spec, commit_loop, request)), list[TaskRange]()
        for job, task_ranges in self.chosen.items():
            if upstream := _pruned_upstream(self._queries, self._programs[job]):
                raise InvalidError(
                    f"job {job} needs the outputs of job {upstream}, which has been pruned",
                    "submit both again",
                )
            for task_range in task_ranges:
                task_range.spec = checked(task_range.spec)
                if request.time is not None and not self._caller.admin:
                    _check_admin_time_limit(self._control, task_range)
                validate.check_warning(self._programs[job].warning, task_range.spec.limit_ms)
                self.answer.count += task_range.size
                yield
            everything += task_ranges
        commit_loop.view.check_queue_limits(everything)

    def _follow_dependents(self) -> Iterator[None]:
        """Lists the chosen tasks, and the tasks that failed because they depend on those.

        Jobs are visited in the order of their ids, so each comes after all the jobs that it depends on.
        """
        pending, downstream = sorted(self.chosen), set[int]()
        while pending:
            job, failed = heappop(pending), list[TaskRange]()
            chosen = self.chosen.get(job, [])
            for task_range in self._failed_by_dependency(job) if job in downstream else ():
                if not _is_among(task_range, chosen):
                    failed.append(task_range)
                yield
            yield from self._add_parts(job, chosen, dependent=False)
            yield from self._add_parts(job, failed, dependent=True)
            if not self._caller.admin and len(self.answer.notes) < _NOTES:
                yield from self._note_holds(job, merge(chosen, failed, key=lambda one: one.first))
            for dependent in self._queries.dependents(job) if chosen or failed else ():
                if dependent not in downstream and dependent not in self.chosen:
                    heappush(pending, dependent)
                downstream.add(dependent)
            yield

    def _note_holds(self, job: int, task_ranges: Iterator[TaskRange]) -> Iterator[None]:
        held = dict[TaskRange, Mark]()
        while part := list(islice(task_ranges, _RANGES_IN_A_PART)):
            held |= self._control.binding_holds(part)
            yield
        if held:
            self.answer.notes.append(self._control.still_held(job, held))

    def _failed_by_dependency(self, job: int) -> Iterable[TaskRange]:
        queries, entry = self._queries, self._queries.job(job)
        if not (entry and entry.job.failed and (self._caller.admin or entry.user == self._caller.user)):
            return ()
        if _pruned_upstream(queries, self._commit_loop.store.programs.get(job).program):
            return ()
        failed = queries.task_ranges(job, states=[State.FAILED])
        return (one for one in failed if ended_for(one, Reason.DEPENDENCY))

    def _add_parts(self, job: int, task_ranges: list[TaskRange], dependent: bool) -> Iterator[None]:
        named = [] if dependent else list(self._named.get(job, ()))
        # The ranks of one job must come back in one commit.
        size = limits.NODES if task_ranges and task_ranges[0].spec.nodes > 1 else _RANGES_IN_A_PART
        for part in split(task_ranges, size):
            windows = [(one.first, one.end) for one in part]
            self.parts.append((RetriedTasks(job, windows, dependent, named), len(part)))
            named = []
            yield


def retry_tasks(
    commit_loop: CommitLoop, caller: Principal, targets: Sequence[Target], request: Retry
) -> Changed:
    """Queues the targets' failed or cancelled tasks again, and returns their number with any notes."""
    plan = RetryPlan(commit_loop, caller, request)
    for _ in plan.work_out(targets):
        pass
    revive(commit_loop, JobControl(commit_loop, caller), request, [part for part, _ in plan.parts])
    return plan.answer


def revive(
    commit_loop: CommitLoop, control: JobControl, request: Retry, parts: Iterable[RetriedTasks]
) -> None:
    """Carries out parts of a plan. It passes over the tasks that have since been retried or pruned."""
    store, queries = commit_loop.store, commit_loop.store.queries
    amended, logged = cache(partial(_spec_for_retry, commit_loop, request)), dict[int, ChosenTasks]()
    for part in parts:
        job, splits = part.job, Changes()
        entry = queries.job(job)
        if entry is None or _pruned_upstream(queries, store.programs.get(job).program):
            continue
        reason = Reason.DEPENDENCY if part.dependent else request.reason
        if not (task_ranges := _cut_out(queries, job, part.windows, reason, splits)):
            continue
        if splits.task_ranges:
            store.write(splits)
        for one in task_ranges:
            one.spec = _spec_for_revival(commit_loop, one.spec) if part.dependent else amended(one.spec)
        if request.time is not None and not part.dependent:
            positions = [(one.first, one.end) for one in task_ranges]
            control.limit(job, MarkKind.TIME, entry.user, positions, task_ranges[0].spec.limit_ms or 0)
        entry.job.after = queries.after(job)
        held = _carry_marks_over(commit_loop, control, task_ranges)
        endings = queries.endings(entry.job.after, (task_ranges[0].first, task_ranges[-1].end))
        commit_loop.apply(Revive(entry.job, task_ranges, endings, held))
        if part.named:
            logged[job] = choose_for_retry(entry.user, part.named)
    given = (request.given() | {"time": request.time}).items()
    detail = ", ".join(f"{name} {value}"[:50] for name, value in given if value is not None)
    control.record("retry", "retried", logged, detail)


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
    commit_loop: CommitLoop, control: JobControl, task_ranges: list[TaskRange]
) -> set[TaskRange]:
    """Applies an admin's time limit and priority to ranges of one job, and returns those that stay held.

    An admin's change to a whole array also binds the tasks that had ended by then, so the marks decide this,
    and not the ranges' old specs.
    """
    job, first, end = task_ranges[0].job, task_ranges[0].first, task_ranges[-1].end
    limited = any(one.spec.admin_limit_ms or one.spec.admin_priority is not None for one in task_ranges)
    if not (limited or any(commit_loop.store.marks.overlapping(job, kind, first, end) for kind in MarkKind)):
        return set()
    for kind in (MarkKind.CANCEL, MarkKind.HOLD):
        positions = [(task_range.first, task_range.end) for task_range in task_ranges]
        commit_loop.store.marks.put(job, kind, positions, None, control.admin or kind is MarkKind.CANCEL)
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
    return set(control.binding_holds(task_ranges))


def _cut_out(
    queries: Queries, job: int, windows: list[Positions], reason: str | None, splits: Changes
) -> list[TaskRange]:
    """Returns the task ranges to run again among some tasks, whose windows are in order.

    If tasks must be cut out of a range, the pieces of that range are added to `splits`.
    """
    chosen, rest = [], None
    for first, end in windows:
        while first < end:
            if rest is None or first >= rest.end:
                rest = queries.task_range(job, first)
            stop = min(end, rest.end)
            if rest.state in RETRYABLE and ended_for(rest, reason):
                before, tasks = copy(rest), copy(rest)
                before.end = tasks.first = first
                tasks.end = rest.first = stop
                if before.size or rest.size or (job, stop) in splits.task_ranges:
                    splits.task_ranges.update(
                        {(job, one.end): one for one in (before, tasks, rest) if one.size}
                    )
                chosen.append(tasks)
            first = stop
    return chosen


def _check_dependencies(commit_loop: CommitLoop, chosen: dict[int, list[TaskRange]]) -> Iterator[None]:
    """Refuses a retry in which every task would fail again at once, because of a failed dependency.

    A dependency that is part of the same retry does not count as failed. This yields where it may be paused.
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
            yield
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


def _is_among(task_range: TaskRange, in_order: list[TaskRange]) -> bool:
    at = bisect_left(in_order, task_range)
    return any((one.first, one.end) == (task_range.first, task_range.end) for one in in_order[at : at + 1])


def _pruned_upstream(queries: Queries, program: Program) -> int | None:
    return next((upstream for upstream, _ in program.passed_from if queries.job(upstream) is None), None)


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


def _spec_for_retry(commit_loop: CommitLoop, request: Retry, spec: SchedulingSpec) -> SchedulingSpec:
    limit_ms = spec.limit_ms if request.time is None else validate.parse_limit(request.time)
    needs = validate.needs_to_replace(request, spec.shape, commit_loop.settings)
    amended = replace(spec, shape=parse_shape(needs, spec.shape), limit_ms=limit_ms, keepalive_ms=None)
    amended = _without_ended_claim(commit_loop, amended)
    # The limits may have changed since the job was submitted.
    amended, _ = commit_loop.view.within_limits(amended, request.time is not None, grace_given=False)
    return _without_missed_deadline(commit_loop, amended)


def _checked_spec(commit_loop: CommitLoop, request: Retry, spec: SchedulingSpec) -> SchedulingSpec:
    amended = _spec_for_retry(commit_loop, request, spec)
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
