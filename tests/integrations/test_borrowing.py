"""Borrowing from a real Slurm."""

import asyncio
import os
import re
import shlex
import shutil
import signal
import time
from datetime import datetime
from pathlib import Path

import psutil
import pytest

from dibs.model.errors import DibsError
from dibs.providers.slurm import Slurm
from tests.support import manual
from tests.support.live_site import alive, gate, kill, pid_in, until
from tests.support.requirements import program

GUIDE = manual.BORROWING.read_text()
PROVIDER = re.search(r"```toml\n(.*?)```", GUIDE, re.DOTALL)[1]
QUICK = {"borrow_after": "0s", "give_back_after": "1s", "poll": "200ms"}


@pytest.fixture
def configure(fleet, slurm, tmp_path):
    """Gives a home the guide's provider, in a hurry."""
    (tmp_path / "node").mkdir()

    def configure(name="server", site=None, **keys):
        site = site or fleet.home(
            name, **slurm.env, XDG_STATE_HOME=str(tmp_path), TMPDIR=str(tmp_path / "node")
        )
        kept = [line for line in PROVIDER.splitlines() if line.split(" ")[0] not in keys]
        site.home.mkdir(exist_ok=True)
        lines = [*kept, *(f"{key} = {value!r}" for key, value in (QUICK | keys).items())]
        (site.home / "config.toml").write_text("\n".join(lines))
        return site

    yield configure
    fleet.close()
    slurm.cancel_all()
    for log in tmp_path.glob("dibs/allocations/*"):
        assert "Traceback" not in log.read_text(), log.read_text()


@pytest.fixture
def shim(tmp_path, monkeypatch):
    """Puts a script in the place of one of Slurm's commands, which it can run as $real."""
    (folder := tmp_path / "bin").mkdir()
    path = os.environ["PATH"]
    monkeypatch.setenv("PATH", f"{folder}:{path}")

    def shim(name, script):
        (folder / name).write_text(
            f"#!/bin/sh\ncd {tmp_path}; real={shutil.which(name, path=path)}\n{script}\n"
        )
        (folder / name).chmod(0o755)

    yield shim
    shutil.rmtree(folder)


def why(site, job):
    return " ".join(site.json("why", job.id)["reasons"])


def credentials(site):
    return [one["worker"] for one in site.json("token", "ls") if one["worker"]]


def await_nothing_left(site, slurm):
    until(lambda: not slurm.jobs() and not site.client.workers())
    assert credentials(site) == [] and list(Path("node").glob("dibs-*")) == []


@pytest.mark.soak
def test_the_guides_example(configure, slurm):
    site = configure(give_back_after="3s")
    site.env["PATH"] = f"{os.environ['PATH']}:{os.path.dirname(program('nats-server'))}"
    script = re.search(r"```sh\n(.*?)```", GUIDE, re.DOTALL)[1].replace("0.0.0.0:7420", "127.0.0.1:0")
    _, ran, listed = (site.dibs(*shlex.split(line)[1:]).stdout for line in script.splitlines())
    name, gpu = ran.split()
    assert name.startswith("cluster-") and gpu == "0" and name in listed and "borrowed until" in listed
    await_nothing_left(site, slurm)
    assert site.dibs("logs", "1").stdout == ran and list(Path("dibs/allocations").iterdir()) == []


def test_a_batch_script_is_fitted_to_a_provider_that_has_lent_nothing_yet(configure, fleet):
    site = fleet.server(site=configure(borrow_after="1h"))
    Path("job.sh").write_text("#!/bin/sh\n#SBATCH -n 8 --gres=gpu:A100:1 -C a100\ntrue\n")
    job = site.json("show", site.submit("--sbatch", "job.sh"))
    assert (job["needs"]["cpu"], job["tasks"]["queued"]) == (4, 2)


def test_allocations_are_sized_counted_capped_and_keep_their_secrets(configure, fleet, slurm):
    site = fleet.server(site=configure(options=["--hold"]))
    assert "nor can one be borrowed" in site.dibs("submit", "--cpu", "5", "--", "true", status=2).stderr
    assert "no worker can hold" in site.dibs("book", "add", "--for", "1h", "--asap", status=2).stderr
    job = site.sh(f"{gate('go')}; env", array="1-3", cpu=2, gpu=1, mem="1GiB")
    until(lambda: why(site, job).count("is pending (JobHeld") == 2)
    over = site.sh("true", cpu=4, mem="3GiB")
    assert "is at its limit of 2 allocations" in why(site, over)
    asked = slurm.run("squeue", "-h", "--sort=i", "-o", "%C %m %b %l").stdout.splitlines()
    assert asked == ["4 2304M gres:gpu:a100:2 4:00:00", "2 1280M gres:gpu:a100:1 4:00:00"]
    over.cancel()

    ids = list(slurm.jobs())
    slurm.run("scontrol", "release", ",".join(ids))
    until(lambda: sum(one["running"] for one in site.client.workers()) == 3)
    workers = site.client.workers()
    assert {one["allocation"]["id"] for one in workers} == set(ids) and len(credentials(site)) == 2
    sizes = sorted((one["total"]["cpu"], one["total"]["mem"] >> 30, one["total"]["gpu"]) for one in workers)
    assert sizes == [(2, 1, 1), (4, 2, 2)] and len(list(Path("node").glob("dibs-cluster-*"))) == 2
    shown = [slurm.run("scontrol", "show", "job", "-dd"), slurm.run("squeue", "-o", "%all")]
    shown += [slurm.run("scontrol", "write", "batch_script", one, "-") for one in ids]
    arguments = [psutil.Process(one["pid"]).cmdline() for one in workers]
    Path("go").touch()
    assert job.wait().state == "succeeded"
    await_nothing_left(site, slurm)
    variables = site.dibs("logs", f"{job.id}.1").stdout.splitlines()
    assert [line.partition("=")[0] for line in variables if "dibs1_" in line] == ["DIBS_JOB_TOKEN"]
    assert "dibs1_" not in str([*shown, *arguments])


@pytest.mark.soak
def test_the_end_is_followed_and_what_slurm_takes_back_runs_again(configure, fleet, slurm):
    site = fleet.server(site=configure(cpu=2, max_allocations=1, give_back_after="1h"))
    job = site.sh(f"echo $$ > pid$DIBS_ATTEMPT; {gate('go')}", cpu=1, time="5m")
    pid = pid_in("pid1")
    (allocation,) = slurm.jobs()

    def left_s():
        return (
            datetime.fromisoformat(site.client.workers()[0]["allocation"]["ends_at"]).timestamp()
            - time.time()
        )

    assert 4 * 3600 - 90 < left_s() <= 4 * 3600 - 30
    slurm.run("scontrol", "update", f"JobId={allocation}", "TimeLimit=10")
    until(lambda: left_s() < 600)
    assert "allocation limits it" in site.dibs("update", job.id, "--time", "1h", status=1).stderr
    # As when the job is the first to get Slurm's signal.
    worker = site.worker_pid
    os.kill(pid, signal.SIGTERM)
    until(lambda: not alive(pid))
    os.kill(worker, signal.SIGTERM)
    pid_in("pid2")
    Path("go").touch()
    assert [one["reason"] for one in site.json("show", job.wait().id)["attempts"]] == ["lost", None]
    assert allocation not in slurm.jobs() and len(site.client.workers()) == len(credentials(site)) == 1


def test_ranks_get_an_allocation_each_once_slurm_answers(configure, fleet, shim):
    shim("squeue", '[ -e mended ] && exec $real "$@"; echo "no controller" >&2; exit 1')
    site = fleet.server(site=configure())
    job = site.sh("echo $DIBS_WORKER >> ranks", nodes=2)
    until(lambda: re.search("is backing off for .*no controller", why(site, job)))
    assert credentials(site) == []
    Path("mended").touch()
    assert job.wait().state == "succeeded" and len(set(Path("ranks").read_text().split())) == 2


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"options": ["--partition=nowhere"]}, "invalid partition specified: nowhere"),
        ({"python": "/no/such/python"}, "/no/such/python: No such file"),
    ],
)
def test_a_provider_that_fails_backs_off_and_says_why(configure, fleet, slurm, keys, cause):
    site = fleet.server(site=configure(**keys))
    job = site.sh("true")
    until(lambda: re.search(f"is backing off for .*{cause}", why(site, job)))
    job.cancel()
    await_nothing_left(site, slurm)


@pytest.mark.parametrize("granted", ["before the restart", "after the restart"])
@pytest.mark.soak
def test_a_server_killed_while_it_asks_leaks_nothing(configure, fleet, slurm, shim, granted):
    early = granted == "before the restart"
    first = ['$real "$@" --hold < script > id', "echo $$ > asking", gate("answer")]
    first = "; ".join(first if early else [*first[1:], first[0]])
    shim("sbatch", f'[ -e asking ] && exec $real "$@"; cat > script; {first}')
    site = fleet.server(site=configure())
    job = site.sh("true")
    asking = pid_in("asking")
    assert site.client.jobs()[0].state == "queued"
    kill(site.server_pid)
    site.dibs("server", "start")
    if early:
        until(lambda: f"Allocation {pid_in('id')} of cluster is pending" in why(site, job))
        assert list(slurm.jobs()) == [str(pid_in("id"))]
        slurm.run("scontrol", "release", pid_in("id"))
    assert job.wait().state == "succeeded"
    Path("answer").touch()
    until(lambda: not alive(asking))
    assert pid_in("id")
    await_nothing_left(site, slurm)


@pytest.mark.soak
def test_a_provider_that_is_removed_finishes_its_work_and_hands_in_the_output(configure, fleet, slurm):
    site = fleet.server(site=configure(give_back_after="1h", max_allocations=1))
    Path("note").write_text("kept\n")
    missed = site.sh("cat note", input=["note"]).wait()
    job = site.sh(f"echo $$ > pid; {gate('go')}; seq 200000", lost_retries=0)
    pid_in("pid")
    until(lambda: any(path.read_text() for path in site.home.glob("copies/*/*.stdout")))
    kill(site.server_pid)
    shutil.rmtree(site.home / "copies")
    (site.home / "config.toml").unlink()
    site.dibs("server", "start")
    until(lambda: list(fleet.states().values()) == ["draining"])
    (name,) = fleet.states()
    assert "being given back" in site.dibs("worker", "undrain", name, status=1).stderr
    Path("go").touch()
    await_nothing_left(site, slurm)
    assert job.wait().state == "succeeded" and job.logs().split() == [str(n + 1) for n in range(200000)]
    assert missed.logs() == "kept\n"


@pytest.mark.soak
def test_a_worker_whose_server_has_gone_finishes_and_gives_up(configure, fleet, slurm):
    site = fleet.server("--worker-timeout", "6s", site=configure(give_up_after="3s"))
    site.sh(f"echo $$ > pid; {gate('go')}; touch finished")
    pid_in("pid")
    site.dibs("server", "stop")
    Path("go").touch()
    until(lambda: not slurm.jobs())
    (log,) = Path("dibs/allocations").iterdir()
    assert (
        Path("finished").exists() and "giving up" in log.read_text() and not list(Path("node").glob("dibs-*"))
    )


@pytest.mark.soak
def test_a_standby_carries_on_and_a_deposed_leader_cancels_nothing(configure, fleet, slurm, postgres):
    store = ("--store", postgres.new_database())
    first, second = (fleet.server(*store, site=configure(name)) for name in ("first", "second"))
    old = first.sh(f"echo $$ >> old; {gate('go')}", lost_retries=0)
    pid_in("old")
    os.kill(first.server_pid, signal.SIGSTOP)
    until(lambda: second.json("server", "status")["role"] == "leader")
    new = second.sh(f"echo $$ >> new; {gate('go')}", cpu=2, lost_retries=0)
    pid_in("new")
    os.kill(first.server_pid, signal.SIGCONT)
    assert first.json("server", "status")["role"] == "standby"
    Path("go").touch()
    assert [job.state for job in second.client.wait([old.id, new.id])] == ["succeeded"] * 2
    await_nothing_left(second, slurm)


def test_a_command_that_hangs_stalls_nothing_and_is_ended(configure, fleet, shim):
    shim("squeue", "echo $$ > hung; exec sleep 600")
    site = fleet.server("--cpu", "1", site=configure(), worker=True)
    hung = pid_in("hung")
    assert site.sh("true").wait().state == "succeeded"
    site.dibs("server", "stop")
    until(lambda: not alive(hung))

    with pytest.raises(DibsError, match="squeue did not answer in 1s"):
        asyncio.run(Slurm("site", timeout_s=1).mine())
    until(lambda: not alive(pid_in("hung")))
