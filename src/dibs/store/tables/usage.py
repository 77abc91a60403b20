"""The usage ledger, which gives the CPU and GPU time that had been used by any moment.

A run is entered as two changes: its grant is added at its start, and taken away at its end. A row sums the
changes of one user and group in one interval. It holds their net amount, and the use that they had caused by
the end of the interval. The use up to a moment is then a sum over the earlier rows, and the use from a moment
on is the same sum over the later rows. A run of a month costs no more rows than a run of a minute.

Every change is entered in a block of 20 days, a day, a quarter of an hour and a second. A query reads whole
blocks, then the days of the last block, and so on down to the seconds of the last quarter. The number of
attempts therefore does not affect it, and a year takes about 40 rows of days and blocks for each user.
Every time zone's midnight is on a quarter of an hour, so the rows for seconds can be dropped after a while.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from operator import add

from msgspec import json

from dibs.model.records import Charge, Claim
from dibs.model.resources import CPU, GPU, Amounts
from dibs.model.text.timestamps import NEVER
from dibs.model.text.units import DAY, MINUTE, SECOND
from dibs.store.db.database import Database

QUARTER_MS = 15 * MINUTE
PRECISE_MS = 30 * DAY
"""For this long, the ledger can divide use at any second. Earlier use is divided at quarters of an hour."""
_SECONDS_KEPT_MS = PRECISE_MS + DAY
_LENGTHS_MS = (20 * DAY, DAY, QUARTER_MS, SECOND)

Payer = tuple[str, str]
"""A user and a group. The group is empty for work in no group."""

IDLE_GPU = "idle_gpu"
"""A charge of this resource records that GPUs, which another charge covers, had no work."""

_ADD = """
    INSERT INTO usage_ledger AS old VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)
    ON CONFLICT (length_ms, start, owner, group_name) DO UPDATE SET
        cpu_change = old.cpu_change + excluded.cpu_change, gpu_change = old.gpu_change + excluded.gpu_change,
        cpu_used = old.cpu_used + excluded.cpu_used, gpu_used = old.gpu_used + excluded.gpu_used,
        idle_gpu_change = old.idle_gpu_change + excluded.idle_gpu_change,
        idle_gpu_used = old.idle_gpu_used + excluded.idle_gpu_used"""
_USED = """
    SELECT owner, group_name, {sums}
    FROM usage_ledger WHERE length_ms = ? AND start >= ? AND start < ? GROUP BY owner, group_name"""
# An attempt that failed while preparing has the start of its preparation as its own, and held no capacity.
_OLD_CHANGES = """
    SELECT owner, granted, a.{column} / {length_ms} AS slot, count(*),
        CAST(sum(a.{column} - a.{column} / {length_ms} * {length_ms}) AS BIGINT)
    FROM attempts a JOIN jobs ON id = job
    WHERE a.ended_at IS NOT NULL AND claim IS NULL AND a.started_at != coalesce(staged_at, 0)
        AND a.{column} >= ? AND a.{column} < ?
    GROUP BY owner, granted, slot"""


def _before(moment: int) -> Iterator[tuple[int, int, int]]:
    """Yields the rows that cover all the time before a moment, as a length and a range of starts."""
    first = 0
    for length_ms in _LENGTHS_MS:
        stop = moment - moment % length_ms
        yield length_ms, first, stop
        first = stop


def _after(moment: int) -> Iterator[tuple[int, int, int]]:
    """Does the same for all the time from a moment on."""
    stop = NEVER
    for length_ms in _LENGTHS_MS:
        first = moment + -moment % length_ms
        yield length_ms, first, stop
        stop = first


class UsageLedger:
    """The queries on the usage ledger. Amounts are in thousandths of a CPU or GPU, times milliseconds."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, charges: Iterable[Charge]) -> None:
        """Enters runs that have ended. Runs are summed by the second first, since a batch has many alike."""
        sums: dict[tuple[str, str | None, Amounts, int, int], list[int]] = defaultdict(lambda: [0, 0])
        for user, group, grant, start, end in charges:
            for sign, moment in ((1, start), (-1, end)):
                found = sums[user, group, grant, sign, moment // SECOND]
                found[0] += 1
                found[1] += moment % SECOND
        self._enter(
            ((user, group or ""), grant, sign * count, second * SECOND, past_ms / count)
            for (user, group, grant, sign, second), (count, past_ms) in sums.items()
        )

    def _enter(self, changes: Iterable[tuple[Payer, Amounts, int, int, float]]) -> None:
        """Enters changes. Each has a payer, a grant, a signed count, a time, and the mean delay after it."""
        rows: dict[tuple[int, int, str, str], list[float]] = defaultdict(lambda: [0.0] * 6)
        for payer, grant, count, moment, delay_ms in changes:
            amounts = dict(grant)
            cpu, gpu, idle = (count * amounts.get(name, 0) for name in (CPU, GPU, IDLE_GPU))
            for length_ms in _LENGTHS_MS:
                row = rows[length_ms, moment - moment % length_ms, *payer]
                left_ms = length_ms - moment % length_ms - delay_ms
                row[:] = map(add, row, (cpu, gpu, cpu * left_ms, gpu * left_ms, idle, idle * left_ms))
        self._database.executemany(_ADD, [(*key, *row) for key, row in rows.items()])

    def used(
        self, since: int | None, until: int, names: Sequence[str] = (CPU, GPU)
    ) -> dict[Payer, list[float]]:
        """Returns the use of each named resource by the runs that have ended, between two whole seconds."""
        totals: dict[Payer, list[float]] = defaultdict(lambda: [0.0] * len(names))
        query = _USED.format(
            sums=", ".join(f"sum({name}_used + {name}_change * (? - start))" for name in names)
        )
        # All the changes add up to nothing, so a period that has a start needs none of the rows before it.
        sides = [(1, until, _before)] if since is None else [(1, since, _after), (-1, until, _after)]
        for sign, moment, spans in sides:
            for length_ms, first, stop in spans(moment):
                values = (*[moment - length_ms] * len(names), length_ms, first, stop)
                for user, group, *sums in self._database.execute(query, values):
                    totals[user, group][:] = map(add, totals[user, group], (sign * one for one in sums))
        return totals

    def has_old_seconds(self, now: int) -> bool:
        query = "SELECT 1 FROM usage_ledger WHERE length_ms = ? AND start < ? LIMIT 1"
        return self._database.execute(query, (SECOND, now - _SECONDS_KEPT_MS)).fetchone() is not None

    def drop_old_seconds(self, now: int) -> None:
        self._database.execute(
            "DELETE FROM usage_ledger WHERE length_ms = ? AND start < ?", (SECOND, now - _SECONDS_KEPT_MS)
        )

    def count_old_runs(self, now: int) -> None:
        """Enters, once, the attempts and claims that ended under a release which had no ledger."""
        execute = self._database.execute
        if execute("SELECT usage_counted FROM site").fetchone()[0]:
            return
        recent = (now - _SECONDS_KEPT_MS) // QUARTER_MS * QUARTER_MS
        for sign, column in ((1, "started_at"), (-1, "ended_at")):
            for length_ms, period in ((QUARTER_MS, (0, recent)), (SECOND, (recent, 2**62))):
                found = execute(_OLD_CHANGES.format(column=column, length_ms=length_ms), period)
                self._enter(
                    (
                        (user, ""),
                        json.decode(grant, type=Amounts),
                        sign * count,
                        slot * length_ms,
                        past / count,
                    )
                    for user, grant, slot, count, past in found
                )
        self.add(list(self._old_claims()))
        self.drop_old_seconds(now)
        execute("UPDATE site SET usage_counted = 1")

    def _old_claims(self) -> Iterator[Charge]:
        query = "SELECT closed_at, claim FROM claims WHERE closed_at IS NOT NULL"
        for closed_at, encoded in self._database.execute(query):
            claim = json.decode(encoded, type=Claim)
            never_opened = (claim.note or "").startswith("its time passed")
            if claim.counts and not never_opened and claim.start < (end := min(closed_at, claim.end)):
                yield claim.user, None, claim.grant, claim.start, end
