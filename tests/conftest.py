import gc
import os
import subprocess

import pytest
from hypothesis import settings

from tests.support.fleet import Fleet
from tests.support.live_site import LiveSite
from tests.support.postgres import Postgres
from tests.support.requirements import mount_tmpfs

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=150, database=None)
settings.load_profile("seeded")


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
