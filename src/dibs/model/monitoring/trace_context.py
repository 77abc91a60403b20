"""Holds a job's place in an OpenTelemetry trace, and reads and writes the W3C `traceparent` header."""

import re
from hashlib import sha256
from importlib.util import find_spec

from msgspec import Struct

from dibs.model.errors import InvalidError

PARENT, STATE = "TRACEPARENT", "TRACESTATE"
ENDPOINT_VARIABLES = ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT")


class Trace(Struct, frozen=True):
    """The ids of a job's trace, its span and its parent span, in hexadecimal."""

    id: str
    span: str
    sampled: bool
    parent: str | None = None

    def part(self, *names: object) -> str:
        """Returns the id of a span inside this one. The id is derived, so that no restart can lose it."""
        return sha256(" ".join(map(str, (self.span, *names))).encode()).hexdigest()[:16]

    def of_attempt(self, position: int, number: int) -> str:
        """Returns the id of an attempt's span, which its prepare steps (numbered negatively) share."""
        return self.part("run", position, abs(number))

    def traceparent(self, span: str) -> str:
        return f"00-{self.id}-{span}-{int(self.sampled):02}"


def parse(traceparent: str) -> Trace | None:
    """Returns None for a header that is not valid, since the standard says to ignore it."""
    found = re.fullmatch(
        r"(?!ff)([0-9a-f]{2})-(?!0{32})([0-9a-f]{32})-(?!0{16})([0-9a-f]{16})-([0-9a-f]{2})(-.*)?",
        traceparent.strip(),
    )
    if not found or (found[1] == "00" and found[5]):
        return None
    return Trace(found[2], found[3], bool(int(found[4], 16) & 1))


def check_installed() -> None:
    try:
        found = find_spec("opentelemetry.sdk") and find_spec("opentelemetry.exporter.otlp.proto.http")
    except ImportError:
        found = None
    if not found:
        raise InvalidError(
            "tracing needs the tracing extra", "install dibs with it: pip install '.[tracing]'"
        )
