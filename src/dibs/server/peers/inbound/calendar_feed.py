"""Builds what a peer may see of this site: capacity and busy intervals, but never who or what is busy."""

from collections.abc import Iterator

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
        )

    def _charged(self) -> list[Busy]:
        wanted = Claim(0, Kind.BOOKING, self._rights.user, ONE_CPU, ClaimState.CONFIRMED, 0, end=NEVER)
        held = self._commit_loop.view.planner(self._commit_loop.now).charged(wanted, spared=self._refs())
        return [Busy(start, end, _without_kinds(grant)) for start, end, grant in held]

    def _refs(self) -> dict[int, str]:
        lent = self._commit_loop.store.peers.peer_bookings(self._rights.token)
        return {
            claim: peer_booking.ref
            for peer_booking in lent
            for claim in (peer_booking.booking, peer_booking.hold)
            if claim
        }

    def _update(self) -> None:
        workers = self._commit_loop.view.workers
        seen, self._seen = self._seen, {name: (worker, worker.version) for name, worker in workers.items()}
        if seen == self._seen:
            return
        refs, count = self._refs(), next(self._counter)
        for name in [name for name in seen | self._seen if seen.get(name) != self._seen.get(name)]:
            shared = name in workers and self._rights.may_use(workers[name])
            page = _page(workers[name], refs) if shared else None
            if page != self._pages.get(name, (0, None))[1]:
                self._pages[name], self._count = (count, page), count

    def offers(self, needs: Needs, now: int) -> PeerOffers:
        wanted = leases.wanted_lease(self._commit_loop, self._rights, needs, 2 * MINUTE)
        try:
            found = leases.offers(self._commit_loop, wanted, now)
        except BusyError as busy:
            return PeerOffers([], can_lease=True, cause=busy.message)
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


def _page(worker: Worker, refs: dict[int, str]) -> Page:
    busy = []
    for run in worker.runs.values():
        grace_ms = run.task_range.spec.grace_ms if run.task_range.spec.preemptible else None
        busy.append(Busy(0, run.ends_at, _without_kinds(run.grant), refs.get(run.task_range.job), grace_ms))
    busy += (
        Busy(claim.start, claim.end, _without_kinds(claim.grant), refs.get(claim.id))
        for claim in worker.calendar
    )
    machine = worker.machine
    return Page(
        host_of(worker), machine.total, machine.swap_bytes, worker.online and not machine.drained, busy
    )
