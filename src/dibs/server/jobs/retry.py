"""Runs failed or cancelled tasks again, and revives what failed because of them."""

from collections.abc import Sequence
from copy import copy
from heapq import heappop, heappush

from msgspec.structs import replace

from dibs.core.events import Revive, Target
from dibs.model.errors import InvalidError, nearest
from dibs.model.records import Changes, SchedulingSpec, TaskRange
from dibs.model.resources import parse_shape
from dibs.model.states import LIVE_CLAIM, After, Reason, State
from dibs.model.text.escaping import quote_short
from dibs.server.api.ids import task_id
from dibs.server.api.schemas import Retry
from dibs.server.engine.commit_loop import CommitLoop, Principal
from dibs.server.jobs import validate
from dibs.server.jobs.submit import endings
from dibs.store.tables.jobs import Queries

_RETRYABLE = (State.FAILED, State.CANCELLED)
_REASONS = [reason.value for reason in Reason if reason is not Reason.PREEMPTED]


def retry(site: CommitLoop, caller: Principal, targets: Sequence[Target], request: Retry) -> int:
    """The number of the targets' tasks that will run again."""
    if request.reason is not None and request.reason not in _REASONS:
        hint = nearest(request.reason, _REASONS) or f"the reasons are {', '.join(_REASONS)}"
        raise InvalidError(f"no task fails with the reason {quote_short(request.reason)}", hint)
    positions: dict[int, set[int | None]] = {}
    for target in targets:
        as_one = site.store.queries.span(target.job, 0).terms.nodes > 1
        positions.setdefault(target.job, set()).add(None if as_one else target.position)
    parts = Changes()
    chosen = {job: _choose(site, job, wanted, request.reason, parts) for job, wanted in positions.items()}
    spans = [span for spans in chosen.values() for span in spans]
    if not spans:
        what = task_id(site.store, targets[0].job, targets[0].position) if len(targets) == 1 else "those jobs"
        how = f"with the reason {request.reason}" if request.reason else "or was cancelled"
        raise InvalidError(f"no task of {what} has failed {how}", "only those can be retried")
    _check_not_doomed(site, chosen)
    for job in filter(chosen.get, chosen):
        if maker := _pruned_maker(site, job):
            raise InvalidError(
                f"job {job} needs the outputs of job {maker}, which has been pruned", "submit both anew"
            )
    amended = {terms: _amended(site, terms, request) for terms in {span.terms for span in spans}}
    for span in spans:
        span.terms = amended[span.terms]
        validate.check_warning(site.store.programs.get(span.job).program.warning, span.terms.limit_ms)
    site.core.admission.check_bound(spans)
    tasks = sum(span.size for span in spans)
    site.store.write(parts)
    _revive(site, caller, {job: spans for job, spans in chosen.items() if spans})
    return tasks


def _choose(
    site: CommitLoop, job: int, wanted: set[int | None], reason: str | None, parts: Changes
) -> list[TaskRange]:
    """The spans to revive. Where one task is cut out of a span, its parts go into `parts`."""
    queries = site.store.queries
    if None in wanted:
        return [span for span in queries.spans(job, states=_RETRYABLE) if _matches(span, reason)]
    chosen = []
    span = None
    for position in sorted(position for position in wanted if position is not None):
        if span is None or position >= span.end:
            span = queries.span(job, position)
        if span.state in _RETRYABLE and _matches(span, reason):
            before, task = copy(span), copy(span)
            before.end = task.first = position
            task.end = span.first = position + 1
            parts.spans.update({(job, part.end): part for part in (before, task, span) if part.size})
            chosen.append(task)
    return chosen


def _check_not_doomed(site: CommitLoop, chosen: dict[int, list[TaskRange]]) -> None:
    """Refuses if every task would at once fail again for want of a job that is not being retried."""
    queries, cause = site.store.queries, None
    for job, spans in chosen.items():
        after = queries.after(job)
        for span in spans:
            unmet = (
                pair for bit, pair in enumerate(after) if span.unmet >> bit & 1 and not chosen.get(pair[1])
            )
            failed = next(
                (upstream for kind, upstream in unmet if _cannot_meet(queries, kind, upstream, span)), None
            )
            if failed is None:
                return
            cause = job, failed
    if cause:
        job, failed = cause
        if queries.job(failed) is None:
            raise InvalidError(f"job {job} depends on job {failed}, which has been pruned", "submit it anew")
        raise InvalidError(
            f"job {job} depends on job {failed}, which did not succeed", f"dibs retry {failed} revives both"
        )


def _pruned_maker(site: CommitLoop, job: int) -> int | None:
    makers = site.store.programs.get(job).program.passed_from
    return next((maker for maker, _ in makers if site.store.queries.job(maker) is None), None)


def _cannot_meet(queries: Queries, kind: After, upstream: int, span: TaskRange) -> bool:
    entry = queries.job(upstream)
    if kind is After.ANY or entry is None:
        return kind is not After.ANY
    return (queries.span(upstream, span.first).state if kind is After.EACH else entry.state) in _RETRYABLE


def _matches(span: TaskRange, reason: str | None) -> bool:
    return reason is None or reason == ((span.outcome and span.outcome.reason) or Reason.CANCELLED)


def _amended(site: CommitLoop, terms: SchedulingSpec, request: Retry) -> SchedulingSpec:
    limit_ms = terms.limit_ms if request.time is None else validate.parse_limit(request.time)
    amended = replace(terms, shape=parse_shape(request, terms.shape), limit_ms=limit_ms, keepalive_ms=None)
    amended = _unclaimed(site, amended)
    if (amended.shape, amended.claim) != (terms.shape, terms.claim) or amended.claim:
        site.core.admission.check_needs(amended)
    return amended


def _unclaimed(site: CommitLoop, terms: SchedulingSpec) -> SchedulingSpec:
    """A task whose lease or booking is over joins the ordinary queue."""
    claim = site.core.claims.live.get(terms.claim or 0)
    return terms if claim and claim.state in LIVE_CLAIM else replace(terms, claim=None, least_gap_ms=0)


def _revive(site: CommitLoop, caller: Principal, chosen: dict[int, list[TaskRange]]) -> None:
    """Goes in the order of ids, so each job comes after all that it depends on."""
    queries = site.store.queries
    pending, downstream = sorted(chosen), set[int]()
    while pending:
        job_id = heappop(pending)
        spans = {span.end: span for span in chosen.get(job_id, ())}
        if job_id in downstream:
            for span in queries.spans(job_id, states=[State.FAILED]):
                if _matches(span, Reason.DEPENDENCY):
                    spans.setdefault(span.end, replace(span, terms=_unclaimed(site, span.terms)))
        if not spans or (entry := queries.job(job_id)) is None:
            continue
        if (entry.user != caller.user and not caller.admin) or _pruned_maker(site, job_id):
            continue
        entry.job.after = queries.after(job_id)
        site.apply(Revive(entry.job, sorted(spans.values()), endings(queries, entry.job.after)))
        for dependent in queries.dependents(job_id):
            if dependent not in downstream and dependent not in chosen:
                heappush(pending, dependent)
            downstream.add(dependent)
