"""Five kills reach each kind of process once. DIBS_KILLS sets another number, with 100 tasks for each."""

import os
import random
import sqlite3
import time
from collections import defaultdict
from contextlib import closing
from pathlib import Path

from tests.support.fleet import nats_pid
from tests.support.live_site import kill, until
from tests.support.tiers import by_tier

KILLS = int(os.environ.get("DIBS_KILLS", by_tier(test=5, soak=200)))
TASKS = 100 * KILLS


def test_through_random_kills_no_task_is_lost_or_runs_twice_unless_it_is_recorded_as_lost(fleet):
    rng, ledger = random.Random(1), Path("ledger")
    site, joined = fleet.server("--cpu", "1", worker=True), fleet.worker("joined")
    ledger.touch()
    script = "echo {} $DIBS_ATTEMPT >> ledger; sleep 0.02"
    job = site.submit("--array", f"1-{TASKS}", "--lost-retries", KILLS, "--shell", script)
    victims = {
        "server": lambda: site.processes("server"),
        "built-in worker": lambda: site.processes("worker"),
        "joined worker": lambda: joined.processes("worker", joined.home / "joined"),
        "keeper": lambda: (
            site.processes("worker.keeper") + joined.processes("worker.keeper", joined.home / "joined")
        ),
        "NATS": lambda: [nats_pid(site)],
    }
    for number in range(KILLS):
        until(lambda due=(number + 0.5) * 80: ledger.read_bytes().count(b"\n") >= due, 90)
        time.sleep(rng.random() / 20)
        name = list(victims)[number] if number < len(victims) else rng.choice(list(victims))
        kill(rng.choice(until(victims[name])))
        if name == "server":
            site.dibs("server", "start")
        elif name == "joined worker":
            joined.dibs("worker", "start")
    site.dibs("wait", job)

    ran, recorded = defaultdict(list), {}
    for index, attempt in (map(int, line.split()) for line in ledger.read_text().splitlines()):
        ran[index].append(attempt)
    with closing(sqlite3.connect(f"file:{site.home}/dibs.db?mode=ro", uri=True)) as store:
        for position, number, reason in store.execute("SELECT position, number, reason FROM attempts"):
            recorded[position + 1, number] = reason
    assert sorted(ran) == list(range(1, TASKS + 1))
    for index, attempts in ran.items():
        assert len(set(attempts)) == len(attempts), f"an attempt at {index} ran twice"
        assert [recorded[index, one] for one in sorted(attempts)] == ["lost"] * (len(attempts) - 1) + [None]
    print(f"{KILLS} kills, {TASKS} tasks, {sum(map(bool, recorded.values()))} attempts lost")
