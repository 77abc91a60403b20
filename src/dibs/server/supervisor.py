"""Keeps the built-in worker running for as long as the server does."""

import asyncio
import logging
import os
import sys
from contextlib import suppress

from msgspec import json

from dibs.model.home import Home
from dibs.model.settings import Size

log = logging.getLogger(__name__)

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.1, 10.0
_EXIT_S = 5.0


async def supervise(home: Home, name: str, size: Size, visible_devices: str | None) -> None:
    """Runs until cancelled. The worker leaves when its standard input closes, as when the server dies."""
    environment = {key: value for key, value in os.environ.items() if key != "CUDA_VISIBLE_DEVICES"}
    if visible_devices is not None:
        environment["CUDA_VISIBLE_DEVICES"] = visible_devices
    argv = [sys.executable, "-P", "-m", "dibs.worker", home.path, name, json.encode(size).decode()]
    loop, pause_s = asyncio.get_running_loop(), _FIRST_PAUSE_S
    while True:
        began = loop.time()
        worker = await asyncio.create_subprocess_exec(
            *argv, stdin=asyncio.subprocess.PIPE, env=environment, cwd="/", start_new_session=True
        )
        assert worker.stdin
        try:
            log.warning("the worker ended with status %d, and is started again", await worker.wait())
        finally:
            worker.stdin.close()
            try:
                await asyncio.wait_for(worker.wait(), _EXIT_S)
            except TimeoutError:
                with suppress(ProcessLookupError):
                    worker.kill()
        pause_s = (
            _FIRST_PAUSE_S if loop.time() - began > _LONGEST_PAUSE_S else min(2 * pause_s, _LONGEST_PAUSE_S)
        )
        await asyncio.sleep(pause_s)
