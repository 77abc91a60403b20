"""Describes jobs and tasks for the API."""

import asyncio
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice

from dibs.core.events import Target
from dibs.core.view import Why
from dibs.model.errors import NotFoundError
from dibs.model.jobs.marks import Mark, MarkKind
from dibs.model.monitoring.notifications import Delivery, DeliveryState
from dibs.model.protocol.worker_messages import Files
from dibs.model.records import Attempt, JobRecord, Outcome, SchedulingSpec, TaskRange, display_name
from dibs.model.resources import amounts_to_json, device_ids, shape_to_json
from dibs.model.states import ENDED, After, Kind, Reason, State
from dibs.model.text.escaping import plural
from dibs.model.text.timestamps import rfc3339
from dibs.model.text.units import format_duration
from dibs.server.api.ids import task_id, upstream_id
from dibs.server.api.principal import Principal
from dibs.server.api.schemas import (
    AttemptView,
    FailureGroup,
    HistoryPage,
    JobPage,
    JobView,
    MarkView,
    PastTask,
    Progress,
    SimilarJob,
    WebhookView,
    WhyView,
)
from dibs.server.engine.commit_loop import CommitLoop
from dibs.server.engine.pacing import paced
from dibs.server.jobs.validate import ValidatedJob
from dibs.server.pauses.views import PausedRuns, pause_view, paused_s
from dibs.store.tables.jobs import JobEntry, JobFilter
from dibs.system import clock

_MAX_SHOWN = 100
_IDS_SEARCHED, _SEARCHES = 50_000, 25
"""How many ids one query for a list of jobs looks at, and how many such queries one request makes."""
_HISTORY_PAGE = 5000
_RANGES_SEARCHED = 10_000
_NO_OUTCOME = Outcome(0)
_PENDING = (State.QUEUED, State.PREPARING, State.WAITING)
_UNDONE_BY = {MarkKind.HOLD: "dibs unhold", MarkKind.PRIORITY: "--priority"}


class JobViews:
    """Builds the views for one request. Tasks with the same scheduling spec are explained only once."""

    def __init__(self, commit_loop: CommitLoop, caller: Principal) -> None:
        self._caller = caller
        self._commit_loop = commit_loop
        self._store = commit_loop.store
        self._queries = commit_loop.store.queries
        self._now = max(commit_loop.now, clock.now())
        self._paused = PausedRuns(commit_loop.view)
        self._short_reasons: dict[tuple[SchedulingSpec, bool], str] = {}
        self._models: dict[tuple[str, SchedulingSpec], str] = {}

    def _entry(self, job: int) -> JobEntry:
        if (entry := self._queries.job(job)) is None:
            raise NotFoundError(f"there is no job {job}", "it has been pruned")
        return entry

    def one(self, target: Target, full: bool = True) -> JobView:
        entry = self._entry(target.job)
        if target.position is None:
            return self._job(entry, full)
        return self._view(entry, self._queries.task_range(target.job, target.position), target.position, full)

    def submitted(self, step: str, job: int, validated: ValidatedJob) -> JobView | SimilarJob:
        """Describes a new job. One that merely waits behind a similar step refers to that step's view."""
        live, view = self._commit_loop.view.jobs.get(job), self._commit_loop.view
        if validated.model is None or live is None or live.after:
            return self.one(Target(job), full=False)
        one = live.task_ranges[0]
        if not one.in_lane or one.attempts or one.spec.max_running or view.is_head(one):
            return self.one(Target(job), full=False)
        if (like := self._models.setdefault((validated.model, one.spec), step)) == step:
            return self.one(Target(job), full=False)
        return SimilarJob(like, str(job), validated.name, validated.program.argv(None))

    async def jobs(self, wanted: JobFilter, cursor: int, newest: bool, limit: int) -> JobPage:
        """Returns a page of jobs, and lets the server do other work while it looks for them.

        A search, or a listing with the newest first, gives up after very many ids, so its page may be short.
        """
        end, jobs = self._store.next_id(), list[JobView]()
        left = range(1, min(cursor or end, end)) if newest else range(cursor + 1, end)
        count = _IDS_SEARCHED if wanted.search or (newest and not wanted.live) else end
        for _ in range(_SEARCHES):
            ids, left = (left[-count:], left[:-count]) if newest else (left[:count], left[count:])
            entries = self._queries.jobs(wanted, ids, limit - len(jobs), newest)
            jobs += [self._job(entry, False) for entry in entries]
            if len(jobs) == limit:
                return JobPage(jobs, str(entries[-1].job.id))
            if not left:
                return JobPage(jobs, None)
            await asyncio.sleep(0)
        return JobPage(jobs, str(left.stop if newest else left.start - 1))

    def tasks(
        self, target: Target, cursor: int, states: Sequence[State], worker: str | None, limit: int
    ) -> JobPage:
        entry, single = self._entry(target.job), target.position is not None
        first = max(cursor, target.position or 0)
        tasks = self._each_task(target.job, first, () if single else states)
        page = list(islice(tasks, 1 if single else limit))
        views = [self._view(entry, task_range, position, False) for task_range, position in page]
        wanted = [
            view for view in views if worker in (None, view.worker) and (not states or view.state in states)
        ]
        return JobPage(wanted, str(page[-1][1] + 1) if not single and next(tasks, None) else None)

    def _each_task(self, job: int, first: int, states: Sequence[State]) -> Iterator[tuple[TaskRange, int]]:
        for task_range in self._queries.task_ranges(job, first, states):
            for position in range(max(first, task_range.first), task_range.end):
                yield task_range, position

    def progress(self, target: Target) -> Progress:
        entry = self._entry(target.job)
        state, counts = entry.state, entry.job.counts
        if target.position is not None:
            state = self._queries.task_range(target.job, target.position).state
            counts = {one: int(one is state) for one in State}
        text = task_id(self._store, target.job, target.position)
        return Progress(text, entry.name, state, _counts(counts), self._why_briefly(target, counts))

    def _job(self, entry: JobEntry, full: bool) -> JobView:
        job = entry.job
        if entry.state is State.FAILED:
            task_range = self._queries.first_failure(job.id)
        elif live := self._commit_loop.view.jobs.get(job.id):
            task_range = live.task_ranges[-1]
        else:
            task_range = self._queries.task_range(job.id, job.size - 1)
        return self._view(entry, task_range, None, full)

    def _view(self, entry: JobEntry, task_range: TaskRange, position: int | None, full: bool) -> JobView:
        """Describes the task at `position`, or the whole job if that is None.

        For a whole job, `task_range` supplies the fields that belong to a task, such as its needs and
        outcome.
        """
        job, spec, stored = entry.job, task_range.spec, self._store.programs.get(entry.job.id)
        program, whole = stored.program, position is None
        # A task that reuses another task's run shows the attempts of that other task.
        source = task_range.source if job.size == 1 or not whole else None
        limit, queries = _MAX_SHOWN if full else 1, self._queries
        attempts = (
            queries.shared_attempts(task_range, limit)
            if source
            else queries.attempts(job.id, position, limit)
        )
        outcome = task_range.outcome or _NO_OUTCOME
        index = values = None
        if position is None:
            state, counts, started_at, ended_at = entry.state, job.counts, job.started_at, job.ended_at
            if job.size > 1 and state is State.CANCELLED:
                outcome = Outcome(0, detail=outcome.detail if task_range.state is state else None)
        else:
            state, counts = task_range.state, {state: int(state is task_range.state) for state in State}
            started_at, ended_at = None, outcome.ended_at or None
            index = stored.indices[position]
            values = program.values(index, self._store.programs.item(job.id, position))
        if attempts and (job.size == 1 or not whole):
            started_at = attempts[-1].started_at
        after, files = self._queries.after(job.id), program.files or Files()
        claim_id = spec.claim or (attempts[-1].claim if attempts else None)
        inside = self._queries.claim(claim_id) if claim_id else None
        ids = {kind: [upstream_id(self._store, one) for one in after if one.kind is kind] for kind in After}
        needs, needs_up_to = shape_to_json(spec.command_shape)
        paused = self._paused.of(Target(job.id, position))
        view = JobView(
            id=task_id(self._store, job.id, position),
            name=program.task_name(entry.name, values),
            user=entry.user,
            state=state,
            reason=outcome.reason,
            detail=outcome.detail,
            exit_code=outcome.exit_code,
            why=self._why_briefly(Target(job.id, position), counts),
            worker=display_name(attempts[-1].worker) if attempts else None,
            submitted_at=rfc3339(entry.submitted_at),
            started_at=moment(started_at),
            ended_at=moment(ended_at),
            tasks=_counts(counts),
            array=whole and program.array is not None,
            index=index,
            serial=None if position is None else program.serial(position),
            item=values[""] if values else None,
            values={name: value for name, value in (values or {}).items() if name},
            grid=program.grid if whole else {},
            command=program.argv(values),
            cwd=program.path(program.cwd, values),
            needs=needs,
            needs_up_to=needs_up_to,
            require=[
                text
                for text in spec.shape.conditions
                if not (whole and spec.each_worker and text.startswith("name="))
            ],
            cached=spec.cache
            and (self._queries.reused(job.id) if whole else bool(source and state is State.SUCCEEDED)),
            same_as=source and task_id(self._store, *source),
            kind=spec.shape.kind,
            prepare=files.prepare,
            prepare_needs=shape_to_json(spec.prepare_shape)[0] if spec.prepare_shape else {},
            image=files.image,
            inputs=list(files.input_paths),
            outputs=list(files.outputs),
            private_folder=files.private,
            prefer=list(spec.shape.prefer),
            nodes=spec.nodes,
            each_worker=spec.each_worker,
            log_file=program.log_file,
            tty=program.terminal is not None,
            keepalive_s=_seconds(spec.keepalive_ms),
            device=spec.command_shape.device,
            priority=spec.priority,
            group=self._commit_loop.view.effective_group(spec.user, spec.group)
            if job.ended_at is None
            else spec.group,
            time_s=_seconds(spec.limit_ms),
            preemptible=spec.preemptible,
            requeue_on=list(spec.requeue_on),
            requeues=spec.requeues,
            mem_up_to=spec.mem_up_to_bytes or None,
            service=spec.service,
            lease=str(inside.id) if inside and inside.kind is Kind.LEASE else None,
            booking=str(inside.id) if inside and inside.kind is not Kind.LEASE else None,
            yield_at=moment(self._yield_at(Target(job.id, position))),
            at=moment(spec.start_at),
            deadline=moment(spec.end_by),
            notify=list(spec.notify),
            cron=spec.cron,
            timezone=spec.cron and spec.timezone,
            after=ids[After.SUCCESS],
            after_any=ids[After.ANY],
            after_each=ids[After.EACH],
            after_failure=ids[After.FAILURE],
            attempts=[self._attempt(attempt) for attempt in attempts],
            failures=self._failures(job.id) if full and whole and job.failed else [],
            webhook=self._webhook(entry) if full and whole else None,
            trace_id=program.trace.id if program.trace and program.trace.sampled else None,
            marks=self._marks(entry, position, counts),
            pausable=spec.pausable,
            charge=self._charge(job, position) if spec.pausable and ended_at is None else None,
            paused=len(paused),
            pause=pause_view(paused[0]) if paused else None,
            build=entry.build,
        )
        return view if self._caller.admin or self._caller.user == entry.user else _redacted(view)

    def _charge(self, job: JobRecord, position: int | None) -> float:
        one_task = job.size == 1 or position is not None
        return self._commit_loop.view.pausable_charge(Target(job.id, position) if one_task else None)

    def _marks(self, entry: JobEntry, position: int | None, counts: dict[State, int]) -> list[MarkView]:
        if not (self._caller.admin or self._caller.user == entry.user):
            return []
        first, end = (0, entry.job.size) if position is None else (position, position + 1)
        live = any(count for state, count in counts.items() if state not in ENDED)

        def applies(mark: Mark) -> bool:
            if mark.kind is MarkKind.CANCEL:  # A task may have succeeded before the signal reached it.
                return live or bool(counts[State.CANCELLED])
            return live or mark.binding

        return [
            MarkView(
                *(mark.kind, mark.by, rfc3339(mark.at), mark.reason, mark.binding, tasks),
                text=str(mark) if tasks == end - first else f"{plural(tasks, 'task')} {mark}",
            )
            for mark, tasks in self._store.marks.summary(entry.job.id, first, end)
            if applies(mark)
        ]

    def _webhook(self, entry: JobEntry) -> WebhookView | None:
        outbox, job = self._store.outbox, entry.job
        if (url := outbox.webhooks([job.id]).get(job.id)) is None:
            return None
        from dibs.model.monitoring.webhook_urls import host_of

        call = (outbox.delivery(job.id) if job.ended_at else None) or Delivery(DeliveryState.WAITING)
        return WebhookView(host_of(url), call.state, call.tries, call.detail, moment(call.due_at))

    def _yield_at(self, target: Target) -> int | None:
        view = self._commit_loop.view
        task_ranges = view.task_ranges(target)[:_RANGES_SEARCHED] if view.claims else ()
        return min(filter(None, map(view.must_yield_at, task_ranges)), default=None)

    def notes(self, view: JobView) -> list[str]:
        """Returns warnings to show right after a submission, such as a booking that is in the job's way."""
        target = Target(int(view.id))
        if (yield_at := self._yield_at(target)) and not view.lease:
            cause = "its booking ends" if view.booking else "a booking needs its capacity"
            return [f"job {view.id} must yield in {format_duration(yield_at - self._now)}, when {cause}"]
        booking = self._commit_loop.view.claims.get(int(view.booking or 0))
        if booking and 1000 * (view.time_s or 0) > (length_ms := booking.end - booking.start):
            return [
                f"booking {booking.id} lasts {format_duration(length_ms)}, less than job {view.id}'s limit"
            ]
        if (view.why or "").startswith(("kept out", "no worker", "guarantee")):
            why, _ = self._explained(target)
            return why.reasons[:1] + why.hints[:1]
        return []

    def _attempt(self, attempt: Attempt) -> AttemptView:
        outcome = attempt.outcome or _NO_OUTCOME
        return AttemptView(
            task=task_id(self._store, attempt.job, attempt.position),
            number=attempt.number,
            worker=display_name(attempt.worker),
            started_at=moment(attempt.started_at),
            ended_at=moment(outcome.ended_at or None),
            reason=outcome.reason,
            exit_code=outcome.exit_code,
            detail=outcome.detail,
            granted=amounts_to_json(attempt.grant),
            devices=device_ids(attempt.grant),
            peak_mem=outcome.peak_mem_bytes,
            cpu_time_s=_seconds(outcome.cpu_ms),
            folder=outcome.folder,
            paused_s=paused_s(attempt, self._now),
            pause_failure=attempt.pauses.failure if attempt.pauses else None,
        )

    def _failures(self, job: int) -> list[FailureGroup]:
        indices, groups = self._store.programs.get(job).indices, []
        for reason, exit_code, count in self._queries.failures(job):
            task_ranges = self._queries.failed_with(job, reason, exit_code, _MAX_SHOWN)
            positions = islice(
                (
                    position
                    for task_range in task_ranges
                    for position in range(task_range.first, task_range.end)
                ),
                _MAX_SHOWN,
            )
            detail = (task_ranges[0].outcome or _NO_OUTCOME).detail
            groups.append(
                FailureGroup(Reason(reason), exit_code, count, [indices[p] for p in positions], detail)
            )
        return groups

    def _pending(self, target: Target) -> list[TaskRange]:
        """Returns the target's first task range in each of the states that come before running."""
        view, firsts = self._commit_loop.view, dict[State, TaskRange]()
        job = view.jobs.get(target.job)
        task_ranges = job.task_ranges if job and target.position is None else view.task_ranges(target)
        for task_range in islice(task_ranges, _RANGES_SEARCHED):
            firsts.setdefault(task_range.state, task_range)
        return [firsts[state] for state in _PENDING if state in firsts]

    @cached_property
    def _out_of_touch(self) -> dict[Target, str]:
        """The running jobs and tasks that have an attempt on an offline worker, each with such a worker."""
        return {
            Target(run.task_range.job, position): worker.name
            for worker in self._commit_loop.view.workers.values()
            if not worker.online
            for run in worker.attempts()
            for position in (None, run.task_range.first)
        }

    def _trouble(self, target: Target) -> str | None:
        """Says why a running job or task may not be making progress."""
        if worker := self._out_of_touch.get(target):
            return f"its worker {worker} is offline, so it may have stopped"
        return self._commit_loop.view.output_stall(target)

    def _why_briefly(self, target: Target, counts: dict[State, int]) -> str | None:
        if not counts[State.RUNNING]:
            return self.why_briefly(target)
        if (trouble := self._trouble(target)) or not (paused := self._paused.of(target)):
            return trouble
        short = self._commit_loop.view.why(paused[0].task_range, self._now, briefly=True).short
        return short if sum(counts.values()) == 1 else f"{plural(len(paused), 'task')} {short}"

    def why_briefly(self, target: Target) -> str | None:
        """Says in a few words why the target's next task waits."""
        if not (pending := self._pending(target)):
            return None
        task_range, view = pending[0], self._commit_loop.view
        if task_range.held:
            first = task_range.first if target.position is None else target.position
            for *_, mark in self._store.marks.overlapping(target.job, MarkKind.HOLD, first, first + 1):
                if mark.binding:
                    return f"held by {mark.by}"
        if not task_range.in_lane or task_range.spec.max_running:
            return view.why(task_range, self._now, briefly=True).short
        key = task_range.spec, view.is_head(task_range)
        if key not in self._short_reasons:
            self._short_reasons[key] = view.why(task_range, self._now, briefly=True).short
        return self._short_reasons[key]

    async def why(self, target: Target) -> WhyView:
        view, whys = self._explained(target)
        if whys:
            async for _ in paced(whys[0].work_out_start()):
                pass
            view.estimated_start = moment(whys[0].start)
        return view

    def _explained(self, target: Target) -> tuple[WhyView, list[Why]]:
        """Returns the answer without its estimated start, and the explanation of each waiting state."""
        progress, whys = self.progress(target), []
        view = WhyView(progress.id, progress.state, [], [], None, [])
        running, pending = progress.tasks[State.RUNNING], self._pending(target)
        if paused := self._paused.of(target):
            pending, view.paused = [paused[0].task_range], True
            if sum(progress.tasks.values()) > 1:
                view.reasons.append(f"It has {plural(len(paused), 'paused task')}. This is about the first.")
        elif not pending:
            words = "It is running." if running else f"It is not waiting: its state is {progress.state}."
            view.reasons.append(words)
            if yield_at := self._yield_at(target):
                view.reasons.append(f"It must yield its capacity in {format_duration(yield_at - self._now)}.")
        elif running:
            view.reasons.append(f"It is running {running:,} of its tasks. This is about the next.")
        if idle := self._commit_loop.view.idle_holders:
            leases = {one.spec.claim or 0 for one in self._commit_loop.view.task_ranges(target)[:1]}
            view.reasons += [idle[holder] for holder in (target.job, *leases) if holder in idle]
        if trouble := self._trouble(target):
            view.reasons.append(f"But {trouble}.")
        for task_range in pending:
            offset = 0 if target.position is None else target.position - task_range.first
            why = self._commit_loop.view.why(task_range, self._now, offset=offset, admin=self._caller.admin)
            view.reasons += why.reasons
            view.hints += why.hints
            view.blocked_by += [str(job) for job in why.blocked_by if str(job) not in view.blocked_by]
            whys.append(why)
        self._add_marks(view, target, pending)
        return view, whys

    def _add_marks(self, view: WhyView, target: Target, pending: list[TaskRange]) -> None:
        """Adds who cancelled, held or limited the job, and drops the hints that its owner cannot follow."""
        entry = self._entry(target.job)
        marks = self._marks(
            entry, target.position, {State(state): n for state, n in self.progress(target).tasks.items()}
        )
        view.reasons += [
            f"{mark.text[0].upper()}{mark.text[1:].rstrip('.')}."
            for mark in marks
            if mark.binding or mark.reason or mark.kind is MarkKind.CANCEL
        ]
        binding = set() if self._caller.admin else {mark.kind for mark in marks if mark.binding}
        refused = [words for kind, words in _UNDONE_BY.items() if kind in binding]
        view.hints = [hint for hint in view.hints if not any(words in hint for words in refused)]
        if MarkKind.HOLD in binding and any(task_range.held for task_range in pending):
            view.hints.append(f"Ask an admin to release it with: dibs unhold {view.id}")

    def history(self, after: tuple[int, int]) -> HistoryPage:
        found = self._queries.history(after, _HISTORY_PAGE)
        tasks = [
            PastTask(
                *(task_id(self._store, job, position), spec.user, rfc3339(queued_at), run_ms / 1000),
                *shape_to_json(spec.command_shape),
                priority=spec.priority,
                time_s=_seconds(spec.limit_ms),
                grace_s=spec.grace_ms / 1000,
                preemptible=spec.preemptible,
                pausable=spec.pausable,
            )
            for job, position, queued_at, run_ms, spec in found
        ]
        return HistoryPage(tasks, f"{found[-1][0]}.{found[-1][1]}" if len(found) == _HISTORY_PAGE else None)


def _redacted(view: JobView) -> JobView:
    """Hides what a job does from other users, who may see only the resources that it takes.

    A detail is hidden too, because it may quote the job's command or its files.
    """
    view.command, view.cwd, view.item, view.detail = [], "", None, None
    view.prepare, view.image, view.inputs, view.outputs = None, None, [], []
    view.webhook = view.trace_id = view.log_file = None
    view.values, view.grid = {}, {}
    for attempt in view.attempts:
        attempt.detail = attempt.folder = attempt.pause_failure = None
    for failure in view.failures:
        failure.detail = None
    return view


def moment(time: int | None) -> str | None:
    return None if time is None else rfc3339(time)


def _seconds(duration_ms: int | None) -> float | None:
    return None if duration_ms is None else duration_ms / 1000


def _counts(counts: dict[State, int]) -> dict[str, int]:
    return {state.value: count for state, count in counts.items()}
