"""Draws the README's picture: the real timeline page in Chromium, with the answers of an imagined lab.

Run `python -m tests.docs.timeline_picture` after a change to the page's looks.
"""

from datetime import UTC, datetime, timedelta
from pathlib import Path
from urllib.parse import urlsplit

from msgspec import json

import dibs
from dibs.server.dashboard.schemas import Bar, Head, Overview, TimelinePage, Track
from dibs.server.fleet.schemas import DeviceView, HolderView
from tests.support.browser import chromium

PAGES = Path(dibs.__file__).parent / "server/web/pages"
PICTURE = Path(__file__).parents[2] / "docs/timeline.png"
MIDNIGHT = datetime(2027, 3, 3, tzinfo=UTC)
NOW = 11.25
GIB = 2**30


def at(hour):
    return (MIDNIGHT + timedelta(minutes=round(hour * 60))).isoformat()


def bar(user, name, start, end, gpus="", kind="run", state=None, **more):
    usual = {"run": "running" if end > NOW else "succeeded", "earmark": "queued", "lease": "active"}
    state = state or usual.get(kind, "confirmed" if start > NOW else "active")
    granted = {"gpu": len(gpus), "cpu": 8 * len(gpus) or 16}
    facts = {"id": name, "name": name, "user": user, "state": state, "start": at(start), "end": at(end)}
    return Bar(kind=kind, granted=granted, devices=list(gpus), **facts, **more)


def worker(name, cpu, gib, model, gpus, bars, free="", foreign="", aside="", idle=""):
    devices = [
        DeviceView(one, model, None, float(one in free), one in foreign, "is lost" if one in aside else None)
        for one in map(str, range(gpus))
    ]
    for one in devices:
        one.holders = [] if one.id in free else [HolderView("job", "1", "", 2400 * (one.id in idle))]
    total = {"cpu": cpu, "mem": gib * GIB}
    return Track(name, "ready", total, {"cpu": 8}, devices, bars, False)


ATLAS = [
    bar("bo", "ablation", 7, 8.75, "0123"),
    bar("ada", "llama-sft", 8.8, 13.8, "0123"),
    bar("cy", "embed", 7, 9.6, "4"),
    bar("cy", "clip-sweep", 9.7, 12.9, "4"),
    bar("dee", "eval-lvis", 8.5, 10, "5", state="failed"),
    bar("dee", "eval-lvis", 10.1, 13.1, "5"),
    bar("eli", "finetune", 8.3, 10.2, "67"),
    bar("eli", "diffusion-xl", 10.3, 13.8, "67"),
    bar("eli", "loader", 10.5, 11.8),
    bar("bo", "pretrain-7b", 13.8, 16.3, "012345", "earmark"),
    bar("dee", "benchmark", 17, 19.5, "01234567", "booking"),
]
BOREALIS = [
    bar("ada", "probe", 7, 9.3, "01"),
    bar("bo", "nerf-garden", 9.4, 12.9, "01"),
    bar("cy", "shell", 9.9, 15, "2", "lease"),
    bar("ada", "workshop", 14.5, 17.5, "01", "booking", recurs=True),
    bar("eli", "lr-sweep", 17.5, 21, "01", "earmark"),
]
CIRRUS = [
    bar("bo", "render", 8.5, 10.5, "01"),
    bar("bo", "paper deadline", 11, 14, "01", "booking"),
    bar("bo", "figures", 11, 12.9, "0", inside="paper deadline"),
    bar("eli", "demo", 12.5, 13, "2", "booking"),
    bar("olga", "drivers", 16.5, 18.5, "0123", "downtime"),
    bar("ada", "llama-dpo", 18.5, 22, "012", "earmark"),
]
DUNE = [
    bar("cy", "index", 9.1, 15.1),
    bar("ada", "tokenise", 7, 9.7),
    bar("bo", "preprocess", 9.8, 12.8, count=4),
]
TRACKS = [
    worker("atlas", 64, 512, "H100 80GB", 8, ATLAS),
    worker("borealis", 32, 256, "A100 40GB", 4, BOREALIS, foreign="3", idle="2"),
    worker("cirrus", 32, 256, "RTX 4090", 4, CIRRUS, free="2", aside="3"),
    worker("dune", 96, 384, None, 0, DUNE),
]
HEADS = [
    Head("412", "job", "pretrain-7b", "bo", 1, {"gpu": 6, "cpu": 24}, "needs GPU", at(13.8)),
    Head("415", "job", "lr-sweep", "eli", 12, {"gpu": 2, "cpu": 4}, "needs GPU", at(17.5)),
    Head("418", "job", "llama-dpo", "ada", 1, {"gpu": 3, "cpu": 16, "mem": 96 * GIB}, "needs GPU", at(18.5)),
]
CAPACITY = {"total": {"gpu": 16, "cpu": 224}, "free": {"gpu": 1, "cpu": 85}}
ANSWERS = {
    "/v1/whoami": {"user": "ada", "role": "user", "site": "vision-lab"},
    "/v1/timeline": TimelinePage(at(NOW), at(NOW - 3), at(NOW + 9), TRACKS, len(TRACKS), None),
    "/v1/overview": Overview(
        "vision-lab", at(NOW), {"ready": 4}, **CAPACITY, running=12, queued=19, heads=HEADS
    ),
}


def answer(route):
    """Leaves the stream of changes unanswered, like a site at which nothing happens."""
    path = urlsplit(route.request.url).path
    if path in ANSWERS:
        route.fulfill(body=json.encode(ANSWERS[path]))
    elif not path.startswith("/v1/"):
        route.fulfill(path=PAGES / (path.removeprefix("/ui/").strip("/") or "index.html"))


def open_page(browser, **options):
    page = browser.new_page(locale="en-GB", timezone_id="UTC", **options)
    page.clock.set_fixed_time(at(NOW))
    page.add_init_script("localStorage.setItem('dibs-key', 'none')")
    page.route("**/*", answer)
    page.goto("http://localhost/")
    page.wait_for_selector(".bar[data-kind=booking][title]")
    return page


if __name__ == "__main__":
    with chromium() as browser:
        open_page(browser, viewport={"width": 1440, "height": 846}).screenshot(path=PICTURE)
