"""How selectors' answers decide where tasks go, and when a selector must be asked again."""

import pytest

from dibs.core.events import Selected
from tests.support.fake_site import FakeSite


def site_with(workers="a", cpu=1, takes_state=False, **policy):
    site = FakeSite(**policy or {"selector": "mine"})
    for name in site.policy.selectors:
        site.apply(Selected(name, takes_state))
    for name in workers:
        site.worker(name, cpu=cpu)
    return site


def ask(site, select, name="mine", changed=()):
    """Puts one round of questions to a selector, and gives its answer as an event, or None for no round."""
    if asked := site.core.selection.next_round(name, changed):
        scores = {
            one: {worker.name: select(worker) for worker in workers} for one, workers in asked.questions
        }
        takes_state = site.core.selection.answers[name].takes_state
        return Selected(name, takes_state, scores, asked.membership_version, asked.starts)
    return None


def settle(site, select, name="mine"):
    """Answers until no question is left, telling the selector of every worker's state each time."""
    while site.core.selection.next_round(name):
        site.apply(ask(site, select, name, site.core.fleet.workers))


@pytest.mark.parametrize("prepares", [False, True])
def test_a_task_waits_for_the_selector_and_follows_it(prepares):
    site = site_with("abc")
    site.submit("job", tasks=3, prepares=prepares)
    assert site.why("job.0").reasons == ["The site's selector, mine, has yet to answer for it."]
    site.apply(ask(site, lambda worker: {"a": None, "b": 1, "c": 2}[worker.name]))
    site.prepare(*site.preparing())
    assert site.where() == {"job.0": "c", "job.1": "b"} and not site.core.selection.next_round("mine")


def test_why_names_the_workers_that_are_refused_and_blames_only_the_others():
    site = site_with("ab")
    site.submit("job", tasks=2)
    settle(site, lambda worker: 1 if worker.name == "b" else None)
    refusal, obstacle, *_ = site.why("job.1").reasons
    assert refusal == "The site's selector, mine, has refused a." and "b" in obstacle.split()


def test_a_selector_that_failed_accepts_every_worker_until_it_is_back():
    site = site_with("ab")
    site.submit("job", tasks=3)
    site.apply(Selected("mine", trouble="it took over 2 s"))
    assert len(site.running()) == 2 and "mine, has failed" in site.why("job.2").reasons[0]
    site.apply(Selected("mine"))
    site.finish("job.0", "job.1")
    assert not site.running()
    settle(site, lambda worker: 1 if worker.name == "b" else None)
    assert site.where() == {"job.2": "b"}


def test_each_kind_waits_only_for_its_own_selector():
    site = site_with(cpu=4, selector="mine", kind_selectors=(("seal", "disks"),))
    site.submit("seal", kind="seal")
    site.submit("prove", kind="prove")
    site.submit("plain")
    settle(site, lambda worker: 1)
    assert site.running() == {"prove", "plain"}
    settle(site, lambda worker: None, "disks")
    assert site.why("seal").reasons == [
        "The selector of the kind seal, disks, has accepted no worker for it."
    ]


def test_a_job_without_a_selector_starts_at_once():
    site = site_with(cpu=2, kind_selectors=(("seal", "disks"),))
    site.submit("seal", kind="seal")
    site.submit("plain")
    assert site.running() == {"plain"}


@pytest.mark.parametrize("prepares", [False, True])
def test_a_selector_with_state_sees_each_start_before_the_next(prepares):
    site = site_with("ab", cpu=8, takes_state=True)
    site.submit("job", tasks=9, prepares=prepares)
    settle(site, lambda worker: 1 if len(worker.runs) + len(worker.staged) < 2 else None)
    assert sorted((site.where() | site.preparing()).values()) == ["a", "a", "b", "b"]


def test_an_answer_from_before_a_start_starts_nothing():
    site = site_with(takes_state=True)
    site.submit("job", tasks=3)
    settle(site, lambda worker: 1)
    late = ask(site, lambda worker: 1, changed=["a"])
    site.finish("job.0")
    site.apply(late)
    site.finish("job.1")
    assert not site.running() and "yet to answer" in site.why("job.2").reasons[0]


def test_a_refused_task_starts_when_the_state_has_changed():
    site = site_with("ab", takes_state=True)
    site.submit("job")
    settle(site, lambda worker: None)
    answer = ask(site, lambda worker: 1, changed=["b"])
    site.apply(answer)
    assert list(answer.scores.values()) == [{"b": 1}] and site.where() == {"job": "b"}


def test_an_answer_about_state_is_not_kept_for_a_later_job():
    site = site_with(takes_state=True)
    site.submit("busy", kind="other")
    settle(site, lambda worker: 1)
    site.submit("first")
    settle(site, lambda worker: 1)
    site.cancel("first")
    settle(site, lambda worker: 1)
    site.finish("busy")
    site.submit("second")
    assert not site.running()


@pytest.mark.parametrize(("takes_state", "questions"), [(False, 1), (True, 2)])
def test_only_a_selector_with_state_is_asked_for_each_set_of_inputs(takes_state, questions):
    site = site_with(takes_state=takes_state)
    site.submit("one", prepares=True, inputs=((1, 100),))
    site.submit("other", prepares=True, inputs=((2, 100),))
    assert len(ask(site, lambda worker: 1).scores) == questions


def test_a_task_keeps_its_turn_while_its_selector_is_asked_again():
    site = site_with(cpu=2, takes_state=True, kind_selectors=(("seal", "mine"),))
    site.submit("busy", cpu=2)
    site.submit("seal", kind="seal", tasks=2, priority=1)
    site.submit("later", tasks=2)
    settle(site, lambda worker: 1)
    site.finish("busy")
    assert site.running() == {"seal.0"}
    settle(site, lambda worker: 1)
    assert site.running() == {"seal.0", "seal.1"}


def test_short_tasks_are_not_sent_ahead_of_an_answer_about_state():
    site = site_with(takes_state=True)
    site.submit("job", tasks=500)
    for position in range(9):
        settle(site, lambda worker: 1)
        site.finish(f"job.{position}")
    assert not site.windowed
