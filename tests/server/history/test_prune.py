"""Pruning by id, dry runs, the question on a terminal, and the settings that delete by age."""

import os
import pty
from pathlib import Path

import pytest

from dibs import NotFoundError
from dibs.config.settings import parse_settings
from dibs.model.errors import InvalidError
from tests.support.live_site import gate, until


def on_a_terminal(site, answer, *arguments, **options):
    ours, theirs = pty.openpty()
    try:
        os.write(ours, answer)
        return site.dibs("prune", *arguments, stdin=theirs, **options)
    finally:
        os.close(ours)
        os.close(theirs)


def test_a_member_prunes_their_own_jobs_and_an_admin_is_asked_first(fleet):
    server = fleet.server("--cpu", "2", worker=True)
    ada = fleet.person("ada")
    own, needed = (ada.client.submit(["true"], hold=True, wait_for_worker=True).cancel().id for _ in range(2))
    live = ada.client.submit(["true"], hold=True, wait_for_worker=True, after_any=[needed]).id
    first, reuser = (server.sh("echo hi", cache=True).wait().id for _ in range(2))

    assert "only an admin" in ada.dibs("prune", "--dry-run", status=3).stderr
    assert "belongs to" in ada.dibs("prune", own, first, status=3).stderr
    done = ada.dibs("prune", own, needed, live, status=1)
    assert done.stderr.splitlines() == [
        f"Job {needed} was kept: job {live} depends on it, and has not ended.",
        f"Job {live} was kept: it has not ended.",
        "Deleted 1 job.",
    ]
    assert server.json("prune", first, status=1)["kept"] == {first: f"job {reuser} has reused its result"}
    assert server.dibs("prune", "--dry-run").stdout.split() == [first, reuser]
    assert "This deletes 2 jobs (2 of " in on_a_terminal(server, b"\n", status=1).stderr
    assert server.client.job(first).logs() == "hi\n"
    assert on_a_terminal(server, b"y\n").stderr.endswith("Deleted 2 jobs.\n")
    assert {job.id for job in server.client.jobs(all=True)} == {needed, live}


@pytest.mark.soak
def test_logs_expire_and_then_jobs_do(cold):
    cold.start("--cpu", "2", "--keep-logs", "1s")
    script = f"echo hi | tee -a {os.getcwd()}/runs"
    job, silent = cold.sh(script, cache=True).wait(), cold.sh("true").wait()
    array = cold.sh(f"echo $DIBS_TASK_INDEX; [ $DIBS_TASK_INDEX = 1 ] || {gate('go')}", array="1-2")
    logs = cold.home / "logs"
    until(lambda: (logs / array.id / "1.1.stdout").exists() and array.logs() == "2\n")
    until(lambda: not ((logs / job.id).exists() or (logs / array.id / "0.1.stdout").exists()))
    assert f"the logs of job {job.id} have expired" in cold.dibs("logs", job.id, status=2).stderr
    assert f"job {array.id}.1: its logs have expired" in cold.dibs("logs", array.id).stderr
    assert silent.logs() == ""
    cold.sh(script, cache=True).wait()
    assert Path("runs").read_text() == "hi\nhi\n"
    cold.dibs("server", "stop")
    with pytest.raises(NotFoundError, match="expired"):
        cold.start("--cpu", "2").client.job(job.id).logs()
    cold.dibs("server", "stop")
    cold.start("--cpu", "2", "--keep-jobs", "1s")
    until(lambda: [one.id for one in cold.client.jobs(all=True)] == [array.id])
    assert array.logs() == "2\n"
    Path("go").touch()


@pytest.mark.parametrize(
    ("key", "value"),
    [("keep_jobs", 30), ("keep_jobs", "0s"), ("keep_logs", "soon"), ("max_log_size", "100B")],
)
def test_a_doubtful_setting_is_refused(key, value):
    with pytest.raises(InvalidError, match=key):
        parse_settings({key: value})
