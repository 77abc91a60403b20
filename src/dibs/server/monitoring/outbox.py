"""Queues webhook calls and trace spans, in the same commit that ends a job or an attempt."""

from typing import TYPE_CHECKING

from dibs.model.records import Changes
from dibs.server.engine.commit_loop import CommitLoop
from dibs.server.monitoring.job_ends import job_end
from dibs.server.process.state import ServerProcess
from dibs.store.tables.outbox import WHOLE_JOB

if TYPE_CHECKING:
    from dibs.server.monitoring.webhooks import Webhooks


class OutboxWriter:
    """Writes the outbox inside each transaction, and owns the tasks that deliver its entries."""

    def __init__(self, process: ServerProcess, commit_loop: CommitLoop) -> None:
        self._commit_loop = commit_loop
        self._webhooks: Webhooks | None = None
        self._exporter = None
        self._start_webhooks()
        commit_loop.on_reconfigure.append(self._start_webhooks)
        if commit_loop.settings.otlp_endpoint:
            from dibs.server.monitoring.trace_export import Exporter

            self._exporter = Exporter(process, commit_loop)
        commit_loop.add_writer(self._write_outbox)

    def _start_webhooks(self) -> None:
        commit_loop = self._commit_loop
        if not self._webhooks and (
            commit_loop.settings.webhook_hosts or commit_loop.store.outbox.has_webhooks()
        ):
            from dibs.server.monitoring import webhooks

            self._webhooks = webhooks.Webhooks(commit_loop)

    def close(self) -> None:
        if self._webhooks:
            self._webhooks.close()
        if self._exporter:
            self._exporter.close()

    def _traced(self, job: int) -> bool:
        trace = self._exporter and self._commit_loop.store.programs.get(job).program.trace
        return bool(trace and trace.sampled)

    def _write_outbox(self, changes: Changes) -> None:
        if not (self._webhooks or self._exporter):
            return
        outbox = self._commit_loop.store.outbox
        ended = [job for job in changes.jobs.values() if job.ended_at is not None]
        with_webhook = outbox.webhooks([job.id for job in ended]) if self._webhooks else {}
        keys = [
            key
            for key, attempt in (changes.attempts.items() if self._exporter else ())
            if attempt and attempt.outcome and attempt.started_at is not None and self._traced(attempt.job)
        ]
        for job in ended:
            if (traced := self._traced(job.id)) or job.id in with_webhook:
                number = outbox.add_ending(job.id, job_end(self._commit_loop.store.queries, job))
                keys += [(job.id, WHOLE_JOB, number)] * traced
                if self._webhooks and job.id in with_webhook:
                    self._webhooks.enqueue(job.id, number)
        if keys and self._exporter:
            self._exporter.enqueue(keys)
