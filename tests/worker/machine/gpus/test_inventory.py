"""A worker offers the GPUs that it may use."""

import os

import pytest

from dibs.config.settings import Size
from dibs.system import site_sockets
from dibs.worker.machine.gpus.inventory import Gpus
from tests.support.live_site import until


def test_gpus_are_detected_and_one_in_use_outside_is_named_and_given_last(nvml, cold):
    nvml.cards[0].use(os.getpid())
    (worker,) = cold.start().json("worker", "ls")
    assert worker["total"]["gpu"] == 2 and worker["status"] == "GPU 0 in use outside dibs"
    assert (worker["devices"][1]["model"], worker["devices"][1]["mem"]) == ("Fake 24G", 24 << 30)
    assert cold.sh("echo $CUDA_VISIBLE_DEVICES", gpu_mem="12GiB").wait().logs() == "1\n"
    nvml.cards[0].leave(os.getpid())
    until(lambda: cold.client.workers()[0]["status"] is None)


@pytest.mark.parametrize("visible", ["4,5,6", "GPU-4444,GPU-5555,GPU-6666"])
def test_jobs_get_only_the_devices_that_the_worker_was_started_with(nvml, cold, visible):
    nvml.add(6)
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
    personal, declared = Gpus(Size(), "0,1,2", True), Gpus(Size(gpu_ids=["0"]), None, True)
    assert personal.foreign((), {}) == ()
    monkeypatch.setattr(site_sockets, "offered_gpus", lambda: {"0", "1"})
    assert (personal.foreign({"1"}, {}), declared.foreign((), {})) == (("0",), ())
    monkeypatch.setattr(site_sockets, "offered_gpus", lambda: None)
    assert personal.foreign((), {}) == ("0", "1", "2")
