"""Says why a task waits, in plain words."""

from dibs.core.explain import start_estimate
from dibs.core.explain.answer import Why, job_ids
from dibs.core.explain.blockers import Obstacles
from dibs.core.explain.unschedulable import misfit
from dibs.core.queue.queue import Lane
from dibs.core.scheduler import Scheduler
from dibs.core.workers.capacity import exceeded, lacking, times
from dibs.core.workers.worker import WorkerState
from dibs.model.records import Claim, JobRecord, SchedulingSpec, TaskRange
from dibs.model.resources import describe
from dibs.model.states import After, ClaimState, State
from dibs.model.text.escaping import listed, plural
from dibs.model.text.timestamps import NEVER
from dibs.model.text.units import format_duration

_WORKERS_SHOWN = 3
_WAITS_FOR = {
    After.SUCCESS: "It waits for {} to succeed.",
    After.ANY: "It waits for {} to end.",
    After.EACH: "Each task waits for its counterpart in {} to succeed.",
}


def explain(core: Scheduler, span: TaskRange, now: int, offset: int = 0, briefly: bool = False) -> Why:
    """For the task at an offset in a span that is waiting or queued. `briefly` stops at the short reason."""
    why = Why()
    if span.state is State.WAITING:
        _waiting(why, core.tasks.jobs[span.job], span, now)
    elif span.state is State.PREPARING:
        why.add("preparing", f"It is preparing on {core.runs.by_span[span].worker.name}.")
    elif run := core.runs.by_span.get(span):
        why.add("next", f"It has been sent to {run.worker.name}, and starts when a task there ends.")
    elif span.terms.claim is not None:
        _inside(why, core, core.claims.live[span.terms.claim], now)
    else:
        _Queued(why, core, span, now).explain(offset, briefly)
    return why


def _waiting(why: Why, job: JobRecord, span: TaskRange, now: int) -> None:
    if span.source:
        why.add(
            f"same as job {span.source[0]}",
            f"It shares the run of job {span.source[0]}, which is identical.",
            [span.source[0]],
        )
    elif span.terms.cache and not (span.identity or span.held or span.unmet):
        why.add("looking for a result", "Its inputs are being compared with those of earlier jobs.")
    if span.verdict:
        why.add("other ranks", "This rank has ended, and waits for the others to.")
    if span.held:
        why.add("held", "It is held.", hint=f"dibs unhold {job.id} lets it go.")
    for kind, sentence in _WAITS_FOR.items():
        ids = [up for bit, (its, up) in enumerate(job.after) if its is kind and span.unmet >> bit & 1]
        if ids:
            why.add(f"after {listed('job', ids)}", sentence.format(listed("job", ids)), ids)
    if span.wake_at is not None:
        left = format_duration(span.wake_at - now)
        if span.terms.cron:
            why.add(
                f"next run in {left}",
                f"Its next run ({span.terms.cron}, {span.terms.timezone}) is in {left}.",
            )
        else:
            why.add(f"restarts in {left}", f"The service ended, and restarts in {left}.")
        if not (span.held or span.unmet or span.wake_at == NEVER):
            why.estimated_start = span.wake_at


def _inside(why: Why, core: Scheduler, claim: Claim, now: int) -> None:
    name = f"{claim.kind} {claim.id}"
    if claim.state is ClaimState.TENTATIVE:
        why.add(f"until {name}", f"It starts when every site has confirmed {name}, and it opens.", [claim.id])
    elif claim.state is ClaimState.CONFIRMED:
        why.add(
            f"until {name}",
            f"It starts when {name} opens, in {format_duration(claim.start - now)}.",
            [claim.id],
        )
        why.estimated_start = max(now, claim.start)
    elif inner := core.claims.open.get(claim.id):
        ids = job_ids(list(inner.runs.values()))
        trouble = inner.host and inner.host.worker.fault
        cause = (
            f"its worker takes no work: {trouble}" if trouble else f"it is in use by {core.claims.named(ids)}"
        )
        why.add(f"{name} is full", f"It waits for room in {name}: {cause}.", ids)
    else:
        why.add(f"until {name}", f"It starts when {name} is granted.", [claim.id])


class _Queued:
    def __init__(self, why: Why, core: Scheduler, span: TaskRange, now: int) -> None:
        self._why = why
        self._core = core
        self._span = span
        self._terms = span.terms
        self._now = now
        self._named = core.claims.named
        self._lane = core.queue.lanes.get(span.terms) if span.in_lane else None

    def explain(self, offset: int, briefly: bool) -> None:
        core, why, shape = self._core, self._why, self._terms.shape
        found, may_borrow = misfit(self._terms, core.fleet), core.providers.suffice(self._terms)
        if found and may_borrow:
            if not self._max_running() | self._quota() | self._pools():
                self._borrowing()
            return
        if found := None if may_borrow else core.providers.misfit(self._terms, found, self._now):
            hint = None if "--wait-for-worker" in found[1] else f"{found[1][0].upper()}{found[1][1:]}."
            why.add("no worker fits", f"No worker can run it: {found[0]}.", hint=hint)
            return
        hosts = list(core.fleet.hosts(shape))
        if all(core.selection.score(shape, worker) is None for worker in hosts):
            why.add(
                "selector", f"The site's selector, {core.policy.selector}, has accepted no worker for it."
            )
            return
        if unprepared := core.tasks.unprepared.lanes.get(self._terms):
            self._to_prepare(unprepared, hosts)
            if may_borrow and not core.staging.bound(unprepared):
                self._borrowing()
            return
        if shape.staged_on:
            why.add("", f"It has prepared on {shape.staged_on}, and waits for room there.")
        usable = sorted((worker for worker in hosts if worker.usable), key=self._remoteness)
        bounded = self._max_running() | self._quota() | self._pools()
        if (nodes := self._terms.nodes) > 1:
            ready = sum(worker.fit(shape, worker.free) is not None for worker in usable)
            why.add(
                f"needs {nodes} workers", f"It needs room on {nodes} workers at once; {ready} have it now."
            )
        for worker in usable[: 1 if briefly else _WORKERS_SHOWN]:
            Obstacles(why, core, self._span, self._lane, self._now).on(worker)
        if len(usable) > _WORKERS_SHOWN:
            why.add(
                "", f"None of the {len(usable) - _WORKERS_SHOWN:,} other workers of its size can take it."
            )
        for worker in [worker for worker in hosts if not worker.usable][:_WORKERS_SHOWN]:
            why.add("worker unavailable", f"{worker.name} takes no work: {worker.trouble}.")
        if may_borrow and not bounded:
            self._borrowing()
        if self._lane and not (briefly and why.short):
            ahead = start_estimate.ahead_of(core, self._lane, self._span)
            ahead += [(self._span, offset)] if offset else []
            self._order(ahead)
            if not (bounded or briefly):
                why.estimated_start = start_estimate.start(
                    core, self._lane, self._span, ahead, usable, self._now
                )

    def _borrowing(self) -> None:
        for short, reason in self._core.providers.prospects(self._terms, self._now):
            self._why.add(short, reason)

    def _to_prepare(self, lane: Lane, hosts: list[WorkerState]) -> None:
        if cause := self._core.staging.bound(lane):
            words = {
                "max-running": "its job's --max-running",
                "quota": "the quota",
                "pool": "a site resource",
            }
            self._why.add(
                cause, f"It waits to prepare: what runs or has prepared takes all of {words[cause]}."
            )
            return
        for worker in hosts[:_WORKERS_SHOWN]:
            ids = job_ids([*worker.staged.values()] or [*worker.runs.values()])
            cause = worker.trouble or f"{self._named(ids)} must go first"
            self._why.add(
                "waits to prepare", f"It waits for a place in the window of {worker.name}: {cause}.", ids
            )

    def _remoteness(self, worker: WorkerState) -> tuple[bool, int, float]:
        own = any(earmark.lane is self._lane for earmark in self._core.placement.earmarks.get(worker, ()))
        return not own, len(lacking(worker.free, self._terms.shape.least)), worker.load

    def _max_running(self) -> bool:
        if capped := self._core.tasks.capped(self._span):
            reason = f"Its job is at its --max-running of {self._terms.max_running}."
            self._why.add("max-running", reason, [self._span.job])
        return capped

    def _quota(self) -> bool:
        core, terms = self._core, self._terms
        share = core.shares[terms.user]
        least = times(core.fleet.least_grant(terms.shape) or terms.shape.least, terms.nodes)
        over = exceeded(core.quotas.quota(self._lane) or {}, least) if self._lane else []
        for name in over:
            runs = [run for run in core.runs.by_span.values() if run.span.terms.user == terms.user]
            ids = [run.span.job for run in runs if not run.span.terms.preemptible and name in dict(run.grant)]
            reason = (
                f"{terms.user}'s quota is {describe(name, dict(share.account.quota.most)[name])}, "
                f"with {describe(name, share.charged.get(name, 0))} in use"
            )
            first = core.quotas.first(terms.user)
            if first and name not in exceeded(share.quota_left(), least):
                reason += f" and the rest kept for job {first.head.job}, which is ahead of it"
                ids.append(first.head.job)
            self._why.add(
                "quota", reason + ".", ids, "Submitted with --preemptible, it would be exempt from the quota."
            )
        return bool(over)

    def _pools(self) -> bool:
        core, needs = self._core, dict(times(self._terms.shape.amounts, self._terms.nodes))
        over = core.quotas.exceeded_by(self._lane) if self._lane else []
        short = False
        for name in (name for name in over if name in core.fleet.pools_left):
            left, first = max(0, core.fleet.pools_left[name]), core.quotas.pool_first(name)
            runs = [run for worker in core.fleet.workers.values() for run in worker.runs.values()]
            ids = job_ids([run for run in runs if name in dict(run.grant)])
            reason = f"It needs {describe(name, needs[name])}, and the site has {left} free"
            if left < needs[name]:
                self._why.add(f"needs {name}", f"{reason}; the rest is held by {self._named(ids)}.", ids)
            elif first and first is not self._lane:
                ids = [first.head.job]
                self._why.add(f"needs {name}", f"{reason}, which is kept for {self._named(ids)}.", ids)
            short = True
        return short

    def _order(self, ahead: list[tuple[TaskRange, int]]) -> None:
        groups: dict[str, list[tuple[TaskRange, int]]] = {}
        for entry in ahead:
            groups.setdefault(self._precedence(entry[0].terms), []).append(entry)
        for cause, entries in groups.items():
            ids = list(dict.fromkeys(span.job for span, _ in entries))
            tasks = sum(count for _, count in entries)
            reason = f"It is behind {plural(tasks, 'task')} of {self._named(ids)}: {cause}."
            self._why.add(f"behind {self._named(ids[:1])}", reason, ids)
        if ahead:
            top = max(span.terms.priority for span, _ in ahead) + 1
            self._why.hints.append(f"It would go first after: dibs update {self._span.job} --priority {top}")

    def _precedence(self, other: SchedulingSpec) -> str:
        terms, shares = self._terms, self._core.shares
        if other.priority > terms.priority:
            return "a higher priority"
        if not self._core.policy.fair or (other.user, other.limit_ms) == (terms.user, terms.limit_ms):
            return "queued earlier"
        if shares[other.user].standing(self._now) < shares[terms.user].standing(self._now):
            return f"users who have had less of their fair share than {terms.user}"
        return "a longer wait for their length"
