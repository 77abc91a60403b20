import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.support.live_site import gate, until
from tests.support.tiers import by_tier


def test_following_goes_on_through_half_a_character_and_bytes_that_are_not_utf8(shared):
    job = shared.sh(rf"printf 'a\303'; {gate('go')}; printf '\251\377\000z'")
    follower = shared.spawn("logs", job.id, "-f")
    assert follower.stdout.read(2) == b"a\xc3"
    Path("go").touch()
    assert follower.communicate()[0] == b"\xa9\xff\0z" and follower.returncode == 0
    assert job.logs() == "aé\ufffd\0z"


def test_following_waits_for_the_start_and_goes_on_through_retries(shared):
    job = shared.sh("echo $DIBS_ATTEMPT; echo err >&2; [ $DIBS_ATTEMPT = 3 ]", retries=2, hold=True)
    stream = job.stream(attempt=1)
    job.unhold()
    assert b"".join(stream) == b"1\n2\n3\n"
    assert (job.logs(), job.logs(attempt=1), job.logs(stderr=True)) == ("3\n", "1\n", "err\n")
    assert "no attempt 4" in shared.dibs("logs", job.id, "--attempt", "4", status=2).stderr


def test_an_arrays_output_comes_in_order_and_one_tasks_alone(shared):
    done = shared.dibs("run", "--array", "3,1,10-30:10", "--shell", "sleep 0.0$((9 - {} % 9)); echo {}")
    assert done.stdout.split() == ["1", "3", "10", "20", "30"]
    assert shared.dibs("logs", f"{shared.client.jobs(all=True)[-1].id}.20").stdout == "20\n"


def test_a_million_tasks_that_never_ran_have_no_output(shared):
    job = shared.sh("true", array="1-1000000", hold=True)
    assert job.logs() == "" and b"".join(job.cancel().stream()) == b""


@pytest.fixture
def roomy_site(cold):
    """Its logs are in memory where there is room, because flushing them would stall the tests beside it."""
    in_memory = os.path.isdir("/dev/shm") and shutil.disk_usage("/dev/shm").free > 8 << 30
    with tempfile.TemporaryDirectory(dir="/dev/shm" if in_memory else None) as logs:
        cold.home.mkdir()
        (cold.home / "logs").symlink_to(logs)
        yield cold.start("--cpu", "2")


def test_a_flood_of_output_never_sits_in_the_server(roomy_site):
    site, size = roomy_site, by_tier(test=200_000_000, soak=2_000_000_000)
    site.sh("true").wait()
    server = psutil.Process(site.server_pid)
    before = server.memory_info().rss
    job = site.sh(f"head -c {size} /dev/zero")
    stalled = site.spawn("logs", job.id, "-f")
    assert stalled.stdout.read(1) == b"\0"
    assert site.dibs("run", "echo", "meanwhile").stdout == "meanwhile\n"
    reader = site.spawn("logs", job.id, "-f")
    assert int(subprocess.check_output(["wc", "-c"], stdin=reader.stdout)) == size
    peak = int(Path(f"/proc/{server.pid}/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
    assert peak - before < 30 << 20


def test_a_reader_that_goes_away_is_forgotten(site):
    job = site.sh("sleep 300")
    server = psutil.Process(site.server_pid)
    before = server.num_fds()
    followers = [site.spawn("logs", job.id, "-f"), site.spawn("wait", job.id)]
    until(lambda: server.num_fds() == before + 2)
    for follower in followers:
        follower.kill()
    until(lambda: server.num_fds() == before)
