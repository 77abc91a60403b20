"""A keeper takes a job off its GPU and puts it back, against a stand-in driver that can fail at each call."""

import os
import shlex
import signal
from pathlib import Path

import psutil
import pytest

from dibs.model.protocol.worker_messages import StopAttempt
from dibs.worker.keeper.protocol import Confinement
from tests.support import nvml as nvml_errors
from tests.support.cuda_checkpoint import CRASH, HANG, NOT_SUPPORTED, RUIN, STAY, FakeCuda, counter
from tests.support.live_site import kill, pid_in, until
from tests.support.tiers import soak_only

MIB = 2**20


@pytest.fixture
def cuda(nvml):
    return FakeCuda(nvml)


def run_two(keeper, cuda, mebibytes=1, **options):
    """Runs a job that has two processes on its GPU, and returns their pids in the order of the calls."""
    a, b = (shlex.join(counter(name, mebibytes)) for name in "ab")
    keeper.run(f"{a} & {b} && wait $!", gpus=cuda.nvml.cards[:1], **options)
    return sorted(map(pid_in, ("a.pid", "b.pid")))


def assert_unharmed(keeper):
    for file in map(Path, ("a.count", "b.count")):
        until(file.exists)
        count = file.stat().st_size
        until(lambda: file.stat().st_size > count + 1)  # noqa: B023
    Path("done").touch()
    outcome = keeper.outcome()
    assert outcome.reason is None
    return outcome


def test_the_memory_moves_to_ram_and_back_and_counts_against_no_limit_of_the_job(keeper, cuda):
    pids = run_two(keeper, cuda, mebibytes=40, mem=30 * MIB)
    answer = keeper.pause()
    assert (answer.paused, answer.gpu_bytes) == (True, 80 * MIB)
    assert not any(map(cuda.is_on_gpu, pids))
    assert {psutil.Process(pid).status() for pid in pids} == {psutil.STATUS_STOPPED}
    assert (keeper.resume().gpu_bytes, all(map(cuda.is_on_gpu, pids))) == (0, True)
    assert cuda.calls() == [call for call in ("Lock", "Checkpoint", "Restore", "Unlock") for _ in pids]
    assert assert_unharmed(keeper).peak_mem_bytes < 30 * MIB


@pytest.mark.parametrize(
    ("call", "fault", "which", "words"),
    [
        (
            "Checkpoint",
            NOT_SUPPORTED,
            1,
            "cuCheckpointProcessCheckpoint failed with CUDA_ERROR_NOT_SUPPORTED",
        ),
        *soak_only(
            ("cuInit", 999, None, "cuInit failed with error 999"),
            ("cuInit", CRASH, None, "the process that calls it has died"),
            ("Checkpoint", STAY, 1, "did not leave the GPU"),
            *(
                (call, fault, which, words)
                for call in ("Lock", "Checkpoint")
                for which in (0, 1)
                for fault, words in ((NOT_SUPPORTED, "failed"), (CRASH, "has died"), (HANG, "no answer"))
            ),
        ),
    ],
)
def test_a_job_runs_on_unharmed_if_its_pause_fails(keeper, cuda, monkeypatch, call, fault, which, words):
    monkeypatch.setenv("PATIENCE_MS", "4000" if fault == HANG else "30000")
    pids = run_two(keeper, cuda)
    cuda.fail(call, fault, None if which is None else pids[which])
    answer = keeper.pause()
    assert (answer.paused, answer.gpu_bytes) == (False, 0)
    assert words in answer.failure
    assert_unharmed(keeper)


@pytest.mark.soak
@pytest.mark.parametrize("lack", ["ram", "size", "list", "running"])
def test_the_driver_is_not_called_unless_the_memory_is_known_to_fit(keeper, cuda, lack):
    pids, card = run_two(keeper, cuda), cuda.nvml.cards[0]
    if lack == "size":
        card.use(psutil.Process(pids[0]).ppid(), mem=None)
    elif lack == "list":
        card.set(errors={"nvmlDeviceGetComputeRunningProcesses_v3": nvml_errors.NOT_SUPPORTED})
    elif lack == "running":
        os.kill(pids[0], signal.SIGSTOP)
        until(lambda: psutil.Process(pids[0]).status() == psutil.STATUS_STOPPED)
    assert {
        "ram": "it has 2MiB of GPU memory, and its worker has only 1MiB of RAM to spare",
        "size": "NVML does not say how much",
        "list": "NVML does not list",
        "running": "is stopped while on a GPU",
    }[lack] in keeper.pause(spare_bytes=MIB).failure
    assert cuda.calls() == []
    assert (psutil.Process(pids[0]).status() == psutil.STATUS_STOPPED) == (lack == "running")
    os.kill(pids[0], signal.SIGCONT)
    assert_unharmed(keeper)


CGROUP_OF_PLAIN_FILES = """
import pathlib, types
from dibs.worker.keeper.confinement.confiner import Confiner
Confiner._scope = types.SimpleNamespace(new_cgroup=lambda *_: pathlib.Path("cgroup").absolute())
"""


def run_in_cgroup(keeper, cuda):
    """Runs a job that has 100 MiB and 2 MiB of GPU memory, and returns the file of its cgroup's limit."""
    Path("cgroup").mkdir()
    launch = {"confinement": Confinement((), {}, True)}
    run_two(keeper, cuda, mem=100 * MIB, launch=launch, setup=CGROUP_OF_PLAIN_FILES)
    return Path("cgroup/memory.max")


@pytest.mark.soak
def test_a_cgroup_has_room_for_the_gpu_memory_for_as_long_as_that_is_in_ram(keeper, cuda):
    (limit := run_in_cgroup(keeper, cuda)).touch()
    for paused, call in ((True, "Checkpoint"), (False, "Restore")):
        cuda.fail(call, HANG)
        keeper.order(paused)
        until(lambda: call in cuda.calls())  # noqa: B023
        assert int(limit.read_text()) == 102 * MIB
        cuda.mend()
        assert keeper.answer().paused == paused
    assert int(limit.read_text()) == 100 * MIB
    assert_unharmed(keeper)


@pytest.mark.soak
def test_a_job_runs_on_unharmed_if_the_limit_of_its_cgroup_cannot_be_raised(keeper, cuda):
    run_in_cgroup(keeper, cuda).mkdir()
    assert keeper.pause().failure == "the limit of its cgroup cannot be changed: Is a directory"
    assert cuda.calls() == []
    assert_unharmed(keeper)


@pytest.mark.soak
@pytest.mark.parametrize(
    ("engine", "mem_mib", "fits"), [("podman", 60, False), ("podman", 200, True), ("apptainer", 60, True)]
)
def test_gpu_memory_must_fit_within_a_limit_that_an_engine_has_set(keeper, cuda, engine, mem_mib, fits):
    setup = f"""
from msgspec.structs import replace
main.Pauser = lambda launch, *rest: pauser.Pauser(replace(launch, engine="{engine}"), *rest)
"""
    run_two(keeper, cuda, mebibytes=30, mem=mem_mib * MIB, setup=setup)
    answer = keeper.pause()
    assert answer.paused if fits else "60MiB of GPU memory, and its container has only" in answer.failure
    keeper.resume()
    assert_unharmed(keeper)


@pytest.mark.soak
@pytest.mark.parametrize("call", ["Restore", "Unlock"])
@pytest.mark.parametrize("fault", [NOT_SUPPORTED, CRASH, HANG])
def test_an_attempt_that_cannot_be_restored_is_lost(keeper, cuda, monkeypatch, call, fault):
    monkeypatch.setenv("PATIENCE_MS", "4000" if fault == HANG else "30000")
    pids = run_two(keeper, cuda)
    assert keeper.pause().paused
    cuda.fail(call, fault, pids[1])
    outcome = keeper.resume().outcome
    assert outcome.reason == "lost" and outcome.detail.startswith("it could not go on after a pause: ")
    assert keeper.processes() == []


@pytest.mark.soak
def test_an_attempt_that_a_failed_checkpoint_has_ruined_is_lost(keeper, cuda):
    cuda.fail("Checkpoint", RUIN, run_two(keeper, cuda)[1])
    outcome = keeper.pause().outcome
    assert outcome.reason == "lost" and "and then the driver has given up on its process" in outcome.detail


@pytest.mark.soak
def test_a_restore_waits_until_the_gpu_has_room(keeper, cuda):
    run_two(keeper, cuda)
    keeper.pause()
    (card := cuda.nvml.cards[0]).set(used=card.total - card.reserved - MIB)
    keeper.order(False)
    until(lambda: keeper.states() - {psutil.STATUS_STOPPED})  # The driver process is asking for room.
    assert keeper.pause().paused and "Restore" not in cuda.calls()
    keeper.order(False)
    card.set(used=0)
    assert not keeper.answer().paused
    assert_unharmed(keeper)


@pytest.mark.soak
@pytest.mark.parametrize("call", ["Lock", "Checkpoint", "Restore", "Unlock"])
def test_a_keeper_serves_a_new_worker_and_a_cancel_while_the_driver_hangs(keeper, cuda, call):
    run_two(keeper, cuda)
    if call in ("Restore", "Unlock"):
        keeper.pause()
    cuda.fail(call, HANG)
    keeper.order(call in ("Lock", "Checkpoint"))
    until(lambda: call in cuda.calls())
    assert keeper.reconnect().pause_state is None
    keeper.send(StopAttempt(keeper.key))
    assert keeper.outcome().reason == "cancelled"
    assert keeper.processes() == []


@pytest.mark.soak
def test_a_process_that_ends_during_the_pause_does_not_hold_up_the_others(keeper, cuda):
    keeper.run(f"{shlex.join(counter('a'))} & {shlex.join(counter('b'))}; exit", gpus=cuda.nvml.cards[:1])
    short, _ = pid_in("a.pid"), pid_in("b.pid")
    keeper.pause()
    kill(short)
    assert not keeper.resume().paused
    Path("done").touch()
    assert keeper.outcome().reason is None
