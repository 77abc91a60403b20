"""Measures a Snakemake workflow of 500 jobs, each a job of its own on a real site."""

import sys
import tempfile
from datetime import datetime
from pathlib import Path
from statistics import median

from benchmarks.live import run, site, timed

JOBS = 500
SNAKEFILE = f"""
rule all:
    input: expand("out/{{n}}", n=range({JOBS}))
rule one:
    output: "out/{{n}}"
    shell: "echo {{wildcards.n}} > {{output}}"
"""


def workflow_s(*flags):
    with tempfile.TemporaryDirectory(dir=".", prefix=".bench-") as folder:
        Path(folder, "Snakefile").write_text(SNAKEFILE)
        seconds = timed(lambda: run(sys.executable, "-m", "snakemake", *flags, cwd=folder))
        assert all(Path(folder, f"out/{n}").read_text() == f"{n}\n" for n in range(JOBS))
    return seconds


def snakemake():
    with site() as client:
        seconds = workflow_s("--executor", "dibs", "--jobs", str(JOBS))
        attempts = [job.info["attempts"][-1] for job in client.jobs(all=True) if job.name.startswith("one ")]
    assert len(attempts) == JOBS
    moment = datetime.fromisoformat
    busy_s = sum((moment(one["ended_at"]) - moment(one["started_at"])).total_seconds() for one in attempts)
    print(f"  {JOBS} jobs on two slots: {seconds:.0f} s, the slots busy for {busy_s / 2 / seconds:.1%} of it")
    print(
        f"  the Snakemake that each job starts: {median(one['cpu_time_s'] for one in attempts):.2f} s of CPU"
    )
    local_s = workflow_s("--cores", "2")
    print(f"  {seconds / local_s:.1f} x the {local_s:.0f} s of the local executor, which starts none")
