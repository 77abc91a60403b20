"""Follows "Set up a lab" on three homes and a member's, with the commands read from the page itself."""

import csv
import json
import os
import re
import subprocess
from datetime import date, timedelta
from pathlib import Path

from tests.support.fleet import Fleet
from tests.support.live_site import DIBS, until
from tests.support.manual import DOCS
from tests.support.requirements import program

BLOCKS = re.findall(r"```sh\n# On (.+)\n([^`]+)```", (DOCS / "how-to/set-up-a-lab.md").read_text())
# What the test's machine lacks: an address of each machine's own, the GPUs, and a date in that March.
STAND_INS = {
    "0.0.0.0:7420": "127.0.0.1:0",
    "--shared": "--shared --name {machine} --cpu 8 --gpu-ids 0,1,2,3",
    "2027-03-01": str(date.today() - timedelta(1)),
    "2027-04-01": str(date.today() + timedelta(2)),
}


def follow(homes):
    """Runs the page's commands, and returns what each printed."""
    printed, token = {}, None
    for machine, block in BLOCKS:
        for command in block.splitlines():
            line = command.replace("dibs1_...", token or "")
            for shown, here in STAND_INS.items():
                line = line.replace(shown, here.format(machine=machine))
            done = subprocess.run(line, shell=True, env=homes[machine], capture_output=True, text=True)
            assert done.returncode == 0, done.stderr
            assert not command.startswith(("dibs quota", "dibs group")) or not done.stderr
            printed[command] = done.stdout
            if command.startswith(("dibs server start", "dibs token create")):
                token = done.stdout.split()[-1]
    return printed


def test_the_page_leads_to_two_groups_with_limits_and_a_monthly_report(tmp_path, monkeypatch):
    program("bwrap")
    monkeypatch.chdir(tmp_path)
    path = f"{Path(DIBS).parent}:{os.environ['PATH']}:{Path(program('nats-server')).parent}"
    fleet = Fleet(tmp_path)
    try:
        sites = {name: fleet.home(f"home{n}", PATH=path) for n, name in enumerate(dict(BLOCKS))}
        printed = follow({name: site.env for name, site in sites.items()})
        atlas, ada = sites["atlas"], sites["Ada's laptop"]
        assert [one["total"]["gpu"] for one in atlas.client.workers()] == [4, 4, 4]
        assert re.search(r"vision +ada,bob +2 +gpu=8 +gpu=4", printed["dibs group ls"])
        assert re.search(r"cyd +gpu=6 .*max_time=7d max_grace=5m", printed["dibs quota ls"])
        assert printed["dibs events --action quota --action group"].count(".set") == 4
        rows = list(csv.DictReader(Path("march.csv").read_text(encoding="utf-8-sig").splitlines()))
        assert [row["group"] for row in rows if float(row["gpu_hours"]) > 0] == ["vision"]

        refusal = ada.dibs("submit", "--time", "4d", "true", status=None).stderr
        assert "--time: 4d is more than the site's max_time of 3d" in refusal
        ada.submit(
            "--gpu", "1", "--array", "1-12", "--preemptible", "--grace", "1s", "--cwd", "/", "sleep", "600"
        )
        until(lambda: sum(one["running"] for one in atlas.client.workers()) == 12)
        (own,) = [one for one in ada.json("quota", "ls") if one["user"] == "ada"]
        assert (own["used"], own["beyond"]) == ({"gpu": 12}, {"gpu": 8})
        cyd = fleet.home(
            "cyd", DIBS_TOKEN=atlas.dibs("token", "create", "--role", "user", "--user", "cyd").stdout.strip()
        )
        job = cyd.submit("--gpu", "2", "--cwd", "/", "true")
        cyd.dibs("wait", job)
        assert json.loads(cyd.dibs("show", job, "--json").stdout)["group"] == "speech"
        atlas.dibs("server", "stop", "--cancel-jobs")
    finally:
        fleet.close()
