"""Checks against real AMD GPUs. Jobs use ROCm's HIP library through ctypes, so no framework is needed."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from dibs.config.settings import Size
from dibs.worker.machine.gpus.inventory import Gpus
from tests.support.live_site import until

TAKE_A_GIBIBYTE = """
import ctypes, os, sys, time

hip, count, memory = ctypes.CDLL("/opt/rocm/lib/libamdhip64.so"), ctypes.c_int(), ctypes.c_void_p()
if hip.hipGetDeviceCount(ctypes.byref(count)) == 0 and count.value:
    assert hip.hipMalloc(ctypes.byref(memory), ctypes.c_size_t(1 << 30)) == 0
print(count.value, flush=True)
while sys.argv[1:] and not os.path.exists(sys.argv[1]):
    time.sleep(0.05)
"""
USER = [sys.executable, "-c", TAKE_A_GIBIBYTE]


@pytest.fixture
def gpus(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    found = Gpus(Size(), None)
    if found.vendor != "amd" or not shutil.which("rocminfo"):
        pytest.skip("this machine has no AMD GPU with ROCm")
    return found


def test_the_gpus_are_those_of_rocminfo_in_its_order(gpus):
    uuids = re.findall(r"Uuid:\s+(GPU-\w+)", subprocess.check_output(["rocminfo"], text=True))
    assert [card.uuid or "GPU-XX" for card in gpus.detected] == uuids
    assert all(one.fault is None and 0 <= one.utilisation <= 1 for one in gpus.read().values())


def test_a_job_uses_the_granted_gpu_and_no_other(gpus, cold, monkeypatch):
    cold.start()
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "0")
    assert cold.client.submit(USER).wait().logs() == "0\n"
    job = cold.client.submit([*USER, "done"], device=(last := gpus.devices[-1].id))
    until(lambda: job.logs() == "1\n")
    assert any(process.mem_bytes >= 1 << 30 for process in gpus.read()[last].processes)
    Path("done").touch()
    assert job.wait().state == "succeeded"


def test_use_outside_dibs_is_named(gpus, cold):
    cold.start()
    with subprocess.Popen([*USER, "done"]) as outsider:
        try:
            until(lambda: f"pid {outsider.pid}" in (cold.client.workers()[0]["status"] or ""))
        finally:
            Path("done").touch()
    until(lambda: cold.client.workers()[0]["status"] is None)
