import platform
from contextlib import closing

import pytest

from tests.support.requirements import lacking, root
from tests.vm import image
from tests.vm.machine import Machine


@pytest.fixture(scope="session")
def machine(tmp_path_factory):
    """One machine serves every test, since a boot is slow."""
    root("build a Debian system")
    if platform.machine() != "x86_64":
        lacking("the Debian system is set up by running its own x86-64 programs")
    image.build(folder := tmp_path_factory.mktemp("vm"))
    with closing(Machine(folder)) as machine:
        machine.boot()
        yield machine
    (folder / "disk").unlink()
