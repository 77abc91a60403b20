"""Lets identical tasks with `--cache` share one attempt.

Such a task waits until the server has worked out its identity. The task then takes an earlier success,
follows an identical live task, or becomes the leader of its group. A follower has no attempts: it waits with
the leader as its `source`, and takes the leader's result. The leader has the highest priority in its group.

For example, Ada and Bob submit the same work, and only Ada's task runs. If Ada cancels hers, Bob's task
inherits the running attempt, provided that Bob's quotas and other groups' guarantees allow that.

An identical task must not undo an admin's time limit or priority. So a leader that has either is not extended
or raised for its followers, and does not pass its attempt on. A leader whose priority an admin sets before it
starts leaves its group, so that its followers do not wait with it.
"""

from collections.abc import Iterable

from msgspec.structs import replace

from dibs.core.events import EventContext, Found, Target
from dibs.core.jobs.admission import Admission
from dibs.core.jobs.attempts import Attempts
from dibs.core.jobs.tasks import Tasks, has_run, needs_cache_key
from dibs.model.jobs import prepare_needs
from dibs.model.records import JobRecord, Outcome, SchedulingSpec, TaskKey, TaskRange
from dibs.model.states import ENDED, Reason, State
from dibs.model.text.timestamps import NEVER

Key = tuple[str, SchedulingSpec]
_NOT_A_RESULT = (Reason.QUEUE_TIMEOUT, Reason.DEADLINE, Reason.DEPENDENCY)


class Deduplication:
    """Groups identical tasks, and passes each leader's result to its followers."""

    def __init__(self, context: EventContext, tasks: Tasks, runs: Attempts, admission: Admission) -> None:
        self._admission = admission
        self._context = context
        self._tasks = tasks
        self._runs = runs
        self._groups: dict[Key, dict[TaskRange, None]] = {}
        """The groups of identical tasks. The leader is the first of each group."""
        self._keys: dict[TaskRange, Key] = {}
        self._leaderless: list[TaskRange] = []

    def load(self, jobs: list[JobRecord]) -> None:
        task_ranges = [task_range for job in jobs for task_range in job.task_ranges if task_range.identity]
        led: dict[TaskKey | None, Key] = {}
        for task_range in task_ranges:
            if not _follows(task_range):
                key = _key(task_range)
                while key in self._groups:  # An update has made the specs of two leaders equal.
                    key = f"{key[0]}+", key[1]
                self._add_to_group(task_range, led.setdefault(_origin(task_range), key))
        for task_range in filter(_follows, task_ranges):
            self._add_to_group(task_range, led.get(task_range.source) or _key(task_range))
            if task_range.source not in led:
                self._leaderless.append(task_range)

    def inherit(self, old: "Deduplication") -> None:
        self._groups, self._keys, self._leaderless = old._groups, old._keys, old._leaderless

    def _add_to_group(self, task_range: TaskRange, key: Key) -> dict[TaskRange, None]:
        self._keys[task_range] = key
        (group := self._groups.setdefault(key, {}))[task_range] = None
        return group

    def identify(self, found: Found) -> None:
        """Applies a task's identity: the task takes an earlier success, follows a leader, or leads."""
        task_ranges = self._tasks.find(Target(found.job, found.position))
        if not task_ranges or not needs_cache_key(task_ranges[0]):
            return
        (task_range,) = self._tasks.select(Target(found.job, found.position))
        self._tasks.unidentified.pop(task_range, None)
        if found.trouble:
            self._tasks.finish(
                task_range, State.FAILED, Outcome(self._context.now, Reason.PREPARE, detail=found.trouble)
            )
            return
        task_range.identity = found.identity
        if found.earlier:
            self._copy_result(task_range, State.SUCCEEDED, *found.earlier)
        else:
            leader = next(iter(self._add_to_group(task_range, _key(task_range))))
            task_range.queued_at = self._context.now
            task_range.source = None if leader is task_range else _origin(leader)
            self._tasks.settle(task_range)

    def _copy_result(self, task_range: TaskRange, state: State, source: TaskKey, outcome: Outcome) -> None:
        job, task_range.source = self._tasks.jobs[task_range.job], source
        job.started_at = job.started_at or self._context.now
        self._tasks.finish(task_range, state, replace(outcome, ended_at=self._context.now))

    def transfer_to_duplicate(self, task_range: TaskRange) -> bool:
        """Passes the attempt of a task that is being cancelled to a follower. Returns whether one took it."""
        run, group = (
            self._runs.by_range.get(task_range),
            self._groups.get(self._keys.get(task_range) or ("", task_range.spec), {}),
        )
        if not run or task_range.state is not State.RUNNING or run.attempt.stop or run.pause:
            return False
        if task_range.spec.admin_limit_ms is not None or task_range.spec.admin_priority is not None:
            return False
        waiting = (other for other in group if other.state is State.WAITING and not other.held)
        allowed = (other for other in waiting if self._admission.may_inherit(run, other.spec))
        # The heir may not have a longer limit, because the time after this one may be promised to others.
        heir = max(
            (other for other in allowed if _limit(other) <= _limit(task_range)), key=_limit, default=None
        )
        if not heir:
            return False
        key = self._keys.pop(task_range)
        del group[task_range]
        self._groups[key] = {heir: None} | group
        self._runs.transfer_attempt(run, heir)
        return True

    def forget_identity(self, task_range: TaskRange) -> None:
        """Takes a task that is not running out of its group, so that its identity is worked out again."""
        if key := self._keys.pop(task_range, None):
            del (group := self._groups[key])[task_range]
            if group:
                self._leaderless.append(next(iter(group)))
            else:
                del self._groups[key]
        task_range.identity = task_range.source = None

    def leaders_to_extend(
        self, updates: Iterable[tuple[TaskRange, SchedulingSpec]]
    ) -> dict[TaskRange, SchedulingSpec]:
        """Returns the leaders that need a longer time limit if their followers get these specs."""
        leaders: dict[TaskRange, SchedulingSpec] = {}
        for task_range, spec in updates:
            if (
                task_range in self._keys
                and _follows(task_range)
                and spec.limit_ms != task_range.spec.limit_ms
            ):
                leader = next(iter(self._groups[self._keys[task_range]]))
                if leader.spec.admin_limit_ms is not None:
                    continue
                if (spec.limit_ms or NEVER) > (leaders.get(leader, leader.spec).limit_ms or NEVER):
                    leaders[leader] = replace(leader.spec, limit_ms=spec.limit_ms)
        return leaders

    def resolve_duplicates(self) -> None:
        """Updates each group in which a task has changed during this event."""
        changed = [*self._leaderless, *self._context.changes.task_ranges.values()] if self._keys else ()
        self._leaderless = []
        for key in dict.fromkeys(filter(None, map(self._keys.get, changed))) if changed else ():
            self._resolve(key)
        self._runs.stopped_preparing.clear()

    def _resolve(self, key: Key) -> None:
        task_ranges = list(self._groups.pop(key))
        leader, outcome = task_ranges[0], task_ranges[0].outcome
        reason = outcome and outcome.reason
        self._discount_preparing(task_ranges)
        # If the leader never started, its followers have in effect been queued since they joined the group.
        unstarted = reason is Reason.QUEUE_TIMEOUT or not (leader.source or has_run(leader))
        for task_range in task_ranges[1:]:
            if task_range.state in ENDED or task_range.held or not (outcome or leader.state is State.WAITING):
                continue
            if outcome and leader.state is not State.CANCELLED and reason not in _NOT_A_RESULT:
                if reason is not Reason.TIMEOUT or _limit(task_range) <= _limit(leader):
                    self._copy_result(task_range, leader.state, _origin(leader), outcome)
            elif (
                unstarted
                and task_range.queued_at + (task_range.spec.queue_timeout_ms or NEVER) <= self._context.now
            ):
                task_range.source = None
                self._tasks.time_out(task_range)
        for task_range in task_ranges:
            if task_range.state in ENDED:
                del self._keys[task_range]
            elif task_range.held and task_range.state is State.WAITING:
                del self._keys[task_range]
                task_range.identity = task_range.source = None
                self._tasks.touch(task_range)
            elif (
                task_range is leader
                and leader.spec.admin_priority != key[1].admin_priority
                and leader not in self._runs.by_range
            ):
                del self._keys[leader]
                leader.identity = leader.source = None
                self._tasks.settle(leader)
        if task_ranges := [task_range for task_range in task_ranges if task_range in self._keys]:
            self._groups[key] = dict.fromkeys(task_ranges)
            self._set_leader(task_ranges[0], task_ranges[1:], unstarted)

    def _discount_preparing(self, task_ranges: list[TaskRange]) -> None:
        """Extends the followers' queue timeouts by the time that their leader spent preparing."""
        since = self._runs.stopped_preparing.get(task_ranges[0])
        if since is not None:
            for task_range in filter(_follows, task_ranges[1:]):
                task_range.queued_at += self._context.now - max(since, task_range.queued_at)
                self._tasks.touch(task_range)

    def _set_leader(self, leader: TaskRange, others: list[TaskRange], unstarted: bool) -> None:
        if leader.source and leader not in self._runs.by_range:
            # A follower that becomes the leader makes its own attempts.
            leader.source = None
            self._tasks.settle(leader, leader.queued_at if unstarted else None)
            for task_range in () if unstarted else others:
                task_range.queued_at = self._context.now
                self._tasks.touch(task_range)
        for task_range in others:
            if task_range.source != _origin(leader):
                task_range.source = _origin(leader)
                self._tasks.touch(task_range)
        priority = max(task_range.spec.priority for task_range in (leader, *others))
        if priority > leader.spec.priority and leader.spec.admin_priority is None:
            spec = replace(leader.spec, priority=priority)
            if run := self._runs.by_range.get(leader):
                self._runs.amend(run, spec)
            else:
                self._tasks.amend(leader, spec)


def _key(task_range: TaskRange) -> Key:
    spec = prepare_needs.unstaged(task_range.spec)
    shape = replace(spec.shape, user=None, avoid=(), prefer=())
    alike = replace(spec, user="", shape=shape, priority=0, keepalive_ms=None, inputs=(), least_gap_ms=0)
    return task_range.identity or "", replace(alike, max_running=None, group=None, start_at=None)


def _follows(task_range: TaskRange) -> bool:
    return task_range.source is not None and task_range.state is State.WAITING


def _limit(task_range: TaskRange) -> int:
    return task_range.spec.limit_ms or NEVER


def _origin(leader: TaskRange) -> TaskKey:
    return leader.source or (leader.job, leader.first)
