"""Decides whether the site exports traces, and assigns each job its trace and span ids."""

import logging
import os
import secrets
from functools import cache
from typing import TYPE_CHECKING

from msgspec.structs import replace

from dibs.config.settings import Settings
from dibs.model.errors import InvalidError
from dibs.model.monitoring import trace_context
from dibs.model.monitoring.trace_context import Trace

if TYPE_CHECKING:
    from opentelemetry.context import Context
    from opentelemetry.sdk.trace.sampling import Sampler

log = logging.getLogger(__name__)


def configured(settings: Settings) -> tuple[Settings, str | None]:
    """Returns the settings with the full URL for spans, and any reason that OTEL_ variables are ignored.

    Bad OTEL_ variables never stop the server, because they may be meant for another program in the shell that
    happened to start it.
    """
    variables = {name: value.strip() for name, value in os.environ.items() if name.startswith("OTEL_")}
    if variables.get("OTEL_SDK_DISABLED", "").lower() == "true":
        return replace(settings, otlp_endpoint=None), None
    if settings.otlp_endpoint:
        _check_usable()
        return replace(settings, otlp_endpoint=_traces_url(settings.otlp_endpoint)), None
    whole, base = (variables.get(name) for name in trace_context.ENDPOINT_VARIABLES)
    if not (whole or base) or "otlp" not in (variables.get("OTEL_TRACES_EXPORTER") or "otlp"):
        return settings, None
    try:
        _check_usable()
        names = ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")
        if (protocol := next(filter(None, map(variables.get, names)), None)) == "grpc":
            raise InvalidError(f"spans are sent by http/protobuf, not {protocol}", "set otlp_endpoint")
    except InvalidError as error:
        log.warning("the OTEL_ variables are ignored: %s", error)
        return settings, str(error)
    return replace(settings, otlp_endpoint=whole or _traces_url(base or "")), None


def _check_usable() -> None:
    trace_context.check_installed()
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter

    try:
        _sampler()
        OTLPSpanExporter()  # This only reads the variables, and sends nothing.
    except (ValueError, RuntimeError, OSError) as error:
        raise InvalidError(
            f"OpenTelemetry cannot be set up: {error}", "correct the OTEL_ variables"
        ) from None


def _traces_url(base: str) -> str:
    return base.rstrip("/").removesuffix("/v1/traces") + "/v1/traces"


def begin(traceparent: str) -> Trace:
    """Creates a job's span, as a child of the submitter's span if `traceparent` names one."""
    from opentelemetry.sdk.trace.sampling import Decision

    parent = trace_context.parse(traceparent)
    trace_id = parent.id if parent else secrets.token_hex(16)
    within = inside(trace_id, parent.span, parent.sampled) if parent else None
    sampled = (
        _sampler().should_sample(within, int(trace_id, 16), "job").decision is Decision.RECORD_AND_SAMPLE
    )
    return Trace(trace_id, secrets.token_hex(8), sampled, parent.span if parent else None)


def inside(trace_id: str, span_id: str, sampled: bool = True) -> "Context":
    from opentelemetry.trace import NonRecordingSpan, SpanContext, TraceFlags, set_span_in_context

    context = SpanContext(int(trace_id, 16), int(span_id, 16), True, TraceFlags(int(sampled)))
    return set_span_in_context(NonRecordingSpan(context))


@cache
def _sampler() -> "Sampler":
    """Returns the sampler that OTEL_TRACES_SAMPLER names."""
    from opentelemetry.sdk.trace import TracerProvider

    return TracerProvider(shutdown_on_exit=False).sampler
