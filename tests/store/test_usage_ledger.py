"""The usage ledger divides use exactly, in SQLite and in PostgreSQL."""

import random

import pytest

from dibs.model.records import Attempt, Changes, Claim, Outcome
from dibs.model.states import ClaimState, Kind, State
from dibs.model.text.units import DAY, HOUR, MINUTE, SECOND
from dibs.store.store import Store
from dibs.system import clock
from tests.store.test_contract import add, connect, location  # noqa: F401
from tests.support.fake_site import START, spec

GRANT = (("cpu", 1500), ("gpu", 250))


@pytest.mark.parametrize("days", [5, 70])
def test_any_period_has_the_overlap_of_each_run(connect, days):  # noqa: F811
    store, rng, charges = Store(connect()), random.Random(1), []
    for _ in range(200):
        start = START + rng.randrange(days * DAY)
        end = start + rng.randrange(rng.choice((SECOND, HOUR, days * DAY * 3 // 5)))
        charges.append(("ada", rng.choice((None, "vision")), GRANT, start, end))
    with store.transaction():
        store.write(Changes(charges=charges[:100]))
        store.write(Changes(charges=charges[100:]))
    for step_ms in (SECOND, 15 * MINUTE):
        for _ in range(20):
            since, until = sorted(rng.sample(range(START - DAY, START + (days + 4) * DAY, step_ms), 2))
            held_ms = sum(max(0, min(c[4], until) - max(c[3], since)) for c in charges if c[1])
            used = store.usage.used(since, until)["ada", "vision"]
            assert used == pytest.approx([1500 * held_ms, 250 * held_ms], abs=1)
        with store.transaction():
            store.usage.drop_old_seconds(START + 200 * DAY)
        assert not store.usage.has_old_seconds(START + 200 * DAY)


def test_the_runs_of_a_release_without_a_ledger_are_entered_once(connect):  # noqa: F811
    store, today = Store(database := connect()), clock.now() // DAY * DAY
    old = today - 90 * DAY

    def attempt(number, start, end, **rest):
        return Attempt(1, 0, number, "w", GRANT, start, outcome=end and Outcome(end), **rest)

    def booking(claim_id, start, closed_at):
        wish = (claim_id, Kind.BOOKING, "bob", spec().shape, ClaimState.RELEASED, old, "w", GRANT)
        return Claim(*wish, start, start + DAY, ended_at=closed_at)

    attempts = [
        attempt(1, old - HOUR - 7, old + 2 * HOUR + 5),
        attempt(2, today - 1500, today - 100),
        attempt(3, old, old + HOUR, claim=2),
        attempt(4, old, old + HOUR, staged_at=old),
        attempt(5, old, None),
    ]
    claims = {2: booking(2, old, old + HOUR), 3: booking(3, old + DAY, old)}
    with store.transaction():
        add(store, 1, state=State.FAILED)
        store.write(Changes(attempts={one.key: one for one in attempts}, claims=claims))
        database.execute("UPDATE site SET usage_counted = 0")
    for _ in range(2):
        ledger = Store(connect()).usage
        cpu_ms = {user: cpu / 1500 for (user, _), (cpu, _) in ledger.used(old, today - SECOND).items()}
        assert cpu_ms == {"ada": 2 * HOUR + 5 + 500, "bob": HOUR}
