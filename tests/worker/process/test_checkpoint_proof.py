"""A worker offers to pause jobs on GPUs only once it has moved a trial's GPU memory to RAM and back."""

import pytest

from dibs.config.settings import Size
from dibs.worker.machine.gpus.inventory import Gpus
from dibs.worker.process import checkpoint_proof
from tests.support.cuda_checkpoint import HANG, FakeCuda
from tests.support.tiers import soak_only


def trouble(size=None):
    gpus = Gpus(size or Size(), None)
    return checkpoint_proof.trouble(gpus, gpus.read())


def test_the_trial_goes_through_every_call_on_the_gpu_with_the_most_room(nvml):
    cuda = FakeCuda(nvml)
    nvml.cards[0].set(used=23 << 30)
    assert trouble() is None
    assert cuda.calls() == ["Lock", "Checkpoint", "Restore", "Unlock"]
    assert [file.name.split(".")[1] for file in nvml.folder.glob("memory.*")] == [nvml.cards[1].uuid]
    nvml.cards[1].set(used=23 << 30)
    assert "no GPU had room" in trouble()
    assert "only GPUs that NVIDIA's driver knows" in trouble(Size(gpu_ids=("mine",)))


@pytest.mark.parametrize(
    ("call", "words"),
    soak_only(
        *(
            (call, f"{call} failed with CUDA_ERROR_NOT_SUPPORTED")
            for call in ("cuInit", "Lock", "Checkpoint", "Restore", "Unlock")
        ),
        ("cuMemcpyDtoH_v2", "memory was not the same"),
    ),
)
def test_a_call_that_fails_is_named(nvml, call, words):
    FakeCuda(nvml).fail(call)
    assert words in trouble()


@pytest.mark.soak
def test_a_driver_that_is_missing_old_or_hung_is_named(nvml, monkeypatch):
    assert trouble() == "libcuda.so.1 is not installed"
    FakeCuda(nvml, "-DOLD_DRIVER")
    assert trouble() == "NVIDIA's driver lacks cuCheckpointProcessLock, which came with version 570"
    FakeCuda(nvml).fail("Checkpoint", HANG)
    monkeypatch.setattr(checkpoint_proof, "_PATIENCE_S", 2)
    assert trouble() == "its trial took over 2 s"
