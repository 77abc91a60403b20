"""A scheduler that is too slow to use and simple enough to believe: it rescans everything at every event."""

from dataclasses import dataclass, field
from math import log

DAY = 86_400_000
DECAY = 7 * DAY / log(2)


@dataclass(eq=False)
class Task:
    number: int
    user: str
    needs: dict
    submitted: int
    limit: int
    run: int
    priority: int = 0
    start: int | None = None

    @property
    def lane(self):
        return self.user, tuple(self.needs.items()), self.limit, self.priority


def fits(needs, capacity):
    return all(capacity[name] >= amount for name, amount in needs.items())


def minus(capacity, tasks):
    return {
        name: amount - sum(task.needs.get(name, 0) for task in tasks) for name, amount in capacity.items()
    }


def earliest(needs, total, running, now):
    """The first moment at which the needs fit, if every run takes its whole limit, and the room then."""
    for moment in sorted({now, *(task.start + task.limit for task in running)}):
        capacity = minus(total, [task for task in running if task.start + task.limit > moment])
        if fits(needs, capacity):
            return moment, capacity
    raise AssertionError("it is larger than the worker")


@dataclass
class Reference:
    """One worker, and tasks that all have limits."""

    total: dict
    policy: str
    now: int = 0
    queued: list = field(default_factory=list)
    running: list = field(default_factory=list)
    usage: dict = field(default_factory=dict)
    fractions: dict = field(default_factory=dict)
    leads: dict = field(default_factory=dict)
    moved: dict = field(default_factory=dict)

    def replay(self, tasks):
        arrivals = list(tasks)
        while arrivals or self.running:
            ending = min(self.running, key=lambda task: (task.start + task.run, task.number), default=None)
            if ending and (not arrivals or ending.start + ending.run <= arrivals[0].submitted):
                self._advance(ending.start + ending.run)
                self.running.remove(ending)
                self.fractions.setdefault(ending.user, []).append(ending.run / ending.limit)
            else:
                self._advance(arrivals[0].submitted)
                self.usage.setdefault(arrivals[0].user, 0.0)
                if all(task.lane != arrivals[0].lane for task in self.queued):
                    self.moved[arrivals[0].lane] = self.now
                self.queued.append(arrivals.pop(0))
            while task := self._choose():
                self.queued.remove(task)
                self.running.append(task)
                self.leads = {key: lead for key, lead in self.leads.items() if lead is not task}
                task.start = self.moved[task.lane] = self.now

    def _advance(self, now):
        kept = 0.5 ** ((now - self.now) / (7 * DAY))
        self.usage = {
            user: u * kept + self._held(user) * DECAY * (1 - kept) for user, u in self.usage.items()
        }
        self.now = now

    def _held(self, user):
        left = minus(self.total, [task for task in self.running if task.user == user])
        return max((amount - left[name]) / amount for name, amount in self.total.items())

    def _standing(self, user):
        return self.usage[user] + self._held(user) * DAY / 24

    def _predicted(self, task):
        last = self.fractions.get(task.user, [1.0])[-2:]
        return task.limit * (sum(last) / len(last))

    def _rank(self, task):
        users = {other.user for other in self.queued + self.running}
        waited = self.now - task.submitted
        if self.policy != "default":
            return -task.priority, task.number
        if self.now - self.moved[task.lane] >= 7 * DAY:
            return -task.priority, -1, self.moved[task.lane], 0, task.number
        if waited >= DAY and self._held(task.user) * len(users) < 1:
            return -task.priority, 0, 0, 0, task.number
        return (
            -task.priority,
            1,
            (self._standing(task.user), task is not self.leads.get((task.priority, task.user))),
            -waited / self._predicted(task),
            task.number,
        )

    def _choose(self):
        if not self.queued:
            return None
        free = minus(self.total, self.running)
        head, *rest = sorted(self.queued, key=self._rank)
        if fits(head.needs, free):
            return head
        self.leads.setdefault((head.priority, head.user), head)
        if self.policy == "fifo":
            return None
        if self.policy == "default":
            rest.sort(key=lambda t: (-t.priority, self._predicted(t), self._standing(t.user), t.number))
        start, capacity = earliest(head.needs, self.total, self.running, self.now)
        for task in rest:
            if fits(task.needs, free) and (
                self.now + task.limit <= start or fits(task.needs, minus(capacity, [head]))
            ):
                return task
        return None
