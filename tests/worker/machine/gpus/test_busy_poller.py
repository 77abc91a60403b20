"""Bursts are caught on a GPU whose driver keeps no samples."""

import pytest

from dibs.config.settings import Size
from dibs.worker.machine.gpus.busy_poller import BusyPoller
from dibs.worker.machine.gpus.inventory import Gpus
from tests.support.amdgpu import FakeAmdgpu
from tests.support.live_site import until
from tests.support.nvml import NOT_SUPPORTED


@pytest.mark.parametrize("vendor", ["amd", "nvidia"])
def test_work_between_two_readings_is_seen(vendor, request, tmp_path, monkeypatch):
    if vendor == "amd":
        amdgpu = FakeAmdgpu(tmp_path / "amdgpu", 1).use_here(monkeypatch)
    else:
        card = request.getfixturevalue("nvml").cards[0].set(errors={"nvmlDeviceGetSamples": NOT_SUPPORTED})
    gpus, polls = Gpus(Size(), "0"), []

    def set_load(share):
        if vendor == "amd":
            amdgpu.write(amdgpu.device(0), gpu_busy_percent=round(100 * share))
        else:
            card.set(utilisation=share)

    def poll(one):
        polls.append(gpus.utilisation(one))
        return polls[-1]

    poller = BusyPoller(poll)
    request.addfinalizer(lambda: poller.complete({}))

    def worked():
        return poller.complete(gpus.read())["0"].worked

    assert worked() is True  # Nothing is known of the time before the first reading.
    until(lambda: worked() is False and polls)
    set_load(0.5)
    until(lambda: polls[-1] != 0)
    set_load(0)
    assert until(worked) and until(lambda: worked() is False)
