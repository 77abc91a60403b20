"""`max_log_size` holds on a worker and on the server, and a worker keeps no log that the server has."""

import re
from pathlib import Path

from dibs.system.capped_logs import log_size
from tests.support.live_site import gate, until

MOST = 64 * 1024
WHOLE = "ready\n" + "".join(f"{number}\n" for number in range(1, 300_001))
MARK = re.compile(r"\n\[dibs: \S+ of output cut here, because of max_log_size\]\n")


def stored_bytes(folder):
    return sum(file.stat().st_size for file in folder.glob("*.stdout*"))


def test_a_long_log_keeps_its_start_and_end_and_only_on_the_server(fleet):
    server, worker = fleet.server("--max-log-size", "64KiB"), fleet.worker("a")
    job = server.sh(f"seq 300000; {gate('go')}; echo done", prepare="echo ready")
    with open("followed", "w") as file:
        follower = server.spawn("logs", "-f", job.id, stdout=file)
    original, copy = worker.home / "joined" / "logs" / job.id, server.home / "copies" / job.id
    until(lambda: Path("followed").read_text().endswith("\n300000\n"))
    until(lambda: log_size(f"{copy}/0.1.stdout") == len(WHOLE))
    assert MOST / 2 < stored_bytes(original) == stored_bytes(copy) <= MOST + 16
    Path("go").touch()
    assert job.wait().state == "succeeded" and follower.wait() == 0
    pieces = MARK.split(Path("followed").read_text())
    assert WHOLE.startswith(pieces[0]) and all(piece in WHOLE + "done\n" for piece in pieces)
    assert pieces[-1].endswith("done\n")

    until(lambda: not original.exists())
    worker.dibs("worker", "stop")
    start, end = MARK.split(job.logs())
    assert start == WHOLE[: MOST // 2] and (WHOLE + "done\n").endswith(end) and len(end) > MOST / 4

    original.mkdir()
    (original / "0.1.stdout").write_text("a copy that was missed while the worker was away")
    worker.dibs("worker", "start")
    until(lambda: not original.exists())
