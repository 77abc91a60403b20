import pytest

from dibs.core.events import EndClaims
from dibs.model import limits
from dibs.model.multi_site import MultiSiteBooking, SiteBooking
from dibs.model.protocol.peer_messages import BookingRequest, Verb
from dibs.model.resources import ONE_CPU
from dibs.model.text.units import DAY
from dibs.server.peers.inbound.bookings import PeerBookings
from dibs.server.peers.outbound.coordinator import Coordinator
from tests.simulation.federation import Federation
from tests.simulation.seeds import seeds
from tests.simulation.world import START


@seeds(8, 9)
def test_sites_converge_on_all_booked_or_none_through_every_fault(seed):
    assert Federation(seed).run().broken == []


def test_without_faults_bookings_and_changes_are_both_made_and_refused():
    runs = [Federation(seed, ()).run() for seed in range(3)]
    assert not any(run.broken for run in runs)
    assert len(set().union(*(run.outcomes() for run in runs))) == 4


def confirm_unheard(monkeypatch):
    monkeypatch.setattr(Coordinator, "_confirm", Coordinator._complete)


def confirm_what_has_lapsed(monkeypatch):
    monkeypatch.setattr(PeerBookings, "_intact", lambda lender, loan: loan.held is not None)


def cancel_only_once(monkeypatch):
    gather = Coordinator._queue_steps

    def careless(coordinator, joint, outbox, parts):
        gather(coordinator, joint, outbox, parts := list(parts))
        for part in parts:
            part.answered |= part.over
        coordinator._peer_table.put_multi_site_booking(joint, 0)

    monkeypatch.setattr(Coordinator, "_queue_steps", careless)


@pytest.mark.parametrize(
    ("break_a_fence", "fault", "first_seed"),
    [
        (confirm_unheard, "partition", 0),
        (confirm_what_has_lapsed, "crash_at_next_commit", 35),
        (cancel_only_once, "partition", 2),
    ],
)
def test_the_checkers_notice_a_broken_fence(monkeypatch, caplog, break_a_fence, fault, first_seed):
    break_a_fence(monkeypatch)
    assert any(Federation(seed, (fault,)).run().broken for seed in range(first_seed, first_seed + 60))
    caplog.clear()


def test_a_peer_with_too_many_bookings_is_told_so_and_can_still_cancel(monkeypatch):
    monkeypatch.setattr(limits, "PEER_BOOKINGS", 1)
    federation = Federation(0, ())
    a, b = federation.members["a"], federation.members["b"]
    for name in "zy":
        joint = MultiSiteBooking(
            name,
            "ada",
            [SiteBooking(f"{name}.0", "b", "b", BookingRequest(ONE_CPU, START + 10**7, START + 10**8))],
            0,
        )
        federation.world.run(4000)
        a.post(lambda joint=joint: a.coordinator.begin(joint))
    federation.world.run(4000)
    assert "1 bookings here" in a.site.store.peers.multi_site_booking("y").failure
    a.post(lambda: a.site.apply(EndClaims(list(a.claims()))))
    federation.world.run(4000)
    assert not b.claims()


@pytest.mark.parametrize("silent_ms", [60_000, 2 * DAY])
def test_room_held_for_a_move_is_freed_though_the_booking_ended_while_its_site_was_silent(silent_ms):
    federation = Federation(0, ())
    world, here, there = federation.world, federation.members["a"], federation.members["b"]
    part = SiteBooking("j.b", "b", "b", BookingRequest(ONE_CPU, START + 8000, START + 9000))
    world.run(1000)
    here.post(lambda: here.coordinator.begin(MultiSiteBooking("j", "ada", [part], here.site.now)))
    world.run(1000)
    later = {"j.b": BookingRequest(ONE_CPU, START + 9 * DAY, START + 10 * DAY)}
    here.post(lambda: here.coordinator.change(here.site.store.peers.multi_site_booking("j"), later))
    world.run(1000, until=lambda: here.site.store.peers.multi_site_booking("j").verb is Verb.CONFIRM)
    world.cut_off.add("b")  # The order to confirm is on its way, and no answer will come back.
    world.run(20_000)
    assert [claim.start for claim in there.claims().values()] == [START + 9 * DAY]
    here.now = lambda: START + world.now + silent_ms
    world.run(10_000)
    world.cut_off.clear()
    world.run(10_000)
    assert not there.claims()
