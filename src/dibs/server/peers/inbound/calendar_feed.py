"""Builds what a peer may see of this site: capacity and busy intervals, but never who or what is busy."""

from collections.abc import Iterator

from msgspec.structs import replace

from dibs.core.view import (
    Worker,
)
from dibs.model.errors import BusyError
from dibs.model.protocol.peer_messages import (
    Busy,
    Page,
    PeerCalendar,
    PeerLeases,
    PeerOffers,
    PeerPools,
    SeenLease,
    SeenOffer,
    Version,
)
from dibs.model.records import Claim
from dibs.model.resources import KIND, ONE_CPU, Amounts, Needs
from dibs.model.states import ClaimState, Kind
from dibs.model.text.timestamps import NEVER
from dibs.model.text.units import MINUTE
from dibs.server.engine.commit_loop import CommitLoop
from dibs.server.peers.inbound import leases
from dibs.server.peers.inbound.bookings import Rights, host_of


class Publisher:
    """Produces the calendar, offers and leases for one peer. The calendar can be sent as changes only."""

    def __init__(self, commit_loop: CommitLoop, rights: Rights, counter: Iterator[int]) -> None:
        """`counter` is shared by all the site's publishers, so that no version is used twice in an epoch."""
        self._commit_loop = commit_loop
        self._rights = rights
        self._counter = counter
        self._first = self._count = next(counter)
        self._pages: dict[str, tuple[int, Page | None]] = {}
        """Each worker's page, with the count at which it last changed.

        The page is None if the worker is gone.
        """
        self._pools = PeerPools()
        self._seen: dict[str, tuple[Worker, int]] = {}

    def calendar(self, since: Version | None) -> PeerCalendar:
        self._update()
        commit_loop = self._commit_loop
        if since and not (since[0] == commit_loop.store.epoch and self._first <= since[1] <= self._count):
            since = None
        pages = {
            name: page for name, (count, page) in self._pages.items() if (count > since[1] if since else page)
        }
        quota = tuple(sorted(commit_loop.view.share(self._rights.user).most.items()))
        return PeerCalendar(
            (commit_loop.store.epoch, self._count),
            since,
            pages,
            quota,
            commit_loop.settings.default_mem_bytes,
            self._charged() if quota else [],
            self._rights.expires_at or NEVER,
            self._pools,
        )

    def _charged(self) -> list[Busy]:
        wanted = Claim(0, Kind.BOOKING, self._rights.user, ONE_CPU, ClaimState.CONFIRMED, 0, end=NEVER)
        held = self._commit_loop.view.planner(self._commit_loop.now).charged(wanted, spared=self._refs())
        # The coordinator models what it is lent as a quota, which this user's other work does not use up.
        lent = dict(self._rights.lends).keys() - self._commit_loop.view.share(self._rights.user).most.keys()
        return [
            Busy(start, end, tuple(pair for pair in _without_kinds(grant) if pair[0] not in lent))
            for start, end, grant in held
        ]

    def _refs(self) -> dict[int, str]:
        lent = self._commit_loop.store.peers.peer_bookings(self._rights.token)
        return {
            claim: peer_booking.ref
            for peer_booking in lent
            for claim in (peer_booking.booking, peer_booking.hold)
            if claim
        }

    def _update(self) -> None:
        workers, pools = self._commit_loop.view.workers, self._commit_loop.view.pools
        seen, self._seen = self._seen, {one.name: (one, one.version) for one in (*workers.values(), pools)}
        if seen == self._seen:
            return
        refs, count = self._refs(), next(self._counter)
        for name in [name for name in seen | self._seen if seen.get(name) != self._seen.get(name)]:
            shared = name in workers and self._rights.may_use(workers[name])
            page = _page(workers[name], refs) if shared else None
            if page != self._pages.get(name, (0, None))[1]:
                self._pages[name], self._count = (count, page), count
        if (lent := self._lent_pools(pools, refs)) != self._pools:
            self._pools, self._count = lent, count

    def _lent_pools(self, pools: Worker, refs: dict[int, str]) -> PeerPools:
        lent = tuple(pair for pair in self._rights.lends if pair[0] in pools.total)
        shown = {name for name, (_, page) in self._pages.items() if page}
        busy = [
            replace(one, grant=grant)
            for worker, one in (_busy(pools, refs) if lent else ())
            if worker not in shown and (grant := tuple(pair for pair in one.grant if pair[0] in dict(lent)))
        ]
        return PeerPools(tuple((name, pools.total[name]) for name, _ in lent), lent, busy)

    def offers(self, needs: Needs, now: int) -> PeerOffers:
        try:
            wanted = leases.wanted_lease(self._commit_loop, self._rights, needs, 2 * MINUTE)
            found = leases.offers(self._commit_loop, wanted, now)
        except BusyError as busy:
            never = leases.beyond_terms(self._commit_loop, self._rights, needs)
            return PeerOffers([], can_lease=True, cause=busy.message, never=never)
        seen = [
            SeenOffer(
                one.worker.name,
                tuple((name, max(0, one.capacity.get(name, 0))) for name, _ in one.worker.whole),
                one.grant,
                min(one.until, self._rights.expires_at or NEVER),
                one.rank,
            )
            for one in found
        ]
        return PeerOffers(seen, can_lease=True)

    def leases(self) -> PeerLeases:
        """Lists the leases on the workers that the peer may use, but for its own, which it knows better."""
        view, own = self._commit_loop.view, self._refs()
        return PeerLeases(
            [
                SeenLease(one.id, one.worker or "", one.grant, one.start, one.expires_at, view.end_of(one))
                for one in view.claims.values()
                if one.kind is Kind.LEASE
                and one.state is ClaimState.ACTIVE
                and not (one.site or one.id in own)
                and self._rights.may_use(view.worker_of(one))
            ]
        )


def _without_kinds(grant: Amounts) -> Amounts:
    return tuple(pair for pair in grant if not pair[0].startswith(KIND))


def _busy(place: Worker, refs: dict[int, str]) -> Iterator[tuple[str | None, Busy]]:
    """Yields all that holds capacity of a worker or of the site's pools, each with the name of its worker."""
    for run in place.runs.values():
        grace_ms = run.task_range.spec.grace_ms if run.task_range.spec.preemptible else None
        busy = Busy(0, run.ends_at, _without_kinds(run.grant), refs.get(run.task_range.job), grace_ms)
        yield run.attempt.worker, busy
    for claim in place.calendar:
        yield claim.worker, Busy(claim.start, claim.end, _without_kinds(claim.grant), refs.get(claim.id))


def _page(worker: Worker, refs: dict[int, str]) -> Page:
    machine, busy = worker.machine, [one for _, one in _busy(worker, refs)]
    return Page(
        host_of(worker), machine.total, machine.swap_bytes, worker.online and not machine.drained, busy
    )
