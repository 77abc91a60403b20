from dibs.model.records import Attempt, Changes, Outcome, TaskRange
from dibs.model.states import State
from dibs.store.store import Store
from tests.store.test_contract import add, connect, location  # noqa: F401
from tests.support.fake_site import spec


def test_a_live_job_keeps_what_it_was_passed_and_its_last_outputs(connect):  # noqa: F811
    store = Store(connect())
    with store.transaction():
        add(store, 1)
        attempts = [
            Attempt(1, 0, number, "w", (), number, outcome=Outcome(number, outputs=tree))
            for number, tree in enumerate(["old", "last", None], 1)
        ]
        task_range = TaskRange(1, 0, 1, spec(), State.WAITING, attempts=3)
        store.write(Changes(task_ranges={(1, 1): task_range}, attempts={one.key: one for one in attempts}))
        for trees in (["b"], ["b", "a"], ["b", "a"]):
            store.files.fix_passed(1, 0, trees)
        assert store.pruning.attempts(1, 9) == [(1, 0, 1)]
        assert store.queries.outputs(1) == [(0, "last")] and len(store.queries.attempts(1, 0, 9)) == 2
        assert (store.files.passed(1, 0), store.files.passed(1, 1)) == (["b", "a"], None)
        assert store.files.trees(live=True) == {"a", "b", "last"}


def test_an_action_that_ended_a_while_ago_keeps_no_files(connect):  # noqa: F811
    store = Store(database := connect())
    with store.transaction():
        for job, (build, ended_at) in enumerate([(None, 1), ("b", 1), ("b", 5), ("b", None)], 1):
            add(store, job)
            store.files.add_trees(job, [str(job)])
            database.execute("UPDATE jobs SET build = ?, ended_at = ? WHERE id = ?", (build, ended_at, job))
        assert store.files.trees(live=False, actions_since=5) == {"1", "3", "4"}
        assert store.files.trees(live=True, actions_since=5) == {"4"}
