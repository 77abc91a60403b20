"""Warm interpreters: their reuse, their limits, and the room that they keep."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from dibs import CallError
from tests.support.functions import gated
from tests.support.live_site import alive, kill, pid_in, until


def host_of(site, **options):
    with site.client.executor(**options) as pool:
        return pool.submit(os.getpid).result()


def test_a_host_is_reused_only_for_the_same_environment_and_devices(shared):
    first = host_of(shared, env={"A": "1"})
    assert host_of(shared, env={"A": "1"}) == first != host_of(shared, env={"A": "2"})
    for device in "01":
        with shared.client.executor(device=device) as pool:
            assert pool.submit(os.getenv, "CUDA_VISIBLE_DEVICES").result() == device


def test_a_new_executor_sees_a_module_that_was_edited(shared, monkeypatch):
    monkeypatch.syspath_prepend(Path("code").absolute())
    Path("code").mkdir()
    for text in ("old", "newer"):
        Path("code/edited.py").write_text(f"TEXT = {text!r}")
        with shared.client.executor() as pool:
            assert pool.submit(lambda: __import__("edited").TEXT).result() == text


def test_a_folder_that_joins_the_path_after_the_executor_was_made_is_imported_from(shared, monkeypatch):
    Path("code").mkdir()
    Path("code/late.py").write_text("TEXT = 'late'")
    with shared.client.executor() as pool:
        pool.submit(abs, 1).result()
        monkeypatch.syspath_prepend(Path("code").absolute())
        assert pool.submit(lambda: __import__("late").TEXT).result() == "late"


def test_a_host_that_crashes_or_breaks_a_limit_fails_only_its_call(shared):
    def swell():
        held = b"x" * 400 * 2**20
        gated("never", held)

    with shared.client.executor(cpu=8, mem="100MiB") as pool:
        doomed = [(os._exit, 0), (signal.raise_signal, signal.SIGKILL), (swell,)]
        calls = [(pool.submit(*call), pool.submit(abs, -1)) for call in doomed]
    assert [(bad.exception().reason, good.result()) for bad, good in calls] == [
        (reason, 1) for reason in ("exit", "signal", "memory")
    ]
    with shared.client.executor(time="300ms") as pool, pytest.raises(CallError, match="time limit"):
        pool.submit(time.sleep, 60).result()


def test_short_calls_cannot_leak_past_the_memory_limit(shared):
    def leak(_):
        vars(sys).setdefault("leaked", []).append(b"x" * 2**20)
        time.sleep(0.002)

    with shared.client.executor(cpu=8, mem="40MiB") as pool, pytest.raises(CallError, match="of memory"):
        list(pool.map(leak, range(1000)))


@pytest.mark.parametrize("needs", [{"cpu": 5}, {"mem": "9GiB"}, {"device": "0"}], ids=str)
def test_an_idle_host_and_its_children_go_before_their_room_is_used(shared, needs):
    with shared.client.executor(**needs) as pool:
        child, host = pool.submit(lambda: (subprocess.Popen(["sleep", "300"]).pid, os.getpid())).result()
    if "device" not in needs:
        assert shared.sh(f"kill -0 {child} && kill -0 {host}").wait().state == "succeeded"
    assert shared.sh(f"kill -0 {child} || kill -0 {host}", **needs).wait().state == "failed"


@pytest.mark.soak
def test_a_host_soon_leaves_a_gpu_and_at_once_a_sites_pool(cold):
    site = cold.start("--cpu", "2", "--gpu-ids", "0", "--site-resource", "licence=1")
    assert not alive(host_of(site, resource={"licence": 1}))
    host = host_of(site, gpu=1)
    until(lambda: not alive(host), 15)


def test_a_python_that_is_missing_or_different_gets_a_clear_error(shared):
    Path("other").mkdir()
    Path("other/sitecustomize.py").write_text("import sys; sys.version_info = (3, 8, 0)")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "bare"], check=True)
    for options, words in (
        ({"python": "/nowhere/python"}, "/nowhere/python is missing on its worker"),
        ({"env": {"PYTHONPATH": "other"}}, r"made in cpython 3\.1\d, but .* is cpython 3\.8"),
        ({"python": Path("bare/bin/python").absolute()}, "lacks the package cloudpickle"),
        ({"cwd": "/nowhere"}, "cannot enter the folder"),
    ):
        with shared.client.executor(**options) as pool, pytest.raises(CallError, match=words) as caught:
            pool.submit(abs, 1).result()
        assert caught.value.reason == "spawn"


def test_calls_outlive_the_server_and_the_worker_and_run_once(site):
    def note(number):
        with open("ran", "a") as file:
            file.write(f"{number}\n")
        return number

    class SlowToLoad:
        """So that its arguments are asked for while there is no worker."""

        def __reduce__(self):
            return gated, ("loaded", len)

    with site.client.executor(cpu=0.5) as pool:
        large, fetching = (
            pool.submit(lambda: gated("go", bytes(10**6))),
            pool.submit(SlowToLoad(), bytes(10**5)),
        )
        host, _, calls = pid_in("go.pid"), pid_in("loaded.pid"), []
        for victim in ("worker_pid", "server_pid"):
            calls += [pool.submit(note, len(calls) + number) for number in range(500)]
            calls[-450].result()
            kill(getattr(site, victim))
        calls.append(pool.submit(note, 1000))
        until(lambda: not site.processes("worker"))
        for name in ("go", "loaded"):
            Path(name).touch()
        until(lambda: not alive(host))
        site.start()
        assert large.result() == bytes(10**6) and pid_in("go.pid") == host
        assert fetching.result() == 10**5
    assert [call.result() for call in calls] == [*range(1001)]
    assert sorted(map(int, Path("ran").read_text().split())) == [*range(1001)]


def test_nothing_is_left_of_a_host_whose_keeper_or_worker_has_gone(site):
    def leave_child():
        return subprocess.Popen(["sleep", "300"]).pid, os.getpid(), os.getppid()

    with site.client.executor(cpu=2) as pool:
        *left, keeper = pool.submit(leave_child).result()
        kill(keeper)
        until(lambda: not any(map(alive, left)))
        *left, keeper = pool.submit(leave_child).result()
        lost = pool.submit(gated, "go", "again")
        pid_in("go.pid")
        kill(keeper)
        until(lambda: not any(map(alive, left)))
        Path("go").touch()
        assert lost.result() == "again"
        assert [one["reason"] for one in site.client.job(lost.id).info["attempts"]] == ["lost", None]
        left = pool.submit(leave_child).result()
    site.dibs("server", "stop")
    until(lambda: not any(map(alive, left)))
