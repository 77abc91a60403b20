"""What each attempt uses of a GPU, and how long it has been idle, from readings of the stand-in driver."""

import os

import pytest

from dibs.config.settings import Size
from dibs.model.protocol.samples import GpuSample
from dibs.worker.machine.gpus.inventory import Gpus
from dibs.worker.stats.gpu_activity import GpuActivity
from tests.support.nvml import ENCODING, NOT_SUPPORTED

GIB = 2**30
ADA, BOB = (1, 0, 1), (2, 0, 1)
ADAS, BOBS, HIDDEN = os.getpid(), os.getppid(), 2**22 + 1


class Watched:
    """The first GPU, which two attempts share."""

    def __init__(self):
        self.gpus, self.now = Gpus(Size(), None), 10**6
        self.id = self.gpus.devices[0].id
        self.activity = GpuActivity(self.id)

    def read(self, times=1, after_ms=2000):
        for _ in range(times):
            self.now += after_ms
            self.activity.update(self.gpus.read()[self.id], [ADA, BOB], {ADAS: ADA, BOBS: BOB}, self.now)
        return self.activity.of_card().total

    def idle_ms(self):
        return [self.activity.of_sharer(key).idle_ms for key in (ADA, BOB)]


def test_work_between_two_readings_and_every_doubt_end_a_time_of_idleness(nvml):
    card, gpu = nvml.cards[0], Watched()
    assert gpu.read(3) == GpuSample("0", 0.0, 0, 4000)
    for work in (card.burst, lambda: card.burst(ENCODING), lambda: card.set(used=GIB)):
        work()
        assert (gpu.read().idle_ms, gpu.idle_ms()) == (0, [0, 0])
        assert gpu.read(5).idle_ms >= 2000
    assert gpu.read(after_ms=60_000).idle_ms == 0
    card.set(utilisation=None)
    assert gpu.read(2) == GpuSample("0", None, GIB, None)


def test_a_mig_slice_is_never_known_to_be_idle(nvml):
    nvml.cards[0].split(10, 10)
    gpu = Watched()
    assert gpu.read(3) == GpuSample(gpu.id, None, 0, None)
    assert gpu.activity.of_sharer(ADA) == GpuSample(gpu.id, None, 0, None)


def test_an_attempt_is_idle_beside_a_busy_neighbour(nvml):
    nvml.cards[0].set(utilisation=0.7).use(ADAS, 2 * GIB).use(BOBS, 3 * GIB, utilisation=0.7)
    gpu = Watched()
    assert gpu.read(3) == GpuSample("0", 0.7, 5 * GIB, 0)
    assert gpu.activity.of_sharer(ADA) == GpuSample("0", 0.0, 2 * GIB, 4000)
    assert gpu.activity.of_sharer(BOB) == GpuSample("0", 0.7, 3 * GIB, 0)
    assert gpu.activity.of_card().outside_idle_ms == 4000


@pytest.mark.parametrize("cause", ["another pid namespace", "no samples by process", "no processes"])
def test_work_that_cannot_be_attributed_may_be_anyones(nvml, cause):
    card = nvml.cards[0].set(utilisation=0.7, used=GIB)
    if cause == "another pid namespace":
        card.use(HIDDEN, utilisation=0.7, kind="CH")
    elif cause == "no samples by process":
        card.set(errors={"nvmlDeviceGetProcessUtilization": NOT_SUPPORTED}).use(ADAS).use(BOBS)
    gpu = Watched()
    gpu.read(3)
    assert gpu.idle_ms() == [0, 0] and gpu.activity.of_sharer(ADA).utilisation is None
