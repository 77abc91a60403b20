"""Measures a check across 20 real sites on loopback, each with a NATS server, a worker and 200 bookings."""

import os
import tempfile
from contextlib import ExitStack
from statistics import median

from benchmarks.live import DIBS, run, timed
from dibs.client.http import requests
from dibs.client.http.connection import Connection
from dibs.system.home import Home

PEERS, BOOKINGS = 20, 200
CHECK = {"needs": {"cpu": 2}, "for": "30m", "asap": True, "at": "2040-01-01T00:00Z"}


def check_across_peers():
    with tempfile.TemporaryDirectory(dir=".", prefix=".bench-") as folder, ExitStack() as stack:

        def dibs(site, *arguments):
            home = {
                "DIBS_HOME": os.path.abspath(f"{folder}/{site}"),
                "PATH": os.environ["PATH"] + ":/usr/sbin",
            }
            return run(DIBS, *arguments, env=os.environ | home).strip()

        def start(site, *flags):
            dibs(site, "server", "start", "--name", site, "--cpu", "2", *flags)
            stack.callback(dibs, site, "server", "stop")
            hourly = {"for": "45m", "cron": "@hourly", "at": CHECK["at"], "repeat_until": "2040-01-09T07:00Z"}
            assert len(call(site, requests.add_booking(hourly))["bookings"]) == BOOKINGS

        def call(site, request):
            return Connection(Home(f"{folder}/{site}")).call(request)

        def check(sites):
            assert call("here", requests.check_booking(CHECK | {"site": sites}))["start"].startswith(
                "2040-01-09T07:45"
            )

        names = [f"peer{number}" for number in range(PEERS)]
        start("here")
        for name in names:
            start(name, "--listen", "127.0.0.1:0", "--fleet", "--shared")
            dibs("here", "peer", "add", name, "--join", dibs(name, "token", "create", "--role", "peer"))
        cold = []
        for _ in range(5):
            dibs("here", "server", "stop")
            dibs("here", "server", "start", "--name", "here", "--cpu", "2")
            assert "unreachable" not in dibs("here", "peer", "ls")
            cold.append(timed(lambda: check(names)))
        warm, alone = (
            median(timed(lambda sites=sites: check(sites)) for _ in range(50)) for sites in (names, [])
        )
    print(f"  one site alone: {1000 * alone:.1f} ms")
    for name, seconds in (("warm", warm), ("cold", median(cold))):
        print(f"  {PEERS} peers, {name}: {1000 * seconds:.0f} ms, {seconds / alone:.0f} x one site")
