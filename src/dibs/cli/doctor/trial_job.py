"""Runs a real test job, since every other check can pass on a site where no job would run."""

from __future__ import annotations

import signal
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

from dibs.cli.doctor.findings import Finding, ok, problem, warning
from dibs.cli.render import phrases
from dibs.client import handles
from dibs.client.http import autostart, requests
from dibs.client.http.connection import Connection
from dibs.model.errors import BusyError, DibsError, InvalidError
from dibs.model.states import ENDED
from dibs.system import daemon
from dibs.system.home import Home, read_saved

if TYPE_CHECKING:
    from dibs.client.http.answers import JobJson

_QUEUED_S, _RUN_S = 2, 30
_OPTIONS = {"shell": True, "name": "dibs doctor", "cpu": "1m", "time": "1m", "cwd": "/", "lost_retries": 0}
_WORD = "sound"


def on_site(connection: Connection) -> Iterator[Finding]:
    """Runs the test job on a site. The job waits its turn like any other, and stays in the history."""
    spec = handles.job_spec(f"echo {_WORD}", _OPTIONS) | {"keepalive": True}
    try:
        job = connection.call(requests.submit_workflow({"steps": {"": spec}}))
    except BusyError as error:
        yield warning("jobs", f"no test job was taken: {error.message}", "run dibs doctor again later")
        return
    except InvalidError as error:
        # Workers may take only certain kinds of job.
        level = (
            warning
            if any(one["state"] == "ready" for one in connection.call(requests.workers()))
            else problem
        )
        yield level("jobs", f"a test job was refused: {error.message}", error.hint or "see dibs worker ls")
        return
    for note in job["notes"]:
        message, _, remedy = note.partition("; ")
        yield warning("jobs", message, remedy or "see dibs worker ls")
    yield _verdict(connection, _await_end(connection, job["jobs"][""]))


def _await_end(connection: Connection, job: JobJson) -> JobJson:
    began = time.monotonic()
    while job["state"] not in ENDED:
        if time.monotonic() - began > (_RUN_S if job["attempts"] else _QUEUED_S):
            connection.call(requests.act("cancel", [job["id"]]))
            break
        time.sleep(0.05)
        job = connection.call(requests.show(job["id"]))
    return job


def _verdict(connection: Connection, job: JobJson) -> Finding:
    worker = job["worker"]
    remedy = f"see the log of the worker {worker}, which for a server's own is server.log"
    if job["state"] == "succeeded":
        chunks = connection.follow(requests.logs(job["id"], "stdout", follow=False, attempt=None))
        if b"".join(map(requests.log_bytes, chunks)) == f"{_WORD}\n".encode():
            return ok("jobs", f"a test job ran on {worker}")
        return problem("jobs", f"a test job ran on {worker}, but its output was not kept", remedy)
    if job["state"] in ENDED:
        return problem("jobs", f"the test {phrases.ending(job)}", remedy)
    if job["attempts"]:
        return problem("jobs", f"a test job on {worker} had not ended after {_RUN_S} s", remedy)
    workers = connection.call(requests.workers())
    if any(one["state"] == "ready" and one["free"] != one["total"] for one in workers):
        return warning("jobs", f"no test job was run, as it had to wait: {job['why']}", "try again later")
    return problem("jobs", f"a test job did not start: {job['why']}", "see dibs worker ls")


def on_this_machine() -> Iterator[Finding]:
    """Runs the test job on a server started in a temporary home with this Python, for lack of a running
    one.
    """
    with tempfile.TemporaryDirectory(prefix="dibs-doctor-", ignore_cleanup_errors=True) as folder:
        home = Home(folder)
        try:
            autostart.ensure_server(home, {"cpu": "1", "gpu_ids": "", "name": "trial"})
            found = list(on_site(Connection(home, may_start=False)))
        except DibsError as error:
            found = [problem("jobs", error.message, "")]
        finally:
            with suppress(DibsError):
                daemon.stop(home.server_lock, signal.SIGTERM)
        log_lines = (read_saved(home.server_log) or b"").decode(errors="replace").splitlines()
    trouble = [line for line in log_lines if '"level": "info"' not in line]
    for one in found:
        if one.level == "ok":
            yield ok("jobs", "a test job ran on a temporary server")
        elif one.level == "problem":
            remedy = (
                f"its log ends: {trouble[-1][-300:]}" if trouble else "reinstall dibs, or try another Python"
            )
            yield problem("jobs", f"on a temporary server, {one.message}", remedy)
