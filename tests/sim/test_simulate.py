import csv
import gzip
import os
from datetime import datetime
from pathlib import Path

import pytest
from msgspec.structs import replace

from benchmarks import packing
from dibs.model.policy import POLICIES
from dibs.model.records import WorkerInfo
from dibs.model.resources import Shape
from dibs.sim import metrics, traces
from dibs.sim.replay import replay
from dibs.sim.workload import Workload, all_pausable, arrival


def line(job, submit, run, cpus, limit, user=1):
    return f"{job} {submit} -1 {run} {cpus} -1 -1 -1 {limit} -1 1 {user} 1 -1 -1 -1 -1 -1\n"


TRACE = (
    "; MaxNodes: 2\n; MaxProcs: 4\n"
    + line(11, 0, 100, 3, 200)
    + line(12, 10, 500, 4, 50)
    + line(13, 20, 30, 1, 60, user=2)
    + line(14, 30, 0, 1, 60)
    + line(15, 40, 10, 5, 60)
)


@pytest.mark.parametrize(
    "pack", [bytes, gzip.compress, lambda raw: b"\xef\xbb\xbf" + raw.replace(b"\n", b"\r\n")]
)
def test_a_trace_is_replayed_and_its_schedule_written(cold, pack):
    Path("t.swf").write_bytes(pack(TRACE.encode()))
    figures = cold.json("simulate", "t.swf", "--policy", "easy", "--schedule", "out.csv")
    schedule = ["11,0,0,100,3,trace,", "12,10,100,150,4,trace,", "13,20,20,50,1,trace,"]
    assert Path("out.csv").read_text().split() == ["job,submit,start,end,cpus,worker,gpus", *schedule]
    assert (figures["jobs"], figures["skipped"], figures["mean_wait_s"], figures["max_wait_s"]) == (
        3,
        2,
        30,
        90,
    )
    assert figures["mean_bounded_slowdown"] == pytest.approx((1 + 2.8 + 1) / 3)
    assert figures["utilisation"] == pytest.approx(530 / 600)
    assert not cold.home.exists()


def test_policies_are_compared_and_plotted(cold):
    Path("t.swf").write_text(TRACE)
    table = cold.dibs("simulate", "t.swf", "--cpus", "5", "--plot", "out.png").stdout.splitlines()
    assert [row.split()[:2] for row in table[1:]] == [["default", "4"], ["easy", "4"], ["fifo", "4"]]
    assert Path("out.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (TRACE + "16 50 x\n", "line 8: it has 3 of the 18 fields"),
        (TRACE + line(16, 50, "soon", 1, 60), "line 8: field 4 is 'soon'"),
        (TRACE + line(16, 50, "nan", 1, 60), "line 8: field 4"),
        (line(1, 0, 1, 1, 1), "--cpus"),
        ("; MaxProcs: 4\n", "nothing to replay"),
        (gzip.compress(TRACE.encode(), mtime=0)[:30], "damaged gzip"),
    ],
    ids=range(6),
)
def test_a_bad_trace_is_named(cold, content, words):
    Path("t.swf").write_bytes(content if isinstance(content, bytes) else content.encode())
    assert words in cold.dibs("simulate", "t.swf", status=2).stderr


def test_the_trace_is_never_overwritten(cold):
    Path("t.swf").write_text(TRACE)
    cold.dibs("simulate", "t.swf", "--schedule", "./t.swf", status=2)
    assert Path("t.swf").read_text() == TRACE


@pytest.mark.filterwarnings("ignore:skipped 1 job")
def test_the_scheduler_does_not_know_how_long_a_job_will_run():
    def start_of_last(first_runs_for):
        Path("t.swf").write_text(TRACE.replace(line(11, 0, 100, 3, 200), line(11, 0, first_runs_for, 3, 200)))
        return replay(traces.read("t.swf"), POLICIES["default"])[-1].start

    assert start_of_last(21) == start_of_last(200) == 20_000


def test_a_sites_own_history_is_replayed_on_other_workers(site):
    site.sh("sleep 0.3", array="1-4", cpu=2, time="1m").wait()
    same = site.json("simulate", "--history")
    more = site.json("simulate", "--history", "--workers", "4", "--policy", "fifo")
    assert same["jobs"] == more["jobs"] == 4 and same["max_wait_s"] >= 0.9 and more["max_wait_s"] == 0


def test_a_pausable_job_of_the_history_is_replayed_as_pausable_and_without_its_pause(site):
    long = site.sh("until [ -e go ]; do sleep 0.05; done", cpu=2, time="8h", pausable=True)
    assert "50% in fair share" in site.dibs("show", long.id).stdout
    site.sh("sleep 0.5; touch go", cpu=2, time="1m").wait()
    long.wait()
    figures = site.json("simulate", "--history", "--pause-cost", "1s", "--schedule", "out.csv")
    shown = site.json("show", long.id)["attempts"][0]
    lasted = datetime.fromisoformat(shown["ended_at"]) - datetime.fromisoformat(shown["started_at"])
    rows = [row for row in csv.DictReader(Path("out.csv").read_text().split()) if row["job"] == str(long.id)]
    ran_s = sum(float(row["end"]) - float(row["start"]) for row in rows) - figures["pauses"]
    assert figures["pauses"] == len(rows) - 1 == 1 and ran_s <= lasted.total_seconds() - 0.49


@pytest.mark.skipif("DIBS_TRACES" not in os.environ, reason="DIBS_TRACES names no folder of traces")
def test_on_the_kth_trace_easy_matches_the_published_figure_and_the_default_beats_it():
    workload = traces.read(os.path.join(os.environ["DIBS_TRACES"], "KTH-SP2-filtered.swf"))
    easy, default = (
        metrics.measure(workload, replay(workload, POLICIES[name])) for name in ("easy", "default")
    )
    assert easy["mean_bounded_slowdown"] == pytest.approx(92.58, rel=0.005)
    assert default["mean_bounded_slowdown"] <= 0.60 * easy["mean_bounded_slowdown"]
    assert default["max_wait_s"] <= 1.3 * easy["max_wait_s"]


def test_a_paused_job_has_a_row_for_each_stretch_and_pays_for_each_resume(cold):
    jobs = line(1, 0, 5000, 4, 8000) + line(2, 1000, 100, 2, 600, user=2) + line(3, 2000, 200, 4, 600, user=2)
    Path("t.swf").write_text("; MaxProcs: 4\n" + jobs)
    figures = cold.json("simulate", "t.swf", "--pausable", "--pause-cost", "60s", "--schedule", "out.csv")
    rows = [",".join(row.split(",")[:4]) for row in Path("out.csv").read_text().split()[1:]]
    assert rows == ["1,0,0,1000", "1,0,1100,2000", "1,0,2200,5420", "2,1000,1000,1100", "3,2000,2000,2200"]
    assert (figures["pauses"], figures["max_wait_s"]) == (2, 420)
    assert "add --pausable" in cold.dibs("simulate", "t.swf", "--pause-cost", "1s", status=2).stderr


@pytest.mark.soak
@pytest.mark.skipif("DIBS_TRACES" not in os.environ, reason="DIBS_TRACES names no folder of traces")
def test_on_the_kth_trace_pauses_cut_the_slowdown_to_a_third_of_easys():
    workload = traces.read(os.path.join(os.environ["DIBS_TRACES"], "KTH-SP2-filtered.swf"))
    easy = metrics.measure(workload, replay(workload, POLICIES["easy"]))
    schedule = replay(all_pausable(workload), POLICIES["default"], pause_cost_ms=60_000)
    paused = metrics.measure(workload, schedule)
    assert paused["jobs"] == easy["jobs"]
    assert paused["mean_bounded_slowdown"] <= 0.33 * easy["mean_bounded_slowdown"]
    assert paused["max_wait_s"] <= 1.25 * easy["max_wait_s"]
    for placed in schedule:
        assert 4 * sum(end - start for start, end in placed.pauses) <= placed.arrival.spec.limit_ms


@pytest.mark.soak
@pytest.mark.skipif("DIBS_TRACES" not in os.environ, reason="DIBS_TRACES names no folder of traces")
def test_on_alibabas_trace_nearly_all_gpus_are_allocated_before_a_task_fails_to_fit():
    allocated_percent, demand_percent_at_first_failure = packing.experiment("default", seed=6)
    assert allocated_percent >= 95 and demand_percent_at_first_failure >= 90


def test_a_decision_that_a_large_fleet_puts_off_is_made_a_second_later():
    def job(name, user, submit_s, run_s, cpu, mem=0):
        shape = Shape((("cpu", cpu), ("mem", mem)))
        return arrival(name, user, submit_s * 1000, run_s * 1000, shape, limit_ms=run_s * 1000)

    small = [WorkerInfo(f"w{number}", (("cpu", 3), ("mem", 1))) for number in range(20)]
    jobs = [
        job("long", "eve", 0, 5000, cpu=2, mem=2),
        *(job("small", "eve", 0, 100 + 100 * number, cpu=3) for number in range(20)),
        job("wide", "ada", 1, 10, cpu=4),
        job("narrow", "ada", 2, 9000, cpu=3),
        job("overtakes", "bob", 3, 9000, cpu=2, mem=2),
    ]
    workload = Workload(jobs, [WorkerInfo("big", (("cpu", 4), ("mem", 4))), *small])
    schedule = replay(workload, replace(POLICIES["default"], earmarks=1))
    assert [placed.start for placed in schedule[-2:]] == [100_000, 101_000]
