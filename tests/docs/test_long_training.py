"""Runs the commands of "Train for longer than the time limit", with seconds in place of its hours."""

import os
import re
import subprocess
from pathlib import Path

from tests.support.live_site import DIBS
from tests.support.manual import DOCS

PAGE = (DOCS / "how-to/long-training.md").read_text()
# The first attempt waits for its signal, and the second finishes at once, however slow the machine is.
STAND_INS = {
    "time.sleep(60)": "time.sleep(0.05 * (not resumed)); step = min(step, 600 if resumed else 7)",
    "warnings = []": "warnings, resumed = [], step > 0",
    "--time 4h --signal USR1@10m": "--cpu 0.1 --time 60s --signal USR1@57s",
    "--time 4h": "--cpu 0.1 --time 3s",
    "--mem 4GiB --mem-up-to 32GiB -- python train.py": "--cpu 0.1 --mem 64MiB --mem-up-to 1GiB -- python "
    "-c 'import time; data = b\"x\" * 80_000_000; time.sleep(1)'",
}


def adapted(text):
    for shown, here in STAND_INS.items():
        text = text.replace(shown, here)
    return text


def test_every_block_ends_in_a_job_that_succeeded_at_its_second_attempt(shared, tmp_path):
    (script,) = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    env, shells = os.environ | shared.env | {"PATH": f"{Path(DIBS).parent}:{os.environ['PATH']}"}, []
    for number, block in enumerate(re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)):
        (folder := tmp_path / f"block{number}").mkdir()
        (folder / "train.py").write_text(adapted(script))
        command = ["bash", "-ec", adapted(block) + "echo $id"]
        shells.append(subprocess.Popen(command, cwd=folder, env=env, stdout=subprocess.PIPE, text=True))
    printed = [shell.communicate(timeout=100)[0] for shell in shells]
    assert [shell.returncode for shell in shells] == [0] * 5
    jobs = [shared.client.job(text.split()[-1]) for text in printed]
    reasons = [[attempt["reason"] for attempt in job.info["attempts"]] for job in jobs]
    assert reasons == [[first, None] for first in ("timeout", "exit", "requeued", "timeout", "memory")]
    assert re.search(r"requeue on: +timeout\nrequeued: +1 time", printed[0])
    assert all(re.fullmatch("starting at step [1-8]\n", job.logs()) for job in jobs[:4])
    assert (tmp_path / "block3/checkpoints/step").read_text() == "600"
    assert jobs[3].info["attempts"][0]["folder"] is None
    assert jobs[4].info["attempts"][1]["granted"]["mem"] == 128 << 20
