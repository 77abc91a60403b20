"""Tells the scheduler every few seconds which GPUs have been idle for `idle_gpu_after`, if any have."""

import asyncio
from contextlib import suppress

from dibs.core.events import GpusIdle
from dibs.model.errors import DibsError
from dibs.server.engine.commit_loop import CommitLoop
from dibs.server.stats.recorder import UseRecorder

_PERIOD_S = 2


async def keep_reporting_idle_gpus(commit_loop: CommitLoop, recorder: UseRecorder) -> None:
    def idle_now() -> GpusIdle:
        after_ms = commit_loop.settings.policy.idle_gpu_ms
        return GpusIdle(recorder.idle_for(after_ms) if after_ms else [])

    while True:
        await asyncio.sleep(_PERIOD_S)
        if idle_now().holders or commit_loop.view.idle_holders:
            # The report is made again inside the step, since a commit may keep the step waiting.
            with suppress(DibsError):
                await commit_loop.transact(lambda: commit_loop.apply(idle_now()))
