"""A job's standard input arrives whole and once, at the job's pace, or the job does not succeed."""

import asyncio
import hashlib
import io
import os
import random
import select
import subprocess
from contextlib import ExitStack
from pathlib import Path
from subprocess import PIPE

import pytest

from dibs import AsyncClient, DibsError, InvalidError
from dibs.model.limits import INPUT_BLOCK_BYTES
from dibs.model.protocol.worker_messages import WriteInput
from dibs.worker.keeper.pipes import InputPipe
from tests.support.fleet import worker_pid
from tests.support.live_site import gate, kill, until
from tests.support.tiers import by_tier

KEY = (1, 0, 1)


def test_a_block_counts_once_however_often_it_comes_and_a_full_pipe_holds_back_the_answer():
    with ExitStack() as stack:
        pipe = InputPipe(KEY, None, select.poll(), stack)

        def write(offset, data, end=False):
            pipe.take(WriteInput(KEY, offset, data, end))
            return (answer := pipe.relay()) and (answer.taken, answer.closed)

        assert write(0, b"ab") == write(0, b"ab") == write(5, b"early", end=True) == (2, False)
        assert write(1, b"bc") == (3, False) and os.read(pipe.theirs, 9) == b"abc"
        block = bytes(INPUT_BLOCK_BYTES)
        assert write(3, block) == (3 + len(block), False)
        assert write(3 + len(block), block) is write(3 + 2 * len(block), b"not taken yet") is None
        left = 2 * len(block)
        while not (answer := pipe.relay()):
            left -= len(os.read(pipe.theirs, left))
        assert answer.taken == 3 + 2 * len(block) and write(answer.taken, b"", end=True)[1]
        while data := os.read(pipe.theirs, 2**20):
            left, _ = left - len(data), pipe.relay()
        assert left == 0


def test_binary_input_passes_through_and_a_job_that_stops_reading_ends_the_command(shared):
    data = random.Random(0).randbytes(by_tier(check=3, test=3, soak=200) * 2**20)
    assert shared.dibs("run", "--stdin", "-", "cat", "/dev/stdin", input=data, text=False).stdout == data
    with open("/dev/zero") as endless:
        assert shared.dibs("run", "--stdin", "-", "head", "-c", 3, stdin=endless).stdout == "\0\0\0"


def test_the_clients_send_input_in_parts_and_notice_another_writer(shared):
    job = shared.sh("cat", stdin=PIPE)
    job.send_input([b"a", b"", b"b"], close=False)
    until(lambda: job.logs() == "ab")

    def interrupted():
        shared.client.job(job).send_input(b"c", close=False)
        yield b"x"

    with pytest.raises(DibsError, match="another client"):
        job.send_input(interrupted())
    with pytest.raises(InvalidError, match="must be bytes"):
        job.send_input("text")

    async def finish():
        async with AsyncClient(shared.home) as client:
            await (await client.job(job)).send_input(io.BytesIO(b"d"))

    asyncio.run(finish())
    assert job.wait().logs() == "abcd"
    with pytest.raises(InvalidError, match="not a pipe"):
        shared.sh("true").send_input(b"")


def test_a_job_whose_input_is_spent_never_runs_again(shared):
    for options in ({"retries": 1}, {"array": "1-2"}, {"preemptible": True}, {"cache": True}, {"tty": True}):
        with pytest.raises(InvalidError, match="--stdin -"):
            shared.sh("cat", stdin=PIPE, **options)
    job = shared.sh("cat; false", stdin=PIPE, prepare="cat")
    job.send_input(b"once")
    assert job.wait().logs() == "once" and "cannot run again" in job.retry().wait().info["detail"]
    with pytest.raises(InvalidError, match="keeps no such input"):
        job.rerun()
    (copy := job.rerun(stdin=PIPE)).send_input(b"twice")
    assert (copy.wait().logs(), job.rerun(without="stdin").wait().logs()) == ("twice", "")


@pytest.mark.soak
def test_input_that_cannot_be_read_cancels_the_job_before_it_sees_an_end(shared):
    with open("unreadable", "w") as file:
        done = shared.dibs("run", "--stdin", "-", "--shell", "cat; touch finished", stdin=file, status=125)
    closed = shared.dibs("run", "--stdin", "-", "cat", preexec_fn=lambda: os.close(0), status=125)
    assert all("cannot read the standard input" in one.stderr for one in (done, closed)) and not closed.stdout
    assert shared.client.jobs(all=True)[-1].wait().state == "cancelled" and not Path("finished").exists()


@pytest.mark.soak
def test_input_waits_for_a_remote_job_and_survives_crashes_and_only_its_owner_may_write(fleet):
    server, worker = fleet.server(), fleet.worker("a")
    Path("data").write_bytes(data := random.Random(1).randbytes(40 * 2**20))
    script = f"head -c 5000000 > first; touch paused; {gate('go')}; cat first - | sha256sum"
    with open("data", "rb") as file:
        run = server.spawn("run", "--stdin", "-", "--shell", script, stdin=file)
        until(Path("paused").exists)
        assert fleet.https(fleet.token("user", "bob")).post("/v1/jobs/1/stdin", json={}).status_code == 403
        kill(server.server_pid, worker_pid(worker))
        assert os.lseek(file.fileno(), 0, os.SEEK_CUR) < 5_000_000 + 5 * INPUT_BLOCK_BYTES
        server.dibs("server", "start")
        worker.dibs("worker", "start")
        Path("go").touch()
        assert run.communicate()[0].split()[0].decode() == hashlib.sha256(data).hexdigest()
    assert server.dibs("run", "--stdin", "-", "wc", "-c", stdin=subprocess.DEVNULL).stdout == "0\n"
