"""Measures how long the largest request of each kind keeps a second client waiting.

The second client is a process that holds one job again and again, so each of its requests needs a commit.
It notes its longest wait, and the most CPU time that the server's event loop used during one wait. On a busy
machine only the second figure means much.
"""

import asyncio
import logging
import multiprocessing
import os
import time
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import uvloop

from benchmarks.fleet import FakeWorker
from benchmarks.live import DIBS, run, site, timed
from benchmarks.million import ENVIRONMENT
from dibs import Client
from dibs.client.http import requests
from dibs.client.http.connection import Connection
from dibs.client.http.leader_discovery import Remote, trusting
from dibs.model import limits
from dibs.model.protocol.packets import PROTOCOL, Question
from dibs.model.protocol.worker_messages import Result, StopAttempt, UnknownAttempts
from dibs.model.records import Outcome
from dibs.model.states import Reason
from dibs.model.text.units import DAY, HOUR
from dibs.store.db.connect import open_database
from dibs.store.tables.usage import UsageLedger
from dibs.system import clock
from dibs.system.home import Home


def _loop_cpu_s(pid):
    return int(Path(f"/proc/{pid}/task/{pid}/schedstat").read_text().split()[0]) / 1e9


def _second_client(pid, job, pipe):
    connection = Connection(Home())
    while pipe.recv():
        longest_s = most_cpu_s = 0
        while not pipe.poll(0.002):
            began, cpu_s = time.perf_counter(), _loop_cpu_s(pid)
            connection.call(requests.hold([job], None))
            longest_s = max(longest_s, time.perf_counter() - began)
            most_cpu_s = max(most_cpu_s, _loop_cpu_s(pid) - cpu_s)
        pipe.recv()
        pipe.send((longest_s, most_cpu_s))


class Meter:
    """Sends requests to the running site, and prints what each did to the second client."""

    def __init__(self, client):
        self._connection = Connection(Home())
        self.call = self._connection.call
        self._pid = int(run(DIBS, "server", "status").split()[1])
        self._pipe, theirs = multiprocessing.Pipe()
        job = client.submit(["true"], hold=True).id
        self._second = multiprocessing.Process(target=_second_client, args=(self._pid, job, theirs))

    def __enter__(self):
        self._second.start()
        return self

    def __exit__(self, *_):
        self._second.terminate()
        self._second.join()

    def measure(self, name, request):
        answers, cpu_s = [], _loop_cpu_s(self._pid)
        self._pipe.send(True)
        seconds = timed(lambda: answers.append(request() if callable(request) else self.call(request)))
        self._pipe.send(True)
        longest_s, most_cpu_s = self._pipe.recv()
        print(
            f"  {name}: a wait of {1000 * longest_s:.0f} ms, with {1000 * most_cpu_s:.0f} ms of CPU; "
            f"in all {seconds:.2f} s, with {_loop_cpu_s(self._pid) - cpu_s:.2f} s",
            flush=True,
        )
        return answers[0]

    def first_line(self, request):
        with closing(self._connection.follow(request)) as lines:
            return next(lines)

    def backup(self):
        return sum(map(len, self._connection.download(requests.backup())))


def _bookings(meter):
    def daily(hour):
        return {"cron": f"0 {hour} * * *", "for": "1h", "repeat_until": "+999d"}

    meter.call(requests.check_booking({"at": "+1d", "for": "1h"}))
    meter.measure("book check --cron, 999 times", requests.check_booking(daily(0)))
    for hour in (1, 3, 5):
        meter.call(requests.add_booking(daily(hour)))
    meter.measure("book add --cron, beside 3,000 bookings", requests.add_booking(daily(7)))
    meter.call(requests.set_default_quota({"cpu": 2}))
    booked = meter.measure("the same with a quota", requests.add_booking(daily(9)))
    meter.measure("book ls, 5,000 bookings", requests.bookings())
    first = booked["bookings"][0]["id"]
    meter.measure("book resize --series", requests.change_booking(first, {"for": "30m", "series": True}))
    meter.measure("book cancel, of a series", requests.cancel_booking(first, only=False))
    meter.call(requests.set_group("others", {"members": ["ada"], "guarantee": {"cpu": 1}}))
    meter.measure("book add --cron, beside a guarantee", requests.add_booking(daily(11)))


def _many_jobs(meter):
    steps = {f"s{n}": {"command": ["echo", f"sample-{n}"]} for n in range(limits.STEPS)}
    workflow = {"steps": steps, "environment": ENVIRONMENT}
    meter.measure("a dry run of 10,000 steps", requests.preview(workflow))
    ids = [
        job["id"]
        for job in meter.measure("10,000 steps", requests.submit_workflow(workflow))["jobs"].values()
    ]
    chain = {name: step | {"after": [f"s{n - 1}"][:n]} for n, (name, step) in enumerate(steps.items())}
    chained = meter.measure("10,000 steps in a chain", requests.submit_workflow(workflow | {"steps": chain}))
    head = [chained["jobs"]["s0"]["id"]]
    meter.measure("cancel, the head of that chain", requests.cancel(head, False, None))
    meter.measure("retry, the head of that chain", requests.retry(head, None, None, {}))
    timed_steps = {name: step | {"time": f"{60 + n}s"} for n, (name, step) in enumerate(steps.items())}
    meter.measure("10,000 steps with distinct limits", requests.submit_workflow({"steps": timed_steps}))
    meter.measure("hold, 1,000 jobs", requests.hold(ids[:1000], None))
    while len(ids) < limits.IDS:
        ids += [job["id"] for job in meter.call(requests.submit_workflow(workflow))["jobs"].values()]
    meter.measure("select, 100,000 ids", requests.select({"purpose": "cancel", "ids": ids}))
    meter.measure("wait, 100,000 ids", lambda: meter.first_line(requests.watch(ids)))
    meter.measure("hold, 100,000 jobs", requests.hold(ids, None))
    meter.measure("cancel, 100,000 jobs", requests.cancel(ids, False, None))
    meter.measure("retry, 10,000 jobs", requests.retry(ids[:10_000], None, None, {}))
    meter.call(requests.cancel(ids[:10_000], False, None))
    meter.measure("backup", meter.backup)
    meter.measure("prune, 100,000 jobs", requests.prune("1ms"))


def _booked_jobs(meter):
    """The booking is of a site resource, so its jobs join the ordinary queue when it opens."""
    run(DIBS, "config", "set", "site_resource.licence", "2")
    needs = {"resource": {"licence": 1}}
    booked = meter.call(requests.add_booking({"at": "+1d", "for": "1h", "needs": needs}))
    booking = booked["bookings"][0]["id"]
    step = needs | {"booking": booking}
    steps = {f"s{n}": step | {"command": ["echo", f"sample-{n}"]} for n in range(limits.STEPS)}
    meter.measure("10,000 steps in a booking", requests.submit_workflow({"steps": steps}))
    for _ in range(99):
        meter.call(requests.submit_workflow({"steps": steps}))
    meter.measure("book ls, of a booking with a million jobs", requests.bookings())
    larger = {"needs": {"resource": {"licence": 2}}}
    meter.measure("book resize, of that booking", requests.change_booking(booking, larger))
    meter.measure("book move, so that it opens", requests.move_booking(booking, {"at": "now"}))
    meter.measure(
        "a new policy, with those jobs queued", lambda: run(DIBS, "config", "set", "policy", "easy")
    )
    meter.measure("book cancel, of that booking", requests.cancel_booking(booking, only=True))


def _across_sites(meter):
    """The steps of a chain take turns at this site and at a peer."""
    with TemporaryDirectory(dir=".", prefix=".bench-") as home, ExitStack() as stack:
        environment = os.environ | {
            "DIBS_HOME": os.path.abspath(home),
            "PATH": os.environ["PATH"] + ":/usr/sbin",
        }
        peer = partial(run, DIBS, env=environment)
        peer("server", "start", "--name", "peer", "--listen", "127.0.0.1:0", "--fleet", "--shared")
        stack.callback(peer, "server", "stop")
        run(DIBS, "peer", "add", "peer", "--join", peer("token", "create", "--role", "peer").strip())
        steps = {
            f"s{n}": {"command": ["true"], "time": "1m", "after": [f"s{n - 1}"][:n]}
            | ({"site": "peer"} if n % 2 else {})
            for n in range(limits.PARTS)
        }
        workflow = {"at": "+1d", "workflow": {"steps": steps}}
        meter.measure("book check --workflow, 1,000 steps at two sites", requests.check_booking(workflow))
        booked = meter.measure("book add --workflow, the same", requests.add_booking(workflow))
        meter.measure(
            "book cancel, of that workflow", requests.cancel_booking(booked["bookings"][0]["id"], only=False)
        )


def _usage(meter):
    """Gives the ledger a year in which each of 1,000 users ran a task every day."""
    today, grant = clock.now() // DAY * DAY, (("cpu", 1000), ("gpu", 1000))
    with closing(open_database(Home().store)) as database:
        for start in range(today - 365 * DAY, today, DAY):
            database.begin()
            UsageLedger(database).add((f"user{n}", None, grant, start, start + HOUR) for n in range(1000))
            database.commit()
    meter.measure("usage, a year of 1,000 users", requests.usage_report("365d", None, "user", None))


def _arrays(meter):
    lines = {"command": ["echo", "{}"], "each_line": [f"sample-{n}" for n in range(3_000_000)], "hold": True}
    meter.measure("--each-line, 3 million lines", requests.submit(lines))
    rows = [["sample", "lane"], *([f"sample-{n}", str(n % 8)] for n in range(1_000_000))]
    sheet = {"command": ["echo", "{sample}"], "each_row": rows, "hold": True}
    meter.measure("--each-row, a million rows", requests.submit(sheet))
    job = meter.call(requests.submit({"command": ["true"], "array": "1-200000", "time": "1m"}))["id"]
    meter.measure("why, on task 49,000", requests.why(f"{job}.49000"))
    scattered = [f"{job}.{index}" for index in range(1, 200_000, 10)]
    meter.measure("hold, 20,000 scattered tasks", requests.hold(scattered, None))
    meter.measure("cancel, 20,000 scattered tasks", requests.cancel(scattered, False, None))
    meter.measure("hold, the rest of that array", requests.hold([job], None))
    meter.measure("unhold, the same", requests.act("unhold", [job]))
    meter.measure("update, the same", requests.update(job, {"time": "2m", "mem": "1MiB"}))
    meter.measure("cancel, the same", requests.cancel([job], False, None))
    meter.measure("retry, that array", requests.retry([job], None, None, {}))
    meter.call(requests.cancel([job], False, None))
    meter.measure("prune, that array", requests.prune("1ms"))


def _task_ranges(meter):
    """Cancelling every second task leaves an array with as many live task ranges."""

    def split_array(ranges=100_000, **options):
        job = meter.call(requests.submit({"command": ["true"], "array": f"1-{2 * ranges}"} | options))["id"]
        meter.call(requests.cancel([f"{job}.{index}" for index in range(1, 2 * ranges, 2)], False, None))
        return job

    for option, due in (("at", "+15s"), ("queue_timeout", "15s"), ("deadline", "+15s")):
        done_at, job = time.monotonic() + 21, split_array(**{option: due})
        meter.measure(f"the {option} of 100,000 task ranges", partial(time.sleep, done_at - time.monotonic()))
        meter.call(requests.cancel([job], False, None))
    upstream = meter.call(requests.submit({"command": ["true"], "hold": True}))["id"]
    job = split_array(after=[upstream])
    meter.measure("cancel, a job that those wait for", requests.cancel([upstream], False, None))
    meter.measure("retry, 200,000 task ranges", requests.retry([upstream, job], None, None, {}))
    following = {"command": ["true"], "array": "1-10000", "after_each": [split_array(5000)]}
    meter.measure("--after-each, an array with 5,000 scattered failures", requests.submit(following))


class _PatientWorker(FakeWorker):
    """A worker with no processes, whose tasks run until they are stopped."""

    def _heard(self, subject, packet):
        if isinstance(packet, Question):
            return super()._heard(subject, packet)
        now = clock.now()
        for order in self.uplink.receive(packet, clock.steady()):
            for passed in () if isinstance(order, UnknownAttempts) else self._agent.apply(order, now):
                if isinstance(passed, StopAttempt):
                    self._agent.ended(Result(passed.key, now, Outcome(now, Reason.CANCELLED)), now)
        return self.speak()


async def _be_workers(invitation):
    logging.getLogger("asyncio").setLevel(logging.ERROR)
    remote = Remote(home := Home(), invitation)
    address, tls = Connection(home).call(requests.server_status())["nats"], trusting(remote.certificate())
    joined = (
        Connection(home, remote=remote).call(requests.join_worker(PROTOCOL, f"w{n}")) for n in range(100)
    )
    workers = [_PatientWorker(one["name"], one["token"], None) for one in joined]
    async with asyncio.TaskGroup() as group:
        for worker in workers:
            group.create_task(worker.run(address, tls))
        while True:
            await asyncio.sleep(0.25)
            for worker in [worker for worker in workers if worker.uplink.next_due <= clock.steady()]:
                worker.speak()


@contextmanager
def _fleet():
    """A site with 100 workers of one CPU each, which run no processes."""
    os.environ["PATH"] += ":/usr/sbin"
    with ExitStack() as stack:
        os.environ["DIBS_HOME"] = os.path.abspath(
            stack.enter_context(TemporaryDirectory(dir=".", prefix=".bench-"))
        )
        invitation = run(
            DIBS, "server", "start", "--no-worker", "--fleet", "--listen", "127.0.0.1:0"
        ).split()[-1]
        stack.callback(run, DIBS, "server", "stop")
        (workers := multiprocessing.Process(target=lambda: uvloop.run(_be_workers(invitation)))).start()
        stack.callback(workers.kill)
        client = stack.enter_context(Client())
        while sum(worker["state"] == "ready" for worker in client.workers()) < 100:
            time.sleep(0.2)
        yield client


def _running_tasks():
    with _fleet() as client, Meter(client) as meter:
        job = client.submit(["true"], array="1-10000", cpu=0.01)

        def await_running():
            while job.refresh().info["tasks"]["running"] < 10_000:
                time.sleep(0.5)
            time.sleep(2)

        await_running()
        meter.measure("update, 10,000 running tasks", requests.update(job.id, {"time": "1h"}))
        meter.measure("a new policy, beside them", lambda: run(DIBS, "config", "set", "policy", "easy"))
        await_running()
        meter.measure("requeue, the same", requests.act("requeue", [job.id]))
        await_running()
        ids = [f"{job.id}.{index}" for index in range(1, 10_001)]
        meter.measure("requeue, the same by their ids", requests.act("requeue", ids))


def _bookings_on_a_fleet():
    """Only the last workers are free: jobs with no end hold 50 workers, and 20 are booked every night."""
    with _fleet() as client, Meter(client) as meter:
        names = [worker["name"] for worker in client.workers()]
        for name in names[:50]:
            client.submit(["true"], require=[f"name={name}"])
        nightly = {"cron": "0 3 * * *", "for": "1h", "repeat_until": "+999d"}
        for name in names[50:70]:
            meter.call(requests.add_booking(nightly | {"needs": {"require": [f"name={name}"]}}))
        meter.measure("book check --cron, on 100 workers", requests.check_booking(nightly))
        booked = meter.measure("book add --cron, the same", requests.add_booking(nightly))
        booked_worker = booked["bookings"][0]["workers"][0]
        meter.measure("worker remove, with those bookings", requests.remove_worker(booked_worker, False))
        for count in (500, limits.STEPS):
            steps = {f"s{n}": {"command": ["true"], "time": "1m"} for n in range(count)}
            workflow = {"asap": True, "workflow": {"steps": steps}}
            meter.measure(f"book check --workflow, {count:,} steps", requests.check_booking(workflow))
            booked = meter.measure("book add --workflow, the same", requests.add_booking(workflow))
            first = booked["bookings"][0]["id"]
            meter.measure("book cancel, of that workflow", requests.cancel_booking(first, only=False))


_KINDS = (_bookings, _many_jobs, _booked_jobs, _across_sites, _usage, _arrays, _task_ranges)


def second_client(kinds=_KINDS, running=True):
    for kind in kinds:
        with site() as client, Meter(client) as meter:
            client.submit(["sleep", "1d"], cpu=2, time="1h", preemptible=kind is _bookings)
            kind(meter)
    if running:
        _running_tasks()
        _bookings_on_a_fleet()
