"""Follows the pages on reading output and on interactive work, with the commands read from the pages."""

import os
import re
import subprocess
import sys
from contextlib import closing
from pathlib import Path

from tests.support import manual
from tests.support.live_site import DIBS, until
from tests.support.terminal import Terminal

TIME = re.compile(r"\d{4}-\S+")


def prepare(page):
    """Saves the page's files, and returns the environment in which its commands run."""
    for name, text in re.findall(r"\sas\s`(\S+)`:\n\n```\w+\n(.*?)```", page.read_text(), re.DOTALL):
        Path(name).write_text(text)
    return os.environ | {"PATH": f"{Path(DIBS).parent}:{os.environ['PATH']}"}


def run(command, environment):
    return subprocess.run(
        command, shell=True, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ).stdout


def python_example(page, environment):
    code = re.search(r"## From Python\n.*?```python\n(.*?)```", page.read_text(), re.DOTALL)[1]
    return subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)


def test_reading_output(site):
    environment = prepare(page := manual.DOCS / "how-to/read-output.md")
    for command, shown in (steps := manual.sessions(page)):
        assert TIME.sub("TIME", run(command, environment)) == TIME.sub("TIME", shown), command
    assert len(steps) == 8
    assert python_example(page, environment) == "out of data\ngiving up\n" + steps[-2][1]


def test_pipes_pdb_and_a_detached_shell(site):
    environment = prepare(page := manual.DOCS / "how-to/work-interactively.md")
    (piped, shown), *sessions = manual.sessions(page)
    assert run(piped, environment) == shown and len(sessions) == 3
    with closing(Terminal(site)) as terminal:
        Path("prompt.sh").write_text("PS1='worker$ '")
        terminal.type("export SHELL=/bin/sh ENV=prompt.sh")
        for command, shown in sessions:
            terminal.type(f"clear; {command}; echo status $?")
            for line in shown.splitlines():
                if not (typed := re.fullmatch(r"(\(Pdb\)|worker\$) (.*)", line)):
                    terminal.expect(line)
                    continue
                until(lambda prompt=typed[1]: terminal.screen().rstrip().endswith(prompt))
                if typed[2] == "^]d":
                    terminal.tmux("send-keys", "C-]", "d")
                else:
                    terminal.type(typed[2])
                    terminal.expect(line)
            terminal.expect("status 0")
    assert site.client.job(4).info["time_s"] == 7200 and site.json("lease", "show", 3)["state"] == "released"
    assert python_example(page, environment).split() == ["2", "the", "loss", "is", "0.25"]
