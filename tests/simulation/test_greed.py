import pytest

from dibs.core.claims.lifecycle import Claims
from dibs.core.placement import pool_victims
from dibs.core.queue.guarantees import Guarantees
from dibs.core.queue.shares import Shares
from dibs.core.workers.active_attempt import ActiveAttempt
from tests.simulation.greedy import Greedy
from tests.simulation.seeds import seeds


@seeds(8)
@pytest.mark.parametrize("rule", ["user", "default", "group", "guarantee", "pool"])
def test_no_options_let_a_member_keep_more_than_allowed_while_another_waits(rule, seed):
    scenario = Greedy(seed, rule)
    assert scenario.run().broken == []
    assert len(scenario.waits) >= 3 and scenario.most_held > 0


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(74, id="a pool is kept for a user whose preemptible job has their whole quota"),
        pytest.param(358, id="a booking will put a preemptible job beyond its quota"),
    ],
)
def test_rare_runs_with_a_pool(seed):
    assert Greedy(seed, "pool").run().broken == []


@pytest.mark.parametrize(
    ("rule", "owner", "name", "lax"),
    [
        ("user", Shares, "mark_attempts", lambda shares: []),
        ("user", Shares, "left_for", lambda shares, share, *_: share.quota_left()),
        ("user", ActiveAttempt, "notice_ms", lambda run, *_: run.task_range.spec.grace_ms),
        (
            "user",
            Claims,
            "_may_stay",
            lambda claims, run: not (run.attempt.stop or run.task_range.spec.claim),
        ),
        ("pool", pool_victims, "_victims", lambda *_: []),
        ("guarantee", Guarantees, "restrict", lambda *_: False),
        ("guarantee", Guarantees, "for_booking", lambda *_: None),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.soak
def test_the_greedy_member_finds_a_rule_that_is_switched_off(monkeypatch, rule, owner, name, lax):
    monkeypatch.setattr(owner, name, lax)
    assert any(Greedy(seed, rule).run().broken for seed in range(100))
