"""Deletes the entries of the audit log that are older than the setting `keep_events`."""

import asyncio
from contextlib import suppress
from functools import partial

from dibs.model.errors import StoreError
from dibs.server.engine.commit_loop import CommitLoop
from dibs.system import clock

_PAUSE_S = 3600


async def keep_deleting_old_events(commit_loop: CommitLoop) -> None:
    """Deletes old entries at once, and then hourly, until cancelled."""
    table = commit_loop.store.audit
    while True:
        with suppress(StoreError):
            while last := table.expired(clock.now() - commit_loop.settings.keep_events_ms):
                await commit_loop.transact(partial(table.delete_through, last))
        await asyncio.sleep(_PAUSE_S)
