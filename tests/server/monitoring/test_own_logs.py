import json
import os
import signal
import subprocess
import sys

from dibs.system.own_logs import MOST_BYTES
from tests.support.live_site import alive, kill, until

FAIL = """
import logging, sys
from dibs.system import home, own_logs
own_logs.set_up("server", home.Home())
try:
    1 / 0
except ZeroDivisionError:
    logging.exception("one\\ntwo\\x1b[2J\\udcff", extra={"job": 7})
"""


def fill(path, letter):
    with path.open("a") as log:
        log.write(letter * MOST_BYTES + "\n")


def test_a_record_is_one_line_of_json_whatever_it_holds(tmp_path):
    (tmp_path / "home").mkdir()
    with (path := tmp_path / "home" / "server.log").open("a") as log:
        subprocess.run([sys.executable, "-c", FAIL], stderr=log, check=True)
    (record,) = map(json.loads, path.read_text().splitlines())
    assert (record["level"], record["job"], record["message"]) == ("error", "7", "one\ntwo\x1b[2J\udcff")
    assert record["traceback"].startswith("Traceback") and record["time"].endswith("Z")


def test_the_log_is_bounded_and_still_gets_what_older_processes_write(site):
    log = site.home / "server.log"
    assert {json.loads(line)["process"] for line in log.read_text().splitlines()} == {"server", "worker"}
    site.sh("sleep 300")
    keeper = until(lambda: site.processes("worker.keeper"))[0]
    for letter in "abc":
        worker = until(lambda: site.worker_pid)
        fill(log, letter)
        kill(worker)
        until(lambda: log.stat().st_size < MOST_BYTES and site.worker_pid not in (None, worker))  # noqa: B023
    kept = {path.name: path.read_text() for path in site.home.glob("server.log*")}
    assert kept.keys() == {"server.log", "server.log.1", "server.log.2"}
    assert (
        "cccc" in kept["server.log.1"] and "bbbb" in kept["server.log.2"] and "\0" not in kept["server.log"]
    )
    assert (
        os.path.samefile(f"/proc/{keeper}/fd/2", log)
        and not (site.home / "server.log.1").stat().st_mode & 0o77
    )
    os.kill(server := site.server_pid, signal.SIGABRT)
    until(lambda: not alive(server))
    assert "Fatal Python error: Aborted" in log.read_text()


def test_the_logs_of_nats_and_a_joined_worker_are_bounded(fleet):
    server, worker = fleet.server(), fleet.worker("a")
    logs = server.home / "nats.log", worker.home / "joined" / "worker.log"
    for log in logs:
        fill(log, "a")
    until(lambda: logs[0].stat().st_size < MOST_BYTES)
    server.dibs("server", "stop")
    until(lambda: 0 < logs[1].stat().st_size < MOST_BYTES)
    assert json.loads(logs[1].read_text().splitlines()[0])["process"] == "worker"
    assert "Server Exiting" in logs[0].read_text() and "\0" not in logs[0].read_text()


def test_the_foreground_has_plain_text(cold):
    server = cold.spawn("server", "start", "--foreground", "--no-worker", text=True)
    assert " server INFO leading" in server.stderr.readline()
