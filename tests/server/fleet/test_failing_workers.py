"""A real worker on which different users' jobs keep failing to start is set aside."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest

from dibs.worker.keeper.job_process import SpawnError, is_machine_fault
from tests.support.live_site import until


@pytest.mark.parametrize(("path", "verdict"), [("/proc/self/mem", True), ("missing", False), (".", False)])
def test_only_an_error_of_the_machine_is_blamed_on_it(path, verdict):
    with pytest.raises(SpawnError) as raised:
        try:
            Path(path).read_bytes()
        except OSError as error:
            raise SpawnError(error.strerror) from None
    assert is_machine_fault(raised.value) is verdict


@pytest.fixture
def tools():
    """A folder with a program that every account can run."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        shutil.copy(shutil.which("true"), f"{folder}/tool")
        yield folder


@pytest.mark.soak
def test_a_missing_program_sets_a_worker_aside_and_a_mistyped_one_does_not(fleet, tools):
    server, flags = fleet.server(), ("--shared", "--no-isolation")
    fleet.worker("broken", *flags)
    fleet.worker("good", *flags, PATH=f"{tools}:{os.environ['PATH']}")
    users = [fleet.person(name) for name in ("ada", "bob")]

    def run_each(command):
        jobs = (user.client.submit([command], cwd="/", prefer=["name=broken"]) for user in users * 2)
        return [job.wait().state for job in jobs]

    assert run_each("tol") == ["failed"] * 4
    assert fleet.states() == {"broken": "ready", "good": "ready"}
    assert run_each("tool") == ["succeeded"] * 4
    until(lambda: fleet.states()["broken"] == "paused")
    assert "the jobs of 2 users keep failing to start there" in users[0].dibs("worker", "ls").stdout
    assert "broken takes no jobs: it is set aside" in server.dibs("doctor", status=None).stdout
    assert "dibs_workers_set_aside 1.0" in server.http().get("/metrics").text
    (event,) = server.json("events", "--action", "worker.suspend")
    assert event["detail"].endswith("command not found: tool")
    assert users[0].json("events", "--action", "worker.suspend") == []
    server.dibs("worker", "undrain", "broken")
    assert fleet.states()["broken"] == "ready"
