"""Indexes the live jobs by the lease or booking that they were submitted to.

A claim can have a million jobs, but those have few scheduling specs. A question about their needs or their
start times is therefore asked once for each spec.
"""

from collections.abc import Callable, Iterator
from itertools import chain

from dibs.model.records import SchedulingSpec


class JobsByClaim(dict[int, dict[SchedulingSpec, dict[int, int]]]):
    """The number of live tasks, by claim, by spec and by job. A claim that has none is not a key."""

    def count(self, job: int, spec: SchedulingSpec, tasks: int) -> None:
        """Adds some tasks of a job, or takes them away if their number is negative."""
        if spec.claim is None:
            return
        specs = self.setdefault(spec.claim, {})
        jobs = specs.setdefault(spec, {})
        jobs[job] = jobs.get(job, 0) + tasks
        if not jobs[job]:
            del jobs[job]
            if not jobs:
                del specs[spec]
                if not specs:
                    del self[spec.claim]

    def jobs(self, claim: int, wanted: Callable[[SchedulingSpec], bool] = lambda spec: True) -> Iterator[int]:
        """Yields the ids of a claim's jobs, once for each of a job's specs. Nothing may change meanwhile."""
        return chain.from_iterable(jobs for spec, jobs in self.get(claim, {}).items() if wanted(spec))
