import pytest

from tests.support.fleet import Fleet
from tests.support.slurm import Slurm


@pytest.fixture(scope="session")
def slurm():
    cluster = Slurm()
    yield cluster
    cluster.close()


@pytest.fixture(scope="session")
def twins_of_session(tmp_path_factory):
    fleet = Fleet(tmp_path_factory.mktemp("twins"))
    try:
        fleet.server("--site-resource", "matlab=2")
        size = ("--mem", "4GiB", "--gpu-ids", "0,1", "--label", "gpu_model=NVIDIA A100-SXM4-80GB")
        for number in (1, 2):
            own = ("--address", f"127.0.0.{number}", "--label", f"rack{number}=yes")
            fleet.worker(f"node{number}", *size, *own, cpu=4)
        yield fleet.leader
    finally:
        fleet.close()


@pytest.fixture
def twins(twins_of_session):
    """A site whose two workers are like the nodes of the tests' Slurm."""
    yield twins_of_session
    client = twins_of_session.client
    client.wait([job.cancel() for job in client.jobs()])
