import os
import shlex
import signal
from unittest.mock import patch

import pytest

from dibs.integrations.slurm.main import run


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
