"""The view answers without changing anything, and the server has no other way into the core."""

import re
from pathlib import Path

import dibs.server
from dibs.core.events import Target
from tests.core.test_properties import facts
from tests.support.fake_site import FakeSite


def test_the_view_shows_the_running_task_the_blocked_one_and_its_earmark():
    site = FakeSite()
    site.worker("w", cpu=4)
    site.submit("long", cpu=3, time="1h")
    site.submit("wide", cpu=4)
    view, long, wide = site.view, site.jobs["long"].id, site.jobs["wide"].id
    (running,), (blocked,) = view.task_ranges(Target(long)), view.task_ranges(Target(wide))
    assert view.run_of(running).worker is view.worker("w") and view.run_of(blocked) is None
    assert [lane.head for lane in view.queue_heads()] == [blocked] and view.is_head(blocked)
    assert [(earmark.job, earmark.start) for earmark in view.earmarks("w")] == [
        (wide, view.run_of(running).ends_at)
    ]
    assert (view.backlog, view.queued_by_user()) == (1, {blocked.spec.user: 1})


def test_asking_the_view_changes_nothing():
    site = FakeSite()
    site.worker(cpu=4)
    site.submit("long", cpu=3, time="1h")
    site.submit("wide", cpu=4)
    view, before = site.view, repr(facts(site.core))
    for lane in view.queue_heads():
        view.why(lane.head, site.now + 1000)
    view.planner(site.now + 1000)
    assert repr(facts(site.core)) == before


def test_the_server_does_not_reach_through_the_view_or_the_commit_loop():
    """import-linter sees imports, but not a private attribute that is used from outside its class."""
    reaches = re.compile(r"(?<!self)\._(core|scheduler)\b")
    paths = Path(dibs.server.__file__).parent.rglob("*.py")
    assert [path.name for path in paths if reaches.search(path.read_text())] == []
