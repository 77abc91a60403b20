"""Real jobs on a worker with `--enforce`, with real Landlock, and stand-ins for the GPUs and their driver.

The limits of cgroups are tested only in the virtual machine.
"""

import os
import sys
from contextlib import closing
from pathlib import Path

import pytest

from tests.support import cuda
from tests.support.live_site import LiveSite, alive, gate, kill, pid_in, until
from tests.support.namespaces import Namespace
from tests.support.nvml import FakeNvml
from tests.support.requirements import lacking, program
from tests.support.terminal import Terminal

CPUS = sorted(os.sched_getaffinity(0))[:2]
SHOW_CPUS = "grep Cpus_allowed_list /proc/self/status | cut -f2"
SHOW_FILES = "cd /dev; for f in nvidia0 nvidia1; do if (: < $f) || (: > $f); then echo $f; fi; done 2> null"


def start_site(folder, *flags, **variables):
    """The worker has two CPUs. GPU 0 has the minor number 1, and is near the second CPU."""
    if len(CPUS) < 2:
        lacking("pinning needs two CPUs")
    nvml = FakeNvml(folder / "nvml")
    nvml.cards[0].set(minor=1, cpus=CPUS[1:])
    nvml.cards[1].set(minor=0)
    env = cuda.add_gpus(machine := Namespace("--mount"), nvml)
    prefix = (*machine.prefix, "taskset", "--cpu-list", ",".join(map(str, CPUS)))
    site = LiveSite(folder / "home", prefix, CUDA_VISIBLE_DEVICES="0,1", **env, **variables)
    site.nvml = nvml
    try:
        yield site.start("--enforce", "--cpu", "2", *flags)
    finally:
        site.close()
        machine.close()


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    yield from start_site(tmp_path_factory.mktemp("enforce"))


def output(site, script, **options):
    job = site.sh(script, **options).wait(60)
    assert job.state == "succeeded", (job.info, job.logs(stderr=True))
    return job.logs().split()


def hold(site, name, **options):
    """Starts a job that lasts until there is a file of its name with `.end`, and returns it with its pid."""
    return site.sh(f"echo $$ > {name}; {gate(name + '.end')}", **options), pid_in(name)


def end(**jobs):
    for name, job in jobs.items():
        Path(f"{name}.end").touch()
        assert job.wait(60).state == "succeeded"


def test_a_job_is_pinned_to_what_it_was_granted_and_its_libraries_are_told(site):
    script = "env -u OMP_NUM_THREADS nproc; echo $OMP_NUM_THREADS ${MKL_NUM_THREADS:--}"
    assert output(site, script, cpu=1) == ["1", "1", "1"]
    assert output(site, script, cpu="1..8") == ["2", "2", "2"]
    assert output(site, script, cpu=0.25, env={"MKL_NUM_THREADS": "5"}) == ["1", "1", "5"]
    assert output(site, script, cpu=1.5, env={"OMP_NUM_THREADS": "3"}) == ["2", "3", "-"]
    assert output(site, SHOW_CPUS, device=0) == [str(CPUS[1])]
    with site.client.lease(cpu=1) as lease:
        assert output(site, script, lease=lease.id) == ["1", "1", "1"]


def test_jobs_keep_off_each_others_cpus_even_from_a_prefetch_queue_and_after_a_restart(site):
    job, pid = hold(site, "long")
    (own,) = os.sched_getaffinity(pid)
    (other,) = set(CPUS) - {own}
    site.sh(f"{SHOW_CPUS} >> seen", array="1-40").wait(60)
    assert Path("seen").read_text().split() == [str(other)] * 40
    kill(before := site.worker_pid)
    until(lambda: site.worker_pid not in (None, before))
    assert output(site, SHOW_CPUS) == [str(other)]
    end(long=job)


def test_an_interpreter_keeps_its_cpu_and_its_fence_from_call_to_call(site):
    def look():
        import os

        return (
            os.getpid(),
            os.sched_getaffinity(0),
            os.environ["OMP_NUM_THREADS"],
            os.system(": < /dev/nvidia0"),
        )

    with site.client.executor(cpu=1) as executor:
        first = executor.submit(look).result(60)
        assert first[2] == "1" and first[3]
        assert {int(*output(site, SHOW_CPUS))} == set(CPUS) - first[1]
        assert executor.submit(look).result(60) == first


def test_a_job_opens_only_its_own_gpus_whatever_its_keeper_ran_before(site):
    script = f"echo ${{CUDA_VISIBLE_DEVICES:--}}; {SHOW_FILES}"
    assert output(site, script) == ["-"]
    assert output(site, script, device=0) == [cuda.full_uuid(1), "nvidia1"]
    assert output(site, script, device=1, gpu=0.5) == [cuda.full_uuid(0), "nvidia0"]
    assert output(site, script, gpu=2)[1:] == ["nvidia0", "nvidia1"]
    assert output(site, "true", prepare=f"({SHOW_FILES}) > {Path.cwd()}/prepared") == []
    assert Path("prepared").read_text() == ""


def test_a_fenced_job_can_do_the_usual_things_but_gain_no_privileges(site):
    move = f'{sys.executable} -Sc \'import os; os.openpty(); os.rename("a/file", "b/file")\''
    script = f"mkdir a b; echo moved > a/file; {move}; : > /dev/nvidiactl; cat b/file > /dev/stdout"
    assert output(site, f"set -e; {script}; grep NoNewPrivs /proc/self/status") == [
        "moved",
        "NoNewPrivs:",
        "1",
    ]


def test_a_job_over_its_share_of_a_gpu_is_stopped_and_its_neighbour_lives(site):
    modest, modest_pid = hold(site, "modest", device=0, gpu_mem="8GiB")
    greedy = site.sh("sleep 100 & echo $! > child; echo $$ > greedy; wait", device=0, gpu=0.25, grace="10m")
    pids = pid_in("greedy"), pid_in("child")
    card = site.nvml.cards[0].use(modest_pid, mem=8 << 30).use(pids[0], mem=3 << 30)
    card.use(pids[1], mem=4 << 30)
    assert (greedy.wait(60).state, greedy.reason) == ("failed", "gpu-memory")
    assert greedy.info["detail"] == "it used 7GiB of GPU 0, over its share of 6GiB"
    assert alive(modest_pid) and not any(map(alive, pids))
    end(modest=modest)


def test_worker_ls_and_doctor_say_what_is_enforced_and_why_not_the_rest(site):
    (worker,) = site.client.workers()
    assert worker["enforces"] == ["pinning", "gpu-access", "gpu-memory"]
    why_not = "cgroup-cpu, cgroup-memory, cgroup-pids: its machine does not run systemd"
    assert f"enforces pinning, gpu-access, gpu-memory; not {why_not}" in site.dibs("worker", "ls").stdout
    found = [one for one in site.json("doctor", status=None)["findings"] if one["check"] == "enforce"]
    assert [one["level"] for one in found] == ["ok", "warning"] and why_not in found[1]["message"]


def test_nothing_is_enforced_by_default(shared):
    assert shared.client.workers()[0]["enforces"] == []
    script = "env -u OMP_NUM_THREADS nproc; echo ${RAYON_NUM_THREADS:--}"
    assert output(shared, script, clean_env=True) == [str(len(os.sched_getaffinity(0))), "-"]


@pytest.mark.soak
def test_a_joined_worker_remembers_the_flag_and_doctor_there_reports_it(fleet):
    def advice():
        found = worker.json("doctor", status=None)["findings"]
        return next(one["message"] for one in found if one["check"] == "enforce")

    cuda.hide_systemd(machine := Namespace("--mount"))
    with closing(machine):
        server = fleet.server()
        worker = fleet.worker("w", "--enforce", site=fleet.home("w", machine.prefix))
        worker.dibs("worker", "stop")
        worker.dibs("worker", "start")
        assert server.client.workers()[0]["enforces"] == ["pinning"]
        assert advice() == "the worker w enforces pinning"
        worker.dibs("worker", "stop")
        assert "leaves out flags of the last: --enforce" in worker.dibs("worker", "start", "--cpu", 1).stderr
        assert "start the server or worker with --enforce" in advice()


@pytest.mark.soak
def test_a_shell_is_confined_like_any_job(site):
    with closing(Terminal(site)) as terminal:
        terminal.type("dibs shell --device 0")
        terminal.type(f"echo confined: $({SHOW_FILES}) $({SHOW_CPUS}) $(tty | cut -c1-8); exit")
        terminal.expect(f"confined: nvidia1 {CPUS[1]} /dev/pts")


@pytest.fixture
def strict_site(tmp_path):
    yield from start_site(tmp_path, FAKE_DRIVER="strict")


@pytest.mark.soak
def test_a_worker_whose_driver_fails_behind_a_fence_does_not_fence(strict_site):
    strict_site.dibs("server", "restart")
    (worker,) = strict_site.client.workers()
    assert worker["not_enforced"]["gpu-access"] == "a process that was fenced to GPU 0 saw 0 GPUs"
    script = f"echo $CUDA_VISIBLE_DEVICES; {SHOW_FILES}; {SHOW_CPUS}"
    assert output(strict_site, script, device=0) == ["0", "nvidia0", "nvidia1", str(CPUS[1])]


@pytest.fixture
def sandboxing_site(tmp_path):
    program("bwrap")
    yield from start_site(tmp_path, "--shared", "--listen", "127.0.0.1:0")


@pytest.mark.soak
def test_another_users_job_is_pinned_and_kept_off_other_gpus_in_its_sandbox(sandboxing_site, tmp_path):
    token = sandboxing_site.dibs("token", "create", "--role", "user", "--user", "ben").stdout.strip()
    ben = LiveSite(tmp_path / "ben", DIBS_TOKEN=token)
    script = f"id -un; {SHOW_FILES}; {SHOW_CPUS}"
    done = ben.dibs("run", "--cwd", "/", "--device", "0", "--shell", script)
    assert done.stdout.split() == ["nobody", "nvidia1", str(CPUS[1])]
    assert "enforces pinning" in ben.dibs("worker", "ls").stdout


def test_a_command_of_dibs_exec_has_the_jobs_cpu_and_fence_and_may_debug_the_job(site):
    job, pid = hold(site, "entered", device=0)
    script = f"{SHOW_CPUS}; echo $OMP_NUM_THREADS; readlink /proc/{pid}/exe > /dev/null && {SHOW_FILES}"
    assert job.exec(script, shell=True).stdout.decode().split() == [str(CPUS[1]), "1", "nvidia1"]
    end(entered=job)


@pytest.mark.soak
def test_a_paused_job_gives_its_cpu_back_and_resumes_on_one_that_is_free(site):
    (first, first_pid), (second, second_pid) = hold(site, "first"), hold(site, "second")
    lent, other = os.sched_getaffinity(first_pid), os.sched_getaffinity(second_pid)
    first.pause()
    third, third_pid = hold(site, "third")
    assert os.sched_getaffinity(third_pid) == lent
    end(second=second)
    first.resume()
    assert os.sched_getaffinity(first_pid) == other
    kill(site.worker_pid)
    end(third=third)
    assert output(site, SHOW_CPUS) == [str(min(lent))]
    end(first=first)
