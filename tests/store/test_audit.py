"""The audit log and the marks, in SQLite and in PostgreSQL."""

import random

from dibs.model.access.audit import AuditEntry, AuditFilter
from dibs.model.jobs.marks import Mark, MarkKind
from dibs.model.text.timestamps import NEVER
from dibs.store.store import Store
from tests.store.test_contract import connect, location  # noqa: F401


def test_entries_are_searched_and_expire_but_their_ids_are_never_reused(connect):  # noqa: F811
    table = (store := Store(connect())).audit
    assert not table.ids() and table.expired(NEVER) is None
    with store.transaction():
        table.add(
            [AuditEntry(10, "ada", "job.hold", "1", "ada"), AuditEntry(20, "root", "job.unhold", "1", "bob")]
        )
        table.add([AuditEntry(30, None, "lease.expire", "2", "ada")])

    def found(newest=False, **wanted):
        return [number for number, _ in table.search(AuditFilter(**wanted), table.ids(), newest, 10)]

    assert found(user="ada", newest=True) == [3, 1] and found(actor="root", subject="1") == [2]
    assert found(actions=("hold", "lease")) == [1, 3] and found(actions=("job.unhold",)) == [2]
    assert found(since=20, until=30) == [2]
    assert (table.expired(10), table.expired(11), table.expired(NEVER)) == (None, 1, 2)
    with store.transaction():
        table.delete_through(2)
        table.add([AuditEntry(40, "ada", "job.submit", "3")])
    assert found() == [3, 4]


def test_marks_on_ranges_behave_as_marks_on_single_tasks(connect):  # noqa: F811
    table, rng, expected = (store := Store(connect())).marks, random.Random(1), {}
    for now in range(100):
        admin, starts = rng.random() < 0.3, rng.sample(range(20), 2)
        mark = Mark(MarkKind.HOLD, "someone", now, admin) if rng.random() < 0.7 else None
        tasks = [(first, first + rng.randint(1, 8)) for first in starts]
        with store.transaction():
            table.put(1, MarkKind.HOLD, tasks, mark, admin)
        for position in {position for first, end in tasks for position in range(first, end)}:
            if admin or not (expected.get(position) and expected[position].binding):
                expected[position] = mark
        rows = table.overlapping(1, MarkKind.HOLD, 0, NEVER)
        assert [(position, one) for first, end, one in rows for position in range(first, end)] == sorted(
            pair for pair in expected.items() if pair[1]
        )
        inside = [expected[position] for position in range(5, 15) if expected.get(position)]
        assert dict(table.summary(1, 5, 15)) == {one: inside.count(one) for one in inside}
