"""Reads a trace in any of the formats that the simulator knows, and tells them apart by their first lines."""

import gzip
import io
import re
import zlib

from dibs.model import limits
from dibs.model.errors import InvalidError
from dibs.sim import csv_trace, sacct, swf
from dibs.sim.workload import Workload
from dibs.system.text_files import decode, read_bytes, with_unix_lines


def read(path: str, encoding: str | None = None) -> Workload:
    """Reads a trace, which may be gzipped. Only an SWF trace says what machine it ran on."""
    text, name = _text(path, encoding), path.removesuffix(".gz")
    first = found[1] if (found := re.search(r"^[ \t]*([^;#\s].*)", text, re.MULTILINE)) else "0"
    names = set(re.findall(r"\w+", first.lower()))
    if names & {"jobid", "jobidraw"} and not names & {"job", "run"}:
        return sacct.parse(text, path)
    if first[0] in "-0123456789" and not name.lower().endswith((".csv", ".tsv")):
        return swf.parse(text, path)
    return csv_trace.parse(text, path)


def _text(path: str, encoding: str | None) -> str:
    content = read_bytes(path, limits.TRACE_BYTES)
    if content.startswith(b"\x1f\x8b"):
        try:
            with gzip.GzipFile(fileobj=io.BytesIO(content)) as unzipped:
                content = unzipped.read(limits.TRACE_BYTES + 1)
        except (OSError, EOFError, zlib.error) as error:
            raise InvalidError(f"{path} is a damaged gzip file: {error}") from None
        if len(content) > limits.TRACE_BYTES:
            raise InvalidError(f"{path} unpacks to more than {limits.TRACE_BYTES >> 20} MiB")
    return with_unix_lines(decode(content, path, encoding))
