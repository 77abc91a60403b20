"""A fake clock, link and store, in which the production server and worker logic meet every kind of fault."""

import random
import sqlite3
from heapq import heappop, heappush
from itertools import count

from msgspec import msgpack

from dibs.model.protocol.packets import FromServer, FromWorker
from dibs.store.db import database, sqlite

START = 1_800_000_000_000


class World:
    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.now = 0
        self.stepped_ms = 0
        """How far the servers' wall clock has been set ahead."""
        self.loss = self.repeats = self.delays = self.failures = 0.0
        self.cut_off = set()
        self.link_down = False
        self.servers, self.hosts = [], {}
        self.history = []
        self._events, self._order = [], count()
        self._links = {}

    def later(self, delay_ms, callback):
        entry = [self.now + delay_ms, next(self._order), callback]
        heappush(self._events, entry)
        return lambda: entry.__setitem__(2, None)

    def run(self, duration_ms, until=lambda: False):
        end = self.now + duration_ms
        while self._events and self._events[0][0] <= end and not until():
            self.now, _, callback = heappop(self._events)
            if callback:
                callback()

    def note(self, *what):
        self.history.append((self.now, *what))

    def to_servers(self, worker, packet):
        for server in self.servers:
            self._carry(
                worker, (worker, server), packet, FromWorker, lambda got, to=server: to.receive(worker, got)
            )

    def to_worker(self, worker, packet):
        self._carry(worker, worker, packet, FromServer, self.hosts[worker].receive)

    def _carry(self, worker, link, packet, kinds, deliver):
        """Packets keep their order, except those that are held up."""
        rng, data = self.rng, msgpack.encode(packet)
        if self.link_down or worker in self.cut_off or rng.random() < self.loss:
            return
        for _ in range(1 + (rng.random() < self.repeats)):
            if rng.random() < self.delays:
                at = self.now + rng.choice([5, 200, 3000, 40_000])
            else:
                at = self._links[link] = max(self._links.get(link, 0), self.now + rng.randint(1, 4))
            self.later(at - self.now, lambda: deliver(msgpack.decode(data, type=kinds)))


class Disk(sqlite.Sqlite):
    """SQLite in memory. A commit may fail before it has taken effect, or after."""

    def __init__(self, world, on_commit):
        self.name, self._world, self._on_commit = "memory", world, on_commit
        self._connection = sqlite3.connect(":memory:", isolation_level=None)
        self.execute, self.executemany = self._connection.execute, self._connection.executemany
        self._connection.executescript("".join(database.migrations()))
        self.execute("CREATE TEMP TABLE touched (job, position, number)")
        for change, row in (("INSERT", "new"), ("UPDATE", "new"), ("DELETE", "old")):
            self.execute(
                f"CREATE TEMP TRIGGER on_{change} AFTER {change} ON attempts BEGIN "
                f"INSERT INTO touched VALUES ({row}.job, {row}.position, {row}.number); END"
            )

    def changes(self):
        return self._connection.total_changes

    def commit(self):
        rng = self._world.rng
        fails = rng.random() < self._world.failures
        if not fails or rng.random() < 0.5:
            super().commit()
            self._on_commit()
        if fails:
            self._world.note("commit failed")
            raise sqlite3.OperationalError("disk I/O error")
