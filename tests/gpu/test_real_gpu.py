"""Checks against a real NVIDIA GPU. Jobs use the CUDA driver through ctypes, so no framework is needed."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pynvml
import pytest

from dibs.config.settings import Size
from dibs.system.home import account_name
from dibs.worker.machine.gpus.inventory import Gpus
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
    if Gpus(Size(), "0").detected[0].mig_mode:
        pytest.skip("the first GPU is split by MIG")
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
    share = f"{card[2] * 2 // 5}B"
    job = cold.start("--cpu", "4").client.submit([*USER, "done"], gpu_mem=share, array="1-3")
    until(lambda: len(job.refresh().info["attempts"]) == 2)
    assert job.info["tasks"]["queued"] == 1
    Path("done").touch()
    assert job.wait().state == "succeeded"


def test_use_outside_dibs_is_noticed_and_so_is_its_end(card, cold):
    cold.start()
    with subprocess.Popen([*USER, "done"], stdout=subprocess.PIPE, env=os.environ) as outsider:
        try:
            assert outsider.stdout.readline().decode().strip() == card[0]
            (named,) = until(lambda: cold.client.workers()[0]["devices"][0]["outsiders"])
            # In a container, the driver may give the host's pid, whose account is unknown.
            assert (named["pid"], named["account"]) == (outsider.pid, account_name()) or not named["account"]
        finally:
            Path("done").touch()
    until(lambda: cold.client.workers()[0]["status"] is None)


def test_a_reading_agrees_with_nvidia_smi(card):
    gpus = Gpus(Size(), "0")
    with subprocess.Popen([*USER, "done"], stdout=subprocess.PIPE) as user:
        try:
            user.stdout.readline()
            reading = gpus.read()["0"]
            query = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
            used_bytes = int(subprocess.check_output(query)) << 20
        finally:
            Path("done").touch()
    assert reading.fault is None and 0 <= reading.utilisation <= 1
    assert reading.mem_used_bytes == pytest.approx(used_bytes, abs=16 << 20)
    (process,) = [one for one in reading.processes if not one.graphics_only]
    assert 0 < process.mem_bytes <= used_bytes + (1 << 20) and process.utilisation is not None
    assert all(Path(file).is_char_device() for file in gpus.cards["0"].device_files)
    assert gpus.cards["0"].near_cpus


def test_another_accounts_process_keeps_the_gpu_from_a_job(card, cold):
    if os.getuid():
        pytest.skip("only root can start a process under another account")
    cold.start()
    command = ["/usr/bin/python3", "-c", USE_THE_GPU, "/never"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, user="nobody", cwd="/") as outsider:
        try:
            until(lambda: cold.client.workers()[0]["devices"][0]["outsiders"])
            job = cold.client.submit(USER, gpu=1)
            assert "in use outside dibs by" in cold.dibs("why", job.id).stdout
        finally:
            outsider.kill()
    assert job.wait().logs().split() == [card[0]]


def test_each_mig_slice_is_a_device_that_a_job_can_use(cold, monkeypatch):
    listed = subprocess.getoutput("nvidia-smi -L")
    if not (slices := re.findall(r"UUID: (MIG-[^)]+)", listed)):
        pytest.skip("this machine has no MIG slice")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    ids = [device["id"] for device in cold.start().client.workers()[0]["devices"]]
    assert [one for one in ids if one.startswith("MIG-")] == slices
    assert len(cold.client.submit(USER, device=slices[-1]).wait().logs().split()) == 1


def test_a_cancelled_job_has_left_the_gpu_by_the_time_it_ends(card, cold):
    job = cold.start().client.submit([*USER, "never"], gpu=1)
    until(lambda: card[0] in job.logs())
    handle = pynvml.nvmlDeviceGetHandleByIndex(0)
    assert pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
    job.cancel().wait()
    assert not pynvml.nvmlDeviceGetComputeRunningProcesses(handle)


def test_an_idle_interpreter_gives_up_the_gpu_to_the_next_job(card, cold):
    with cold.start().client.executor(gpu=1) as executor:
        executor.submit(exec, USE_THE_GPU.replace("sys.argv[1:]", "False"), {}).result()
        query = ["nvidia-smi", "--id=0", "--query-compute-apps=pid", "--format=csv,noheader"]
        assert cold.client.submit(query, gpu=1).wait().logs() == ""
