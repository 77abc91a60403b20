import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from dibs.model import limits
from dibs.model.jobs.spec import JobSpec


@pytest.fixture
def http(shared):
    with shared.http() as client:
        yield client


def test_a_job_can_be_run_over_plain_http(http):
    job = http.post("/v1/jobs", json={"command": ["echo", "hi"]})
    assert job.status_code == 201
    *_, last, end = http.post("/v1/jobs/watch", json={"ids": [job.json()["id"]]}).text.splitlines()
    assert (json.loads(last)["state"], json.loads(end)) == ("succeeded", {"end": True})
    assert json.loads(http.get(f"/v1/jobs/{job.json()['id']}/logs").text.splitlines()[0])["data"] == "aGkK"


def test_the_openapi_document_describes_the_routes(http):
    document = http.get("/v1/openapi.json").json()
    assert {"/healthz", "/v1/jobs", "/v1/jobs/{id}/logs", "/v1/workers"} <= document["paths"].keys()
    assert "gpu_mem" in document["components"]["schemas"]["JobSpec"]["properties"]
    assert http.get("/healthz").json() == {"status": "ok"}


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b"", "no body"),
        (b"{", "truncated"),
        (b"[]", "expected a table"),
        (b"{}", "command is missing"),
        (b'{"command": "ls"}', "command: expected a list, not text"),
        (b'{"command": []}', "empty"),
        (b'{"command": ["a\\u0000b"]}', "NUL"),
        (b'{"command": ["\xff"]}', ""),
        (b'{"command": ["\\ud800"]}', ""),
        (b'{"command": ["ls"], "memry": "1G"}', "memry"),
        (b'{"command": ["ls"], "cpu": 1e999}', ""),
        (b'{"command": ["ls"], "priority": 99999999999999999999999}', "priority"),
        (b'{"command": ["ls"], "each_row": [["a"], ["1", "2"]]}', "row 1 has 2 cells"),
        pytest.param(b'{"command": ' + b"[" * 100_000, "", id="nested"),
    ],
)
def test_a_bad_body_gets_a_400_and_stores_nothing(http, body, words):
    before = http.get("/v1/jobs?all=true").json()
    answer = http.post("/v1/jobs", content=body, headers={"content-type": "application/json"})
    assert answer.status_code == 400 and words in answer.json()["message"]
    assert http.get("/v1/jobs?all=true").json() == before


@pytest.mark.parametrize(
    "path",
    [
        *("/v1/jobs/x", "/v1/jobs/" + "9" * 40, "/v1/jobs/999999", "/v1/jobs?state=odd", "/v1/nothing"),
        *("/v1/jobs?cursor=-1", "/v1/jobs?cursor=" + "9" * 40, "/v1/history?cursor=x", "/v1/jobs/%00/logs"),
    ],
)
def test_a_bad_path_or_query_gets_a_4xx(http, path):
    answer = http.get(path)
    assert answer.status_code in (400, 404) and answer.json()["message"]


def test_an_oversized_request_is_refused(http):
    blocks = (b" " * 2**20 for _ in range(limits.REQUEST_BYTES // 2**20 + 1))
    assert http.post("/v1/jobs", content=blocks).status_code == 413


WORDS = [
    "1",
    "0",
    "-1",
    "1h",
    "2G",
    "1..2",
    "all",
    "1-3",
    "USR1@1s",
    "* * * * *",
    "UTC",
    "../..",
    "9" * 30,
    "{}",
]
SCALARS = (
    st.none() | st.booleans() | st.integers() | st.text(max_size=8) | st.sampled_from(WORDS) | st.just(0.5)
)
VALUES = SCALARS | st.lists(SCALARS, max_size=2) | st.dictionaries(st.text(max_size=3), SCALARS, max_size=2)


@settings(max_examples=400, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.dictionaries(st.sampled_from(JobSpec.__struct_fields__), VALUES, min_size=1, max_size=3))
def test_no_spec_makes_the_server_fail(http, fields):
    answer = http.post("/v1/jobs", json={"command": ["true"], **fields, "hold": True})
    assert answer.status_code in (201, 400, 404)
