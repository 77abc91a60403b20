"""A worker fences its GPUs only if a fenced process sees exactly its own. Landlock is real here."""

import os
from dataclasses import replace
from pathlib import Path

import pytest

from dibs.model.resources import AMD, NVIDIA
from dibs.worker.enforce import proof
from dibs.worker.machine.gpus.driver import Card
from tests.support import cuda


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    cuda.need_landlock()
    cuda.build_runtime(folder := tmp_path_factory.mktemp("cuda"))
    return folder


@pytest.fixture
def cards(runtime, tmp_path, monkeypatch):
    """A whole GPU, and another with two MIG slices."""
    files = {
        cuda.full_uuid(0): ["nvidia0"],
        cuda.full_uuid(1, "MIG"): ["nvidia1", "caps/1"],
        cuda.full_uuid(2, "MIG"): ["nvidia1", "caps/2"],
    }
    files = {uuid: [f"{tmp_path}/{name}" for name in names] for uuid, names in files.items()}
    (tmp_path / "caps").mkdir()
    for path in set().union(*files.values()):
        Path(path).touch()
    for name, value in (cuda.runtime_variables(files) | {"LD_LIBRARY_PATH": str(runtime)}).items():
        monkeypatch.setenv(name, value)
    return [Card(NVIDIA, n, uuid, device_files=tuple(its)) for n, (uuid, its) in enumerate(files.items())]


def prove(cards, offered=1):
    proof.prove_fence(cards, {str(card.index): card for card in cards[:offered]})


def test_each_gpu_and_slice_is_proven_and_a_slice_keeps_the_file_of_its_gpu(cards, tmp_path):
    prove(cards, offered=3)
    assert proof.hidden_files(cards, cards[1:2]) == (f"{tmp_path}/caps/2", f"{tmp_path}/nvidia0")


@pytest.mark.parametrize(
    ("driver", "why"),
    [("strict", "fenced to GPU 0 saw 0 GPUs"), ("blind", "fenced to no GPU saw 3 GPUs")],
)
def test_a_driver_that_does_not_follow_the_fence_is_found_out(cards, monkeypatch, driver, why):
    monkeypatch.setenv("FAKE_DRIVER", driver)
    with pytest.raises(proof.NotProvenError, match=why):
        prove(cards)


@pytest.mark.soak
def test_a_device_file_that_belongs_to_another_gpu_is_found_out(cards):
    with pytest.raises(proof.NotProvenError, match="fenced to GPU 0 saw another GPU"):
        prove([replace(cards[0], uuid=cuda.full_uuid(7)), *cards[1:]])


@pytest.mark.soak
def test_nothing_is_proven_by_gpus_that_do_not_work_without_a_fence(cards, monkeypatch):
    with pytest.raises(proof.NotProvenError, match="does not name the device file of GPU 0"):
        prove([replace(cards[0], device_files=None)])
    with pytest.raises(proof.NotProvenError, match="no fence cannot open /nowhere"):
        prove([replace(cards[0], device_files=("/nowhere",))])
    monkeypatch.delenv("FAKE_GPUS")
    with pytest.raises(proof.NotProvenError, match="no fence sees no GPU"):
        prove(cards)


@pytest.mark.soak
def test_gpus_from_amd_are_proven_through_hip(cards, runtime, tmp_path, monkeypatch):
    cards = [replace(card, vendor=AMD) for card in cards]
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    with pytest.raises(proof.NotProvenError, match="is not installed"):
        prove(cards)
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/libamdhip64.so").symlink_to(runtime / "libcuda.so.1")
    prove(cards)
    monkeypatch.setenv("FAKE_DRIVER", "strict")
    with pytest.raises(proof.NotProvenError, match="saw 0 GPUs"):
        prove(cards)


@pytest.mark.soak
def test_a_trial_that_hangs_in_the_driver_is_given_up(cards, tmp_path, monkeypatch):
    os.mkfifo(tmp_path / "hangs")
    monkeypatch.setattr(proof, "_PATIENCE_S", 1)
    with pytest.raises(proof.NotProvenError, match="took over 1 s"):
        prove([replace(cards[0], device_files=(f"{tmp_path}/hangs",))])
