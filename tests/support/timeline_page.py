"""Drives the timeline page. A place is a lane's number, and an hour from 12 to 24 as `NOON` shows them."""

from playwright.sync_api import expect

NOON = "?span=12h&start=2040-01-01T06:30:00Z"
"""From noon to midnight in the browser's zone."""


def at(hour, day=1):
    """An hour of January 2040 in the browser's zone, as the server reads it."""
    return f"2040-01-{day:02}T{int(hour):02}:{round(hour % 1 * 60):02}+05:30"


def point(page, lane, hour):
    box = page.locator(".lane").nth(lane).bounding_box()
    return {"x": box["x"] + box["width"] * (hour - 12) / 12, "y": box["y"] + box["height"] / 2}


def drag(page, first, last):
    page.mouse.move(**point(page, *first))
    page.mouse.down()
    page.mouse.move(**point(page, *last), steps=3)
    page.mouse.up()


def swipe(page, *places):
    touch = page.context.new_cdp_session(page)
    for number, place in enumerate(places):
        kind = "touchMove" if number else "touchStart"
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [point(page, *place)]})
    touch.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})


def bars(page, kind="booking"):
    """The bars that have not ended, since a site that tests share has the past of earlier tests."""
    return page.locator(f".track [data-kind={kind}]:not([data-over])")


def press(page, name):
    page.get_by_role("dialog").get_by_role("button", name=name).click()


def submit(page):
    """Sends the form once it has been checked, and waits for it to close."""
    expect(page.locator(".answer strong")).to_have_text("Available")
    page.locator("dialog form .primary").click()
    expect(page.locator("dialog")).to_have_count(0)


def bookings(site):
    """The site's bookings, in the order in which they were made."""
    return sorted((one.info for one in site.client.bookings()), key=lambda booking: int(booking["id"]))


def places(site):
    """Each booking's hours in the browser's zone, and its GPUs."""

    def hour(text):
        return (int(text[11:13]) + int(text[14:16]) / 60 + 5.5) % 24

    return [(hour(one["start"]), hour(one["end"]), ",".join(one["devices"])) for one in bookings(site)]
