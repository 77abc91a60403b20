"""The coordinator's copy of one peer's calendar."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from dibs.core.scheduler import Scheduler
from dibs.model import clock
from dibs.model.errors import DibsError, UnreachableError
from dibs.model.peering import Calendar, Page, Unwatch, Version, Watch
from dibs.model.policy import Bound, Policy
from dibs.model.records import Account, Claim, Machine, Quota, Snapshot
from dibs.model.resources import CPU, ONE_CPU, Amounts, Device
from dibs.model.states import ClaimState, Kind

if TYPE_CHECKING:
    from dibs.server.peers.line import Line

US = "this site"
"""The user that the coordinator is, in its copy."""
UNUSED_S = 86_400.0
_BEAT_S = 1.0


class Copy:
    def __init__(self, line: "Line", on_change: Callable[[], None]) -> None:
        self._line = line
        self._on_change = on_change
        self._refreshing: asyncio.Task[None] | None = None
        self._stream: asyncio.Task[None] | None = None
        self._expiry: asyncio.TimerHandle | None = None
        self.watchers = 0
        self.doubt: str | None = None
        """Why the last refresh failed, if it did."""
        self._forget()

    def _forget(self) -> None:
        self.version: Version | None = None
        self.fresh_at: int | None = None
        self.pages: dict[str, Page] = {}
        self.quota: Amounts = ()
        self.default_mem_bytes: int | None = None
        self._model: tuple[Scheduler, dict[str, int]] | None = None

    async def refresh(self) -> None:
        """Those who ask while one is under way share it. If it fails, `doubt` says why."""
        if self._refreshing is None or self._refreshing.done():
            self._refreshing = asyncio.create_task(self._refresh())
        await asyncio.shield(self._refreshing)

    async def _refresh(self) -> None:
        if self._expiry:
            self._expiry.cancel()
        self._expiry = asyncio.get_running_loop().call_later(UNUSED_S, self._forget)
        before = self.doubt
        try:
            if not self.hear(await self._line.ask(Watch(self.version, self.watchers > 0), Calendar)):
                self._forget()
                raise UnreachableError(f"the calendar of {self._line.name} is out of step")
            self.doubt = None
        except DibsError as error:
            self.doubt = error.message
        if self.doubt != before:
            self._on_change()

    def hear(self, calendar: Calendar) -> bool:
        """False if it holds changes that cannot be laid over this copy."""
        version, since = self.version, calendar.since
        if version and version[0] == calendar.version[0] and calendar.version < version:
            return True  # A later one has overtaken it.
        if since and not (version and since[0] == version[0] and since <= version):
            return False
        pages = (self.pages if since else {}) | calendar.pages
        news = calendar.version, calendar.quota, calendar.default_mem_bytes
        self.fresh_at = clock.now()
        if news != (version, self.quota, self.default_mem_bytes):
            self.pages = {name: page for name, page in pages.items() if page and dict(page.total).get(CPU)}
            (self.version, self.quota, self.default_mem_bytes), self._model = news, None
            self._on_change()
        return True

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Changes arrive as they happen, until the last watcher leaves."""
        self.watchers += 1
        self._stream = self._stream or asyncio.create_task(self._keep_watching())
        try:
            yield
        finally:
            self.watchers -= 1
            if not self.watchers:
                self.close()

    async def _keep_watching(self) -> None:
        while True:
            await self.refresh()
            await asyncio.sleep(_BEAT_S)

    def close(self) -> None:
        if self._stream:
            self._stream.cancel()
            self._stream = None
            self._line.tell(Unwatch())

    def model(self) -> tuple[Scheduler, dict[str, int]]:
        """A core that has the peer's workers, to plan as it would. And the ids of our claims, by ref."""
        if self._model is None:
            snapshot, refs = Snapshot(accounts=[Account(US, Quota(self.quota))]), {}
            for name, page in self.pages.items():
                devices = tuple(Device(gpu.id, gpu.mem_bytes) for gpu in page.host.gpus)
                snapshot.machines.append(
                    Machine(name, page.total, devices, labels=page.host.labels, swap_bytes=page.swap_bytes)
                )
                for busy in [busy for busy in page.busy if busy.start < busy.end]:
                    number, user = -1 - len(snapshot.claims), US if busy.ref else ""
                    claim = Claim(
                        number, Kind.BOOKING, user, ONE_CPU, ClaimState.CONFIRMED, 0, name, busy.grant
                    )
                    claim.start, claim.end, refs[busy.ref or ""] = busy.start, busy.end, number
                    snapshot.claims.append(claim)
            core = Scheduler(clock.now(), Policy(), Bound(), snapshot)
            for name, worker in core.fleet.workers.items():
                worker.online = self.pages[name].known
            self._model = core, refs
        return self._model
