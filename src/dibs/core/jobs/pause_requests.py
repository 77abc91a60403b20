"""Carries out `dibs pause` and `dibs resume`.

A user's pause lasts until it is released, and the attempt then waits for its way back. A paused attempt keeps
its memory while its time limit stands still, so its owner could keep that memory for ever. Once an attempt
has been paused for an hour in all, its owner's pause therefore lasts only while nobody waits for what it
keeps, and never for longer than `max_time`. Work that was promised a start does not wait for that hour.
"""

from collections.abc import Iterable
from itertools import islice

from dibs.core.events import EventContext, PauseJob, ResumeJob, Target
from dibs.core.jobs.attempts import Attempts
from dibs.core.jobs.tasks import Tasks
from dibs.core.placement.earmarks import Earmarks
from dibs.core.placement.prefetch import Prefetch
from dibs.core.queue.fair_share import Share
from dibs.core.queue.queue import Lane, Queue
from dibs.core.queue.quotas import Quotas
from dibs.core.queue.ranking import Ranking
from dibs.core.queue.shares import Shares
from dibs.core.workers.active_attempt import ActiveAttempt
from dibs.core.workers.capacity import exceeded, lacking
from dibs.core.workers.fleet import Fleet
from dibs.model.errors import BusyError, DibsError, InvalidError, NotAllowedError
from dibs.model.jobs.pauses import Pause, PauseCause, PausePhase, while_paused
from dibs.model.policy import MAX_TIME
from dibs.model.records import display_name
from dibs.model.resources import GPU, MEM, PEAK
from dibs.model.states import State
from dibs.model.text.timestamps import NEVER
from dibs.model.text.units import HOUR, MINUTE, format_duration

UNCONTESTED_MS = HOUR
"""For this long in all, an owner may keep an attempt paused whoever waits."""
_MOST_LANES = 200
_MOST_REVIEWED = 50
"""One event looks at this many paused attempts, so that a large array does not hold the server up."""


class PauseRequests:
    """Applies users' requests to pause and resume. Each makes all its checks first."""

    def __init__(
        self,
        context: EventContext,
        queue: Queue,
        tasks: Tasks,
        fleet: Fleet,
        runs: Attempts,
        shares: Shares,
        ranking: Ranking,
        quotas: Quotas,
        prefetch: Prefetch,
        earmarks: Earmarks,
    ) -> None:
        self._context = context
        self._queue = queue
        self._tasks = tasks
        self._fleet = fleet
        self._runs = runs
        self._pauses = runs.pauses
        self._shares = shares
        self._ranking = ranking
        self._quotas = quotas
        self._prefetch = prefetch
        self._earmarks = earmarks
        self._unreviewed: list[ActiveAttempt] = []
        self._reviewed_at = 0

    def pause(self, event: PauseJob) -> None:
        for run in self.check_pause(event):
            if (pause := run.pause) and pause.phase is not PausePhase.RESUMING:
                if not pause.binding:
                    pause.cause, pause.for_id = PauseCause.REQUEST, None
                    pause.held_by, pause.binding = event.by, event.binding
                    self._pauses.apply(run)
            # The tasks before this one may have taken the last RAM, or the last of a quota.
            elif not self._shortage(run, event, ram_bytes := self._ram_for(run, event)):
                self._prefetch.recall(run.worker.host)
                pause = Pause(PauseCause.REQUEST, self._context.now, gpu_bytes=ram_bytes)
                pause.held_by, pause.binding = event.by, event.binding
                self._pauses.begin(run, pause)

    def check_pause(self, event: PauseJob) -> list[ActiveAttempt]:
        """Returns the attempts that the request would pause, or refuses it."""
        allowed = []
        for target in event.targets:
            if not ((runs := self._running(target)) or event.accepted):
                raise InvalidError(
                    f"job {target.job} is not running", f"dibs hold {target.job} keeps a job from starting"
                )
            for run in runs:
                if not (refusal := self._refusal(run, event)):
                    allowed.append(run)
                elif not event.accepted:
                    raise refusal
        return allowed

    def _refusal(self, run: ActiveAttempt, event: PauseJob) -> DibsError | None:
        history, machine = run.attempt.pauses, run.worker.host.machine
        cannot, worker = f"job {run.task_range.job} cannot be paused", display_name(machine.name)
        if run.task_range.spec.nodes > 1:
            return InvalidError(f"{cannot}: it runs on several workers")
        if run.attempt.stop:
            return InvalidError(f"{cannot}: it is being stopped")
        if history and history.failure:
            return InvalidError(f"{cannot}: an earlier pause failed, as {history.failure}")
        if not run.worker.host.in_fleet:
            return InvalidError(f"{cannot}: it runs at another site")
        if not machine.pauses:
            return InvalidError(f"{cannot}: {worker} is too old to pause jobs", "upgrade dibs on that worker")
        if GPU in dict(run.attempt.grant) and not machine.pauses_gpus:
            hint = "a worker does so only with --pause-gpus, and if its driver can checkpoint"
            return InvalidError(f"{cannot}: {worker} does not pause jobs that have GPUs", hint)
        if run.pause and run.pause.held_by:
            return None
        if shortage := self._shortage(run, event, self._ram_for(run, event)):
            return BusyError(f"{cannot}: {shortage}")
        if not event.binding and (objection := self._objection(run)):
            return BusyError(f"{cannot}: {objection}")
        return None

    def _shortage(self, run: ActiveAttempt, event: PauseJob, ram_bytes: int) -> str | None:
        """Says what has no place for all that the attempt would keep, if anything."""
        inside = run.worker.parent_claim
        if not (run.pause or ram_bytes) and run.gpu_bytes:
            where = f"its lease or booking, {run.attempt.claim}," if inside else display_name(run.worker.name)
            where = "its quota" if min(run.worker.free.get(name, 0) for name in (MEM, PEAK)) > 0 else where
            return f"{where} has no RAM free for its GPUs' memory"
        if not (event.binding or inside) and (share := self._needed_for_booking(run, ram_bytes)):
            return f"with a booking, what it keeps would exceed {share.name}'s quota"
        return None

    def _needed_for_booking(self, run: ActiveAttempt, ram_bytes: int) -> Share | None:
        """Returns a quota in which a booking counts on the attempt's end, which a pause would put off."""
        spec = run.task_range.spec
        for share in () if spec.preemptible else self._shares.limiting(spec.user, spec.group):
            if share.bookings:
                kept = while_paused(run.whole, ram_bytes)
                if exceeded(self._shares.left_for(share, self._context.now, NEVER, {run}), kept):
                    return share
        return None

    def _ram_for(self, run: ActiveAttempt, event: PauseJob) -> int:
        """Returns the RAM to set aside. The GPUs are seldom full, so less than their size is worth a try."""
        spec, free = run.task_range.spec, run.worker.free
        left = [free.get(MEM, 0), free.get(PEAK, 0)]
        if not (event.binding or run.worker.parent_claim):
            shares = self._shares.limiting(spec.user, spec.group)
            left += [share.quota_unused()[PEAK] for share in shares if PEAK in share.most]
        return max(0, min(run.gpu_bytes, min(left) + (run.pause.gpu_bytes if run.pause else 0)))

    def resume(self, event: ResumeJob) -> None:
        for run in self.check_resume(event):
            self._release(run)

    def check_resume(self, event: ResumeJob) -> list[ActiveAttempt]:
        """Returns the attempts that the request would release, or refuses it."""
        allowed = []
        for target in event.targets:
            pauses = {run: run.pause for run in self._running(target) if run.pause}
            if not (pauses or event.accepted):
                raise InvalidError(f"job {target.job} is not paused")
            for run, pause in pauses.items():
                if pause.binding and not (event.admin or event.accepted):
                    raise NotAllowedError(
                        f"{pause.held_by}, an admin, paused job {target.job}, so only an admin can resume it"
                    )
                if pause.held_by and (event.admin or not pause.binding):
                    allowed.append(run)
        return allowed

    def _running(self, target: Target) -> list[ActiveAttempt]:
        return [self._runs.by_range[one] for one in self._tasks.find(target) if one.state is State.RUNNING]

    def _release(self, run: ActiveAttempt) -> None:
        assert run.pause
        run.pause.held_by, run.pause.binding = None, False
        self._pauses.apply(run)

    @property
    def next_due(self) -> int:
        return self._context.now if self._unreviewed else self._reviewed_at + MINUTE

    def release_contested(self) -> None:
        """Ends the long pauses that keep other work waiting. Each is looked at once a minute."""
        context = self._context
        if not self._unreviewed and context.now >= self._reviewed_at + MINUTE:
            self._unreviewed, self._reviewed_at = list(self._pauses.held), context.now
        due, self._unreviewed = self._unreviewed[:_MOST_REVIEWED], self._unreviewed[_MOST_REVIEWED:]
        for run in due:
            if run in self._pauses.held and (cause := self._objection(run)):
                job, user = run.task_range.job, run.task_range.spec.user
                context.audit("job.resume", job, user, cause)
                context.changes.notices.append((user, f"job {job} resumes, because {cause}"))
                self._release(run)

    def _objection(self, run: ActiveAttempt) -> str | None:
        """Says why the attempt's owner may not have it paused now, if anything speaks against that."""
        own, history, worker = run.task_range.spec, run.attempt.pauses, run.worker
        if worker.parent_claim:
            return None
        paused_ms = history.uncharged_ms(self._context.now) if history else 0
        most_ms, words = self._shares.time_limit(MAX_TIME, own.user, own.group)
        if paused_ms >= most_ms:
            return f"it has been paused for {format_duration(most_ms)} in all, which is {words}"
        for earmark in self._earmarks.get(worker, ()):
            overtaken = earmark.lane.heap and earmark.lane.spec.user != own.user and earmark.predates(run)
            if overtaken and run in earmark.waits_for and exceeded(earmark.spare, run.kept):
                return f"{_named(earmark.lane)} has waited since before it started for what it keeps"
        owed = (
            lane for lane in self._ranking.guaranteed if lane.heap and lane.user_group != run.attempt.group
        )
        if lane := self._first_to_lack(run, owed):
            return f"{_named(lane)}, which is within its group's guarantee, waits for what it keeps"
        if paused_ms >= UNCONTESTED_MS:
            everything = self._queue.shapes.everything()
            others = self._ranking.heads(lambda group: None if group.spec.user == own.user else everything)
            if lane := self._first_to_lack(run, others):
                return f"it has been paused for over an hour, and {_named(lane)} waits for what it keeps"
        return None

    def _first_to_lack(self, run: ActiveAttempt, lanes: Iterable[Lane]) -> Lane | None:
        """Returns the first of other users' lanes that lacks what the attempt keeps while it is paused."""
        worker, own, kept = run.worker, run.task_range.spec, dict(run.kept).keys()
        shares, pools = set(self._shares.limiting(own.user, own.group)), self._fleet.pools.free
        for lane in islice(lanes, _MOST_LANES if kept else 0):
            spec = lane.spec
            if over := self._quotas.exceeded_by(lane):
                shared = not shares.isdisjoint(self._shares.limiting(spec.user, spec.group))
                short = [name for name in over if shared or name in pools]
            else:
                short = lacking(worker.free, spec.shape.least) if worker.could_hold(spec.shape) else []
            if spec.user != own.user and not kept.isdisjoint(short):
                return lane
        return None


def _named(lane: Lane) -> str:
    return f"{lane.noun} {lane.head.job}"
