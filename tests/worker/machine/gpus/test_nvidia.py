"""NVIDIA's GPUs are described and measured through the real nvidia-ml-py."""

import asyncio
import os
from pathlib import Path

import pytest

from dibs.config.settings import Size
from dibs.worker.machine.gpus import monitor, nvidia
from dibs.worker.machine.gpus.driver import Card, GpuProcess, GpuReading
from dibs.worker.machine.gpus.inventory import Gpus
from tests.support.nvml import HANG, LOST, NO_FUNCTION, NO_PERMISSION, NOT_FOUND, NOT_SUPPORTED, UNKNOWN

GIB = 1 << 30
MEASURING = ("nvmlDeviceGetUtilizationRates", "nvmlDeviceGetMemoryInfo")


def test_a_card_has_the_device_file_of_its_minor_number_and_the_cpus_near_it(nvml):
    nvml.cards[0].set(minor=3, cpus=[1, 5])
    nvml.cards[1].set(minor=None, name=os.fsdecode(b"\xf8\x95"))  # As on WSL with driver 555.
    assert Gpus(Size(), None).cards == {
        "0": Card("nvidia", 0, "GPU-00000000", "Fake 24G", 24 * GIB, ("/dev/nvidia3",), frozenset({1, 5})),
        "1": Card("nvidia", 1, "GPU-11111111", None, 24 * GIB),
    }


def test_nvlink_is_nearer_than_any_path_over_pcie(nvml):
    first, second, third = nvml.add(1).cards
    first.connect(second, 50, nvlink=True).connect(third, 10)
    second.connect(third, 50)
    gpus = Gpus(Size(), None)
    distances = [{"1": 1, "2": 60}, {"0": 1, "2": 100}, {"0": 60, "1": 100}]
    assert [dict(device.distances) for device in gpus.devices] == distances
    assert not any(device.distances for device in Gpus(Size(), "0,2").devices)
    third.set(error=LOST)
    assert [gpus.read()["2"].fault for _ in range(2)] == ["is lost"] * 2
    assert [dict(device.distances) for device in gpus.devices] == distances


def test_a_reading_has_the_use_of_the_card_and_of_each_process(nvml):
    me, parent = os.getpid(), os.getppid()
    card = nvml.cards[0].set(utilisation=0.75).use(me, 2 * GIB, 0.5, "CG").use(parent, None, kind="G")
    gpus = Gpus(Size(), None)
    processes = (GpuProcess(me, 2 * GIB, 0.5), GpuProcess(parent, None, 0.0, graphics_only=True))
    assert gpus.read() == {
        "0": GpuReading(0.75, 2 * GIB, processes, worked=True, worked_pids={me}),
        "1": GpuReading(0.0, 0, (), worked=False, worked_pids=set()),
    }
    nvml.cards[1].use(me, kind="M")
    assert gpus.read()["1"].processes == (GpuProcess(me, GIB, 0.0),)
    card.set(errors={"nvmlDeviceGetComputeRunningProcesses_v3": NO_FUNCTION}, utilisation=None)
    assert gpus.read()["0"] == GpuReading(None, 2 * GIB, None)


def test_a_small_program_that_both_draws_and_computes_is_taken_for_part_of_a_desktop(nvml):
    nvml.cards[0].use(os.getpid(), 200 << 20, kind="CG").use(os.getppid(), 200 << 20, kind="C")
    assert [one.graphics_only for one in Gpus(Size(), None).read()["0"].processes] == [True, False]


def test_a_driver_that_has_never_given_a_sample_does_not_vouch_for_idleness(nvml):
    nvml.cards[0].set(errors={"nvmlDeviceGetSamples": NOT_FOUND})
    gpus = Gpus(Size(), None)
    assert [one.worked for one in gpus.read().values()] == [None, False]
    nvml.cards[1].set(errors={"nvmlDeviceGetSamples": NOT_FOUND})
    assert gpus.read()["1"].worked is False


@pytest.mark.parametrize(
    ("state", "fault"),
    [
        ({"error": LOST}, "is lost"),
        ({"errors": dict.fromkeys(MEASURING, UNKNOWN)}, "answers only with errors"),
        ({"errors": dict.fromkeys(MEASURING, NOT_SUPPORTED)}, None),
        ({"uncorrected": 1}, "has uncorrectable memory errors"),
        ({"remap_failed": 1}, "has bad memory that it could not remap"),
        ({"corrected": 900, "uncorrected_ever": 2}, None),
        ({"errors": {"nvmlDeviceGetTotalEccErrors": NOT_SUPPORTED}}, None),
        ({"errors": {"nvmlDeviceGetRemappedRows": NO_PERMISSION}}, None),
    ],
)
def test_a_fault_is_found_whether_it_came_before_the_worker_started_or_after(nvml, state, fault):
    before = Gpus(Size(), None)
    nvml.cards[0].set(**state)
    for gpus in (before, Gpus(Size(), None)):
        assert {one: reading.fault for one, reading in gpus.read().items()} == {"0": fault, "1": None}


def test_the_slices_of_a_card_are_offered_in_its_place(nvml, monkeypatch):
    Path("minors").write_text("config 1\ngpu0/gi2/access 21\ngpu0/gi2/ci0/access 22\ngpu1/gi2/access 156\n")
    monkeypatch.setattr(nvidia, "MIG_MINORS", "minors")
    small, large = nvml.cards[0].split(5, 10)
    large.use(os.getpid())
    gpus = Gpus(Size(), None)
    sizes = {device.id: device.mem_bytes >> 30 for device in gpus.devices}
    assert sizes == {small.uuid: 5, large.uuid: 10, "1": 24}
    capabilities = ("/dev/nvidia-caps/nvidia-cap21", "/dev/nvidia-caps/nvidia-cap22")
    assert gpus.cards[large.uuid].device_files == ("/dev/nvidia0", *capabilities)
    assert gpus.read()[large.uuid] == GpuReading(None, GIB, (GpuProcess(os.getpid(), GIB),))


def test_values_are_unknown_while_the_driver_hangs(nvml, monkeypatch):
    watcher, seen = monitor.GpuMonitor(Gpus(Size(), "0")), []
    watcher.subscribe(lambda readings: seen.append(readings["0"].utilisation))

    async def hang_and_recover():
        await watcher.refresh()
        nvml.cards[0].set(error=HANG)
        with monkeypatch.context() as patch:
            patch.setattr(monitor, "_PATIENCE_S", 0.05)
            await watcher.refresh()
            await watcher.refresh()
        nvml.cards[0].set(error=0, utilisation=0.5)
        await watcher.refresh()

    asyncio.run(hang_and_recover())
    assert (seen[:3], seen[-1]) == ([0.0, None, None], 0.5)


def test_a_job_on_a_real_site_gets_the_gpus_that_nvlink_joins(nvml, cold):
    first, second, third = nvml.add(1).cards
    first.connect(second, 10).connect(third, 50, nvlink=True)
    second.connect(third, 50)
    printed = cold.start("--cpu", "2").dibs("run", "--gpu", "2", "--", "printenv", "CUDA_VISIBLE_DEVICES")
    assert printed.stdout.split() == ["0,2"]
