"""Holds the scores that selectors have given to workers, for each queued shape.

A selector runs outside the core, and its answers arrive as `Selected` events. It can therefore neither stall
a decision nor make one unrepeatable. A task waits until its selector has answered for its shape.

A selector that takes a worker's state might answer differently once a task has started. Its answers are
therefore *spent* by one start, and its other tasks wait for the next. They keep their earmarks meanwhile.
"""

from collections.abc import Collection, Iterable, Iterator

from msgspec import Struct, field
from msgspec.structs import replace

from dibs.core.events import Selected
from dibs.core.queue.queue import Lane, Queue
from dibs.core.readonly import Worker
from dibs.core.workers.fleet import Fleet
from dibs.core.workers.worker import WorkerState
from dibs.model.jobs.prepare_needs import unstaged
from dibs.model.policy import Policy, SelectorQuestion
from dibs.model.records import SchedulingSpec


class SelectorRound(Struct):
    """What a selector is to be asked next. Its `Selected` event must repeat the two counts."""

    questions: Iterator[tuple[SelectorQuestion, list[Worker]]]
    membership_version: int
    starts: int


class SelectorAnswers(Struct):
    """What one selector has said."""

    name: str
    takes_state: bool = False
    trouble: str | None = None
    """Why the selector has failed. Every worker is then accepted."""
    scores: dict[SelectorQuestion, dict[str, float | None]] = field(default_factory=dict)
    versions: dict[SelectorQuestion, int] = field(default_factory=dict)
    """The fleet's `membership_version` for which each question was last answered."""
    starts: int = 0
    """Counts the tasks that have started or begun to prepare, if the selector takes state."""
    starts_seen: int = 0

    @property
    def spent(self) -> bool:
        return self.starts > self.starts_seen

    def question(self, spec: SchedulingSpec) -> SelectorQuestion:
        shape = unstaged(spec).shape
        shape = replace(shape, avoid=()) if shape.avoid else shape
        return SelectorQuestion(shape, spec.inputs if self.takes_state else ())


class Selection:
    """Filters and orders workers by their scores. A task that has no selector accepts every worker."""

    def __init__(self, policy: Policy, fleet: Fleet, queues: tuple[Queue, Queue]) -> None:
        self.answers = {name: SelectorAnswers(name) for name in policy.selectors}
        self.enabled = bool(self.answers)
        self._default = policy.selector
        self._of_kinds = dict(policy.kind_selectors)
        self._fleet = fleet
        self._queues = queues

    def deciding(self, spec: SchedulingSpec) -> SelectorAnswers | None:
        """Returns the answers of the selector that chooses this task's worker, if one does."""
        if not self.enabled or spec.lease or spec.shape.staged_on or self._fleet.confines(spec):
            return None
        return self.answers.get(self._of_kinds.get(spec.shape.kind or "", self._default or ""))

    def _lanes(self, answers: SelectorAnswers) -> Iterator[tuple[Queue, Lane]]:
        """Yields a selector's lanes, with those that have prepared, since they may yet move."""
        lanes = ((queue, lane) for queue in self._queues for lane in queue.lanes.values())
        return ((queue, lane) for queue, lane in lanes if self.deciding(unstaged(lane.spec)) is answers)

    def queued(self, name: str) -> dict[SelectorQuestion, int]:
        answers = self.answers[name]
        return {answers.question(lane.spec): lane.head.job for _, lane in self._lanes(answers)}

    def next_round(self, name: str, changed: Collection[str] = ()) -> SelectorRound | None:
        answers, fleet, queued = self.answers[name], self._fleet, self.queued(name)
        version, workers = fleet.membership_version, [fleet.workers[one] for one in changed]
        due = [one for one in queued if workers or answers.versions.get(one) != version]
        outdated = answers.takes_state and (answers.spent or not answers.scores.keys() <= queued.keys())

        def about(question: SelectorQuestion) -> list[Worker]:
            if answers.versions.get(question) != version:
                return list(fleet.eligible_workers(question.shape))
            return [worker for worker in workers if worker.could_hold(question.shape)]

        questions = ((question, about(question)) for question in due)
        return SelectorRound(questions, version, answers.starts) if due or outdated else None

    def record(self, event: Selected) -> None:
        if event.scores is None:
            self.answers[event.selector] = SelectorAnswers(event.selector, event.takes_state, event.trouble)
        answers, scores = self.answers[event.selector], event.scores or {}
        answers.starts_seen = event.starts
        for question, of_workers in scores.items():
            answers.versions[question] = event.membership_version
            answers.scores.setdefault(question, {}).update(of_workers)
        # Nothing keeps the answers up to date for a question that is not queued.
        if answers.takes_state or len(answers.scores) > 2 * sum(len(q.lanes) for q in self._queues) + 1000:
            for question in answers.scores.keys() - self.queued(event.selector).keys():
                del answers.scores[question], answers.versions[question]
        self._fleet.capacity_version += 1
        for queue, lane in self._lanes(answers):
            if answers.takes_state or answers.trouble or answers.question(lane.spec) in scores:
                queue.untried_lanes[lane] = None
                if lane.spec.shape.staged_on:
                    asked = map(self._fleet.workers.get, scores.get(answers.question(lane.spec), ()))
                    self._fleet.prepare_dirty.update(dict.fromkeys(filter(None, asked)))

    def score(self, spec: SchedulingSpec, worker: WorkerState) -> float | None:
        """Returns a worker's score, or None if the selector has refused the worker or has yet to answer."""
        if (answers := self.deciding(spec)) is None or answers.trouble:
            return 0
        return answers.scores.get(answers.question(spec), {}).get(worker.name)

    def takes_state(self, spec: SchedulingSpec) -> bool:
        return bool((answers := self.deciding(spec)) and answers.takes_state)

    def must_ask_again(self, spec: SchedulingSpec) -> bool:
        return bool((answers := self.deciding(spec)) and answers.spent)

    def note_start(self, spec: SchedulingSpec) -> None:
        if (answers := self.deciding(spec)) and answers.takes_state:
            answers.starts += 1

    def order(self, spec: SchedulingSpec, workers: Iterable[WorkerState]) -> Iterable[WorkerState]:
        """Returns the accepted workers, best first. The job's own preferences come before the scores."""
        if (answers := self.deciding(spec)) is None or answers.trouble:
            return workers
        scores = {} if answers.spent else answers.scores.get(answers.question(spec), {})
        accepted = [worker for worker in workers if scores.get(worker.name) is not None]
        return sorted(
            accepted, key=lambda worker: (-worker.preference_score(spec.shape), -(scores[worker.name] or 0))
        )
