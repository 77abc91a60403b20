"""What a program sees of an executor."""

import asyncio
import itertools
import linecache
import os
import re
import signal
import subprocess
import sys
import threading
import traceback
from concurrent import futures
from functools import partial
from pathlib import Path

import numpy
import pytest

from dibs import CallError, InvalidError
from tests.support import manual
from tests.support.functions import gated
from tests.support.live_site import alive, pid_in, until

PAGE = manual.FUNCTIONS
ALONE = {"cpu": 8}
"""One call at a time."""


@pytest.fixture
def pool(shared):
    with shared.client.executor(cpu=4) as pool:
        yield pool


def program(site, text, **options):
    preamble = "import os, sys, time, dibs\nfrom tests.support.functions import gated\n"
    env = os.environ | site.env | {"PYTHONPATH": str(manual.ROOT)}
    return subprocess.Popen([sys.executable, "-c", preamble + text], env=env, text=True, **options)


@pytest.mark.parametrize("example", re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.S), ids=len)
def test_the_examples_run(shared, example):
    assert program(shared, example).wait(60) == 0


def test_it_is_an_executor_for_lambdas_closures_and_local_classes(pool):
    class Point:
        def __init__(self, x):
            self.x = x

    offset = 10
    assert isinstance(pool, futures.Executor)
    assert list(pool.map(lambda a, b: a + b + offset, range(1500), itertools.repeat(1))) == [*range(11, 1511)]
    moved = pool.submit(lambda point, fn: Point(point.x + fn), Point(1), fn=2).result()
    assert isinstance(moved, Point) and moved.x == 3
    waited = [pool.submit(abs, -number) for number in range(20)]
    assert sorted(one.result() for one in futures.as_completed(waited)) == [*range(20)]

    async def in_loop():
        return await asyncio.get_running_loop().run_in_executor(pool, divmod, 7, 2)

    assert asyncio.run(in_loop()) == (3, 1)


def test_a_call_sees_its_function_and_arguments_as_they_were_when_submitted(pool):
    seen, calls = [], []
    for number in range(30):
        seen.append(number)
        calls.append(pool.submit(lambda given: (len(seen), len(given)), seen))
    assert [call.result() for call in calls] == [(n, n) for n in range(1, 31)]


def test_what_a_partial_or_a_method_holds_is_not_changed_by_earlier_calls(shared):
    def grow(held, item):
        held.append(item)
        return len(held)

    with shared.client.executor(**ALONE) as pool:
        assert list(pool.map(partial(grow, []), "abc")) == [1, 1, 1]
        assert list(pool.map(partial(grow, [bytes(10**5)]), "abcd", chunksize=2)) == [2, 3, 2, 3]
        assert [pool.submit([1, 2].pop).result() for _ in range(2)] == [2, 2]


def test_map_takes_chunks_endless_inputs_and_a_timeout(shared):
    with shared.client.executor(**ALONE) as pool:
        assert list(pool.map(pow, range(10), [2] * 10, chunksize=4)) == [n * n for n in range(10)]
        endless = itertools.count()
        assert list(itertools.islice(pool.map(abs, endless, buffersize=3), 5)) == [0, 1, 2, 3, 4]
        assert next(endless) == 8
        results = pool.map(gated, ["first", "second"], timeout=0)
        pid_in("first.pid")
        with pytest.raises(TimeoutError):
            next(results)
        Path("first").touch()
    assert not Path("second.pid").exists()


def test_an_exception_comes_back_with_its_traceback_after_its_retries(shared):
    def fail():
        raise KeyError(os.environ["DIBS_ATTEMPT"])

    with shared.client.executor(retries=2) as pool:
        error = (future := pool.submit(fail)).exception()
        assert pool.submit(lambda: 1 / (int(os.environ["DIBS_ATTEMPT"]) - 1)).result() == 1
        assert pool.submit(sys.exit, 4).exception().code == 4
    assert type(error) is KeyError and error.args == ("3",)
    assert "in fail\n    raise KeyError" in "".join(traceback.format_exception(error))
    shown = shared.json("show", future.id)
    assert (shown["name"], shown["reason"], shown["detail"]) == ("fail", "exit", "KeyError: '3'")
    assert "raise KeyError" in shared.client.job(future.id).logs(stderr=True)


def test_a_notebooks_function_has_its_source_in_the_traceback(pool, monkeypatch):
    cell, notebook = "def halve(x):\n    return x / 2\n", {"__name__": "__main__"}
    monkeypatch.setitem(linecache.cache, "<cell-1>", (len(cell), None, cell.splitlines(True), "<cell-1>"))
    exec(compile(cell, "<cell-1>", "exec"), notebook)
    assert pool.submit(notebook["halve"], 3).result() == 1.5
    assert "in halve\n    return x / 2\n" in str(pool.submit(notebook["halve"], "").exception().__cause__)


def test_what_cannot_be_pickled_fails_only_its_call_and_says_why(pool):
    class Odd(Exception):
        def __reduce__(self):
            return __import__, ("nowhere",)

    class Unloadable:
        def __reduce__(self):
            return __import__, ("nowhere",)

    def throw(make):
        raise make()

    lock = threading.Lock()
    for call, kind, words in (
        ((id, lock), InvalidError, "an argument cannot be pickled.*lock"),
        ((lambda: lock,), InvalidError, "the function cannot be pickled"),
        ((lambda: pool,), InvalidError, "must make its own"),
        ((lambda: [bytes(10**5), threading.Lock()],), CallError, "its result cannot be pickled.*lock"),
        ((throw, lambda: ValueError(threading.Lock())), CallError, "cannot be pickled.*ValueError"),
        ((throw, lambda: Odd("odd")), CallError, "Odd: odd"),
        ((id, Unloadable()), CallError, "unpickled on its worker.*nowhere.*by_value"),
        ((Unloadable,), CallError, "cannot be unpickled here.*nowhere"),
    ):
        with pytest.raises(kind, match=words):
            pool.submit(*call).result()
    assert pool.submit(abs, -1).result() == 1


def test_large_values_go_through_the_file_store(shared, pool):
    table = numpy.asfortranarray(numpy.random.default_rng(0).random((500, 500)))
    assert all((doubled == 2 * table).all() for doubled in pool.map(lambda more: table + more, [table] * 3))
    assert pool.submit(numpy.asfortranarray, table[:3, :2]).result().shape == (3, 2)
    assert len(pool.submit(lambda: {}["k" * 10**5]).exception().args[0]) == 10**5
    sizes = range(32 * 1024 - 40, 32 * 1024, 3)
    assert [len(one) for one in pool.map(bytes, map(bytes, sizes))] == list(sizes)
    assert sum(path.stat().st_size > table.nbytes for path in shared.home.glob("files/**/*")) == 3
    until(lambda: not [path for path in (shared.home / "logs").iterdir() if path.is_file()])


def test_each_call_has_its_own_logs_and_variables(shared):
    def speak(word):
        print(word)
        subprocess.run(f"echo {word} > /dev/stderr", shell=True)
        return "{DIBS_JOB_ID}.{DIBS_TASK_INDEX}".format(**os.environ), os.environ["A"], os.getcwd()

    with shared.client.executor(env={"A": "b"}, **ALONE) as pool:
        calls = {word: pool.submit(speak, word) for word in ("one", "two", "three")}
        (silent := pool.submit(os.chdir, "/")).result()
        assert pool.submit(os.getcwd).result() == os.getcwd()
        waiting = pool.submit(lambda: (print("so far"), gated("go")))
        assert next(shared.client.job(until(lambda: waiting.id)).stream()).startswith(b"so far")
        Path("go").touch()
    for word, call in calls.items():
        assert call.result() == (call.id, "b", os.getcwd())
        assert (
            shared.client.job(call.id).logs() == shared.client.job(call.id).logs(stderr=True) == f"{word}\n"
        )
    assert shared.dibs("logs", silent.id).stdout == ""


def test_cancelling(shared):
    with shared.client.executor(**ALONE) as pool:
        first, second, third, fourth = (pool.submit(gated, name, name) for name in "abcd")
        until(lambda: first.running() and fourth.id)
        assert first.id.partition(".")[0] in shared.json("why", second.id)["blocked_by"]
        assert not first.cancel() and second.cancel() and second in futures.wait([second], 0).done
        until(lambda: shared.client.job(second.id).state == "cancelled")
        host = pid_in("a.pid")
        assert first.cancel(force=True)
        until(third.running)
        assert not alive(host)
        shared.dibs("cancel", third.id)
        with pytest.raises(futures.CancelledError):
            third.result()
        until(fourth.running)
        rest = [pool.submit(gated, "never") for _ in range(3000)]
        pool.shutdown(wait=False, cancel_futures=True)
        with pytest.raises(RuntimeError, match="after shutdown"):
            pool.submit(abs, 1)
        until(lambda: len(shared.client.jobs()) == 1 and not shared.client.jobs()[0].info["tasks"]["queued"])
        Path("d").touch()
    assert fourth.result(0) == "d" and all(one.cancelled() for one in rest)
    assert not (Path("b.pid").exists() or Path("never.pid").exists())
    assert not [thread for thread in threading.enumerate() if thread.name == "dibs executor"]


def test_bad_options_are_refused_at_once(shared):
    for options, words in (({"gpu": 64}, "no worker"), ({"mem": 4}, "mem"), ({"retrys": 1}, "retries")):
        with pytest.raises(InvalidError, match=words):
            shared.client.executor(**options)


def test_a_call_may_use_an_executor_and_may_fork(shared):
    def outer(home):
        from dibs import Client

        with Client(home) as client, client.executor() as inner:
            return sum(inner.map(lambda x: x + 1, range(4)))

    with shared.client.executor() as pool:
        assert pool.submit(outer, shared.home).result() == 10
        assert all(pool.map(lambda _: os.fork(), range(5)))


def test_a_program_waits_for_its_calls_at_exit_but_its_forked_child_does_not(shared):
    text = """
pool = dibs.Client().executor()
call = pool.submit(gated, "go")
if not os.fork():
    try:
        pool.submit(abs, 1)
    except RuntimeError as error:
        sys.exit(str(error))
os.wait()
pool.submit(lambda data: open("size", "w").write(str(len(data))), bytes(10**6))
open("go", "w")
"""
    assert "after a fork" in program(shared, text, stderr=subprocess.PIPE).communicate(timeout=60)[1]
    assert Path("size").read_text() == "1000000"


@pytest.mark.parametrize("block", ["with pool: pool.submit(gated, 'a')", "pool.submit(gated, 'a').result()"])
def test_an_interrupt_stops_the_calls(shared, block):
    text = "import signal; signal.signal(2, signal.default_int_handler)\n"
    text += f"pool = dibs.Client().executor(cpu=4); [pool.submit(gated, n) for n in 'bcd']\n{block}"
    running = program(shared, text, stderr=subprocess.DEVNULL)
    host = pid_in("c.pid")
    running.send_signal(signal.SIGINT)
    assert running.wait(30) == -signal.SIGINT
    until(lambda: not (alive(host) or shared.client.jobs()), 10)


@pytest.mark.soak
def test_the_calls_of_a_program_that_has_vanished_are_cancelled(cold):
    site = cold.start("--cpu", "2", "--client-timeout", "2s")
    running = program(site, "dibs.Client().executor().submit(gated, 'never')")
    host = pid_in("never.pid")
    assert site.sh("sleep 3").wait() and alive(host)
    running.kill()
    running.wait()
    assert site.client.job(1).wait(30).state == "cancelled" and not alive(host)


@pytest.mark.soak
def test_a_full_queue_slows_the_calls_and_fails_none(cold):
    cold.home.mkdir()
    (cold.home / "config.toml").write_text("max_queued = 20\n")
    with cold.start("--cpu", "2").client.executor() as pool:
        assert list(pool.map(abs, range(100))) == list(range(100))


def test_the_server_refuses_a_malformed_batch_and_takes_a_repeated_one_once(shared):
    pickle = {"data": "Lg=="}
    batch = {"executor": "0" * 8, "number": 0, "python": "", "path": [], "functions": [pickle]}
    batch["calls"], job = [[0, pickle]], {"command": ["python"], "hold": True}
    with shared.http() as http:
        for body in (
            {"job": job | {"service": True}, "batch": batch},
            {"job": job, "batch": batch | {"calls": []}},
            {"job": job, "batch": batch | {"calls": [[1, pickle]]}},
            {"job": job, "batch": batch | {"calls": [[0, {"digest": "0" * 64}]]}},
            {"job": job, "batch": batch | {"executor": "x"}},
        ):
            assert http.post("/v1/calls", json=body).status_code == 400
        first, second = (http.post("/v1/calls", json={"job": job, "batch": batch}).json() for _ in range(2))
    assert first["id"] == second["id"]
