"""Cancels, holds, releases, pauses, requeues and updates jobs for a user, and keeps a record of who did it.

Each change is noted in three places, all in the change's own transaction. The audit log gets one entry for
each job. The tasks get a mark, which `dibs show` prints, and which keeps the owner from undoing an admin's
hold. If the job is someone else's, its owner gets a notice.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from operator import itemgetter

from msgspec import Struct, to_builtins

from dibs.core import events
from dibs.core.events import Target
from dibs.model.access.audit import AuditEntry
from dibs.model.errors import NotAllowedError
from dibs.model.jobs.ids import abbreviate
from dibs.model.jobs.marks import Mark, MarkKind, Positions, attributed
from dibs.model.records import TaskRange
from dibs.model.states import Reason, State
from dibs.model.text.escaping import listed, plural
from dibs.model.text.timestamps import NEVER, rfc3339
from dibs.model.text.units import format_duration
from dibs.server.api.ids import task_id
from dibs.server.api.principal import Principal
from dibs.server.engine.commit_loop import CommitLoop
from dibs.server.files.validate import checkpoint_note
from dibs.server.jobs.hints import only_with_rerun

_WHOLE_JOB = (0, NEVER)
_INDICES_CHARS = 100


class ChosenTasks(Struct):
    """The tasks of one job that a request names."""

    owner: str
    positions: list[Positions]
    live: list[Positions]
    """The positions of those tasks that the request changes. A task that has ended is not among them."""


class JobControl:
    """Carries out one user's request. Use it within one step of the commit loop."""

    def __init__(
        self, commit_loop: CommitLoop, caller: Principal, accepted_at: int | None = None, logged: bool = True
    ) -> None:
        """`accepted_at` is for a piece of a large change, which has been checked and announced by then.

        A job that is changed in several pieces is `logged` by only one of them.
        """
        self._accepted = accepted_at is not None
        self._at = accepted_at or commit_loop.now
        self._logged = logged
        self._commit_loop = commit_loop
        self._caller = caller
        self.admin = caller.admin
        self._marks = commit_loop.store.marks

    def cancel(self, targets: Sequence[Target], force: bool, reason: str | None) -> None:
        def is_news(task_range: TaskRange) -> bool:
            run = self._commit_loop.view.run_of(task_range)
            return bool(reason or not run or run.attempt.stop is not Reason.CANCELLED)

        # Hurrying a cancel with `force` is logged, but keeps the mark of whoever first cancelled the task.
        marked = self._choose(targets, is_news)
        chosen = self._choose(targets) if force else marked
        effects = self._commit_loop.decide(events.Cancel(targets, force=force))
        for job, tasks in marked.items():
            self.mark(job, MarkKind.CANCEL, tasks.owner, tasks.live, reason)
        self._commit_loop.record(effects)  # After the marks, which a notification of the end quotes.
        self.record("cancel", "cancelled", chosen, "with --force" * force, reason)

    def hold(self, targets: Sequence[Target], reason: str | None) -> None:
        chosen = self._choose(targets)
        self._commit_loop.apply(events.Hold(targets))
        for job, tasks in chosen.items():
            self.mark(job, MarkKind.HOLD, tasks.owner, tasks.positions, reason)
        self.record("hold", "held", chosen, reason=reason)

    def check_unhold(self, targets: Sequence[Target]) -> tuple[set[TaskRange], list[str]]:
        """Returns the tasks that only an admin may release, with notes, or refuses if those are all."""
        kept: set[TaskRange] = set()
        notes = []
        for target in () if self._caller.admin else targets:
            held = [one for one in self._commit_loop.view.task_ranges(target) if one.held]
            if marks := self.binding_holds(held):
                name, mark = (
                    task_id(self._commit_loop.store, target.job, target.position),
                    next(iter(marks.values())),
                )
                if len(marks) == len(held) and not self._accepted:
                    raise NotAllowedError(
                        f"job {name} was {mark}", "only an admin can release an admin's hold"
                    )
                notes.append(self.still_held(target.job, marks))
                kept.update(marks)
        return kept, notes

    def unhold(self, targets: Sequence[Target]) -> list[str]:
        """Releases the targets, except for tasks that only an admin may release. Returns notes on those."""
        kept, notes = self.check_unhold(targets)
        chosen = self._choose(targets, lambda task_range: task_range.held)
        self._commit_loop.apply(events.Hold(targets, held=False, unchanged=kept))
        for target in [target for target in targets if target.job not in chosen and target.position is None]:
            self._marks.put(target.job, MarkKind.HOLD, [_WHOLE_JOB], None, self._caller.admin)
        for job, tasks in chosen.items():
            self._marks.put(job, MarkKind.HOLD, tasks.positions, None, self._caller.admin)
        self.record("unhold", "released", chosen)
        return notes

    def requeue(self, targets: Sequence[Target], detail: str = "") -> list[str]:
        """Requeues running tasks: an admin in their places, and their owner behind those that wait."""
        chosen, admin = self._choose(targets), self._caller.admin
        self._commit_loop.apply(events.Requeue(targets, admin, not admin, self._accepted))
        self.record("requeue", "requeued", chosen, detail)
        return self._requeue_notes(chosen)

    def check_requeue(self, target: Target) -> list[str]:
        """Refuses to requeue a target, or returns the notes that doing so would give."""
        self._commit_loop.view.check_requeue(events.Requeue([target], continues=not self._caller.admin))
        return self._requeue_notes([target.job])

    def _requeue_notes(self, jobs: Iterable[int]) -> list[str]:
        programs = self._commit_loop.store.programs
        notes = (checkpoint_note(f"job {job}", programs.get(job).program) for job in jobs)
        return [] if self._caller.admin else list(islice(filter(None, notes), 1))

    def pause(self, targets: Sequence[Target], reason: str | None) -> None:
        for event in self._pause_events(targets):
            self._commit_loop.view.check_pause(event)
        chosen = self._choose(targets, lambda task_range: self.would_pause(task_range, True))
        for event in self._pause_events(targets):
            self._commit_loop.apply(event)
        self.record("pause", "paused", chosen, reason=reason)

    def check_pause(self, target: Target) -> None:
        for event in self._pause_events([target]):
            self._commit_loop.view.check_pause(event)

    def _pause_events(self, targets: Sequence[Target]) -> list[events.PauseJob]:
        """Divides the targets into those whose owners are bound by the pause, and the rest."""
        jobs, divided = self._commit_loop.view.jobs, dict[bool, list[Target]]()
        for target in targets:
            if job := jobs.get(target.job):
                divided.setdefault(self.binds(job.task_ranges[0].spec.user), []).append(target)
        user = self._caller.user
        return [events.PauseJob(some, user, binding, self._accepted) for binding, some in divided.items()]

    def resume(self, targets: Sequence[Target]) -> None:
        chosen = self._choose(targets, lambda task_range: self.would_pause(task_range, False))
        self._commit_loop.apply(self._resume_event(targets))
        self.record("resume", "resumed", chosen)

    def check_resume(self, target: Target) -> None:
        self._commit_loop.view.check_resume(self._resume_event([target]))

    def _resume_event(self, targets: Sequence[Target]) -> events.ResumeJob:
        live = [target for target in targets if self._commit_loop.view.task_ranges(target)]
        return events.ResumeJob(live, self.admin, self._accepted)

    def would_pause(self, task_range: TaskRange, paused: bool) -> bool:
        """Whether the caller's pause, or with False their resume, would be news to a task."""
        view = self._commit_loop.view
        live = view.task_ranges(Target(task_range.job, task_range.first))  # The range may be the database's.
        if task_range.state is not State.RUNNING or not (run := next(map(view.run_of, live), None)):
            return False
        if not (run.pause and run.pause.held_by):
            return paused
        if paused:
            return self.binds(task_range.spec.user) and not run.pause.binding
        return self.admin or not run.pause.binding

    def record_signal(self, targets: Sequence[Target], name: str) -> None:
        chosen = self._choose(targets, lambda task_range: task_range.state is State.RUNNING)
        self.record("signal", f"sent {name}", chosen, name)

    def update(self, event: events.UpdateJob) -> list[str]:
        """Applies an update, and returns a note if some of it has left running tasks as they were."""
        chosen, view, changes = self._choose([event.target]), self._commit_loop.view, []
        event.binding = any(self.binds(tasks.owner) for tasks in chosen.values())
        running = sum(one.state is State.RUNNING for one in view.task_ranges(event.target))
        with only_with_rerun("--preemptible", "--nodes"):
            self._commit_loop.apply(event)
        job, tasks = event.target.job, chosen[event.target.job]
        if event.priority is not None:
            changes.append(f"priority {event.priority}")
            self.limit(job, MarkKind.PRIORITY, tasks.owner, tasks.positions, event.priority)
        if event.limit_ms or event.extra_ms:
            limits_ms = (task_range.spec.limit_ms or 0 for task_range in view.task_ranges(event.target))
            if limit_ms := max(limits_ms, default=event.limit_ms):
                changes.append(f"time limit {format_duration(limit_ms)}")
                self.limit(job, MarkKind.TIME, tasks.owner, tasks.positions, limit_ms)
        changes += [f"booking {event.claim}"] * bool(event.claim)
        changes += [f"start time {rfc3339(event.start_at)}"] if event.start_at else []
        changes += [f"{name} {value}"[:50] for name, value in to_builtins(event.needs or {}).items()]
        detail = ", ".join(changes)
        self.record("update", f"given {detail}", chosen, detail)
        if running and (event.needs or event.start_at):
            return [f"the new needs or start time do not apply to {plural(running, 'running task')}"]
        return []

    def binds(self, owner: str) -> bool:
        """Whether the owner of a job is bound by what the caller does to it."""
        return self._caller.admin and self._caller.user != owner

    def binding_mark(self, kind: MarkKind, task_range: TaskRange) -> Mark | None:
        """Returns the strictest mark that an admin has put on any task of a range."""
        found = self._marks.overlapping(task_range.job, kind, task_range.first, task_range.end)
        return min((mark for *_, mark in found if mark.binding), key=lambda mark: mark.value, default=None)

    def binding_holds(self, task_ranges: Sequence[TaskRange]) -> dict[TaskRange, Mark]:
        """Returns an admin's hold for each of these ranges of one job that has one. They must be in order."""
        if not task_ranges:
            return {}
        first, last = task_ranges[0], task_ranges[-1]
        found = self._marks.overlapping(first.job, MarkKind.HOLD, first.first, last.end)
        holds = [one for one in found if one[2].binding]
        nearest = ((one, bisect_right(holds, one.first, key=itemgetter(1))) for one in task_ranges)
        return {one: holds[at][2] for one, at in nearest if at < len(holds) and holds[at][0] < one.end}

    @staticmethod
    def still_held(job: int, marks: Mapping[TaskRange, Mark]) -> str:
        tasks = plural(sum(task_range.size for task_range in marks), "task")
        return f"only an admin can release {tasks} of job {job}, {next(iter(marks.values()))}"

    def mark(
        self,
        job: int,
        kind: MarkKind,
        owner: str,
        tasks: list[Positions],
        reason: str | None = None,
        value: int = 0,
    ) -> None:
        mark = Mark(kind, self._caller.user, self._at, self.binds(owner), reason, value)
        self._marks.put(job, kind, tasks, mark, self._caller.admin)

    def limit(self, job: int, kind: MarkKind, owner: str, tasks: list[Positions], value: int) -> None:
        """Notes a new priority or time limit. An owner's own choice needs no mark."""
        if self.binds(owner):
            self.mark(job, kind, owner, tasks, value=value)
        else:
            self._marks.put(job, kind, tasks, None, self._caller.admin)

    def _choose(
        self, targets: Sequence[Target], wanted: Callable[[TaskRange], bool] = lambda task_range: True
    ) -> dict[int, ChosenTasks]:
        """Groups the targets by job, leaving out any target that has no live task which is `wanted`.

        A window of a live job is never left out, since it stands for the whole job.
        """
        view, chosen = self._commit_loop.view, dict[int, ChosenTasks]()
        for target in targets:
            if not (job := view.jobs.get(target.job)):
                continue
            spec = job.task_ranges[0].spec
            named = Target(job.id) if spec.nodes > 1 else target
            if (task_ranges := list(filter(wanted, view.task_ranges(named)))) or named.end:
                tasks = chosen.setdefault(job.id, ChosenTasks(spec.user, [], []))
                first, end = named.window
                tasks.positions.append((first, end))
                tasks.live += [(max(first, one.first), min(end, one.end)) for one in task_ranges]
        return chosen

    def record(
        self,
        verb: str,
        past_tense: str,
        chosen: Mapping[int, ChosenTasks],
        detail: str = "",
        reason: str | None = None,
    ) -> None:
        """Writes an entry for each job, and a notice for each owner other than the caller."""
        if not self._logged:
            return
        commit_loop, user = self._commit_loop, self._caller.user
        entries, batches, actions, others = [], [], [], dict[str, list[int]]()

        def entry(job: int, more: str | None) -> AuditEntry:
            text = ", ".join(filter(None, (more, detail)))
            return AuditEntry(commit_loop.now, user, f"job.{verb}", str(job), chosen[job].owner, text, reason)

        for job, tasks in chosen.items():
            if tasks.owner != user:
                others.setdefault(tasks.owner, []).append(job)
            elif (program := commit_loop.store.programs.get(job).program).calls:
                batches.append(job)  # An executor cancels its calls in many batches at once.
                continue
            elif program.action:
                actions.append(job)
                continue
            entries.append(entry(job, self._indices(job, tasks.positions)))
        if batches:
            entries.append(entry(batches[0], f"function calls of {listed('job', batches)}"))
        if actions:
            entries.append(entry(actions[0], f"the actions in {listed('job', actions)}"))
        commit_loop.audit(*entries)
        for owner, jobs in () if self._accepted else others.items():
            some = self._indices(jobs[0], chosen[jobs[0]].positions) if len(jobs) == 1 else None
            self.notify(owner, jobs, past_tense, reason, some)

    def notify(
        self, owner: str, jobs: list[int], past_tense: str, reason: str | None, tasks: str | None = None
    ) -> None:
        names = ", ".join(filter(None, (listed("job", jobs), tasks)))
        self._commit_loop.notify(owner, f"{names}: {attributed(past_tense, self._caller.user, reason)}")

    def _indices(self, job: int, positions: list[Positions]) -> str | None:
        """Names the single tasks of an array that were chosen, as in `tasks 1-3,7`."""
        if (
            any(end - first > 1 for first, end in positions)
            or (stored := self._commit_loop.store.programs.get(job)).program.array is None
        ):
            return None
        firsts = sorted({first for first, _ in positions})
        text = abbreviate(stored.indices[position] for position in firsts)
        return (
            plural(len(firsts), "task")
            if len(text) > _INDICES_CHARS
            else f"task{'s' * (len(firsts) > 1)} {text}"
        )


def choose_for_retry(owner: str, targets: Sequence[int | None]) -> ChosenTasks:
    """Describes the positions that a retry names in one job, where None stands for the whole job."""
    positions = [_WHOLE_JOB if position is None else (position, position + 1) for position in targets]
    return ChosenTasks(owner, positions, positions)
