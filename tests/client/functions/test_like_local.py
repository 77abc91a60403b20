"""An executor behaves as a `ProcessPoolExecutor` would, and its results outlast the program."""

import asyncio
import errno
import importlib
import os
import pickle
import subprocess
import sys
import time
from concurrent.futures import BrokenExecutor, CancelledError
from dataclasses import dataclass
from pathlib import Path

import pytest

from dibs import AsyncClient, CallError, InvalidError, WaitTimeoutError
from dibs.client import futures
from tests.support.functions import gated
from tests.support.live_site import pid_in, until
from tests.support.tiers import by_tier

SCRIPT = """
import multiprocessing, os, sys
from dataclasses import dataclass
from dibs import Client

model, state, offset = None, {}, 0

def load(name, padding):
    global model
    model, state["loads"] = name, state.get("loads", 0) + 1
    os.environ["MODEL"] = name

def look(_=None):
    return model, state["loads"], os.environ["MODEL"]

@dataclass
class Square:
    value: int

def set_offset(value):
    global offset
    offset = value

def square(x):
    return Square(x * x + offset)

def work(method):
    with multiprocessing.get_context(method).Pool(1, set_offset, (100,)) as inner:
        return inner.map(square, range(3))

def passed(fn):
    with multiprocessing.get_context("fork").Pool(1) as inner:
        return inner.map(fn, [3])

with Client() as client:
    with client.executor(max_workers=1, initializer=load, initargs=("big", bytes(40_000)), time="1m") as pool:
        assert [pool.submit(look).result(), *pool.map(look, range(2), chunksize=2)] == [("big", 1, "big")] * 3
        for method in sys.argv[1:]:
            assert pool.submit(work, method).result() == [Square(100), Square(101), Square(104)], method
        assert pool.submit(passed, square).result() == [Square(9)]
    with client.executor() as pool:
        assert pool.submit(lambda: (model, os.getenv("MODEL"))).result() == (None, None)
"""


def run(site, text, *arguments):
    Path("script.py").write_text(text)
    command = [sys.executable, "script.py", *arguments]
    return subprocess.check_output(command, env=os.environ | site.env, text=True, timeout=100)


def test_a_scripts_initializer_sets_its_globals_and_its_calls_use_process_pools(shared):
    run(
        shared, SCRIPT, *by_tier(check=["fork"], test=["fork", "spawn"], soak=["fork", "spawn", "forkserver"])
    )


def awkward_exceptions():
    class BadCell(Exception):
        __slots__ = ("row",)

        def __init__(self, column, *, row):
            super().__init__(f"{column} is wrong")
            self.row, self.column = row, column

    class Missing(FileNotFoundError):
        def __init__(self, path):
            super().__init__(errno.ENOENT, "no such sample", path)

    class Several(ExceptionGroup):
        def __new__(cls, errors):
            return super().__new__(cls, "several", errors)

    @dataclass
    class Plain(Exception):
        code: int

    class Careful(Exception):
        def __init__(self, code):
            self.code = code

        def __reduce__(self):
            return type(self), (self.code,)

    cell = BadCell("age", row=3)
    return [cell, Missing("a.fq"), Several([cell]), Plain(code=4), Careful(5), KeyError("k")]


def described(error):
    fields = (getattr(error, name, None) for name in ("row", "errno", "filename"))
    return type(error), str(error), repr(error.args), vars(error), *fields


def test_an_exception_is_rebuilt_as_itself():
    for error in awkward_exceptions():
        assert described(pickle.loads(futures.dump(error, ""))) == described(error)


def test_such_exceptions_can_be_passed_raised_and_returned(shared):
    def throw(error):
        raise error

    errors = awkward_exceptions()
    with shared.client.executor(cpu=8) as pool:
        raised = [pool.submit(throw, error) for error in errors]
        assert list(map(described, pool.submit(list, errors).result())) == list(map(described, errors))
    assert [described(one.exception()) for one in raised] == list(map(described, errors))


def test_calls_run_a_modules_new_code_once_it_is_reloaded(shared, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    Path("reloaded.py").write_text("def text(): return 'old'")
    module = importlib.import_module("reloaded")
    with shared.client.executor(cpu=8) as pool:
        assert pool.submit(module.text).result() == "old"
        Path("reloaded.py").write_text("def text(): return 'newer'")
        first = pool.submit(os.getpid).result()
        importlib.import_module("tabnanny")
        assert (pool.submit(module.text).result(), pool.submit(os.getpid).result()) == ("old", first)
        assert pool.submit(importlib.reload(module).text).result() == "newer"
    del sys.modules["reloaded"]


def test_max_workers_limits_the_calls_of_all_batches_together(shared):
    with shared.client.executor(max_workers=2) as pool:
        calls = []
        for name in "abc":
            calls.append(pool.submit(gated, name, name))
            until(lambda: calls[-1].id)
        pid_in("a.pid"), pid_in("b.pid")
        assert "max_workers of 2" in shared.client.job(calls[2].id).why()["reasons"][0]
        Path("b").touch()
        pid_in("c.pid")
        Path("a").touch(), Path("c").touch()
    assert [one.result() for one in calls] == list("abc")
    with pytest.raises(ValueError, match="greater than 0"):
        shared.client.executor(max_workers=0)


def test_an_initializer_that_raises_breaks_the_executor(shared):
    with shared.client.executor(initializer=int, initargs=["one"], max_workers=1) as pool:
        calls = list(map(pool.submit, [time.time] * 3))
        for call in calls:
            assert isinstance(call.exception(), BrokenExecutor) and isinstance(call.exception(), CallError)
        assert "its initializer failed: ValueError" in str(calls[0].exception())
        with pytest.raises(BrokenExecutor):
            pool.submit(time.time)
    until(lambda: not shared.client.jobs())


def test_a_detached_call_outlives_its_program_and_its_result_is_fetched_by_id(shared):
    script = """
import os, time, dibs
def slow():
    while not os.path.exists("go"):
        time.sleep(0.02)
    return bytes(100_000)
with dibs.Client().executor(detach=True, max_workers=1) as pool:
    calls = [pool.submit(slow), pool.submit(int, "one"), pool.submit(abs, 1)]
print(*(call.id for call in calls))
"""
    large, failing, cancelled = map(shared.client.job, run(shared, script).split())
    with pytest.raises(WaitTimeoutError):
        large.result(timeout=0.1)
    with pytest.raises(CancelledError):
        cancelled.cancel().result()
    Path("go").touch()
    with pytest.raises(ValueError, match="'one'"):
        failing.result()

    async def fetch():
        async with AsyncClient(shared.home) as client:
            return await (await client.job(large.id)).result()

    assert asyncio.run(fetch()) == bytes(100_000) and large.info["keepalive_s"] is None
    with pytest.raises(InvalidError, match="no function call"):
        shared.client.submit("true").result()
