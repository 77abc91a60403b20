"""Follows the tutorial on a real site, with the commands and files read from the page itself."""

import os
import pwd
import re
import socket
import subprocess
from pathlib import Path

import pytest

from tests.support import manual
from tests.support.live_site import DIBS

PAGE = manual.TUTORIAL.read_text()
VARYING = {
    r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d": "DATE",
    r"\b(\d[\d.]*(ms|s|m))+\b": "DURATION",
    r"(?<=used )[\d.]+MiB": "PEAK",
    r" +": " ",
}


def comparable(output):
    """Replaces what differs from one run to the next, including the widths of columns."""
    for pattern, replacement in VARYING.items():
        output = re.sub(pattern, replacement, output)
    return output


def follow(site, programs):
    """Runs every session of the page in the current folder, with `programs` first on the PATH."""
    for name, text in re.findall(r"\sas\s`(\S+)`:\n\n```\w+\n(.*?)```", PAGE, re.DOTALL):
        Path(name).write_text(text)
    names = {"ada": pwd.getpwuid(os.getuid()).pw_name, "atlas": socket.gethostname().partition(".")[0]}
    environment = os.environ | {"PATH": f"{programs}:{os.environ['PATH']}"}
    steps = manual.sessions(manual.TUTORIAL)
    assert len(steps) == PAGE.count("\n$ ") > 0
    for command, shown in steps:
        done = subprocess.run(
            command, shell=True, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        expected = re.sub(r"\b(ada|atlas)\b", lambda found: names[found[0]], shown)
        assert comparable(done.stdout) == comparable(expected), command
        assert done.returncode == (1 if command.startswith("dibs wait") and shown else 0), command
    assert site.processes("server") == []


def test_the_commands_print_what_the_tutorial_shows(cold):
    follow(cold, Path(DIBS).parent)


@pytest.mark.soak
def test_the_tutorial_works_with_the_dibs_that_it_installs(cold, tmp_path, monkeypatch):
    """Only `~` is redirected, so that pip still finds its settings in the real home."""
    (install,) = re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)
    script = install.replace("~/", f"{tmp_path}/") + "pwd; command -v dibs"
    printed = subprocess.check_output(["sh", "-ec", script], cwd=manual.ROOT, text=True)
    folder, dibs = map(Path, printed.splitlines()[-2:])
    assert dibs.is_relative_to(tmp_path)
    monkeypatch.chdir(folder)
    follow(cold, dibs.parent)
