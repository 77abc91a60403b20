"""Installations of dibs that begin as a released version, and can be upgraded in place to this checkout."""

import compileall
import io
import subprocess
import tarfile
from pathlib import Path

import dibs
from tests.support.requirements import lacking, program

RELEASED = {"0.1.0": "12d53690e4fa352c592b38cc62b6aa0296ebdaf0"}
_SOURCE = Path(dibs.__file__).parent.parent


def unpack(version, folder):
    """Gives the folder from which that version can be imported."""
    command = [program("git"), "-C", Path(__file__).parents[2], "archive", RELEASED[version], "src"]
    done = subprocess.run(command, capture_output=True, check=False)
    if done.returncode:
        lacking(f"this checkout lacks the history of dibs {version}")
    with tarfile.open(fileobj=io.BytesIO(done.stdout)) as tar:
        tar.extractall(folder, filter="data")
    compileall.compile_dir(folder, quiet=1)
    return Path(folder, "src")


class Installation:
    def __init__(self, path, source):
        self._path = Path(path).absolute()
        self._path.symlink_to(source)
        self.env = {"PYTHONPATH": str(self._path)}

    def upgrade(self):
        """As with pip, processes that are running find the new modules at the old path."""
        self._path.with_suffix(".new").symlink_to(_SOURCE)
        self._path.with_suffix(".new").replace(self._path)
