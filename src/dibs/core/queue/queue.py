"""The queued tasks, arranged so that only a few of them are ever looked at.

A *lane* holds the tasks with equal terms, in submit order; only its head competes. A *row* holds one
user's lanes of equal priority and time limit, oldest head first. Time never changes the order inside a
row, so ranking is a merge of rows.
"""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Iterator
from heapq import heapify, heappop, heappush
from operator import attrgetter

from dibs.core.events import EventContext
from dibs.core.queue.shape_index import Shapes, ShapeSet
from dibs.model.records import SchedulingSpec, TaskRange

by_age = attrgetter("age")


class Lane:
    __slots__ = (
        "age",
        "heap",
        "moved_at",
        "row",
        "slot",
        "spans",
        "tasks",
        "terms",
        "unschedulable_at_version",
    )

    def __init__(self, terms: SchedulingSpec, slot: int, row: "LaneGroup", now: int) -> None:
        self.terms = terms
        self.slot = slot
        self.row = row
        self.heap: list[TaskRange] = []
        """A span that leaves stays here until it surfaces, but is no longer `holds`."""
        self.spans = 0
        self.tasks = 0
        self.age = (0, 0, 0)
        self.moved_at = now
        """When it last started a task, or else when it formed."""
        self.unschedulable_at_version = -1
        """The fleet's layout in which no worker could ever make room for it."""

    @property
    def head(self) -> TaskRange:
        return self.heap[0]

    def holds(self, span: TaskRange) -> bool:
        return span.in_lane and span.terms is self.terms

    def __iter__(self) -> Iterator[TaskRange]:
        """Its spans in order, lazily: a walk down the heap that leaves the heap as it is."""
        frontier, last = [(self.heap[0], 0)], None
        while frontier:
            span, index = heappop(frontier)
            if self.holds(span) and span is not last:
                last = span
                yield span
            for child in range(2 * index + 1, min(2 * index + 3, len(self.heap))):
                heappush(frontier, (self.heap[child], child))


class LaneGroup:
    __slots__ = ("bits", "lanes", "shapes", "terms")

    def __init__(self, terms: SchedulingSpec) -> None:
        self.terms = terms
        """Those of one of its lanes; all agree on user, priority, limit, grace and being preemptible."""
        self.lanes: list[Lane] = []
        self.shapes: dict[int, int] = {}
        self.bits = 0

    def among(self, fitting: ShapeSet) -> Iterator[Lane]:
        flags = fitting.flags
        return (lane for lane in self.lanes if flags[lane.slot])


class PriorityLevel:
    """The lanes of one priority."""

    def __init__(self) -> None:
        self.users: dict[str, dict[tuple[int | None, int, bool], LaneGroup]] = {}
        self.stalest: OrderedDict[Lane, None] = OrderedDict()


class Queue:
    def __init__(self, turn: EventContext) -> None:
        self._turn = turn
        self.shapes = Shapes()
        self.lanes: dict[SchedulingSpec, Lane] = {}
        self.levels: dict[int, PriorityLevel] = {}
        self.fresh: dict[Lane, None] = {}
        """Lanes that have not yet been tried against every worker."""

    def users(self) -> Iterator[str]:
        return (user for level in self.levels.values() for user in level.users)

    def add(self, span: TaskRange) -> None:
        lane = self.lanes.get(span.terms) or self._open(span.terms)
        span.terms, span.in_lane = lane.terms, True
        heappush(lane.heap, span)
        lane.spans += 1
        lane.tasks += span.end - span.first
        if lane.heap[0] is span:
            self._resettle(lane)

    def remove(self, span: TaskRange) -> None:
        lane = self.lanes[span.terms]
        span.in_lane = False
        lane.spans -= 1
        lane.tasks -= span.size
        if len(lane.heap) > 2 * lane.spans + 32:
            lane.heap = list(dict.fromkeys(filter(lane.holds, lane.heap)))
            heapify(lane.heap)
        while lane.heap and not lane.holds(lane.heap[0]):
            heappop(lane.heap)
        self._resettle(lane)

    def shrank(self, span: TaskRange, tasks: int) -> None:
        """Tasks were split off the front of a span in a lane."""
        self.lanes[span.terms].tasks -= tasks

    def moved(self, lane: Lane) -> None:
        lane.moved_at = self._turn.now
        self.levels[lane.terms.priority].stalest.move_to_end(lane)

    def _open(self, terms: SchedulingSpec) -> Lane:
        level = self.levels.get(terms.priority) or self.levels.setdefault(terms.priority, PriorityLevel())
        rows = level.users.setdefault(terms.user, {})
        row = rows.get(_row_key(terms)) or rows.setdefault(_row_key(terms), LaneGroup(terms))
        lane = self.lanes[terms] = Lane(terms, self.shapes.acquire(terms.shape), row, self._turn.now)
        row.shapes[lane.slot] = row.shapes.get(lane.slot, 0) + 1
        row.bits |= 1 << lane.slot
        level.stalest[lane] = self.fresh[lane] = None
        return lane

    def _resettle(self, lane: Lane) -> None:
        """Keeps the lane's place in its row true to its head."""
        age = (lane.head.queued_at, lane.head.job, lane.head.end) if lane.heap else None
        if age == lane.age:
            return
        lanes = lane.row.lanes
        if lane.age[2]:
            del lanes[bisect_left(lanes, lane.age, key=by_age)]
        if age is None:
            self._close(lane)
        else:
            lane.age = age
            insort(lanes, lane, key=by_age)

    def _close(self, lane: Lane) -> None:
        terms, row = lane.terms, lane.row
        level = self.levels[terms.priority]
        del self.lanes[terms], level.stalest[lane]
        self.fresh.pop(lane, None)
        self.shapes.release(terms.shape)
        row.shapes[lane.slot] -= 1
        if not row.shapes[lane.slot]:
            del row.shapes[lane.slot]
            row.bits ^= 1 << lane.slot
        if not row.lanes:
            del level.users[terms.user][_row_key(terms)]
            if not level.users[terms.user]:
                del level.users[terms.user]
            if not level.users:
                del self.levels[terms.priority]


def _row_key(terms: SchedulingSpec) -> tuple[int | None, int, bool]:
    return terms.limit_ms, terms.grace_ms, terms.preemptible
