"""Converts between Slurm's ids, such as `18_5` and `18_[1-3]`, and dibs's, such as `18.5`."""

import re
from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

from dibs.model import limits
from dibs.model.errors import InvalidError, error_context
from dibs.model.jobs.ids import parse_array
from dibs.model.text.escaping import quote_short


class SlurmId(NamedTuple):
    """A job, or some tasks of an array."""

    job: int
    indices: tuple[range, ...] | None = None
    step: str | None = None
    """What follows a dot, such as `batch` or `0`."""

    def in_dibs(self) -> list[str]:
        """Returns the id of the job, or that of each task."""
        if self.indices is None:
            return [str(self.job)]
        if sum(map(len, self.indices)) > limits.IDS:
            raise InvalidError(f"more than {limits.IDS:,} tasks of job {self.job} are named")
        return [f"{self.job}.{index}" for part in self.indices for index in part]


def parse(text: str) -> SlurmId:
    """Parses `18`, `18_5`, `18_[1-3,7]`, `18_*` or a task's SLURM_JOB_ID, each with or without a step.

    A task's SLURM_JOB_ID is its serial number, which passes for a job's id until the server resolves it.
    """
    match = re.fullmatch(
        r"([0-9]{1,18})(?:_(?:\*|([0-9]{1,15})|\[([^\]%]+)(?:%[0-9]+)?\]))?(?:\.(\w+))?", text
    )
    if not match or not int(match[1]):
        raise InvalidError(f"Invalid job id: {quote_short(text)}", "an id looks like 18, 18_5 or 18_[1-3]")
    job, listed = int(match[1]), match[2] or match[3]
    if listed:
        with error_context(f"Invalid job id: {quote_short(text)}"):
            return SlurmId(job, tuple(range(*bounds) for bounds in parse_array(listed)), match[4])
    return SlurmId(job, None, match[4])


def from_dibs(job_id: str) -> str:
    return job_id.replace(".", "_")


def index_list(parts: Iterable[range]) -> str:
    """Writes rising indices as Slurm does between an array's brackets: `1-3,7` or `0-90:10`."""
    runs: list[range] = []
    for part in filter(None, parts):
        before = runs[-1] if runs else None
        steps = {one.step for one in (before, part) if one and len(one) > 1} or {1}
        if before and steps == {part[0] - before[-1]}:
            runs[-1] = range(before[0], part[-1] + 1, steps.pop())
        else:
            runs.append(part)
    gaps = {after[0] - before[0] for before, after in pairwise(runs)}
    if len(runs) > 2 and len(gaps) == 1 and all(len(run) == 1 for run in runs):
        runs = [range(runs[0][0], runs[-1][0] + 1, gaps.pop())]
    return ",".join(
        f"{run[0]}-{run[-1]}" + f":{run.step}" * (run.step > 1) if len(run) > 1 else str(run[0])
        for run in runs
    )
