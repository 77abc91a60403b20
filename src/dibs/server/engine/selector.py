"""Runs the site's selector plugin, which scores each worker for each shape.

The plugin runs in a process of its own, so a slow one cannot stall the server. `serve` is the main function
of that process. It reads one line of JSON for each question, and writes one line in answer.
"""

import asyncio
import json
import logging
import math
import os
import sys
from contextlib import suppress
from functools import partial
from importlib.metadata import entry_points
from typing import TYPE_CHECKING, Any

from dibs.model.errors import DibsError, InvalidError, nearest
from dibs.model.resources import Shape, amounts_to_json, shape_to_json
from dibs.model.text.escaping import quote_short

if TYPE_CHECKING:
    from dibs.server.engine.commit_loop import CommitLoop

log = logging.getLogger(__name__)

GROUP = "dibs.selectors"
_START_TIMEOUT_S, _ANSWER_TIMEOUT_S = 5.0, 2.0
_SUSPEND_S = 60.0
"""After a failure the selector is skipped for this long, so that a hanging one delays only one shape."""


def check_installed(name: str) -> None:
    if name not in (known := entry_points(group=GROUP).names):
        hint = nearest(name, known) or f"install a package that has it as an entry point in {GROUP}"
        raise InvalidError(f"selector: there is none named {quote_short(name)}", hint)


class Selector:
    """Puts the scheduler's open questions to the selector's process, and commits the scores."""

    def __init__(self, commit_loop: "CommitLoop", name: str) -> None:
        self._commit_loop = commit_loop
        self._name = name
        self._process: asyncio.subprocess.Process | None = None
        self._suspended_until = 0.0
        self._wake = asyncio.Event()
        self.trouble: str | None = None
        commit_loop.subscribe(lambda _: self._wake.set())

    async def run(self) -> None:
        """Answers the scheduler's questions as they arise, until cancelled."""
        from dibs.core.events import Selected

        try:
            while True:
                self._wake.clear()
                view = self._commit_loop.view
                for shape, workers, version in view.selector_questions():
                    views = [
                        {"name": w.name, "labels": dict(w.labels), "total": amounts_to_json(w.whole)}
                        for w in workers
                    ]
                    scores = await self._ask(shape, views) or [0.0] * len(workers)
                    event = Selected(shape, {w.name: score for w, score in zip(workers, scores, strict=True)})
                    # After a reload, the scheduler counts its versions anew, so the shape is asked again.
                    event.membership_version = version if view is self._commit_loop.view else -1
                    if self.trouble and workers:
                        suspended_s = self._suspended_until - asyncio.get_running_loop().time()
                        event.for_ms = math.ceil(1000 * max(0, suspended_s))
                    with suppress(DibsError):  # If the commit fails, the question stays open.
                        await self._commit_loop.transact(partial(self._commit_loop.apply, event))
                await self._wake.wait()
                await asyncio.sleep(0.005)
        finally:
            self._kill()

    async def _ask(self, shape: Shape, workers: list[dict[str, Any]]) -> list[float | None] | None:
        loop = asyncio.get_running_loop()
        if loop.time() < self._suspended_until or not workers:
            return None
        needs, up_to = shape_to_json(shape)
        described = {
            "needs": needs,
            "needs_up_to": up_to,
            "require": shape.conditions,
            "kind": shape.kind,
            "user": shape.user,
        }
        try:
            answer = await self._exchange(json.dumps([described, workers]))
        except TimeoutError:
            answer = f"it took over {_ANSWER_TIMEOUT_S:g} s"
        except (OSError, ValueError):
            answer = "its process ended"
        if isinstance(answer, list):
            self.trouble = None
            return answer
        self._kill()
        self.trouble, self._suspended_until = str(answer), loop.time() + _SUSPEND_S
        log.error("the selector %s failed, so every worker is accepted for a minute: %s", self._name, answer)
        return None

    async def _exchange(self, line: str) -> Any:
        if starting := self._process is None:
            pipe = asyncio.subprocess.PIPE
            argv = (sys.executable, "-P", "-m", "dibs.server.selecting", self._name)
            self._process = await asyncio.create_subprocess_exec(*argv, stdin=pipe, stdout=pipe, limit=2**24)
        assert self._process and self._process.stdin and self._process.stdout
        if starting:
            await asyncio.wait_for(self._process.stdout.readline(), _START_TIMEOUT_S)
        self._process.stdin.write(line.encode() + b"\n")
        return json.loads(await asyncio.wait_for(self._process.stdout.readline(), _ANSWER_TIMEOUT_S))

    def _kill(self) -> None:
        if self._process:
            with suppress(ProcessLookupError):
                self._process.kill()
        self._process = None


def _score(verdict: object) -> float | None:
    if verdict is None or verdict is False:
        return None
    if not isinstance(verdict, int | float) or not math.isfinite(verdict):
        raise TypeError(f"it gave {quote_short(verdict)}, which is neither a number nor None")
    return float(verdict)


def serve(name: str) -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Whatever the selector prints goes to the log.
    entry = entry_points(group=GROUP)[name]
    with suppress(Exception):
        entry.load()
    print(file=answers)
    for line in sys.stdin:
        shape, workers = json.loads(line)
        try:
            select = entry.load()
            print(json.dumps([_score(select(shape, worker)) for worker in workers]), file=answers)
        except Exception as error:
            print(json.dumps(f"{type(error).__name__}: {error}"[:500]), file=answers)
