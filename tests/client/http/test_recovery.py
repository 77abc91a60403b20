from types import SimpleNamespace

import pytest

from dibs.client.http import requests
from dibs.client.http.recovery import Failover, ResumableStream, StandbyError
from dibs.model.errors import UnreachableError

BROKEN, STANDBY = UnreachableError("broken"), StandbyError("standing by")


def site(has_standbys):
    return SimpleNamespace(has_standbys=has_standbys)


@pytest.mark.parametrize(
    ("sent", "remote", "error", "retries"),
    [
        (requests.show("1"), None, BROKEN, 0),
        (requests.show("1"), site(False), BROKEN, 0),
        (requests.show("1"), site(True), BROKEN, 3),
        (requests.submit({}), site(True), BROKEN, 3),
        (requests.act("cancel", ["1"]), site(True), BROKEN, 3),
        (requests.act("requeue", ["1"]), site(True), BROKEN, 0),
        (requests.act("requeue", ["1"]), site(True), STANDBY, 3),
        (requests.upload_file("digest", 1, [b"x"]), site(True), STANDBY, 0),
    ],
)
def test_a_request_is_sent_again_only_to_standbys_and_where_that_is_harmless(sent, remote, error, retries):
    failover = Failover(sent, remote)
    assert [failover.should_retry(error) for _ in range(5)] == [True] * retries + [False] * (5 - retries)


def test_a_submission_that_may_be_repeated_gets_a_key_unless_it_has_one():
    workflow = requests.submit_workflow({"steps": {"a": {}, "b": {"key": "mine"}}})
    steps = Failover(workflow, site(True)).request.body["steps"]
    assert steps["a"]["key"].startswith("once-") and steps["b"]["key"] == "mine"
    assert Failover(workflow, site(False)).request == workflow


def test_standbys_that_a_refusal_names_are_tried():
    failover = Failover(requests.act("requeue", ["1"]), remote := site(False))
    remote.has_standbys = True
    assert failover.should_retry(STANDBY)


def test_a_stream_resumes_after_its_last_whole_line():
    stream = ResumableStream(None, None)
    lines = [b'{"cursor": "a"}\n', b"\n", b'{"cursor": "b"']
    assert list(map(stream.read, lines)) == [{"cursor": "a"}, None, None]
    assert stream.resumed(requests.logs("1", "stdout", True, None)).url().endswith("&cursor=a")
    assert stream.read(b'{"end":true}\n') is None and stream.ended
