from contextlib import closing

import pytest

from tests.support.fleet import Fleet
from tests.support.namespaces import Accounts, Namespace
from tests.support.requirements import program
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


@pytest.fixture
def member(way):
    """Ada's own account and a folder that all can use, at a site whose worker runs her jobs in that `way`."""
    program("bwrap")
    with closing(Accounts()) as accounts, closing(Fleet(accounts.folder)) as fleet:
        fleet.server()
        owner = "root" if way == "root" else "svc"
        worker, ada = (fleet.home(f"{name}/state", accounts.prefix(name)) for name in (owner, "ada"))
        fleet.worker("w", *["--shared"] * (way == "shared"), cpu=2, site=worker)
        ada.dibs("login", fleet.token("user", "ada"))
        if way == "attached":
            ada.dibs("worker", "attach")
        yield ada, accounts.common


@pytest.fixture(scope="module")
def apart(tmp_path_factory):
    """Three workers with names of their own, in a network that leads nowhere: mpirun listens everywhere."""
    network, fleet = Namespace("--net"), Fleet(tmp_path_factory.mktemp("apart"))
    try:
        network.run(program("ip"), "link", "set", "lo", "up")
        # Open MPI 5 refuses an interface that is marked as loopback. This one leads nowhere either.
        network.run(program("ip"), "link", "add", "own", "up", "type", "bridge")
        network.run(program("ip"), "address", "add", "10.77.0.1/32", "dev", "own")
        leader = fleet.server(prefix=network.prefix)
        (hosts := fleet.folder / "hosts").write_text(
            "127.0.0.1 localhost node1\n127.0.0.2 node2\n127.0.0.3 node3\n"
        )
        for number in (1, 2, 3):
            naming = f'hostname node{number} && mount --bind {hosts} /etc/hosts && exec "$@"'
            prefix = (*network.prefix, "unshare", "--uts", "--mount", "sh", "-c", naming, "-")
            own = "--address", f"127.0.0.{number}", "--gpu-ids", number
            fleet.worker(f"node{number}", *own, cpu=2, prefix=prefix)
        yield leader
    finally:
        fleet.close()
        network.close()
