"""Measures the search for an earliest slot that lies past nine tenths of all bookings."""

import random
import time
from itertools import count
from statistics import median

from dibs.core.events import Book, Joined
from dibs.core.scheduler import Scheduler
from dibs.model.policy import Policy, QueueLimits
from dibs.model.protocol.worker_messages import Report
from dibs.model.records import Claim, WorkerInfo
from dibs.model.resources import Shape
from dibs.model.states import ClaimState, Kind
from dibs.model.text.units import HOUR, MINUTE

NOW = 1_800_000_000_000
WORKERS = 1000


def _booking(claim_id, cpu, start, end, worker=None):
    shape = Shape((("cpu", cpu),))
    grant = shape.amounts if worker else ()
    return Claim(claim_id, Kind.BOOKING, "ada", shape, ClaimState.CONFIRMED, NOW, worker, grant, start, end)


def _site(each):
    """Gaps between bookings are too short, except past nine tenths of each worker's."""
    core, rng, ids = Scheduler(NOW, Policy(), QueueLimits()), random.Random(1), count(1)
    for name in (f"w{number}" for number in range(WORKERS)):
        core.apply(Joined(WorkerInfo(name, (("cpu", 16_000), ("mem", 64 << 30))), Report(NOW)), NOW)
        bookings = []
        for number in range(each):
            start = NOW + (number + 3 * (number >= 0.92 * each)) * HOUR + rng.randint(1, 20 * MINUTE)
            bookings.append(_booking(next(ids), rng.randint(9, 16) * 1000, start, start + 30 * MINUTE, name))
        core.apply(Book(bookings), NOW)
    return core


def earliest_slot():
    for each in (50, 100, 200):
        core, times_ms = _site(each), []
        for _ in range(10):
            began = time.perf_counter()
            found = core.planner(NOW).find(_booking(0, 8000, NOW, NOW + 2 * HOUR), asap=True).booking
            times_ms.append(1000 * (time.perf_counter() - began))
        passed = sum(claim.end <= found.start for claim in core.claims.live.values()) / len(core.claims.live)
        print(
            f"  {WORKERS:,} workers, {WORKERS * each:,} bookings, past {passed:.0%} of them: "
            f"{median(times_ms[1:]):.0f} ms; the first search takes {times_ms[0]:.0f} ms"
        )
