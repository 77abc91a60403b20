"""Checks against a real NVIDIA GPU. Jobs use the CUDA driver through ctypes, so no framework is needed."""

import os
import subprocess
import sys
from pathlib import Path

import pynvml
import pytest

from tests.support.live_site import until

USE_THE_GPU = """
import ctypes, os, sys, time, uuid

cuda, count, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_void_p()
if cuda.cuInit(0) == 0:
    cuda.cuDeviceGetCount(ctypes.byref(count))
for device in range(count.value):
    name = ctypes.create_string_buffer(16)
    assert cuda.cuDeviceGetUuid(name, device) == 0
    assert cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), device) == 0
    print(f"GPU-{uuid.UUID(bytes=name.raw)}", flush=True)
while sys.argv[1:] and not os.path.exists(sys.argv[1]):
    time.sleep(0.05)
"""
USER = [sys.executable, "-c", USE_THE_GPU]


@pytest.fixture
def card(monkeypatch):
    """The first GPU's UUID, model and memory, as nvidia-smi gives them."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        pytest.skip(f"this machine has no NVIDIA GPU: {error}")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    query = ["nvidia-smi", "--id=0", "--query-gpu=uuid,name,memory.total", "--format=csv,noheader,nounits"]
    uuid, model, mebibytes = subprocess.check_output(query, text=True).strip().split(", ")
    return uuid, model, int(mebibytes) << 20


def test_the_gpu_is_detected_as_nvidia_smi_describes_it(card, cold):
    (worker,) = cold.start().json("worker", "ls")
    (device,) = worker["devices"]
    assert (device["model"], device["mem"], worker["status"]) == (*card[1:], None)
    assert "NVIDIA's driver has" in cold.dibs("doctor").stdout


@pytest.mark.parametrize("by_uuid", [False, True])
def test_cuda_sees_the_granted_gpu_and_no_other(card, cold, by_uuid):
    cold.start(env={"CUDA_VISIBLE_DEVICES": card[0] if by_uuid else "0"})
    assert cold.dibs("run", "--gpu", "1", "--", *USER).stdout.split() == [card[0]]
    assert cold.dibs("run", "--", *USER).stdout == ""


def test_two_jobs_share_a_gpu_by_its_memory_and_a_third_waits(card, cold):
    job = cold.start("--cpu", "4").client.submit([*USER, "done"], gpu_mem=card[2] * 2 // 5, array="1-3")
    until(lambda: len(job.refresh().info["attempts"]) == 2)
    assert job.info["tasks"]["queued"] == 1
    Path("done").touch()
    assert job.wait().state == "succeeded"


def test_use_outside_dibs_is_noticed_and_so_is_its_end(card, cold):
    cold.start()
    with subprocess.Popen([*USER, "done"], stdout=subprocess.PIPE, env=os.environ) as outsider:
        try:
            assert outsider.stdout.readline().decode().strip() == card[0]
            until(lambda: cold.client.workers()[0]["status"] == "GPU 0 in use outside dibs")
        finally:
            Path("done").touch()
    until(lambda: cold.client.workers()[0]["status"] is None)


def test_a_cancelled_job_has_left_the_gpu_by_the_time_it_ends(card, cold):
    job = cold.start().client.submit([*USER, "never"], gpu=1)
    until(lambda: card[0] in job.logs())
    handle = pynvml.nvmlDeviceGetHandleByUUID(card[0])
    assert pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
    job.cancel().wait()
    assert not pynvml.nvmlDeviceGetComputeRunningProcesses(handle)


def test_an_idle_interpreter_gives_up_the_gpu_to_the_next_job(card, cold):
    with cold.start().client.executor(gpu=1) as executor:
        executor.submit(exec, USE_THE_GPU.replace("sys.argv[1:]", "False"), {}).result()
        query = ["nvidia-smi", "--query-compute-apps=pid", "--format=csv,noheader"]
        assert cold.client.submit(query, gpu=1).wait().logs() == ""
