"""The executor behind `snakemake --executor dibs`.

Three threads take part. Snakemake's own thread submits jobs. A second follows all the live jobs on one
stream. A third sends their keepalives, since the second can be held up for minutes by Snakemake's lock.
"""

import asyncio
import os
import threading
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from textwrap import indent
from typing import TYPE_CHECKING, Any, Optional, TypeVar

from snakemake_interface_common.exceptions import WorkflowError
from snakemake_interface_executor_plugins.executors.base import SubmittedJobInfo
from snakemake_interface_executor_plugins.executors.remote import RemoteExecutor
from snakemake_interface_executor_plugins.settings import CommonSettings, ExecutorSettingsBase

from dibs.client import handles
from dibs.client.http import requests
from dibs.client.http.autostart import remote_site
from dibs.client.http.connection import Connection
from dibs.client.http.requests import ApiRequest
from dibs.integrations.snakemake import job_options
from dibs.integrations.snakemake.job_options import SnakeJob
from dibs.model import limits
from dibs.model.errors import BusyError, DibsError, NotFoundError, StoreError, UnreachableError
from dibs.model.states import ENDED
from dibs.model.text.escaping import plural, printable
from dibs.system.home import Home

if TYPE_CHECKING:
    from dibs.client.http.answers import JobJson, ProviderJson, WorkerJson
    from dibs.client.http.async_connection import AsyncConnection

T = TypeVar("T")

_RETRY_S = 0.5
_LONGEST_SILENCE_S = 10
_CANCEL_S = 30
_STREAM_S_PER_JOB = 0.001
"""How long a stream is kept, for each job: a new one costs more, as it starts with every job's state."""
_TAIL_LINES, _TAIL_BYTES = 40, 8192
_BANNER_END = "Building DAG of jobs..."
_ARGUMENT_BYTES = 100_000
"""The longest command to pass as one argument. Linux takes at most 128 KiB."""


@dataclass
class ExecutorSettings(ExecutorSettingsBase):  # type: ignore[misc]
    # Snakemake cannot make a flag of `str | None`.
    lease: Optional[str] = field(  # noqa: UP045
        default=None, metadata={"help": "Run the workflow's jobs inside this dibs lease.", "metavar": "ID"}
    )
    booking: Optional[str] = field(  # noqa: UP045
        default=None, metadata={"help": "Run the workflow's jobs inside this dibs booking.", "metavar": "ID"}
    )
    wait_for_worker: bool = field(
        default=False, metadata={"help": "Queue a job even if no known worker could run it."}
    )


common_settings = CommonSettings(
    non_local_exec=True,
    implies_no_shared_fs=False,
    job_deploy_sources=False,
    # Variables stay out of the command, since they may be secrets and `dibs show` prints the command.
    pass_envvar_declarations_to_cmd=False,
    auto_deploy_default_storage_provider=False,
)


class SnakemakeExecutor(RemoteExecutor):  # type: ignore[misc]
    """Submits each Snakemake job as a dibs job, and reports to Snakemake how it ended."""

    def __init__(self, workflow: Any, logger: Any) -> None:
        # The base class starts the thread that follows jobs, so everything that thread uses is set first.
        if workflow.remote_execution_settings.immediate_submit:
            raise WorkflowError("dibs does not support --immediate-submit: jobs end when Snakemake has gone")
        self._live: set[str] = set()
        """The ids of the live jobs. Snakemake's own list is empty during a check, which is nearly always."""
        self._unanswered: ApiRequest[JobJson] | None = None
        self._noted: set[str] = set()
        self._jobs_changed, self._stopped = threading.Event(), threading.Event()
        self._keepalive_thread: threading.Thread | None = None
        try:
            self._connection = Connection(Home(), remote=remote_site(Home(), None))
            self._max_priority = self._ask_max_priority()
        except DibsError as error:
            raise WorkflowError(f"dibs: {error}") from None
        super().__init__(workflow, logger)

    def _ask_max_priority(self) -> int:
        me = self._connection.call(requests.whoami())
        if me["role"] == "admin":
            return limits.PRIORITY
        quotas = self._connection.call(requests.quotas())
        return next((quota["max_priority"] for quota in quotas if quota["user"] == me["user"]), 0)

    def _note(self, text: str) -> None:
        if text not in self._noted:
            self._noted.add(text)
            self.logger.warning(f"dibs: {text}")

    def _call(self, call: ApiRequest[T]) -> T:
        """Makes a request, retrying through a server restart or a full queue. It must be safe to repeat."""
        told = False
        while True:
            try:
                return self._connection.call(call)
            except (UnreachableError, BusyError, StoreError) as error:
                if self._stopped.is_set():
                    raise
                if not told:
                    self.logger.warning(f"dibs: {error.message}; waiting")
                    told = True
                time.sleep(_RETRY_S)

    def run_jobs(self, jobs: list[SnakeJob]) -> None:
        # Jobs of equal priority start in order of submission, so sorting keeps Snakemake's order even
        # where a quota has lowered their priorities to the same value.
        super().run_jobs(sorted(jobs, key=lambda job: -job.priority))

    def run_job(self, job: SnakeJob) -> None:
        name = job_options.name(job)
        try:
            self._unanswered = self._submission(job, name)
            queued = self._call(self._unanswered)
        except DibsError as error:
            self._unanswered = None
            cause = str(error).replace("--wait-for-worker", "--dibs-wait-for-worker")
            self.report_job_error(SubmittedJobInfo(job), f"dibs refused {name}: {cause}")
            return
        self._live.add(queued["id"])
        self._unanswered = None
        if not self._keepalive_thread:
            self._keepalive_thread = threading.Thread(
                target=self._send_keepalives, args=[queued["keepalive_s"]], daemon=True
            )
            self._keepalive_thread.start()
        self.logger.info(f"Submitted {name} as dibs job {queued['id']}.")
        self.report_job_submission(SubmittedJobInfo(job, external_jobid=queued["id"]))
        self._jobs_changed.set()

    def _submission(self, job: SnakeJob, name: str) -> "ApiRequest[JobJson]":
        for resource in job_options.ignored(job):
            self._note(f"the resource {resource} is for Slurm, and is ignored")
        options = job_options.needs(job, self._gpu_models) | {
            "name": name,
            "key": f"snakemake-{os.urandom(12).hex()}",
            "priority": self._priority(job),
            # The Snakemake inside the job follows a `workdir:` directive itself.
            "cwd": self.workflow.workdir_init,
            "env": self.envvars(),
            "lease": self.executor_settings.lease,
            "booking": self.executor_settings.booking,
            "wait_for_worker": self.executor_settings.wait_for_worker,
        }
        return requests.submit(handles.job_spec(self._command(job), options) | {"keepalive": True})

    def _gpu_models(self) -> list[str]:
        known: tuple[WorkerJson | ProviderJson, ...] = (
            *self._call(requests.workers()),
            *self._call(requests.providers()),
        )
        return [one["labels"].get("gpu_model", "") for one in known]

    @cached_property
    def _highest_priority(self) -> int:
        """The priority for `--prioritize`: above the rest of the workflow, and not above all other work."""
        others = (job.priority for job in self.dag.needrun_jobs() if job.priority != job.HIGHEST_PRIORITY)
        return int(max(others, default=0)) + 1

    def _priority(self, job: SnakeJob) -> int:
        wanted = self._highest_priority if job.priority == job.HIGHEST_PRIORITY else int(job.priority)
        if wanted > self._max_priority:
            self._note(
                f"you may not go above priority {self._max_priority}, so higher ones are lowered to it"
            )
        return max(-limits.PRIORITY, min(wanted, self._max_priority))

    def get_job_args(self, job: SnakeJob) -> str:
        """Limits the Snakemake inside a job, which for a group would otherwise fill the whole machine."""
        arguments: str = super().get_job_args(job)
        if job.is_group():
            arguments += f" --cores {max(1, job.threads)}" if self.cores == "all" else ""
            amounts = {key: job.resources.get(key) for key in ("mem_mb", "gpu")}
            bounds = [
                f"{key}={most}" for key, most in amounts.items() if key in self._limited_resources and most
            ]
            arguments += f" --resources {' '.join(bounds)}" if bounds else ""
        elif self.cores == "all":
            # A worker may declare more CPUs than Snakemake finds there.
            arguments += f" --cores {max(1, job.threads)}"
        return arguments

    @cached_property
    def _limited_resources(self) -> set[str]:
        """The resources named in `--resources`, within which a group's needs were added up."""
        return set(self.workflow.global_resources)

    def _command(self, job: SnakeJob) -> list[str]:
        line = self.format_job_exec(job)
        if self.is_default_jobscript and len(os.fsencode(line)) < _ARGUMENT_BYTES:
            return ["/bin/sh", "-c", line]
        self.write_jobscript(job, script := self.get_jobscript(job))
        return [script]

    def _send_keepalives(self, keepalive_s: float) -> None:
        while not self._stopped.wait(min(keepalive_s / 4, _LONGEST_SILENCE_S)):
            if ids := self._live.copy():
                with suppress(DibsError):
                    self._call(requests.keepalive(ids))

    @cached_property
    def _streams(self) -> "AsyncConnection":
        # Every Snakemake loads this module, those inside jobs too, and only this one needs httpx.
        from dibs.client.http.async_connection import AsyncConnection

        return AsyncConnection(self._connection.home, None)

    async def check_active_jobs(self, active_jobs: list[SubmittedJobInfo]) -> AsyncIterator[SubmittedJobInfo]:
        """Reports jobs as they end, and returns only when there are new ones to follow."""
        left = {info.external_jobid: info for info in active_jobs}
        following = asyncio.create_task(self._follow(left))
        following.add_done_callback(self._wake_if_broken)
        least_s = max(1 / self.max_status_checks_per_second, _STREAM_S_PER_JOB * len(left))
        await asyncio.to_thread(lambda: self._stopped.wait(least_s) or self._jobs_changed.wait())
        following.cancel()
        with suppress(asyncio.CancelledError):
            await following
        for info in left.values():
            yield info

    def _wake_if_broken(self, following: asyncio.Task[None]) -> None:
        if not following.cancelled() and following.exception():
            self._jobs_changed.set()

    async def sleep(self) -> None:
        self._jobs_changed.clear()

    async def _follow(self, left: dict[str, SubmittedJobInfo]) -> None:
        while left:
            try:
                async for update in self._streams.follow(requests.watch(left)):
                    if update["state"] in ENDED and update["id"] in left:
                        self._report(left.pop(update["id"]), update["state"])
            except UnreachableError:
                await asyncio.sleep(_RETRY_S)
            except NotFoundError:
                for job_id in list(left):
                    try:
                        self._call(requests.show(job_id))
                    except NotFoundError:
                        self._report(left.pop(job_id), "pruned")

    def _report(self, info: SubmittedJobInfo, state: str) -> None:
        self._live.discard(info.external_jobid)
        if self._stopped.is_set():
            return
        if state == "succeeded":
            self.report_job_success(info)
            return
        text = f"dibs job {info.external_jobid} ({job_options.name(info.job)})"
        text += " failed" if state == "failed" else f" was {state}"
        with suppress(DibsError):
            text += _cause(self._call(requests.show(info.external_jobid)))
            text += self._tail(info.external_jobid)
        self.report_job_error(info, text)

    def _tail(self, job_id: str) -> str:
        tail = b""
        for chunk in self._connection.follow(requests.logs(job_id, "stderr", follow=False, attempt=None)):
            tail = (tail + requests.log_bytes(chunk))[-_TAIL_BYTES:]
        text = tail.decode(errors="replace").split(_BANNER_END, 1)[-1]
        lines = [line.expandtabs() for line in text.splitlines() if line.strip()]
        shown = indent("\n".join(map(printable, lines[-_TAIL_LINES:])), "    | ")
        return f"\n    The end of dibs logs {job_id} --stderr:\n{shown}" if lines else ""

    def print_job_error(self, job_info: SubmittedJobInfo, msg: str, **_: object) -> None:
        job_info.job.log_error(msg)
        if job_info.job.is_group():
            self.logger.error(msg)  # Snakemake drops the message of a group's error.

    def cancel_jobs(self, active_jobs: list[SubmittedJobInfo]) -> None:
        """Cancels the jobs and waits for them, so that none writes outputs after Snakemake has cleaned up."""
        self._stop_following()
        ids = self._live.copy()
        if self._unanswered:
            # The server may have accepted this submission. Repeating it with the same key returns that
            # job's id.
            with suppress(DibsError):
                ids.add(self._connection.call(self._unanswered)["id"])
        if not ids:
            return
        try:
            self._connection.call(requests.act("cancel", ids).with_timeout(_CANCEL_S))
            for _ in self._connection.follow(requests.watch(ids), _CANCEL_S):
                pass
            self.logger.info(f"Cancelled {plural(len(ids), 'dibs job')}.")
        except DibsError as error:
            self._note(
                f"{error.message}, so jobs may still run; the site cancels them once Snakemake has gone"
            )

    def _stop_following(self) -> None:
        with self.lock:
            self.wait = False
        self._stopped.set()
        self._jobs_changed.set()

    def shutdown(self) -> None:
        self._stop_following()
        super().shutdown()
        self._connection.close()


def _cause(job: "JobJson") -> str:
    reason = f"exit {job['exit_code']}" if job["reason"] == "exit" else job["reason"]
    where = f" on {job['worker']}" if job["worker"] else ""
    return where + "".join(f": {printable(part)}" for part in (reason, job["detail"]) if part)
