"""A worker offers the GPUs that it may use."""

import pytest

from dibs.config.settings import Size
from dibs.model.resources import Device
from dibs.system import site_sockets
from dibs.worker.machine import probes
from dibs.worker.machine.gpus import inventory
from dibs.worker.machine.gpus.inventory import Gpus
from tests.support.nvml import LOST, NO_PERMISSION, NOT_LOADED


@pytest.fixture
def gpus(nvml, monkeypatch):
    """Three GPUs, which are detected again at each reading."""
    monkeypatch.setattr(inventory, "_SHORTEST_PAUSE_MS", 0)
    nvml.add(1)
    return Gpus(Size(), None)


def faults(gpus):
    return {one: reading.fault for one, reading in gpus.read().items()}


def test_a_driver_that_loads_late_is_found(gpus, nvml):
    nvml.set(error=NOT_LOADED)
    detecting, named = Gpus(Size(), None), Gpus(Size(), "1")
    assert (faults(detecting), faults(named)) == ({}, {"1": "has no working driver"})
    nvml.set(error=0)
    assert (faults(detecting), faults(named)) == ({"0": None, "1": None, "2": None}, {"1": None})
    assert named.devices == (Device("1", 24 << 30, "Fake 24G"),)


@pytest.mark.parametrize("still_listed", [True, False])
def test_ids_stay_with_their_cards_while_one_is_lost(gpus, nvml, still_listed):
    cards, before = nvml.cards, gpus.devices
    cards[0].set(error=LOST) if still_listed else nvml.set(cards=cards[1:])
    assert faults(gpus) == faults(gpus) == {"0": "is lost", "1": None, "2": None}
    assert (gpus.devices, gpus.visible_devices(["1", "2"])) == (before, "GPU-11111111,GPU-22222222")
    nvml.set(cards=cards).cards[0].set(error=0)
    assert not any(faults(gpus).values()) and (gpus.devices, gpus.visible_devices(["1"])) == (before, "1")


def test_a_card_that_is_lost_from_the_start_does_not_spoil_the_labels(nvml):
    nvml.cards[0].set(error=LOST)
    labels = probes.labels(Gpus(Size(), None).devices, None, None)
    assert (labels["gpu_model"], labels["gpu_mem"]) == ("Fake 24G", "24GiB")


def test_a_card_that_is_split_later_gives_way_to_its_slices(gpus, nvml):
    nvml.cards[0].split()
    assert faults(gpus)["0"] == "is in MIG mode with no slices"
    slices = [one.uuid for one in nvml.cards[0].split(5, 10)]
    assert faults(gpus) == dict.fromkeys([*slices, "1", "2"])
    assert gpus.visible_devices(["1"]) == "GPU-11111111"
    for size, visible, ids in [(Size(gpu_ids=["0"]), None, slices), (Size(), slices[1], slices[1:])]:
        assert [device.id for device in Gpus(size, visible).devices] == ids


def test_cards_that_the_worker_may_not_open_are_not_counted(nvml):
    nvml.cards[0].set(error=NO_PERMISSION)
    assert Gpus(Size(), "0").uuids == Gpus(Size(), None).uuids == {"0": "GPU-11111111"}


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
    for offered, taken in [(set(), []), ({"0", "1"}, ["0", "1"]), (None, ["0", "1", "2"])]:
        monkeypatch.setattr(site_sockets, "offered_gpus", lambda offered=offered: offered)
        assert (len(personal.read()), len(declared.read())) == (3, 1)
        assert (personal.offered_elsewhere, declared.offered_elsewhere) == (taken, [])
