"""A released version runs real work, and is upgraded under it."""

import os
import signal
from collections import Counter
from pathlib import Path

import pytest

import dibs
from tests.support import releases
from tests.support.fleet import worker_pid
from tests.support.live_site import DIBS, alive, gate, pid_in, until


@pytest.fixture(scope="module", params=releases.RELEASED)
def released(request, tmp_path_factory):
    return request.param, releases.unpack(request.param, tmp_path_factory.mktemp("released"))


def submit(site, name, *options, status=0):
    """A job that prints, waits for the file of its name, and prints again."""
    script = f"echo {name} >> ledger; echo before; echo $$ > {name}.pid; {gate(name)}; echo after >&2"
    return site.submit("--name", name, *options, "--shell", f"{script}; exit {status}")


def assert_each_ran_once(site, tasks):
    ledger = Counter(Path("ledger").read_text().split())
    assert set(ledger.values()) == {1} and len(ledger) == tasks
    for job in site.json("ls", "--all"):
        assert job["array"] or len(site.json("show", job["id"])["attempts"]) == 1, job


@pytest.mark.soak
def test_a_newer_command_restarts_a_personal_server_and_says_so(released, cold):
    version, source = released
    cold.env |= (installed := releases.Installation("code", source)).env
    cold.start("--cpu", "3", env={"AWS_REGION": "kept"})
    assert cold.json("server", "status")["version"] == version
    lease = cold.json("lease", "take", "--cpu", "1", "--ttl", "10m")["id"]
    running, leased = submit(cold, "running", status=3), submit(cold, "leased", "--lease", lease)
    ending, queued = submit(cold, "ending"), submit(cold, "queued", "--cpu", "2")
    Path("job.sh").write_text("#!/bin/sh\n#SBATCH -o /dev/null\necho batch >> ledger\n")
    batch = cold.submit("--sbatch", "job.sh", "--key", "batch", "--hold")
    follower = cold.spawn("logs", "-f", running)
    assert follower.stdout.readline() == b"before\n"
    pids, old = [pid_in(f"{name}.pid") for name in ("running", "leased", "ending")], cold.server_pid

    installed.upgrade()
    assert cold.json("server", "status")["pid"] == old
    assert "not restarted from inside a job" in cold.dibs("ls", env={"DIBS_KEEPER": "elsewhere"}).stderr
    Path("ending").touch()
    commands = [cold.spawn("ls") for _ in range(3)]
    said = b"".join(command.communicate()[1] for command in commands).decode()
    assert said.count(f"restarted the server, to upgrade it from dibs {version} to {dibs.__version__}") == 1
    assert (
        not any(command.returncode for command in commands) and not alive(old) and all(map(alive, pids[:2]))
    )
    assert cold.json("worker", "ls")[0]["total"]["cpu"] == 3 and cold.dibs("ls").stderr == ""
    variables = Path(f"/proc/{cold.server_pid}/environ").read_text().split("\0")
    assert {"AWS_REGION=kept", f"DIBS_NAMESPACE={os.environ['DIBS_NAMESPACE']}"} <= set(variables)

    assert cold.submit("--sbatch", "job.sh", "--key", "batch", "--hold") == batch
    assert "different job" in cold.dibs("submit", "--sbatch", "job.sh", "--key", "batch", status=2).stderr
    assert cold.json("lease", "show", lease)["state"] == "active"
    for name in ("running", "leased", "queued"):
        Path(name).touch()
    cold.dibs("unhold", batch)
    cold.dibs("wait", leased, ending, queued, batch)
    assert cold.client.job(running).wait().exit_code == 3 and follower.wait() == 0
    for job in (running, leased, ending, queued):
        assert (cold.dibs("logs", job).stdout, cold.dibs("logs", job, "--stderr").stdout) == (
            "before\n",
            "after\n",
        )
    assert_each_ran_once(cold, 5)


@pytest.mark.soak
def test_a_job_of_the_released_version_keeps_its_braces_and_can_be_copied(released, cold):
    cold.env |= (installed := releases.Installation("code", released[1])).env
    Path("in").write_text("given\n")
    Path("job.sh").write_text("#!/bin/sh\n#SBATCH -o out-%j -J script\necho $SLURM_JOB_NAME $1\n")
    options = (
        "--env",
        "A={}",
        "--name",
        "n{}",
        "--time",
        "1h",
        "--signal",
        "USR1@1m",
        "--cpu",
        "0.5",
        "--hold",
    )
    old = cold.submit(*options, "--array", "1-2", "--input", "in", "--shell", "echo $A {} $(cat in)")
    batch = cold.submit("--sbatch", "job.sh")
    installed.upgrade()
    cold.dibs("unhold", old)
    copies = [cold.dibs("rerun", *words).stdout.strip() for words in ([f"{old}.2"], [batch, "--", "again"])]
    cold.dibs("wait", "1-9")
    assert cold.dibs("logs", old).stdout == "{} 1 given\n{} 2 given\n"
    assert cold.json("show", f"{old}.1")["name"] == "n{}"
    assert cold.dibs("logs", copies[0]).stdout == "{} 2 given\n"
    assert [cold.json("show", copies[0])[name] for name in ("needs", "time_s")] == [{"cpu": 0.5}, 3600]
    assert Path(f"out-{copies[1]}").read_text() == "script again\n"


@pytest.mark.soak
def test_a_released_keeper_is_not_told_of_a_job_over_its_share_of_a_gpu(released, nvml, cold):
    cold.env |= (installed := releases.Installation("code", released[1])).env
    old = submit(cold.start("--cpu", "2"), "old", "--gpu", "0.25", "--device", "0")
    nvml.cards[0].use(pid_in("old.pid"), 7 << 30)
    installed.upgrade()
    cold.dibs("server", "restart", "--enforce")
    new = submit(cold, "new", "--gpu", "0.25", "--device", "0")
    nvml.cards[0].use(pid_in("new.pid"), 7 << 30)
    assert cold.client.job(new).wait().reason == "gpu-memory"
    Path("old").touch()
    cold.dibs("wait", old)
    assert_each_ran_once(cold, 2)


def test_on_a_full_disk_the_old_server_goes_on_serving(released, small_disk, cold):
    small_disk(cold.home, "32m")
    cold.env |= (installed := releases.Installation("code", released[1])).env
    old = cold.start().server_pid
    installed.upgrade()
    (cold.home / "ballast").write_bytes(bytes(28 << 20))
    assert "not restarted while its disk is full" in cold.dibs("ls").stderr and cold.server_pid == old


def test_a_server_in_someones_foreground_is_left_running_with_a_note(released, cold):
    cold.env |= (installed := releases.Installation("code", released[1])).env
    server = cold.spawn("server", "start", "--foreground")
    until(lambda: cold.dibs("server", "status", status=None).returncode == 0)
    installed.upgrade()
    done = cold.dibs("run", "echo", "served")
    assert (
        done.stdout == "served\n" and "in the foreground; restart it" in done.stderr and server.poll() is None
    )


@pytest.mark.parametrize("store", ["sqlite", pytest.param("postgresql", marks=pytest.mark.soak)])
def test_a_fleet_is_upgraded_one_machine_at_a_time_and_every_job_ends_once(released, fleet, store, request):
    version, source = released
    flags = ("--store", request.getfixturevalue("postgres").new_database()) if store == "postgresql" else ()
    code = {name: releases.Installation(f"code-{name}", source) for name in ("server", "a", "b")}
    server = fleet.server(*flags, "--cpu", "2", "--label", "box=own", worker=True, **code["server"].env)
    a, b = (fleet.worker(name, "--label", f"box={name}", cpu=3, **code[name].env) for name in "ab")
    lease = server.json("lease", "take", "--cpu", "1", "--ttl", "10m", "--require", "name=a")["id"]
    jobs = [submit(server, name, "--require", f"box={name}") for name in ("own", "a", "b")]
    jobs.append(submit(server, "leased", "--lease", lease))
    for name in ("own", "a", "b", "leased"):
        pid_in(f"{name}.pid")
    array = server.submit("--array", "1-3000", "--shell", "echo task{} >> ledger; sleep 0.02")
    Path("in").write_text("given\n")

    def works_on(worker):
        options = ("--require", f"box={worker}", "--priority", "1", "--input", "in")
        assert server.dibs("run", *options, "cat", "in").stdout == "given\n"

    for name in ("own", "a", "b"):
        works_on(name)
    code["server"].upgrade()
    works_on("own")  # A new command, an old server and worker, and a new keeper.
    assert "restarted the server" in server.dibs("server", "start").stderr
    for name, site in (("a", a), ("b", b)):
        until(lambda name=name: fleet.states()[name] == "ready")
        assert f"runs dibs {version}" in server.dibs("worker", "ls").stdout
        code[name].upgrade()
        works_on(name)
        assert "restarted the worker" in site.dibs("worker", "start").stderr
    until(lambda: {one["version"] for one in server.client.workers()} == {dibs.__version__})

    assert server.json("lease", "show", lease)["state"] == "active"
    for name in ("own", "a", "b", "leased"):
        Path(name).touch()
    server.dibs("wait", *jobs, array)
    assert {server.dibs("logs", job).stdout for job in jobs} == {"before\n"}
    assert_each_ran_once(server, 3004)


@pytest.mark.soak
def test_a_worker_that_waits_for_its_upgrade_is_not_lost(fleet):
    server, worker = fleet.server("--worker-timeout", "3s"), fleet.worker("a")
    silent = fleet.worker("silent")
    job = submit(server, "a", "--require", "name=a")
    pid_in("a.pid")
    server.dibs("server", "stop")
    os.kill(worker_pid(silent), signal.SIGKILL)
    Path("later").mkdir()
    Path("later/sitecustomize.py").write_text(
        "import dibs.model.protocol.packets as packets\npackets.PROTOCOL += 1\n"
    )
    later = {"PYTHONPATH": os.path.abspath("later")}
    server.start(env=later)
    fleet.await_state("silent", "lost")
    (waiting,) = (one for one in server.client.workers() if one["name"] == "a")
    assert waiting["state"] == "offline" and "upgrade dibs on the worker" in waiting["status"]
    Path("a").touch()
    worker.dibs("worker", "stop")
    worker.dibs("worker", "start", env=later)
    server.dibs("wait", job)
    assert_each_ran_once(server, 1)


@pytest.mark.soak
def test_an_old_worker_has_its_logs_read_and_gets_no_job_that_it_would_run_wrongly(released, fleet):
    server = fleet.server()
    fleet.worker("old", **releases.Installation("old-dibs", released[1]).env)
    job = server.sh("echo 1 >&2; sleep 1; seq 2 4").wait()
    done = server.dibs("logs", job.id, "--all", "--timestamps")
    assert done.stdout.split() == list("-2-3-4-1") and "no recorded time" in done.stderr
    assert job.logs(tail=1) == "4\n"
    for flags in (("--log-file", "x"), ("--stdin", "-")):
        refused = server.dibs("run", *flags, "true", input="", status=125)
        assert f"does not know {flags[0]}" in refused.stderr


@pytest.mark.soak
def test_an_old_server_serves_plain_logs_and_refuses_their_new_options(released, fleet):
    fleet.server(worker=True, **releases.Installation("old-dibs", released[1]).env)
    admin = fleet.person("root", "admin")
    job = admin.sh("echo out; exit 1").id
    assert "failed" in admin.dibs("wait", job, status=1).stderr and admin.dibs("logs", job).stdout == "out\n"
    assert "older dibs" in admin.dibs("logs", job, "--tail", 1, status=2).stderr


@pytest.mark.soak
def test_a_job_continues_on_a_released_worker_which_is_sent_no_initializer(released, fleet):
    server = fleet.server()
    fleet.worker("old", **releases.Installation("code", released[1]).env)
    Path("in").write_text("")
    script = (
        f"echo $DIBS_ATTEMPT >> count; case $DIBS_ATTEMPT in 1) exit 75;; 2) {DIBS} requeue; sleep 60;; esac"
    )
    job = server.sh(script, input="in", output="count", requeue_on=75).wait(60)
    assert [one["reason"] for one in job.info["attempts"]] == ["exit", "requeued", None]
    assert Path(*job.fetch()).read_text() == "1\n2\n3\n"
    with server.client.executor(max_workers=1) as pool:
        assert pool.submit(lambda: 3).result() == 3
    with server.client.executor(initializer=print) as pool:
        assert "does not know an executor's initializer" in str(pool.submit(abs, 1).exception())


@pytest.mark.soak
def test_neither_a_released_worker_nor_its_keeper_is_told_to_pause(released, fleet):
    server, code = fleet.server(), releases.Installation("code", released[1])
    worker = fleet.worker("old", **code.env)
    job = submit(server, "job")
    pid_in("job.pid")
    assert "too old to pause" in server.dibs("pause", job, status=2).stderr
    code.upgrade()
    worker.dibs("worker", "start")
    until(lambda: server.client.workers()[0]["version"] == dibs.__version__)
    assert "started by dibs 0.1.0" in server.dibs("pause", job, status=2).stderr
    Path("job").touch()
    server.dibs("wait", job)
    assert_each_ran_once(server, 1)
