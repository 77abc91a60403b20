"""What some tests need of the machine. Where it is missing they skip, except in CI."""

import os
import shutil
import subprocess

import pytest


def lacking(message):
    if os.environ.get("CI") == "true":
        pytest.fail(message)
    pytest.skip(message)


def program(name):
    """The path of a program that `tests/install-programs` installs."""
    return shutil.which(name) or lacking(f"{name} is missing; install it with: sudo tests/install-programs")


def mount_tmpfs(folder, size):
    folder.mkdir(exist_ok=True)
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", folder], check=False
    ).returncode:
        lacking("a small disk to fill can only be mounted by root")
