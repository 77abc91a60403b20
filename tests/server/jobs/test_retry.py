import sys
from pathlib import Path

MIXED = """
import os, sys, time
index = int(sys.argv[1])
open("ledger", "a").write(f"{index}\\n")
if index in (2, 3):
    data = b"x" * (200 << 20)
    time.sleep(1)
sys.exit(7 if index == 5 else 0)
"""


def ledger():
    return sorted(Path("ledger").read_text().split())


def test_failures_are_grouped_by_cause_and_one_cause_is_retried_with_more(shared):
    job = shared.client.submit([sys.executable, "-c", MIXED, "{}"], array="1-6", mem="64MiB").wait()
    groups = [(group["reason"], group["exit_code"], group["indices"]) for group in job.info["failures"]]
    assert groups == [("memory", None, [2, 3]), ("exit", 7, [5])]
    shown = shared.dibs("show", job.id)
    assert "2-3" in shown.stdout and f"dibs retry {job.id} --reason memory --mem" in shown.stderr
    assert shared.dibs("ls", job.id, "--state", "failed", "--items").stdout == "2\n3\n5\n"
    shared.dibs("retry", job.id, "--reason", "memory", "--mem", "1GiB")
    assert (job.wait().info["tasks"]["failed"], job.reason, job.exit_code) == (1, "exit", 7)
    assert ledger() == list("12233456")


def test_a_timeout_is_retried_with_more_time(shared):
    job = shared.sh("sleep 0.5", time="50ms").wait()
    assert job.reason == "timeout" and job.retry(time="1m").wait().state == "succeeded"


def test_retry_revives_what_failed_because_of_it_and_nothing_else(shared):
    up = shared.sh("[ {} != 2 ] || [ -e fixed ]", array="1-3")
    broken = shared.sh("false")
    each = shared.sh("echo each{} >> ledger", array="1-3", after_each=up)
    report = shared.sh("echo report >> ledger", after=each)
    cleanup = shared.sh("echo cleanup >> ledger", after_any=up)
    doomed = shared.sh("echo doomed >> ledger", after=[up, broken])
    jobs = shared.client.wait([up, each, report, cleanup, doomed])
    assert report.reason == "dependency"
    Path("fixed").touch()
    up.retry()
    assert [job.state for job in shared.client.wait(jobs)] == ["succeeded"] * 4 + ["failed"]
    assert ledger() == ["cleanup", "each1", "each2", "each3", "report"]


def test_single_tasks_are_cut_out_of_a_cancelled_array(shared):
    job = shared.sh("echo {} >> ledger", array="1-1000", hold=True).cancel()
    shared.dibs("retry", *(f"{job.id}.{index}" for index in (1, 500, 501, 1000)))
    assert job.wait().info["tasks"]["cancelled"] == 996 and ledger() == ["1", "1000", "500", "501"]
    assert [len(job.tasks(state=state)) for state in ("succeeded", "cancelled")] == [4, 996]


def test_a_refused_retry_changes_nothing(shared):
    good, bad = shared.sh("true").wait(), shared.sh("false").wait()
    assert "no task of" in shared.dibs("retry", good.id, status=2).stderr
    assert "no worker can run" in shared.dibs("retry", bad.id, "--cpu", "999", status=2).stderr
    assert "did you mean 'memory'" in shared.dibs("retry", bad.id, "--reason", "memroy", status=2).stderr
    shared.dibs("retry", bad.id, "999999", status=2)
    assert len(bad.refresh().info["attempts"]) == 1 and bad.state == "failed"


def test_a_retry_that_could_only_fail_again_names_the_job_to_retry(shared):
    up = shared.sh("false")
    down = shared.sh("true", after=up).wait()
    assert f"dibs retry {up.id} revives both" in shared.dibs("retry", down.id, status=2).stderr


def test_a_new_limit_must_leave_time_for_the_warning(shared):
    job = shared.sh("true", time="1h", signal="USR1@5m", hold=True)
    refusal = "--signal: with that time limit, the signal would come before the job starts"
    assert refusal in shared.dibs("update", job.id, "--time", "1m", status=2).stderr
    assert refusal in shared.dibs("retry", job.cancel().id, "--time", "1m", status=2).stderr
