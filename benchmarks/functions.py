"""Calls of a function that does nothing, on two slots, beside Dask distributed and the standard library."""

import logging
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from statistics import median

from benchmarks.live import fsync_ms, site, timed

CALLS, TRIPS, ROUNDS = 10_000, 200, 3


@contextmanager
def dibs():
    with site() as client, client.executor(cpu=1) as pool:
        yield pool.submit, lambda futures: [future.result() for future in futures]


@contextmanager
def dask():
    from distributed import Client, LocalCluster

    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": logging.CRITICAL}
    options["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster, Client(cluster) as client:
        yield lambda *call: client.submit(*call, pure=False), client.gather


@contextmanager
def process_pool():
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        yield pool.submit, lambda futures: [future.result() for future in futures]


def measure(peer):
    """Calls a second, and the milliseconds of one call when there is no other."""
    with peer() as (submit, gather):

        def calls(count):
            assert gather([submit(abs, number) for number in range(count)]) == list(range(count))

        calls(200)
        trips = []
        for _ in range(TRIPS):
            time.sleep(0.02)
            trips.append(timed(lambda: submit(abs, 1).result()))
        return CALLS / timed(lambda: calls(CALLS)), 1000 * median(trips)


def no_op_calls():
    peers = {"dibs": dibs, "Dask distributed": dask, "ProcessPoolExecutor": process_pool}
    rounds = [[measure(peer) for peer in peers.values()] for _ in range(ROUNDS)]
    for place, name in enumerate(peers):
        rate, trip_ms = (median(one[place][figure] for one in rounds) for figure in (0, 1))
        print(f"  {name}: {rate:,.0f} calls/s, submitted one by one; idle round trip {trip_ms:.1f} ms")
    for figure, what in enumerate(("rate", "round trip")):
        ratios = sorted(one[0][figure] / one[1][figure] for one in rounds)
        print(f"  dibs's {what} is {median(ratios):.2f} x Dask's ({ratios[0]:.2f} to {ratios[-1]:.2f})")
    print(f"  fsync takes {fsync_ms():.2f} ms")
