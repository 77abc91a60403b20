"""Reads the compact answer to a workflow, in which a job may be described by how it differs from another."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypedDict

from dibs.client.garbage import collection_paused

if TYPE_CHECKING:
    from dibs.client.http.answers import JobJson


class SubmittedJobs(Mapping[str, "JobJson"]):
    """A workflow's jobs by step, in the order of the steps. A job is filled in only when it is asked for."""

    def __init__(self, steps: Collection[str], jobs: dict[str, Any], similar: dict[str, Any]) -> None:
        self._steps, self._jobs, self._similar = steps, jobs, similar
        self._nested: dict[str, list[str]] = {}
        """The fields that hold a list or a dict, in each job that others are like."""

    def __iter__(self) -> Iterator[str]:
        return iter(self._steps)

    def __len__(self) -> int:
        return len(self._steps)

    def __getitem__(self, step: str) -> JobJson:
        if step not in self._jobs:
            self._jobs[step] = self._filled_in(self._similar.pop(step))
        job: JobJson = self._jobs[step]
        return job

    def ids(self) -> dict[str, str]:
        return {step: (self._similar.get(step) or self._jobs[step])["id"] for step in self._steps}

    def in_full(self) -> dict[str, JobJson]:
        with collection_paused():
            return dict(self)

    def _filled_in(self, own: dict[str, Any]) -> dict[str, Any]:
        """Gives a job the fields of the job that it is like. No two jobs share a list or a dict."""
        model = self._jobs[like := own.pop("like")]
        if like not in self._nested:
            self._nested[like] = [name for name, value in model.items() if isinstance(value, list | dict)]
        job: dict[str, Any] = model.copy()
        for name in self._nested[like]:
            job[name] = model[name].copy()
        job.update(own)
        return job


class SubmittedWorkflow(TypedDict):
    """What the request makes of a `SubmittedJson`."""

    jobs: SubmittedJobs
    notes: list[str]
