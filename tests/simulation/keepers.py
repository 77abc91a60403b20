"""A simulated keeper with a prefetch queue. Both ends are the production code, and messages take time."""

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
    def __init__(self, world, host, state, start):
        """The keeper has just been given `start`, and is simulated until its worker knows that it is idle."""
        self._world, self._host, self._state = world, host, state
        self._down, self._up = _Pipe(world, self._on_worker_order), _Pipe(world, self._on_keeper_message)
        self._unsent = []
        self._prefetch, self._feeder = PrefetchQueue(self._unsent.append), PrefetchFeeder(Launch(start, ""))
        self._prefetch.begin(start.key)
        self.running = self._running_for_worker = start.key

    def has(self, key):
        return key == self._running_for_worker or key in self._feeder.keys

    def supply(self, last):
        def take(like, most):
            return self._state.take_for_prefetch(like, most, self._host.clock())

        if more := self._feeder.more(self._running_for_worker, last, take):
            self._down.send(more)

    def send(self, order):
        if self._feeder.keys if isinstance(order, Recall) else self.has(order.key):
            self._down.send(order)

    def _on_keeper_message(self, message):
        if isinstance(message, Dropped):
            self._state.dropped(self._feeder.keys, self._host.clock())
            self._feeder.keys.clear()
        elif self._feeder.keys:
            self._running_for_worker = self._feeder.keys.popleft()
            self._state.ended(message, self._host.clock(), self._running_for_worker)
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
        self._prefetch.drop()

    def _on_worker_order(self, order):
        if isinstance(order, PrefetchTasks):
            self._prefetch.add(order)
            self._world.later(max(0, order.latest + 1 - self._host.clock()), self._flush)
        elif not isinstance(order, Recall) and order.key == self.running:
            if isinstance(order, StopAttempt):
                self._host.stop(order)
        elif self._prefetch.waiting:
            self._prefetch.drop()
        self._start_prefetched()

    def ended(self, result):
        if result.outcome.reason is Reason.LOST:
            self._prefetch.drop()
        self._prefetch.drop_if_late(self._host.clock())
        self._unsent.append(result)
        self.running = None
        self._start_prefetched()

    def _start_prefetched(self):
        if self._prefetch.waiting and not self.running:
            start = self._prefetch.take().start
            self.running = start.key
            self._world.note("lined up", start.key)
            self._host.spawn(start)
        self._flush()

    def _flush(self):
        self._prefetch.drop_if_late(self._host.clock())
        if not self._prefetch.report_can_wait:
            for message in self._unsent:
                self._up.send(message)
            self._unsent.clear()
