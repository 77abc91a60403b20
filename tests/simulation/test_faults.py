import pytest

from dibs.core.placement.earmark_planner import EarmarkPlanner
from dibs.core.workers.reports import Reports
from dibs.core.workers.worker import WorkerState
from dibs.model.protocol.packets import Up
from dibs.server.engine.commit_loop import CommitLoop
from dibs.server.engine.sessions import Sessions
from dibs.store.store import Store
from dibs.worker.keeper.prefetch import PrefetchQueue
from tests.simulation.scenario import FAULTS, OUTAGES, Bursts, Pausing, Scenario, Stream
from tests.simulation.seeds import seeds


@seeds(0, 1, 2)
def test_the_promises_hold_through_every_fault_and_everything_drains(seed):
    assert Scenario(seed, FAULTS).run().broken == []


@seeds(3)
def test_the_promises_hold_while_windows_and_lineups_are_full(seed):
    assert Bursts(seed, FAULTS).run().broken == []


@seeds(4, 5)
def test_outages_of_the_server_the_link_or_the_store_cost_no_attempt(seed):
    checkers = Scenario(seed, OUTAGES if seed % 3 else ("restart_worker",)).run()
    checkers.nothing_was_lost()
    assert checkers.broken == []


@seeds(5)
def test_steps_of_the_clock_cost_no_attempt_and_change_no_run_time(seed):
    checkers = Scenario(seed, ("step_clock", "step_clock", "freeze_server", "crash_server")).run()
    checkers.nothing_was_lost()
    checkers.run_times_were_recorded()
    assert checkers.broken == []


@seeds(4)
def test_changes_of_the_policy_cost_no_attempt(seed):
    scenario = (Scenario, Pausing, Bursts)[seed % 3]
    checkers = scenario(seed, ("change_policy", "change_policy", "fail_commits")).run()
    checkers.nothing_was_lost()
    assert checkers.broken == []


@seeds(6)
def test_bookings_open_on_time_and_a_silent_worker_is_never_shown_as_free(seed):
    checkers = Scenario(seed, () if seed % 20 < 10 else ("partition",)).run()
    if seed % 20 < 10:
        checkers.bookings_opened_on_time()
    assert checkers.broken == []


@seeds(7)
def test_a_wide_job_is_not_overtaken_for_ever_whatever_fails(seed):
    assert Stream(seed, OUTAGES).run().broken == []


@seeds(0)
def test_the_promises_hold_through_every_fault_at_any_step_of_a_pause(seed):
    assert Pausing(seed, FAULTS).run().broken == []


@pytest.mark.soak
@seeds(1, 2)
def test_a_crash_of_the_server_or_a_worker_at_any_step_of_a_pause_costs_no_attempt(seed):
    scenario = Pausing(seed, OUTAGES if seed % 2 else ("restart_worker",))
    scenario.run().nothing_was_lost()
    assert scenario.checkers.broken == []
    assert any(host.pauses for host in scenario.hosts)


@pytest.mark.soak
@seeds(3)
def test_bookings_open_on_time_although_pauses_take_time_and_fail(seed):
    checkers = Pausing(seed, ()).run()
    checkers.bookings_opened_on_time()
    assert checkers.broken == []


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(5573, id="a paused attempt is chosen to be paused"),
        pytest.param(6253, id="a job starts beside a pausable one just before a booking"),
    ],
)
def test_rare_runs_with_pauses(seed):
    checkers = Pausing(seed, ()).run()
    checkers.bookings_opened_on_time()
    assert checkers.broken == []


def test_a_seed_reproduces_its_run():
    first, second = Scenario(7, FAULTS), Scenario(7, FAULTS)
    first.run()
    second.run()
    assert first.world.history == second.world.history and len(first.world.history) > 50


def ignore_the_epoch(monkeypatch):
    monkeypatch.setattr(Store, "transaction", lambda store: store._transaction("cannot write"))


def believe_any_hello(monkeypatch):
    receive = Sessions.receive

    def credulous(sessions, worker, packet, now):
        if isinstance(packet, Up) and packet.number == 1:
            sessions._welcomed[worker] = 0, packet.session
        return receive(sessions, worker, packet, now)

    monkeypatch.setattr(Sessions, "receive", credulous)


def accept_any_attempt(monkeypatch):
    held = WorkerState.held

    def lax(worker, key):
        return held(worker, key) or next(
            (run for run in worker.attempts() if run.attempt.key[:2] == key[:2]), None
        )

    monkeypatch.setattr(WorkerState, "held", lax)


def send_before_the_commit(monkeypatch):
    write = CommitLoop._write

    def hasty(site):
        write(site)
        site._deliver()
        site.gateway.begin_batch()

    monkeypatch.setattr(CommitLoop, "_write", hasty)


def earmark_nothing(monkeypatch):
    monkeypatch.setattr(EarmarkPlanner, "earmark", lambda *arguments: [])


def forget_strays(monkeypatch):
    reported = Reports.reported

    def careless(reports, worker, report):
        reported(reports, worker, report)
        worker.unknown_attempts.clear()

    monkeypatch.setattr(Reports, "reported", careless)


@pytest.mark.parametrize(
    ("break_a_fence", "faults", "first_seed"),
    [
        (ignore_the_epoch, ("replace_server",), 0),
        (believe_any_hello, ("garble_link", "crash_server"), 66),
        (accept_any_attempt, ("garble_link",), 90),
        (send_before_the_commit, ("fail_commits",), 0),
        (forget_strays, ("partition",), 2),
    ],
)
def test_the_checkers_notice_a_broken_fence(monkeypatch, caplog, break_a_fence, faults, first_seed):
    break_a_fence(monkeypatch)
    assert any(Scenario(seed, faults).run().broken for seed in range(first_seed, first_seed + 60))
    caplog.clear()


def test_the_checkers_notice_starvation(monkeypatch):
    earmark_nothing(monkeypatch)
    assert any(Stream(seed, ()).run().broken for seed in range(10))


def overlook_lineups_in_a_hello(monkeypatch):
    joined = Reports.joined

    def hasty(reports, machine, report):
        report.lined_up.clear()
        joined(reports, machine, report)

    monkeypatch.setattr(Reports, "joined", hasty)


def add_to_a_dropped_lineup(monkeypatch):
    add = PrefetchQueue.add
    monkeypatch.setattr(
        PrefetchQueue, "add", lambda queue, more: (queue.begin(more.behind), add(queue, more))
    )


@pytest.mark.parametrize("break_a_fence", [overlook_lineups_in_a_hello, add_to_a_dropped_lineup])
def test_the_checkers_notice_a_lineup_that_runs_behind_the_servers_back(monkeypatch, caplog, break_a_fence):
    break_a_fence(monkeypatch)
    assert any(Bursts(seed, ("replace_server",)).run().broken for seed in range(60))
    caplog.clear()
