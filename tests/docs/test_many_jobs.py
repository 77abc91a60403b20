"""Runs the sessions of the pages on sweeps and on handling many jobs."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from tests.support import manual
from tests.support.live_site import DIBS


def comparable(text, site):
    """Returns the words of each line, without the durations and names that differ from run to run."""
    for name, shown in (
        (site.client.workers()[0]["name"], "atlas"),
        (site.client.job(1).info["user"], "ada"),
    ):
        text = re.sub(rf"\b{re.escape(name)}\b", shown, text)
    return [re.sub(r"\b([0-9.]+(ms|[dhms]))+\b", "D", line).split() for line in text.splitlines()]


@pytest.mark.parametrize("page", ["run-a-sweep.md", "handle-many-jobs.md"])
def test_the_commands_print_what_the_page_shows(site, page):
    Path("train").write_text("#!/bin/sh\n")
    Path("train").chmod(0o755)
    environment = os.environ | {"PATH": f"{Path(DIBS).parent}:{os.environ['PATH']}"}
    steps = manual.sessions(manual.DOCS / "how-to" / page)
    assert len(steps) > 5
    printed = [
        subprocess.check_output(command, shell=True, env=environment, stderr=subprocess.STDOUT, text=True)
        for command, _ in steps
    ]
    assert comparable("".join(printed), site) == comparable("".join(shown for _, shown in steps), site)
