"""Removes what a dead keeper has left: its attempt's processes and container, or its interpreter's."""

import asyncio
import shutil
from collections.abc import Callable, Container

from dibs.worker.containers import engines
from dibs.worker.keeper.journal import Begun
from dibs.worker.pool import orphans
from dibs.worker.pool.keeper_handle import KeeperHandle
from dibs.worker.users.run_as import RunAs


class Leftovers:
    def __init__(self, run_as: RunAs, living_keepers: Callable[[], Container[int]]) -> None:
        self._run_as = run_as
        self._living_keepers = living_keepers

    async def of_interpreter(self, keeper: KeeperHandle) -> None:
        """Kills what a dead keeper's function calls started. The idle interpreter itself exits unasked."""
        if not keeper.user:
            await orphans.kill(keeper.id, keeper.pid, self._living_keepers)
        else:
            await self._run_as.kill_orphans(keeper.user, keeper.id, None, lambda: True)

    async def of_attempt(self, keeper: KeeperHandle, begun: Begun, before_reboot: bool) -> None:
        if keeper.user and not before_reboot:
            session = begun.keeper_pid
            keeper.known.set()  # The wait may last until the user attaches again.
            await self._run_as.kill_orphans(
                keeper.user, keeper.id, session, lambda: orphans.session_is_empty(session)
            )
        elif not before_reboot:
            await orphans.kill(keeper.id, begun.keeper_pid or None, self._living_keepers)
        if begun.container and not keeper.user:
            await asyncio.to_thread(engines.remove, *begun.container)
            await asyncio.to_thread(shutil.rmtree, begun.container_home or "", ignore_errors=True)
