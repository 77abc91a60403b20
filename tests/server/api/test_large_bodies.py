"""A large body that is decoded in pieces gives what it would give whole."""

import asyncio
import gc
import json
import random

import pytest
from msgspec import DecodeError

from dibs.server.api import large_bodies

TRICKY = ['"', ",", '",', '","', "\\", "],[", '"],[', "ü", " ", "a"]


def decode(text):
    """Returns the value, and how often another task had a turn meanwhile."""

    async def run():
        task, turns = asyncio.create_task(large_bodies.PacedRequest.decode(memoryview(text.encode()))), 0
        while not task.done():
            await asyncio.sleep(0)
            turns += 1
        return task.result(), turns

    return asyncio.run(run())


@pytest.mark.parametrize("layout", [{"separators": (",", ":")}, {"indent": 1, "ensure_ascii": False}])
def test_items_that_look_like_the_gap_between_items_stay_whole(monkeypatch, layout):
    monkeypatch.setattr(large_bodies, "PIECE_BYTES", 40)
    rng = random.Random(1)
    lines = ["".join(rng.choices(TRICKY, k=rng.randrange(4))) for _ in range(2000)]
    rows = [lines[at : at + 2] for at in range(2000)]
    for items in (lines, rows):
        body = {"steps": {"a": {"items": items, "other": [1.5, None, {}] * 20}}, "empty": []}
        decoded, turns = decode(f" {json.dumps(body, **layout)}\n")
        assert json.dumps(decoded) == json.dumps(body) and turns > 100


def test_the_garbage_collector_need_not_visit_the_rows_of_a_large_sheet(monkeypatch):
    monkeypatch.setattr(large_bodies, "PIECE_BYTES", 40)
    rows, _ = decode(json.dumps([["sample", str(number)] for number in range(100)]))
    gc.collect()
    assert len(rows) == 100 and not any(map(gc.is_tracked, rows))


@pytest.mark.parametrize("text", ['["a","b","c",]', '["a","b","c"', '["a","b" "c"]', '{"a":["a","b"]} x'])
def test_broken_json_is_refused(monkeypatch, text):
    monkeypatch.setattr(large_bodies, "PIECE_BYTES", 1)
    with pytest.raises(DecodeError):
        decode(text)


def test_a_large_sheet_is_checked_as_a_small_one_is(shared):
    rows = [["name"], *([f"sample-{number:090}"] for number in range(large_bodies.PIECE_BYTES // 90))]
    job = {"command": ["echo", "{name}"], "hold": True, "each_row": rows}
    answer = shared.http().post("/v1/jobs", json=job).json()
    last = shared.client.job(f"{answer['id']}.{len(rows) - 1}")
    assert last.info["command"] == ["echo", rows[-1][0]]
    for wrong, place in (({"each_row": [*rows, [5]]}, f"each_row[{len(rows)}][0]"), ({"cpus": 1}, "cpus")):
        refusal = shared.http().post("/v1/jobs", json=job | wrong)
        assert refusal.status_code == 400 and place in refusal.json()["message"]


def test_the_server_refuses_a_large_broken_body_as_it_does_a_small_one(shared):
    for size in (1, large_bodies.PIECE_BYTES):
        answer = shared.http().post("/v1/jobs", content=f'{{"command": ["{"a" * size}",]}}')
        assert (answer.status_code, answer.json()["code"]) == (400, "invalid")
        assert "JSON is malformed" in answer.json()["message"]
