"""Lets identical tasks share one run. The first leads, and the rest wait with it as their `source`."""

from collections.abc import Iterable

from msgspec.structs import replace

from dibs.core.events import EventContext, Found, Target
from dibs.core.jobs.attempts import Attempts
from dibs.core.jobs.tasks import Tasks, has_run
from dibs.model.records import JobRecord, Outcome, SchedulingSpec, TaskKey, TaskRange
from dibs.model.states import ENDED, Reason, State
from dibs.model.text.timestamps import NEVER

Key = tuple[str, SchedulingSpec]
_NOT_A_RESULT = (Reason.QUEUE_TIMEOUT, Reason.DEPENDENCY)


class Deduplication:
    def __init__(self, turn: EventContext, tasks: Tasks, runs: Attempts) -> None:
        self._turn = turn
        self._tasks = tasks
        self._runs = runs
        self._groups: dict[Key, dict[TaskRange, None]] = {}
        """The leader comes first."""
        self._keys: dict[TaskRange, Key] = {}
        self._unled: list[TaskRange] = []

    def load(self, jobs: list[JobRecord]) -> None:
        spans = [span for job in jobs for span in job.spans if span.identity]
        led: dict[TaskKey | None, Key] = {}
        for span in spans:
            if not _follows(span):
                key = _key(span)
                while key in self._groups:  # An update has made the terms of two runs equal.
                    key = f"{key[0]}+", key[1]
                self._enrol(span, led.setdefault(_origin(span), key))
        for span in filter(_follows, spans):
            self._enrol(span, led.get(span.source) or _key(span))
            if span.source not in led:
                self._unled.append(span)

    def _enrol(self, span: TaskRange, key: Key) -> dict[TaskRange, None]:
        self._keys[span] = key
        (group := self._groups.setdefault(key, {}))[span] = None
        return group

    def identify(self, found: Found) -> None:
        spans = self._tasks.find(Target(found.job, found.position))
        if not spans or spans[0].identity or spans[0].held or spans[0].unmet:
            return
        (span,) = self._tasks.select(Target(found.job, found.position))
        self._tasks.unidentified.pop(span, None)
        if found.trouble:
            self._tasks.finish(
                span, State.FAILED, Outcome(self._turn.now, Reason.PREPARE, detail=found.trouble)
            )
            return
        span.identity = found.identity
        if found.earlier:
            self._give(span, State.SUCCEEDED, *found.earlier)
        else:
            leader = next(iter(self._enrol(span, _key(span))))
            span.queued_at = self._turn.now
            span.source = None if leader is span else _origin(leader)
            self._tasks.settle(span)

    def _give(self, span: TaskRange, state: State, source: TaskKey, outcome: Outcome) -> None:
        job, span.source = self._tasks.jobs[span.job], source
        job.started_at = job.started_at or self._turn.now
        self._tasks.finish(span, state, replace(outcome, ended_at=self._turn.now))

    def hand_on(self, span: TaskRange) -> bool:
        """For a running task that is being cancelled. True if its attempt goes on for another."""
        run, group = (
            self._runs.by_span.get(span),
            self._groups.get(self._keys.get(span) or ("", span.terms), {}),
        )
        waiting = (other for other in group if other.state is State.WAITING and not other.held)
        # More time than the run has may be promised to others.
        heir = max((other for other in waiting if _limit(other) <= _limit(span)), key=_limit, default=None)
        if not (run and heir) or span.state is not State.RUNNING or run.attempt.stop:
            return False
        key = self._keys.pop(span)
        del group[span]
        self._groups[key] = {heir: None} | group
        self._runs.transfer_attempt(run, heir)
        return True

    def prolonged(
        self, updates: Iterable[tuple[TaskRange, SchedulingSpec]]
    ) -> dict[TaskRange, SchedulingSpec]:
        """The leaders that need more time if those who follow them are to have these terms."""
        leaders: dict[TaskRange, SchedulingSpec] = {}
        for span, terms in updates:
            if span in self._keys and _follows(span) and terms.limit_ms != span.terms.limit_ms:
                leader = next(iter(self._groups[self._keys[span]]))
                if (terms.limit_ms or NEVER) > (leaders.get(leader, leader.terms).limit_ms or NEVER):
                    leaders[leader] = replace(leader.terms, limit_ms=terms.limit_ms)
        return leaders

    def tend(self) -> None:
        """Follows up whatever has happened to tasks that share a run."""
        changed = [*self._unled, *self._turn.changes.spans.values()] if self._keys else ()
        self._unled = []
        for key in dict.fromkeys(self._keys[span] for span in changed if span in self._keys):
            self._tend(key)
        self._runs.stopped_preparing.clear()

    def _tend(self, key: Key) -> None:
        spans = list(self._groups.pop(key))
        leader, outcome = spans[0], spans[0].outcome
        reason = outcome and outcome.reason
        self._discount_preparing(spans)
        # Those who are left have then been waiting for room ever since they came.
        unstarted = reason is Reason.QUEUE_TIMEOUT or not (leader.source or has_run(leader))
        for span in spans[1:]:
            if span.state in ENDED or span.held or not (outcome or leader.state is State.WAITING):
                continue
            if outcome and leader.state is not State.CANCELLED and reason not in _NOT_A_RESULT:
                if reason is not Reason.TIMEOUT or _limit(span) <= _limit(leader):
                    self._give(span, leader.state, _origin(leader), outcome)
            elif unstarted and span.queued_at + (span.terms.queue_timeout_ms or NEVER) <= self._turn.now:
                span.source = None
                self._tasks.time_out(span)
        for span in spans:
            if span.state in ENDED:
                del self._keys[span]
            elif span.held and span.state is State.WAITING:
                del self._keys[span]
                span.identity = span.source = None
                self._tasks.touch(span)
        if spans := [span for span in spans if span in self._keys]:
            self._groups[key] = dict.fromkeys(spans)
            self._lead(spans[0], spans[1:], unstarted)

    def _discount_preparing(self, spans: list[TaskRange]) -> None:
        """The queue timeouts of those who follow stand still with their leader's."""
        since = self._runs.stopped_preparing.get(spans[0])
        if since is not None:
            for span in filter(_follows, spans[1:]):
                span.queued_at += self._turn.now - max(since, span.queued_at)
                self._tasks.touch(span)

    def _lead(self, leader: TaskRange, others: list[TaskRange], unstarted: bool) -> None:
        if leader.source and leader not in self._runs.by_span:  # From now on it makes its own attempts.
            leader.source = None
            self._tasks.settle(leader, leader.queued_at if unstarted else None)
            for span in () if unstarted else others:
                span.queued_at = self._turn.now
                self._tasks.touch(span)
        for span in others:
            if span.source != _origin(leader):
                span.source = _origin(leader)
                self._tasks.touch(span)
        priority = max(span.terms.priority for span in (leader, *others))
        if priority > leader.terms.priority:
            terms = replace(leader.terms, priority=priority)
            if run := self._runs.by_span.get(leader):
                self._runs.amend(run, terms)
            else:
                self._tasks.amend(leader, terms)


def _key(span: TaskRange) -> Key:
    terms = span.terms
    shape = replace(terms.shape, user=None, avoid=(), staged_on=None, prefer=())
    alike = replace(terms, user="", shape=shape, priority=0, keepalive_ms=None, inputs=(), least_gap_ms=0)
    return span.identity or "", replace(alike, max_running=None)


def _follows(span: TaskRange) -> bool:
    return span.source is not None and span.state is State.WAITING


def _limit(span: TaskRange) -> int:
    return span.terms.limit_ms or NEVER


def _origin(leader: TaskRange) -> TaskKey:
    return leader.source or (leader.job, leader.first)
