"""Tracks what one user or group holds and has used, for fair share, quotas and predicted run times.

Usage is the dominant share summed over time, and it halves every week. The dominant share is the largest
fraction that is held of any one resource: with 10% of the site's CPUs and 50% of its GPUs, it is 0.5. Among
equal priorities, whoever has the least usage for their weight goes first.
"""

from collections.abc import Callable, Collection, Iterable
from math import exp, log

from dibs.core.workers.active_attempt import ActiveAttempt
from dibs.core.workers.capacity import Capacity, exceeded, give, take, within
from dibs.model.jobs.pauses import given_back, while_paused
from dibs.model.records import GROUP_ACCOUNT, Claim, Quota, SchedulingSpec, UserUsage
from dibs.model.resources import DEVICE, KIND, MEM, PEAK, Amounts
from dibs.model.text.timestamps import NEVER
from dibs.model.text.units import DAY, HOUR

HALF_LIFE_MS = 7 * DAY
DECAY_MS = HALF_LIFE_MS / log(2)
ADVANCE_MS = HOUR
"""What is held now counts as used for this long already, or one user could take every slot of a burst."""
UNLIMITED_RUN_MS = DAY

Period = tuple[int, int, Amounts]
"""A start, an end, and what is held between them."""


class Share:
    """One user's or group's limits, current holdings and past usage."""

    __slots__ = (
        "account",
        "bookings",
        "charged",
        "dominant",
        "excess",
        "fraction",
        "guarantee",
        "held",
        "held_by_services",
        "is_group",
        "most",
        "preemptible_runs",
        "runs",
        "waived",
        "weight",
    )

    def __init__(self, account: UserUsage) -> None:
        self.account = account
        self.is_group = account.user.startswith(GROUP_ACCOUNT)
        self.most: Capacity = {}
        """The limits that are in force, including those that come from the default quota."""
        self.weight = 1.0
        self.guarantee: Capacity = {}
        self.dominant = 0.0
        """The largest fraction that is held of any one of the site's resources."""
        self.fraction = _mean(account.used_fractions)
        self.excess: set[ActiveAttempt] = set()
        """The preemptible attempts for which the quota has no place."""
        self.forget_holdings()

    def forget_holdings(self) -> None:
        self.runs: dict[ActiveAttempt, None] = {}
        """The attempts and open claims."""
        self.preemptible_runs: dict[ActiveAttempt, None] = {}
        self.bookings: dict[int, Claim] = {}
        """The bookings that have not opened."""
        self.held: Capacity = {}
        self.charged: Capacity = {}
        """The part of `held` that cannot be preempted, and so must stay within the quota."""
        self.held_by_services: Capacity = {}
        """The part of `charged` that services hold."""
        self.waived: Capacity = {}
        """The part of `held` that is no usage: the discount for pausable work, and what waits to resume."""

    @property
    def name(self) -> str:
        """`ada`, or `group vision`."""
        return self.account.user.replace(GROUP_ACCOUNT, "group ", self.is_group)

    def set_limits(self, quota: Quota, default: Quota) -> None:
        self.most = {name: most for name, most in dict(default.most + quota.most).items() if most < NEVER}
        if MEM in self.most:  # A job may use its peak at any time, so that is what a quota must count.
            self.most[PEAK] = self.most[MEM]
        self.weight = quota.weight or default.weight or 1.0

    def count(self, run: ActiveAttempt, change: Callable[[Capacity, Amounts], None]) -> None:
        """Adds the attempt to the holdings with `give`, or removes it with `take`."""
        if change is give:
            self.runs[run] = None
        else:
            del self.runs[run]
            self.preemptible_runs.pop(run, None)
        change(self.held, run.counted)
        if run.waived:
            change(self.waived, run.waived)
        if not run.task_range.spec.preemptible:
            change(self.charged, run.counted)
            if run.task_range.spec.service:
                change(self.held_by_services, run.counted)
        elif change is give:
            self.preemptible_runs[run] = None

    def measure(self, total: Capacity) -> None:
        dominant, waived = 0.0, self.waived
        for name, amount in self.held.items():
            if waived:
                amount -= waived.get(name, 0)
            part = amount / whole if (whole := total.get(name, 0)) > amount else float(amount > 0)
            if part > dominant and not name.startswith((DEVICE, KIND)):
                dominant = part
        self.dominant = dominant

    def usage_ms(self, now: int) -> float:
        kept = exp((self.account.usage_at - now) / DECAY_MS) if now > self.account.usage_at else 1.0
        return self.account.usage_ms * kept + self.dominant * DECAY_MS * (1 - kept)

    def weighted_usage(self, now: int) -> float:
        """Returns the usage divided by the weight. The smallest goes first."""
        return (self.usage_ms(now) + self.dominant * ADVANCE_MS) / self.weight

    def refund(self, dominant_before: float, overcounted_ms: int) -> None:
        """Corrects the usage when the grant just released was counted for `overcounted_ms` too long."""
        weighted_ms = (
            DECAY_MS * (1 - exp(-overcounted_ms / DECAY_MS)) if overcounted_ms > 0 else overcounted_ms
        )
        refund_ms = (dominant_before - self.dominant) * weighted_ms
        self.account.usage_ms = max(0.0, self.account.usage_ms - refund_ms)

    def learn(self, used_fraction: float) -> None:
        """Notes how much of its time limit a task has used."""
        self.account.used_fractions = (*self.account.used_fractions[-1:], min(1.0, used_fraction))
        self.fraction = _mean(self.account.used_fractions)

    def predicted_ms(self, spec: SchedulingSpec) -> float:
        """Guesses a task's run time from how much of their limits the user's last two tasks used.

        The guess only orders tasks. No promise rests on it.
        """
        return UNLIMITED_RUN_MS if spec.limit_ms is None else max(1.0, spec.limit_ms * self.fraction)

    def quota_left(self) -> Capacity:
        """Returns what is left now for work that cannot be preempted."""
        return {name: most - self.charged.get(name, 0) for name, most in self.most.items()}

    def quota_unused(self) -> Capacity:
        """Returns what is left now when preemptible work is counted too."""
        return {name: most - self.held.get(name, 0) for name, most in self.most.items()}

    def periods(
        self, start: int, end: int, spared: Collection[object] = (), bookings: Iterable[Claim] | None = None
    ) -> list[Period]:
        """Lists what counts against the quota during [start, end), but for some attempts or claims' ids.

        `bookings` takes the place of the share's own.
        """
        # An attempt that a booking is to stop counts in full, since that booking may be cancelled.
        held = [
            period
            for run in self.runs
            if not run.task_range.spec.preemptible
            and run not in spared
            and not (run.is_claim and run.task_range.job in spared)
            for period in _periods_of(run)
        ]
        bookings = self.bookings.values() if bookings is None else bookings
        held += [(one.start, one.end, one.grant) for one in bookings if one.id not in spared]
        return [period for period in held if period[0] < end and start < period[1]]

    def fitting(self, caps: Capacity, runs: Iterable[ActiveAttempt]) -> set[ActiveAttempt]:
        """Picks the preemptible attempts that fit in the caps beside all else that is held, oldest first."""
        left = {name: most - self.charged.get(name, 0) for name, most in caps.items()}
        kept = set()
        for run in sorted(runs, key=_seniority):
            if not exceeded(left, run.counted):
                take(left, tuple(pair for pair in run.counted if pair[0] in left))
                kept.add(run)
        return kept


def least_left(most: Capacity, periods: Iterable[Period]) -> Capacity:
    """Returns what is left of some limits at the moment when the periods take most of each."""
    changes = [change for start, end, grant in periods for change in ((start, 1, grant), (end, 0, grant))]
    left, least = dict(most), most
    for _, begins, grant in sorted(changes):
        (take if begins else give)(left, grant)
        least = within(least, left)
    return least


def _periods_of(run: ActiveAttempt) -> tuple[Period, ...]:
    """Says for how long an attempt counts against a quota.

    One that has been paused may be paused again for a booking, so what it would keep counts with no end.
    """
    end = run.own_end(run.task_range.spec)
    if not run.attempt.pauses or run.attempt.stop:
        return ((0, end, run.counted),)
    return (0, end, given_back(run.counted)), (0, NEVER, while_paused(run.counted))


def _seniority(run: ActiveAttempt) -> tuple[object, ...]:
    """Orders attempts by their start. Of those that started at one moment, the higher priority went first."""
    return bool(run.attempt.stop), run.attempt.started_at, -run.task_range.spec.priority, run.key


def _mean(fractions: tuple[float, ...]) -> float:
    return sum(fractions) / len(fractions) if fractions else 1.0
