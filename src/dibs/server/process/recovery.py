"""Completes or undoes the large requests that a crash or a failed commit has cut short."""

import asyncio
from contextlib import suppress

from dibs.model.errors import StoreError, UnreachableError
from dibs.server.claims import large_bookings
from dibs.server.engine.commit_loop import CommitLoop
from dibs.server.jobs.bulk import large_changes

_AGAIN_S = 10


async def keep_recovering(commit_loop: CommitLoop) -> None:
    while True:
        with suppress(StoreError, UnreachableError):
            await large_changes.finish(commit_loop)
            await large_bookings.cancel_abandoned(commit_loop)
        await asyncio.sleep(_AGAIN_S)
