"""A step that is modelled on an earlier one is the job that it would be by itself."""

import pytest

from dibs import InvalidError
from dibs.client.http import requests

KINDS = [
    {},
    {"cpu": 0.5, "time": "1h", "env": {"A": "b"}, "cwd": "/tmp", "log_file": "log"},
    {"shell": True, "priority": -1},
    {"hold": True},
    {"array": "1-2"},
    {"output": ["out.log"]},
]
OWN = [{}, {"name": "mine"}, {}, {"key": "k"}, {"after_any": ["first"]}, {}]


def test_steps_are_stored_and_shown_as_if_they_were_alone(shared):
    call, steps = shared.client._connection.call, {"first": {"command": ["true"], "hold": True}}
    for k, kind in enumerate(KINDS):
        for n, own in enumerate(OWN):
            own = own | {"key": f"similar-{k}"} if "key" in own else own
            waits = {"require": ["never=here"], "wait_for_worker": True}
            steps[f"s{k}-{n}"] = {"command": ["echo", f"{k} {n}"], **waits, **kind, **own}
    jobs = call(requests.submit_workflow({"steps": steps}))["jobs"]
    ids = [job["id"] for job in jobs.values()]
    assert call(requests.describe(ids)) == list(jobs.values())
    for step, spec in steps.items():
        after = {"after_any": [ids[0]]} if "after_any" in spec else {}
        alone = call(requests.submit_workflow({"steps": {step: spec | after | {"key": None}}}))["jobs"][step]
        ids.append(alone["id"])
        stored, expected = (call(requests.original(one["id"])) for one in (jobs[step], alone))
        assert stored["spec"] | {"copy_of": None} == expected["spec"] | {"copy_of": None}
    shared.client.cancel(ids)


@pytest.mark.parametrize(
    ("own", "message"),
    [
        ({"command": [" "]}, "the command is empty"),
        ({"command": ["a\0"]}, "the command: a value holds a NUL"),
        ({"name": "a\n"}, "--name: .* control character"),
        ({"key": ""}, "--key: must have 1 to"),
        ({"after": ["c"]}, "--after: there is no step 'c'"),
    ],
)
def test_what_is_a_steps_own_is_still_checked(shared, own, message):
    steps = {"a": {"command": ["true"]}, "b": {"command": ["true"]} | own}
    with pytest.raises(InvalidError, match=f"step 'b': {message}"):
        shared.client._connection.call(requests.submit_workflow({"steps": steps}))


def test_a_compact_answer_is_small_and_the_client_makes_the_whole_of_it(shared):
    waits = {"require": ["never=here"], "wait_for_worker": True}
    steps = {f"s{n}": {"command": ["echo", str(n)], "priority": -(n % 2), **waits} for n in range(60)}
    steps["s40"]["hold"] = True
    call, request = shared.client._connection.call, requests.submit_workflow({"steps": steps})
    jobs = call(request)["jobs"]
    assert list(jobs) == list(steps) and jobs["s57"]["needs"] is not jobs["s59"]["needs"]
    assert call(requests.describe(job["id"] for job in jobs.values())) == list(jobs.values())
    compact = call(request._replace(expand=None))
    assert list(compact["jobs"]) == [*list(steps)[:10], "s40"] and len(compact["similar"]) == 49
    whole = shared.http().post("/v1/workflows", json={"steps": steps}).json()
    assert list(whole) == ["jobs", "notes"] and list(whole["jobs"]) == list(steps)
    shared.client.cancel(
        [
            job["id"]
            for some in (jobs, whole["jobs"], compact["jobs"], compact["similar"])
            for job in some.values()
        ]
    )
