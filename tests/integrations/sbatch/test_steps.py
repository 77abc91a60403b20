"""What the srun of a batch job does with signals, time limits and newer options."""

import sys
from pathlib import Path

import pytest

from tests.support.live_site import until

HEARS = """
import os, signal, sys, time
task = os.environ["SLURM_PROCID"]
signal.signal(getattr(signal, sys.argv[1]), lambda *_: sys.exit(print("heard", task)))
open("ready", "a").write(".")
time.sleep(100)
"""


def submit(site, header, body):
    Path("hears.py").write_text(HEARS)
    Path("job.sh").write_text(f"#!/bin/bash\n#SBATCH -o out {header}\n{body}\n")
    return site.client.job(site.submit("--sbatch", "job.sh"))


@pytest.mark.soak
@pytest.mark.parametrize(
    ("name", "options"),
    [("SIGUSR2", "--unbuffered"), ("SIGUSR1", "--time=5 --label"), ("SIGINT", ""), ("SIGQUIT", "--mpi=none")],
)
def test_a_warning_reaches_every_task_and_nothing_that_carries_its_output(twins, name, options):
    body = f"srun {options} --output %t.out --error %t.err {sys.executable} hears.py {name}"
    job = submit(twins, f"-N2 -n3 -t10 --signal={name}@90", body)
    until(lambda: Path("ready").exists() and Path("ready").read_text() == "...")
    twins.dibs("update", job.id, "--time", "91s")
    assert job.wait().state == "succeeded"
    assert all(Path(f"{task}.out").read_text().endswith(f"heard {task}\n") for task in range(3))


@pytest.mark.soak
def test_a_step_gets_term_at_its_time_limit(twins):
    job = submit(twins, "-N2", f"srun -t1 {sys.executable} hears.py SIGTERM | sort").wait()
    assert job.logs().count("CANCELLED DUE TO TIME LIMIT") == 2 and job.logs().endswith("heard 0\nheard 1\n")


def test_the_options_of_newer_slurms_are_followed_or_refused_by_name(twins):
    body = """
    show='echo $SLURM_CPUS_PER_TASK $CUDA_VISIBLE_DEVICES'
    srun --oom-kill-step=1 --tres-per-task=cpu=2,gres/gpu:a100=1 sh -c "$show" | sort
    srun -n1 --tres-bind=gres/gpu:per_task:1 printenv CUDA_VISIBLE_DEVICES
    srun --tres-per-task=license/matlab=1 true
    srun --container-mounts=/a true
    """
    assert submit(twins, "-n2 --mincpus=4 --gpus=2", body).wait().logs().splitlines() == [
        *("2 0", "2 1", "0"),
        "srun: error: dibs does not support --tres-per-task=license/matlab=1",
        "srun: error: --container-mounts and --container-workdir need --container-image",
    ]
