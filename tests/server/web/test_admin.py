"""The pages of groups and quotas, and of events."""

import pytest
from playwright.sync_api import expect

from tests.support.browser import PHONE, check_accessible, lose_answers


@pytest.fixture
def api(lab):
    """The API as the site's owner, who is a second admin. What a test has set is removed afterwards."""
    with lab.leader.http() as http:
        yield http
        for group in http.get("/v1/groups").json():
            http.delete(f"/v1/groups/{group['name']}")
        for quota in http.get("/v1/quotas").json():
            http.delete("/v1/default-quota" if quota["user"] == "*" else f"/v1/quotas/{quota['user']}")


def field(page, title, label):
    return page.get_by_role("group", name=title).get_by_label(label, exact=True)


def save(page, text, where="status"):
    page.get_by_role("button", name="Save").click()
    expect((page if where == "status" else page.get_by_role("dialog")).get_by_role(where)).to_contain_text(
        text
    )


@pytest.mark.soak
def test_a_group_is_made_by_keyboard_and_two_admins_edits_are_both_kept(lab, visit, api):
    page = visit(lab.admin, "quotas")
    page.get_by_role("button", name="New group").press("Enter")
    for text in ("vision", "ada, Bob Smith", "1", ""):
        page.keyboard.type(text)
        page.keyboard.press("Tab")
    page.keyboard.type("4\n")
    alert = page.get_by_role("dialog").get_by_role("alert")
    expect(alert).to_contain_text("Members: 'Bob Smith' cannot be used")
    expect(page.get_by_label("Members")).to_be_focused()
    page.keyboard.press("Control+a")
    page.keyboard.type("ada\nbob")
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(alert).to_contain_text("Guarantee, Memory: the size 4 has no unit. Write 4MiB or 4GiB.")
    check_accessible(page)
    page.keyboard.press("Control+a")
    page.keyboard.type("1.5GB\n")
    expect(page.get_by_role("status")).to_have_text("Saved group vision.")
    assert api.get("/v1/groups").json()[0]["guarantee"] == {"gpu": 1, "mem": 1_500_000_000}

    page.get_by_role("button", name="Change group vision").click()
    expect(field(page, "Guarantee", "Memory")).to_have_value("1.5GB")
    api.patch("/v1/groups/vision", json={"members": ["bob", "olga"], "gpu": 2, "cpu": 3})
    page.get_by_label("Members").fill("ada, bob, adda")
    field(page, "Most at once", "CPUs").fill("4")
    field(page, "Guarantee", "Memory").fill("")
    save(page, "Not saved, because group vision has changed meanwhile", "alert")
    expect(alert).to_contain_text("Most at once, CPUs: now 3. Saving replaces that with yours.")
    assert api.get("/v1/groups").json()[0]["limits"] == {"cpu": 3, "gpu": 2}
    save(page, "Saved group vision. This site has never seen adda.")
    (group,) = api.get("/v1/groups").json()
    assert group["members"] == ["adda", "bob", "olga"]
    assert (group["limits"], group["guarantee"]) == ({"cpu": 4, "gpu": 2}, {"gpu": 1})

    page.get_by_role("button", name="Remove group vision").click()
    api.patch("/v1/groups/vision", json={"weight": 2})
    page.get_by_role("button", name="Remove it").click()
    expect(page.get_by_role("status")).to_contain_text("Nothing was removed")
    expect(page.get_by_role("row", name="vision")).to_contain_text("Weight: 2")
    page.get_by_role("button", name="Remove group vision").click()
    page.get_by_role("button", name="Remove it").click()
    expect(page.get_by_text("There are no groups.")).to_be_visible()


@pytest.mark.soak
def test_a_quota_keeps_zero_none_and_inherited_apart_and_a_member_only_reads(lab, visit, api):
    api.patch("/v1/default-quota", json={"gpu": 1, "cpu": 2, "max_time": "1d2h3m"})
    api.patch("/v1/quotas/ada", json={"cpu": "none"})
    page = visit(lab.admin, "quotas", color_scheme="dark", **PHONE)
    page.get_by_role("button", name="New quota").click()
    page.get_by_label("User", exact=True).fill("ada")
    field(page, "Most at once", "GPUs").fill("0")
    save(page, "the quota of ada exists already", "alert")
    expect(field(page, "Most at once", "CPUs")).to_have_value("none")
    expect(field(page, "Longest times", "Job's time limit")).to_have_value("")
    lose_answers(page, "**/v1/quotas/ada?*")
    save(page, "Saved the quota of ada.")
    assert api.get("/v1/quotas").json()[1]["own"] == {"cpu": "none", "gpu": "0"}
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    check_accessible(page)

    page = visit(lab.bob, "quotas")
    expect(page.get_by_role("row", name="ada")).to_contain_text("no GPUs")
    expect(page.get_by_role("row", name="Default")).to_contain_text("Jobs: 1d 2h 3m")
    assert page.locator("main").get_by_role("button").count() == 0


@pytest.mark.soak
def test_events_are_filtered_and_paged_and_a_member_sees_their_own(lab, visit, api):
    for weight in range(1, 56):
        api.patch("/v1/groups/paged", json={"weight": weight})
    job, reason = lab.ada.sh("true", hold=True), "<img src=x> --force"
    lab.admin.client.job(job).cancel(reason=reason)
    page = visit(lab.admin, "events")
    rows = page.locator("tbody tr")
    expect(rows.first).to_contain_text(f"olgajob.cancel{job.id}adaReason: {reason}")
    page.get_by_label("About").select_option("group")
    page.get_by_label("Subject").fill("paged")
    expect(rows.first).to_contain_text("weight=55")
    page.wait_for_url("**subject=paged")
    page.get_by_role("button", name="Older").press("Enter")
    expect(rows).to_have_count(5)
    check_accessible(page)
    page.get_by_role("button", name="Newer").press("Enter")
    expect(rows).to_have_count(50)
    page.get_by_label("Period").select_option("last-year")
    expect(page.get_by_text("No events match")).to_be_visible()

    page = visit(lab.ada, "events?user=bob", **PHONE)
    expect(page.locator("tbody tr").first.get_by_text(reason).first).to_be_visible()
    assert page.get_by_text("weight=55").count() == page.get_by_label("Done by or to").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") == 390


@pytest.mark.soak
def test_an_event_gives_a_bookings_gpus_and_its_times_in_the_readers_zone(lab, visit):
    booking = lab.ada.client.book(gpu=2, at="2040-01-01T14:00+05:30", length="1h", name="demo")
    page = visit(lab.ada, f"events?subject={booking.id}")
    expect(page.locator("td.detail")).to_have_text(
        "demo, 1 CPU, 2 GPUs, on atlas, GPUs 0,1, from 1 Jan 2040, 14:00:00 to 1 Jan 2040, 15:00:00"
    )
