"""What a worker says that it enforces, and what it then asks of its keepers."""

import asyncio
import shutil
from types import SimpleNamespace

import pytest

from dibs.model.protocol.worker_messages import Start
from dibs.model.resources import AMD, Device
from dibs.system.home import Home
from dibs.worker.enforce import proof
from dibs.worker.enforce.enforcer import Enforcer
from dibs.worker.keeper.confinement import cgroup
from dibs.worker.keeper.protocol import Confinement, Launch
from dibs.worker.machine.gpus.driver import Card, GpuReading

CARDS = [Card(AMD, n, mem_bytes=16 << 30, device_files=(f"/dev/dri/renderD{128 + n}",)) for n in range(3)]


@pytest.fixture
def examined(tmp_path, monkeypatch):
    """Every fence is proven, and systemd delegates two controllers of the three."""
    monkeypatch.setattr(proof, "prove_fence", lambda every, offered: None)
    monkeypatch.setattr(proof, "delegated_controllers", lambda: ["memory", "pids"])

    def examine(detected, ids):
        cards = {str(card.index): card for card in detected if str(card.index) in ids}
        devices = [Device(one, cards[one].mem_bytes if one in cards else None) for one in ids]
        enforcer = Enforcer(
            Home(tmp_path), SimpleNamespace(detected=detected, cards=cards, devices=devices), 2000
        )
        asyncio.run(enforcer.examine({one: GpuReading(processes=()) for one in cards}))
        return enforcer

    return examine


def confinement(enforcer, *grant):
    enforcer.confine(launch := Launch(Start((1, 0, 1), grant, ["true"], "/", b"{}", {}, 0, 0), "/"))
    return launch.confinement


def test_amds_gpus_are_numbered_again_behind_a_fence_which_also_hides_those_not_offered(examined):
    enforcer = examined(CARDS, ["1", "2"])
    found = confinement(enforcer, ("cpu", 1000), ("gpu:2", 1))
    assert found.hidden_files == ("/dev/dri/renderD128", "/dev/dri/renderD129")
    assert set(found.variables.values()) == {"0"} and found.cgroup
    assert [name for name, why_not in enforcer.findings.items() if why_not] == ["cgroup-cpu"]
    assert confinement(enforcer) is None, "the step that pulls an image needs mounts and setuid programs"


def test_an_attached_user_who_gets_no_cgroup_is_named_if_the_others_get_one(examined, monkeypatch):
    lingering = {"ada": "run loginctl enable-linger ada"}
    assert examined([], []).findings_with(lingering)["cgroups for ada"] == lingering["ada"]
    monkeypatch.setattr(proof, "delegated_controllers", list)
    assert "cgroups for ada" not in examined([], []).findings_with(lingering)


def test_gpus_that_are_only_declared_are_neither_fenced_nor_measured(examined):
    enforcer = examined([], ["0"])
    assert enforcer.findings["gpu-access"] == "no driver knows GPU 0" and enforcer.findings["gpu-memory"]
    assert confinement(enforcer, ("cpu", 1000), ("gpu:0", 1000)) == Confinement((), {}, True)


def test_a_processors_own_graphics_get_no_fence(examined):
    enforcer = examined([Card(AMD, 0, mem_bytes=512 << 20, device_files=("/dev/dri/renderD128",))], [])
    assert "gpu-access" not in enforcer.findings
    assert confinement(enforcer, ("cpu", 1000)).hidden_files == ()


def test_no_test_gets_a_cgroup_from_the_systemd_of_this_machine(monkeypatch):
    assert shutil.which("busctl").endswith("tests/support/bin/busctl")
    monkeypatch.setattr(cgroup, "check_systemd", lambda: None)
    with pytest.raises(cgroup.NotDelegatedError, match="only the virtual machine's tests may ask"):
        cgroup.Scope()
