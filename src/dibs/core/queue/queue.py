"""Holds the queued tasks, arranged so that a decision looks at only a few of them.

A *lane* holds the tasks that have equal scheduling specs, in submit order. Only its first task, `head`,
competes for capacity. A *lane group* holds one user's lanes of equal priority and time limit, ordered by the
age of their first tasks. Time never changes the order inside a group, so ranking is a merge of groups.
"""

from array import array
from bisect import bisect_left, bisect_right, insort
from collections import OrderedDict
from collections.abc import Container, Iterable, Iterator, Sequence
from heapq import heapify, heappop, heappush
from operator import attrgetter

from msgspec.structs import replace

from dibs.core.events import EventContext
from dibs.core.queue.shape_index import Shapes, ShapeSet
from dibs.model.records import SchedulingSpec, TaskRange
from dibs.model.resources import CPU, GPU, MEM, Shape

by_age = attrgetter("age")
MAIN_RESOURCES = (CPU, MEM, GPU)
_FEW_LANES = 48
"""Up to this many lanes, a loop is quicker than an array."""


def precedence(priority: int, beyond_quota: bool = False) -> int:
    """Orders work by priority. Work beyond a quota comes after other work of its priority, or of 0."""
    return 2 * min(priority, 0) if beyond_quota else 2 * priority + 1


class Lane:
    """The queued tasks that have one scheduling spec, in submit order."""

    __slots__ = (
        "age",
        "beyond_quota",
        "cpu",
        "group",
        "guaranteed",
        "heap",
        "moved_at",
        "slot",
        "spec",
        "task_ranges",
        "tasks",
        "unschedulable_at_version",
        "user_group",
    )

    def __init__(self, spec: SchedulingSpec, slot: int, group: "LaneGroup", now: int) -> None:
        self.spec = spec
        self.slot = slot
        self.cpu = dict(spec.shape.amounts)[CPU]
        """The least CPU capacity that a task needs."""
        self.group = group
        self.heap: list[TaskRange] = []
        """The task ranges.

        A removed range stays here until it reaches the top, but `holds` is false for it.
        """
        self.task_ranges = 0
        self.tasks = 0
        self.age = (0, 0, 0)
        self.moved_at = now
        """When the lane last started a task, or else when it was created."""
        self.unschedulable_at_version = -1
        """The fleet's `capacity_version` at which no worker could ever free enough for this lane."""
        self.guaranteed = False
        """Whether the first task is within its group's guarantee. `Guarantees` sets this."""
        self.beyond_quota = False
        """Whether the first task would exceed a quota, as a preemptible one may. `Ranking` sets this."""
        self.user_group: str | None = None
        """The group of users that the lane counts against. `Ranking` sets this."""

    @property
    def precedence(self) -> int:
        return precedence(self.spec.priority, self.beyond_quota)

    @property
    def head(self) -> TaskRange:
        return self.heap[0]

    @property
    def noun(self) -> str:
        """The word for what waits in the lane: `job` or `lease`."""
        return "lease" if self.spec.lease else "job"

    def holds(self, task_range: TaskRange) -> bool:
        return task_range.in_lane and task_range.spec is self.spec

    def __iter__(self) -> Iterator[TaskRange]:
        """Yields the lane's task ranges in order, by a lazy walk that leaves the heap unchanged."""
        frontier, last = [(self.heap[0], 0)], None
        while frontier:
            task_range, index = heappop(frontier)
            if self.holds(task_range) and task_range is not last:
                last = task_range
                yield task_range
            for child in range(2 * index + 1, min(2 * index + 3, len(self.heap))):
                heappush(frontier, (self.heap[child], child))


class LaneGroup:
    """One user's lanes that have equal priority, time limit, grace period, `preemptible` and `--group`."""

    __slots__ = ("_needs", "_queued_at", "_slots", "lanes", "lead", "least", "shapes", "spec")

    def __init__(self, spec: SchedulingSpec) -> None:
        self.spec = spec
        """The spec of one of the lanes. Read only the fields on which all of them agree."""
        self.lanes: list[Lane] = []
        self._slots, self._queued_at = array("q"), array("q")
        """Each lane's `slot` and the first part of its `age`, so that a search need not visit the lanes."""
        self.shapes: dict[int, int] = {}
        self.lead: Lane | None = None
        """The lane that goes first among its user's, if it is in this group. `Ranking` sets this."""
        self._needs: list[list[int]] = [[] for _ in MAIN_RESOURCES]
        self.least: list[int] = []
        """The least that any lane needs of each of the `MAIN_RESOURCES`."""

    def count_shape(self, lane: Lane, step: int) -> None:
        """Counts the shape of a lane that has opened, or with a step of -1 has closed."""
        before = self.shapes.pop(lane.slot, 0)
        if after := before + step:
            self.shapes[lane.slot] = after
        if not (before and after):
            least = dict(lane.spec.shape.least)
            for name, amounts in zip(MAIN_RESOURCES, self._needs, strict=True):
                if after:
                    insort(amounts, least.get(name, 0))
                else:
                    del amounts[bisect_left(amounts, least.get(name, 0))]
            self.least = [amounts[0] for amounts in self._needs if amounts]

    def insert(self, lane: Lane) -> None:
        index = self._position(lane)
        self.lanes.insert(index, lane)
        self._slots.insert(index, lane.slot)
        self._queued_at.insert(index, lane.age[0])

    def remove(self, lane: Lane) -> None:
        index = self._position(lane)
        del self.lanes[index], self._slots[index], self._queued_at[index]

    def _position(self, lane: Lane) -> int:
        first = bisect_left(self._queued_at, lane.age[0])
        end = bisect_right(self._queued_at, lane.age[0], first)
        return first if first == end else bisect_left(self.lanes, lane.age, first, end, key=by_age)

    def among(self, fitting: ShapeSet) -> Iterable[Lane]:
        """Returns the lanes that have one of these shapes. Those that never fit pile up at the front."""
        if len(self.lanes) <= _FEW_LANES:
            return [lane for lane in self.lanes if fitting.flags[lane.slot]]
        return self._flagged(fitting.mask.take(self._slots).tobytes())

    def _flagged(self, flags: bytes) -> Iterator[Lane]:
        index = -1
        while (index := flags.find(1, index + 1)) >= 0:
            yield self.lanes[index]


class PriorityLevel:
    """The lanes of one priority."""

    def __init__(self) -> None:
        self.users: dict[str, dict[tuple[object, ...], LaneGroup]] = {}
        self.by_last_start: OrderedDict[Lane, None] = OrderedDict()
        self.stale: dict[LaneGroup, None] | None = None
        """The lane groups that have changed since the level's `GroupTable` copied them, if it has one."""


class Queue:
    """Sorts queued task ranges into lanes, lane groups and priority levels."""

    def __init__(self, context: EventContext, pools: Container[str] = ()) -> None:
        """Only the ordinary queue is given the site's `pools`, which a task may draw from its booking."""
        self._context = context
        self._pools = pools
        self.by_claim: dict[int, dict[Lane, None]] = {}
        """The lanes whose tasks were submitted to each claim."""
        self.shapes = Shapes()
        self.lanes: dict[SchedulingSpec, Lane] = {}
        self.levels: dict[int, PriorityLevel] = {}
        self.untried_lanes: dict[Lane, None] = {}
        """The lanes that have not yet been tried against every worker."""
        self.changed_users: dict[str, None] = {}
        """The users whose lanes have changed in any way. `OrderWatch` reads and clears this."""
        self.uneven_lanes = 0
        """The number of lanes whose tasks may take more than `Shapes` says that they need."""

    def users(self) -> Iterator[str]:
        return (user for level in self.levels.values() for user in level.users)

    def add(self, task_range: TaskRange) -> None:
        lane = self.lanes.get(task_range.spec) or self._open(task_range.spec)
        task_range.spec, task_range.in_lane = lane.spec, True
        heappush(lane.heap, task_range)
        lane.task_ranges += 1
        lane.tasks += task_range.end - task_range.first
        self.changed_users[lane.spec.user] = None
        if lane.heap[0] is task_range:
            self._reposition(lane)

    def remove(self, task_range: TaskRange) -> None:
        lane = self.lanes[task_range.spec]
        task_range.in_lane = False
        lane.task_ranges -= 1
        lane.tasks -= task_range.end - task_range.first
        self._tidy(lane)

    def remove_all(self, task_ranges: Sequence[TaskRange]) -> None:
        """Removes task ranges that are in one lane, which then moves to its new place only once."""
        lane = self.lanes[task_ranges[0].spec]
        for task_range in task_ranges:
            task_range.in_lane = False
            lane.tasks -= task_range.end - task_range.first
        lane.task_ranges -= len(task_ranges)
        self._tidy(lane)

    def transfer(self, lane: Lane, other: "Queue") -> None:
        """Moves all of a lane's task ranges, without visiting them, to a queue that has no such lane."""
        new = other._open(lane.spec)
        new.heap, new.task_ranges, new.tasks = lane.heap, lane.task_ranges, lane.tasks
        lane.heap, lane.task_ranges, lane.tasks = [], 0, 0
        self._reposition(lane)
        other._reposition(new)

    def _tidy(self, lane: Lane) -> None:
        """Gives a lane its new first task and its new place, after task ranges were removed from it."""
        self.changed_users[lane.spec.user] = None
        if not lane.task_ranges:
            lane.heap.clear()
        elif len(lane.heap) > 2 * lane.task_ranges + 32:
            lane.heap = list(dict.fromkeys(filter(lane.holds, lane.heap)))
            heapify(lane.heap)
        heap = lane.heap
        while heap and not lane.holds(heap[0]):
            heappop(heap)
        self._reposition(lane)

    def shrank(self, task_range: TaskRange, tasks: int) -> None:
        """Notes that tasks were split off the front of a range that is in a lane."""
        self.lanes[task_range.spec].tasks -= tasks
        self.changed_users[task_range.spec.user] = None

    def moved(self, lane: Lane) -> None:
        """Notes that a lane has just started a task."""
        lane.moved_at = self._context.now
        self.levels[lane.spec.priority].by_last_start.move_to_end(lane)
        self.changed_users[lane.spec.user] = None

    def touch(self, lane: Lane) -> None:
        """Notes a change to an open lane that may affect its place in the ranking, or its part of a quota."""
        self.changed_users[lane.spec.user] = None
        if (stale := self.levels[lane.spec.priority].stale) is not None:
            stale[lane.group] = None

    def _open(self, spec: SchedulingSpec) -> Lane:
        level = self.levels.get(spec.priority) or self.levels.setdefault(spec.priority, PriorityLevel())
        groups = level.users.setdefault(spec.user, {})
        group = groups.get(_group_key(spec)) or groups.setdefault(_group_key(spec), LaneGroup(spec))
        shape = spec.shape if spec.claim is None else self._undrawn(spec.shape)
        lane = self.lanes[spec] = Lane(spec, self.shapes.acquire(shape), group, self._context.now)
        if spec.claim is not None:
            self.by_claim.setdefault(spec.claim, {})[lane] = None
        group.count_shape(lane, 1)
        self.uneven_lanes += _is_uneven(spec)
        level.by_last_start[lane] = self.untried_lanes[lane] = None
        return lane

    def _undrawn(self, shape: Shape) -> Shape:
        """Leaves out what a task draws from its booking, for which no quota or pool may hold it back."""
        return replace(shape, amounts=tuple(pair for pair in shape.amounts if pair[0] not in self._pools))

    def _reposition(self, lane: Lane) -> None:
        """Moves a lane to its place in its group after its first task changed, or closes an empty lane."""
        age = ((head := lane.heap[0]).queued_at, head.job, head.end) if lane.heap else None
        if age == lane.age:
            return
        self.touch(lane)
        if lane.age[2]:
            lane.group.remove(lane)
        if age is None:
            self._close(lane)
        else:
            lane.age = age
            lane.group.insert(lane)

    def _close(self, lane: Lane) -> None:
        spec, group = lane.spec, lane.group
        level = self.levels[spec.priority]
        del self.lanes[spec], level.by_last_start[lane]
        self.untried_lanes.pop(lane, None)
        self.shapes.release(spec.shape if spec.claim is None else self._undrawn(spec.shape))
        if spec.claim is not None:
            del self.by_claim[spec.claim][lane]
            if not self.by_claim[spec.claim]:
                del self.by_claim[spec.claim]
        group.count_shape(lane, -1)
        self.uneven_lanes -= _is_uneven(spec)
        if not group.lanes:
            if level.stale and len(level.stale) > 2 * len(self.lanes) + 1000:
                level.stale = None  # Nobody reads the table, so it is built anew when next needed.
            del level.users[spec.user][_group_key(spec)]
            if not level.users[spec.user]:
                del level.users[spec.user]
            if not level.users:
                del self.levels[spec.priority]


def _is_uneven(spec: SchedulingSpec) -> bool:
    return spec.nodes > 1 or spec.shape.varies


def _group_key(spec: SchedulingSpec) -> tuple[object, ...]:
    return spec.limit_ms, spec.grace_ms, spec.preemptible, spec.group
