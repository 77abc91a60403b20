import pytest


@pytest.fixture
def windowed(site):
    site.worker(cpu=1)
    site.submit("quick", tasks=100, lost_retries=0)
    while len(site.windowed) < 4:
        site.finish(*site.running())
    return site


def test_quick_tasks_are_sent_ahead_and_each_runs_once_in_order(windowed):
    while windowed.running():
        windowed.finish(*windowed.running())
    assert windowed.started == [f"quick.{n}" for n in range(100)]


def test_no_window_takes_more_than_its_share_of_the_queue(site):
    for number in range(10):
        site.worker(f"w{number}", cpu=1)
    site.submit("quick", tasks=210)
    deepest = 0
    while site.running():
        site.finish(min(site.running()))
        deepest = max(deepest, *(len(worker.window) for worker in site.core.fleet.workers.values()))
    assert 10 <= deepest <= 20 and site.jobs["quick"].succeeded == 210


def test_slow_tasks_get_no_window(site):
    site.worker(cpu=1)
    site.submit("slow", tasks=100)
    for _ in range(20):
        site.advance("1s")
        site.finish(*site.running())
    assert not site.windowed


def test_other_work_recalls_the_window_and_runs_next(windowed):
    windowed.submit("urgent", priority=1)
    assert windowed.recalled == {"w"}
    windowed.return_window()
    windowed.finish(*windowed.running())
    assert windowed.running() == {"urgent"}


def test_an_idle_worker_recalls_the_window(windowed):
    windowed.worker("large", cpu=200)
    assert windowed.recalled == {"w"}
    windowed.return_window()
    assert windowed.jobs["quick"].queued == 0


def test_a_cancelled_task_is_over_only_when_the_worker_has_given_it_back(windowed):
    windowed.cancel("quick")
    assert windowed.view.recalling({1})
    windowed.return_window()
    assert not windowed.view.recalling({1}) and windowed.jobs["quick"].queued == 0


def test_a_lost_window_costs_no_lost_retries(windowed):
    windowed.worker(cpu=1, incarnation="another")
    assert windowed.jobs["quick"].failed == 1


@pytest.mark.parametrize("claim", ["lease", "booking"])
def test_a_worker_with_an_open_claim_gets_no_window(site, claim):
    site.worker(cpu=2)
    site.lease("held") if claim == "lease" else site.book("held", "0s", "1h")
    site.submit("quick", tasks=100)
    for _ in range(20):
        site.finish(*site.running())
    assert site.claims["held"].holds_capacity and not site.windowed
