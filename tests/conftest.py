import ctypes
import gc
import os
import subprocess
import tempfile
import uuid
from pathlib import Path

import pynvml
import pytest
from hypothesis import settings

from tests.support.fleet import Fleet
from tests.support.live_site import LiveSite
from tests.support.nvml import FakeNvml
from tests.support.postgres import Postgres
from tests.support.requirements import mount_tmpfs
from tests.support.tiers import LEFT_OUT, TIER, is_heavy, is_ours

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=150, database=None)
settings.load_profile("seeded")

MOST_CPU_S_IN_CHECK = 5
collect_ignore = ["vm"]  # They are collected only if they are named, as by `make test-vm`.


def pytest_configure():
    if TIER not in LEFT_OUT:
        raise pytest.UsageError(f"DIBS_TIER must be check, test or soak, not {TIER!r}")
    os.environ["PATH"] = f"{Path(__file__).parent / 'support/bin'}:{os.environ['PATH']}"


def mark_by_needs(item):
    """The tests that share a fixture which is slow to build run in one process, so that it is built once."""
    fixtures = [
        fixture
        for name, overrides in item._fixtureinfo.name2fixturedefs.items()
        for fixture in overrides[-1:]
        if is_ours(fixture.func) and name != "shared_site"
    ]
    heavy = [fixture for fixture in fixtures if is_heavy(fixture.func)]
    may_skip = item.get_closest_marker("skipif") or item.nodeid.startswith("tests/gpu/")
    if heavy or may_skip or is_heavy(item.function):
        item.add_marker("slow")
    if any(fixture.scope == "module" for fixture in heavy):
        item.add_marker(pytest.mark.xdist_group(item.module.__name__))
    elif lasting := [fixture.argname for fixture in heavy if fixture.scope == "session"]:
        item.add_marker(pytest.mark.xdist_group(max(lasting)))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    kept, left_out = [], []
    for item in items:
        mark_by_needs(item)
        (left_out if any(map(item.get_closest_marker, LEFT_OUT[TIER])) else kept).append(item)
    config.hook.pytest_deselected(items=left_out)
    items[:] = kept


@pytest.hookimpl(tryfirst=True)
def pytest_fixture_setup(fixturedef):
    """A site that outlasts one test must find neither the sites of other fixtures nor a real site."""
    if fixturedef.scope != "function" and is_ours(fixturedef.func):
        os.environ["DIBS_NAMESPACE"] = uuid.uuid4().hex


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """Keeps `make check` quick. It counts CPU time, which a busy machine hardly changes."""
    before = sum(os.times()[:4])
    result = yield
    used_s = sum(os.times()[:4]) - before
    if TIER == "check" and used_s > MOST_CPU_S_IN_CHECK:
        pytest.fail(f"it took {used_s:.1f} s of CPU time; make it smaller with by_tier, or mark it slow")
    return result


def pytest_collection_finish():
    """Or the seeded tests spend much of their time searching the tools' modules for garbage."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    """No test can reach a real site, or see the machine's GPUs."""
    for name in [
        name for name in os.environ if name.startswith(("DIBS_", "OTEL_")) and name != "DIBS_TRACES"
    ]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("DIBS_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("DIBS_NAMESPACE", uuid.uuid4().hex)  # So that it does not find the `shared` site.
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def cold(tmp_path):
    """A home in which no server has started."""
    site = LiveSite(tmp_path / "home")
    yield site
    site.close()


@pytest.fixture
def site(cold):
    """A running site with two CPUs."""
    return cold.start("--cpu", "2")


@pytest.fixture(scope="session")
def shared_site(tmp_path_factory):
    site = LiveSite(tmp_path_factory.mktemp("shared") / "home")
    yield site.start("--cpu", "8", "--mem", "16GiB", "--gpu-ids", "0,1", "--resource", "licence=1")
    site.close()


@pytest.fixture
def shared(shared_site):
    """A running site for tests that leave it as they found it, and so need not wait for their own."""
    yield shared_site
    shared_site.client.wait([job.cancel() for job in shared_site.client.jobs()])


@pytest.fixture
def nvml(tmp_path, monkeypatch):
    """A stand-in for NVIDIA's driver with two GPUs, which this process and those that it starts use."""
    driver = FakeNvml(tmp_path / "nvml")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(driver.folder))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setattr(pynvml, "nvmlLib", ctypes.CDLL(driver.library))
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    return driver


@pytest.fixture
def open_folder():
    """A folder that every account may use, unlike a test's own."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o777)
        yield Path(folder)


@pytest.fixture
def small_disk(tmp_path):
    mounted = []

    def mount(folder, size):
        mount_tmpfs(folder, size)
        mounted.append(folder)

    yield mount
    for folder in mounted:
        subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.fixture
def fleet(tmp_path):
    fleet = Fleet(tmp_path)
    yield fleet
    fleet.close()


@pytest.fixture(scope="session")
def postgres():
    server = Postgres()
    yield server
    server.close()
