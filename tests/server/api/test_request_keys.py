"""A change with a `request_key` is made at most once."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from dibs.model import limits


@pytest.fixture
def submit(shared):
    def submit(key, command=("true",), **query):
        body = {"command": command, "hold": True}
        return http.post("/v1/jobs", params={"request_key": key, **query}, json=body)

    with shared.http() as http:
        yield submit


def test_repeats_get_the_first_answer_even_while_it_is_awaited(shared, submit):
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(submit, ["same"] * 8))
    assert {(one.status_code, one.text) for one in answers} == {(201, answers[0].text)}
    assert "earlier form" in submit("same", ["false"]).json()["message"]
    assert len(shared.client.jobs()) == 1


def test_a_refusal_does_not_use_up_its_key(submit):
    refused = submit("again", [])
    assert refused.status_code == 400
    assert submit("again", epoch=refused.headers["dibs-epoch"]).status_code == 201


def test_a_repeat_from_another_epoch_is_not_carried_out(shared, submit):
    first = submit("known")
    repeat = partial(submit, epoch=int(first.headers["dibs-epoch"]) - 1)
    assert repeat("known").text == first.text
    assert repeat("unknown").json()["code"] == "outcome-unknown"
    assert len(shared.client.jobs()) == 1


def test_keys_and_their_requests_have_limits(shared, submit):
    for refused in (submit(""), submit("k" * 257), submit("large", ["x" * limits.KEYED_BYTES])):
        assert refused.status_code == 400
    assert shared.client.jobs() == []
