"""Starting, stopping and configuring a site, and keeping its record."""

import json
import os
import shutil
import sqlite3
import stat
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from tests.support.live_site import DIBS, LiveSite, alive, gate, pid_in, until


def test_twenty_first_commands_start_one_server(cold):
    commands = [cold.spawn("submit", "true") for _ in range(20)]
    ids = [command.communicate()[0].decode().strip() for command in commands]
    assert sorted(map(int, ids)) == list(range(1, 21))
    cold.dibs("wait", *ids)
    assert len(cold.processes("server")) == len(cold.processes("worker")) == 1
    assert (cold.home / "server.log").read_text().count("serving") == 1


def test_status_stop_and_completion_never_start_a_server(cold):
    cold.dibs("server", "status", status=3)
    cold.dibs("server", "stop")
    cold.dibs(env={"_DIBS_COMPLETE": "bash_complete", "COMP_WORDS": "dibs show ", "COMP_CWORD": "2"})
    assert not cold.home.exists()


@pytest.mark.soak
def test_the_server_starts_no_threads_for_linear_algebra_and_passes_the_setting_on(cold):
    def threads(setting):
        cold.start(env={"OPENBLAS_NUM_THREADS": setting})
        assert psutil.Process(cold.worker_pid).environ()["OPENBLAS_NUM_THREADS"] == setting
        return psutil.Process(cold.server_pid).num_threads()

    alone = threads("1")
    cold.dibs("server", "stop")
    assert threads("8") == alone


def test_stop_leaves_running_jobs_and_the_next_command_uses_the_last_flags(cold):
    cold.start("--cpu", "3", "--resource", "licence=2")
    job = cold.sh(f"echo $$ > pid; {gate('go')}")
    pid = pid_in("pid")
    cold.dibs("server", "stop")
    assert alive(pid) and not cold.processes("server") + cold.processes("worker")
    (worker,) = cold.json("worker", "ls")
    assert (worker["total"]["cpu"], worker["free"]["cpu"], worker["total"]["licence"]) == (3, 2, 2)
    Path("go").touch()
    assert job.wait().state == "succeeded"
    cold.dibs("server", "stop")
    until(lambda: not cold.processes("worker.keeper"))


@pytest.mark.parametrize("stopped_first", [False, True])
def test_stop_can_cancel_everything(site, stopped_first):
    site.sh("echo $$ > pid; exec sleep 300")
    site.sh("touch ran", cpu=2)
    pid = pid_in("pid")
    if stopped_first:
        site.dibs("server", "stop")
    site.dibs("server", "stop", "--cancel-jobs")
    assert not alive(pid)
    assert [job["state"] for job in site.json("ls", "--all")] == ["cancelled"] * 2 and not Path(
        "ran"
    ).exists()


def test_other_flags_for_a_running_server_are_not_silently_dropped(site):
    site.start().start("--cpu", "2")
    assert "already running" in site.dibs("server", "start", "--cpu", "4", status=1).stderr


def test_in_the_foreground_term_stops_it(cold):
    server = cold.spawn("server", "start", "--foreground", "--no-worker")
    until(lambda: cold.dibs("server", "status", status=None).returncode == 0)
    assert cold.json("server", "status")["pid"] == server.pid
    assert "no workers" in cold.dibs("submit", "true", status=2).stderr
    server.terminate()
    assert server.wait() == 0


def test_state_is_private_nothing_listens_on_tcp_and_listings_omit_the_environment(cold):
    cold.home.mkdir(mode=0o755)
    job = cold.dibs(
        "submit", "--env", "KEY=hunter2", "true", env={"OTHER": "hunter2"}, umask=0
    ).stdout.strip()
    cold.dibs("wait", job)
    for path in (cold.home, *cold.home.rglob("*")):
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0, path
    assert not psutil.Process(cold.server_pid).net_connections("inet")
    assert "hunter2" not in json.dumps(
        [cold.json("show", job), cold.json("ls", "--all"), cold.json("ls", job)]
    )


@pytest.mark.soak
def test_a_home_with_a_very_long_and_odd_path_works(tmp_path):
    site = LiveSite(tmp_path / ("a long name?#%" * 10) / "home")
    try:
        assert site.dibs("run", "echo", "hi").stdout == "hi\n"
        site.dibs("server", "stop")
        site.dibs("backup", "copy.db")
    finally:
        site.close()


def test_the_default_home_is_one_per_host(tmp_path):
    site = LiveSite(tmp_path / "state" / "dibs" / os.uname().nodename)
    site.env = {"DIBS_HOME": "", "XDG_STATE_HOME": str(tmp_path / "state")}
    try:
        assert site.start().json("server", "status")["home"] == str(site.home)
    finally:
        site.close()


def test_the_config_gives_defaults_and_flags_win(cold):
    cold.home.mkdir()
    config = 'cpu = 1\nmem = "2GiB"\ndefault-time = "1h"\ndefault_mem = "64MiB"\nmax_queued = 1\n'
    (cold.home / "config.toml").write_bytes(b"\xef\xbb\xbf" + config.replace("\n", "\r\n").encode())
    cold.start("--cpu", "2")
    plain, service = cold.sh("sleep 300"), cold.sh("sleep 300", service=True)
    assert (plain.info["time_s"], service.info["time_s"]) == (3600, None)
    assert plain.info["needs"] == {"cpu": 1, "mem": 64 << 20} and service.state == "running"
    cold.submit("true")
    assert "the queue is full" in cold.dibs("submit", "true", status=1).stderr


def test_a_site_can_require_a_limit(cold):
    cold.start("--require-time")
    assert "--time" in cold.dibs("submit", "true", status=2).stderr
    cold.dibs("run", "--time", "1m", "true")


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ("defualt_time = '1h'", "did you mean 'default_time'"),
        ("mem = 8", "no unit"),
        ("cpu = [", "not valid TOML"),
    ],
)
def test_a_bad_config_is_named(cold, config, words):
    cold.home.mkdir()
    (cold.home / "config.toml").write_text(config)
    error = cold.dibs("ls", status=2).stderr
    assert "config.toml" in error and words in error


def test_a_store_from_a_newer_version_is_refused_untouched(site):
    site.dibs("server", "stop")
    with closing(sqlite3.connect(site.home / "dibs.db")) as store:
        store.execute("PRAGMA user_version = 999")
    before = (site.home / "dibs.db").read_bytes()
    assert "newer dibs" in site.dibs("ls", status=3).stderr
    assert (site.home / "dibs.db").read_bytes() == before


def test_a_backup_restores_with_its_running_attempts_lost(site, tmp_path):
    done = site.sh("exit 3").wait()
    held = site.sh("echo held", hold=True)
    running = site.sh(f"[ $DIBS_ATTEMPT = 2 ] || {{ echo $$ > pid; {gate('go')}; }}")
    pid_in("pid")
    site.dibs("backup", "copy.db")
    assert stat.S_IMODE(os.stat("copy.db").st_mode) == 0o600
    site.dibs("backup", site.home / "dibs.db", status=2)
    Path("go").touch()
    running.wait()
    site.dibs("server", "stop")
    shutil.copy("copy.db", site.home / "dibs.db")
    site.dibs("unhold", held.id)
    assert done.refresh().exit_code == 3 and held.wait().logs() == "held\n"
    assert [attempt["reason"] for attempt in running.wait().info["attempts"]] == ["lost", None]


def test_prune_removes_jobs_logs_keys_and_secrets_but_not_what_is_depended_on(site):
    old = site.sh("echo old", key="k", env={"SECRET": "hunter2"}).wait()
    needed = site.sh("true").wait()
    waiting = site.sh("true", after=needed, hold=True)
    assert site.json("prune", "--older-than", "1h") == {"count": 0}
    assert site.json("prune") == {"count": 1}
    assert [job.id for job in site.client.jobs(all=True)] == [needed.id, waiting.id]
    assert not (site.home / "logs" / old.id).exists()
    assert int(site.sh("echo new", key="k").wait().id) > int(waiting.id)
    site.dibs("server", "stop")
    assert b"hunter2" not in (site.home / "dibs.db").read_bytes()


def test_prune_shortens_the_past_of_a_service(site):
    service = site.sh(
        "echo up; echo up >&2; [ $DIBS_ATTEMPT = 1 ] || { echo $$ > pid; exec sleep 300; }", service=True
    )
    pid_in("pid")
    site.dibs("prune")
    assert [attempt["number"] for attempt in service.refresh().info["attempts"]] == [2]
    until(
        lambda: (
            sorted(os.listdir(site.home / "logs" / service.id)) == ["0.2.stderr", "0.2.stdout", "0.2.times"]
        )
    )


def test_a_job_waits_for_its_server_instead_of_starting_one_that_would_die_with_it(site):
    job = site.sh(f"{gate('go')}; echo $$ > pid; exec {DIBS} submit true")
    site.dibs("server", "stop")
    Path("go").touch()
    waiting = psutil.Process(pid_in("pid"))
    until(lambda: "nanosleep" in Path(f"/proc/{waiting.pid}/wchan").read_text() or waiting.children())
    assert not waiting.children()
    site.dibs("wait", job.id)
    site.dibs("wait", job.logs().strip())
