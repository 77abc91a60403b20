"""Real Snakemake on a real site. Each job starts another Snakemake, so a run checks several things."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import pytest

from tests.support import manual
from tests.support.live_site import LiveSite, alive, gate, kill, pid_in, until

BIN = Path(sys.executable).parent
PAGE = manual.SNAKEMAKE


class Run:
    def __init__(self, site, snakefile, flags):
        Path("Snakefile").write_text(dedent(snakefile))
        with open("snakemake.out", "w") as out:
            self.process = subprocess.Popen(
                [BIN / "snakemake", "--executor", "dibs", "--jobs", "500", "--scheduler", "greedy", *flags],
                env=os.environ | site.env,
                stdout=out,
                stderr=out,
                # A test run in the background would pass on its deafness to Ctrl-C.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )

    @property
    def output(self):
        return Path("snakemake.out").read_text()

    def says(self, text, times=1):
        until(lambda: self.process.poll() is not None or self.output.count(text) >= times, 120)
        assert self.output.count(text) >= times, self.output

    def ends(self, status=0):
        assert self.process.wait(170) == status, self.output
        assert "Traceback" not in self.output, self.output
        return self.output

    def interrupt(self):
        self.process.send_signal(signal.SIGINT)
        return self.ends(1)


@pytest.fixture
def snakemake(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("SNAKEMAKE_PROFILE", raising=False)
    runs = []

    def start(site, snakefile, *flags):
        runs.append(Run(site, snakefile, flags))
        return runs[-1]

    yield start
    for run in runs:
        run.process.kill()
        run.process.wait()


def rules(**bodies):
    """A Snakefile that wants one file of each rule."""
    text = f"rule all:\n    input: {list(bodies)}\n"
    for name, body in bodies.items():
        body = body if "shell:" in body else f"{body}\nshell: 'touch {{output}}'"
        text += f"rule {name}:\n    output: {name!r}\n" + "".join(
            f"    {line}\n" for line in body.splitlines()
        )
    return text


def by_name(site):
    return {job.name: job.info for job in site.client.jobs(all=True)}


@pytest.mark.soak
def test_the_examples_of_the_page_run(site, snakemake):
    page = PAGE.read_text()
    Path("Snakefile").write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    env = os.environ | {"PATH": f"{BIN}:{os.environ['PATH']}"}
    listing, _ = (
        subprocess.run(["sh", "-ec", script], env=env, check=True, stdout=subprocess.PIPE, text=True).stdout
        for script in re.findall(r"```sh\n(.*?)```", page, re.DOTALL)
    )
    assert Path("report.txt").read_text().split() == ["3", "5"] and "count word=red" in listing
    assert {name: (job["state"], job["needs"], job["time_s"]) for name, job in by_name(site).items()} == {
        "count word=red": ("succeeded", {"cpu": 2, "mem": 500e6}, 600),
        "count word=green": ("succeeded", {"cpu": 2, "mem": 500e6}, 600),
        "batch: count (2 jobs)": ("succeeded", {"cpu": 2, "mem": 500e6}, 1200),
    }


def test_resources_become_needs_and_ctrl_c_cancels_what_is_queued(cold, snakemake):
    size = ("--cpu", "8", "--mem", "16GiB", "--gpu-ids", "0,1", "--resource", "licence=1")
    site = cold.start(*size, "--label", "gpu_model=NVIDIA A100-SXM4-80GB", "--label", "rack=b")
    blocker = site.sh(gate("never"), cpu="all")
    snakefile = rules(
        plain="",
        sized="threads: 3\npriority: 7\nresources: mem='2GB', disk_mb=10, runtime='2h', gpu=2",
        binary="priority: -2\nresources: mem_mib=1024, runtime=5",
        tiny="resources: mem_mb=10, gpu=0, gpu_model='a100'",
        model="resources: gpu_model='a100', dibs_require='rack=b; os=linux'",
        slurm="resources: gres='gpu:A100_sxm4:2,licence', cpus_per_task=2, tasks=2, mem_mb_per_cpu=300",
        urgent="",
        reader="input: 'piped'",
        huge="threads: 64",
        other_model="resources: gpu=1, gpu_model='a10'",
        spread="resources: nodes=2",
        wordy="resources: gpu='many'",
    )
    snakefile += "rule writer:\n    output: pipe('piped')\n    shell: 'true'\n"
    flags = ("--keep-going", "--prioritize", "urgent", "--default-resources", "slurm_partition=short")
    run = snakemake(site, snakefile, *flags)
    run.says("as dibs job", 8)
    run.says("dibs refused", 4)
    output = run.interrupt()
    jobs = by_name(site)
    del jobs[blocker.name]
    a100 = "gpu_model in NVIDIA A100-SXM4-80GB"
    assert {
        name: (job["needs"], job["time_s"], job["priority"], job["require"]) for name, job in jobs.items()
    } == {
        "plain": ({"cpu": 1, "mem": 1e9}, None, 0, []),
        "sized": ({"cpu": 3, "mem": 2e9, "disk": 1e7, "gpu": 2}, 7200, 7, []),
        "binary": ({"cpu": 1, "mem": 1073e6}, 300, -2, []),
        "tiny": ({"cpu": 1, "mem": 256e6}, None, 0, []),
        "model": ({"cpu": 1, "mem": 1e9, "gpu": 1}, None, 0, [a100, "os=linux", "rack=b"]),
        "slurm": ({"cpu": 4, "mem": 1.2e9, "gpu": 2, "licence": 1}, None, 0, [a100]),
        "pipe: reader, writer (2 jobs)": ({"cpu": 2, "mem": 1e9}, None, 0, []),
        "urgent": ({"cpu": 1, "mem": 1e9}, None, 8, []),
    }
    assert {job["state"] for job in jobs.values()} == {"cancelled"} and blocker.refresh().state == "running"
    assert output.count("slurm_partition is for Slurm") == 1
    assert re.search(r"refused huge: .* needs 64 CPUs.* --dibs-wait-for-worker", output)
    assert re.search(r"refused other_model: .* no worker has gpu_model=a10 .*NVIDIA A100", output)
    assert "refused spread: it has nodes=2" in output and "gpu must be a whole number" in output


@pytest.mark.soak
def test_failures_show_their_reason_and_log_and_a_retry_gets_more_memory(site, snakemake):
    hog = f"{sys.executable} -c 'import time; kept = bytes([1]) * 300_000_000; time.sleep({{params.nap}})'"
    snakefile = rules(
        broken="shell: 'expr 1234 + 4321 >&2; exit 3'",
        grouped="group: 'pair'\nresources: mem_mb=400\nshell: 'expr 1111 + 2222 >&2; exit 3'",
        hungry="retries: 1\nresources: mem_mb=lambda wildcards, attempt: 300 * attempt\n"
        "params: nap=lambda wildcards, resources: 60 if resources.mem_mb < 600 else 0\n"
        f'shell: "{hog}; touch {{output}}"',
    )
    output = snakemake(
        site, f"workdir: 'work'\n{snakefile}", "--keep-going", "--resources", "mem_mb=2000"
    ).ends(1)
    assert re.search(r"dibs job \d+ \(broken\) failed on \S+: exit 1", output) and "| 5555\n" in output
    assert re.search(r"dibs job \d+ \(pair: grouped \(1 job\)\) failed", output) and "| 3333\n" in output
    assert re.search(r"dibs job \d+ \(hungry\) failed on \S+: memory", output)
    tries = [job for job in site.client.jobs(all=True) if job.name == "hungry"]
    assert [(job.info["needs"]["mem"], job.reason) for job in tries] == [(300e6, "memory"), (600e6, None)]
    assert Path("work/hungry").exists()
    assert "--cores 1 --resources mem_mb=400 " in by_name(site)["pair: grouped (1 job)"]["command"][-1]


@pytest.mark.soak
def test_a_workflow_outlasts_a_crash_of_the_server_and_ctrl_c_ends_a_running_job(
    site, snakemake, monkeypatch
):
    monkeypatch.setenv("SECRET", "hunter2")
    snakefile = "envvars: 'SECRET'\n" + rules(
        during=f"shell: 'echo $$ > during.pid; {gate('down')}; echo $SECRET > {{output}}'",
        local=f"localrule: True\nshell: '{gate('down')}; touch {{output}}'",
        later=f"input: 'local'\nshell: 'echo $$ > later.pid; {gate('never')}'",
    )
    run = snakemake(site, snakefile)
    during = pid_in("during.pid")
    kill(site.server_pid)
    Path("down").touch()
    run.says("rule later:")
    run.says("; waiting")
    until(lambda: not alive(during))
    site.start()
    run.says("(Rule: during)")
    later = pid_in("later.pid")
    run.interrupt()
    assert not alive(later)
    jobs = site.client.jobs(all=True)
    assert [(job.name, job.state) for job in jobs] == [("during", "succeeded"), ("later", "cancelled")]
    assert Path("during").read_text() == "hunter2\n" and "hunter2" not in str(jobs[0].info)


@pytest.mark.soak
def test_jobs_in_a_lease_last_as_long_as_snakemake_does(cold, snakemake):
    cold.home.mkdir(mode=0o700)
    (cold.home / "config.toml").write_text('client_timeout = "3s"\n')
    site = cold.start("--cpu", "2")
    with site.client.lease(cpu=2) as lease:
        snakefile = rules(endless=f"shell: 'echo $$ > job.pid; {gate('never')}'")
        run = snakemake(site, snakefile, "--dibs-lease", lease.id)
        pid = pid_in("job.pid")
        (job,) = site.client.jobs()
        unattended = site.http().post("/v1/jobs", json={"command": ["true"], "hold": True, "keepalive": True})
        assert site.client.job(unattended.json()["id"]).wait(30).state == "cancelled"
        assert (job.refresh().state, job.info["lease"]) == ("running", lease.id)
        run.process.kill()
        assert job.wait(30).state == "cancelled" and not alive(pid)


@pytest.mark.soak
def test_priorities_stay_within_the_quota_and_jobs_wait_for_their_booking(cold, snakemake, tmp_path):
    site = cold.start("--cpu", "2", "--listen", "127.0.0.1:0")
    token = site.dibs("token", "create", "--role", "user", "--user", "ada").stdout.strip()
    site.dibs("quota", "set", "ada", "--max-priority", "5")
    ada = LiveSite(tmp_path / "ada", DIBS_TOKEN=token)
    blocker = site.sh(gate("never"), cpu="all")
    snakefile = rules(low="priority: 2", high="priority: 50", urgent="", huge="threads: 64")
    run = snakemake(ada, snakefile, "--prioritize", "urgent", "--dibs-wait-for-worker", "--keep-going")
    run.says("as dibs job", 4)
    jobs = site.client.jobs(user="ada")
    expected = [("urgent", 5), ("high", 5), ("low", 2), ("huge", 0)]
    assert [(job.name, job.info["priority"]) for job in jobs] == expected
    site.dibs("cancel", *(job.id for job in jobs))
    output = run.ends(1)
    assert output.count("may not go above priority 5") == 1 and "(huge) was cancelled" in output
    blocker.cancel().wait()

    booking = site.dibs("book", "add", "--cpu", "1", "--at", "+1h", "--for", "1h").stdout.strip()
    run = snakemake(site, rules(booked=""), "--dibs-booking", booking)
    run.says("as dibs job")
    assert [job.info["booking"] for job in site.client.jobs()] == [booking]
    run.interrupt()


def test_what_cannot_work_is_refused_at_once(cold, snakemake):
    run = snakemake(cold, rules(one=""), "--immediate-submit", "--notemp")
    assert "does not support --immediate-submit" in run.ends(1)


MANY = """
    rule all:
        input: expand("out/{n}", n=range(500))
    rule one:
        output: "out/{n}"
        shell: "echo {wildcards.n} $DIBS_JOB_ID > {output}"
"""


def makers():
    """For each of the 500 outputs, the dibs job that made it."""
    written = [Path(f"out/{n}").read_text().split() for n in range(500)]
    assert [int(n) for n, _ in written] == list(range(500))
    return [job for _, job in written]


@pytest.mark.soak
def test_a_workflow_of_500_jobs_in_groups(site, snakemake):
    snakemake(site, MANY, "--cores", "1", "--groups", "one=g", "--group-components", "g=125").ends()
    assert (
        set(makers()) == {job.id for job in site.client.jobs(state="succeeded")} and len(set(makers())) == 4
    )


@pytest.mark.soak
def test_500_jobs_at_once_are_each_submitted_and_reported_once(site, snakemake):
    """The job script does the rule's work itself, which saves starting Snakemake 500 times."""
    script = r"""
        #!/bin/sh
        # {properties}
        n=$(sed -n '2s/.*"n": "\([0-9]*\)".*/\1/p' "$0")
        mkdir -p out && echo $n $DIBS_JOB_ID > out/$n
    """
    Path("job.sh").write_text(dedent(script).lstrip())
    output = snakemake(site, MANY, "--jobscript", "job.sh", "--max-jobs-per-timespan", "500/1s").ends()
    assert sorted(makers()) == sorted(job.id for job in site.client.jobs(all=True))
    assert output.count("(Rule: one)") == 500
