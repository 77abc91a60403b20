"""The coordinator's copy of one peer's calendar."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from dibs.core.view import (
    SchedulerView,
)
from dibs.model.errors import DibsError, UnreachableError
from dibs.model.protocol.peer_messages import (
    Busy,
    Page,
    PeerCalendar,
    PeerPools,
    UnwatchCalendar,
    Version,
    WatchCalendar,
)
from dibs.model.records import SITE_POOLS, Claim, Quota, Snapshot, UserUsage, WorkerInfo
from dibs.model.resources import CPU, ONE_CPU, Device
from dibs.model.states import ClaimState, Kind
from dibs.system import background, clock

if TYPE_CHECKING:
    from dibs.server.peers.outbound.connection import PeerConnection

US = "this site"
"""The user name that stands for this site in the copy of a peer's calendar."""
UNUSED_S = 86_400.0
_WATCH_REFRESH_S = 1.0


class Model(NamedTuple):
    """A scheduler's view of the peer's workers, used to plan bookings as the peer would."""

    view: SchedulerView
    refs: dict[str, int]
    """The id that each of this site's claims has in the model, by the claim's ref."""
    cleared_at: int
    """The time by which all the peer's preemptible tasks could have stopped. 0 if it has none."""


class CalendarCache:
    """Fetches a peer's calendar on demand, or follows its changes while anyone is watching."""

    def __init__(self, connection: "PeerConnection", on_change: Callable[[], None]) -> None:
        self._connection = connection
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
        self.spec = PeerCalendar((0, 0), None, {})
        """The latest calendar message, without its pages."""
        self._model: Model | None = None

    async def refresh(self) -> None:
        """Updates the copy. Concurrent callers share one request. If it fails, `doubt` has the reason."""
        if self._refreshing is None or self._refreshing.done():
            self._refreshing = asyncio.create_task(self._refresh())
        await asyncio.shield(self._refreshing)

    async def _refresh(self) -> None:
        if self._expiry:
            self._expiry.cancel()
        self._expiry = asyncio.get_running_loop().call_later(UNUSED_S, self._forget)
        before = self.doubt
        try:
            if not self.apply_update(
                await self._connection.ask(WatchCalendar(self.version, self.watchers > 0), PeerCalendar)
            ):
                self._forget()
                raise UnreachableError(f"the calendar of {self._connection.name} is out of step")
            self.doubt = None
        except DibsError as error:
            self.doubt = error.message
        if self.doubt != before:
            self._on_change()

    def apply_update(self, calendar: PeerCalendar) -> bool:
        """Applies a calendar message. Returns False if it builds on a version that the copy lacks."""
        version, since = self.version, calendar.since
        if version and version[0] == calendar.version[0] and calendar.version < version:
            return True  # A later message has already arrived.
        if since and not (version and since[0] == version[0] and since <= version):
            return False
        pages = (self.pages if since else {}) | calendar.pages
        spec, self.fresh_at = replace(calendar, since=None, pages={}), clock.now()
        if spec != self.spec:
            self.pages = {name: page for name, page in pages.items() if page and dict(page.total).get(CPU)}
            self.version, self.spec, self._model = calendar.version, spec, None
            self._on_change()
        return True

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Keeps the copy up to date with the peer's changes, until the last watcher leaves."""
        self.watchers += 1
        self._stream = self._stream or background.keep_running("watching a peer", self._keep_watching)
        try:
            yield
        finally:
            self.watchers -= 1
            if not self.watchers:
                self.close()

    async def _keep_watching(self) -> None:
        while True:
            await self.refresh()
            await asyncio.sleep(_WATCH_REFRESH_S)

    def close(self) -> None:
        if self._stream:
            self._stream.cancel()
            self._stream = None
            self._connection.tell(UnwatchCalendar())

    def model(self, now: int) -> Model:
        if self._model is None or self._model.cleared_at:
            self._model = self._build(now)
        return self._model

    def _build(self, now: int) -> Model:
        pools, quota = self.spec.pools or PeerPools(), dict(self.spec.quota)
        quota |= {name: min(most, quota.get(name, most)) for name, most in pools.lent}
        snapshot, refs, cleared_at = Snapshot(accounts=[UserUsage(US, Quota(tuple(quota.items())))]), {}, 0
        ids = count(-1, -1)

        def claim(busy: Busy, user: str, worker: str | None) -> Claim:
            end = busy.end if busy.grace_ms is None else min(busy.end, now + busy.grace_ms)
            state = ClaimState.CONFIRMED
            return Claim(
                next(ids), Kind.BOOKING, user, ONE_CPU, state, 0, worker, busy.grant, busy.start, end
            )

        for name, page in self.pages.items():
            devices = tuple(Device(gpu.id, gpu.mem_bytes) for gpu in page.host.gpus)
            snapshot.machines.append(
                WorkerInfo(name, page.total, devices, labels=page.host.labels, swap_bytes=page.swap_bytes)
            )
        for name, periods in (
            {name: page.busy for name, page in self.pages.items()} | {SITE_POOLS: pools.busy}
        ).items():
            for busy in [busy for busy in periods if busy.start < busy.end]:
                snapshot.claims.append(one := claim(busy, US if busy.ref else "", name))
                refs[busy.ref or ""] = one.id
                cleared_at = cleared_at if busy.grace_ms is None else max(cleared_at, one.end)
        charged = [claim(busy, US, None) for busy in self.spec.charged]
        online = {name for name, page in self.pages.items() if page.known}
        view = SchedulerView.of_peer(now, snapshot, charged, online, pools.total)
        return Model(view, refs, cleared_at)
