"""AMD's GPUs are described and measured through the kernel's files, and jobs get only those granted."""

import os

import pytest

from dibs.config.settings import Size
from dibs.model.protocol.worker_messages import Files, Start
from dibs.system import visible_gpus
from dibs.worker.containers import commands
from dibs.worker.containers.engines import Abilities
from dibs.worker.keeper.protocol import Launch
from dibs.worker.machine.gpus import inventory
from dibs.worker.machine.gpus.driver import LOST, Card, GpuProcess, GpuReading
from dibs.worker.machine.gpus.inventory import Gpus
from dibs.worker.users.accounts import Account
from tests.support.amdgpu import FakeAmdgpu
from tests.support.nvml import NOT_LOADED

GIB = 1 << 30


@pytest.fixture
def amdgpu(tmp_path, monkeypatch):
    monkeypatch.setattr(inventory, "_SHORTEST_PAUSE_MS", 0)
    return FakeAmdgpu(tmp_path / "amdgpu").use_here(monkeypatch)


def test_cards_are_described_and_measured(amdgpu):
    amdgpu.write(amdgpu.device(1), product_name="Instinct MI210", local_cpulist="2-3,8", gpu_busy_percent=80)
    amdgpu.use(1, 77, 3 * GIB)
    gpus, files = Gpus(Size(), None), (f"{amdgpu.folder}/dev/dri/renderD129",)
    assert gpus.cards["0"].model == "AMD gfx90a"
    near = frozenset({2, 3, 8})
    assert gpus.cards["1"] == Card("amd", 1, "GPU-000000000000ab01", "Instinct MI210", 64 * GIB, files, near)
    assert gpus.read() == {
        "0": GpuReading(0.0, 10 << 20, ()),
        "1": GpuReading(0.8, 10 << 20, (GpuProcess(77, 3 * GIB),)),
    }
    (amdgpu.device(0) / "gpu_busy_percent").unlink()
    assert gpus.read()["0"].utilisation is None


def test_faults_are_found_and_a_lost_card_keeps_its_id(amdgpu):
    amdgpu.add(unique_id=0)
    gpus = Gpus(Size(), None)
    amdgpu.write(amdgpu.device(1) / "ras", umc_err_count="ue: 1\nce: 4\nde: 0")
    amdgpu.unplug(0)
    readings = gpus.read()
    assert [one.fault for one in readings.values()] == [LOST.fault, "has uncorrectable memory errors", None]
    assert gpus.visible_devices(["2"]) == "1"


def test_the_graphics_of_a_processor_are_offered_only_if_they_are_named(tmp_path, monkeypatch, nvml):
    FakeAmdgpu(tmp_path / "amdgpu", 0).use_here(monkeypatch).add(mem=GIB // 2)
    assert Gpus(Size(), None).vendor == "nvidia"
    nvml.set(error=NOT_LOADED)
    assert Gpus(Size(gpu_ids=["0"]), None).read()["0"].fault == "has no working driver"
    nvml.set(error=0, cards=[])
    assert (Gpus(Size(), None).devices, Gpus(Size(gpu_ids=["0"]), None).vendor) == ((), "amd")


@pytest.mark.parametrize(
    ("cuda", "hip", "rocr", "listed"),
    [
        (None, None, None, None),
        (None, None, "2,3", "2,3"),
        (None, None, "", ""),
        ("0", "1", None, "1"),
        (None, "1", "2,3", "3"),
        ("2,3", None, "2,3", "2,3"),
    ],
)
def test_the_variables_of_the_command_that_starts_a_worker_are_combined(monkeypatch, cuda, hip, rocr, listed):
    values = dict(zip(visible_gpus.VARIABLES, (cuda, hip, rocr), strict=True))
    monkeypatch.setattr(os, "environ", {name: value for name, value in values.items() if value is not None})
    monkeypatch.setattr(os.path, "exists", lambda path: False)
    assert visible_gpus.listed() == listed


def test_a_container_gets_the_device_files_of_its_gpus():
    start = Start((1, 0, 1), (("cpu", 1000), ("gpu:1", 1)), [], "/", b"{}", {}, 0, 0, files=Files(image="i"))
    files = {"0": ("/dev/dri/renderD128",), "1": ("/dev/dri/renderD129",)}
    launch = Launch(start, "/w", engine="docker", gpu_vendor="amd", gpu_files=files)
    account, abilities = Account("ada", 1, 1, "/"), Abilities(*[False] * len(Abilities._fields))
    argv = commands.podman_or_docker(launch, [], {}, [], "name", account, abilities, None, 3).argv
    assert [word for word in argv if word.startswith(("--device", "--gpus"))] == [
        "--device=/dev/kfd",
        "--device=/dev/dri/renderD129",
    ]
    assert "--rocm" in commands.apptainer(launch, [], {}, []).argv


@pytest.mark.skipif(
    os.path.exists("/dev/nvidiactl"), reason="AMD's variables are ignored beside NVIDIA's driver"
)
def test_inherited_variables_do_not_defeat_the_grant(amdgpu, cold, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    cold.start(env=amdgpu.env | {"ROCR_VISIBLE_DEVICES": "GPU-000000000000ab01"})
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "0")
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "0")
    script = "env | grep -E '_VISIBLE_DEVICES|^GPU_DEVICE' | sort"
    with_gpu, without = cold.sh(script, gpu=1), cold.sh(script)
    assert with_gpu.wait().logs().split() == ["CUDA_VISIBLE_DEVICES=1", "GPU_DEVICE_ORDINAL=1"]
    assert without.wait().logs().split() == [f"{name}=" for name in visible_gpus.VARIABLES]
