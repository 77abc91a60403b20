"""The pages, in real Chromium."""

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


def test_a_finger_books_on_a_phone_and_no_page_is_wider_than_it(lab, visit):
    job = lab.ada.sh("sleep 60", name="x" * 200, time="1h")
    page = visit(lab.ada, NOON, **PHONE)
    touch = page.context.new_cdp_session(page)
    for kind, hour in (("touchStart", 18.1), ("touchMove", 19), ("touchMove", 20.9), ("touchEnd", None)):
        touch.send(
            "Input.dispatchTouchEvent", {"type": kind, "touchPoints": [point(page, 0, hour)] if hour else []}
        )
    assert confirm(page, lab) == ("ada", "12:30", "15:30", ["0"])
    for place, ready in (("", ".track"), ("jobs", "td"), (f"jobs/{job.id}", ".facts"), ("workers", ".meter")):
        page.goto(f"{lab.url}/#/{place}")
        expect(page.locator(ready).first).to_be_visible()
        assert (
            page.locator("html").bounding_box()["width"] == page.evaluate("document.body.scrollWidth") == 390
        )


def test_a_narrow_phone_has_every_button_of_a_table_in_sight(lab, visit):
    array = lab.ada.sh("sleep 60", name="x" * 200, array="1-2")
    lab.ada.client.job(f"{array.id}.1").cancel()
    page = visit(lab.admin, **PHONE | {"viewport": {"width": 340, "height": 700}})
    for place, name in (("jobs", f"Retry job {array.id}"), ("workers", "Drain atlas")):
        page.goto(f"{lab.url}/#/{place}")
        expect(page.get_by_role("button", name=name)).to_be_visible()
        assert page.locator(".scrolls").evaluate("card => card.scrollWidth - card.clientWidth") == 0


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


def test_jobs_are_searched_paged_cancelled_and_retried(lab, visit):
    for number in range(52):
        lab.ada.sh("true", name=f"paged-{number}", hold=True)
    page = visit(lab.ada, "jobs")
    rows = page.locator("tbody tr")
    page.get_by_label("Search by name or id").fill("PAGED-")
    page.get_by_label("State").select_option("waiting")
    expect(page).to_have_url(re.compile("search=PAGED"))
    expect(rows.first).to_contain_text("paged-51")
    page.get_by_role("button", name="Older").click()
    expect(rows).to_contain_text(["paged-1", "paged-0"])
    page.get_by_label("Search by name or id").fill("%")
    expect(page.get_by_text("No jobs match")).to_be_visible()

    job = lab.ada.sh("sleep 60", name="100%")
    page.get_by_label("State").select_option("")
    rows.get_by_role("button", name="Cancel").click()
    page.get_by_role("button", name="Cancel the job").click()
    assert job.wait().state == "cancelled"
    rows.get_by_role("button", name="Retry").click()
    expect(rows).to_contain_text("running")


def test_only_an_admin_drains_and_the_other_pages_show_their_facts(lab, visit):
    lab.ada.sh("sleep 60", gpu=1)
    page = visit(lab.ada, "workers")
    expect(page.locator("tbody tr")).to_contain_text(re.compile(r"atlasready1 of 2.*rack=1"))
    assert page.get_by_role("button", name="Drain").count() == 0
    page.get_by_role("link", name="Usage").click()
    expect(page.get_by_role("row", name="ada")).to_contain_text("1 GPU, 1 CPU")
    page.get_by_role("link", name="Peers").click()
    expect(page.get_by_text("dibs peer add")).to_be_visible()
    page = visit(lab.admin, "workers", color_scheme="dark")
    page.get_by_role("button", name="Drain atlas").click()
    expect(page.locator("tbody tr")).to_contain_text("draining")
    page.get_by_role("button", name="Undrain atlas").click()
    lab.await_state("atlas", "ready")
    expect(page.locator("body")).to_have_css("background-color", "rgb(15, 17, 21)")


def test_reasons_are_shown_as_text(lab, visit):
    job, reason = lab.ada.sh("true", hold=True), "<img src=x> & co"
    lab.admin.client.job(job).cancel(reason=reason)
    lab.admin.dibs("worker", "drain", "atlas", "--reason", reason)
    page = visit(lab.ada)
    for place, verb in (("jobs", "cancelled"), (f"jobs/{job.id}", "Cancelled"), ("workers", "drained")):
        page.goto(f"{lab.url}/#/{place}")
        expect(page.get_by_text(re.compile(rf"{verb} by \w+: {reason}"))).to_be_visible()
    lab.admin.dibs("worker", "undrain", "atlas")


def test_revoking_ends_the_session_at_the_server_and_behind_the_relay(lab, visit, new_page, link_of):
    eve = lab.person("eve")
    direct, relayed = visit(eve), new_page()
    relayed.goto(link_of(eve))
    expect(relayed.locator(".track")).to_be_visible()
    lab.leader.dibs("token", "revoke", eve.env["DIBS_TOKEN"])
    for page in (direct, relayed):
        expect(page.get_by_text("Your session has ended")).to_be_visible()
        assert "atlas" not in page.content()
    assert eve.ui.wait(30) == 3


def test_a_link_signs_one_browser_in_and_the_page_outlasts_the_server(site, new_page, link_of):
    link, page, late = link_of(site), new_page(), new_page()
    page.goto(link)
    expect(page.locator(".track")).to_be_visible()
    assert "code" not in page.url and page.evaluate("document.cookie") == ""
    late.goto(link)
    expect(late.get_by_text("That link has been used")).to_be_visible()
    page.get_by_role("link", name="Jobs").click()
    expect(page.get_by_text("No jobs yet")).to_be_visible()
    kill(site.server_pid)
    expect(page.get_by_role("alert")).to_contain_text("Connection lost")
    site.submit("--name", "after", "true")
    expect(page.locator("tbody tr")).to_contain_text("after")
    expect(page.get_by_role("alert")).to_be_hidden()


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
