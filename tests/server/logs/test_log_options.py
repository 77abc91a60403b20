"""The options of `dibs logs`, and the last lines that `wait` and `show` quote."""

import asyncio
import json
from base64 import b64decode
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from dibs import AsyncClient
from tests.support.live_site import gate, kill, until

IN_TURN = "for n in 1 2 3; do echo out$n; sleep 0.02; echo err$n >&2; sleep 0.02; done"
BOTH = "out1\nerr1\nout2\nerr2\nout3\nerr3\n"


def test_both_streams_come_in_order_with_tails_times_and_labels(shared):
    job, other = shared.sh(IN_TURN).wait(), shared.sh("printf 'task {}'", array="1-2").wait()
    assert job.logs(all=True) == BOTH and job.logs(all=True, tail=3) == "err2\nout3\nerr3\n"
    assert (job.logs(tail=1), job.logs(tail=0), job.logs(stderr=True, tail=9)) == (
        "out3\n",
        "",
        "err1\nerr2\nerr3\n",
    )
    assert shared.client.logs([other, job, f"{other.id}.1"]) == "task 1task 2out1\nout2\nout3\n"
    done = shared.dibs("logs", job.id, other.id, "--all", "--label", "--timestamps", "--tail", 2)
    times, lines = zip(*(line.split(" ", 1) for line in done.stdout.splitlines()), strict=True)
    assert lines == (f"{job.id}: out3", f"{job.id}: err3", f"{other.id}.1: task 1", f"{other.id}.2: task 2")
    assert times[0] < times[1] and done.stderr == ""
    assert all(datetime.now(UTC) - datetime.fromisoformat(one) < timedelta(minutes=2) for one in times)

    async def read():
        async with AsyncClient(shared.home) as client:
            return await client.logs([job], all=True, tail=1), await (await client.job(job)).logs(all=True)

    assert asyncio.run(read()) == ("err3\n", BOTH)


def test_a_page_can_scroll_back_from_a_tail(shared):
    job, pages, before = shared.sh(IN_TURN).wait(), [], {}
    with shared.http() as http:
        for _ in range(3):
            answer = http.post("/v1/jobs/output", json={"ids": [job.id], "tail_lines": 4, "before": before})
            *chunks, _ = map(json.loads, filter(None, answer.text.splitlines()))
            pages.append(b"".join(b64decode(chunk["data"]) for chunk in chunks))
            before = {job.id: chunks[0]["cursor"]}
        assert http.post("/v1/jobs/output", json={"ids": [job.id], "after": {job.id: "x"}}).status_code == 400
    assert pages == [b"out2\nerr2\nout3\nerr3\n", b"out1\nerr1\n", b""]


def test_a_hint_points_to_the_stream_that_has_the_news(shared):
    def hint(script):
        with shared.http() as http:
            lines = http.get(f"/v1/jobs/{shared.sh(script).wait().id}/logs?hints=true").text.splitlines()
        return any(json.loads(line).get("hint") for line in filter(None, lines))

    assert hint("echo 1; sleep 0.02; echo 2 >&2") and hint("echo 1 >&2; sleep 0.02; echo 2; exit 1")
    assert not hint("echo 1 >&2; sleep 0.02; echo 2") and not hint("echo 1; exit 1")
    job = shared.sh(f"echo oops >&2; {gate('go')}")
    follower = shared.spawn("logs", "-f", job.id)
    assert b"--stderr" in follower.stderr.readline()
    Path("go").touch()
    assert follower.communicate() == (b"", b"")


def test_tasks_are_followed_side_by_side_from_a_tail_and_through_retries(shared):
    script = (
        f"seq 3; printf 'half '; touch {{}}; {gate('go')}; printf $DIBS_ATTEMPT; [ {{}}$DIBS_ATTEMPT != 21 ]"
    )
    job = shared.sh(script, array="1-3", max_running=2, retries=1)
    until(lambda: job.logs().count("half") == 2)
    stream = job.stream(tail=2, label=True)
    assert [next(stream), next(stream)] == [f"{job.id}.{n}: 3\n".encode() for n in (1, 2)]
    Path("go").touch()
    lines = [line.split(": ") for line in b"".join(stream).decode().splitlines()]
    assert [[text for task, text in lines if task == f"{job.id}.{n}"] for n in (1, 2, 3)] == [
        ["half 1"],
        ["half 1", "1", "2", "3", "half 2"],
        ["1", "2", "3", "half 1"],
    ]


def test_wait_and_show_quote_the_last_lines_safely(shared):
    error = r"\033[31mno data\033[0m \033]0;title\007\n"
    job = shared.sh(rf"seq 20; printf '1%%\r2%%\n{error}' >&2; exit {{}}", array="0-1")
    done = shared.dibs("wait", job.id, status=1)
    quote = (
        f"The stdout of job {job.id}.1 ends with:\n  16\n  17\n  18\n  19\n  20\n"
        f"The stderr of job {job.id}.1 ends with:\n  2%\n  no data \\x1b]0;title\\x07\n"
    )
    assert done.stdout == "" and done.stderr.endswith(quote) and quote in shared.dibs("show", job.id).stdout


@pytest.mark.soak
def test_ranks_on_other_workers_are_followed_across_a_restart_and_only_by_their_owner(fleet, open_folder):
    server, ada, bob = fleet.server(), fleet.person("ada"), fleet.person("bob")
    for name in "ab":
        fleet.worker(name, "--shared", "--no-isolation")
    job = ada.sh(
        f"echo early; {IN_TURN}; {gate('go')}; echo secret >&2; sleep 3; exit 1", nodes=2, cwd=open_folder
    )
    until(lambda: job.logs(stderr=True).count("err3") == 2)
    follower = ada.spawn("logs", job.id, "-f", "--all", "--label", "--tail", 6, text=True)
    lines = [follower.stdout.readline() for _ in range(12)]
    kill(server.server_pid)
    (open_folder / "go").touch()
    server.dibs("server", "start")
    lines += follower.stdout
    for rank in "01":
        label = f"{job.id}.{rank}: "
        assert "".join(one.removeprefix(label) for one in lines if one.startswith(label)) == BOTH + "secret\n"
    assert "secret" in ada.dibs("wait", job.id, status=1).stderr
    assert "secret" not in bob.dibs("wait", job.id, status=1).stderr + bob.dibs("show", job.id).stdout
    assert bob.dibs("logs", job.id, "--tail", 1, status=3).stdout == ""
