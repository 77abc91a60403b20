"""A small language for scheduling tests: the real core, a fake clock, and obedient workers."""

from msgspec.structs import replace

from dibs.core import events, invariants
from dibs.core.events import Dispatch, Target
from dibs.core.explain.explain import explain
from dibs.core.scheduler import Scheduler
from dibs.core.view import SchedulerView
from dibs.model.policy import POLICIES, TIME_LIMITS, QueueLimits
from dibs.model.protocol.worker_messages import (
    Discard,
    PauseState,
    Recall,
    Report,
    Result,
    SetPaused,
    Status,
    StopAttempt,
)
from dibs.model.records import (
    Claim,
    Dependency,
    Group,
    JobRecord,
    Outcome,
    Quota,
    SchedulingSpec,
    Snapshot,
    TaskRange,
    UpstreamOutcome,
    WorkerInfo,
)
from dibs.model.resources import ONE_CPU, Device, Needs, Shape, device_ids, parse_amounts, parse_shape
from dibs.model.states import ENDED, After, ClaimState, Kind, Reason, State, job_state
from dibs.model.text.units import parse_duration, parse_size

ms = parse_duration
START = 1_800_000_000_000
_NEEDS = ("cpu", "mem", "mem_peak", "disk", "gpu", "gpu_mem", "resource", "require", "prefer", "device")


def spec(user="ada", time=None, grace="0s", queue_timeout=None, lost_retries=3, **rest):
    needs = Needs(**{name: rest.pop(name) for name in _NEEDS if name in rest})
    shape = replace(parse_shape(needs), user=user, kind=rest.pop("kind", None))
    if rest.pop("capped", False):
        shape = replace(shape, amounts=(*shape.amounts, (f"kind:{shape.kind}", 1)))
    if step := rest.pop("step", None):
        rest |= {"prepares": True, "prepare_shape": parse_shape(Needs(**step))}
    if rest.get("pausable"):
        rest["preemptible"] = True
    timeout_ms = queue_timeout and ms(queue_timeout)
    return SchedulingSpec(
        user,
        shape,
        ms(grace),
        lost_retries,
        time and ms(time),
        queue_timeout_ms=timeout_ms,
        **rest,
    )


def quota(weight=None, max_priority=None, **most):
    times = tuple((name, ms(most.pop(name))) for name in TIME_LIMITS if name in most)
    return Quota(tuple(parse_amounts(Needs(**most).given()).items()), weight, max_priority, times)


class FakeSite:
    check_invariants = True
    more_follow = False

    def __init__(self, policy="default", bound=None, **settings):
        self.now = START
        self.policy, self.bound = replace(POLICIES[policy], **settings), bound or QueueLimits()
        self.core = Scheduler(self.now, self.policy, self.bound)
        self.jobs, self.names, self.task_ranges, self.attempts = {}, {}, {}, {}
        self.live, self.windowed, self.stopping, self.recalled = {}, {}, set(), set()
        self.started = []
        self.orders = []
        self.claims = {}
        self.notices = []
        self.charges = []
        self.staged = {}
        self.asked, self.frozen, self.stopped_ms = {}, {}, {}
        """The unanswered orders to pause or resume, and since when and how long time limits stand still."""

    @property
    def view(self):
        return SchedulerView(self.core)

    def apply(self, event):
        effects = self.core.apply(event, self.now, self.more_follow)
        if self.check_invariants:
            invariants.check(self.core)
        self.task_ranges.update(effects.changes.task_ranges)
        self.attempts.update(effects.changes.attempts)
        self.claims.update({self.names[claim.id]: claim for claim in effects.changes.claims.values()})
        self.notices += effects.changes.notices
        self.charges += effects.changes.charges
        self.orders = [order for _, order in effects.orders]
        for worker, order in effects.orders:
            if isinstance(order, Dispatch | Discard) and not getattr(order, "prepare_only", False):
                self.staged.pop(order.key if isinstance(order, Discard) else order.attempt.key, None)
            if isinstance(order, Dispatch) and order.prepare_only:
                self.staged[order.attempt.key] = order.attempt
            elif isinstance(order, Dispatch) and order.window_ms:
                self.windowed[order.attempt.key] = order.attempt
            elif isinstance(order, Dispatch):
                self.live[order.attempt.key] = order.attempt
                self.started.append(self._name(order.attempt.key))
            elif isinstance(order, StopAttempt):
                self.stopping.add(order.key)
            elif isinstance(order, SetPaused):
                self.asked[order.key] = order
                self.frozen.setdefault(order.key, self.now)
            elif isinstance(order, Recall):
                self.recalled.add(worker)
        return effects

    def snapshot(self):
        """The live records, as the store would load them. The scheduler must be replaced afterwards."""
        core = self.core
        for task_range in (one for job in core.tasks.jobs.values() for one in job.task_ranges):
            task_range.in_lane = False
        return Snapshot(
            list(core.tasks.jobs.values()),
            [run.attempt for run in core.runs.by_range.values()],
            [worker.machine for worker in core.fleet.workers.values()],
            [share.account for share in core.shares.values()],
            list(core.claims.live.values()),
        )

    def restart(self, **settings):
        """Replaces the scheduler with one that has only the records. No worker is connected to it."""
        self.core = Scheduler(self.now, replace(self.policy, **settings), self.bound, self.snapshot())

    def _name(self, key):
        name = self.names[key[0]]
        return name if self.jobs[name].size == 1 else f"{name}.{key[1]}"

    def target(self, name):
        job, _, position = name.partition(".")
        return Target(self.jobs[job].id, int(position) if position else None)

    def worker(
        self,
        name="w",
        gpus=0,
        gpu_mem=None,
        incarnation="boot",
        foreign=(),
        labels=None,
        users=None,
        machine=None,
        distance=None,
        **size,
    ):
        sizes = gpu_mem if isinstance(gpu_mem, list) else [gpu_mem] * gpus
        devices = tuple(Device(str(n), size and parse_size(size)) for n, size in enumerate(sizes))
        if distance:
            devices = tuple(
                replace(one, distances=tuple((str(m), distance(n, m)) for m in range(len(sizes)) if m != n))
                for n, one in enumerate(devices)
            )
        total = tuple(parse_amounts(Needs(**size).given()).items())
        machine = {"pauses": True, "pauses_gpus": True} | (machine or {})
        machine = WorkerInfo(name, total, devices, incarnation, labels or {}, users, **machine)
        self.apply(events.Joined(machine, Report(self.now, status=Status(foreign_devices=foreign))))

    def submit(self, name, tasks=1, admin=True, wait_for_worker=False, **options):
        named = [(kind, self.target(up)) for kind in After for up in options.pop(kind.value, "").split()]
        after = tuple(Dependency(kind, target.job, target.position) for kind, target in named)
        job_id, tasks = len(self.names) + 1, options.get("nodes", tasks)
        if inside := options.pop("inside", None):
            options["claim"] = self.claims[inside].id
        task_range = TaskRange(job_id, 0, tasks, spec(**options), unmet=(1 << len(after)) - 1)
        job = self.jobs[name] = JobRecord(job_id, task_range, after, waiting=tasks)
        self.names[job_id] = name
        try:
            self.apply(events.Submit([job], self.endings(job), admin, frozenset([job_id] * wait_for_worker)))
        except Exception:
            del self.jobs[name], self.names[job_id]
            raise

    def wish(self, name, kind, state, user="ada", priority=0, group=None, alone=False, **needs):
        """With `alone`, the claim has no CPU and no worker, and `needs` names only site resources."""
        self.names[claim_id := len(self.names) + 1] = name
        shape = replace(parse_shape(Needs(**needs), Shape(()) if alone else ONE_CPU), user=user)
        return Claim(claim_id, kind, user, shape, state, self.now, priority=priority, group=group)

    def lease(self, name, ttl="2m", wait=False, fill=False, **options):
        lease = replace(self.wish(name, Kind.LEASE, ClaimState.WAITING, **options), ttl_ms=ms(ttl), fill=fill)
        self.apply(events.TakeLease(lease, wait, admin=True))

    def offers(self, **needs):
        return self.core.leases.offers(
            replace(self.wish("", Kind.LEASE, ClaimState.WAITING, **needs), ttl_ms=1000), self.now
        )

    def renew(self, name):
        self.apply(events.Renew(self.claims[name].id))

    def release(self, name):
        self.apply(events.EndClaims([self.claims[name].id]))

    def check(
        self, at, length, name="", kind=Kind.BOOKING, asap=False, preempt=False, admin=False, **options
    ):
        """`at` is a time from now."""
        wish = self.wish(name, kind, ClaimState.CONFIRMED, **options)
        wish.start = self.now + ms(at)
        wish.end = wish.start + ms(length)
        return self.core.planner(self.now).find(wish, asap, preempt, admin)

    def book(self, name, at, length, **options):
        answer = self.check(at, length, name, **options)
        if answer.booking:
            self.apply(events.Book([answer.booking], answer.displaced))
        return answer.booking

    def named(self, ids):
        return [self.names[one] for one in ids]

    def pass_time(self, duration):
        """Unlike `advance`, this ticks whenever the core asks to, and runs end when they are due to."""
        until = self.now + ms(duration)
        while True:
            self.answer()
            runs = [run for run in self.core.runs.by_range.values() if run.attempt.key in self.live]
            runs = [run for run in runs if run.attempt.stop or not run.pause]
            ending = min(runs, key=lambda run: run.ends_at, default=None)
            moment = min(self.core.next_tick() or until, ending.ends_at if ending else until, until)
            self.now = max(self.now, moment)
            self.apply(events.Tick())
            if self.asked:
                continue
            if ending and ending.ends_at <= self.now:
                self.end(ending.attempt)
            elif self.now == until:
                return

    def endings(self, job):
        found = {}
        for _, upstream, _ in job.after:
            state = self.state(self.names[upstream])
            task_ranges = [
                task_range
                for task_range in self.task_ranges.values()
                if task_range.job == upstream and task_range.state in ENDED
            ]
            ranges = [
                (task_range.first, task_range.end, task_range.state is State.SUCCEEDED)
                for task_range in task_ranges
            ]
            asked = [one.position for one in job.after if one.position is not None]
            tasks = {at: succeeded for first, end, succeeded in ranges for at in asked if first <= at < end}
            found[upstream] = UpstreamOutcome(
                state is State.SUCCEEDED if state in ENDED else None, ranges, tasks
            )
        return found

    def quota(self, user, **limits):
        """With no user, sets the default quota."""
        self.apply(events.SetQuota(user, quota(**limits), admin=True))

    def group(self, name, members, guarantee=None, **limits):
        promised = tuple(parse_amounts(guarantee or {}).items())
        self.apply(
            events.SetGroup(name, Group(name, tuple(members.split()), quota(**limits), promised), admin=True)
        )

    def attempt(self, name):
        return next(attempt for key, attempt in self.live.items() if self._name(key) == name)

    def finish(self, *names, reason=None):
        for name in names:
            self.end(self.attempt(name), reason)

    def end_together(self, attempts):
        """Reports the ends as one commit does, with one decision after the last."""
        for attempt in attempts:
            self.more_follow = attempt is not attempts[-1]
            self.end(attempt)

    def end(self, attempt, reason=None):
        """As a worker does, it starts a windowed task in the place of the one that ended."""
        del self.live[attempt.key]
        self.asked.pop(attempt.key, None)
        if attempt.key in self.stopping:
            self.stopping.remove(attempt.key)
            reason = reason or Reason.CANCELLED
        result = Result(attempt.key, attempt.started_at, Outcome(self.now, reason, 1 if reason else 0))
        report = Report(self.now, results=[result])
        for key, following in self.windowed.items():
            if (following.worker, following.grant) == (attempt.worker, attempt.grant):
                self.live[key] = self.windowed.pop(key)
                self.started.append(self._name(key))
                report.started.append((key, self.now))
                break
        self.apply(events.Reported(attempt.worker, report))

    def return_window(self, worker="w"):
        keys = [key for key, attempt in self.windowed.items() if attempt.worker == worker]
        for key in keys:
            del self.windowed[key]
            self.stopping.discard(key)
        self.recalled.discard(worker)
        self.apply(events.Reported(worker, Report(self.now, returned=keys)))

    def lose(self, worker, event=events.Lost):
        for held in (self.live, self.windowed, self.staged):
            for key in [key for key, attempt in held.items() if attempt.worker == worker]:
                del held[key]
                self.stopping.discard(key)
                self.asked.pop(key, None)
        self.recalled.discard(worker)
        self.apply(event(worker))

    def turn_away(self, name, **report):
        attempt = self.live.pop(self.attempt(name).key)
        self.apply(events.Reported(attempt.worker, Report(self.now, **report)))

    def preparing(self):
        """By task, the worker on which it is doing so."""
        busy = (key for key in self.staged if self.task_ranges[key[0], key[1] + 1].state is State.PREPARING)
        return {self._name(key): self.staged[key].worker for key in busy}

    def in_step(self):
        """The tasks whose prepare steps run with needs of their own."""
        return {self._name(key) for key, attempt in self.staged.items() if attempt.started_at}

    def prepare(self, *names, reason=None):
        """Ends their preparation: as they were told to if they were, and else in success or for a reason."""
        for name in names:
            key, attempt = next(entry for entry in self.staged.items() if self._name(entry[0]) == name)
            report = Report(self.now, prepared=[key], steps_done=[key] * bool(attempt.started_at))
            if key in self.stopping or reason:
                result = Result(key, self.now, Outcome(self.now, reason, 1))
                report = (
                    Report(self.now, returned=[key])
                    if key in self.stopping
                    else Report(self.now, results=[result])
                )
                del self.staged[key]
                self.stopping.discard(key)
            self.apply(events.Reported(attempt.worker, report))

    def identify(self, name, identity="same", earlier=None):
        target = self.target(name)
        self.apply(events.Identified([events.Found(target.job, target.position or 0, identity, earlier)]))

    def where(self):
        return {self._name(key): attempt.worker for key, attempt in self.live.items()}

    def advance(self, duration):
        self.now += ms(duration)
        self.apply(events.Tick())

    def cancel(self, name):
        self.apply(events.Cancel([self.target(name)]))

    def hold(self, name, held=True):
        self.apply(events.Hold([self.target(name)], held))

    def pause(self, name, by="ada", binding=False):
        self.apply(events.PauseJob([self.target(name)], by, binding))
        self.answer()

    def resume(self, name, admin=False):
        self.apply(events.ResumeJob([self.target(name)], admin))
        self.answer()

    def answer(self, name=None, failure=None, gpu_bytes=None):
        """Carries out the order to pause or resume one task, or else all orders until there are none."""
        while self.asked:
            order = self.asked.pop(self.attempt(name).key if name else next(iter(self.asked)))
            key, paused = order.key, order.paused and not failure
            if self.live[key].worker in self.recalled:  # A worker obeys its orders in turn.
                self.return_window(self.live[key].worker)
            if not paused:
                self.stopped_ms[key] = self.stopped_ms.get(key, 0) + self.now - self.frozen.pop(key, self.now)
            used = order.spare_bytes if gpu_bytes is None else gpu_bytes
            state = PauseState(key, order.number, paused, used, self.stopped_ms.get(key, 0), failure)
            self.apply(events.Reported(self.live[key].worker, Report(self.now, pauses=[state])))
            if name:
                return

    def paused(self):
        return {self._name(run.attempt.key) for run in self.core.runs.by_range.values() if run.is_paused}

    def update(self, name, time=None, more=None, priority=None, admin=True):
        self.apply(events.UpdateJob(self.target(name), priority, time and ms(time), more and ms(more), admin))

    def running(self):
        return {self._name(key) for key in self.live} - self.paused()

    def told_to_stop(self):
        return {self._name(key) for key in self.stopping}

    def task_range(self, name):
        target = self.target(name)
        task_ranges = (task_range for task_range in self.task_ranges.values() if task_range.job == target.job)
        return next(
            task_range
            for task_range in task_ranges
            if task_range.first <= (target.position or 0) < task_range.end
        )

    def state(self, name):
        if "." in name:
            return self.task_range(name).state
        return job_state(self.jobs[name].counts, self.jobs[name].started_at is not None)

    def reason(self, name):
        return self.task_range(name).outcome.reason

    def granted(self, name):
        return dict(self.attempt(name).grant)

    def devices(self, name):
        return device_ids(self.attempt(name).grant)

    def why(self, name, admin=True):
        why = explain(self.core, self.task_range(name), self.now, admin=admin)
        why.blocked_by = [self.names[job] for job in why.blocked_by]
        return why
