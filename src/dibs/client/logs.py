"""Turns the options of `dibs logs` into requests, and their answers into the bytes to show, with no I/O."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, TypedDict

from dibs.client.http import requests
from dibs.client.http.requests import ApiRequest, Json
from dibs.model import limits
from dibs.model.errors import InvalidError, check_keys

if TYPE_CHECKING:
    from dibs.client.http.answers import LogChunkJson

_REDRAW_S = 5.0
"""How often a progress bar gets a new line, while whole lines are being followed."""
_NO_TIME = "-".ljust(len("2027-03-01T14:00:00.000+01:00"))


class LogOptions(TypedDict, total=False):
    """The keywords of `logs` and `stream`, which are the options of `dibs logs`."""

    stderr: bool
    all: bool
    attempt: int | None
    tail: int | None
    timestamps: bool
    label: bool


class LogView:
    """One reading of some jobs' output. Follow each of `requests` in turn, and `feed` it every chunk."""

    def __init__(self, ids: Sequence[str], follow: bool, options: LogOptions, hints: bool = False) -> None:
        check_keys(options, LogOptions.__annotations__)
        if options.get("stderr") and options.get("all"):
            raise InvalidError("give --stderr or --all, not both")
        self._ids, self._follow, self._options, self._hints = ids, follow, options, hints
        self._plain = (
            len(ids) == 1
            and options.get("tail") is None
            and not any(map(options.get, ("all", "timestamps", "label")))
        )
        self._cursors: dict[str, str] = {}
        """Each task's last cursor. The requests hold this dict, so a broken stream resumes from here."""
        self._unfinished: dict[str, dict[str, _LineBuffer]] = {}

    def requests(self) -> Iterator[ApiRequest[Iterator[LogChunkJson]]]:
        options, follow = self._options, self._follow
        stream = "both" if options.get("all") else "stderr" if options.get("stderr") else "stdout"
        if self._plain:
            yield requests.logs(self._ids[0], stream, follow, options.get("attempt"), self._hints)
        elif self._ids:
            query: Json = {"stream": stream, "attempt": options.get("attempt"), "after": self._cursors}
            query["timestamps"] = bool(options.get("timestamps"))
            # A tail is a request of its own, or a stream that resumes would take a tail of newer tasks too.
            if (tail := options.get("tail")) is not None or not follow:
                yield requests.output(
                    self._ids, query | {"tail_lines": tail, "hints": self._hints and not follow}
                )
            if follow:
                yield requests.output(self._ids, query | {"follow": True, "hints": self._hints})

    def feed(self, chunk: LogChunkJson) -> bytes:
        data, task, options = requests.log_bytes(chunk), chunk["task"], self._options
        if self._plain:
            return data
        self._cursors[task] = chunk["cursor"]
        several = len(self._ids) > 1 or ("." in task and "." not in self._ids[0])
        if not (options.get("label") or options.get("timestamps") or (several and self._follow)):
            return data
        earlier = b"" if self._follow or task in self._unfinished else self.finish()
        buffers = self._unfinished.setdefault(task, {})
        if (buffer := buffers.get(chunk["stream"])) is None:
            label = f"{task}: " if options.get("label") else ""
            buffer = _LineBuffer(label, bool(options.get("timestamps")), self._follow)
            buffers[chunk["stream"]] = buffer
        return earlier + buffer.add(data, chunk["time"]) + (self._finish(task) if chunk["last"] else b"")

    def finish(self) -> bytes:
        """Returns the last lines that have no newline."""
        return b"".join(map(self._finish, list(self._unfinished)))

    def _finish(self, task: str) -> bytes:
        return b"".join(buffer.finish() for buffer in self._unfinished.pop(task).values())


def last_state(line: bytes) -> bytes:
    """Returns what a progress bar, which redraws its line after a carriage return, showed last."""
    return line.rstrip(b"\r").rpartition(b"\r")[2]


class _LineBuffer:
    """Holds back one stream's unfinished line, so that it is never mixed with another's."""

    def __init__(self, label: str, timestamps: bool, live: bool) -> None:
        self._label, self._timestamps, self._live = label, timestamps, live
        self._rest = b""
        self._rest_time: str | None = None
        self._drawn: bytes | None = None
        """The state of a progress bar that has been shown, although its line goes on."""
        self._next_draw = 0.0

    def add(self, data: bytes, at: str | None) -> bytes:
        *lines, rest = data.split(b"\n")
        shown = b""
        if lines:
            self._extend(lines[0], at)
            shown = self._take(b"\n") + self._formatted([last_state(line) for line in lines[1:]], at)
        self._extend(rest, at)
        if len(self._rest) > limits.LOG_LINE_BYTES:
            shown += self._take(b"")
        elif self._live and b"\r" in self._rest[:-1] and time.monotonic() >= self._next_draw:
            shown += self._draw()
        return shown

    def finish(self) -> bytes:
        return self._take(b"")

    def _extend(self, data: bytes, at: str | None) -> None:
        if not self._rest or b"\r" in (self._rest[-1:] + data).rstrip(b"\r"):
            self._rest_time = at
        self._rest += data
        self._rest = self._rest[max(0, self._rest.rstrip(b"\r").rfind(b"\r")) :]

    def _draw(self) -> bytes:
        drawn, self._drawn = self._drawn, last_state(self._rest)
        self._next_draw = time.monotonic() + _REDRAW_S
        return b"" if drawn == self._drawn else self._formatted([self._drawn], self._rest_time)

    def _take(self, ending: bytes) -> bytes:
        line, drawn, self._rest, self._drawn = last_state(self._rest), self._drawn, b"", None
        return self._formatted([line], self._rest_time) if (line or ending) and line != drawn else b""

    def _formatted(self, lines: list[bytes], at: str | None) -> bytes:
        prefix = self._label
        if self._timestamps and lines:
            local = at and datetime.fromisoformat(at).astimezone().isoformat(timespec="milliseconds")
            prefix = f"{local or _NO_TIME} {prefix}"
        start = prefix.encode()
        return start + (b"\n" + start).join(lines) + b"\n" if lines else b""
