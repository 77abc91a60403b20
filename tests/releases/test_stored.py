"""What each release stored opens whole. An archive here is never changed or removed."""

import json
import os
import re
import tarfile
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from dibs.model.access.tokens import parse_token
from dibs.store.db import database
from tests.releases.record import CACHED, WORKER, answers

ARCHIVES = sorted(Path(__file__).parent.glob("format-*.tar.gz"))


def within(old, new):
    """The new answer, less the fields that have been added since."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: within(old[key], new[key]) for key in old.keys() & new.keys()}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return list(map(within, old, new))
    return new


def timeless(answer):
    """The answer without the time that is left until a delayed job may start, which shrinks every day."""
    return json.loads(re.sub(r'"delayed for \w+"', '"delayed"', json.dumps(answer)))


def test_every_format_has_an_archive():
    assert len(ARCHIVES) == len(database.migrations())


@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda path: path.name)
def test_a_stored_home_says_the_same_and_carries_on(archive, fleet, monkeypatch, request):
    with tarfile.open(archive) as tar:
        tar.extractall(filter="data")
    said, site = json.loads(Path("said.json").read_text()), fleet.home("home")
    identity = site.home / "server.json"
    identity.write_text(json.dumps(json.loads(identity.read_text()) | {"ports": {}}))  # They may be taken.
    fleet.server("--name", "lab", *WORKER, site=site, worker=True)
    now = answers(site)
    for lease in said["answers"]["lease ls --all"]:
        del lease["workspace"]  # It follows from where the home is.
    for command, answer in said["answers"].items():
        assert timeless(within(answer, now[command])) == timeless(answer), command

    request.addfinalizer((folder := TemporaryDirectory()).cleanup)
    os.chmod(folder.name, 0o755)
    monkeypatch.chdir(folder.name)
    address = site.json("server", "status")["url"].removeprefix("https://")
    ada = fleet.home("ada", DIBS_TOKEN=parse_token(said["token"])._replace(addresses=(address,)).token())
    assert ada.dibs("logs", "1").stdout == "CAFé\n" and ada.dibs("logs", "3", "--stderr").stdout == "oh\n"
    ada.dibs("fetch", "1")
    assert Path("out.txt").read_text() == "CAFé\n"
    Path("in.txt").write_text("café\n")
    Path("in.txt").chmod(0o644)
    again = ada.client.job(ada.submit(*CACHED)).wait()
    assert again.state == "succeeded" and [one["task"] for one in again.info["attempts"]] == ["1"]

    jobs = {job.name: job for job in ada.client.jobs()}
    ada.dibs("unhold", jobs["held"].id, jobs["batch"].id)
    assert [jobs[name].wait().state for name in ("batch", "held", "next")] == ["succeeded"] * 3
    assert (jobs["held"].logs(), jobs["next"].logs()) == ("kept\n", "1\n2\n3\n")
