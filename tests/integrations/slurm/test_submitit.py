"""Real submitit, and Hydra's launcher for it, do their usual work on dibs with no change but PATH."""

from pathlib import Path

import pytest

START = """
import os, time
from pathlib import Path
import submitit

executor = submitit.AutoExecutor("logs")

def until(condition):
    while not condition():
        time.sleep(0.1)

def final_state(job):
    until(lambda: job.watcher.is_done(job.job_id, mode="force"))
    return job.state.split()[0]

def forever():
    Path("started").touch()
    time.sleep(600)
"""

# The limit is that of submitit's own first example, and is shorter than the 90 s of its warning.
SUBMIT = """
executor.update_parameters(timeout_min=1, slurm_partition="dev", gpus_per_node=1, mem_gb=1.5)
job = executor.submit(lambda a, b: (a + b, submitit.JobEnvironment().job_id), 5, 7)
print(executor.cluster, final_state(job), job.job_id, *job.result())
"""

ARRAY = """
executor.update_parameters(slurm_array_parallelism=2)

def invert(n):
    print("inverting", n)
    return 1 / n, submitit.JobEnvironment().job_id

for job in executor.map_array(invert, [1, 2, 0, 4]):
    state = final_state(job)
    outcome = "ZeroDivisionError" in str(job.exception()) or job.result()
    print(job.job_id, state, outcome, "inverting" in job.stdout())
"""

TASKS = """
executor.update_parameters(nodes=2, tasks_per_node=2)

def place():
    own = submitit.JobEnvironment()
    return own.global_rank, own.node, own.local_rank, own.num_tasks, own.hostnames[own.node]

print(*executor.submit(place).results(), sep="\\n")
"""

CANCEL = """
executor.update_parameters(slurm_array_parallelism=1)
jobs = executor.map_array(lambda _: forever(), range(3))
until(Path("started").exists)
print(*(job.get_info()["State"] for job in jobs))
jobs[2].cancel()
print(final_state(jobs[2]), jobs[1].state)
jobs[1].cancel()
jobs[0].cancel()
print(*map(final_state, jobs), type(jobs[0].exception()).__name__)
"""

CHECKPOINT = """
class Counter(submitit.helpers.Checkpointable):
    calls = 0

    def __call__(self, last):
        self.calls += 1
        if self.calls < last:
            forever()
        return self.calls, os.environ.get("SLURM_RESTART_COUNT")

executor.update_parameters(timeout_min=1, slurm_signal_delay_s=40)
jobs = [executor.submit(Counter(), 2), *executor.map_array(Counter(), [1, 2]), executor.submit(forever)]
for job in jobs[:3]:
    print(final_state(job), *job.result(), job.stdout().count("Calling checkpoint"))
print(final_state(jobs[3]), "timed-out and not checkpointable" in str(jobs[3].exception()))
"""

HYDRA = """
import os
from pathlib import Path
import hydra
from hydra.core.hydra_config import HydraConfig

@hydra.main(version_base=None)
def train(config):
    folder = Path(HydraConfig.get().runtime.output_dir)
    (folder / "result").write_text(f"{config.rate * config.steps} {os.environ['DIBS_JOB_ID']}")

if __name__ == "__main__":
    train()
"""


def test_submit(shared, run_client):
    (line,) = run_client(shared, "submitit", START + SUBMIT)
    job = line.split()[2]
    assert line == f"slurm COMPLETED {job} 12 {job}"
    assert shared.client.job(job).state == "succeeded"


@pytest.mark.soak
def test_map_array_with_a_failure(site, run_client):
    assert run_client(site, "submitit", START + ARRAY) == [
        "1_0 COMPLETED (1.0, '1_0') True",
        "1_1 COMPLETED (0.5, '1_1') True",
        "1_2 FAILED True True",
        "1_3 COMPLETED (0.25, '1_3') True",
    ]


@pytest.mark.soak
def test_tasks_on_two_nodes(twins, run_client):
    places = [line.strip("()").split(", ") for line in run_client(twins, "submitit", START + TASKS)]
    assert ["".join(one[:4]) for one in places] == ["0004", "1014", "2104", "3114"]
    assert {one[4] for one in places} == {"'127.0.0.1'", "'127.0.0.2'"}


@pytest.mark.soak
def test_cancel_pending_and_running_tasks(site, run_client):
    assert run_client(site, "submitit", START + CANCEL) == [
        "RUNNING PENDING PENDING",
        "CANCELLED PENDING",
        "CANCELLED CANCELLED CANCELLED UncompletedJobError",
    ]


@pytest.mark.soak
def test_checkpoint_and_requeue_at_the_time_limit(shared, run_client):
    assert run_client(shared, "submitit", START + CHECKPOINT) == [
        "COMPLETED 2 1 1",
        "COMPLETED 1 None 0",
        "COMPLETED 2 1 1",
        "FAILED True",
    ]


@pytest.mark.soak
def test_a_multirun_of_hydra(site, run_client):
    sweep = "+rate=2,3", "+steps=10,100", "hydra.sweep.dir=sweep"
    run_client(site, "hydra_plugins", HYDRA, "--multirun", "hydra/launcher=submitit_slurm", *sweep)
    results = [Path(f"sweep/{number}/result").read_text() for number in range(4)]
    assert results == ["20 1", "200 1", "30 1", "300 1"]
