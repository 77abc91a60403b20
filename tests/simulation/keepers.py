"""A keeper that has a lineup. Both its ends are the production logic, and what they say takes time."""

from collections import deque

from dibs.model.protocol.worker_messages import Recall, StopAttempt
from dibs.model.states import Reason
from dibs.worker.keeper.prefetch import PrefetchQueue
from dibs.worker.keeper.protocol import Dropped, Launch, PrefetchTasks
from dibs.worker.pool.prefetch_feeder import PrefetchFeeder


class _Pipe:
    def __init__(self, world, deliver):
        self._world, self._deliver = world, deliver
        self.messages = deque()
        self._busy_until = 0

    def send(self, message):
        world = self._world
        delay_ms = world.rng.choice([150, 1500]) if world.rng.random() < 0.01 else world.rng.randint(0, 2)
        self._busy_until = max(self._busy_until, world.now + delay_ms)
        self.messages.append(message)
        world.later(self._busy_until - world.now, self.deliver_one)

    def deliver_one(self):
        if self.messages:
            self._deliver(self.messages.popleft())


class Keeper:
    def __init__(self, world, host, agent, start):
        """It has just been given `start`, and is of interest until its worker knows it to be idle."""
        self._world, self._host, self._agent = world, host, agent
        self._down, self._up = _Pipe(world, self._obey), _Pipe(world, self._heard)
        self._unsent = []
        self._lineup, self._supply = PrefetchQueue(self._unsent.append), PrefetchFeeder(Launch(start, ""))
        self._lineup.begin(start.key)
        self.running = self._believed = start.key

    def has(self, key):
        return key == self._believed or key in self._supply.keys

    def supply(self, last):
        def take(like, most):
            return self._agent.line_up(like, most, self._host.clock())

        if more := self._supply.more(self._believed, last, take):
            self._down.send(more)

    def send(self, order):
        if self._supply.keys if isinstance(order, Recall) else self.has(order.key):
            self._down.send(order)

    def _heard(self, message):
        if isinstance(message, Dropped):
            self._agent.dropped(self._supply.keys, self._host.clock())
            self._supply.keys.clear()
        elif self._supply.keys:
            self._believed = self._supply.keys.popleft()
            self._agent.ended(message, self._host.clock(), self._believed)
            self.supply(message)
        else:
            self._host.keepers.remove(self)
            self._down.messages.clear()
            self._host.replace(message)
        self._host.speak()

    def worker_died(self):
        self._up.messages.clear()
        self._up.send = lambda message: None
        while self._down.messages:
            self._down.deliver_one()
        self._lineup.drop()

    def _obey(self, order):
        if isinstance(order, PrefetchTasks):
            self._lineup.add(order)
            self._world.later(max(0, order.latest + 1 - self._host.clock()), self._look)
        elif not isinstance(order, Recall) and order.key == self.running:
            if isinstance(order, StopAttempt):
                self._host.stop(order)
        elif self._lineup.waiting:
            self._lineup.drop()
        self._go_on()

    def ended(self, result):
        if result.outcome.reason is Reason.LOST:
            self._lineup.drop()
        self._lineup.drop_if_late(self._host.clock())
        self._unsent.append(result)
        self.running = None
        self._go_on()

    def _go_on(self):
        if self._lineup.waiting and not self.running:
            start = self._lineup.take().start
            self.running = start.key
            self._world.note("lined up", start.key)
            self._host.spawn(start)
        self._look()

    def _look(self):
        self._lineup.drop_if_late(self._host.clock())
        if not self._lineup.news_can_wait:
            for message in self._unsent:
                self._up.send(message)
            self._unsent.clear()
