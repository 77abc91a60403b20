"""Grants and renews leases, which hold capacity from now for as long as their client keeps renewing.

A lease takes the best offer. If there is none, the lease is refused with the cause, or with `--wait` is
queued like a task. Renewals cannot carry it past the site's longest lease age, or into a booking that needs
its capacity.

A lease at a peer has been granted there, and opens here on a proxy worker.
"""

from dibs.core.claims.lifecycle import Claims
from dibs.core.claims.offers import Offer, offers
from dibs.core.claims.timeline import needed_ms, unbooked
from dibs.core.events import EventContext, Renew, TakeLease
from dibs.core.jobs.admission import Admission
from dibs.core.jobs.user_limits import UserLimits
from dibs.core.placement.earmarks import Earmarks
from dibs.core.queue.guarantees import Guarantees
from dibs.core.queue.quotas import Quotas
from dibs.core.queue.shares import Shares
from dibs.core.workers.capacity import Capacity, exceeded, tightest, within
from dibs.core.workers.fleet import Fleet
from dibs.core.workers.gpu_access import Consider
from dibs.core.workers.worker import WorkerState
from dibs.model.errors import BusyError
from dibs.model.records import Claim
from dibs.model.resources import describe
from dibs.model.states import LIVE_CLAIM, ClaimState, Kind
from dibs.model.text.units import MINUTE, format_duration

_RECOVERY_MS = 2 * MINUTE
"""How long a lease's client may take to find the server again."""


class Leases:
    """Handles the requests to take and renew leases."""

    def __init__(
        self,
        context: EventContext,
        fleet: Fleet,
        shares: Shares,
        quotas: Quotas,
        claims: Claims,
        earmarks: Earmarks,
        admission: Admission,
        limits: UserLimits,
        guarantees: Guarantees,
    ) -> None:
        self._context = context
        self._fleet = fleet
        self._shares = shares
        self._quotas = quotas
        self._claims = claims
        self._earmarks = earmarks
        self._admission = admission
        self._limits = limits
        self._guarantees = guarantees

    def offers(self, lease: Claim, now: int) -> list[Offer]:
        lease.group = self._shares.group_of(lease.user, lease.group)
        lease.shape = self._limits.with_memory(lease.shape, lease.user, lease.group)
        self._admission.check_needs(spec := self._claims.spec(lease))
        _, rest = self._quotas.kept_from(spec)
        pooled = {name: left for name, (_, left) in self._fleet.pools.left_by_first_lanes(spec, now).items()}
        caps = tightest((self._shares.quota_left(spec, now), rest, pooled))
        self._guarantees.refresh()

        def caps_on(worker: WorkerState) -> Capacity:
            return tightest((caps, self._guarantees.caps_now(spec, worker, now)))

        return offers(self._fleet, self._earmarks, spec, caps_on, now, lease.fill)

    def take(self, event: TakeLease) -> None:
        lease = event.lease
        if lease.site:
            lease.expires_at = self._context.now + lease.ttl_ms
            self._claims.live[lease.id] = lease
            self._claims.activate(lease)
            return
        lease.group = self._limits.choose_group(lease.user, lease.group)
        self._admission.check_priority(lease.user, lease.group, lease.priority, event.admin)
        if found := self.offers(lease, self._context.now):
            self._claims.grant(lease, found[0].worker, found[0].grant, found[0].yields)
        elif event.wait:
            lease.expires_at = self._context.now + lease.ttl_ms
            self._claims.enqueue(lease)
        else:
            raise BusyError(f"the site is busy: {self._obstacle(lease)}", "use --wait to queue for it")

    def _obstacle(self, lease: Claim) -> str:
        spec, shape, now = self._claims.spec(lease), lease.shape, self._context.now
        least = self._fleet.least_grant(shape) or ()
        for share in self._shares.limiting(lease.user, lease.group):
            for name in exceeded(self._shares.left_for(share, now, spec.claim_ms), least):
                later = "" if exceeded(share.quota_left(), least) else ", once a booking has opened"
                return f"it would exceed {share.name}'s quota of {describe(name, share.most[name])}{later}"
        first, rest = self._quotas.kept_from(spec)
        if first and exceeded(rest, least):
            return (
                f"the rest of group {lease.group}'s quota is kept for {self._claims.named([first.head.job])}"
            )
        pools = self._fleet.pools
        for name in exceeded(pools.free, shape.least):
            return f"the site has {describe(name, max(0, pools.free[name]))} free"
        for name in exceeded(unbooked(pools, needed_ms(spec), now), shape.least):
            ids = [
                one.id for one in pools.calendar.during(now, now + needed_ms(spec)) if name in dict(one.grant)
            ]
            return f"what is free of {name} is set aside for {self._claims.named(ids)}"
        for name, (first, left) in pools.left_by_first_lanes(spec, now).items():
            if exceeded({name: left}, shape.least):
                return f"what is free of {name} is set aside for {self._claims.named([first.head.job])}"
        if not self._fleet.least_grant(shape):
            return f"no worker that could hold it runs {lease.user}'s jobs"
        for worker in self._fleet.with_capacity(shape):
            if worker.fit(shape, worker.free):
                if not worker.fit(shape, within(worker.free, self._guarantees.caps_now(spec, worker, now))):
                    return f"what is free is guaranteed to {self._guarantees.for_spec(spec, now).owed_to}"
                ids = [earmark.job for earmark in self._earmarks.get(worker, ())]
                holder = self._claims.named(ids or [claim.id for claim in worker.calendar[:1]])
                return f"what is free on {worker.name} is set aside for {holder}"
        for claim in map(self._claims.live.__getitem__, self._claims.open):
            inner = self._claims.open[claim.id]
            if (
                claim.user == lease.user
                and claim.counts
                and claim.shape.needs_worker
                and inner.fit(shape, inner.free)
            ):
                return (
                    f"the capacity is in your own {claim.kind} {claim.id}, "
                    f"which jobs enter with --{claim.kind}"
                )
        for worker in self._fleet.with_capacity(shape):
            if worker.fit(shape, worker.free, gpus=Consider.ALL):
                return worker.closed_gpus(shape)[0]
        return "no worker has that much free now"

    def renew(self, event: Renew) -> None:
        lease = self._claims.live.get(event.lease)
        if lease is None or lease.state not in LIVE_CLAIM:
            raise BusyError(f"lease {event.lease} has ended", "take a new one")
        now = self._context.now
        if lease.state is ClaimState.ACTIVE and lease.expires_at >= (end := self._claims.end_of(lease)):
            limit = self._limits.lease_age(lease)[1]
            why = "a booking needs its capacity" if end < lease.end else f"it reaches {limit}"
            why = f"{lease.site} takes it back" if lease.site else why
            raise BusyError(f"lease {lease.id} must end in {format_duration(end - now)}, when {why}")
        lease.ttl_ms = event.ttl_ms or lease.ttl_ms
        lease.expires_at = now + lease.ttl_ms
        self._claims.touch(lease)

    def excess(self, lease: Claim, until: int) -> str | None:
        """Says which limit an open lease would exceed by lasting until then. Only a lowered limit can."""
        age_ms, words = self._limits.lease_age(lease)
        if min(until, lease.end) > lease.start + age_ms:
            return f"{words} is now {format_duration(age_ms)}"
        for share in self._shares.limiting(lease.user, lease.group):
            for name in exceeded(share.quota_left(), tuple((name, 0) for name, _ in lease.grant)):
                return f"{share.name}'s quota is now {describe(name, share.most[name])}"
        return None

    def leave_to_jobs(self, lease_id: int) -> None:
        """Lets an open lease last without renewals until its last task ends, or until it must end anyway."""
        lease = self._claims.live.get(lease_id)
        if lease and lease.state is ClaimState.ACTIVE:
            lease.step, lease.ttl_ms, lease.expires_at = True, lease.end - lease.start, lease.end
            self._claims.touch(lease)

    def extend_timeouts(self, extra_ms: int, outage: bool) -> None:
        """Extends every lease by a time in which the server could receive no renewal.

        After an outage, clients also get time to find the server again.
        """
        now = self._context.now
        for claim in (
            self._claims.live[claim_id] for claim_id in (*self._claims.open, *self._claims.waiting)
        ):
            if claim.kind is Kind.LEASE:
                claim.expires_at += extra_ms
                if outage:
                    claim.expires_at = min(now + claim.ttl_ms, max(claim.expires_at, now + _RECOVERY_MS))
                self._claims.watch_lease(claim)
