"""Knows the site's users and groups, and counts each attempt and claim against the right ones.

Work counts against its user, and against one of the user's groups if they have any. A user's limits come from
their own quota, and otherwise from the default quota. A group's quota limits the sum over its members.
"""

from collections import defaultdict
from collections.abc import Callable, Collection

from dibs.core.events import EventContext
from dibs.core.queue.fair_share import Share, least_left
from dibs.core.queue.usage_table import UsageTable
from dibs.core.workers.active_attempt import ActiveAttempt
from dibs.core.workers.capacity import Capacity, exceeded, give, take, tightest, times
from dibs.core.workers.fleet import Fleet
from dibs.model.policy import MAX_GRACE, Policy
from dibs.model.records import GROUP_ACCOUNT, Claim, Group, Quota, SchedulingSpec, Snapshot, UserUsage
from dibs.model.resources import CPU, GPU, Amounts
from dibs.model.text.timestamps import NEVER
from dibs.model.text.units import MINUTE, SECOND, WHOLE

SHORT_GRACE_MS = MINUTE
"""The grace that work gets when it must return capacity that is not its own, unless `max_grace` is set."""


class Shares(dict[str, Share]):
    """Maps each user to their `Share`, holds the groups' shares, and updates both as work starts and ends."""

    def __init__(self, context: EventContext, policy: Policy, fleet: Fleet) -> None:
        self._context = context
        self._policy = policy
        self._fleet = fleet
        self.default = Quota()
        self.groups: dict[str, Group] = {}
        self.group_shares: dict[str, Share] = {}
        self.memberships: dict[str, list[str]] = {}
        """The names of each member's groups, in alphabetical order."""
        self.governed = False
        """Whether any quota has limited a resource, or any group has existed, since the scheduler started."""
        self._holders: dict[Share, None] = {}
        self._changed: dict[Share, None] = {}
        """The shares with limits whose holdings have changed since `mark_attempts`."""
        self.touched: dict[Share, None] = {}
        """The shares that have changed in any way. `Quotas` reads and clears this."""
        self.usage = UsageTable()

    def __missing__(self, user: str) -> Share:
        share = self[user] = Share(UserUsage(user, usage_at=self._context.now))
        share.set_limits(Quota(), self.default)
        return share

    def load(self, snapshot: Snapshot) -> None:
        self.default, self.groups = snapshot.default_quota, {one.name: one for one in snapshot.groups}
        for account in snapshot.accounts:
            if not account.user.startswith(GROUP_ACCOUNT):
                self[account.user] = Share(account)
            elif (name := account.user.removeprefix(GROUP_ACCOUNT)) in self.groups:
                self.group_shares[name] = Share(account)
        self._apply_limits()

    # What an admin sets

    def set_quota(self, user: str | None, quota: Quota) -> None:
        if user is None:
            self.default = self._context.changes.default_quota = quota
        else:
            self._bring_up_to_date(self[user]).account.quota = quota
        self._apply_limits()

    def set_group(self, name: str, group: Group | None) -> None:
        """Changes a group, and counts all running work against the groups that its users then have."""
        self._context.changes.groups[name] = group
        if group:
            self.groups[name] = group
        elif self.groups.pop(name, None):
            self._holders.pop(self.group_shares.pop(name), None)
        for share in self.group_shares.values():
            self._bring_up_to_date(share).forget_holdings()
        self.usage = UsageTable()
        self._apply_limits()
        for own in self.values():
            for run in own.runs:
                before, spec = run.attempt.group, run.task_range.spec
                run.attempt.group, run.guaranteed = self.group_of(spec.user, spec.group), False
                if run.attempt.group:
                    self.group_shares[run.attempt.group].count(run, give)
                self.usage.count_attempt(self._counting(run), 1)
                if run.attempt.group != before and not run.is_claim:
                    self._context.changes.attempts[run.key] = run.attempt
                self._fleet.touch(run.worker)
            for booking in list(own.bookings.values()):
                self.add_booking(booking)
        for share in self.group_shares.values():
            self._measure(share)

    def _apply_limits(self) -> None:
        self._fleet.capacity_version += 1  # The limits decide what each lane may preempt, and so ever get.
        self.memberships = {}
        for name, group in sorted(self.groups.items()):
            if name not in self.group_shares:
                self.group_shares[name] = Share(UserUsage(GROUP_ACCOUNT + name, usage_at=self._context.now))
            self.group_shares[name].set_limits(group.quota, Quota())
            self.group_shares[name].guarantee = dict(group.guarantee)
            for member in group.members:
                self.memberships.setdefault(member, []).append(name)
        for share in self.values():
            share.set_limits(share.account.quota, self.default)
        self.governed |= bool(self.groups or self.default.most or any(share.most for share in self.values()))
        self._changed = dict.fromkeys((*self.values(), *self.group_shares.values()) if self.governed else ())
        self.usage.stale.update(dict.fromkeys((*self.values(), *self.group_shares.values())))

    # Which limits apply

    def group_of(self, user: str, chosen: str | None) -> str | None:
        """Returns the group that work counts against: the chosen one, or else the user's first."""
        names = self.memberships.get(user)
        return None if not names else chosen if chosen in names else names[0]

    def of(self, user: str, chosen: str | None) -> tuple[Share, ...]:
        """Returns the user's share, and then their group's if they have a group."""
        group = self.group_of(user, chosen)
        return (self[user],) if group is None else (self[user], self.group_shares[group])

    def limiting(self, user: str, chosen: str | None) -> tuple[Share, ...]:
        """Returns those shares of the user and their group that limit some resource."""
        return tuple([share for share in self.of(user, chosen) if share.most]) if self.governed else ()

    def quota(self, user: str) -> Quota:
        """Returns what has been set for this user alone."""
        return self[user].account.quota if user in self else Quota()

    def _quotas(self, user: str, chosen: str | None) -> list[tuple[Quota, str]]:
        """Lists the quotas from which a user inherits, with the words for each, most specific first."""
        group = self.group_of(user, chosen)
        in_group = [(self.groups[group].quota, f"group {group}'s")] if group else []
        return [(self.quota(user), f"{user}'s"), *in_group, (self.default, "the default quota's")]

    def max_priority(self, user: str, chosen: str | None) -> int:
        given = (quota.max_priority for quota, _ in self._quotas(user, chosen))
        return next((most for most in given if most is not None), 0)

    def time_limit(self, name: str, user: str, chosen: str | None) -> tuple[int, str]:
        """Returns one of the `TIME_LIMITS`, or NEVER, with words for it such as `the site's max_time`."""
        levels = [(quota.time_limits, whose) for quota, whose in self._quotas(user, chosen)]
        for limits, whose in (*levels, (self._policy.time_limits, "the site's")):
            if name in (given := dict(limits)):
                return given[name], f"{whose} {name}"
        return NEVER, name

    # What is left of them

    def least(self, spec: SchedulingSpec) -> Amounts:
        """Returns the least that a task would take, or that all the ranks of a job would."""
        least = times(self._fleet.least_grant(spec.shape) or spec.shape.least, spec.nodes)
        return least if spec.claim is None else self._fleet.pools.undrawn(spec, least)

    def quota_left(self, spec: SchedulingSpec, now: int, spared: Collection[object] = ()) -> Capacity:
        """Returns the most that a task may take if it starts now. A preemptible task has no such limit."""
        shares = () if spec.preemptible else self.limiting(spec.user, spec.group)
        return tightest(self.left_for(share, now, spec.claim_ms, spared) for share in shares)

    def left_for(self, share: Share, now: int, length_ms: int, spared: Collection[object] = ()) -> Capacity:
        """Returns what is left of one quota from now for that long, beside its bookings in that time."""
        if not (share.bookings or spared):
            return share.quota_left()
        ahead = least_left(share.most, share.periods(now, now + length_ms, spared))
        # An attempt that has outlasted its limit is in no period, but still holds its grant.
        return ahead if spared else tightest((ahead, share.quota_left()))

    def beyond_quota(self, spec: SchedulingSpec) -> bool:
        """Whether a preemptible task would exceed a quota if it started now."""
        shares = self.limiting(spec.user, spec.group) if spec.preemptible else ()
        return any(exceeded(share.quota_unused(), self.least(spec)) for share in shares)

    def mark_attempts(self) -> list[Share]:
        """Marks the preemptible attempts that are beyond a quota or within a guarantee.

        Returns the shares that have changed since the last call.
        """
        changed, self._changed = list(self._changed), {}
        reviewed: dict[ActiveAttempt, bool] = {}
        for share in changed:
            runs = list(share.preemptible_runs)
            over = runs and min(share.quota_unused().values(), default=0) < 0
            share.excess = set(runs) - share.fitting(share.most, runs) if over else set()
            for run in runs:
                reviewed.setdefault(run, run.guaranteed)
            if share.guarantee:
                users = [run for run in runs if any(name in share.guarantee for name, _ in run.counted)]
                kept = share.fitting(share.guarantee, users)
                reviewed.update((run, run in kept) for run in runs)
        for run, guaranteed in reviewed.items():
            beyond = any(run in share.excess for share in self._counting(run))
            if (beyond, guaranteed) != (run.beyond_quota, run.guaranteed):
                run.beyond_quota, run.guaranteed = beyond, guaranteed
                self._fleet.touch(run.worker)
        return changed

    # Fair share

    def usage_rank(self, spec: SchedulingSpec, now: int) -> tuple[float, float]:
        """Returns the weighted usage of the group and then of the user. A lone user counts as a group."""
        shares = self.of(spec.user, spec.group)
        return shares[-1].weighted_usage(now), shares[0].weighted_usage(now)

    def divide(self, members: Collection[tuple[str, str | None]]) -> dict[tuple[str, str | None], float]:
        """Divides the site by weight among groups, and then each group's part among these of its members."""
        tops = {(user, group): self.group_shares[group] if group else self[user] for user, group in members}
        inside: dict[Share, float] = defaultdict(float)
        for (user, _), top in tops.items():
            inside[top] += self[user].weight
        total = sum(top.weight for top in inside)
        return {key: top.weight / total * self[key[0]].weight / inside[top] for key, top in tops.items()}

    # What is held

    def hold(self, run: ActiveAttempt, loading: bool = False) -> None:
        spec = run.task_range.spec
        run.attempt.group = self.group_of(spec.user, spec.group)
        run.beyond_quota = run.guaranteed = False  # An inherited attempt must not keep its old owner's marks.
        if spec.preemptible and spec.grace_ms > SHORT_GRACE_MS:
            allowed_ms, _ = self.time_limit(MAX_GRACE, spec.user, spec.group)
            run.short_grace_ms = min(spec.grace_ms, SHORT_GRACE_MS if allowed_ms == NEVER else allowed_ms)
        run.counted, run.waived = self._amounts(run) if spec.pausable or run.pause else (run.grant, ())
        self._count(run, give, loading)

    def recount(self, run: ActiveAttempt) -> None:
        """Follows a change to an attempt's pause."""
        if (amounts := self._amounts(run)) != (run.counted, run.waived):
            self._count(run, take)
            run.counted, run.waived = amounts
            self._count(run, give)

    def _amounts(self, run: ActiveAttempt) -> tuple[Amounts, Amounts]:
        """Returns what counts against quotas, and the part of that which is not charged as usage.

        An attempt that waits to resume counts in full, so that new work cannot take its part of a quota.
        """
        counted = run.grant if run.pause and run.pause.held_by else run.whole
        rate = self._policy.pausable_charge if run.task_range.spec.pausable and run.supports_pause else 1
        idle = dict(run.lent) if run.is_paused else {}
        waived = ((name, n if name in idle else n - round(n * rate)) for name, n in counted)
        return counted, tuple(pair for pair in waived if pair[1])

    def release(self, run: ActiveAttempt, overcounted_ms: int = 0) -> None:
        """Stops counting an attempt. With `overcounted_ms`, it really ended that much earlier."""
        before = [(share, share.dominant) for share in self._counting(run)] if overcounted_ms else ()
        self._count(run, take)
        for share, dominant in before:
            share.refund(dominant, overcounted_ms)

    def _counting(self, run: ActiveAttempt) -> tuple[Share, ...]:
        own, group = self[run.task_range.spec.user], run.attempt.group
        return (own,) if group is None else (own, self.group_shares[group])

    def _count(
        self, run: ActiveAttempt, change: Callable[[Capacity, Amounts], None], loading: bool = False
    ) -> None:
        self.usage.count_attempt(shares := self._counting(run), 1 if change is give else -1)
        for share in shares:
            (share if loading else self._bring_up_to_date(share)).count(run, change)
            self._measure(share)

    def add_booking(self, booking: Claim) -> None:
        for share in self.of(booking.user, booking.group) if booking.counts else ():
            share.bookings[booking.id], self.touched[share] = booking, None

    def drop_booking(self, booking: Claim) -> None:
        for share in self.of(booking.user, booking.group):
            if share.bookings.pop(booking.id, None):
                self.note_change(share)

    def note_change(self, share: Share) -> None:
        self.touched[share] = self.usage.stale[share] = None
        if share.most or share.guarantee:
            self._changed[share] = None
            if self._fleet.preemptible_services:  # A service may have come to yield to a waiting lane.
                self._fleet.capacity_version += 1

    def record_run(self, run: ActiveAttempt, ran_ms: int, whole: bool) -> None:
        """Adds an ended attempt to its user's totals.

        An attempt that was cut short is not `whole`, and is left out of the prediction of run times.
        """
        spec = run.task_range.spec
        share = self._bring_up_to_date(self[spec.user])
        for name, amount in run.attempt.grant:
            if name == CPU:
                share.account.cpu_s += amount * ran_ms / (WHOLE * SECOND)
            elif name == GPU:
                share.account.gpu_s += amount * ran_ms / (WHOLE * SECOND)
        if whole and spec.limit_ms:
            history = run.attempt.pauses
            share.learn((run.ran_ms(self._context.now) if history else ran_ms) / spec.limit_ms)

    def site_resized(self) -> None:
        for share in list(self._holders):
            self._measure(self._bring_up_to_date(share))

    def _bring_up_to_date(self, share: Share) -> Share:
        now = self._context.now
        if now > (account := share.account).usage_at:
            account.usage_ms, account.usage_at = share.usage_ms(now), now
        self._context.changes.accounts[account.user] = account
        self.touched[share] = self.usage.stale[share] = None
        return share

    def _measure(self, share: Share) -> None:
        share.measure(self._fleet.total)
        if share.dominant:
            self._holders[share] = None
        else:
            self._holders.pop(share, None)
        self.note_change(share)
