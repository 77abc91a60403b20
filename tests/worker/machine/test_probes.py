"""A worker offers the CPUs, memory and GPUs that it may use."""

import os
from pathlib import Path

import pytest

from dibs.config.settings import Size
from dibs.worker.machine import gpus, probes
from dibs.worker.machine.gpus import Gpus
from tests.support.live_site import until

V1 = {
    "proc/cgroup": "4:cpu,cpuacct:/jobs/mine\n3:memory:/jobs/mine\n0::/\n",
    "proc/mountinfo": "1 0 0:1 / {0}/cpu rw - cgroup cgroup rw,cpu,cpuacct\n"
    "2 0 0:2 /jobs {0}/memory rw shared:1 - cgroup cgroup rw,memory\n",
    "cpu/cpu.cfs_quota_us": "-1\n",
    "cpu/cpu.cfs_period_us": "100000\n",
    "cpu/jobs/mine/cpu.cfs_quota_us": "200000\n",
    "cpu/jobs/mine/cpu.cfs_period_us": "100000\n",
    "memory/memory.limit_in_bytes": "9223372036854771712\n",
    "memory/mine/memory.limit_in_bytes": "268435456\n",
}
V2 = {
    "proc/cgroup": "0::/jobs/mine\n",
    "proc/mountinfo": "1 0 0:1 / {0}/unified rw - cgroup2 cgroup2 rw\n",
    "unified/jobs/cpu.max": "200000 100000\n",
    "unified/jobs/memory.max": "max\n",
    "unified/jobs/mine/cpu.max": "max 100000\n",
    "unified/jobs/mine/memory.max": "268435456\n",
}


@pytest.mark.parametrize("files", [V1, V2], ids=["v1", "v2"])
def test_a_worker_confined_by_a_cgroup_offers_what_it_may_use(files, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(64)))
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content.format(tmp_path))
    total = dict(probes.total(Size(), ".", "proc"))
    assert (total["cpu"], total["mem"]) == (2000, 256 << 20)


def test_a_worker_confined_by_affinity_offers_what_it_may_use(cold):
    cold.start(preexec_fn=lambda: os.sched_setaffinity(0, {min(os.sched_getaffinity(0))}))
    assert cold.client.workers()[0]["total"]["cpu"] == 1


FAKE_NVML = """
import os
from types import SimpleNamespace

class NVMLError(Exception): pass
def nvmlInit(): pass
def nvmlDeviceGetCount(): return 8
def nvmlDeviceGetHandleByIndex(index): return f"handle{index}"
def nvmlDeviceGetUUID(handle): return f"GPU-{handle[-1] * 8}"
def nvmlDeviceGetName(handle): return "Fake 24G"
def nvmlDeviceGetMemoryInfo(handle): return SimpleNamespace(total=24 << 30, used=400 << 20)
def nvmlDeviceGetComputeRunningProcesses(handle):
    return [1234] if os.path.exists(os.path.join(os.path.dirname(__file__), handle)) else []
"""


@pytest.fixture
def nvml(tmp_path, monkeypatch):
    Path("pynvml.py").write_text(FAKE_NVML)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")


def test_gpus_are_detected_and_one_in_use_outside_is_named_and_given_last(nvml, cold):
    Path("handle0").touch()
    (worker,) = cold.start().json("worker", "ls")
    assert worker["total"]["gpu"] == 8 and worker["status"] == "GPU 0 in use outside dibs"
    assert (worker["devices"][1]["model"], worker["devices"][1]["mem"]) == ("Fake 24G", 24 << 30)
    assert cold.sh("echo $CUDA_VISIBLE_DEVICES", gpu_mem="12GiB").wait().logs() == "1\n"
    Path("handle0").unlink()
    until(lambda: cold.client.workers()[0]["status"] is None)


@pytest.mark.parametrize("visible", ["4,5,6", "GPU-4444,GPU-5555,GPU-6666"])
def test_jobs_get_only_the_devices_that_the_worker_was_started_with(nvml, cold, visible):
    cold.start(env={"CUDA_VISIBLE_DEVICES": visible})
    cold.dibs("server", "stop")
    assert (
        cold.dibs("run", "--gpu", "1..8", "--shell", "echo $CUDA_VISIBLE_DEVICES").stdout.strip() == visible
    )


def test_declared_gpus_need_no_driver(cold):
    cold.start("--gpu-ids", "a,b", "--gpu-mem", "8GiB", "--cpu", "4")
    job = cold.sh("sleep 300", gpu_mem="5GiB", array="1-3")
    assert sorted(attempt["devices"] for attempt in job.refresh().info["attempts"]) == [["a"], ["b"]]


def test_a_personal_worker_gives_way_to_a_site_that_starts_later(monkeypatch):
    monkeypatch.setattr(gpus, "_detect", list)
    personal, declared = Gpus(Size(), "0,1,2", True), Gpus(Size(gpu_ids=["0"]), None, True)
    assert personal.foreign(()) == ()
    monkeypatch.setattr(gpus.site_sockets, "offered_gpus", lambda: {"0", "1"})
    assert (personal.foreign({"1"}), declared.foreign(())) == (("0",), ())
    monkeypatch.setattr(gpus.site_sockets, "offered_gpus", lambda: None)
    assert personal.foreign(()) == ("0", "1", "2")
