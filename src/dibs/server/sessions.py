"""The server's side of its links with workers. Only a worker's latest session is heard."""

import logging
from collections.abc import Callable, Iterable
from typing import Protocol

from dibs.core.events import Dispatch, Joined, Left, Order, Reported
from dibs.model.messages import PROTOCOL, Ack, Hello, Refuse, Report, ToServer, ToWorker
from dibs.server.launching import launch
from dibs.server.site import Site

log = logging.getLogger(__name__)


class Link(Protocol):
    def send(self, messages: Iterable[ToWorker]) -> None: ...
    def close(self) -> None: ...


class Sessions:
    def __init__(self, site: Site, on_join: Callable[[], None]) -> None:
        self._site = site
        self._on_join = on_join
        self._links: dict[str, Link] = {}
        self._names: dict[Link, str] = {}
        self._outbox: dict[str, list[ToWorker]] = {}
        self._joined = False
        self.pids: dict[str, int] = {}
        site.deliver, site.on_reload = self._deliver, self._drop_all

    def heard(self, link: Link, message: ToServer) -> None:
        if isinstance(message, Hello):
            if message.protocol != PROTOCOL:
                link.send([Refuse(f"it speaks protocol {message.protocol}, and the server {PROTOCOL}")])
                link.close()
                return
            self._names[link] = message.machine.name
            self._site.post(lambda: self._join(link, message))
        elif (name := self._names.get(link)) is not None:
            self._site.post(lambda: self._report(link, name, message))

    def closed(self, link: Link) -> None:
        if (name := self._names.pop(link, None)) is not None:
            self._site.post(lambda: self._leave(link, name))

    def _join(self, link: Link, hello: Hello) -> None:
        name = hello.machine.name
        if link not in self._names:
            return
        if old := self._links.get(name):
            old.close()
        self._links[name], self.pids[name], self._joined = link, hello.pid, True
        self._site.forget_orders(name)
        self._site.apply(Joined(hello.machine, hello.report))
        self._acknowledge(name, hello.report)
        log.info("worker %s joined", name)

    def _report(self, link: Link, name: str, report: Report) -> None:
        if self._links.get(name) is link:
            self._site.apply(Reported(name, report))
            self._acknowledge(name, report)

    def _leave(self, link: Link, name: str) -> None:
        if self._links.get(name) is link:
            del self._links[name], self.pids[name]
            self._site.apply(Left(name))
            log.info("worker %s left", name)

    def _acknowledge(self, name: str, report: Report) -> None:
        if report.results:
            self._outbox.setdefault(name, []).append(Ack([result.key for result in report.results]))

    def _deliver(self, orders: list[tuple[str, Order]]) -> None:
        """An order for a worker that is away is dropped. Its next Hello puts that right."""
        outbox, self._outbox = self._outbox, {}
        for name, order in orders:
            message = launch(order, self._site.store.programs) if isinstance(order, Dispatch) else order
            outbox.setdefault(name, []).append(message)
        for name, messages in outbox.items():
            if link := self._links.get(name):
                link.send(messages)
        if self._joined:
            self._joined = False
            self._on_join()

    def _drop_all(self) -> None:
        """After a reload every worker must say again what it holds."""
        for link in self._names:
            link.close()
        self._links, self._names, self._outbox, self.pids, self._joined = {}, {}, {}, {}, False
