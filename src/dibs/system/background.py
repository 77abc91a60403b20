"""Runs background tasks on the event loop, and logs the unexpected errors that asyncio would hide."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

log = logging.getLogger(__name__)

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 1.0, 60.0
_running: set[asyncio.Task[Any]] = set()


def start(what: str, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
    """Runs the work once, and logs any error. The caller need not keep the task."""

    def ended(task: asyncio.Task[Any]) -> None:
        _running.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log.error("%s failed", what, exc_info=error)

    _running.add(task := asyncio.create_task(work))
    task.add_done_callback(ended)
    return task


def keep_running(what: str, work: Callable[[], Awaitable[object]]) -> asyncio.Task[Any]:
    """Runs the work until it returns or is cancelled. After an error, logs it and starts again."""

    async def repeat() -> None:
        pause_s = _FIRST_PAUSE_S
        while True:
            try:
                await work()
                return
            except Exception:
                log.exception("%s failed, and begins again", what)
            await asyncio.sleep(pause_s)
            pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)

    return start(what, repeat())
