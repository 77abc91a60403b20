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


@pytest.mark.soak
def test_the_sweep_pages_other_commands_run(site, monkeypatch):
    Path("sweep").mkdir()  # The page compresses every log, and the site's must stay as they are.
    monkeypatch.chdir("sweep")
    page = (manual.DOCS / "how-to/run-a-sweep.md").read_text()
    *submitting, following, retrying = re.findall(r"```sh\n(.*?)```", page, re.DOTALL)
    Path("samples.csv").write_text(re.findall(r"```csv\n(.*?)```", page, re.DOTALL)[0])
    for name, text in {"files.txt": "a b\n", "a b": "", "c.log": "", "align": "#!/bin/sh\necho $1\n"}.items():
        Path(name).write_text(text)
    Path("trial").write_text("#!/bin/sh\n[ $2 != 7 ] || { echo unlucky >&2; exit 1; }\n")
    for name in ("align", "trial"):
        Path(name).chmod(0o755)
    environment = os.environ | {"PATH": f"{Path(DIBS).parent}:{Path.cwd()}:{os.environ['PATH']}"}

    def run(text):
        return subprocess.run(["bash", "-c", text], env=environment, capture_output=True, text=True)

    jobs = site.client.wait(run("".join(submitting)).stdout.split())
    assert [job.state for job in jobs] == ["failed", "succeeded", "succeeded", "succeeded"]
    assert Path("a b.gz").exists() and Path("c.log.gz").exists()
    assert Path("brain.bam").read_text() == "data/b.fq\n"
    done = [run(line.replace(" 12", " 1")) for line in (following + retrying).splitlines()]
    assert [one.returncode for one in done] == [1, 0, 0, 0, 0, 0, 2, 2]
    assert [one.stdout for one in done[3:5]] == ["7\n", "unlucky\n"]
    assert done[5].stderr == "1 task will run again\n" and "with the reason memory" in done[7].stderr
