"""Measures preparing and transfers, on a worker that has joined over NATS and has a home of its own."""

import os
import tempfile
import threading
from contextlib import contextmanager

import psutil

from benchmarks.live import DIBS, run, timed
from dibs import Client

INPUT_BYTES = 2 * 10**9


@contextmanager
def joined_site(cpu=1):
    with tempfile.TemporaryDirectory(dir=".", prefix=".bench-") as folder:
        folder = os.path.abspath(folder)
        os.environ["DIBS_HOME"] = f"{folder}/server"
        server = os.environ | {"PATH": os.environ["PATH"] + ":/usr/sbin"}
        worker = os.environ | {"DIBS_HOME": f"{folder}/worker"}
        join = run(DIBS, "server", "start", "--listen", "127.0.0.1:0", "--fleet", "--no-worker", env=server)
        try:
            run(DIBS, *join.split()[1:], "--cpu", str(cpu), env=worker)
            yield folder
        finally:
            run(DIBS, "worker", "stop", "--cancel-jobs", env=worker)
            run(DIBS, "server", "stop", "--cancel-jobs")


def overlap():
    with joined_site(), Client() as client:
        seconds = timed(lambda: client.submit(["sleep", "1"], prepare="sleep 1", array="1-20").wait())
        assert client.job(1).state == "succeeded"
    print(f"  20 tasks that prepare for 1 s and run for 1 s, on one slot: {seconds:.1f} s")


def large_input():
    with joined_site() as folder:
        with open(f"{folder}/input", "wb") as file:
            for _ in range(INPUT_BYTES // 10**7):
                file.write(os.urandom(10**7))
        with open(f"{folder}/small", "wb") as file:
            file.write(b"x")

        def peaks(name):
            command = (DIBS, "run", "--input", name, "--output", "copy", "cp", name, "copy")
            with _sampling(folder) as found:
                seconds = timed(lambda: run(*command, cwd=folder))
            assert os.path.getsize(f"{folder}/copy") == os.path.getsize(f"{folder}/{name}")
            return seconds, found

        (_, before), (seconds, after) = peaks("small"), peaks("input")
    growth = ", ".join(f"{name} {(after[name] - before[name]) / 1e6:.0f} MB" for name in sorted(before))
    print(f"  a 2 GB input there and back in {seconds:.0f} s; growth over a 1-byte one: {growth}")


@contextmanager
def _sampling(folder):
    """The peak resident size of each kind of process."""
    found, done = {}, threading.Event()

    def sample():
        while not done.wait(0.02):
            for process in psutil.process_iter(["cmdline", "memory_info"]):
                words, memory = process.info["cmdline"] or [], process.info["memory_info"]
                kind = "client" if words[1:3] == [DIBS, "run"] else None
                if len(words) > 4 and words[4].startswith(folder):
                    kind = words[3].rpartition(".")[2]
                if kind and memory:
                    found[kind] = max(found.get(kind, 0), memory.rss)

    (thread := threading.Thread(target=sample)).start()
    try:
        yield found
    finally:
        done.set()
        thread.join()
