"""Works out which tasks the site's providers could run, and backs off from providers that fail.

Each provider is modelled as one worker of the largest size that it offers. Nothing is borrowed for a lease,
for `--each-worker`, or for a task that is tied to a worker, a GPU or a claim.
"""

from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from dibs.core.claims.timeline import needed_ms
from dibs.core.explain.unschedulable import why_unschedulable
from dibs.core.workers.capacity import Capacity, take
from dibs.core.workers.fleet import Fleet
from dibs.core.workers.worker import WorkerState
from dibs.model.jobs import prepare_needs
from dibs.model.labels import condition
from dibs.model.policy import Policy
from dibs.model.providers import Allocation, Portion, Provider
from dibs.model.records import SchedulingSpec, WorkerInfo
from dibs.model.resources import CPU, MEM, Shape
from dibs.model.text.escaping import plural
from dibs.model.text.units import MINUTE, WHOLE, format_duration

_LONGEST_BACK_OFF_MS = 30 * MINUTE
_ALLOCATIONS_SHOWN = 3


class ProviderBackOff(Struct, frozen=True):
    """A provider's last failure, and when the provider may be asked again."""

    cause: str
    failures: int
    retry_at: int


class Providers(dict[str, Provider]):
    """The site's providers by name, in the order in which they are tried."""

    def __init__(self, policy: Policy, fleet: Fleet) -> None:
        super().__init__((provider.name, provider) for provider in policy.providers)
        self._fleet = fleet
        self._granted = policy.pools + policy.kind_caps
        self._largest = Fleet(policy)
        self.largest = {name: self._largest.join(_machine(one)) for name, one in self.items()}
        self.back_offs: dict[str, ProviderBackOff] = {}
        """The providers that have failed. This is not stored, so a restart tries them again at once."""

    def worker(self, allocation: Allocation) -> WorkerState:
        """Returns the worker that an allocation is expected to bring."""
        return WorkerState(_machine(self[allocation.provider], allocation.portion), self._granted)

    def capacity(self, worker: WorkerState) -> Capacity:
        """Returns what a new worker would have free once the services for every worker had started."""
        capacity = dict(worker.total)
        for job in self._fleet.per_worker_services.values():
            if job.task_ranges:
                take(
                    capacity, worker.fit(replace(job.task_ranges[-1].spec.shape, worker=None), capacity) or ()
                )
        return capacity

    def allocations(self, provider: Provider) -> list[Allocation]:
        return [one for one in self._fleet.allocations.values() if one.provider == provider.name]

    def awaited(self, allocation: Allocation) -> bool:
        """Whether the allocation's worker is still expected, and cannot take work yet."""
        ready = allocation.name in self._fleet.workers and allocation.ends_at is not None
        return allocation.provider in self and not (ready or allocation.returning)

    def able(self, spec: SchedulingSpec) -> list[Provider]:
        """Returns the providers whose allocations are large enough and last long enough for a task."""
        return [provider for provider in self._holding(spec) if length_ms(spec) <= provider.usable_ms]

    def _holding(self, spec: SchedulingSpec) -> Iterator[Provider]:
        """Yields the providers whose workers are large enough for a task, however long it runs.

        A provider's machines are assumed to be alike, so if one has declined the task, the next would too.
        """
        if self and _may_borrow(spec):
            declined, shape = {name.rpartition("-")[0] for name in spec.shape.avoid}, untied(spec)
            for name, worker in self.largest.items():
                if name not in declined and worker.fit(shape, worker.total):
                    yield self[name]

    def can_supply(self, spec: SchedulingSpec) -> bool:
        """Whether borrowing could provide all the workers that a task needs."""
        if not (most := sum(provider.max_allocations for provider in self.able(spec))):
            return False
        own = (
            worker
            for worker in self._fleet.eligible_workers(prepare_needs.covering(spec))
            if not worker.allocation
        )
        return most >= spec.nodes or most + sum(1 for _ in own) >= spec.nodes

    def unknown(self, conditions: tuple[str, ...]) -> tuple[str, ...]:
        """Returns the conditions on labels that no provider's workers have."""
        keys = {key for provider in self.values() for key, _ in provider.labels}
        return tuple(text for text in conditions if condition(text).key not in keys)

    def why_unschedulable(
        self, spec: SchedulingSpec, found: tuple[str, str] | None, now: int
    ) -> tuple[str, str] | None:
        """Returns the cause and a hint for a task that the providers cannot supply workers for.

        `found` is the cause and hint for the present workers, if any. This adds why borrowing does not help.
        """
        if not found and self._fleet.allocations and not spec.lease:
            candidates = self._fleet.eligible_workers(replace(spec.shape, user=None))
            if not any(
                not worker.allocation or now + needed_ms(spec) <= worker.ends_at for worker in candidates
            ):
                found = "it would outlast every worker that could hold it", "ask for less time"
        if not (found and self and _may_borrow(spec)):
            return found
        if able := self.able(spec):
            most = sum(provider.max_allocations for provider in able)
            cause, hint = f"max_allocations allows {most} of the {spec.nodes}", found[1]
        elif holding := list(self._holding(spec)):
            usable_ms = max(provider.usable_ms for provider in holding)
            cause = f"an allocation has {format_duration(usable_ms)} for a job and its grace"
            hint = f"use --time {format_duration(usable_ms - spec.grace_ms)} or less"
            if spec.limit_ms is None:
                cause += f", and it was stopped after {format_duration(spec.least_gap_ms)}"
                hint = "have it save its work, and submit it with --preemptible"
        elif not any(one.users is None or spec.user in one.users for one in self.values()):
            cause, hint = f"borrowed workers do not run {spec.user}'s jobs", "set shared for the provider"
        else:
            alone = replace(spec, nodes=1, shape=untied(spec))
            cause, hint = why_unschedulable(alone, self._largest) or (
                "a borrowed worker has declined it",
                found[1],
            )
        return f"{found[0]}; nor can one be borrowed: {cause}", hint

    def fail(self, provider: Provider, cause: str, now: int) -> None:
        """Starts or lengthens a provider's back-off. All failures during one back-off count as one."""
        last = self.back_offs.get(provider.name, ProviderBackOff("", 0, 0))
        if now < last.retry_at:
            self.back_offs[provider.name] = replace(last, cause=cause)
            return
        pause_ms = min(
            provider.poll_ms << min(last.failures, 20), max(provider.poll_ms, _LONGEST_BACK_OFF_MS)
        )
        self.back_offs[provider.name] = ProviderBackOff(cause, last.failures + 1, now + pause_ms)

    def recover(self, cause: str) -> None:
        self.back_offs = {
            name: back_off for name, back_off in self.back_offs.items() if back_off.cause != cause
        }

    def note_use(self, allocation: Allocation | None) -> None:
        """Forgets a provider's failures when one of its allocations first runs a task."""
        old = self._fleet.allocations.get(allocation.name) if allocation else None
        if allocation and allocation.used and not (old and old.used):
            self.back_offs.pop(allocation.provider, None)

    def backing_off(self, provider: Provider, now: int) -> bool:
        return provider.name in self.back_offs and now < self.back_offs[provider.name].retry_at

    def explain_borrowing(self, spec: SchedulingSpec, now: int) -> Iterator[tuple[str, str]]:
        """Yields a short reason and a sentence for each fact about borrowing a worker for a queued task."""
        for provider in self.able(spec):
            name, allocations = provider.name, self.allocations(provider)
            expected = [(one, self.worker(one)) for one in allocations if self.awaited(one)]
            coming = [one for one, worker in expected if worker.fit(untied(spec), worker.total)]
            back_off, backing_off = self.back_offs.get(name), self.backing_off(provider, now)
            if back_off:
                left = format_duration(back_off.retry_at - now)
                state = f"is backing off for {left}" if backing_off else "failed the last time"
                yield "provider backs off" * backing_off, f"The provider {name} {state}: {back_off.cause}."
            for one in coming[:_ALLOCATIONS_SHOWN]:
                state = f"is pending ({one.waits_for})" if one.waits_for else "is pending"
                if one.started_at is not None:
                    state = "has begun, and its worker is starting"
                yield "allocation pending", f"Allocation {one.id or one.name} of {name} {state}."
            if coming or backing_off:
                continue
            if not (largest := self.largest[name]).fit(untied(spec), self.capacity(largest)):
                yield "", f"On a worker of {name} it could not fit beside the services that each worker runs."
            elif len(allocations) >= provider.max_allocations:
                most = plural(provider.max_allocations, "allocation")
                yield "provider is full", f"The provider {name} is at its limit of {most}."
            else:
                delay = format_duration(provider.borrow_after_ms)
                yield "to borrow", f"A worker is borrowed from {name} once it has waited {delay}."


def length_ms(spec: SchedulingSpec) -> int:
    """Returns how long an allocation must last to be worth borrowing for a task."""
    return needed_ms(spec) if spec.limit_ms is None else spec.claim_ms


def untied(spec: SchedulingSpec) -> Shape:
    """What has prepared on a full worker moves to one that is idle, and runs its prepare step again."""
    shape = prepare_needs.covering(spec)
    return replace(shape, staged_on=None) if shape.staged_on else shape


def _may_borrow(spec: SchedulingSpec) -> bool:
    tied = spec.shape.worker or spec.shape.device is not None or spec.claim is not None
    return not (tied or spec.lease or spec.each_worker)


def _machine(provider: Provider, portion: Portion | None = None) -> WorkerInfo:
    total, devices = dict(provider.most), provider.devices
    if portion:
        total |= {CPU: portion.cpus * WHOLE, MEM: portion.mem_bytes}
        devices = devices[: portion.gpus]
    return WorkerInfo(
        f"{provider.name}-*",
        tuple(total.items()),
        devices,
        labels=dict(provider.labels),
        users=provider.users,
        kinds=provider.kinds,
    )
