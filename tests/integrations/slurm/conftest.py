import os
import re
import shlex
import signal
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import pytest

from dibs.integrations.slurm.install import install
from dibs.integrations.slurm.main import COMMANDS, run
from tests.support.live_site import until
from tests.support.requirements import lacking


@pytest.fixture
def command(capsys):
    """Runs a line as one of Slurm's commands in this process, and returns what it printed."""

    def run_line(site, line, status=0, **env):
        name, *words = shlex.split(line)
        with patch.dict(os.environ, site.env | env):
            ended = run(name, words)
        out, err = capsys.readouterr()
        assert ended == status, (line, out, err)
        return err if status else out

    before = signal.getsignal(signal.SIGTERM)
    yield run_line
    signal.signal(signal.SIGTERM, before)


@pytest.fixture
def run_client():
    """Runs a Python program that uses a client of Slurm, with no change but PATH, and returns its lines."""

    def run_program(site, package, program, *arguments):
        if not find_spec(package):
            lacking(f"{package} is missing; install it with: pip install -r requirements-soak.txt")
        install("bin")
        Path("client.py").write_text(program)
        path = os.pathsep.join((os.path.abspath("bin"), os.path.dirname(sys.executable), os.environ["PATH"]))
        done = subprocess.run(
            [sys.executable, "client.py", *arguments],
            env=os.environ | site.env | {"PATH": path},
            capture_output=True,
            text=True,
            timeout=170,
        )
        assert done.returncode == 0, done.stderr
        # submitit only logs a command that failed.
        assert not re.search(rf"\b({'|'.join(COMMANDS)}): error", done.stderr), done.stderr
        until(lambda: not list(site.client.jobs()))
        return done.stdout.splitlines()

    return run_program
