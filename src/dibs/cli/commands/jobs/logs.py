"""`dibs logs`, and the ways in which other commands show a job's output."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, cast

import click

from dibs.cli.common import connect, ids_argument
from dibs.cli.render import output
from dibs.client.http import requests
from dibs.client.http.connection import Connection
from dibs.client.logs import LogOptions, LogView, last_state
from dibs.model.errors import DibsError

if TYPE_CHECKING:
    from dibs.client.http.answers import JobJson, LogChunkJson

_QUOTED_LINES = {"stdout": 5, "stderr": 10}
_QUOTED_BYTES, _QUOTED_CHARS, _QUOTE_S = 64 * 1024, 500, 10
_STYLING = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


@click.command()
@ids_argument
@click.option("-f", "--follow", is_flag=True, help="Keep printing new output until the jobs end.")
@click.option("--stderr", is_flag=True, help="Print the job's standard error instead of its standard output.")
@click.option(
    "-a", "--all", is_flag=True, help="Print both streams, in the order in which they were written."
)
@click.option(
    "-n", "--tail", type=click.IntRange(0, 10**15), metavar="N", help="Begin with each task's last N lines."
)
@click.option("-t", "--timestamps", is_flag=True, help="Begin each line with the time when it was written.")
@click.option("-l", "--label", is_flag=True, help="Begin each line with the id of its task.")
@click.option(
    "--attempt",
    type=click.IntRange(1),
    metavar="N",
    help="Print the output of this attempt, counted from 1.  [default: the last]",
)
def logs(ids: tuple[str, ...], follow: bool, **options: Any) -> None:
    """Print the output of jobs, byte for byte.

    The output of each task follows that of the one before. When --follow is given with several ids, or with
    --label, --all, --tail or --timestamps, the tasks are followed side by side, in whole lines.

    \b
    Examples:
      dibs logs 12 -f
      dibs logs 12.7 --stderr
      dibs logs 12 --all --tail 20 --timestamps
      dibs logs 12 13 --follow --label
    """
    view, connection = LogView(ids, follow, cast(LogOptions, options), hints=True), connect()
    hint = None
    for request in view.requests():
        for chunk in connection.follow(request):
            _print_note(chunk)
            output.write_bytes(sys.stdout, view.feed(chunk))
            if (hint := chunk.get("hint") or hint) and follow:
                output.note(f"hint: {hint}")
                hint = None
    output.write_bytes(sys.stdout, view.finish())
    if hint:
        output.note(f"hint: {hint}")


def copy_output(chunks: Iterable[LogChunkJson]) -> None:
    """Copies each of a job's streams to the same stream of this process."""
    for chunk in chunks:
        _print_note(chunk)
        stream = sys.stderr if chunk["stream"] == "stderr" else sys.stdout
        output.write_bytes(stream, requests.log_bytes(chunk))


def _print_note(chunk: LogChunkJson) -> None:
    if note := chunk.get("note"):
        output.note(f"dibs: job {chunk['task']}: {note}")


def failed_task(job: JobJson) -> str | None:
    """Returns the id of the task whose output says most about why a job failed, if any task did."""
    if not job["array"]:
        return job["id"] if job["state"] == "failed" else None
    if not job["failures"]:
        return None
    worst = job["failures"][0]
    # All ranks fail with the one that failed first, which their detail names.
    rank = re.match(r"rank ([0-9]+)", worst["detail"] or "") if job["nodes"] > 1 else None
    return f"{job['id']}.{rank[1] if rank else worst['indices'][0]}"


def last_lines(connection: Connection, job: JobJson) -> list[str]:
    """Quotes the last lines of a failed task, if this user may read them and the server can get them soon.

    Each stream is quoted by itself, because a program's buffered stdout often comes after its last error.
    """
    if not (task := failed_task(job)):
        return []
    quote = []
    with suppress(DibsError):
        for stream, count in _QUOTED_LINES.items():
            query = {"stream": stream, "tail_lines": count, "tail_bytes": _QUOTED_BYTES}
            chunks = connection.follow(requests.output([task], query), _QUOTE_S)
            lines = b"".join(map(requests.log_bytes, chunks)).rstrip().split(b"\n")[-count:]
            if any(lines):
                quote += [f"The {stream} of job {task} ends with:", *(f"  {_quoted(line)}" for line in lines)]
    return quote


def _quoted(line: bytes) -> str:
    """Makes a line fit to read. The control characters that are left are escaped as it is printed."""
    text = _STYLING.sub("", last_state(line).decode(errors="replace")).expandtabs()
    half = _QUOTED_CHARS // 2
    return text if len(text) <= _QUOTED_CHARS else f"{text[:half]} ... {text[-half:]}"
