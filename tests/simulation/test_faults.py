"""A failure names its seed. DIBS_SEEDS=5000-9999 runs others."""

import pytest

from dibs.core.reports import Reports
from dibs.model.packets import Up
from dibs.server.sessions import Sessions
from dibs.store.store import Store
from tests.simulation.scenario import FAULTS, OUTAGES, Scenario
from tests.simulation.seeds import seeds


@seeds
def test_the_promises_hold_through_every_fault_and_everything_drains(seed):
    assert Scenario(seed, FAULTS).run().broken == []


@seeds
def test_outages_of_the_server_the_link_or_the_store_cost_no_attempt(seed):
    checkers = Scenario(seed, OUTAGES if seed % 3 else ("restart_worker",)).run()
    checkers.nothing_was_lost()
    assert checkers.broken == []


@seeds
def test_bookings_open_on_time_and_a_silent_worker_is_never_shown_as_free(seed):
    checkers = Scenario(seed, () if seed % 2 else ("partition",)).run()
    if seed % 2:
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
            sessions._offers[worker] = 0, packet.session
        return receive(sessions, worker, packet, now)

    monkeypatch.setattr(Sessions, "receive", credulous)


def forget_strays(monkeypatch):
    reported = Reports.reported

    def careless(reports, worker, report):
        reported(reports, worker, report)
        worker.strays.clear()

    monkeypatch.setattr(Reports, "reported", careless)


@pytest.mark.parametrize(
    ("break_a_fence", "faults"),
    [
        (ignore_the_epoch, ("replace_server",)),
        (believe_any_hello, ("garble_link", "crash_server")),
        (forget_strays, ("partition",)),
    ],
)
def test_the_checkers_notice_a_broken_fence(monkeypatch, caplog, break_a_fence, faults):
    break_a_fence(monkeypatch)
    assert any(Scenario(seed, faults).run().broken for seed in range(30))
    caplog.clear()
