"""Holds the scores that the site's selector has given to workers, for each queued shape.

The selector runs outside the core, and its answers arrive as `Selected` events. It can therefore neither
stall a decision nor make one unrepeatable. A task waits until the selector has answered for its shape.
"""

from collections.abc import Iterable, Iterator
from itertools import chain

from msgspec.structs import replace

from dibs.core.events import Selected
from dibs.core.queue.queue import Queue
from dibs.core.workers.fleet import Fleet
from dibs.core.workers.worker import WorkerState
from dibs.model.resources import Shape


class Selection:
    """Filters and orders workers by the selector's scores. With no selector, it accepts every worker."""

    def __init__(self, enabled: bool, fleet: Fleet, queues: tuple[Queue, Queue]) -> None:
        self.enabled = enabled
        self._fleet = fleet
        self._queues = queues
        self._scores: dict[Shape, dict[str, float | None]] = {}
        self._asked: dict[Shape, int] = {}
        """The fleet's `membership_version` for which each shape was last answered."""
        self._fallback_until: dict[Shape, int] = {}
        """When the scores expire that stand in for those of a failed selector."""

    def _queued_shapes(self) -> dict[Shape, None]:
        specs = chain.from_iterable(queue.lanes for queue in self._queues)
        return {_plain(spec.shape): None for spec in specs if not spec.lease}

    def questions(self) -> Iterator[tuple[Shape, list[WorkerState]]]:
        """Yields each queued shape that is new or has new workers, with the workers that could hold it."""
        for shape in self._queued_shapes():
            if self._asked.get(shape) != self._fleet.membership_version:
                yield shape, list(self._fleet.eligible_workers(shape))

    def expire_fallback_scores(self, now: int) -> None:
        for shape in [shape for shape, until in self._fallback_until.items() if until <= now]:
            del self._fallback_until[shape]
            self._asked.pop(shape, None)
            self._scores.pop(shape, None)
            self._fleet.capacity_version += 1

    def record_scores(self, event: Selected, now: int) -> None:
        if len(self._asked) > 2 * sum(len(queue.lanes) for queue in self._queues) + 1000:
            queued = self._queued_shapes()
            self._asked = {shape: self._asked[shape] for shape in queued if shape in self._asked}
            self._scores = {shape: self._scores[shape] for shape in queued if shape in self._scores}
        version = event.membership_version
        self._asked[event.shape] = self._fleet.membership_version if version is None else version
        self._fallback_until.pop(event.shape, None)
        if event.for_ms is not None:
            self._fallback_until[event.shape] = now + event.for_ms
        self._scores.setdefault(event.shape, {}).update(event.scores)
        self._fleet.capacity_version += 1
        for queue in self._queues:
            queue.untried_lanes.update(
                {lane: None for spec, lane in queue.lanes.items() if _plain(spec.shape) == event.shape}
            )

    def score(self, shape: Shape, worker: WorkerState) -> float | None:
        """Returns a worker's score, or None if the selector has refused the worker or has yet to answer."""
        if not self.enabled or shape.staged_on:
            return 0
        return self._scores.get(_plain(shape), {}).get(worker.name)

    def order(self, shape: Shape, workers: Iterable[WorkerState]) -> Iterable[WorkerState]:
        """Returns the accepted workers, best first. The job's own preferences come before the scores."""
        if not self.enabled:
            return workers
        accepted = [worker for worker in workers if self.score(shape, worker) is not None]
        return sorted(
            accepted, key=lambda worker: (-worker.preference_score(shape), -(self.score(shape, worker) or 0))
        )


def _plain(shape: Shape) -> Shape:
    return replace(shape, avoid=(), staged_on=None) if shape.avoid or shape.staged_on else shape
