"""Connects the agent to the server, the keepers and the machine."""

import asyncio
import logging
import os

from dibs.link import unix
from dibs.link.channel import Channel
from dibs.model import clock
from dibs.model.home import Home
from dibs.model.messages import PROTOCOL, Hello, Refuse, Status, ToWorker
from dibs.model.records import Machine
from dibs.model.resources import device_ids
from dibs.model.settings import Size
from dibs.worker import probes
from dibs.worker.agent import Agent
from dibs.worker.gpus import Gpus
from dibs.worker.pool import Pool

log = logging.getLogger(__name__)

_TICK_S = 1.0
_GPU_TICKS = 5
_RECONNECT_S = 0.5
_GATHER_S = 0.01
"""How long news may wait while the window has plenty. Fewer reports mean fewer commits."""
_PAUSE_AFTER_DECLINE_MS = 2000


class Runner:
    def __init__(self, home: Home, name: str, size: Size) -> None:
        self._home = home
        self._loop = asyncio.get_running_loop()
        self._agent = Agent()
        self._pool = Pool(home, self._agent, self._changed)
        self._gpus = Gpus(size)
        self._foreign: tuple[str, ...] = ()
        self._server: Channel[ToWorker] | None = None
        self._gathering: asyncio.TimerHandle | None = None
        os.makedirs(home.logs, 0o700, exist_ok=True)
        self._machine = Machine(
            name, probes.total(size, home.logs), self._gpus.devices, self._pool.incarnation
        )

    async def run(self) -> None:
        await self._pool.adopt()
        await self._look_at_gpus()
        self._look_at_disk()
        await asyncio.gather(self._stay_connected(), self._keep_house())

    def shut_down(self) -> None:
        self._agent.disconnected()
        self._pool.shut_down()

    async def _stay_connected(self) -> None:
        while True:
            closed = asyncio.Event()
            channel = Channel[ToWorker](ToWorker, self._heard, closed.set)
            try:
                connection = unix.connect(self._home.worker_socket)
                await self._loop.create_unix_connection(lambda: channel, sock=connection)  # noqa: B023
            except OSError as error:
                log.warning("cannot reach the server: %s", error)
            else:
                self._server = channel
                channel.send(
                    [Hello(PROTOCOL, self._machine, os.getpid(), self._agent.everything(clock.now()))]
                )
                await closed.wait()
                self._server = None
                self._agent.disconnected()
            await asyncio.sleep(_RECONNECT_S)

    def _heard(self, order: ToWorker) -> None:
        if isinstance(order, Refuse):
            log.error("the server refused this worker: %s", order.reason)
            return
        self._pool.send(self._agent.obey(order, clock.now()))
        self._changed()

    def _changed(self) -> None:
        if self._agent.news_can_wait:
            self._gathering = self._gathering or self._loop.call_later(_GATHER_S, self._report)
        elif self._agent.has_news:
            self._loop.call_soon(self._report)

    def _report(self) -> None:
        if self._gathering:
            self._gathering.cancel()
            self._gathering = None
        if self._server and (news := self._agent.take_news(clock.now())):
            self._server.send([news])

    async def _keep_house(self) -> None:
        while True:
            for _ in range(_GPU_TICKS):
                await asyncio.sleep(_TICK_S)
                self._agent.tick(clock.now())
                self._pool.tidy()
                self._look_at_disk()
                self._changed()
            await self._look_at_gpus()

    def _look_at_disk(self) -> None:
        declined_at = self._pool.declined_at
        if declined_at is None or clock.steady() - declined_at > _PAUSE_AFTER_DECLINE_MS:
            self._agent.set_status(Status(probes.disk_trouble(self._home.logs), self._foreign))

    async def _look_at_gpus(self) -> None:
        if self._gpus.devices:
            ours = {one for _, grant in self._agent.running.values() for one in device_ids(grant)}
            self._foreign = await asyncio.to_thread(self._gpus.foreign, ours)
