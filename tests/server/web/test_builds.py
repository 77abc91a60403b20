"""A build's actions on the pages, in real Chromium."""

import pytest
from playwright.sync_api import expect

from tests.support.actions import await_running, response_of, start, upload_action
from tests.support.browser import check_accessible
from tests.support.remote_execution import BuildClient


@pytest.mark.soak
def test_a_build_is_one_line_that_leads_to_its_actions(cold, link_of, new_page):
    client = BuildClient.of(cold.start("--cpu", "2", "--remote-execution", "127.0.0.1:0"))
    metadata = {"tool_invocation_id": "<b>&1", "action_mnemonic": "Compile", "target_id": "//lib"}
    _, job = await_running(stream := start(client, upload_action(client, "sleep 60"), metadata))
    cold.sh("true", name="plain")
    (page := new_page()).goto(link_of(cold))
    page.get_by_role("navigation").get_by_role("link", name="Jobs").click()
    rows = page.locator("tbody tr")
    expect(page.get_by_text("has a build with 1 action (1 running)")).to_be_visible()
    expect(rows).to_contain_text(["plain"])
    expect(rows).to_have_count(1)
    check_accessible(page)
    page.get_by_role("button", name="Show its actions").click()
    page.get_by_role("link", name="Compile //lib").click()
    page.get_by_role("link", name="<b>&1").click()
    expect(page.get_by_text("The actions of build <b>&1")).to_be_visible()
    page.get_by_role("button", name=f"Cancel job {job}").click()
    page.get_by_role("dialog").get_by_role("button", name="Cancel the job", exact=True).click()
    response_of(stream, "FAILED_PRECONDITION")
    page.get_by_role("button", name="Show other jobs").click()
    expect(rows).to_contain_text(["plain"])
