import pytest

from tests.support.fake_site import ms


def test_it_names_what_is_missing_who_has_it_and_when_it_ends(site):
    site.worker("atlas", cpu=4, mem="8GiB")
    site.submit("holder", cpu=3, mem="6GiB", time="2h", grace="10s")
    site.submit("waiter", cpu=2, mem="4GiB")
    why = site.why("waiter")
    assert why.short == "needs CPU" and why.blocked_by == ["holder"]
    assert why.reasons == [
        "It needs 2 CPUs, and atlas has 1 CPU free; the rest is held by job 1.",
        "It needs 4GiB of memory, and atlas has 2GiB of memory free; the rest is held by job 1.",
        "Capacity on atlas is earmarked for it, and is free within 2h.",
    ]
    assert why.estimated_start == site.now + ms("2h10s")


def test_there_is_no_estimate_behind_a_job_with_no_limit(site):
    site.worker(cpu=2)
    site.submit("holder")
    site.submit("waiter", cpu=2)
    site.submit("next", time="1h")
    assert site.why("waiter").estimated_start is site.why("next").estimated_start is None
    assert site.why("waiter").hints == ["With --cpu 1 it would fit on w now."]


def test_the_estimate_counts_everything_ahead(site):
    site.worker(cpu=2)
    site.submit("array", tasks=7, time="1h")
    site.submit("last", time="1h")
    why = site.why("last")
    assert why.estimated_start == site.now + ms("3h")
    assert "It is behind 5 tasks of job 1: queued earlier." in why.reasons


def test_the_suggested_limit_really_starts_the_job(site):
    site.worker(cpu=2)
    site.submit("long", time="1h")
    site.submit("wide", cpu=2, time="1h")
    site.submit("small", time="5h", grace="10s")
    why = site.why("small")
    assert why.short == "behind job 2" and why.estimated_start == site.now + ms("2h")
    site.advance("5s")
    site.update("small", time=why.hints[0].partition("dibs update 3 --time ")[2])
    assert "small" in site.running()


def test_the_suggested_priority_really_goes_first(site):
    site.worker(cpu=1)
    site.submit("array", tasks=5, priority=3)
    site.submit("mine")
    assert site.why("mine").hints == ["It would go first after: dibs update 2 --priority 4"]
    site.update("mine", priority=4)
    site.finish("array.0")
    assert site.running() == {"mine"}


def test_every_reason_is_given(site):
    site.worker(cpu=1)
    site.submit("a")
    site.submit("b")
    site.submit("c", after="a", after_any="b")
    site.hold("c")
    why = site.why("c")
    assert why.reasons == ["It is held.", "It waits for job 1 to succeed.", "It waits for job 2 to end."]
    assert why.short == "held" and why.blocked_by == ["a", "b"]


def test_fair_share_quota_and_cap_are_named(site):
    site.worker(cpu=3)
    site.quota("eve", cpu=1)
    site.submit("capped", tasks=2, max_running=1, user="bob")
    site.submit("bounded", tasks=2, user="eve")
    site.submit("heavy", tasks=5, user="ada")
    site.advance("1h")
    site.submit("light", user="dan")
    assert site.why("capped.1").short == "max-running"
    assert site.why("bounded.1").reasons[0] == "eve's quota is 1 CPU, with 1 CPU in use."
    assert any("job 4: users who have had less" in reason for reason in site.why("heavy.1").reasons)


def test_a_gpu_that_is_free_only_in_pieces(site):
    site.worker(cpu=4, gpus=2)
    site.submit("pieces", tasks=2, gpu=0.6)
    site.submit("more", gpu=0.5)
    assert site.why("more").reasons[0].startswith("No GPU of w has capacity for 0.5 GPUs")


@pytest.mark.parametrize("action", [False, True])
def test_the_action_of_a_build_is_not_advised_to_use_a_flag_that_it_lacks(site, action):
    site.worker("w", cpu=4)
    site.quota("ada", cpu=1)
    site.submit("first", user="ada")
    site.submit("second", user="ada", action=action)
    assert ("--preemptible" in " ".join(site.why("second").hints)) is not action
