"""Runs one selector in a process of its own, so that a slow one cannot stall the server.

`serve` is the main function of that process. Its first line says whether the selector takes `state`, or why
it does not load. It then reads one line of JSON for each question, and writes one line in answer.
"""

import asyncio
import inspect
import json
import math
import os
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from importlib.metadata import entry_points
from typing import Any

from dibs.config.settings import Settings
from dibs.model.errors import InvalidError, nearest
from dibs.model.text.escaping import printable, quote_short

GROUP = "dibs.selectors"
_START_TIMEOUT_S, _ANSWER_TIMEOUT_S = 5.0, 2.0

Json = dict[str, Any]


class SelectorError(Exception):
    """The selector did not load, raised an error or took too long."""


class SelectorProcess:
    """The server's end of a selector's process."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._process: asyncio.subprocess.Process | None = None
        self.takes_state = False

    @property
    def running(self) -> bool:
        return self._process is not None

    async def start(self) -> None:
        pipe, argv = (
            asyncio.subprocess.PIPE,
            (sys.executable, "-P", "-m", "dibs.server.selecting", self._name),
        )
        try:
            self._process = await asyncio.create_subprocess_exec(*argv, stdin=pipe, stdout=pipe, limit=2**24)
        except OSError as error:
            raise SelectorError(f"its process did not start: {error.strerror}") from None
        self.takes_state = await self._read(_START_TIMEOUT_S)

    async def scores(self, shape: Json, workers: list[Json], states: list[Json]) -> list[float | None]:
        assert self._process and self._process.stdin
        self._process.stdin.write(json.dumps([shape, workers, states]).encode() + b"\n")
        scores: list[float | None] = await self._read(_ANSWER_TIMEOUT_S)
        return scores

    async def _read(self, timeout_s: float) -> Any:
        assert self._process and self._process.stdout
        try:
            answer = json.loads(await asyncio.wait_for(self._process.stdout.readline(), timeout_s))
        except TimeoutError:
            answer = f"it took over {timeout_s:g} s"
        except (OSError, ValueError):
            answer = "its process ended"
        if isinstance(answer, str):
            raise SelectorError(printable(answer))
        return answer

    async def stop(self) -> None:
        if process := self._process:
            self._process = None
            with suppress(ProcessLookupError):
                process.kill()
            with suppress(TimeoutError):  # A child of the selector may keep its pipes open.
                await asyncio.wait_for(process.wait(), _ANSWER_TIMEOUT_S)


def _names(settings: Settings) -> dict[str, str]:
    """Gives the name of each selector, by the key of its setting."""
    policy = settings.policy
    of_kinds = {f"kinds.{kind}.selector": name for kind, name in policy.kind_selectors}
    return {"selector": policy.selector} | of_kinds if policy.selector else of_kinds


def check_installed(settings: Settings) -> None:
    for key, name in _names(settings).items():
        if name not in (known := entry_points(group=GROUP).names):
            hint = nearest(name, known) or f"install a package that has it as an entry point in {GROUP}"
            raise InvalidError(f"{key}: there is none named {quote_short(name)}", hint)


def check_loads(settings: Settings, names: Iterable[str]) -> None:
    """Loads each of these selectors in a process, and raises InvalidError if that fails. This blocks."""
    check_installed(settings)
    keys = {name: key for key, name in _names(settings).items()}
    for name in sorted(names):
        try:
            asyncio.run(_try_loading(name))
        except SelectorError as error:
            raise InvalidError(f"{keys[name]}: {quote_short(name)} does not load: {error}") from None


async def _try_loading(name: str) -> None:
    process = SelectorProcess(name)
    try:
        await process.start()
    finally:
        await process.stop()


def _score(verdict: object) -> float | None:
    if verdict is None or verdict is False:
        return None
    if not isinstance(verdict, int | float) or not math.isfinite(verdict):
        raise TypeError(f"it gave {quote_short(verdict)}, which is neither a number nor None")
    return float(verdict)


def _takes_state(select: Callable[..., object]) -> bool:
    """Whether the selector needs a third argument. Raises TypeError if it cannot be called either way."""
    outer = inspect.signature(select, follow_wrapped=False)
    if not _accepts(outer, 2):
        outer.bind({}, {}, {})
        return True
    # A decorator that takes *args may pass them on, or may add an argument of its own. Only the name tells.
    inner = inspect.signature(select)
    return _accepts(outer, 3) and not _accepts(inner, 2) and list(inner.parameters)[2:3] == ["state"]


def _accepts(signature: inspect.Signature, count: int) -> bool:
    with suppress(TypeError):
        signature.bind(*[None] * count)
        return True
    return False


def _cause(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"[:500]


def serve(name: str) -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Whatever the selector prints goes to the log.
    takes_state = False
    try:
        select = entry_points(group=GROUP)[name].load()
        with suppress(ValueError):  # A compiled function may have no signature.
            takes_state = _takes_state(select)
    except Exception as error:
        print(json.dumps(_cause(error)), file=answers)
        return
    print(json.dumps(takes_state), file=answers)
    for line in sys.stdin:
        shape, workers, *states = json.loads(line)
        try:
            calls = zip(workers, *states[:takes_state], strict=True)
            print(json.dumps([_score(select(shape, *arguments)) for arguments in calls]), file=answers)
        except Exception as error:
            print(json.dumps(_cause(error)), file=answers)
