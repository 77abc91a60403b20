"""What some tests need of the machine. Where it is missing they skip, except in CI."""

import os
import shutil
import subprocess
import sys
from glob import glob

import pytest


def lacking(message):
    if os.environ.get("CI") == "true":
        pytest.fail(message)
    pytest.skip(message)


def program(name):
    """The path of a program that `tests/install-programs` installs."""
    folders = [
        os.environ["PATH"],
        os.path.dirname(sys.executable),
        "/usr/sbin",
        "/sbin",
        *sorted(glob("/usr/lib/postgresql/*/bin"))[-1:],
    ]
    found = shutil.which(name, path=":".join(folders))
    return found or lacking(f"{name} is missing; install it with: sudo tests/install-programs")


def root(doing):
    if os.geteuid():
        lacking(f"only root can {doing}")


def mount_tmpfs(folder, size):
    folder.mkdir(exist_ok=True)
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", folder], check=False
    ).returncode:
        lacking("a small disk to fill can only be mounted by root")
