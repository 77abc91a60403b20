"""Whole lines are made of chunks that may end anywhere."""

from base64 import b64encode

import pytest

from dibs import InvalidError
from dibs.client import logs
from dibs.client.logs import LogView
from dibs.model import limits


def feed(view, task, data, stream="stdout", time=None, last=False):
    chunk = {
        "task": task,
        "stream": stream,
        "data": b64encode(data),
        "cursor": "0",
        "time": time,
        "last": last,
    }
    return view.feed(chunk)


def test_tasks_and_streams_that_are_followed_never_share_a_line():
    view = LogView(["1", "2"], True, {"label": True, "all": True})
    assert feed(view, "1.1", b"a\r\nb\xff") == b"1.1: a\n"
    assert feed(view, "2", b"c") + feed(view, "1.1", b"d\n\n", "stderr") == b"1.1: d\n1.1: \n"
    assert feed(view, "1.1", b"\n") + feed(view, "2", b"", last=True) == b"1.1: b\xff\n2: c\n"
    assert feed(view, "2", b"x" * limits.LOG_LINE_BYTES) == b""
    assert len(feed(view, "2", b"x")) == len("2: \n") + limits.LOG_LINE_BYTES + 1 and view.finish() == b""


def test_a_progress_bar_is_its_last_state_and_a_line_now_and_then_while_it_is_followed(monkeypatch):
    view = LogView(["1"], False, {"label": True})
    assert [feed(view, "1", part) for part in (b"\r1%", b"\r2%\r", b"\r3%", b"\n")] == [b""] * 3 + [
        b"1: 3%\n"
    ]
    view, now = LogView(["1"], True, {"label": True}), [100]
    monkeypatch.setattr(logs.time, "monotonic", lambda: now[0])
    assert feed(view, "1", b"\r1%") + feed(view, "1", b"\r2%") == b"1: 1%\n"
    now[0] += 5
    assert feed(view, "1", b"\r3%") + feed(view, "1", b"\nend\r") + view.finish() == b"1: 3%\n1: end\n"


def test_a_line_has_the_time_of_its_first_byte_if_that_is_known():
    view = LogView(["1"], False, {"timestamps": True})
    feed(view, "1", b"a", time="2027-03-01T12:00:01.000Z")
    first, second = feed(view, "1", b"b\nc\n", time="2027-03-01T12:00:02.500Z").splitlines()
    assert b":01.000" in first and first.endswith(b" ab") and b":02.500" in second
    assert feed(view, "1", b"d\n").split() == [b"-", b"d"]


@pytest.mark.parametrize("options", [{"stderr": True, "all": True}, {"tial": 3}])
def test_options_that_make_no_sense_are_refused(options):
    with pytest.raises(InvalidError):
        LogView(["1"], False, options)
