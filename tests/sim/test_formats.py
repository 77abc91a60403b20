"""CSV traces, lists of machines, and the output of sacct."""

from pathlib import Path

import pytest

from dibs.model.errors import InvalidError
from dibs.model.resources import Needs, parse_shape
from dibs.sim import csv_trace, traces

JOBS = "job,submit,run,cpu,mem,gpu\n"
MACHINES = "name,cpu,mem,gpus\na,8,64GiB,2\n"
SACCT = """\
JobID|User|Submit|Eligible|Start|End|Elapsed|Timelimit|AllocTRES|State
7|ada|100|100|110|170|00:01:00|UNLIMITED|billing=4,cpu=4,gres/gpu:a100=2,gres/gpu=2,mem=1.50G,node=1|COMPLETED
7.batch||110|110|110|170|00:01:00||cpu=4,mem=1.50G,node=1|COMPLETED
8_3|bob|100|150|200|90000|1-00:00:20|1-00:00:00|cpu=8,gres/gpu:a=1,gres/gpu:b=1,mem=4000M,node=2|TIMEOUT
8_[4-9%2]|bob|100|Unknown|Unknown|Unknown|00:00:00|Partition_Limit||PENDING
9|bob|100|100|None|120|00:00:00|10:00||CANCELLED by 1000
10|bob|100|100|120|Unknown|00:09:00|10:00|cpu=1,node=1|RUNNING
11+0|bob|100|100|120|150|00:30|10:00|cpu=1,gres/gpumem=0,node=1|FAILED
"""


def read(text, name="trace"):
    Path(name).write_text(text)
    return traces.read(name)


def shape(**needs):
    return parse_shape(Needs(**needs))


def test_a_csv_trace_is_replayed_on_the_listed_machines(cold):
    Path("m.csv").write_text(MACHINES)
    Path("t.csv").write_text(
        "job,submit,run,cpu,mem,gpu,user,limit,queue_timeout\n"
        "half,0,100,1,1024,0.5,ada,,\n"
        "impatient,1,10,8,0,2,ada,,20\n"
        "behind,2,500,8,,,ada,,1\n"
        "later,3,500,1,0,1,ada,50,\n"
        "both,200,1m,2,1GiB,2,bob,,0\n"
        "huge,200,1,9,0,0,bob,,\n"
    )
    done = cold.dibs("simulate", "t.csv", "--machines", "m.csv", "--policy", "fifo", "--schedule", "out.csv")
    assert Path("out.csv").read_text().splitlines()[1:] == [
        "half,0,0,100,1,a,0",
        "later,3,21,71,1,a,1",
        "both,200,200,260,2,a,0 1",
    ]
    assert "skipped 1 job that dibs would refuse, such as 'huge'" in done.stderr
    assert done.stdout.splitlines()[1].split()[:3] == ["fifo", "3", "3"]
    assert done.stdout.split()[-1] == f"{(50 + 50 + 120) / (2 * 260):.1%}"
    cold.dibs("simulate", "t.csv", "--machines", "m.csv", "--schedule", "m.csv", status=2)
    assert Path("m.csv").read_text() == MACHINES


def test_a_job_starts_as_soon_as_thousands_ahead_of_it_have_timed_out(cold):
    Path("m.csv").write_text("name,cpu,mem,gpus\na,2,1GiB,0\n")
    wide = "".join(f"wide{number},1,10,2,0,0,50\n" for number in range(2500))
    Path("t.csv").write_text(
        f"job,submit,run,cpu,mem,gpu,queue_timeout\nfirst,0,99,1,0,0,\n{wide}last,2,500,1,0,0,\n"
    )
    cold.dibs("simulate", "t.csv", "--machines", "m.csv", "--policy", "fifo", "--schedule", "out.csv")
    assert Path("out.csv").read_text().splitlines()[1:] == ["first,0,0,99,1,a,", "last,2,51,551,1,a,"]


def test_a_trace_is_read_as_spreadsheets_save_it():
    (job,) = read("Job;Submit;Run;CPU;Mem;GPU;Queue Timeout\n\nx;1,5;1e+05;0,5;1,6E+10;0,460;2m\n").arrivals
    assert (job.submitted_at, job.run_ms, job.spec.queue_timeout_ms) == (1500, 100_000_000, 120_000)
    assert job.spec.shape == shape(cpu=0.5, mem="16GB", gpu=0.46)
    with pytest.warns(UserWarning, match="the last row, 'Total', is read like the others"):
        assert read(JOBS + "Total,0,7\xa0200,1,0,0\n").arrivals[0].run_ms == 7_200_000
    assert read(JOBS + "x,1970-01-02T00:00:00Z,1,1,0,0\n").arrivals[0].submitted_at == 86_400_000


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (JOBS + "a,0,1,1,0,0\n\nb,0,soon,1,0,0\n", "trace, line 4: run: 'soon' is not a duration"),
        (JOBS + "a,-1,1,1,0,0\n", "line 2: submit: '-1' is negative"),
        (JOBS + "a,01/02/2026,1,1,0,0\n", "line 2: submit: '01/02/2026' is not a time"),
        (JOBS + "a,0,1,0,0,0\n", "line 2: cpu: must be more than 0"),
        (JOBS + "a,0,1,,0,0\n", "line 2: cpu: the cell is empty"),
        (JOBS + "a,0,1,1,0,1.5\n", "line 2: gpu: '1.5' is neither whole GPUs"),
        (JOBS + "a,0,1,1,0,0\na,0,1,1,0,0\n", "line 3: job: 'a' is also on line 2"),
        (JOBS + "a,0,1\n", "line 2 has 3 cells"),
        ("job,submit,run,cpus\na,0,1,1\n", "no column cpu, mem, gpu"),
        (SACCT + "12|a|b\n", "line 9: it has 3 fields"),
        (SACCT.replace("|100|150|", "|100|Ystday 12:00|"), "line 4: Eligible: 'Ystday 12:00' is not a time"),
        ("JobID|JobName|AllocCPUS\n1|a|1\n", "no field Submit, Elapsed"),
        ("JobID     JobName\n-----  -----\n", "no bars"),
        (SACCT.replace("|", "\t"), "no bars"),
    ],
    ids=range(14),
)
def test_a_bad_row_is_named(text, words):
    with pytest.raises(InvalidError) as error:
        read(text)
    assert words in error.value.message


def test_a_bad_machine_is_named():
    Path("m.csv").write_text(MACHINES + "b,8,1GiB,1.5\n")
    with pytest.raises(InvalidError, match=r"m\.csv, line 3: gpus: '1\.5' is not a whole number"):
        csv_trace.read_machines("m.csv")


def test_sacct_gives_the_jobs_that_ran_and_ended():
    workload = read(SACCT + SACCT)
    found = [(j.id, j.spec.user, j.submitted_at, j.run_ms, j.spec.limit_ms) for j in workload.arrivals]
    assert found == [
        ("7", "ada", 100_000, 60_000, None),
        ("8_3", "bob", 150_000, 86_400_000, 86_400_000),
        ("11+0", "bob", 100_000, 30_000, 600_000),
    ]
    assert [(job.spec.shape, job.spec.nodes) for job in workload.arrivals] == [
        (shape(cpu=4, mem="1.5GiB", gpu=2), 1),
        (shape(cpu=4, mem="2000MiB", gpu=1), 2),
        (shape(cpu=1), 1),
    ]
    assert read(SACCT.replace("|", " | ") + "|||||||||\n").skipped == 3


def test_sacct_may_give_other_fields():
    first, second = read(
        "JobIDRaw|Submit|Start|End|TimelimitRaw|NCPUS|NNodes|ReqMem|\n"
        "1|2026-01-05T10:00:00|2026-01-05T10:00:00|2026-01-05T10:02:00|5|4|2|1Gc|\n"
        "2|2026-01-05T10:00:07|2026-01-05T10:01:00|2026-01-05T10:02:00|Partition_Limit|4|2|1Gn|\n"
    ).arrivals
    assert (first.run_ms, first.spec.limit_ms, second.submitted_at - first.submitted_at) == (
        120_000,
        300_000,
        7000,
    )
    assert (first.spec.shape, second.spec.shape) == (shape(cpu=2, mem="2GiB"), shape(cpu=2, mem="1GiB"))


def test_a_job_on_several_nodes_has_a_row_for_each(cold):
    Path("sacct.txt").write_text(SACCT)
    size = ("--workers", "2", "--cpus", "4", "--mem", "8GiB", "--gpus", "2")
    assert cold.json("simulate", "sacct.txt", *size, "--schedule", "out.csv")["jobs"] == 3
    rows = [row for row in Path("out.csv").read_text().splitlines() if row.startswith("8_3")]
    assert sorted(rows) == ["8_3,150,160,86560,4,worker0,0", "8_3,150,160,86560,4,worker1,0"]
