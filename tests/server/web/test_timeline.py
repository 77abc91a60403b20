"""The timeline page, in real Chromium."""

import re
from datetime import UTC, datetime, timedelta

from playwright.sync_api import expect

from tests.support.live_site import kill

HTML = "<img src=x onerror=alert(1)><b>bold</b>"
NOON = "?span=12h&start=2040-01-01T06:30:00Z"
"""From noon to midnight in the browser's zone."""
PHONE = {"viewport": {"width": 390, "height": 800}, "has_touch": True, "is_mobile": True}


def point(page, lane, hour):
    box = page.locator(".lane").nth(lane).bounding_box()
    return {"x": box["x"] + box["width"] * (hour - 12) / 12, "y": box["y"] + box["height"] / 2}


def drag(page, first, last):
    page.mouse.move(**point(page, *first))
    page.mouse.down()
    page.mouse.move(**point(page, *last), steps=3)
    page.mouse.up()


def confirm(page, lab):
    expect(page.locator(".answer strong")).to_have_text("Available")
    before = len(lab.leader.json("book", "ls"))
    page.get_by_role("dialog").get_by_role("button", name="Book", exact=True).click()
    expect(page.locator(".track [data-kind=booking]")).to_have_count(before + 1)
    made = max(lab.leader.json("book", "ls"), key=lambda booking: int(booking["id"]))
    return made["user"], made["start"][11:16], made["end"][11:16], made["devices"]


def test_dragging_books_that_gpu_at_that_local_time_after_a_check(lab, visit):
    page = visit(lab.ada, NOON)
    drag(page, (1, 14.1), (1, 15.9))
    expect(page.locator(".answer")).to_contain_text("14:00 – 16:00 on atlas")  # noqa: RUF001
    assert lab.leader.json("book", "ls") == []
    assert confirm(page, lab) == ("ada", "08:30", "10:30", ["1"])

    drag(page, (0, 16.9), (1, 15.1))
    expect(page.locator(".answer")).to_contain_text(re.compile(r"Not available.*held by booking"))
    expect(page.get_by_role("dialog").get_by_role("button", name="Book", exact=True)).to_be_disabled()
    page.get_by_role("button", name="Use the earliest slot").click()
    assert confirm(page, lab) == ("ada", "10:30", "12:30", ["0", "1"])

    page.locator(".track [data-kind=booking]").first.click()
    page.get_by_role("button", name="Cancel the booking").click()
    page.get_by_role("dialog", name="Cancel booking").get_by_role("button", name="Cancel the").click()
    expect(page.locator(".track [data-kind=booking]")).to_have_count(1)


def test_a_finger_books_on_a_phone(lab, visit):
    page = visit(lab.ada, NOON, **PHONE)
    touch = page.context.new_cdp_session(page)
    for kind, hour in (("touchStart", 18.1), ("touchMove", 19), ("touchMove", 20.9), ("touchEnd", None)):
        touch.send(
            "Input.dispatchTouchEvent", {"type": kind, "touchPoints": [point(page, 0, hour)] if hour else []}
        )
    assert confirm(page, lab) == ("ada", "12:30", "15:30", ["0"])


def test_the_keyboard_alone_books_and_finds_the_booking(lab, visit):
    page = visit(lab.bob, NOON)
    expect(page.locator(".track")).to_be_visible()
    page.get_by_role("button", name="Book…").focus()
    for key in ("Tab", "ArrowDown", *["ArrowRight"] * 4, *["Shift+ArrowRight"] * 3, "Enter"):
        page.keyboard.press(key)
    expect(page.locator(".answer strong")).to_have_text("Available")
    for key in ("Tab", "m", "y", "Enter"):
        page.keyboard.press(key)
    expect(page.locator(".track [data-kind=booking]")).to_be_visible()
    for key in ("[", "Enter"):
        page.keyboard.press(key)
    expect(page.locator(".announcement")).to_contain_text(
        re.compile(r"atlas, GPU 1, .*13:00: my · Booking \d+ · bob")
    )
    expect(page.get_by_role("dialog", name="my")).to_contain_text("13:00 – 14:00")  # noqa: RUF001


def test_the_timeline_shows_every_kind_of_claim_as_it_comes_and_names_stay_text(lab, visit):
    page = visit(lab.ada)
    expect(page.locator(".queue")).to_contain_text("Nothing is waiting")
    job = lab.bob.sh(f"echo '{HTML}'; sleep 60", name=HTML, gpu=2, time="1h")
    lab.ada.sh("true", name=HTML, gpu=1, time="1h")
    lab.ada.dibs("book", "add", "--at", "+3h", "--for", "1h", "--name", HTML)
    lab.admin.dibs("book", "add", "--downtime", "atlas", "--at", "+5h", "--for", "1h")
    with lab.bob.client.lease(name=HTML):
        for kind in ("state=running", "kind=earmark", "kind=booking", "kind=lease"):
            expect(page.locator(f".track .bar[data-{kind}]")).to_contain_text(HTML)
    expect(page.locator(".track [data-kind=downtime]")).to_be_visible()
    expect(page.locator(".stats")).to_contain_text(re.compile(r"GPUs free0 of 2.*Your turnby"))
    page.locator(".track .bar[data-state=running]").click()
    page.get_by_role("link", name="Open the job").click()
    expect(page.get_by_role("heading", level=1)).to_contain_text(f"{job.id} {HTML}")
    expect(page.locator("main")).to_contain_text("Only bob and admins can see its command and output")
    assert "sleep" not in page.content() and page.locator("main img").count() == 0
    assert page.get_by_role("button", name="Cancel").count() == 0


def test_a_booking_at_a_peer_is_on_the_timeline_and_goes_whole_only_if_asked(lab, fleet, visit):
    other = fleet.server(
        "--name", "far", "--cpu", "1", "--gpu-ids", "7", "--shared", "--no-isolation", worker=True
    )
    lab.leader.dibs("peer", "add", "far", "--join", fleet.token("peer"))
    start = (datetime.now(UTC) + timedelta(hours=1)).isoformat()
    sites = ("--site", "far", "--site", "lab")
    lab.ada.dibs("book", "add", *sites, "--gpu", "1", "--at", start, "--for", "4h", "--name", "away")
    page = visit(lab.ada)
    track = page.get_by_role("group", name=f"far/{other.client.workers()[0]['name']}")
    expect(track).to_contain_text(re.compile("peerGPU 7.*adaaway"))
    page.get_by_role("link", name="Peers").click()
    expect(page.locator("tbody tr")).to_contain_text("farreachable")

    page.go_back()
    page.get_by_role("group", name="atlas").locator("[data-kind=booking]").click()
    page.get_by_role("button", name="Cancel the booking").click()
    page.get_by_role("dialog", name="Cancel booking").get_by_role("button", name="Cancel the").click()
    expect(page.get_by_role("dialog")).to_contain_text(
        re.compile("This booking holds capacity at (far, lab|lab, far)")
    )
    assert [one["state"] for one in lab.leader.json("book", "ls")] == ["confirmed"] * 2
    kill(other.server_pid)
    page.get_by_role("button", name="Cancel all of it").click()
    expect(page.locator("#toast")).to_contain_text(
        re.compile("Cancelling booking.*has not been notified yet")
    )
    lab.leader.dibs("peer", "remove", "far", "--force")
