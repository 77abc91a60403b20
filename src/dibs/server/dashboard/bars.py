"""Turns one worker's runs into timeline bars, and merges runs that are too short to tell apart."""

from collections.abc import Iterable, Iterator
from functools import lru_cache

from msgspec import Struct, json
from msgspec.structs import replace

from dibs.core.view import (
    Run,
    Worker,
)
from dibs.model.jobs.pauses import PauseHistory
from dibs.model.records import Claim
from dibs.model.resources import Amounts, device_ids
from dibs.model.states import Reason
from dibs.model.text.timestamps import NEVER
from dibs.store.tables.history import MOST_DIGITS, HistoryQueries, PastRun

_COUNTED, _COUNTED_PER_DEVICE, _MAX_COUNTED = 150, 150, 1500
"""If a worker has more runs of a similar length than this, a sample of them is drawn instead."""
_STATES: dict[str | None, str] = {None: "succeeded"} | dict.fromkeys(
    (Reason.CANCELLED, Reason.PREEMPTED, Reason.SIBLING, Reason.REQUEUED), "stopped"
)


class Stretch(Struct):
    """The data for one bar: a single run, or several runs that have been merged."""

    start: int
    end: int
    jobs: set[int]
    position: int
    grant: Amounts
    devices: tuple[str, ...]
    state: str
    claim: int | None
    count: int | None = 1
    own_end: int = 0
    """The latest end of a run that may outlast the booking that it is in, or else 0."""

    def absorb(self, other: "Stretch") -> None:
        self.start, self.end = min(self.start, other.start), max(self.end, other.end)
        self.own_end = max(self.own_end, other.own_end)
        self.jobs |= other.jobs
        self.count = self.count and other.count and self.count + other.count
        if other.state != self.state:
            self.state = "ended"
        if other.devices != self.devices:
            self.devices = tuple(dict.fromkeys(self.devices + other.devices))


@lru_cache(4096)
def _grant(encoded: bytes) -> tuple[Amounts, tuple[str, ...]]:
    grant = json.decode(encoded, type=Amounts)
    return grant, tuple(device_ids(grant))


def _stretch(run: PastRun) -> Stretch:
    state = _STATES.get(run.reason, "failed")
    return Stretch(
        run.started_at, run.ended_at, {run.job}, run.position, *_grant(run.granted), state, run.claim
    )


def _between_pauses(whole: Stretch, history: PauseHistory | None) -> Iterator[Stretch]:
    """Cuts out the times in which a run's CPUs and GPUs were free. The last part keeps the run's state."""
    start = whole.start
    for pause in filter(None, (*history.past, history.current)) if history else ():
        if pause.freed_at is not None:
            yield replace(
                whole, start=start, end=pause.freed_at, jobs=set(whole.jobs), state="ran", own_end=0
            )
            start = pause.retaken_at or NEVER
    if start <= whole.end and start < NEVER:
        yield replace(whole, start=start)


def _parts(run: PastRun) -> Iterator[Stretch]:
    return _between_pauses(_stretch(run), json.decode(run.pauses, type=PauseHistory) if run.pauses else None)


def _present_pause(run: Run, whole: Stretch) -> Iterator[Stretch]:
    """Yields the pause of a run that has given back its CPUs and GPUs, and what is planned after it."""
    if (pause := run.pause) and pause.freed_at is not None and pause.retaken_at is None:
        back = run.resumes_by or NEVER
        yield replace(whole, start=pause.freed_at, end=back, grant=run.grant, devices=(), state="paused")
        if back < NEVER:
            yield replace(whole, start=back, state="resumes")


def _merged(stretches: Iterable[tuple[object, Stretch]], gap_ms: int) -> list[Stretch]:
    """Merges stretches that have equal keys and are less than `gap_ms` apart."""
    last: dict[object, Stretch] = {}
    merged = []
    for key, one in sorted(stretches, key=lambda pair: pair[1].start):
        if (before := last.get(key)) and one.start - before.end < gap_ms:
            before.absorb(one)
        else:
            merged.append(one)
            last[key] = one
    return merged


def past(
    history: HistoryQueries, worker: str, devices: int, start: int, end: int, step_ms: int
) -> list[Stretch]:
    """Returns the stretches for a worker's ended runs. Runs shorter than `step_ms` are merged."""
    max_runs = min(_MAX_COUNTED, _COUNTED + _COUNTED_PER_DEVICE * devices)
    short: list[tuple[object, Stretch]] = []
    long: list[tuple[object, Stretch]] = []
    for digits in range(1, MOST_DIGITS + 1):
        if (runs := history.runs(worker, digits, start, end, max_runs)) is None:
            short += [
                ((one.devices, one.claim), one)
                for one in _sampled(history, worker, digits, start, end, step_ms)
            ]
        for one in (part for run in runs or () for part in _parts(run)):
            if one.end - one.start < step_ms:
                short.append(((one.devices, one.claim), one))
            else:
                long.append(((one.devices, one.claim, *one.jobs), one))
    return _merged(short, step_ms) + _merged(long, 0)


def _sampled(
    history: HistoryQueries, worker: str, digits: int, start: int, end: int, step_ms: int
) -> list[Stretch]:
    # The query looks past `end` by the length of a run. A larger step for long runs keeps that from adding
    # many steps.
    step_ms = max(2 * step_ms, 10**digits // 100)
    sample = [_stretch(run) for run in history.sample(worker, digits, start, end, step_ms)]
    for one in sample:
        one.count, one.state = None, "ended"
    return _merged(((bool(one.devices), one) for one in sample), 2 * step_ms)


def _end_beyond_booking(run: Run, calendar: Iterable[Claim]) -> int:
    """Returns the latest end of a run that may outlast the booking that it is in, or else 0.

    A run that was submitted to the booking may not, and another stops for the next booking of its GPUs.
    """
    spec, gpus = run.task_range.spec, set(device_ids(run.grant))
    if run.attempt.claim is None or spec.claim is not None:
        return 0
    booked = (one.start for one in (calendar if gpus else ()) if not gpus.isdisjoint(device_ids(one.grant)))
    return end if (end := min([run.own_end(spec), *booked])) > run.ends_at else 0


def running(worker: Worker, start: int, end: int) -> list[Stretch]:
    """Returns the stretches for running tasks, and for prepare steps that hold needs of their own.

    One job's tasks share a bar, unless their GPUs differ.
    """

    def each() -> Iterator[tuple[object, Stretch]]:
        steps = (run for run in worker.staged.values() if run.runs_step)
        for run in (*worker.attempts(), *steps):
            attempt, grant = run.attempt, run.attempt.grant if run.pause else run.grant
            devices = tuple(device_ids(grant))
            own_end = _end_beyond_booking(run, worker.calendar)
            if (began := attempt.started_at or 0) < end and max(run.ends_at, own_end) > start:
                one = Stretch(
                    began,
                    run.ends_at,
                    {attempt.job},
                    attempt.position,
                    grant,
                    devices,
                    "preparing" if run.runs_step else "running",
                    attempt.claim,
                    own_end=own_end,
                )
                for part in (*_between_pauses(one, attempt.pauses), *_present_pause(run, one)):
                    if part.start < end and max(part.end, part.own_end) > start:
                        yield (part.devices, attempt.claim, attempt.job, part.state), part

    return _merged(each(), 1)
