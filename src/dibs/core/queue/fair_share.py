"""Tracks what each user holds and has used, for fair share, quotas and predicted run times.

A user's usage is their dominant share summed over time, and it halves every week. The dominant share is the
largest fraction that they hold of any one resource: with 10% of the site's CPUs and 50% of its GPUs, it is
0.5. Among equal priorities, the user with the least usage for their weight goes first.
"""

from collections.abc import Callable, Iterable
from math import exp, log

from dibs.core.events import EventContext
from dibs.core.workers.capacity import Capacity, give, take
from dibs.core.workers.fleet import Fleet
from dibs.core.workers.worker import ActiveAttempt
from dibs.model.records import Quota, SchedulingSpec, UserUsage
from dibs.model.resources import CPU, DEVICE, GPU, KIND, Amounts
from dibs.model.text.units import DAY, HOUR, SECOND, WHOLE

HALF_LIFE_MS = 7 * DAY
_DECAY_MS = HALF_LIFE_MS / log(2)
_ADVANCE_MS = HOUR
"""What a user holds now counts as used for this long already.

Otherwise one user could take every slot of a burst.
"""
_UNLIMITED_RUN_MS = DAY


class Share:
    """One user's current holdings and past usage."""

    __slots__ = ("account", "charged", "dominant", "fraction", "held", "held_by_services")

    def __init__(self, account: UserUsage) -> None:
        self.account = account
        self.held: Capacity = {}
        self.charged: Capacity = {}
        """The part of `held` that counts against the quota."""
        self.held_by_services: Capacity = {}
        """The part of `charged` that services hold."""
        self.dominant = 0.0
        """The largest fraction of any one of the site's resources that the user holds."""
        self.fraction = _mean(account.used_fractions)

    def usage_ms(self, now: int) -> float:
        kept = exp((self.account.usage_at - now) / _DECAY_MS) if now > self.account.usage_at else 1.0
        return self.account.usage_ms * kept + self.dominant * _DECAY_MS * (1 - kept)

    def weighted_usage(self, now: int) -> float:
        """Returns the user's usage divided by their weight. The user with the smallest goes first."""
        return (self.usage_ms(now) + self.dominant * _ADVANCE_MS) / self.account.quota.weight

    def predicted_ms(self, spec: SchedulingSpec) -> float:
        """Guesses a task's run time from how much of their limits the user's last two tasks used.

        The guess only orders tasks. No promise rests on it.
        """
        return _UNLIMITED_RUN_MS if spec.limit_ms is None else max(1.0, spec.limit_ms * self.fraction)

    def quota_left(self) -> Capacity:
        return {name: most - self.charged.get(name, 0) for name, most in self.account.quota.most}


class Shares(dict[str, Share]):
    """Maps each user to their `Share`, and updates it as their attempts start and end."""

    def __init__(self, context: EventContext, fleet: Fleet) -> None:
        self._context = context
        self._fleet = fleet
        self.holders: dict[str, None] = {}
        self.limited_users: set[str] = set()
        """The users whose quota limits some resource."""

    def load(self, account: UserUsage) -> None:
        self[account.user] = Share(account)
        if account.quota.most:
            self.limited_users.add(account.user)

    def __missing__(self, user: str) -> Share:
        share = self[user] = Share(UserUsage(user, usage_at=self._context.now))
        return share

    def quota(self, user: str) -> Quota:
        return self[user].account.quota if user in self else Quota()

    def set_quota(self, user: str, quota: Quota) -> None:
        self._bring_up_to_date(user).account.quota = quota
        (self.limited_users.add if quota.most else self.limited_users.discard)(user)

    def hold(self, run: ActiveAttempt, loading: bool = False) -> None:
        user = run.task_range.spec.user
        self._count(self[user] if loading else self._bring_up_to_date(user), run, give)

    def release(self, run: ActiveAttempt) -> None:
        self._count(self._bring_up_to_date(run.task_range.spec.user), run, take)

    def _count(self, share: Share, run: ActiveAttempt, change: Callable[[Capacity, Amounts], None]) -> None:
        change(share.held, run.grant)
        if not run.task_range.spec.preemptible:
            change(share.charged, run.grant)
            if run.task_range.spec.service:
                change(share.held_by_services, run.grant)
        self._measure(share)

    def record_run(self, run: ActiveAttempt, ran_ms: int, whole: bool) -> None:
        """Adds an ended attempt to its user's totals.

        An attempt that was cut short is not `whole`, and is left out of the prediction of run times.
        """
        spec = run.task_range.spec
        share = self._bring_up_to_date(spec.user)
        account, grant = share.account, dict(run.grant)
        account.cpu_s += grant[CPU] * ran_ms / (WHOLE * SECOND)
        account.gpu_s += grant.get(GPU, 0) * ran_ms / (WHOLE * SECOND)
        if whole and spec.limit_ms:
            account.used_fractions = (*account.used_fractions[-1:], min(1.0, ran_ms / spec.limit_ms))
            share.fraction = _mean(account.used_fractions)

    def refund(self, user: str, dominant_before: float, overcounted_ms: int) -> None:
        """Corrects a user's usage when the grant just released was counted for `overcounted_ms` too long."""
        share = self._bring_up_to_date(user)
        weighted_ms = (
            _DECAY_MS * (1 - exp(-overcounted_ms / _DECAY_MS)) if overcounted_ms > 0 else overcounted_ms
        )
        refund_ms = (dominant_before - share.dominant) * weighted_ms
        share.account.usage_ms = max(0.0, share.account.usage_ms - refund_ms)

    def site_resized(self) -> None:
        for user in list(self.holders):
            self._measure(self._bring_up_to_date(user))

    def total_weight(self, queued_users: Iterable[str]) -> float:
        return sum(self[user].account.quota.weight for user in self.holders | dict.fromkeys(queued_users))

    def _bring_up_to_date(self, user: str) -> Share:
        share, now = self[user], self._context.now
        if now > share.account.usage_at:
            share.account.usage_ms, share.account.usage_at = share.usage_ms(now), now
        self._context.changes.accounts[user] = share.account
        return share

    def _measure(self, share: Share) -> None:
        total, dominant = self._fleet.total, 0.0
        for name, amount in share.held.items():
            if amount and not name.startswith((DEVICE, KIND)):
                dominant = max(dominant, amount / max(amount, total.get(name, 0)))
        share.dominant = dominant
        if dominant:
            self.holders[share.account.user] = None
        else:
            self.holders.pop(share.account.user, None)


def _mean(fractions: tuple[float, ...]) -> float:
    return sum(fractions) / len(fractions) if fractions else 1.0
