"""Decides what users are notified of, and queues it in the transaction in which it happens."""

import re
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial

from msgspec.structs import replace

from dibs.model.access.audit import AuditEntry
from dibs.model.jobs.marks import MarkKind
from dibs.model.records import Attempt, Changes, Claim, JobRecord, SchedulingSpec
from dibs.model.states import ClaimState, Kind, Reason, State, job_state
from dibs.model.subscriptions import Digest, JobEvent, Notification, NotificationKind, Subscriber, Topic
from dibs.model.text.timestamps import NEVER
from dibs.model.text.units import SECOND
from dibs.server.engine.commit_loop import CommitLoop
from dibs.server.monitoring.job_ends import job_end
from dibs.server.notify import wording

_BOOKING_NOTICE = re.compile(r"booking(?P<many>s)? (?P<id>\d+)[^:]*: (?P<note>.*)", re.DOTALL)
"""Matches the notice that an owner gets when the scheduler or an admin changes bookings."""
_JOB_KINDS = {
    State.SUCCEEDED: NotificationKind.JOB_SUCCEEDED,
    State.FAILED: NotificationKind.JOB_FAILED,
    State.CANCELLED: NotificationKind.JOB_CANCELLED,
}


class NotificationCollector:
    """Adds notifications to users' digests. Call its methods that write only inside a transaction."""

    def __init__(self, commit_loop: CommitLoop, on_due: Callable[[tuple[str, str]], None]) -> None:
        """`on_due` is called with a user and a channel whenever the time of their next message changes."""
        self._commit_loop = commit_loop
        self._outbox = commit_loop.store.outbox
        self._on_due = on_due
        self.users = {user for user, one in self._outbox.subscribers().items() if one.channels}
        """The users who may have a destination. The set only grows, so a failed commit cannot falsify it."""

    @contextmanager
    def editing(self) -> Iterator[Callable[[str], Subscriber]]:
        """Gives a function that loads a user's row. Each row that was loaded is stored once, at the end."""
        loaded: dict[str, tuple[Subscriber, dict[str, int | None]]] = {}

        def load(user: str) -> Subscriber:
            if user not in loaded:
                subscriber = self._outbox.subscriber(user)
                loaded[user] = subscriber, {name: one.due_at for name, one in subscriber.channels.items()}
            return loaded[user][0]

        yield load
        for user, (subscriber, was_due_at) in loaded.items():
            self._outbox.put_subscriber(user, subscriber)
            for channel, destination in subscriber.channels.items():
                self.users.add(user)
                if destination.due_at != was_due_at.get(channel):
                    self._on_due((user, channel))

    def collect(self, changes: Changes) -> None:
        """Queues what some changes call for. While an array runs, its tasks are not looked at."""
        ended, started, cron = [], [], set()
        for job in changes.jobs.values():
            if job.ended_at is not None:
                ended.append(job)
            elif job.task_ranges and self._is_reported(spec := job.task_ranges[0].spec):
                if spec.cron:
                    cron.add(job.id)
                if JobEvent.STARTED in spec.notify and job.started_at is not None:
                    started += [job] * (job.id not in self._outbox.subscriber(spec.user).started)
        if not (ended or started or cron or changes.notices or changes.audit):
            return
        with self.editing() as load:
            specs = {one.job: one.spec for one in changes.task_ranges.values()} if ended else {}
            for job in started:
                self._job_started(load((spec := job.task_ranges[0].spec).user), job.id, spec)
            for job in ended:
                if (ran := specs.get(job.id)) and self._is_reported(ran):
                    self._job_ended(load(ran.user), job, ran)
            for attempt in changes.attempts.values() if cron else ():
                if attempt and attempt.job in cron:
                    self._cron_attempt_changed(load, attempt, changes)
            for user, notice in changes.notices:
                if user in self.users and (found := _BOOKING_NOTICE.fullmatch(notice)):
                    self._booking_changed(
                        load(user), int(found["id"]), notice if found["many"] else found["note"]
                    )
            for entry in changes.audit:
                if entry.action.endswith(".idle") and entry.owner in self.users:
                    self._add(load(entry.owner), NotificationKind.GPU_IDLE, partial(self._gpu_idle, entry))

    def _is_reported(self, spec: SchedulingSpec) -> bool:
        """A job with a keepalive has a client that is watching it, so it is reported only if it asks."""
        return bool(spec.notify_email or (spec.user in self.users and (spec.notify or not spec.keepalive_ms)))

    def _job_started(self, subscriber: Subscriber, job: int, spec: SchedulingSpec) -> None:
        entry = self._commit_loop.store.queries.job(job)
        assert entry
        subscriber.started.add(job)
        self._add(
            subscriber, NotificationKind.JOB_STARTED, partial(wording.job_started, job, entry.name), spec
        )

    def _gpu_idle(self, entry: AuditEntry) -> Notification:
        queries, number = self._commit_loop.store.queries, int(entry.subject)
        holder = queries.job(number) or queries.claim(number)
        return wording.gpu_idle(
            entry.action.partition(".")[0], entry.subject, holder.name if holder else None, entry.detail
        )

    def _booking_changed(self, subscriber: Subscriber, booking: int, note: str) -> None:
        if claim := self._commit_loop.store.queries.claim(booking):
            displaced = claim.state is ClaimState.DISPLACED
            kind = NotificationKind.BOOKING_DISPLACED if displaced else NotificationKind.BOOKING_CHANGED
            self._add_booking(subscriber, kind, replace(claim, note=note))

    def _job_ended(self, subscriber: Subscriber, job: JobRecord, spec: SchedulingSpec) -> None:
        kind, store = _JOB_KINDS[job_state(job.counts, started=True)], self._commit_loop.store

        def describe() -> Notification:
            marks = store.marks.summary(job.id, 0, job.size) if job.cancelled else []
            cancel = next((mark for mark, _ in marks if mark.kind is MarkKind.CANCEL), None)
            return wording.job_ended(kind, job.id, job_end(store.queries, job), cancel)

        subscriber.failing.pop(job.id, None)
        subscriber.started.discard(job.id)
        self._add(subscriber, kind, describe, spec)

    def _cron_attempt_changed(
        self, load: Callable[[str], Subscriber], attempt: Attempt, changes: Changes
    ) -> None:
        """Reports a cron run that failed for good, unless no run has succeeded since the last report."""
        task, outcome = changes.task_ranges.get((attempt.job, attempt.position + 1)), attempt.outcome
        waits_for_next_run = task and task.state is State.WAITING and not (task.failures or task.losses)
        if not (task and outcome and waits_for_next_run) or outcome.reason is Reason.PREEMPTED:
            return
        if task.spec.requeues:  # The same run continues.
            return
        subscriber = load(task.spec.user)
        if outcome.reason is None:
            if subscriber.failing.get(attempt.job) == attempt.position:
                del subscriber.failing[attempt.job]
        elif attempt.job not in subscriber.failing and (
            entry := self._commit_loop.store.queries.job(attempt.job)
        ):
            subscriber.failing[attempt.job] = attempt.position
            describe = partial(wording.cron_failed, attempt.job, entry.name, outcome)
            self._add(subscriber, NotificationKind.CRON_FAILED, describe, task.spec)

    def unreminded(self) -> list[tuple[int, Claim]]:
        """Lists the bookings whose reminder is yet to be queued, each after the time when that is due."""
        subscriber_of, found = cache(self._outbox.subscriber), []
        for claim in self._commit_loop.view.claims.values():
            if claim.kind is Kind.BOOKING and claim.user in self.users:
                due_at = _reminder_at(subscriber_of(claim.user), claim, self._commit_loop.now)
                found += [(due_at, claim)] * (due_at < NEVER)
        return found

    def remind(self) -> None:
        """Queues the reminders that are due, and notes them in the same commit, so that each is sent once."""
        now, live = self._commit_loop.now, self._commit_loop.view.claims
        due = [claim for due_at, claim in self.unreminded() if due_at <= now]
        with self.editing() as load:
            for subscriber in map(load, {claim.user for claim in due}):
                subscriber.reminded = {one: at for one, at in subscriber.reminded.items() if one in live}
            for claim in due:
                load(claim.user).reminded[claim.id] = _place(claim)
                if now < claim.end:
                    self._add_booking(load(claim.user), NotificationKind.BOOKING_OPENING, claim)

    def _add_booking(self, subscriber: Subscriber, kind: NotificationKind, claim: Claim) -> None:
        now = self._commit_loop.now
        self._add(subscriber, kind, partial(wording.booking, kind, claim, now, subscriber.timezone))

    def _add(
        self,
        subscriber: Subscriber,
        kind: NotificationKind,
        describe: Callable[[], Notification],
        job: SchedulingSpec | None = None,
    ) -> None:
        """Counts a notification in each of a user's digests. It is described only if a digest lists it."""
        now, notification = self._commit_loop.now, None
        if not subscriber.wants(kind, job.notify if job else ()):
            return
        for destination in subscriber.destinations_of_job(job.notify_email if job else None, now):
            digest = destination.collecting = destination.collecting or Digest(secrets.token_hex(16), now)
            if digest.lists_more(kind):
                digest.listed.append(notification := notification or describe())
            digest.counts[kind] = digest.counts.get(kind, 0) + 1
            if kind.urgent:
                destination.retry_soon(now, urgent=True)


def _place(booking: Claim) -> tuple[int, str]:
    return booking.start, booking.worker or ""


def _reminder_at(subscriber: Subscriber, booking: Claim, now: int) -> int:
    """Returns when a booking's reminder is due, or NEVER if it needs none.

    A booking for a workflow's step needs none, since the step starts by itself. Nor does a booking that was
    made for the present moment, or that opened before its user turned notifications on. An open booking may
    still need one, because the server may have been down when it was due. A booking that is late, as when its
    worker is lost, gets its reminder once it has opened.
    """
    wanted = subscriber.active and Topic.BOOKING in subscriber.topics and not booking.step
    booked = booking.state is (ClaimState.CONFIRMED if now < booking.start else ClaimState.ACTIVE)
    ahead = booking.start > max(booking.created_at + SECOND, subscriber.since)
    if wanted and booked and ahead and subscriber.reminded.get(booking.id) != _place(booking):
        return booking.start - subscriber.before_ms
    return NEVER
