"""With `--enforce`, the kernel limits jobs in cgroups that real systemd delegates to an ordinary account."""

import shlex
from functools import partial
from types import SimpleNamespace

import pytest

from tests.vm.image import UID, USER, VENV
from tests.vm.test_boot import unit_in

pytestmark = pytest.mark.timeout(3600)

HOME = {"DIBS_HOME": "/home/ada/enforcing"}
OWN_CGROUP = "/sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup)"
KERNEL_KILLED = "the kernel killed it for lack of memory; its limit was 64MiB"
HOG = "head -c 200M /dev/zero > /dev/shm/hog"
"""This takes memory that belongs to no process, so only the kernel can count it."""
CALLS = f"""
import dibs, subprocess
with dibs.Client().executor(mem="64MiB") as executor:
    where = lambda: open("/proc/self/cgroup").read()
    first = executor.submit(where).result()
    assert "/job-" in first and executor.submit(where).result() == first
    print(executor.submit(subprocess.run, {HOG!r}, shell=True).exception())
    subprocess.run(["rm", "/dev/shm/hog"])
    assert executor.submit(where).result() != first
"""


@pytest.fixture(scope="module")
def site(machine):
    unit = unit_in(machine.run("dibs server install --enforce --cpu 2", env=HOME))
    yield SimpleNamespace(
        unit=unit,
        **{name: partial(getattr(machine, name), env=HOME) for name in ("run", "output", "json", "until")},
    )
    machine.run("dibs server uninstall; dibs server stop --cancel-jobs", env=HOME)
    machine.until("! systemctl --user list-units --all 'dibs-keeper-*' | grep scope")


def test_the_worker_says_that_the_kernel_limits_its_jobs(site):
    (worker,) = site.json("dibs worker ls --json")
    assert worker["enforces"] == ["pinning", "cgroup-cpu", "cgroup-memory", "cgroup-pids"]


def test_a_job_gets_the_limits_of_its_grant_and_is_throttled(site):
    script = f"""cd {OWN_CGROUP}; pwd; cat cpu.max memory.max memory.swap.max pids.max
        until grep -q 'nr_throttled [1-9]' cpu.stat; do :; done"""
    folder, *limits = site.output(
        f"dibs run --cpu 0.25 --mem 64MiB --time 3m --shell {shlex.quote(script)}"
    ).splitlines()
    assert f"/user@{UID}.service/" in folder and limits == ["25000 100000", str(64 << 20), "0", "2048"]
    unlimited = site.output(f"dibs run --cpu 2 --shell 'cd {OWN_CGROUP}; cat memory.max pids.max'")
    assert unlimited.split() == ["max", "4096"]


def test_limits_outlast_a_restart_of_the_unit_and_a_kill_has_the_reason_memory(machine, site):
    script = f"touch began; until [ -e go ]; do sleep 1; done; touch survived; {HOG}; touch unharmed"
    job = site.output(f"dibs submit --mem 64MiB --shell '{script}'")
    site.until("test -e began")
    machine.run(f"systemctl --user restart {site.unit}")
    machine.await_server(env=HOME)
    site.until("dibs worker ls | grep 'enforces pinning, cgroup-cpu'")
    site.run(f"touch go; dibs wait {job}", status=None)
    (attempt,) = site.json(f"dibs show {job} --json")["attempts"]
    assert (attempt["reason"], attempt["detail"]) == ("memory", KERNEL_KILLED)
    site.run("test -e survived; test ! -e unharmed; rm /dev/shm/hog")


def test_a_command_of_dibs_exec_runs_in_the_jobs_cgroup(site):
    job = site.output("dibs submit --shell 'cat /proc/self/cgroup > cgroup; exec sleep 1000'")
    site.until("test -s cgroup")
    assert site.output(f"dibs exec {job} -- cat /proc/self/cgroup") == site.output(
        f"dibs cancel {job} >&2; cat cgroup"
    )


def test_an_interpreter_keeps_its_cgroup_until_the_kernel_kills_it(site):
    assert KERNEL_KILLED in site.output(f"{VENV}/bin/python -c {shlex.quote(CALLS)}")


def test_the_kernel_kills_a_command_of_dibs_exec_in_the_jobs_place(site):
    job = site.output(
        "dibs submit --mem 64MiB --shell 'touch in; until [ -e out ]; do sleep 1; done; exit 3'"
    )
    site.until("test -e in")
    assert site.output(f"dibs exec {job} sh -c 'cat {OWN_CGROUP}/memory.max' < /dev/null") == str(64 << 20)
    assert site.output(f"dibs exec {job} tail /dev/zero < /dev/null || echo $?") in ("137", "125")
    site.until(f"dibs exec {job} true < /dev/null")
    site.run(f"touch out; dibs wait {job}", status=None)
    (attempt,) = site.json(f"dibs show {job} --json")["attempts"]
    assert (attempt["reason"], attempt["exit_code"]) == ("exit", 3)


def test_a_root_worker_limits_jobs_too(machine):
    script = f"dibs server start --enforce; dibs run --mem 64MiB --shell 'cat {OWN_CGROUP}/memory.max'"
    assert machine.output(f"{script}; dibs server stop", user="root") == str(64 << 20)


def test_no_cgroup_is_used_that_would_end_at_a_logout_or_lift_the_workers_own_limit(machine):
    script = "dibs server start --enforce; dibs worker ls; dibs server stop"
    machine.run("useradd --create-home ben", user="root")
    assert "run loginctl enable-linger ben" in machine.output(script, user="ben")
    limited = f"systemd-run --user --scope --quiet -p MemoryMax=1G sh -c '{script}'"
    shown = machine.output(limited, user=USER, env={"DIBS_HOME": "/home/ada/limited"})
    assert "jobs would escape the limits of the worker's own cgroup" in shown
