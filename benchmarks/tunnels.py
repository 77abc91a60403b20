"""Measures how fast tunnels move bulk data, and whether that delays scheduling."""

import os
import shlex
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from statistics import median, quantiles

import psutil

from benchmarks.files import joined_site
from benchmarks.live import DIBS, run, site, timed
from dibs import Client
from dibs.worker.machine import linux

BYTES = 300 * 10**6
ROUNDS = 3
SOURCE = f"""
import socket
listener = socket.create_server(("127.0.0.1", 0))
print(listener.getsockname()[1], flush=True)
while True:
    with listener.accept()[0] as connection:
        for _ in range({BYTES // 10**6}):
            connection.sendall(bytes(10**6))
"""


@contextmanager
def _over_tls():
    """A client that uses HTTPS, and a worker that has joined over NATS."""
    with joined_site(cpu=2):
        os.environ["DIBS_TOKEN"] = run(DIBS, "token", "create", "--role", "admin").strip()
        try:
            with Client() as client:
                yield client
        finally:
            del os.environ["DIBS_TOKEN"]


def _download(port):
    with socket.create_connection(("127.0.0.1", port)) as connection:
        assert sum(map(len, iter(lambda: connection.recv(2**20), b""))) == BYTES


def _shell(line):
    return lambda: run("sh", "-ec", line, stdin=subprocess.DEVNULL)


def _cpu_s():
    """Returns the CPU time of this process and all its descendants, which include the site's processes."""
    used_s = 0
    for process in (own := psutil.Process(), *own.children(recursive=True)):
        with suppress(psutil.Error):
            used_s += sum(process.cpu_times()[:4])
    return used_s


def _rate(action):
    """Returns the MB that the action moves in a second, and in a second of all processes' CPU time."""
    before_s, seconds = _cpu_s(), median(timed(action) for _ in range(ROUNDS))
    return BYTES / 1e6 / seconds, ROUNDS * BYTES / 1e6 / (_cpu_s() - before_s)


def _rates(client):
    job = client.submit([sys.executable, "-c", SOURCE])
    port = int(next(job.stream()))
    zeros, whole = f"head -c {BYTES} /dev/zero", f'test "$(wc -c)" = {BYTES}'
    with open(config := f"{os.environ['DIBS_HOME']}/ssh_config", "w") as file:
        file.write(run(DIBS, "ssh-config"))
    with open(sparse := f"{os.environ['DIBS_HOME']}/zeros", "w") as file:
        file.truncate(BYTES)
    with subprocess.Popen(
        [DIBS, "forward", job.id, f"0:{port}"], stdout=subprocess.PIPE, text=True
    ) as forward:
        local = int(forward.stdout.readline().split()[0].partition(":")[2])
        actions = {
            "direct TCP": lambda: _download(port),
            "dibs forward": lambda: _download(local),
            "dibs exec, out": _shell(f"{DIBS} exec {job.id} {zeros} | {whole}"),
            "dibs exec, in": _shell(f"{zeros} | {DIBS} exec {job.id} sh -c {shlex.quote(whole)}"),
            "ssh, out": _shell(f"ssh -F {config} {job.id}.dibs {zeros} | {whole}"),
            "ssh, in": _shell(f"{zeros} | ssh -F {config} {job.id}.dibs {shlex.quote(whole)}"),
            "scp, in": _shell(f"scp -F {config} {sparse} {job.id}.dibs:{sparse}.copy"),
            "scp, out": _shell(f"scp -F {config} {job.id}.dibs:{sparse} {sparse}.copy"),
        }
        rates = {name: _rate(action) for name, action in actions.items()}
        for name, (rate, per_cpu_s) in rates.items():
            ratio = rate / rates["direct TCP"][0]
            print(f"    {name}: {rate:.0f} MB/s, {ratio:.2f} x direct; {per_cpu_s:.0f} MB per CPU second")
        forward.terminate()
    job.cancel().wait()


def _round_trips_ms(client):
    return [1000 * timed(lambda: client.submit(["true"]).wait()) for _ in range(30)]


@contextmanager
def _running(*command):
    """Runs an endless command for the length of the block."""
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, process_group=0
    ) as process:
        try:
            time.sleep(1)
            yield
            assert process.poll() is None
        finally:
            os.killpg(process.pid, signal.SIGTERM)


def _delay(client):
    """The plain pipeline is the peer: it keeps the cores as busy as a tunnel does, but never meets dibs."""
    job, found = client.submit(["sleep", "600"]), {"idle": [], "a plain pipeline": [], "a tunnel": []}
    for _ in range(ROUNDS):
        found["idle"] += _round_trips_ms(client)
        with _running("sh", "-c", "cat /dev/zero | cat | cat | cat | cat"):
            found["a plain pipeline"] += _round_trips_ms(client)
        with _running(DIBS, "exec", job.id, "cat", "/dev/zero"):
            found["a tunnel"] += _round_trips_ms(client)
    for name, times in found.items():
        ratio, slow = median(times) / median(found["idle"]), quantiles(times, n=20)[-1]
        print(
            f"    submit to finish, {name}: {median(times):.1f} ms, {ratio:.2f} x idle; 95% in {slow:.0f} ms"
        )


def bulk_data():
    linux.become_subreaper()  # The site's daemons and ssh's ProxyCommand then stay among the descendants.
    for name, make in (("Unix socket and built-in worker", site), ("TLS on both legs", _over_tls)):
        print(f"  {name}")
        with make() as client:
            _rates(client)
            _delay(client)
