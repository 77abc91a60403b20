"""Finds the jobs and tasks that ranges of ids, `--name`, `--user`, `--state` and `--since` select.

A selection only reads. The client shows what was found, and then sends those very ids with its command, so
a job that is submitted in between is not changed. With the ids it sends its states, and `still_in` drops the
tasks that have since left those.
"""

import asyncio
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Literal

from msgspec import Struct, field

from dibs.core.events import Target
from dibs.model import limits
from dibs.model.errors import InvalidError, NotAllowedError, error_context
from dibs.model.jobs.ids import parse_id_range
from dibs.model.jobs.marks import MarkKind, Positions
from dibs.model.records import TaskRange
from dibs.model.states import ENDED, State
from dibs.model.text.escaping import plural
from dibs.model.text.parse_time import parse_past_moment
from dibs.model.text.timestamps import NEVER, zone_named
from dibs.server.api.ids import resolve, task_id
from dibs.server.api.principal import Principal
from dibs.server.engine.commit_loop import CommitLoop
from dibs.server.engine.pacing import paced
from dibs.server.jobs import retry, validate
from dibs.server.jobs.control import JobControl
from dibs.store.tables.jobs import JobEntry, JobFilter
from dibs.system import clock

Purpose = Literal["list", "wait", "cancel", "hold", "unhold", "pause", "resume", "retry"]
Windows = list[Positions] | None
"""Some positions of a job, as ranges that are in order and do not overlap. None stands for the whole job."""

_LIVE = [state for state in State if state not in ENDED]
_CHANGEABLE: dict[Purpose, Sequence[State]] = {
    "cancel": _LIVE,
    "hold": _LIVE,
    "unhold": _LIVE,
    "pause": [State.RUNNING],
    "resume": [State.RUNNING],
    "retry": retry.RETRYABLE,
}
"""The states of the tasks that each command can change."""


class JobSelection(Struct, forbid_unknown_fields=True):
    """A job or task is selected if it meets every condition that is given."""

    purpose: Purpose = "list"
    """The command that the ids are for. A command that changes tasks gets only those that it can change."""
    ids: list[str] = field(default_factory=list)
    """Ids, and ranges such as `10-20` or `12.3-9`."""
    name: str | None = None
    """A pattern with `*`, `?` and `[...]` for the whole name."""
    user: str | None = None
    all_users: bool = False
    """Without this or `user`, only a list covers the jobs of other users that are not named by their ids."""
    states: list[State] = field(default_factory=list)
    since: str | None = None
    timezone: str | None = None
    worker: str | None = None
    build: str | None = None
    """The id of a build, or `all`. A list has the actions of builds only with this, `ids` or `name`."""
    ended: bool = False
    """Include the jobs that have ended. Ids, `states` and `since` include those too."""
    tasks: bool = False
    """Give the id of each task, and never that of a whole array."""
    reason: str | None = None
    """For a retry, the reason for which the tasks ended."""


class SelectedJobs(Struct):
    ids: list[str] = field(default_factory=list)
    jobs: int = 0
    tasks: int = 0
    running: int = 0
    """How many of the tasks are running."""
    users: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


async def select(commit_loop: CommitLoop, caller: Principal, wanted: JobSelection) -> SelectedJobs:
    """Goes through the jobs a page at a time, and lets the server do other work between the pages."""
    owner, since = _owner(caller, wanted), _since(wanted)
    named, spans = await _parse_ids(commit_loop, wanted.ids)
    queries, matcher = commit_loop.store.queries, _Matcher(commit_loop, caller, wanted)
    history = bool(wanted.ended or wanted.ids or wanted.since)
    states = _CHANGEABLE.get(wanted.purpose) or wanted.states
    live = ENDED.isdisjoint(states) if states else not history
    # A range is read whole, so that the jobs of other users in it can be mentioned.
    user, others = wanted.user if wanted.ids else owner, 0
    conditions = JobFilter(live=live, user=user, worker=wanted.worker, since=since)
    limit_to_build(conditions, wanted.build, wanted.purpose != "list" or bool(wanted.ids or wanted.name))
    for first, end in _merged([*spans, *((job, job + 1) for job in named)]) if wanted.ids else [(1, NEVER)]:
        while first < end:
            entries = queries.jobs(conditions, range(first, end), limits.PAGE)
            async for entry in paced(entries):
                job = entry.job.id
                in_range = not wanted.ids or any(_clipped(spans, job, job + 1))
                if job in named or owner in (None, entry.user):
                    matcher.add(entry, None if in_range else named[job])
                else:
                    others += 1
            first = entries[-1].job.id + 1 if len(entries) == limits.PAGE else end
            await asyncio.sleep(0)
    if others:
        matcher.found.notes.append(f"left out {plural(others, 'job')} of other users")
    return matcher.result()


def limit_to_build(conditions: JobFilter, build: str | None, with_actions: bool) -> None:
    """Adds the condition of `--build`. With no build, actions are left out unless `with_actions` is set."""
    if build == "all":
        conditions.actions = True
    elif build is not None:
        conditions.build = build
    elif not with_actions:
        conditions.actions = False


def still_in(
    commit_loop: CommitLoop, caller: Principal, targets: list[Target], purpose: Purpose, states: list[State]
) -> list[Target]:
    """Narrows the targets of a change to the tasks that are in one of the states, if any are given."""
    if not states:
        return targets
    matcher = _Matcher(commit_loop, caller, JobSelection(purpose, states=states))
    for job, windows in _by_job((one.job, _window(one)) for one in targets).items():
        if entry := commit_loop.store.queries.job(job):
            matcher.add(entry, windows)
    return matcher.targets


def _owner(caller: Principal, wanted: JobSelection) -> str | None:
    """Checks the selection, and returns the user whose jobs it covers, or None for everyone."""
    for name in ("name", "user", "since", "worker", "build"):
        with error_context(f"--{name}"):
            validate.check_label(getattr(wanted, name))
    retry.check_failure_reason(wanted.reason)
    if wanted.all_users and wanted.user is not None:
        raise InvalidError("--user and --all-users cannot be used together")
    filters = (wanted.name, wanted.user, wanted.states, wanted.since, wanted.build, wanted.all_users)
    if wanted.purpose != "list" and not (wanted.ids or any(filters)):
        raise InvalidError("no job is named", "give ids, or select by --name, --user, --state or --since")
    owner = wanted.user or (None if wanted.all_users or wanted.purpose == "list" else caller.user)
    if wanted.purpose in _CHANGEABLE and owner != caller.user and not caller.admin:
        raise NotAllowedError(f"only an admin can {wanted.purpose} the jobs of other users")
    return owner


def _since(wanted: JobSelection) -> int | None:
    if wanted.since is None:
        return None
    with error_context("--since"):
        return parse_past_moment(wanted.since, clock.now(), zone_named(wanted.timezone or "UTC"))


async def _parse_ids(commit_loop: CommitLoop, ids: list[str]) -> tuple[dict[int, Windows], list[Positions]]:
    """Returns the jobs that are named, which must exist, and the ranges of jobs, which may have gaps."""
    store, named, spans = commit_loop.store, list[tuple[int, Positions | None]](), list[Positions]()
    if len(ids) > limits.IDS or sum("-" in text for text in ids) > limits.ID_RANGES:
        raise InvalidError(f"give at most {limits.IDS:,} ids, and {limits.ID_RANGES:,} ranges among them")
    async for text in paced(ids):
        job, first, last = parse_id_range(text) or (None, None, 0)
        if first is None:
            named.append(((target := resolve(store, text)).job, _window(target)))
        elif job is None:
            spans.append((first, last + 1))
        else:
            indices = store.programs.get(resolve(store, str(job)).job).indices
            named.append((job, (bisect_left(indices, first), bisect_right(indices, last))))
    return _by_job(named), _merged(spans)


def _window(target: Target) -> Positions | None:
    return None if target.position is None else (target.position, target.position + 1)


def _by_job(named: Iterable[tuple[int, Positions | None]]) -> dict[int, Windows]:
    jobs: dict[int, list[Positions | None]] = {}
    for job, window in named:
        jobs.setdefault(job, []).append(window)
    return {job: None if None in found else _merged(filter(None, found)) for job, found in jobs.items()}


def _merged(spans: Iterable[Positions]) -> list[Positions]:
    merged: list[Positions] = []
    for first, end in sorted(spans):
        if merged and first <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        elif first < end:
            merged.append((first, end))
    return merged


def _clipped(windows: list[Positions], first: int, end: int) -> Iterator[range]:
    """Yields the parts of the windows that lie in [first, end)."""
    at = bisect_right(windows, first, key=lambda window: window[1])
    while at < len(windows) and windows[at][0] < end:
        yield range(max(first, windows[at][0]), min(end, windows[at][1]))
        at += 1


class _Matcher:
    """Applies a selection's name and states to one job after another, and collects what matches."""

    def __init__(self, commit_loop: CommitLoop, caller: Principal, wanted: JobSelection) -> None:
        self._store = commit_loop.store
        self._control = JobControl(commit_loop, caller)
        self._caller = caller
        self._wanted = wanted
        self._users: set[str] = set()
        self._bound = 0
        """The number of tasks that were left out because only an admin may release them."""
        self.targets: list[Target] = []
        self.found = SelectedJobs()

    def result(self) -> SelectedJobs:
        self.found.ids = [
            str(one.job) if one.position is None else task_id(self._store, one.job, one.position)
            for one in self.targets
        ]
        self.found.users = sorted(self._users)
        if self._bound:
            self.found.notes.append(f"left out {plural(self._bound, 'task')} that only an admin can release")
        return self.found

    def add(self, entry: JobEntry, windows: Windows) -> None:
        wanted, job, before = self._wanted, entry.job, len(self.targets)
        if wanted.purpose == "retry" and not (job.failed or job.cancelled):
            return
        if not self._has_name(entry.name):
            windows = self._named_tasks(entry, windows)
        if windows is None and not (wanted.tasks or wanted.purpose in _CHANGEABLE):
            if not wanted.states or entry.state in wanted.states:
                self._take([Target(job.id)], job.size, job.running)
        elif windows != []:
            self._add_tasks(entry, windows)
        if len(self.targets) > before:
            self.found.jobs += 1
            self._users.add(entry.user)

    def _has_name(self, name: str) -> bool:
        return self._wanted.name in (None, name) or fnmatchcase(name, self._wanted.name or "")

    def _named_tasks(self, entry: JobEntry, windows: Windows) -> list[Positions]:
        """Returns the tasks whose own names match, for a job that has placeholders in its name."""
        if "{" not in entry.name:
            return []
        if entry.job.size > limits.IDS:
            note = f"job {entry.job.id} has over {limits.IDS:,} tasks, so their own names are not searched"
            self.found.notes.append(note)
            return []
        job, programs = entry.job.id, self._store.programs
        stored = programs.get(job)

        def name(position: int) -> str:
            values = stored.program.values(stored.indices[position], programs.item(job, position))
            return stored.program.task_name(entry.name, values)

        parts = _clipped([(0, NEVER)] if windows is None else windows, 0, entry.job.size)
        return _merged((one, one + 1) for part in parts for one in part if self._has_name(name(one)))

    def _add_tasks(self, entry: JobEntry, windows: Windows) -> None:
        """Adds the tasks that match, or the whole job if a command for it would change just those."""
        wanted, job = self._wanted, entry.job
        # More tasks of a live array could fail before its retry, and those have not been counted.
        whole = windows is None and not wanted.tasks and (wanted.purpose != "retry" or bool(job.ended_at))
        windows = windows or [(0, job.size)]
        parts, running = list[range](), 0
        for task_range in self._store.queries.task_ranges(
            job.id, windows[0][0], _CHANGEABLE.get(wanted.purpose, wanted.states)
        ):
            if task_range.first >= windows[-1][1]:
                break
            if not (found := list(_clipped(windows, task_range.first, task_range.end))):
                continue
            if not self._would_change(task_range, sum(map(len, found))):
                continue
            if wanted.states and task_range.state not in wanted.states:
                whole = False
            elif task_range.spec.nodes > 1 and wanted.purpose in _CHANGEABLE:
                self._take([Target(job.id)], job.size, job.running)  # A command applies to all ranks.
                return
            else:
                parts += found
                running += task_range.state is State.RUNNING
        if tasks := sum(map(len, parts)):
            each = (Target(job.id, position) for part in parts for position in part)
            self._take([Target(job.id)] if whole else each, tasks, running)

    def _would_change(self, task_range: TaskRange, tasks: int) -> bool:
        match self._wanted.purpose:
            case "hold":
                return not task_range.held
            case "unhold" if task_range.held and not self._caller.admin:
                bound = bool(self._control.binding_mark(MarkKind.HOLD, task_range))
                self._bound += tasks * bound
                return not bound
            case "unhold":
                return task_range.held
            case "pause" | "resume":
                return self._control.would_pause(task_range, self._wanted.purpose == "pause")
            case "retry":
                return retry.ended_for(task_range, self._wanted.reason)
        return True

    def _take(self, targets: Iterable[Target], tasks: int, running: int) -> None:
        for target in targets:
            if len(self.targets) == limits.IDS:
                raise InvalidError(
                    f"the selection has more than {limits.IDS:,} jobs and single tasks", self._way_to_fewer()
                )
            self.targets.append(target)
        self.found.tasks += tasks
        self.found.running += running

    def _way_to_fewer(self) -> str:
        last = self.targets[-1]
        first = next(one for one in self.targets if one.job == last.job)
        if last.position is None:
            return "select fewer at a time, as with a range of ids"
        span = "-".join(task_id(self._store, one.job, one.position) for one in (first, last))
        return f"select fewer at a time: begin with the range {span} in place of job {last.job}"
