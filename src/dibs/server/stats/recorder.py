"""Receives workers' samples, and keeps the latest use and the history of each attempt, lease and booking.

Samples never pass through the scheduler, and none causes a commit. Histories and idle GPU time are written
every half minute, and in the commit in which their attempt or claim ends.
"""

import asyncio
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from dibs.core.view import Run
from dibs.model.errors import DibsError
from dibs.model.protocol.samples import AttemptSample, Samples
from dibs.model.records import AttemptKey, Changes, Charge
from dibs.model.resources import GPU, device_ids
from dibs.model.states import Kind
from dibs.model.text.units import SECOND, WHOLE
from dibs.model.use_history import UseHistory
from dibs.server.engine.commit_loop import CommitLoop
from dibs.server.stats.claim_use import claim_sample
from dibs.store.db.database import batches
from dibs.store.tables.usage import IDLE_GPU
from dibs.system import clock

FRESH_MS = 5 * SECOND
"""An older sample is not shown, and ends no job."""
_LONGEST_GAP_MS = 15 * SECOND
"""After a longer gap between two samples, the time for which a GPU has been idle is counted from zero."""
_WRITE_S = 30


class Series:
    """The samples of one attempt or claim. Times are on the monotonic clock, except `sampled_at`."""

    def __init__(self, run: Run, history: UseHistory, now: int) -> None:
        self.run = run
        self.history = history
        self.latest = AttemptSample(run.attempt.key)
        self.unwritten = False
        self.sampled_at = 0
        self._received_at = self._measured_at = self._unbroken_since = now
        self._idle_gpu_ms = 0.0
        """The GPU time that was idle and is not yet in the ledger, in thousandths of a GPU."""

    def add(self, sample: AttemptSample, age_ms: int, now: int) -> None:
        if now - self._received_at > _LONGEST_GAP_MS:
            self._unbroken_since = now
        self.sampled_at = clock.now() - age_ms
        self.unwritten |= self.history.add(sample, self.sampled_at)
        # A GPU's idle time begins no earlier than the first of an unbroken run of this holder's samples.
        most_ms = now - self._unbroken_since
        gpus = tuple(replace(one, idle_ms=one.idle_ms and min(one.idle_ms, most_ms)) for one in sample.gpus)
        if gpus:
            each = dict(self.run.grant).get(GPU, 0) / len(self.history.gpu_ids or gpus)
            self._idle_gpu_ms += each * sum(min(one.idle_ms or 0, now - self._received_at) for one in gpus)
        self.latest, self._received_at, self._measured_at = replace(sample, gpus=gpus), now, now - age_ms

    def is_fresh(self, now: int) -> bool:
        return now - self._measured_at <= FRESH_MS

    @property
    def idle_ms(self) -> int | None:
        """For how long all the GPUs have been idle, or None if there is none or that is unknown."""
        known = {one.id: one.idle_ms for one in self.latest.gpus if one.idle_ms is not None}
        wanted = self.history.gpu_ids
        return min(map(known.__getitem__, wanted)) if wanted and known.keys() >= {*wanted} else None

    def idle_charge(self) -> Charge | None:
        """Returns the idle time that the ledger lacks, as one period that ends with the latest sample.

        An attempt inside a lease or booking has none, since the claim is what holds the GPUs.
        """
        run = self.run
        if not self._idle_gpu_ms or run.attempt.claim is not None:
            return None
        amount = dict(run.grant).get(GPU, WHOLE)
        start = self.sampled_at - round(self._idle_gpu_ms / amount)
        return run.task_range.spec.user, run.attempt.group, ((IDLE_GPU, amount),), start, self.sampled_at

    def mark_written(self) -> None:
        self.unwritten, self._idle_gpu_ms = False, 0.0


class UseRecorder:
    """Holds a `Series` for each running attempt and open claim that has been sampled, by its key."""

    def __init__(self, commit_loop: CommitLoop) -> None:
        self._commit_loop = commit_loop
        self._series: dict[AttemptKey, Series] = {}
        commit_loop.add_writer(self._write_ended)

    def receive(self, name: str, samples: Samples) -> None:
        """Records a worker's samples, apart from any of an attempt that the worker does not run."""
        view, now = self._commit_loop.view, clock.steady()
        if not (worker := view.workers.get(name)):
            return
        attempts = {one.key: one for one in samples.attempts}
        cards = {one.total.id: one for one in samples.cards}
        for run in worker.attempts():
            # A sample that was overtaken by a pause has GPUs that the attempt no longer holds.
            if (sample := attempts.get(run.attempt.key)) and not (run.pause and run.pause.freed_at):
                self._add(run, sample, samples.age_ms, now)
        for run in worker.runs.values() if view.claims else ():
            if (claim := view.claims.get(run.attempt.job)) and claim.kind is not Kind.DOWNTIME:
                self._add(run, claim_sample(run, worker, attempts, cards), samples.age_ms, now)

    def _add(self, run: Run, sample: AttemptSample, age_ms: int, now: int) -> None:
        key, gpu_ids = run.attempt.key, device_ids(run.grant)
        if not (series := self._series.get(key)):
            history = self._commit_loop.store.histories.get(key) or UseHistory(gpu_ids)
            series = self._series[key] = Series(run, history, now)
        if series.history.gpu_ids != gpu_ids:  # A booking has been moved or resized.
            series.history = UseHistory(gpu_ids)
        series.run = run  # A scheduler that has been loaded again has new objects.
        series.add(sample, age_ms, now)

    def fresh(self, key: AttemptKey) -> Series | None:
        series = self._series.get(key)
        return series if series and series.is_fresh(clock.steady()) else None

    def history(self, key: AttemptKey) -> UseHistory | None:
        return (
            self._series[key].history if key in self._series else self._commit_loop.store.histories.get(key)
        )

    def idle_for(self, least_ms: int) -> list[tuple[str, AttemptKey, int]]:
        """Lists the worker, key and idle time of each holder that is known to have been idle that long."""
        now = clock.steady()
        return [
            (one.run.attempt.worker, key, idle_ms)
            for key, one in self._series.items()
            if one.is_fresh(now) and (idle_ms := one.idle_ms or 0) >= least_ms
        ]

    def unwritten_idle_charges(self) -> Iterator[Charge]:
        return filter(None, (series.idle_charge() for series in self._series.values()))

    def _write_ended(self, changes: Changes) -> None:
        if not self._series:
            return
        attempts, claims = changes.attempts, changes.claims.values()
        ended = [
            key for key in attempts.keys() & self._series.keys() if not (one := attempts[key]) or one.outcome
        ]
        ended += [
            key for claim in claims if not claim.holds_capacity and (key := (claim.id, 0, 0)) in self._series
        ]
        if ended:
            self._write({key: self._series.pop(key) for key in ended})

    def _write(self, some: Mapping[AttemptKey, Series]) -> None:
        store = self._commit_loop.store
        store.histories.put((key, series.history) for key, series in some.items())
        store.usage.add([charge for series in some.values() if (charge := series.idle_charge())])
        for series in some.values():
            series.mark_written()

    async def write(self, everything: bool = False) -> None:
        """Writes the series that have a new point or idle time, in transactions of a limited size."""
        keys = [key for key, one in self._series.items() if everything or one.unwritten or one.idle_charge()]
        for _, batch in batches(keys):
            with suppress(DibsError):  # The database is away, and the commit loop has logged that.
                await self._commit_loop.transact(partial(self._write_running, batch))

    def _write_running(self, keys: Iterable[AttemptKey]) -> None:
        self._write({key: self._series[key] for key in keys if key in self._series})

    async def keep_writing(self) -> None:
        while True:
            await asyncio.sleep(_WRITE_S)
            await self.write()
