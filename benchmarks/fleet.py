"""A real server and a real NATS server, with 2,000 workers that speak the protocol but run no processes.

Each has its own credential and TLS connection, and the production agent and uplink. It ends a task the
moment that it is given one. They all live in this one process, which shares the cores with the server.
"""

import asyncio
import logging
import os
import resource
import signal
import tempfile
import time
from statistics import median, quantiles

import psutil
import uvloop

from benchmarks.live import DIBS, fsync_ms, run
from dibs import Client
from dibs.client.http import requests
from dibs.client.http.connection import Connection
from dibs.client.http.leader_discovery import Remote, trusting
from dibs.link import nats
from dibs.model.access.tokens import parse_token, token_id
from dibs.model.protocol.packets import PROTOCOL, Answer, FromServer, Question
from dibs.model.protocol.worker_messages import Hello, Result, Start, UnknownAttempts
from dibs.model.records import Outcome, WorkerInfo
from dibs.system import clock
from dibs.system.home import Home
from dibs.worker.connection.session import WorkerSession
from dibs.worker.process.state import WorkerStateMachine

WORKERS = int(os.environ.get("DIBS_BENCH_WORKERS", 2000))
TASKS = 60_000


class FakeWorker:
    def __init__(self, name, token, on_start):
        self._secret, self._on_start = parse_token(token).secret, on_start
        self._id, self._agent = token_id(self._secret), WorkerStateMachine()
        machine = WorkerInfo(name, (("cpu", 1000),), incarnation="boot")
        self.uplink = WorkerSession(
            1, lambda: Hello(machine, 0, self._agent.full_report(clock.now())), self._agent.disconnected
        )
        self._bus = nats.Bus(FromServer, self._heard)

    async def run(self, address, tls):
        while True:
            try:
                await self._bus.run(
                    address, self._secret, tls, (nats.DOWN + self._id, nats.EVERYONE), self.speak
                )
            except ConnectionError:
                await asyncio.sleep(0.5)

    def _heard(self, subject, packet):
        if isinstance(packet, Question):
            self._bus.publish(nats.UP + self._id, Answer(packet.id))
            return
        now, starts = clock.now(), []
        for order in self.uplink.receive(packet, clock.steady()):
            if not isinstance(order, UnknownAttempts):
                starts += [one for one in self._agent.apply(order, now) if isinstance(one, Start)]
        while starts:
            self._on_start()
            starts += self._agent.ended(Result(starts.pop().key, now, Outcome(now, exit_code=0)), now)
        self.speak()

    def speak(self):
        if self.uplink.session and (news := self._agent.take_report(clock.now())):
            self.uplink.send([news], clock.steady())
        for packet in self.uplink.take_packets(clock.steady()):
            self._bus.publish(nats.UP + self._id, packet)


async def until(condition):
    while not condition():
        await asyncio.sleep(0.02)


async def measure(home, invitation):
    remote, started = Remote(home, invitation), asyncio.Queue()
    joining, local = Connection(home, remote=remote), Connection(home, may_start=False)
    credentials = [joining.call(requests.join_worker(PROTOCOL, f"w{number}")) for number in range(WORKERS)]
    workers = [
        FakeWorker(one["name"], one["token"], lambda: started.put_nowait(time.perf_counter()))
        for one in credentials
    ]
    status, tls, tasks = local.call(requests.server_status()), trusting(remote.certificate()), []
    server = psutil.Process(status["pid"])

    async def beat():
        while True:
            await asyncio.sleep(0.25)
            for worker in workers:
                if worker.uplink.next_due <= clock.steady():
                    worker.speak()

    def all_joined(epoch=0):
        return all(worker.uplink.confirmed and worker.uplink.session[0] > epoch for worker in workers)

    tasks.append(asyncio.create_task(beat()))
    for worker in workers:
        tasks.append(asyncio.create_task(worker.run(status["nats"], tls)))
        await asyncio.sleep(0.003)
    await until(all_joined)
    await asyncio.sleep(5)
    server.cpu_percent()
    await asyncio.sleep(10)
    print(f"  {WORKERS:,} workers that run no processes; fsync takes {fsync_ms():.2f} ms")
    print(f"  idle server: {server.cpu_percent():.1f}% of a core, {server.memory_info().rss / 1e6:.0f} MB")
    with Client(home.path) as client:
        waits = []
        for _ in range(300):
            began, job = await asyncio.to_thread(lambda: (time.perf_counter(), client.submit(["true"])))
            waits.append(1000 * (await started.get() - began))
            await asyncio.to_thread(job.wait)
        print(f"  dispatch: median {median(waits):.1f} ms, p99 {quantiles(waits, n=100)[98]:.1f} ms")

        for label, options in (("with windows", {}), ("without", {"max_running": TASKS})):
            began = time.perf_counter()
            job = await asyncio.to_thread(client.submit(["true"], array=f"1-{TASKS}", **options).wait)
            assert job.info["tasks"]["succeeded"] == TASKS
            print(f"  {TASKS:,} tasks {label}: {TASKS / (time.perf_counter() - began):,.0f} durable tasks/s")
        print(f"  the server has then grown to {server.memory_info().rss / 1e6:.0f} MB")

    epoch = workers[0].uplink.session[0]
    server.send_signal(signal.SIGKILL)
    began = time.perf_counter()
    await asyncio.to_thread(run, DIBS, "server", "start")
    await until(lambda: all_joined(epoch))
    print(f"  from kill -9 of the server until every worker is back: {time.perf_counter() - began:.1f} s")
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


def protocol_level_workers():
    logging.getLogger("asyncio").setLevel(logging.ERROR)
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    os.environ["PATH"] += ":/usr/sbin"
    with tempfile.TemporaryDirectory(dir=".", prefix=".bench-") as folder:
        os.environ["DIBS_HOME"] = os.path.abspath(folder)
        invitation = run(
            DIBS, "server", "start", "--listen", "127.0.0.1:0", "--fleet", "--no-worker"
        ).split()[-1]
        try:
            uvloop.run(measure(Home(), invitation))
        finally:
            run(DIBS, "server", "stop")
