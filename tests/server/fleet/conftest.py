import pytest

from tests.support.fleet import Fleet


@pytest.fixture(scope="module")
def lab_of_module(tmp_path_factory):
    fleet = Fleet(tmp_path_factory.mktemp("lab"))
    try:
        fleet.server("--site-resource", "licence=1")
        fleet.a = fleet.worker("a", "--label", "zone=east", cpu=2, TMPDIR=str(fleet.folder))
        fleet.b = fleet.worker("b", "--label", "zone=west", "--gpu-ids", "0", "--gpu-mem", "80GiB", cpu=2)
        yield fleet
    finally:
        fleet.close()


@pytest.fixture
def lab(lab_of_module):
    """A server and the workers a and b, for tests that leave them as they found them."""
    yield lab_of_module
    client = lab_of_module.leader.client
    client.wait([job.cancel() for job in client.jobs()])
