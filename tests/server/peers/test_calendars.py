import asyncio

from dibs.model.protocol.peer_messages import Page, PeerCalendar, PeerWorker
from dibs.server.peers.outbound import calendar_cache
from dibs.server.peers.outbound.calendar_cache import CalendarCache


def page(name):
    return Page(PeerWorker(name), (("cpu", 1000),))


class Owner:
    name = "owner"

    def __init__(self):
        self.asked = []

    async def ask(self, watch, kind):
        self.asked.append(watch.since)
        await asyncio.sleep(0)
        return PeerCalendar((1, 5), watch.since, {} if watch.since else {"w": page("w")})


def test_concurrent_checks_share_one_refresh_and_an_unused_copy_expires(monkeypatch):
    async def use():
        copy = CalendarCache(owner, lambda: None)
        await asyncio.gather(*(copy.refresh() for _ in range(50)))
        monkeypatch.setattr(calendar_cache, "UNUSED_S", 0.01)
        await copy.refresh()
        assert list(copy.pages) == ["w"]
        async with asyncio.timeout(10):
            while copy.version:
                await asyncio.sleep(0.01)
        await copy.refresh()

    owner = Owner()
    asyncio.run(use())
    assert owner.asked == [None, (1, 5), None]


def test_changes_are_laid_only_over_the_version_that_they_follow():
    copy = CalendarCache(Owner(), lambda: None)
    assert copy.apply_update(PeerCalendar((1, 5), None, {"w": page("w")}))
    assert not copy.apply_update(PeerCalendar((1, 9), (1, 7), {"missed": page("missed")}))
    assert copy.apply_update(PeerCalendar((1, 7), (1, 5), {"w": None, "v": page("v")}))
    assert copy.apply_update(PeerCalendar((1, 6), (1, 5), {"late": page("late")}))
    assert (list(copy.pages), copy.version) == (["v"], (1, 7))
