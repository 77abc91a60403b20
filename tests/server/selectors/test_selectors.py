"""Selectors as installed plugins, on real servers and workers."""

import json
import os
from functools import partial, wraps
from pathlib import Path

import pytest

from dibs.server.selectors.plugin import _takes_state
from tests.support import releases
from tests.support.live_site import gate, until

PLUGIN = """
import json, os, time

def picky(shape, worker, unused=None):
    print("noise")
    assert unused is None and set(worker) == {"name", "labels", "total"}
    return None if worker["name"] == "a" else shape["needs"]["cpu"]

def raising(shape, worker):
    raise RuntimeError("broken")

def flaky(shape, worker):
    assert not os.path.exists(os.path.join(os.path.dirname(__file__), "broken"))

def hanging(shape, worker):
    time.sleep(300)

def alone(shape, worker, state):
    with open(os.path.join(os.path.dirname(__file__), worker["name"] + ".states"), "a") as file:
        print(json.dumps(state), file=file)
    return None if state["running"].get("seal") or state["preparing"].get("seal") else 1

def roomy(shape, worker, state):
    alone(shape, worker, state)
    return 1 if (state["free_disk"] or 0) > 60e6 else None

def odd(shape):
    return 1
"""


@pytest.fixture
def installed():
    """The environment in which the selectors are installed."""
    names = ("picky", "raising", "flaky", "hanging", "alone", "roomy", "odd", "absent")
    Path("mine-1.dist-info").mkdir()
    Path("mine-1.dist-info/METADATA").write_text("Name: mine\nVersion: 1\n")
    points = "".join(f"{name} = mine:{name}\n" for name in names)
    Path("mine-1.dist-info/entry_points.txt").write_text(f"[dibs.selectors]\n{points}")
    Path("mine.py").write_text(PLUGIN)
    return {"PYTHONPATH": os.getcwd()}


def states(worker="*"):
    files = Path().glob(f"{worker}.states")
    return [json.loads(line) for file in files for line in file.read_text().split("\n")[:-1]]


@pytest.mark.parametrize(
    ("select", "takes_state"),
    [
        (lambda shape, worker: 1, False),
        (lambda shape, worker, state=None: 1, False),
        (lambda *arguments: 1, False),
        (partial(lambda rules, shape, worker: 1, {}), False),
        (wraps(lambda shape, worker, state: 1)(lambda shape, worker: 1), False),
        (wraps(lambda rules, shape, worker: 1)(lambda *arguments: 1), False),
        (wraps(lambda shape, worker, state=None: 1)(lambda *arguments: 1), False),
        (wraps(lambda shape, worker, state: 1)(lambda *arguments: 1), True),
        (lambda shape, worker, now: 1, True),
    ],
)
def test_only_a_selector_that_cannot_do_without_the_state_is_given_it(select, takes_state):
    assert _takes_state(select) is takes_state


@pytest.mark.soak
@pytest.mark.parametrize(
    ("name", "trouble"), [("picky", None), ("raising", "RuntimeError: broken"), ("hanging", "took over 2 s")]
)
def test_a_selector_chooses_workers_and_a_bad_one_is_reported_and_passed_by(fleet, installed, name, trouble):
    server = fleet.server("--selector", name, **installed)
    fleet.worker("a")
    fleet.worker("b")
    assert server.sh("echo $DIBS_WORKER").wait(timeout=30).logs() == ("a\n" if trouble else "b\n")
    reported = server.json("queue")["selector_trouble"]
    assert trouble in reported if trouble else reported is None


@pytest.mark.soak
def test_a_selector_that_failed_is_asked_again_after_a_minute(cold, installed):
    cold.env |= installed
    site = cold.start("--selector", "flaky")
    Path("broken").touch()
    assert site.sh("true").wait(timeout=30).state == "succeeded"
    Path("broken").unlink()
    assert site.sh("true").wait(timeout=30).state == "succeeded"
    until(lambda: site.http().get("/v1/queue").json()["selector_trouble"] is None, 90)
    job = site.sh("true")
    until(lambda: "accepted no worker" in site.dibs("why", job.id).stdout)


def test_each_kind_gets_its_selector_by_a_reload(cold, installed):
    cold.env |= installed
    site = cold.start("--cpu", "4")
    config = site.home / "config.toml"
    config.write_text('[kinds.seal]\nselector = "absent"\n')
    assert (
        "kinds.seal.selector: 'absent' does not load: AttributeError"
        in site.dibs("server", "reload", status=2).stderr
    )
    config.write_text(
        'selector = "picky"\n[kinds.seal]\nselector = "alone"\n[kinds.bad]\nselector = "raising"\n'
    )
    site.dibs("server", "reload")

    Path("data").write_bytes(b"x" * 1000)
    seal = site.sh(gate(Path("go").absolute()), kind="seal", array="1-2", input="data")
    until(lambda: seal.refresh().info["tasks"]["running"] and states()[-1]["running"])
    assert [site.sh("true", kind=kind).wait(timeout=30).state for kind in (None, "bad")] == ["succeeded"] * 2
    assert "kind seal, alone, has accepted no worker" in site.dibs("why", seal.id).stdout
    assert "raising (failing: RuntimeError: broken)" in site.dibs("queue").stdout
    first = states()[0]
    assert first["inputs"] == [{"path": "data", "bytes": 1000, "held": False}] and first["held_bytes"] == 0
    assert first["free"]["cpu"] == 4 and first["free_disk"] > 0 and first["load"] >= 0
    until(lambda: states()[-1]["held_bytes"] == 1000)
    assert (states()[-1]["running"], states()[-1]["free"]["cpu"]) == ({"seal": 1}, 3)
    Path("go").touch()
    assert seal.wait(timeout=30).state == "succeeded"


@pytest.mark.soak
def test_a_bad_selector_is_not_saved_and_a_hanging_one_stalls_no_other_kind(cold, installed):
    cold.env |= installed
    site = cold.start("--selector", "picky")
    for name, cause in (("odd", "does not load: TypeError"), ("pickey", "picky")):
        assert cause in site.dibs("config", "set", "kinds.slow.selector", name, status=2).stderr
        answer = site.http().patch("/v1/config", json={"key": "kinds.slow.selector", "value": name})
        assert cause in answer.text and not list(site.home.glob("config.toml"))
    site.dibs("config", "set", "kinds.slow.selector", "hanging")
    assert site.sh("true").wait(timeout=30).state == "succeeded"
    slow, other = site.sh("true", kind="slow"), site.sh("true")
    assert other.wait(timeout=30).info["started_at"] < slow.wait(timeout=30).info["started_at"]


@pytest.mark.soak
def test_a_job_starts_once_there_is_disk_and_an_old_worker_has_unknown_disk(
    fleet, installed, small_disk, tmp_path
):
    server = fleet.server("--selector", "roomy", **installed)
    fleet.worker("old", PYTHONPATH=str(releases.unpack("0.1.0", tmp_path / "released")))
    small_disk(tmp_path / "new", "100m")
    filler = fleet.worker("new").home / "filler"
    filler.write_bytes(bytes(50 * 10**6))
    Path("data").write_text("x")
    job = server.sh("echo $DIBS_WORKER", input="data")
    until(lambda: "accepted no worker" in server.dibs("why", job.id).stdout)
    old = states("old")[-1]
    assert (old["free_disk"], old["load"], old["held_bytes"], old["inputs"][0]["held"]) == (None,) * 4
    filler.unlink()
    assert job.wait(timeout=30).logs() == "new\n"
