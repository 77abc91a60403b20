import pytest

from tests.support.slurm import Slurm


@pytest.fixture(scope="session")
def slurm():
    cluster = Slurm()
    yield cluster
    cluster.close()
