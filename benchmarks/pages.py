"""The pages in real Chromium, on a site with 1,000 workers, a million ended jobs and a million queued tasks.

The workers are those of `benchmarks.fleet`. They, the browser and `dibs ui` share the cores with the server.
"""

import asyncio
import logging
import multiprocessing
import os
import resource
import sqlite3
import subprocess
import tempfile
import time
from contextlib import ExitStack, closing
from statistics import median

import psutil
import uvloop

from benchmarks.fleet import FakeWorker
from benchmarks.live import DIBS, run, timed
from dibs import Client
from dibs.client.http import requests
from dibs.client.http.connection import Connection
from dibs.client.http.leader_discovery import Remote, trusting
from dibs.model.protocol.packets import PROTOCOL
from dibs.system import clock
from dibs.system.home import Home

WORKERS, JOBS, TASKS, ROUNDS = 1000, 1_000_000, 15_000, 3
PAGES = {
    "timeline": ("", ".bar[data-over]"),
    "jobs": ("jobs", "td"),
    "a search that finds the oldest job": ("jobs?search=needle", "td"),
    "an array of a million": (f"jobs/{JOBS + 1}", "td"),
    "one job and its output": ("jobs/1", ".place:not(:empty)"),
    "workers": ("workers", "td"),
    "usage": ("usage", "td"),
}
FIRST_FRAME_WITH = """(selector) => new Promise(function look(found) {
  requestAnimationFrame(() =>
    document.querySelector(selector) ? setTimeout(() => found(performance.now())) : look(found));
})"""


def multiply(path):
    """Copies job 1, to end every 10 ms until now. Half ran on the twenty workers of the first page."""
    end = f"{clock.now() - 10 * JOBS} + 10 * n"
    changed = {
        "id": "n",
        "job": "n",
        "name": "'job-' || n",
        "started_at": f"{end} - 5 - n % 300",
        "ended_at": end,
    }
    changed["worker"] = f"'w' || (n / 2 % CASE n % 2 WHEN 0 THEN 20 ELSE {WORKERS} END)"
    with closing(sqlite3.connect(path)) as store, store:
        store.execute("PRAGMA cache_size = -1000000")
        for table in ("jobs", "programs", "spans", "attempts"):
            columns = [changed.get(row[1], row[1]) for row in store.execute(f"PRAGMA table_info({table})")]
            store.execute(
                f"""WITH RECURSIVE
                numbers (n) AS (SELECT 2 UNION ALL SELECT n + 1 FROM numbers WHERE n < {JOBS}),
                one AS MATERIALIZED (SELECT * FROM {table})
                INSERT INTO {table} SELECT {", ".join(columns)} FROM numbers CROSS JOIN one"""
            )
        store.execute(f"UPDATE site SET last_id = {JOBS}")


async def be_workers(invitation):
    remote = Remote(home := Home(), invitation)
    address, tls = Connection(home).call(requests.server_status())["nats"], trusting(remote.certificate())
    joining = Connection(home, remote=remote)
    asks = [requests.join_worker(PROTOCOL, f"w{n}") for n in range(WORKERS)]
    workers = [FakeWorker(one["name"], one["token"], lambda: None) for one in map(joining.call, asks)]
    async with asyncio.TaskGroup() as group:
        for worker in workers:
            group.create_task(worker.run(address, tls))
            await asyncio.sleep(0.003)
        while True:
            await asyncio.sleep(0.25)
            for worker in [worker for worker in workers if worker.uplink.next_due <= clock.steady()]:
                worker.speak()


def measure(client, page, link, server):
    def draw(place, ready):
        """Returns the seconds from the navigation until the frame that shows the element.

        `wait_for_selector` would not do, because it soon looks only twice a second.
        """
        page.goto("about:blank")
        page.goto(f"{link.partition('#')[0]}#/{place}", wait_until="commit")
        return page.evaluate(FIRST_FRAME_WITH, ready) / 1000

    def work():
        before = sum(server.cpu_times()[:2])
        seconds = timed(client.submit(["true"], array=f"1-{TASKS}", max_running=TASKS).wait)
        return TASKS / seconds, 1e6 * (sum(server.cpu_times()[:2]) - before) / TASKS

    page.goto(link)
    page.wait_for_selector(".track")
    for title, place in PAGES.items():
        print(f"  first draw of {title}: {median(draw(*place) for _ in range(3)):.2f} s", flush=True)
    rounds = []
    for _ in range(ROUNDS):
        page.goto("about:blank")
        unwatched = work()
        draw(*PAGES["timeline"])
        rounds.append((*unwatched, *work()))
    rate, cost, watched_rate, watched_cost = map(median, zip(*rounds, strict=True))
    print(f"  with no page open: {rate:,.0f} tasks/s, and {cost:.0f} us of the server's CPU each")
    print(f"  with the timeline open: {watched_rate:,.0f} tasks/s, and {watched_cost:.0f} us")
    print(f"  ratio of rates in each round: {', '.join(f'{one[2] / one[0]:.2f}' for one in rounds)}")


def large_site():
    from tests.support.browser import chromium

    logging.getLogger("asyncio").setLevel(logging.ERROR)
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    os.environ["PATH"] += ":/usr/sbin"
    with ExitStack() as stack:
        home = stack.enter_context(tempfile.TemporaryDirectory(dir=".", prefix=".bench-"))
        os.environ["DIBS_HOME"] = os.path.abspath(home)
        run(DIBS, "run", "--clean-env", "--name", "needle", "true")
        run(DIBS, "server", "stop")
        multiply(Home().store)
        joining = run(DIBS, "server", "start", "--no-worker", "--fleet", "--listen", "127.0.0.1:0")
        stack.callback(run, DIBS, "server", "stop")
        fleet = multiprocessing.Process(target=lambda: uvloop.run(be_workers(joining.split()[-1])))
        fleet.start()
        stack.callback(fleet.kill)
        client = stack.enter_context(Client())
        client.submit(["true"], array=f"1-{JOBS}", require="absent", wait_for_worker=True)
        while sum(worker["state"] == "ready" for worker in client.workers()) < WORKERS:
            time.sleep(1)
        ui = stack.enter_context(
            subprocess.Popen(
                [DIBS, "ui", "--port", "0", "--no-browser"], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
            )
        )
        stack.callback(ui.terminate)
        server = psutil.Process(Connection(Home()).call(requests.server_status())["pid"])
        measure(
            client, stack.enter_context(chromium()).new_page(), ui.stdout.readline().decode().strip(), server
        )
