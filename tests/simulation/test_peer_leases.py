"""A lease that site a holds at site b, with the production coordinator and owner, on a virtual clock."""

import pytest

from dibs.core.events import Book, EndClaims, Renew, SetQuota
from dibs.model.multi_site import MultiSiteBooking, SiteBooking
from dibs.model.protocol.peer_messages import BookingRequest, Step, Verb
from dibs.model.records import Claim, Quota
from dibs.model.resources import ONE_CPU, Shape
from dibs.model.states import ClaimState, Kind
from dibs.model.text.units import HOUR, MINUTE, SECOND
from dibs.server.peers.inbound.bookings import HOLD_MS, PeerBookings, Rights
from tests.simulation.federation import Federation
from tests.support.tiers import by_tier

TTL_MS = 40 * SECOND


class Holder:
    def __init__(self, seed=0):
        federation = Federation(seed, ())
        self.world, self.a, self.b = federation.world, federation.members["a"], federation.members["b"]
        self.world.run(1000)

    def ask(self):
        now = self.a.now()
        lease = Claim(0, Kind.LEASE, "ada", ONE_CPU, ClaimState.WAITING, now, ttl_ms=TTL_MS)
        part = SiteBooking("j.0", "b", "", BookingRequest(ONE_CPU, now, now, lease=True))
        booking = MultiSiteBooking("j", "ada", [part], now)
        self.a.post(lambda: self.a.coordinator.begin_lease(booking, lease, lambda booking: None))

    def take(self):
        self.ask()
        self.world.run(1000)
        return self

    def apply(self, member, event, then_ms=6000):
        member.post(lambda: member.site.apply(event))
        self.world.run(then_ms)

    def renew(self, then_ms=10_000):
        self.apply(self.a, Renew(self.here.id), then_ms)

    @property
    def here(self):
        return self.a.rows(Claim, "claims")[0]

    @property
    def there(self):
        return self.b.rows(Claim, "claims", "id = 1")[0]


def longest_booking(length_ms):
    return SetQuota("nobody", Quota(time_limits=(("max_booking_length", length_ms),)), admin=True)


@pytest.mark.parametrize("seed", range(by_tier(check=1, test=2, soak=50)))
def test_a_renewed_lease_outlasts_bad_links_and_crashes_and_ends_at_both_sites_with_silence(seed):
    holder = Holder(seed).take()
    world = holder.world
    world.loss = world.repeats = world.delays = 0.3
    for _ in range(12):
        holder.renew()
        world.rng.choice([holder.a, holder.b]).crash()
        world.run(1000)
    assert holder.here.state is holder.there.state is ClaimState.ACTIVE
    world.loss = world.repeats = world.delays = 0
    world.run(TTL_MS + 2000)
    assert holder.here.state is ClaimState.EXPIRED and not holder.b.claims()


@pytest.mark.parametrize(("answered", "lasts_ms"), [(False, HOLD_MS), (True, TTL_MS + HOLD_MS)])
def test_the_owner_ends_the_lease_of_a_site_that_has_died(answered, lasts_ms):
    holder = Holder()
    holder.ask()
    holder.world.run(500, until=lambda: not answered and holder.b.claims())
    holder.a.crash()
    holder.a.down_until = HOUR
    holder.world.run(lasts_ms - 2000)
    assert holder.there.state is ClaimState.ACTIVE
    holder.world.run(4000)
    assert holder.there.state is ClaimState.EXPIRED


def test_a_lease_lasts_no_longer_than_a_booking_could_and_is_not_renewed_past_a_lowered_limit():
    holder = Holder()
    holder.apply(holder.b, longest_booking(HOUR))
    holder.take()
    assert holder.here.end - holder.here.start == HOUR
    holder.apply(holder.b, longest_booking(MINUTE))
    holder.renew()
    assert "is no longer renewed" in holder.here.note and "is now 1m" in holder.here.note
    for _ in range(6):
        holder.renew()
    assert holder.here.state is ClaimState.EXPIRED and not holder.b.claims()


def test_the_holder_follows_the_end_that_the_owners_bookings_give_the_lease():
    holder = Holder()
    b, start = holder.b, holder.b.now() + HOUR
    whole = Shape((("cpu", 2000),))
    wanted = Claim(b.site.store.next_id(), Kind.BOOKING, "bob", whole, ClaimState.CONFIRMED, 0)
    wanted.start, wanted.end = start, start + HOUR
    holder.apply(b, Book([b.site.view.planner(b.now()).find(wanted).booking]))
    holder.take()
    assert start - SECOND < holder.here.end <= start
    holder.apply(b, EndClaims([wanted.id]))
    assert holder.here.end - holder.here.start == 12 * HOUR
    holder.apply(b, EndClaims([wanted.id + 1]))
    assert (holder.here.state, holder.here.note) == (ClaimState.EXPIRED, "b has withdrawn it")


def test_a_peer_cannot_stretch_its_lease_as_if_it_were_a_booking():
    holder = Holder().take()
    b, end = holder.b, holder.there.end
    longer = BookingRequest(ONE_CPU, holder.there.start, end + HOUR)
    for verb in (Verb.HOLD, Verb.CONFIRM, Verb.SETTLE):
        b.post(
            lambda verb=verb: PeerBookings(b.site, Rights("a", "nobody")).take(Step("j.0", 9, verb, longer))
        )
    holder.world.run(10)
    assert [claim.end for claim in b.claims().values()] == [end]


@pytest.mark.parametrize("granted_here", [False, True])
def test_a_lease_that_nobody_waits_for_any_more_ends_at_once_at_both_sites(granted_here):
    holder = Holder()
    holder.ask()
    holder.world.run(500, until=(holder.a if granted_here else holder.b).claims)
    assert bool(holder.a.claims()) == granted_here and holder.b.claims()
    holder.a.post(lambda: holder.a.coordinator.abandon("j", "unwanted"))
    holder.world.run(2000)
    assert not holder.a.claims() and not holder.b.claims()
