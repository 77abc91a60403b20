"""What the pages ask of a long history, in SQLite and PostgreSQL."""

import asyncio
from types import SimpleNamespace

import pytest

from dibs.model.records import Attempt, Changes, JobRecord, Outcome
from dibs.model.states import Reason
from dibs.model.text.timestamps import rfc3339
from dibs.server.api.principal import Principal
from dibs.server.dashboard import bars as run_bars
from dibs.server.dashboard.timeline import Tracks
from dibs.server.jobs import views as job_views
from dibs.store.store import Store
from dibs.store.tables.jobs import JobFilter
from tests.core.autoscale.test_allocations import Borrower
from tests.store.test_contract import add, connect, location  # noqa: F401

HOUR = 3_600_000


@pytest.fixture
def store(connect):  # noqa: F811
    return Store(connect())


def ran(store, job, times, gpu=None, worker="w", reason=None):
    grant = (("cpu", 1000), *[(f"gpu:{gpu}", 1000)] * (gpu is not None))
    attempts = [
        Attempt(job, at, 1, worker, grant, start, outcome=Outcome(end, reason))
        for at, (start, end) in enumerate(times)
    ]
    with store.transaction():
        store.write(Changes(attempts={attempt.key: attempt for attempt in attempts}))


def bars(store, start, end):
    found = run_bars.past(store.history, "w", 0, start, end, (end - start) // 100)
    return sorted((one.start, one.end, sorted(one.jobs), one.count, one.state) for one in found)


def test_short_runs_merge_by_gpu_and_long_ones_stay_apart(store):
    ran(store, 1, [(0, 10), (20, 30), (5000, 5010)], gpu=0)
    ran(store, 2, [(40, 50)], gpu=0, reason=Reason.EXIT)
    ran(store, 3, [(15, 25)], gpu=1)
    ran(store, 4, [(100, 2000), (2000, 4000)], gpu=1, reason=Reason.CANCELLED)
    ran(store, 5, [(0, 10)], worker="other")
    assert bars(store, 0, 10_000) == [
        (0, 50, [1, 2], 3, "ended"),
        (15, 25, [3], 1, "succeeded"),
        (100, 2000, [4], 1, "stopped"),
        (2000, 4000, [4], 1, "stopped"),
        (5000, 5010, [1], 1, "succeeded"),
    ]
    assert bars(store, 3000, 3100) == [(2000, 4000, [4], 1, "stopped")]


def test_a_flood_of_short_runs_is_sampled_keeps_its_gaps_and_hides_no_long_one(store):
    ran(store, 1, [(at, at + 500) for at in (*range(0, HOUR, 2000), *range(3 * HOUR, 4 * HOUR, 2000))])
    ran(store, 2, [(HOUR // 2 - 400_000, HOUR // 2)])
    first, long, second = bars(store, 0, 4 * HOUR)
    assert long[2:4] == ([2], 1) and first[3] is second[3] is None
    assert (first[0], second[0]) == (0, 3 * HOUR) and HOUR * 0.9 < first[1] < HOUR


@pytest.mark.parametrize("newest", [True, False])
def test_a_search_looks_at_a_few_ids_at_a_time_and_misses_none(store, monkeypatch, newest):
    monkeypatch.setattr(job_views, "_IDS_SEARCHED", 4)
    monkeypatch.setattr(job_views, "_SEARCHES", 2)
    monkeypatch.setattr(job_views.JobViews, "_job", lambda self, entry, full: entry.job.id)
    ids = [1, 2, 3, 4, 5, 8, 9, 20, 21, 30]
    with store.transaction():
        for job in ids:
            add(store, job)
    server = SimpleNamespace(store=store, now=0, view=SimpleNamespace(jobs={}))
    views = job_views.JobViews(server, Principal("ada", False))

    def search(text):
        found, cursor = [], 0
        while cursor is not None:
            page = asyncio.run(views.jobs(JobFilter(search=text), int(cursor), newest, 2))
            found, cursor = found + page.jobs, page.next
        return found

    assert search("S 100%") == sorted(ids, reverse=newest)
    assert (search("20"), search("_"), search("a\0")) == ([20], [], [])


def test_a_search_and_a_user_match_in_any_case_of_any_alphabet_and_have_no_wildcards(store):
    names = ["Übung 1", "abung", "ОПЫТ", "ΛΟΓΟΣ", r"ü[a-z]^*?%_\.$", "üa"]
    with store.transaction():
        for job, name in enumerate(names, 1):
            store.add_jobs("Émile" if job == 1 else "ada", 1, [(JobRecord(job, [], ()), name)])

    def found(**conditions):
        return [entry.name for entry in store.queries.jobs(JobFilter(**conditions), range(99), 9)]

    for name, search in zip(names, ["üBUNG", "ABU", "опыт", "λογος", names[4].upper()], strict=False):
        assert found(search=search) == [name]
    assert found(search="ü?") == found(search="ü*") == found(search="ü_") == found(search="ü.") == []
    assert found(user="éMILE", user_in_any_case=True) == ["Übung 1"]
    assert found(user="émile") == found(user="AD", user_in_any_case=True) == []


def test_the_end_of_an_allocation_is_on_the_timeline(store):
    site = Borrower()
    site.submit("job", cpu=2, time="1h")
    site.ask()
    site.arrive("hpc-1", left="3h")
    with store.transaction():
        add(store, *site.core.tasks.jobs)
    server = SimpleNamespace(
        view=site.view, store=store, gateway=SimpleNamespace(sessions=SimpleNamespace(open={}))
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("dibs.system.clock.now", lambda: site.now)
        run, closing = Tracks(server, site.now - HOUR, site.now + 8 * HOUR, 1000).track("hpc-1").bars
    assert (run.state, closing.kind, closing.name) == ("running", "closing", "hpc")
    assert (closing.start, closing.end) == (rfc3339(site.now + 3 * HOUR), None)
