"""Proves that this machine can move a process's GPU memory to RAM and back, as a keeper would."""

import os
import select
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress

from dibs.model.resources import NVIDIA
from dibs.worker.keeper.pausing.driver_process import DriverProcess
from dibs.worker.keeper.pausing.gpu_checkpoint import GpuCheckpoint
from dibs.worker.keeper.pausing.steps import PauseError, Steps
from dibs.worker.machine.gpus.driver import GpuReading
from dibs.worker.machine.gpus.inventory import Gpus

_PATIENCE_S = 20
"""How long the proof may take. A server waits 30 s for its built-in worker to start."""
_ROOM_BYTES = 2 * 2**30
"""The trial takes a few hundred MiB. It needs this much free, so that it harms no job that is running."""


def trouble(gpus: Gpus, readings: Mapping[str, GpuReading]) -> str | None:
    """Returns why jobs on these GPUs cannot be paused, or None if a trial has succeeded."""
    if not gpus.devices:
        return "it has no GPU"
    if gpus.vendor != NVIDIA or any(device.id not in gpus.uuids for device in gpus.devices):
        return "only GPUs that NVIDIA's driver knows can be paused"
    free_bytes = {
        gpus.uuids[one]: (gpus.cards[one].mem_bytes or 0) - reading.mem_used_bytes
        for one, reading in readings.items()
        if one in gpus.uuids and reading.mem_used_bytes is not None and not reading.fault
    }
    if max(free_bytes.values(), default=0) < _ROOM_BYTES:
        return "no GPU had room for a trial when the worker started"
    deadline = time.monotonic() + _PATIENCE_S
    try:
        with ExitStack() as stack:
            for wait_ms in _try_out(max(free_bytes, key=free_bytes.__getitem__), stack):
                if time.monotonic() > deadline:
                    return f"its trial took over {_PATIENCE_S} s"
                time.sleep(wait_ms / 1000)
    except PauseError as error:
        return str(error)
    return None


def _try_out(uuid: str, stack: ExitStack) -> Steps[None]:
    trial = subprocess.Popen(
        [sys.executable, "-P", "-m", "dibs.worker.process.checkpoint_trial"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        bufsize=0,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": uuid},
    )
    stack.callback(trial.kill)
    driver = DriverProcess(lambda pid: None)  # A running worker reaps all its children.
    stack.callback(driver.close)
    yield from _await_success(trial)
    checkpoint = GpuCheckpoint(driver, [uuid])
    yield from checkpoint.measure([trial.pid])
    if not checkpoint.pids:
        raise PauseError("NVML does not list the worker's own processes, as in a container")
    yield from checkpoint.save()
    yield from checkpoint.restore()
    assert trial.stdin
    trial.stdin.close()
    yield from _await_success(trial)
    with suppress(subprocess.TimeoutExpired):  # The first reading must not find it on the GPU.
        trial.wait(1)


def _await_success(trial: subprocess.Popen[bytes]) -> Steps[None]:
    assert trial.stdout
    while not select.select([trial.stdout], [], [], 0)[0]:
        yield 10
    if (line := trial.stdout.readline().decode(errors="replace").strip()) != "ok":
        raise PauseError(line or "its trial crashed")
