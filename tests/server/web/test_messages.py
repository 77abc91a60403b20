"""The pages put the server's messages into their own words, which name no flags."""

import ast
import re
from pathlib import Path

import pytest

import dibs

SHOWN_IN_PAGES = (
    *("core/**/*.py", "server/claims/booking_*.py", "server/peers/outbound/booking_requests.py"),
    *("server/jobs/control.py", "server/jobs/retry.py", "server/admin/quota_*.py"),
)
WORDINGS = [
    ("it needs 4 GPUs", "use --nodes 2 --gpu 2, or --wait-for-worker to queue it", "It needs 4 GPUs."),
    ("it is too much", "ask for less, or use --preemptible or --time 1h", "It is too much. Ask for less."),
    (
        "job 5 depends on job 4",
        "dibs retry 4 revives both",
        "Job 5 depends on job 4. Retry job 4, which revives both.",
    ),
    (
        "it waits",
        "It would start now after: dibs update 3 --time 1h",
        "It waits. It would start now with a time limit of 1h.",
    ),
    ("--until: '--at' is no time", "dibs book ls shows what is booked", "End: '--at' is no time."),
    ("job 3 was held by olga: you gave --gpu 8", None, "Job 3 was held by olga: you gave --gpu 8."),
    ("dibs starts no job at boot", "did you mean 'x'?", "dibs starts no job at boot. Did you mean 'x'?"),
    ("Its job is at its --max-running of 1.", None, "Its job is at its limit of 1 task at a time."),
    ("Its job is at its --max-running of 10.", None, "Its job is at its limit of 10 tasks at once."),
    (
        "it has opened",
        "change its end with dibs book resize, or cancel it",
        "It has opened. Change its end, or cancel it.",
    ),
    (
        "it ends before the --at of job 5, which would never run; dibs update 5 --at TIME changes that",
        None,
        "It ends before the start time of job 5, which would never run.",
    ),
]


@pytest.fixture
def worded(lab, new_page):
    """Gives what the pages show for each pair of a message and a hint."""
    page = new_page()
    page.goto(lab.url)
    script = """async (cases) => {
        const { problem } = await import("/ui/words.js");
        return cases.map(([message, hint]) => problem({ status: 400, message, hint }));
    }"""
    return lambda cases: page.evaluate(script, [list(case) for case in cases])


def messages(path):
    """Yields the text of each error and each reason for a wait in a module, with 2 for every value."""
    for call in ast.walk(ast.parse(path.read_text())):
        name = ast.unparse(call.func) if isinstance(call, ast.Call) else ""
        for text in (
            call.args[:1] if name.endswith("Error") else call.args[:2] if name.endswith("why.add") else ()
        ):
            parts = text.values if isinstance(text, ast.JoinedStr) else [text]
            yield "".join(str(part.value) if isinstance(part, ast.Constant) else "2" for part in parts)


def test_the_servers_messages_lose_their_flags_and_users_text_keeps_them(worded):
    assert worded(WORDINGS) == [expected for *_, expected in WORDINGS]
    paths = [path for pattern in SHOWN_IN_PAGES for path in Path(dibs.__file__).parent.glob(pattern)]
    flagged = [(text, None) for path in paths for text in messages(path) if "--" in text]
    assert flagged and [text for text in worded(flagged) if re.search("--[a-z]", text)] == []


@pytest.mark.soak
def test_durations_are_rounded_to_two_units_or_exact_and_another_year_is_named(lab, new_page):
    page = new_page()
    page.goto(lab.url)
    shown = page.evaluate(
        """async () => {
            const { duration, exactDuration, when } = await import("/ui/words.js");
            const lengths = [0, 1500, 86_461_000, 93_600_000];
            return [lengths.map(duration), lengths.map(exactDuration), when("2001-02-03T04:05:06Z")];
        }"""
    )
    assert shown[:2] == [["0ms", "2s", "1d", "1d 2h"], ["0s", "1.5s", "1d 1m 1s", "1d 2h"]]
    assert shown[2].endswith("3 Feb 2001, 09:35")
