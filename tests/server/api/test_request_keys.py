"""A change with a `request_key` is made at most once."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest

from dibs.model import limits
from tests.support.live_site import gate, until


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


def test_no_token_gets_the_answer_to_another_or_uses_up_its_key(fleet, tmp_path):
    fleet.server("--cpu", "2", worker=True)
    admin, namesake, other = (
        fleet.https(fleet.token(*who)) for who in (("admin", "ada"), ("user", "ada"), ("user", "bob"))
    )
    query, body = {"request_key": "same"}, {"role": "user", "user": "cy"}
    assert admin.post("/v1/tokens", params=query, json=body).status_code == 201
    for member in (namesake, other):
        assert member.post("/v1/tokens", params=query, json=body).status_code == 403

    script = f'echo "$DIBS_JOB_TOKEN" > $DIBS_JOB_ID.$DIBS_ATTEMPT; [ $DIBS_ATTEMPT = 2 ] || {gate("never")}'
    for job in [fleet.leader.sh(script, cwd=tmp_path) for _ in range(2)]:
        path = Path(tmp_path, f"{job.id}.1")
        token = until(lambda path=path: path.exists() and path.read_text().strip())
        assert fleet.https(token).post("/v1/self/requeue", params=query).json() == {"count": 1}
        assert len(job.wait(20).info["attempts"]) == 2
