"""Checks `--enforce` against real NVIDIA GPUs. It proves most with two or more."""

import os
import subprocess
import sys
from pathlib import Path

import pynvml
import pytest

from tests.gpu.test_real_gpu import USER
from tests.support.live_site import until

ALLOCATE = """
import ctypes, os, sys, time

cuda, context, pointer = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_uint64()
assert cuda.cuInit(0) == cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
assert cuda.cuCtxSetCurrent(context) == 0
assert cuda.cuMemAlloc_v2(ctypes.byref(pointer), ctypes.c_size_t(int(sys.argv[1]) << 20)) == 0
print("allocated", flush=True)
while not os.path.exists("end"):
    time.sleep(0.05)
assert cuda.cuMemsetD8_v2(pointer, 1, ctypes.c_size_t(1 << 20)) == cuda.cuCtxSynchronize() == 0
"""
IGNORING_ITS_GRANT = ["env", "-u", "CUDA_VISIBLE_DEVICES", *USER]


@pytest.fixture
def uuids(monkeypatch):
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        pytest.skip(f"this machine has no NVIDIA GPU: {error}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    return subprocess.check_output(
        ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"], text=True
    ).split()


@pytest.fixture
def site(uuids, cold):
    return cold.start("--enforce")


def test_the_worker_proves_its_fence_and_can_measure_gpu_memory(site):
    (worker,) = site.client.workers()
    assert {"gpu-access", "gpu-memory"} <= set(worker["enforces"]), worker["not_enforced"]


def test_a_job_computes_on_its_own_gpu_and_finds_no_other_even_if_it_looks(site, uuids):
    assert site.dibs("run", "--", *IGNORING_ITS_GRANT).stdout == ""
    for index, uuid in enumerate(uuids):
        for command in (USER, IGNORING_ITS_GRANT):
            assert site.dibs("run", "--device", index, "--", *command).stdout.split() == [uuid]
    assert site.dibs("run", "--gpu", len(uuids), "--", *USER).stdout.split() == uuids


def test_a_job_is_pinned_near_its_gpu(site):
    (word,) = pynvml.nvmlDeviceGetCpuAffinity(pynvml.nvmlDeviceGetHandleByIndex(0), 1)
    if not any(word >> cpu & 1 for cpu in os.sched_getaffinity(0)):
        pytest.skip("none of the first 64 CPUs that the worker may use is near GPU 0")
    show = "import os; print(*os.sched_getaffinity(0))"
    assert word >> int(site.dibs("run", "--device", 0, "--", sys.executable, "-c", show).stdout) & 1


def test_a_job_over_its_share_of_memory_is_stopped_and_its_neighbour_goes_on_computing(site):
    def allocate(mebibytes):
        return site.client.submit([sys.executable, "-c", ALLOCATE, str(mebibytes)], device=0, gpu_mem="2GiB")

    modest = allocate(256)
    until(modest.logs)
    assert allocate(2560).wait(60).reason == "gpu-memory"
    Path("end").touch()
    assert modest.wait(60).state == "succeeded"
