"""Builds OpenTelemetry spans from the database and exports them, retrying until they are delivered."""

import asyncio
import logging
import os
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple, cast

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import SpanExportResult
from opentelemetry.sdk.trace.id_generator import IdGenerator
from opentelemetry.sdk.trace.sampling import ALWAYS_ON
from opentelemetry.trace import StatusCode

import dibs
from dibs.model.errors import DibsError
from dibs.model.monitoring.trace_context import Trace
from dibs.model.records import AttemptKey, display_name
from dibs.model.states import State
from dibs.model.text.units import DAY
from dibs.server.api.ids import task_id
from dibs.server.engine.commit_loop import CommitLoop
from dibs.server.monitoring import trace_setup
from dibs.server.peers.outbound.connection import in_thread
from dibs.server.process.state import ServerProcess
from dibs.store.tables.jobs import JobEntry
from dibs.store.tables.outbox import WHOLE_JOB
from dibs.system import background, clock

log = logging.getLogger(__name__)

_BATCH_SIZE = 200
_MIN_PAUSE_S, _MAX_PAUSE_S = 0.5, 60.0
_KEPT_MS = DAY
"""Spans older than this get one try, so that spans which the collector refuses cannot block the rest."""


class _SpanData(NamedTuple):
    name: str
    trace: str
    id: str
    parent: str | None
    start: int
    end: int
    attributes: Mapping[str, Any]
    error: str | None = None


class _GivenIds(IdGenerator):
    span_data: _SpanData

    def generate_span_id(self) -> int:
        return int(self.span_data.id, 16)

    def generate_trace_id(self) -> int:
        return int(self.span_data.trace, 16)


class Exporter:
    """Sends the spans in the outbox to the collector, from a background task."""

    def __init__(self, process: ServerProcess, commit_loop: CommitLoop) -> None:
        self._process = process
        self._commit_loop = commit_loop
        self._store = commit_loop.store
        self._wake = asyncio.Event()
        self._ids = _GivenIds()
        resource = {"service.version": dibs.__version__, "dibs.site": commit_loop.name}
        if "OTEL_SERVICE_NAME" not in os.environ and "service.name=" not in os.environ.get(
            "OTEL_RESOURCE_ATTRIBUTES", ""
        ):
            resource["service.name"] = "dibs"
        provider = TracerProvider(
            ALWAYS_ON, Resource.create(resource), shutdown_on_exit=False, id_generator=self._ids
        )
        self._tracer = provider.get_tracer("dibs", dibs.__version__)
        self._exporter = OTLPSpanExporter(commit_loop.settings.otlp_endpoint)
        for name in ("opentelemetry.exporter", "urllib3"):
            logging.getLogger(name).setLevel(logging.CRITICAL)  # These libraries would log every try.
        self.close = background.keep_running("exporting traces", self._run).cancel

    def enqueue(self, keys: list[AttemptKey]) -> None:
        """Queues the spans of ended attempts or jobs for export. Call it inside a transaction."""
        self._store.outbox.add_unexported(keys)
        self._wake.set()

    async def _run(self) -> None:
        pause_s = _MIN_PAUSE_S
        while True:
            self._wake.clear()
            try:
                while keys := self._store.outbox.unexported(_BATCH_SIZE):
                    await self._export(keys)
                    pause_s = _MIN_PAUSE_S
                    if len(keys) < _BATCH_SIZE:
                        break
            except DibsError as error:
                if self._process.tracing_trouble is None:
                    log.warning("cannot export spans: %s", error)
                self._process.tracing_trouble, pause_s = str(error), min(2 * pause_s, _MAX_PAUSE_S)
            else:
                await self._wake.wait()
            await asyncio.sleep(pause_s)

    async def _export(self, keys: list[AttemptKey]) -> None:
        entries = {job: self._store.queries.job(job) for job in {key[0] for key in keys}}
        pending = {
            key: list(self._spans_for(entry, key)) if (entry := entries[key[0]]) else [] for key in keys
        }
        sent = await in_thread(partial(self._send, [one for some in pending.values() for one in some]))
        if not sent:
            old = clock.now() - _KEPT_MS
            keys = [key for key, some in pending.items() if all(one.end < old for one in some)]
        self._commit_loop.counters.exports["delivered" if sent else "failed" if keys else "retried"] += 1
        if not keys:
            raise DibsError(
                "the collector does not accept the spans",
                "check that it runs, and takes OTLP over HTTP at that URL",
            )
        await self._commit_loop.transact(partial(self._store.outbox.drop_unexported, keys))
        if sent:
            self._process.tracing_trouble = None

    def _spans_for(self, entry: JobEntry, key: AttemptKey) -> Iterator[_SpanData]:
        if trace := self._store.programs.get(key[0]).program.trace:
            common = {"user.name": entry.user, "dibs.job.id": str(key[0]), "dibs.job.name": entry.name}
            yield from (self._job_spans if key[1] == WHOLE_JOB else self._attempt_spans)(
                entry, key, trace, common
            )

    def _job_spans(
        self, entry: JobEntry, key: AttemptKey, trace: Trace, common: dict[str, str]
    ) -> Iterator[_SpanData]:
        """Yields a job's span. An exported span cannot be extended, so each retry of the job adds a span."""
        job, _, number = key
        if ending := self._store.outbox.ending(job, number):
            attributes = common | {
                "dibs.state": ending.state.value,
                "dibs.reason": ending.reason and ending.reason.value,
                "dibs.tasks": sum(ending.tasks.values()),
                "process.exit.code": ending.exit_code,
            }
            error = str(ending.reason) if ending.state is State.FAILED else None
            span = _SpanData(
                "job",
                trace.id,
                trace.span,
                trace.parent,
                entry.submitted_at,
                ending.ended_at,
                attributes,
                error,
            )
            if earlier := self._store.outbox.ending(job, number - 1):
                own = trace.part("retry", number)
                span = span._replace(name="retry", id=own, parent=trace.span, start=earlier.ended_at)
            yield span

    def _attempt_spans(
        self, entry: JobEntry, key: AttemptKey, trace: Trace, common: dict[str, str]
    ) -> Iterator[_SpanData]:
        (job, position, number), attempt = key, self._store.queries.attempt(key)
        if not (attempt and attempt.outcome) or attempt.started_at is None:
            return
        outcome, start = attempt.outcome, attempt.started_at
        earlier = self._store.queries.attempt((job, position, number - 1)) if number > 1 else None
        since = earlier.outcome.ended_at if earlier and earlier.outcome else entry.submitted_at
        task = common | {"dibs.task.id": task_id(self._store, job, position), "dibs.attempt": number}
        yield _SpanData(
            "wait", trace.id, trace.part("wait", position, number), trace.span, min(since, start), start, task
        )
        reason = outcome.reason and outcome.reason.value
        ran = task | {
            "dibs.worker": display_name(attempt.worker),
            "dibs.reason": reason,
            "process.exit.code": outcome.exit_code,
        }
        own = trace.of_attempt(position, number)
        yield _SpanData("run", trace.id, own, trace.span, start, outcome.ended_at, ran, reason)

    def _send(self, pending: list[_SpanData]) -> bool:
        """Exports spans, and returns True on success. It may block for seconds, so call it in a thread."""
        spans = []
        for one in pending:
            self._ids.span_data = one
            span = self._tracer.start_span(
                one.name,
                trace_setup.inside(one.trace, one.parent) if one.parent else None,
                attributes={name: value for name, value in one.attributes.items() if value is not None},
                start_time=one.start * 10**6,
            )
            if one.error:
                span.set_status(StatusCode.ERROR, one.error)
            span.end(one.end * 10**6)
            spans.append(cast(ReadableSpan, span))
        try:
            return not spans or self._exporter.export(spans) is SpanExportResult.SUCCESS
        except (OSError, ValueError):
            return False
