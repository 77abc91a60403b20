"""What the server counts on, of SQLite and of PostgreSQL alike."""

from contextlib import ExitStack, closing
from itertools import combinations

import pytest
from msgspec.structs import astuple, replace

from dibs.core import events, invariants
from dibs.core.scheduler import Scheduler
from dibs.model.access.roles import Role, Server, Token
from dibs.model.errors import StoreError
from dibs.model.jobs.marks import Mark, MarkKind
from dibs.model.jobs.program import Program
from dibs.model.protocol.samples import AttemptSample, GpuSample
from dibs.model.records import Attempt, Changes, Dependency, JobRecord, Outcome, Quota, TaskRange, UserUsage
from dibs.model.resources import Needs
from dibs.model.states import ENDED, After, Reason, State
from dibs.model.use_history import UseHistory
from dibs.store.db import backup, database, election
from dibs.store.db.connect import open_database
from dibs.store.store import DeposedError, Store
from dibs.store.tables.jobs import JobFilter
from dibs.store.tables.usage import IDLE_GPU
from dibs.store.tables.use_histories import UseTotals
from tests.core.test_properties import Storm, facts
from tests.support.fake_site import FakeSite, spec

# The fixture is asked for too late for tests/conftest.py to see it.
POSTGRESQL = pytest.param("postgresql", marks=[pytest.mark.slow, pytest.mark.xdist_group("postgres")])


@pytest.fixture(params=["sqlite", POSTGRESQL])
def location(request, tmp_path):
    return (
        request.getfixturevalue("postgres").new_database()
        if request.param != "sqlite"
        else str(tmp_path / "db")
    )


@pytest.fixture
def connect(location):
    with ExitStack() as stack:
        yield lambda where=location: stack.enter_context(closing(open_database(where)))


def add(store, job_id, tasks=1, state=State.QUEUED, after=(), detail=None, **options):
    ended_at = 5 if state is State.FAILED else None
    outcome = ended_at and Outcome(ended_at, Reason.EXIT, 3, detail)
    task_ranges = [
        TaskRange(job_id, at, at + 1, spec(**options), state, outcome=outcome) for at in range(tasks)
    ]
    job = JobRecord(job_id, task_ranges, after, ended_at=ended_at, **{state: tasks})
    store.add_jobs("ada", 1, [(job, "it's 100% ü?")])
    store.programs.add([(job_id, Program(["a\0ff"], "/", 0, has_items=True), b"{}")])
    store.programs.add_items(job_id, [str(at) for at in range(tasks)])
    store.write(Changes({job_id: job}, {(job_id, task_range.end): task_range for task_range in task_ranges}))


@pytest.mark.parametrize("seed", range(200, 204))
def test_it_finds_which_tasks_of_an_upstream_job_have_ended(connect, seed):
    store = Store(connect())
    with store.transaction():
        site = Storm(seed, store)
        for _ in range(150):
            site.step()
        for name, job in site.jobs.items():
            for window in [(0, job.size), sorted(site.rng.sample(range(job.size + 1), 2))]:
                runs = store.queries.endings([Dependency(After.EACH, job.id)], window)[job.id].task_ranges
                states = [(at, site.state(f"{name}.{at}")) for at in range(*window)]
                assert [(at, good) for first, end, good in runs for at in range(first, end)] == [
                    (at, state is State.SUCCEEDED) for at, state in states if state in ENDED
                ]


def test_it_finds_the_marks_that_overlap_some_tasks(connect):
    store, marked = Store(connect()), [(1, 3), (4, 5), (7, 12)]
    with store.transaction():
        for kind, positions in ((MarkKind.HOLD, marked), (MarkKind.CANCEL, [(0, 9)])):
            store.marks.put(1, kind, positions, Mark(kind, "ada", 0, False), admin=False)
        for first, end in combinations(range(14), 2):
            found = [one[:2] for one in store.marks.overlapping(1, MarkKind.HOLD, first, end)]
            assert found == [(start, stop) for start, stop in marked if start < end and first < stop]


@pytest.mark.parametrize("seed", range(200, 204))
def test_a_reload_equals_memory(connect, seed):
    store = Store(connect())
    with store.transaction():
        site = Storm(seed, store)
        for _ in range(150):
            site.step()
    reloaded = Scheduler(site.core.context.now, site.policy, site.bound, Store(connect()).load())
    invariants.check(reloaded)
    assert facts(reloaded) == facts(site.core) and list(reloaded.fleet.workers) == list(
        site.core.fleet.workers
    )


def test_a_long_queue_of_all_sorts_is_loaded_whole_and_in_order(connect):
    store = Store(connect())
    sorts = [(1, State.QUEUED), (1, State.WAITING), (3, State.QUEUED), (1, State.FAILED)]
    added = {job: sorts[job % 4] for job in range(1, 1100)}
    with store.transaction():
        for job, (tasks, state) in added.items():
            add(store, job, tasks, state, cpu=1 + job % 3)
    assert [
        (
            job.id,
            job.size,
            [(task_range.end, task_range.state, task_range.spec) for task_range in job.task_ranges],
        )
        for job in store.load().jobs
    ] == [
        (job, tasks, [(at + 1, state, spec(cpu=1 + job % 3)) for at in range(tasks)])
        for job, (tasks, state) in added.items()
        if state is not State.FAILED
    ]


def test_a_transaction_that_fails_leaves_nothing(connect):
    store = Store(connect())
    with pytest.raises(StoreError), store.transaction():
        add(store, 1, cpu=3)
        add(store, 1)
    assert (store.next_id(), store.queries.job(1)) == (1, None)
    with store.transaction():
        add(store, 1, cpu=3)
    assert store.load().jobs[0].task_ranges[0].spec == spec(cpu=3)


def test_a_server_that_was_replaced_can_commit_nothing(connect):
    old = Store(connect())
    new = Store(connect())
    with pytest.raises(DeposedError), old.transaction():
        add(old, 1)
    with pytest.raises(DeposedError):
        Store(connect(), new.epoch, elected=True)
    assert new.queries.job(1) is None


def test_questions_have_the_same_answers(connect):
    store, many = Store(connect()), [f"k{number}!={number:040x}" for number in range(64)]
    with store.transaction():
        add(store, 1, 1200, State.FAILED, detail="a \0 b")
        add(store, 2, after=(Dependency(After.ANY, 1, 3),), require=many)
        store.add_key(2, "ada", "k", b"\0\xff")
        store.write(Changes(notices=[("ada", "one"), ("ada", "two")]))
    queries = store.queries
    assert [entry.name for entry in queries.jobs(JobFilter(live=True, user="ada"), range(99), 9)] == [
        "it's 100% ü?"
    ]
    assert queries.jobs(JobFilter(states=[State.FAILED], user="a\0", worker="w"), range(99), 9) == []
    assert [task_range.first for task_range in queries.task_ranges(1, 100)] == list(range(100, 1200))
    assert queries.failures(1) == [("exit", 3, 1200)] and type(queries.failures(1)[0][2]) is int
    assert [len(queries.failed_with(1, "exit", code, 7)) for code in (None, 3, 4)] == [7, 7, 0]
    assert (queries.keyed("ada", "k"), queries.dependents(1)) == ((2, b"\0\xff"), [2])
    assert (store.programs.item(1, 1100), store.programs.get(1).program.command) == ("1100", ["a\0ff"])
    assert (queries.noticed(), queries.existing([1, 3]), queries.history((0, 0), 9)) == ({"ada"}, {1}, [])
    with store.transaction():
        assert (store.take_notices("ada"), store.take_notices("ada")) == (["one", "two"], [])


def test_pruning_spares_what_a_live_job_needs_and_reuses_no_id(connect):
    store = Store(connect())
    with store.transaction():
        add(store, 1, state=State.FAILED)
        add(store, 2, after=(Dependency(After.ANY, 1, 3),))
        add(store, 3, state=State.FAILED, cpu=7)
        assert (list(store.pruning.ended(9)), store.pruning.attempts(2, 9)) == ([[1, 3]], [])
        assert store.pruning.examine([1, 3], 9) == ({3: "ada"}, {1: "job 2 depends on it, and has not ended"})
        assert store.pruning.submitted_by([2, 3], 9) == [(2, None), (3, 5)]
        assert list(store.pruning.attempt_ends(3)) == []
        store.pruning.delete([3])
        for ended_by, now, expired_by in ((7, 9, 7), (6, 9, 7), (3, 4, 3)):
            store.pruning.expire_logs(ended_by, now)
            assert store.pruning.logs_expired_by() == expired_by
        store.pruning.claims(9)
        store.pruning.leftovers()
    assert (store.next_id(), store.load().jobs[0].after) == (4, (Dependency(After.ANY, 1, 3),))


def test_the_roster_is_shared_and_a_backup_has_it_all(connect, location, tmp_path):
    store, token = Store(connect()), Token("t", Role.USER, b"\0", 1, "ada")
    assert [store.access.secret("key", lambda made=made: made) for made in (b"1", b"2")] == [b"1", b"1"]
    mark = store.access.tokens_mark()
    store.access.add_token(token)
    for server in (Server("old", "a:1"), Server("new", "a:1")):
        store.access.put_server(server)
    assert store.access.tokens_mark() != mark and store.access.servers() == [Server("new", "a:1")]
    with store.transaction():
        add(store, 1, 3)
    backup.backup(location, str(tmp_path / "backup"))
    restored = Store(connect(str(tmp_path / "backup")))
    assert (restored.access.tokens(), restored.load().jobs[0].queued) == ([token], 3)


def test_a_newer_store_is_refused_and_an_older_one_migrated_whole_or_not_at_all(connect, monkeypatch):
    scripts = database.migrations()
    connect()
    monkeypatch.setattr(
        database, "migrations", lambda: [*scripts, "CREATE TABLE later (a INTEGER); nonsense;"]
    )
    with pytest.raises(StoreError):
        connect()
    monkeypatch.setattr(database, "migrations", lambda: [*scripts, "CREATE TABLE later (a INTEGER);"])
    assert connect().execute("SELECT * FROM later").fetchall() == []
    monkeypatch.setattr(database, "migrations", lambda: scripts)
    with pytest.raises(StoreError, match="newer dibs"):
        connect()


def test_histories_are_kept_added_up_and_pruned(connect):
    store, history, totals = Store(connect()), UseHistory(["0"]), UseTotals()
    history.add(AttemptSample((1, 0, 1), 3.0, 5, (GpuSample("0", 0.5, 2**35, 0),)), 0)
    outcomes = Outcome(4001, None, 0, None, 2**34, 8000), Outcome(101, Reason.EXIT, 1, None, 9, 100)
    attempts = [Attempt(1, n, 1, "w", (), 1, outcome=outcome) for n, outcome in enumerate(outcomes)]
    with store.transaction():
        store.write(Changes(attempts={one.key: one for one in attempts}))
        store.histories.put([((1, 0, 1), history)] * 2)
        store.usage.add([("ada", None, ((IDLE_GPU, 500),), 1000, 3000)])
    for first in range(3):
        store.histories.add_up(totals, 1, first, first + 1)
    assert totals == UseTotals(2, 1, 4000, 2**34, 2.0, 3.0, 8100, 4100, 1, 1, 2**35, 0.5, 1)
    assert store.usage.used(2000, 9000, [IDLE_GPU]) == {("ada", ""): [500_000]}
    assert store.histories.get((1, 0, 1)) == history
    with store.transaction():
        store.pruning.claims(0)
        store.pruning.delete([1])
    assert store.histories.get((1, 0, 1)) is None


def test_a_leader_frozen_inside_a_transaction_is_deposed_once_its_lease_is_out(postgres):
    url = postgres.new_database()
    with closing(open_database(url)) as first, closing(open_database(url)) as second:
        epoch = election.acquire(first, "first")
        election.fence(first, epoch)
        old = Store(first, epoch, elected=True)
        assert election.acquire(second, "second") is None and election.renew(first, epoch)
        election.resign(first, epoch)
        with pytest.raises(StoreError), old.transaction():
            add(old, 1)
            election.fence(second, later := election.acquire(second, "second"))
            new = Store(second, later, elected=True)
        assert new.queries.job(1) is None and not election.renew(second, epoch)


def test_a_dead_leaders_lease_does_not_outlast_a_step_back_of_the_databases_clock(postgres):
    with closing(open_database(postgres.new_database())) as connection:
        epoch = election.acquire(connection, "first")
        connection.execute("UPDATE leadership SET ends_at = ends_at + 3600000")
        assert election.acquire(connection, "second") > epoch


def test_a_user_is_known_by_a_token_use_a_job_or_the_socket_but_not_by_a_quota(connect):
    store = Store(connect())
    with store.transaction():
        add(store, 1)
        store.access.add_token(Token("a", Role.USER, b"", 1, "bob"))
        store.access.note_local_user("cy", 1)
        accounts = [UserUsage("di", cpu_s=1), UserUsage("@lab", cpu_s=1), UserUsage("typo", Quota(weight=2))]
        store.write(Changes(accounts={account.user: account for account in accounts}))
    assert set(store.access.known_users()) == {"ada", "bob", "cy", "di"}
    assert store.access.knows_user("ada")
    assert not store.access.knows_user("typo")
    assert store.access.strangers(["typo", "ada"]) == {"typo"}


def test_a_large_array_is_pruned_at_once_and_its_rows_go_in_pieces(connect):
    store = Store(database := connect())

    def ranges_left():
        return dict(database.execute("SELECT job, count(*) FROM spans GROUP BY job").fetchall())

    with store.transaction():
        for job_id, tasks in ((1, 3), (2, 5200), (3, 2), (4, 1)):
            add(store, job_id, tasks=tasks, state=State.FAILED)
        database.execute("UPDATE spans SET identity = 'same', state = 'succeeded' WHERE job = 3")
        assert store.queries.success("same").job == 3
        store.pruning.delete([1, 2, 3])
    assert store.queries.existing([1, 2, 3, 4]) == {4} and store.queries.success("same") is None
    assert store.pruning.unswept() and ranges_left() == {2: 202, 3: 2, 4: 1}
    with store.transaction():
        store.pruning.sweep()
    assert not store.pruning.unswept() and ranges_left() == {4: 1}
    assert database.execute("SELECT job FROM items").fetchall() == [(4,)]


def test_pending_changes_are_taken_oldest_first(connect):
    pending = (store := Store(connect())).pending_changes
    with store.transaction():
        pending.add([b"1", b"2"])
        assert pending.take() == b"1"
        pending.add([b"3"])
        assert [pending.count(), pending.take(), pending.take(), pending.take()] == [2, b"2", b"3", None]


def test_many_rows_that_are_partly_alike_are_inserted_and_replaced_whole(connect):
    db = connect()
    db.execute("CREATE TABLE things (id INTEGER PRIMARY KEY, same TEXT, rare INTEGER, own TEXT, none TEXT)")
    for same in ("old", "new"):
        rows = [(n, same, 7 if n == 150 else None, f"{same} {n}", None) for n in range(250)]
        db.insert_many(database.upsert("things", "id, same, rare, own, none", 1), rows)
        assert db.execute("SELECT * FROM things ORDER BY id").fetchall() == rows


def test_an_update_of_many_task_ranges_is_stored_whole_by_the_short_way(connect):
    store, site = Store(connect()), FakeSite()
    site.worker(cpu=3, mem="8GiB")
    site.submit("array", tasks=900, time="1h")
    job = site.target("array").job
    site.apply(events.Hold([events.Target(job, position) for position in range(10, 900, 3)]))
    record, ranges = site.jobs["array"], site.view.task_ranges(events.Target(job))
    update = events.UpdateJob(events.Target(job), limit_ms=60_000, needs=Needs(mem="1MiB"))
    with store.transaction():
        store.add_jobs("ada", 1, [(record, "array")])
        store.write(Changes({job: record}, {(job, one.end): one for one in ranges}))
        changes = site.core.apply(update, site.now + 5).changes
        store.write(changes)
    assert len(changes.amended) == len(ranges) > 500
    stored = store.queries.task_ranges(job)
    assert list(map(astuple, stored)) == [astuple(replace(one, in_lane=False)) for one in ranges]
