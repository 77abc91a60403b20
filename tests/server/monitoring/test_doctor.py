"""Each finding is caused for real, but for those of GPUs, which have a stand-in for NVIDIA's library."""

import json
import os
import signal
import socket
import sqlite3
import subprocess
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import pytest

from tests.support.fleet import nats_pid, worker_pid
from tests.support.live_site import LiveSite, kill, until
from tests.support.nvml import LOST, MISMATCH, NOT_LOADED, FakeNvml
from tests.support.requirements import program

OLD = "import dibs; dibs.__version__ = '0.0.1'"
UNSKEWED = {"LD_PRELOAD": ""}
"""Under faketime, Python's `time.sleep` fails."""


def troubles(site, **env):
    """Each that is not ok, as a line."""
    done = site.dibs("doctor", "--json", status=None, env=env)
    report = json.loads(done.stdout)
    bad = [one for one in report["findings"] if one["level"] != "ok"]
    assert all(one["remedy"] for one in bad)
    assert done.returncode == (not report["ok"]) == any(one["level"] == "problem" for one in bad)
    return "\n".join("{level} {check}: {message} -> {remedy}".format(**one) for one in bad)


def contents(site):
    return {
        path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in site.home.rglob("*")
    }


@contextmanager
def frozen(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def skewed(offset):
    library = subprocess.check_output([program("faketime"), "now", "printenv", "LD_PRELOAD"], text=True)
    return {"LD_PRELOAD": library.strip(), "FAKETIME": offset, "FAKETIME_DONT_FAKE_MONOTONIC": "1"}


def configure(site, text):
    site.home.mkdir(0o700, exist_ok=True)
    (site.home / "config.toml").write_text(text)


def test_a_new_home_is_sound_and_is_not_made(cold):
    assert cold.dibs("doctor").stdout.endswith("0 problems, 0 warnings\n") and not cold.home.exists()


@pytest.mark.soak
def test_settings(cold, patched):
    configure(cold, "cpus = 2")
    cold.home.chmod(0o755)
    found = troubles(cold)
    assert "chmod 700" in found and "unknown key 'cpus'" in found
    cold.home.chmod(0o700)
    configure(cold, 'listen = "127.0.0.1:0"\nfleet = true\notlp_endpoint = "http://127.0.0.1:1"')
    found = troubles(cold, PATH="/nowhere", **patched("import sys; sys.modules['opentelemetry'] = None"))
    assert "tracing extra" in found and "problem nats: --fleet needs nats-server" in found
    assert "problem sockets: the server is not running -> run dibs server start" in found
    with socket.create_server(("127.0.0.1", 0)) as other:
        configure(cold, f'listen = "127.0.0.1:{other.getsockname()[1]}"')
        assert "another program has its address" in troubles(cold)
    Path("file").touch()
    assert "not a folder of yours" in troubles(LiveSite("file"))


@pytest.mark.soak
def test_a_server_and_its_store_through_one_mishap_after_another(site, patched):
    site.sh("true", array="1-50").wait()
    assert troubles(site) == ""
    assert "warning versions: this is dibs 0.0.1, and the server" in troubles(site, **patched(OLD))
    with frozen(server := site.server_pid):
        assert f"does not answer on {site.home}/api.sock -> if it is frozen: kill -KILL {server}" in troubles(
            site
        )
    (site.home / "workers.sock").unlink()
    assert "workers.sock has gone" in troubles(site)
    (site.home / "api.sock").rename(site.home / "aside")
    assert "nothing listens on" in troubles(site)
    (site.home / "aside").rename(site.home / "api.sock")
    kill(server, *site.everything())
    before = contents(site)
    assert (found := troubles(site)).startswith("warning sockets: the last server was killed")
    assert "-> run dibs server start --cpu 2" in found
    assert contents(site) == before and not site.everything()

    (site.home / "api.sock").unlink()
    with closing(sqlite3.connect(path := site.home / "dibs.db")) as store:
        (page,) = store.execute("SELECT rootpage FROM sqlite_master WHERE name = 'attempts'").fetchone()
    sound = path.read_bytes()
    for damaged, said in [
        (sound[: 4096 * (page - 1)] + b"\xff" * 4096 + sound[4096 * page :], "a backup in its place"),
        (b"text" * 1000, "not a database"),
        (sound[:60] + (99).to_bytes(4) + sound[64:], "upgrade dibs"),
    ]:
        path.write_bytes(damaged)
        before = contents(site)
        found = troubles(site)
        assert found.startswith("problem store") and said in found and contents(site) == before
    path.unlink()
    assert "dibs.db has gone" in troubles(site)


@pytest.mark.soak
def test_postgresql_is_looked_at_and_not_set_up(cold, postgres):
    import psycopg

    configure(cold, f'store = "{(url := postgres.new_database())}"')
    assert troubles(cold) == ""
    with psycopg.connect(url) as connection:
        assert not connection.execute("SELECT 1 FROM pg_namespace WHERE nspname = 'dibs'").fetchone()
    configure(cold, f'store = "{postgres.url("missing")}"')
    found = troubles(cold)
    assert "problem store" in found and "check that PostgreSQL is running" in found and "hunter2" not in found


@pytest.mark.soak
def test_disks(cold, small_disk):
    small_disk(cold.home, "40m,nr_inodes=400,mode=700")
    assert troubles(cold).startswith("warning disk: only 40MiB is free")
    cold.start()
    (cold.home / "filler").write_bytes(bytes(30 << 20))
    until(lambda: cold.client.workers()[0]["state"] == "paused")
    found = troubles(cold)
    assert "problem disk: only" in found and "takes no jobs: its disk is full" in found
    cold.dibs("server", "stop")
    with suppress(OSError):
        for number in range(400):
            (cold.home / str(number)).touch()
    assert "only 0 more files" in troubles(cold)
    subprocess.run(["mount", "-o", "remount,ro", cold.home], check=True)
    assert "nothing can be written" in troubles(cold)


@pytest.mark.parametrize(
    ("driver_error", "card_error", "config", "said"),
    [
        (MISMATCH, 0, "", "problem gpus: NVIDIA's driver does not work"),
        (NOT_LOADED, 0, "", "warning gpus: NVIDIA's driver does not work"),
        (None, 0, "gpu_ids = [0]", "warning gpus: GPU 0 is offered"),
        (0, LOST, "", "problem gpus: GPU 0 cannot be used: it is lost"),
        (0, 0, "gpu_ids = '7,8,GPU-11'", "problem gpus: GPU 8 is offered"),
        (0, 0, "", "warning gpus: the worker's CUDA_VISIBLE_DEVICES is empty, which hides 8 GPUs"),
    ],
)
def test_gpus(cold, tmp_path, driver_error, card_error, config, said):
    configure(cold, config)
    nvml = FakeNvml(tmp_path / "nvml", 8).set(error=driver_error or 0)
    nvml.cards[0].set(error=card_error)
    assert troubles(cold, **({} if driver_error is None else nvml.env)).startswith(said)


@pytest.mark.soak
def test_a_fleet_from_the_server_a_worker_and_a_laptop(fleet, patched):
    server = fleet.server()
    worker, laptop = fleet.worker("a", "--shared", "--no-isolation"), fleet.home("laptop")
    laptop.dibs("login", fleet.token("user", "ada"))
    assert troubles(server) == troubles(worker) == troubles(laptop) == ""
    assert [job["state"] for job in server.json("ls", "--all")] == ["succeeded"] * 2
    assert "the site's server is 1h behind this machine's" in troubles(laptop, **skewed("+1h"))
    newer = patched("import dibs.model.protocol.packets as packets; packets.PROTOCOL += 1")
    assert "problem versions: this machine's worker speaks protocol" in troubles(worker, **newer)

    nvml = FakeNvml(Path("nvml").absolute())
    nvml.cards[1].use(os.getpid())
    odd = patched(OLD) | nvml.env
    other = fleet.worker("b", "--gpu-ids", "0,1", **odd, **skewed("-10m"))
    with frozen(worker_pid(worker)):
        found = troubles(laptop)
    assert "the worker b is 10m behind the server's" in found and "the worker b runs dibs 0.0.1" in found
    assert "the worker a does not answer" in found and "GPU 1 of b is in use outside dibs" in found

    for site in (worker, other):
        site.dibs("worker", "stop", env=UNSKEWED)
    assert "problem workers: the worker a is offline" in troubles(server)
    with frozen(nats_pid(server)):
        found = troubles(server)
    assert "NATS cannot be reached" in found and "receives nothing through NATS" in found
    server.dibs("worker", "remove", "a")
    found = troubles(worker)
    assert "a, is not running" in found and "join again" in found
    (worker.home / "joined" / "worker.json").write_text("{")
    assert "worker.json is damaged" in troubles(worker)
    server.dibs("token", "revoke", *(one["id"] for one in server.json("token", "ls") if one["user"] == "ada"))
    assert "dibs login TOKEN" in troubles(laptop)
    server.dibs("server", "stop")
    assert "problem sockets: cannot reach the server" in troubles(laptop) and not laptop.everything()


@pytest.mark.soak
def test_peers_and_an_address_that_leads_nowhere(fleet):
    here, there = fleet.server(), fleet.server("--name", "far", name="far", **skewed("+5m"))
    here.dibs("peer", "add", "far", "--join", there.json("token", "create", "--role", "peer")["token"])
    assert "problem clocks: the clock of the peer far is 5m ahead" in troubles(here)
    there.dibs("server", "stop", env=UNSKEWED)
    assert "problem peers: the peer far cannot be used" in troubles(here)
    lost = fleet.home("lost").start("--no-worker", "--listen", "127.0.0.1:0", "--advertise", "::1")
    assert "the API cannot be reached at [::1]" in troubles(lost)
