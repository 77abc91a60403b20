"""Checks `dibs stats` and `idle_gpu_after` against a real NVIDIA GPU, which nothing else may be using."""

import sys
import time

import pynvml
import pytest

from tests.support.live_site import until

GIB = 2**30
# The kernel spins for about 10 ms. The arguments are the seconds of work and of rest.
WORK = r'''
import ctypes, sys, time

PTX = b"""
.version 6.0
.target sm_50
.address_size 64
.visible .entry spin() {
    .reg .u64 now, end;
    .reg .pred early;
    mov.u64 end, %clock64;
    add.u64 end, end, 20000000;
again:
    mov.u64 now, %clock64;
    setp.lt.u64 early, now, end;
    @early bra again;
    ret;
}
"""
cuda = ctypes.CDLL("libcuda.so.1")
context, module, kernel, block = (ctypes.c_void_p() for _ in range(4))
assert not cuda.cuInit(0) and not cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
assert not cuda.cuCtxSetCurrent(context) and not cuda.cuModuleLoadData(ctypes.byref(module), PTX)
assert not cuda.cuModuleGetFunction(ctypes.byref(kernel), module, b"spin")
assert not cuda.cuMemAlloc_v2(ctypes.byref(block), ctypes.c_size_t(1 << 30))
work_s, rest_s = map(float, sys.argv[1:])
while True:
    began = time.monotonic()
    while time.monotonic() - began < work_s:
        assert not cuda.cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, None, None, None)
        assert not cuda.cuCtxSynchronize()
    time.sleep(rest_s)
'''


@pytest.fixture
def site(cold, monkeypatch):
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        pytest.skip(f"this machine has no NVIDIA GPU: {error}")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    return cold.start("--cpu", "4", "--idle-gpu-after", "12s")


def submit(site, work_s, rest_s, gpu=1):
    return site.client.submit([sys.executable, "-c", WORK, str(work_s), str(rest_s)], gpu=gpu)


def gpu_of(job):
    return next((one["gpus"][0] for one in job.stats()), {})


def test_a_busy_job_shows_its_utilisation_and_memory(site):
    job = submit(site, 600, 0)
    until(lambda: (gpu_of(job).get("utilisation") or 0) > 0.8)
    assert GIB <= gpu_of(job)["mem"] < 3 * GIB


def test_a_job_that_only_holds_memory_is_ended_for_waiting_work(site):
    job = submit(site, 0, 600)
    until(lambda: (gpu_of(job).get("mem") or 0) >= GIB)
    assert site.client.submit(["true"], gpu=1).wait(90).state == "succeeded"
    assert job.wait().reason == "idle"


@pytest.mark.parametrize("gpu", [1, 0.5])
def test_bursts_of_a_twentieth_of_a_second_are_seen(site, gpu):
    job = submit(site, 0.05, 7, gpu)
    if gpu < 1:
        submit(site, 600, 0, gpu)
    site.client.submit(["true"], gpu=gpu)
    time.sleep(45)  # Nothing is to happen, in a time in which an idle job would have been ended.
    assert job.refresh().state == "running" and not job.logs(stderr=True)


def test_jobs_that_share_a_gpu_are_told_apart(site):
    """This needs the driver's process ids to be this machine's, so it fails in most containers."""
    busy, idle = submit(site, 600, 0, 0.5), submit(site, 0, 600, 0.5)
    until(lambda: (gpu_of(busy).get("utilisation") or 0) > 0.5 and gpu_of(idle).get("utilisation") == 0)
    until(lambda: GIB <= (gpu_of(idle)["mem"] or 0) < 2 * GIB)
    assert site.client.submit(["true"], gpu=0.5).wait(90).state == "succeeded"
    assert (idle.wait().reason, busy.refresh().state) == ("idle", "running")
