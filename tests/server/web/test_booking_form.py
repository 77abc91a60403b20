"""Making, changing and cancelling bookings on the timeline, in real Chromium."""

import re
from datetime import UTC, datetime, timedelta

import pytest
from playwright.sync_api import expect

from dibs import LeaseLostError
from tests.support.browser import PHONE, check_accessible, lose_answers
from tests.support.live_site import kill, until
from tests.support.timeline_page import NOON, at, bars, bookings, drag, places, point, press, submit, swipe

NEW_BOOKING = re.compile(r"/v1/bookings\?request_key")


def test_what_is_dragged_over_is_booked_with_its_share_or_said_to_be_taken(lab, visit):
    rival = lab.bob.client.book(device=0, at=at(18), length="1h37m43s", name="demo")
    page = visit(lab.ada, NOON)
    answer = page.locator(".answer")
    drag(page, (1, 14.1), (1, 15.9))
    expect(answer).to_contain_text(
        re.compile(r"2040, 14:00 . 16:00 on atlas, GPU 1.It holds 1 GPU, 2 CPUs, \d")
    )
    assert len(bookings(lab.leader)) == 1
    submit(page)

    drag(page, (0, 18.4), (0, 19.6))
    expect(answer).to_contain_text(
        re.compile(rf"Takenbob's booking {rival.id} \(demo\) has it .* until .*19:38")
    )
    expect(page.get_by_role("button", name="Book", exact=True)).to_be_disabled()
    expect(answer.get_by_role("button").first).to_have_text("Use atlas, GPU 1 at that time")
    press(page, "Use the earliest slot")
    expect(page.get_by_role("button", name="Book", exact=True)).to_be_focused()
    submit(page)
    first, second = bookings(lab.leader)[1:]
    assert (first["user"], first["granted"]["cpu"], places(lab.leader)[1]) == ("ada", 2, (14, 16, "1"))
    assert (second["start"][11:19], second["end"][11:19], second["devices"]) == (
        "14:08:00",
        "15:08:00",
        ["0"],
    )


def test_ones_own_booking_is_dragged_by_its_edges_and_as_a_whole(lab, visit):
    booking = lab.ada.client.book(device=0, at=at(14), length="4h")
    page = visit(lab.ada, NOON)
    for first, last, place in (
        ((0, 17.95), (0, 16.05), (14, 16, "0")),
        ((0, 14.05), (0, 13), (13, 16, "0")),
        ((0, 14), (1, 19.05), (18, 21, "1")),
    ):
        ((start, end, _),) = places(lab.leader)
        expect(bars(page)).to_contain_text(re.compile(f"{start:.0f}:00 . {end:.0f}:00"))
        drag(page, first, last)
        submit(page)
        assert places(lab.leader) == [place]
    expect(page.locator("#toast")).to_contain_text(f"Changed booking {booking.id}: atlas, GPU 1")


@pytest.mark.soak
def test_a_drag_that_rests_at_an_edge_scrolls_the_timeline(lab, visit):
    page = visit(lab.ada, NOON)

    def hold(first, edge, until_said):
        page.mouse.move(**point(page, *first))
        page.mouse.down()
        page.mouse.move(**point(page, *edge), steps=3)
        expect(page.locator(".announcement")).to_contain_text(re.compile(until_said))
        page.mouse.up()
        submit(page)
        return bookings(lab.leader)[-1]

    expect(page.locator(".track").first).to_be_visible()
    made = hold((0, 22), (0, 24.1), r"\((?:[4-9]|\d\d)h")
    assert made["start"].startswith("2040-01-01T16:30") and made["end"] >= "2040-01-01T20:30"
    page.goto(f"{lab.url}/#/{NOON}")
    page.reload()
    expect(bars(page)).to_be_visible()
    moved = hold((0, 23), (0, 11.9), r"2040, 0\d:00 . ")
    assert moved["id"] == made["id"] and moved["start"] < "2040-01-01T04:30"


@pytest.mark.soak
def test_a_finger_books_resizes_and_moves_on_a_phone(lab, visit):
    page = visit(lab.ada, NOON, **PHONE)
    for path, place, label in (
        (((0, 14), (0, 15), (0, 18)), (14, 18, "0"), "18:00"),
        (((0, 17.8), (0, 19), (0, 19.8)), (14, 20, "0"), "20:00"),
        (((0, 17), (0, 18), (1, 19)), (16, 22, "1"), "22:00"),
    ):
        swipe(page, *path)
        expect(page.locator(".answer strong")).to_have_text("Available")
        assert page.locator("dialog").evaluate("box => box.scrollWidth - box.clientWidth") == 0
        submit(page)
        assert places(lab.leader) == [place]
        expect(bars(page)).to_contain_text(label)


def test_the_keyboard_alone_books_finds_and_edits(lab, visit):
    page = visit(lab.bob, NOON)

    def keys(*names):
        for name in names:
            page.keyboard.press(name)

    def tab_to(target):
        for _ in range(40):
            if target.evaluate("one => one === document.activeElement"):
                return
            keys("Tab")
        pytest.fail(f"Tab never reaches {target}")

    expect(page.locator(".track").first).to_be_visible()
    tab_to(page.get_by_role("application"))
    keys("ArrowDown", *["ArrowRight"] * 4, *["Shift+ArrowRight"] * 3, "Enter")
    expect(page.locator(".answer strong")).to_have_text("Available")
    keys("Tab", "m", "y", "Enter")
    expect(bars(page)).to_be_visible()
    keys("[", "Enter")
    expect(page.locator(".announcement")).to_contain_text(
        re.compile(r"GPU 1, .*13:00: my · Booking \d+ · bob")
    )
    expect(page.get_by_role("dialog", name="my")).to_contain_text("13:00 – 14:00")  # noqa: RUF001
    tab_to(page.get_by_role("button", name="Edit"))
    keys("Enter")
    expect(page.locator(".answer")).to_have_text("Nothing has been changed")
    tab_to(page.get_by_label("GPU 0", exact=True))
    keys("Space")
    tab_to(page.get_by_label("For", exact=True))
    page.keyboard.type("2.5h")
    expect(page.locator(".answer")).to_contain_text("15:30 on atlas, GPUs")
    keys("Enter")
    expect(page.get_by_role("application")).to_be_focused()
    assert places(lab.leader) in ([(13, 15.5, "0,1")], [(13, 15.5, "1,0")])


@pytest.mark.soak
def test_a_series_is_made_listed_edited_and_cancelled(lab, visit):
    page = visit(lab.ada, NOON)
    drag(page, (0, 14), (0, 16))
    page.get_by_label("Repeat").select_option("Every day")
    page.get_by_label("Last day").fill("2040-01-04")
    expect(page.locator(".answer")).to_contain_text(re.compile("4 bookings, the last on Wed,? 4 Jan 2040"))
    check_accessible(page)
    submit(page)
    expect(bars(page)).to_contain_text("↻")

    page.get_by_role("button", name="Now").click()
    page.get_by_role("button", name="My bookings").click()
    press(page, "Repeats 3 more times")
    check_accessible(page)
    press(page, re.compile("2 Jan 2040"))
    expect(page.get_by_role("dialog")).to_contain_text("which repeats")
    expect(page.get_by_label("Go to a date")).to_have_value("2040-01-02")
    check_accessible(page)
    press(page, "Edit")
    page.get_by_label("Until").fill("2040-01-02T17:00")
    page.get_by_label("Name").fill("class")
    page.get_by_label("Also change the later bookings").check()
    submit(page)
    assert places(lab.leader) == [(14, 16, "0"), *[(14, 17, "0")] * 3]
    assert [one["name"] for one in bookings(lab.leader)] == [None, *["class"] * 3]

    job = lab.ada.sh("true", name="homework", booking=bookings(lab.leader)[3]["id"])
    bars(page).click()
    press(page, "Cancel this and later ones")
    expect(page.get_by_role("dialog")).to_contain_text(f"This ends 1 job: {job.id} homework (queued)")
    press(page, "Cancel 3 bookings")
    expect(page.locator("#toast")).to_contain_text("and 2 later ones")
    assert places(lab.leader) == [(14, 16, "0")]


@pytest.mark.soak
def test_a_booking_from_now_keeps_its_end_takes_two_jobs_and_names_them_when_cancelled(lab, visit):
    page = visit(lab.ada, "?span=7d")
    start = datetime.now(UTC) - timedelta(days=7 / 4)
    noon = (datetime.now(UTC) + timedelta(days=1)).replace(hour=6, minute=30, second=0, microsecond=0)
    drag(page, (0, 15), (1, 12 + 12 * (noon - start) / timedelta(days=7)))
    submit(page)
    (booking,) = bookings(lab.leader)
    assert (datetime.fromisoformat(booking["end"]), booking["state"]) == (noon, "active")
    jobs = [lab.ada.sh("sleep 60", gpu=1, mem="64MiB", booking=booking["id"], name=name) for name in "abc"]
    until(lambda: [job.refresh().state for job in jobs] == ["running", "running", "queued"])

    drag(page, (0, 15.5), (0, 18))
    expect(page.locator("#toast")).to_contain_text("has opened, so it cannot move")
    bars(page).click()
    press(page, "Edit")
    expect(page.get_by_label("From")).to_be_disabled()
    page.get_by_label("GPUs", exact=True).fill("1")
    expect(page.locator(".answer")).to_contain_text("would be too small for job")
    press(page, "Close")
    bars(page).click()
    lab.ada.client.booking(booking["id"]).extend("1h")
    expect(page.get_by_role("dialog")).to_contain_text("13:00")
    press(page, "Cancel the booking")
    expect(page.get_by_role("dialog")).to_contain_text(
        re.compile(r"ends 3 jobs: .*a \(running\).*c \(queued\)")
    )
    press(page, "Cancel the booking")
    expect(page.locator("#toast")).to_have_text(f"Cancelled booking {booking['id']}.")


@pytest.mark.soak
def test_bad_fields_are_named_in_the_words_of_the_form(lab, visit):
    page = visit(lab.ada, timezone_id="Europe/London")
    for label, value, said in (
        ("From", "", "Give a start."),
        ("From", "2020-01-01T10:00", "The start has passed."),
        ("From", "2040-03-25T01:30", "The clocks skip that time."),
        ("Until", "", "Give an end."),
        ("Until", "2020-01-01T10:00", "The end must be after the start."),
        ("For", "soon", "Write the length as"),
        ("For", "99999999999w", "The end is too far away."),
        ("Memory", "8", "Memory: the size 8 has no unit."),
        ("GPUs", "99", "No worker can hold this booking"),
        ("CPUs", "-1", "CPUs: "),
    ):
        page.get_by_role("button", name="Book…").click()
        page.get_by_label(label, exact=True).fill(value)
        expect(page.locator(".answer")).to_contain_text(said)
        expect(page.locator(".answer")).not_to_contain_text(re.compile("--|dibs "))
        page.keyboard.press("Enter")
        press(page, "Close")
    assert bookings(lab.leader) == []


@pytest.mark.soak
def test_an_open_form_follows_the_clock_and_the_other_bookings(lab, visit):
    page = visit(lab.ada, NOON)
    drag(page, (0, 14), (0, 16))
    expect(page.locator(".answer strong")).to_have_text("Available")
    lab.bob.client.book(device=0, at=at(15), length="2h")
    expect(page.locator(".answer strong")).to_have_text("Taken")
    press(page, "Use atlas, GPU 1 at that time")
    submit(page)
    assert places(lab.leader)[1] == (14, 16, "1")

    page.get_by_role("button", name="Book…").click()
    opened_at = page.get_by_label("From").input_value()
    expect(page.get_by_label("From")).not_to_have_value(opened_at, timeout=90_000)
    expect(page.locator(".answer strong")).to_have_text("Available")


@pytest.mark.soak
@pytest.mark.parametrize(("lost", "can_list"), [(1, True), (4, True), (4, False)])
def test_lost_answers_and_double_clicks_make_one_booking(lab, visit, lost, can_list):
    page = visit(lab.ada, NOON)
    page.route("**/bookings/check", lambda route: route.abort(), times=1)
    drag(page, (2, 14), (2, 16))
    expect(page.locator(".answer")).to_contain_text("The server does not answer")
    expect(page.locator(".answer strong")).to_have_text("Available")
    if not can_list:
        page.route("**/bookings?user=*", lambda route: route.abort())
    lose_answers(page, NEW_BOOKING, lost)
    page.get_by_role("button", name="Book", exact=True).dblclick()
    page.keyboard.type("typed meanwhile")
    if not can_list:
        expect(page.get_by_label("Name")).to_be_disabled()
        press(page, "Try again")
    expect(page.locator("#toast")).to_contain_text("Made booking")
    assert places(lab.leader) == [(14, 16, "")]


@pytest.mark.soak
def test_a_booking_is_dragged_to_another_worker_and_only_by_its_owner(lab, visit):
    second = lab.worker("bravo", "--gpu-ids", "4,5,6", "--shared", "--no-isolation", cpu=3)
    lab.ada.client.book(device="0,1", require="name=atlas", at=at(14), length="2h")
    page = visit(lab.ada, NOON)
    drag(page, (0, 15), (5, 15))
    submit(page)
    assert (places(lab.leader), bookings(lab.leader)[0]["workers"]) == ([(14, 16, "5,6")], ["bravo"])
    page = visit(lab.admin, NOON)
    drag(page, (4, 15), (4, 17))
    expect(page.get_by_role("dialog", name="Book", exact=True)).to_contain_text("Takenada's booking")
    second.dibs("worker", "stop")
    lab.leader.dibs("worker", "remove", "bravo", "--force")


@pytest.mark.soak
def test_a_booking_at_a_peer_is_dragged_there_and_goes_whole_only_if_asked(lab, fleet, visit):
    other = fleet.server(
        "--name", "far", "--cpu", "2", "--gpu-ids", "7", "--shared", "--no-isolation", worker=True
    )
    lab.leader.dibs("peer", "add", "far", "--join", fleet.token("peer"))
    start = datetime.now(UTC).replace(minute=30, second=0, microsecond=0) + timedelta(hours=3)
    lab.ada.client.book(site=["far", "lab"], gpu=1, at=start, length="4h", name="away")
    page = visit(lab.ada, f"?span=12h&start={start - timedelta(hours=1):%Y-%m-%dT%H:%MZ}")
    track = page.get_by_role("group", name=f"far/{other.client.workers()[0]['name']}")
    expect(track).to_contain_text(re.compile("peerGPU 7.*adaaway"))
    page.get_by_role("link", name="Peers").click()
    expect(page.locator("tbody tr")).to_contain_text("farreachable")

    page.go_back()
    drag(page, (3, 15), (3, 16))
    expect(page.locator(".answer strong")).to_have_text("Not known until you save")
    press(page, "Save")
    expect(page.locator("#toast")).to_contain_text("Changed booking")
    assert {datetime.fromisoformat(one["start"]) - start for one in bookings(lab.leader)} == {
        timedelta(hours=1)
    }
    drag(page, (3, 20), (3, 22))
    expect(page.locator(".answer")).to_contain_text(re.compile("on far/.*GPU 7.It holds 1 GPU, 2 CPUs"))
    submit(page)

    page.get_by_role("group", name="atlas").locator("[data-kind=booking]").click()
    press(page, "Cancel the booking")
    expect(page.get_by_role("dialog")).to_contain_text(
        re.compile("This booking holds capacity at (far, lab|lab, far)")
    )
    assert [one["state"] for one in bookings(lab.leader)] == ["confirmed"] * 3
    kill(other.server_pid)
    press(page, "Cancel all of it")
    expect(page.locator("#toast")).to_contain_text(
        re.compile("Cancelling booking.*has not been notified yet")
    )
    lab.leader.dibs("peer", "remove", "far", "--force")


@pytest.mark.soak
def test_a_lease_at_a_peer_is_drawn_on_the_peers_track_and_released_there(lab, fleet, visit):
    other = fleet.server(
        "--name", "far", "--cpu", "2", "--gpu-ids", "7", "--shared", "--no-isolation", worker=True
    )
    lab.leader.dibs("peer", "add", "far", "--join", fleet.token("peer"))
    lease = lab.ada.json("lease", "take", "--site", "far", "--gpu", "1", "--ttl", "1h", "--name", "away")
    page = visit(lab.ada)
    track = page.get_by_role("group", name=lease["worker"])
    expect(track).to_contain_text(re.compile("peerGPU 7.*adaaway"))
    track.locator("[data-kind=lease]").click()
    expect(page.get_by_role("dialog")).to_contain_text(lease["worker"])
    press(page, "Release the lease")
    expect(page.get_by_role("dialog")).to_contain_text(f"Release lease {lease['id']}?")
    press(page, "Release the lease")
    expect(page.locator("#toast")).to_contain_text(f"Released lease {lease['id']}.")
    assert other.json("lease", "ls") == []
    lab.leader.dibs("peer", "remove", "far")


@pytest.mark.soak
def test_leases_are_released_and_downtime_is_edited_and_a_late_cancel_says_so(lab, visit):
    page = visit(lab.admin, "?span=12h")
    with pytest.raises(LeaseLostError, match="released"), lab.ada.client.lease(gpu=1) as lease:
        job = lease.submit(["sleep", "60"], name="inside")
        until(lambda: job.refresh().state == "running")
        bars(page, "lease").click()
        press(page, "Release the lease")
        expect(page.get_by_role("dialog")).to_contain_text(f"This ends 1 job: {job.id} inside (running)")
        press(page, "Release the lease")
        expect(page.locator("#toast")).to_have_text(f"Released lease {lease.id}.")

    downtime = lab.admin.client.book(downtime="atlas", at=at(14), length="1h")
    page.goto(f"{lab.url}/#/{NOON}")
    bars(page, "downtime").click()
    press(page, "Edit")
    page.get_by_label("For", exact=True).fill("3h")
    submit(page)
    assert places(lab.leader)[0][:2] == (14, 17)

    downtime.cancel()
    brief = lab.ada.client.book(length="1h")
    page.get_by_role("button", name="My bookings").click()
    expect(page.get_by_role("dialog")).to_contain_text("You have no bookings")
    press(page, "Close")
    page.get_by_role("button", name="Now").click()
    bars(page).click()
    press(page, "Cancel the booking")
    expect(page.get_by_role("dialog", name=f"Cancel booking {brief.id}?")).to_be_visible()
    brief.resize(until="+1s")
    until(lambda: brief.refresh().state == "ended")
    press(page, "Cancel the booking")
    expect(page.locator("#toast")).to_have_text("The booking had already ended.")


@pytest.mark.soak
def test_the_form_names_a_job_that_would_give_way(lab, visit):
    job = lab.bob.sh("sleep 60", device=0, preemptible=True)
    page = visit(lab.ada, NOON)
    expect(bars(page, "run")).to_be_visible()
    drag(page, (0, 14), (0, 16))
    expect(page.locator(".answer")).to_contain_text(re.compile(rf"Available.*Job {job.id} \(bob\) gives way"))
