"""`dibs config`, `server reload` and `server restart`, and what a start says before it loses something."""

import os
import pty
import socket
from pathlib import Path

import pytest

import dibs
from dibs import InvalidError
from dibs.cli.admin.start import next_start
from dibs.config.settings import WorkerSettings
from tests.support import releases
from tests.support.live_site import gate, until


def setting(site, key):
    (found,) = site.json("config", "show", key)["settings"]
    return found


def answering(site, answer, *arguments):
    """Runs a command on a terminal, and returns its exit status and all that it showed."""
    ours, theirs = pty.openpty()
    command = site.spawn(*arguments, stdin=theirs, stderr=theirs)
    os.write(ours, answer)
    status = command.wait(60)
    shown = os.read(ours, 65536).decode()
    os.close(ours)
    os.close(theirs)
    return status, shown


def test_limits_apply_while_jobs_run_and_a_bad_file_changes_nothing(cold):
    site, file = cold, cold.home / "config.toml"
    assert "for the next start" in site.dibs("config", "set", "kinds.seal.max_per_worker", "1").stderr
    assert not site.processes("server")
    site.start("--cpu", "4", "--default-mem", "64MiB")
    pid, lease = site.server_pid, site.json("lease", "take")
    first, second = (site.sh(f"echo >> ran; {gate('go')}", kind="seal") for _ in range(2))
    until(lambda: first.refresh().state == "running")
    assert second.refresh().state == "queued"
    assert "Applied: kinds.seal.max_per_worker is unset" in site.dibs("config", "unset", "kinds.seal").stderr
    until(lambda: second.refresh().state == "running")
    assert site.json("lease", "show", lease["id"])["expires_at"] == lease["expires_at"]

    file.write_text('require_time = true\ncpu = 8\nlabel.rack = "b"\n')
    said = site.dibs("server", "reload").stderr
    assert "Applied: require_time is true" in said and "dibs server restart to apply label.rack\n" in said
    assert "cpu stays 4, because the server's flag --cpu overrides" in said

    good = file.read_text()
    file.write_text("require_tim = false\n")
    for command in (("server", "reload"), ("server", "restart"), ("config", "check")):
        assert "config.toml: unknown key 'require_tim'" in site.dibs(*command, status=2).stderr
    with pytest.raises(InvalidError, match="time limit"):
        site.sh("true")
    file.write_text(good)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        assert "cannot listen on" in site.dibs("server", "restart", "--listen", address, status=2).stderr
    assert site.server_pid == pid

    site.dibs("server", "restart", "--without", "cpu", "--gpu-ids", "0")
    (worker,) = site.client.workers()
    assert (worker["total"]["cpu"], worker["total"]["gpu"], worker["labels"]["rack"]) == (8, 1, "b")
    assert setting(site, "default_mem")["source"] == "flag"
    Path("go").touch()
    assert [job.wait().state for job in (first, second)] == ["succeeded"] * 2
    assert Path("ran").read_text() == "\n\n"


@pytest.mark.soak
def test_an_admin_with_a_token_changes_limits_but_cannot_cut_the_site_off(fleet):
    server = fleet.server()
    boss = fleet.person("boss", "admin")
    assert "Applied: max_queued is 5" in boss.dibs("config", "set", "max_queued", "5").stderr
    assert (server.home / "config.toml").read_text() == "max_queued = 5\n"
    assert "own machine" in boss.dibs("config", "set", "advertise", "localhost", status=3).stderr
    (server.home / "config.toml").write_text('name = "other"\n')
    assert "would change name" in boss.dibs("server", "restart", status=3).stderr
    (server.home / "config.toml").write_text("")
    assert "has restarted" in boss.dibs("server", "restart").stderr
    assert setting(boss, "max_queued")["source"] == "default" and not list(boss.home.glob("config*"))


@pytest.mark.soak
def test_no_start_drops_the_fleet_or_gpus_unannounced_or_makes_another_join_token(fleet):
    server = fleet.server()
    worker = fleet.worker("w", "--gpu-ids", "0,1", "--label", "rack=b", "--mem", "1GiB")
    worker.dibs("worker", "stop")
    status, shown = answering(worker, b"n\n", "worker", "start", "--cpu", "2")
    assert status == 1 and "warning: this start drops the worker's GPUs 0,1" in shown
    assert "leaves out flags of the last: --mem 1GiB --gpu-ids 0,1 --label rack=b\r\n" in shown
    assert '"gpu_ids":["0","1"]' in (worker.home / "joined/worker.json").read_text()

    server.dibs("server", "stop")
    status, shown = answering(server, b"\n", "server", "start", "--no-worker")
    assert status == 1 and "warning: this start takes the fleet offline" in shown
    assert server.dibs("server", "start").stdout.split()[-1] == fleet.invitation
    (token,) = (one for one in server.json("token", "ls") if not one["worker"])
    server.dibs("token", "revoke", token["id"])
    server.dibs("server", "stop")
    assert server.dibs("server", "start").stdout.split()[-1] != fleet.invitation


@pytest.mark.soak
def test_a_standby_reloads_its_own_file_and_takes_over_from_a_restart(fleet, postgres):
    store = ("--store", postgres.new_database())
    first, second = fleet.server(*store), fleet.server(*store, name="second")
    assert "each server has its own config.toml" in second.dibs("config", "set", "policy", "fifo").stderr
    assert setting(first, "policy")["value"] == "default"
    first.dibs("server", "restart")
    first.dibs("server", "stop")
    until(lambda: second.json("server", "status")["role"] == "leader")
    assert "Applied: earmarks is 3" in second.dibs("config", "set", "earmarks", "3").stderr
    assert second.json("server", "status")["policy"] == "fifo"


@pytest.mark.soak
def test_each_task_of_a_fast_array_runs_once_through_reloads_and_a_restart(site):
    job = site.sh("echo {} >> ledger", array="1-6000", lost_retries=0)
    until(Path("ledger").exists)
    with site.http() as http:
        for earmarks in range(1, 21):
            answer = http.patch("/v1/config", json={"key": "earmarks", "value": str(earmarks)})
            assert answer.json()["applied"] == ["earmarks"]
    assert job.refresh().state != "succeeded"
    site.dibs("server", "restart")
    assert job.wait().state == "succeeded"
    assert sorted(map(int, Path("ledger").read_text().split())) == list(range(1, 6001))


@pytest.mark.soak
def test_a_restart_upgrades_the_first_release_and_keeps_its_flags(cold):
    cold.env |= (installed := releases.Installation("code", releases.unpack("0.1.0", "old"))).env
    cold.start("--cpu", "3", "--listen", "127.0.0.1:0")
    job = cold.submit("--shell", gate("go"))
    installed.upgrade()
    assert "for dibs server restart" in cold.dibs("config", "set", "policy", "fifo").stderr
    assert "cannot reload" in cold.dibs("server", "reload", status=1).stderr
    cold.dibs("server", "restart", "--name", "lab")
    status = cold.json("server", "status")
    assert (status["version"], status["policy"], status["name"]) == (dibs.__version__, "fifo", "lab")
    assert status["url"].startswith("https") and setting(cold, "cpu")["value"] == "3"
    Path("go").touch()
    cold.dibs("wait", job)


def test_a_shell_that_hides_gpus_is_named_as_the_cause():
    usual = WorkerSettings()
    (loss,) = next_start.gpu_losses(usual, "0,1", usual, "1")
    assert loss == "drops the worker's GPU 0, since CUDA_VISIBLE_DEVICES is '1' in this shell"
    assert next_start.gpu_losses(usual, "1", usual, "0,1") == []
