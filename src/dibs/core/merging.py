"""Lets identical tasks share one run. The first leads, and the rest wait with it as their `source`."""

from msgspec.structs import replace

from dibs.core.events import Found, Target, Turn
from dibs.core.runs import Runs
from dibs.core.tasks import Tasks
from dibs.model.records import Job, Outcome, Span, TaskKey, Terms
from dibs.model.states import ENDED, Reason, State

Key = tuple[str, Terms]
_NOT_A_RESULT = (Reason.QUEUE_TIMEOUT, Reason.DEPENDENCY)


class Merging:
    def __init__(self, turn: Turn, tasks: Tasks, runs: Runs) -> None:
        self._turn = turn
        self._tasks = tasks
        self._runs = runs
        self._groups: dict[Key, dict[Span, None]] = {}
        """The leader comes first."""
        self._keys: dict[Span, Key] = {}
        self._unled: list[Span] = []

    def load(self, jobs: list[Job]) -> None:
        spans = [span for job in jobs for span in job.spans if span.identity]
        for span in sorted(spans, key=lambda span: span.source is not None and span.state is State.WAITING):
            self._enrol(span)
        for group in self._groups.values():
            if (first := next(iter(group))).source and first.state is State.WAITING:
                # Its leader's limits were changed after it had joined, so it runs for itself.
                self._unled.append(first)

    def _enrol(self, span: Span) -> dict[Span, None]:
        terms = span.terms
        shape = replace(terms.shape, user=None, avoid=(), staged_on=None, prefer=())
        alike = replace(terms, user="", shape=shape, priority=0, keepalive_ms=None, inputs=(), least_gap_ms=0)
        key = self._keys[span] = (span.identity or "", replace(alike, max_running=None))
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
            leader = next(iter(self._enrol(span)))
            span.source = None if leader is span else _origin(leader)
            self._tasks.settle(span)

    def _give(self, span: Span, state: State, source: TaskKey, outcome: Outcome) -> None:
        job, span.source = self._tasks.jobs[span.job], source
        job.started_at = job.started_at or self._turn.now
        self._tasks.finish(span, state, replace(outcome, ended_at=self._turn.now))

    def hand_on(self, span: Span) -> bool:
        """For a running task that is being cancelled. True if its attempt goes on for another."""
        run, group = (
            self._runs.by_span.get(span),
            self._groups.get(self._keys.get(span) or ("", span.terms), {}),
        )
        heir = next((other for other in group if other.state is State.WAITING and not other.held), None)
        if not (run and heir) or span.state is not State.RUNNING or run.attempt.stop:
            return False
        key = self._keys.pop(span)
        del group[span]
        self._groups[key] = {heir: None} | group
        self._runs.bequeath(run, heir)
        return True

    def tend(self) -> None:
        """Follows up whatever has happened to tasks that share a run."""
        changed = [*self._unled, *self._turn.changes.spans.values()] if self._keys else ()
        self._unled = []
        for key in dict.fromkeys(self._keys[span] for span in changed if span in self._keys):
            self._tend(key)

    def _tend(self, key: Key) -> None:
        spans = list(self._groups.pop(key))
        leader, outcome = spans[0], spans[0].outcome
        if outcome and leader.state is not State.CANCELLED and outcome.reason not in _NOT_A_RESULT:
            for span in spans[1:]:
                if span.state not in ENDED and not span.held:
                    self._give(span, leader.state, _origin(leader), outcome)
        for span in spans:
            if span.state in ENDED:
                del self._keys[span]
            elif span.held and span.state is State.WAITING:
                del self._keys[span]
                span.identity = span.source = None
                self._tasks.touch(span)
        if spans := [span for span in spans if span in self._keys]:
            self._groups[key] = dict.fromkeys(spans)
            self._lead(spans[0], spans[1:])

    def _lead(self, leader: Span, others: list[Span]) -> None:
        if leader.source and leader not in self._runs.by_span:  # From now on it makes its own attempts.
            leader.source = None
            self._tasks.settle(leader)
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


def _origin(leader: Span) -> TaskKey:
    return leader.source or (leader.job, leader.first)
