"""The same scripts, given to a real Slurm and to dibs."""

import re
from pathlib import Path

import pytest

from dibs.cli.common import connect
from dibs.integrations.sbatch.job import submission
from dibs.model.errors import InvalidError
from dibs.model.text.units import MINUTE, parse_duration, parse_size
from tests.support.live_site import until

SCRIPTS = Path(__file__).with_name("scripts")
ARGUMENTS = ("a b", "{}", "--flag", "$HOME'")
ENVIRONMENT = {
    "KEPT": "kept",
    "DROPPED": "there",
    "name": "own",
    "step": "own",
    "BASH_FUNC_greet%%": '() { echo "hello $1"; }',
}
STEP_DELAYED = re.compile(
    r"srun: (Job \d+ step creation \w+ disabled, retrying.*|Step created for job \d+)\n"
)
"""What Slurm says when a step comes before it has cleared the last one away, as on a busy machine."""


def prepared(name):
    folder = Path(name).absolute()
    (folder / "sub").mkdir(parents=True)
    (folder / "sub/old.txt").write_text("from before\n")
    (folder / "sub/old.in").write_text("input\n")
    return folder


def files(folder, job):
    found = (path for path in folder.rglob("*") if path.is_file())
    own_id = re.compile(rf"(?<=slurm-){job}|(?<=sweep_){job}")
    return {
        own_id.sub("ID", str(path.relative_to(folder))): STEP_DELAYED.sub("", path.read_text())
        for path in found
    }


@pytest.mark.parametrize(
    ("script", "status"),
    [
        ("variables.sh", 3),
        ("array.sh", 0),
        ("exports.py", 0),
        ("exports_all.sh", 0),
        ("steps.sh", 0),
        ("gpus.sh", 0),
        ("nodes.sh", 4),
        ("spread.sh", 0),
    ],
)
def test_a_script_leaves_the_same_files_and_status(script, status, slurm, twins):
    theirs, ours, path = prepared("slurm"), prepared("dibs"), SCRIPTS / script
    before = files(ours, "")
    real = slurm.run("sbatch", "--parsable", path, *ARGUMENTS, cwd=theirs, env=ENVIRONMENT).stdout.strip()
    job = twins.dibs("submit", "--sbatch", path, "--", *ARGUMENTS, cwd=ours, env=ENVIRONMENT).stdout.strip()
    ended = twins.client.job(job).wait(timeout="60s")
    until(lambda: not slurm.jobs(), 60)
    assert files(ours, job) == files(theirs, real) != before
    assert ended.exit_code == status
    assert f"ExitCode={status}:0" in slurm.run("scontrol", "show", "job", real).stdout
    assert not list(ours.glob(".dibs*"))


HEADERS = [
    *(
        f"--time={time}"
        for time in ("90", "2:01", "1:02:03", "1-2", "1-2:3", "1-2:3:4", "0", "UNLIMITED", "0:90")
    ),
    *(f"--time={time}" for time in ("1h", "1:2:3:4", "1.5")),
    *(f"--mem={size}" for size in ("300", "2G", "2gb", "1500K", "1.5G", "lots")),
    "-t5 -Jshort -n 3",
    "--tim 5",
    "--job=abbreviated --cpus-per-t 2",
    "-J a#b",
    "-J 'a # b'",
    r"-J a\ b",
    r"-J a\#b",
    '-J a"b c"d',
    "-J first\n#SBATCH -J second",
    "-J\n#SBATCH carried",
    "-J a b",
    "--job-name = a",
    "--no-such-option",
    "--hold=1",
    "-HJ clustered",
    "-n 0",
    "-c",
    "-n2 -c2 --mem-per-cpu=100",
    "--mem=1G --mem-per-cpu=100",
    "-N2 --ntasks-per-node=2",
    "-N2 -n1",
    "-N1-2",
    "-N2 -c3",
    "--gpus=2 --cpus-per-gpu=2",
    "--gres=gpu",
    "--gres=gpu:a100",
    "--gres=gpu:0",
    "-n2 --gpus-per-task=1",
    "-G a100:2",
    "--nice",
    "--nice=7",
    "--nice 7",
    "--signal=NOSUCH",
    "--open-mode=sideways",
    "--array=5-1",
    "--dependency=sometime:1",
]


def test_directives_are_read_alike_and_refused_alike(slurm, twins, monkeypatch):
    monkeypatch.setenv("DIBS_HOME", str(twins.home))
    connection = connect(may_start=False)
    theirs, ours = {}, {}
    for header in HEADERS:
        Path("job.sh").write_text(f"#!/bin/sh\n#SBATCH {header}\ntrue\n")
        theirs[header] = as_slurm_reads_it(slurm)
        try:
            spec = submission("job.sh", (), {}, connection).workflow["steps"][""]
        except InvalidError:
            ours[header] = None
            continue
        nodes = spec.get("nodes", 1)
        mem_bytes = parse_size(spec["mem"].partition("..")[0]) if "mem" in spec else None
        ours[header] = {
            "name": spec["name"],
            "minutes": parse_duration(spec["time"]) // MINUTE if "time" in spec else None,
            "nodes": nodes,
            "cpus": nodes * spec["cpu"],
            "gpus": nodes * spec.get("gpu", 0),
            "mem": mem_bytes if "--mem" in header else None,
            "nice": -spec.get("priority", 0),
        }
        if theirs[header] and "--mem" not in header:
            theirs[header]["mem"] = None
    slurm.cancel_all()
    assert ours == theirs


def as_slurm_reads_it(slurm):
    done = slurm.run("sbatch", "--parsable", "--hold", "job.sh", status=None)
    if done.returncode:
        return None
    shown = slurm.run("scontrol", "show", "job", done.stdout.strip()).stdout
    limit = re.search(r"TimeLimit=(\S+)", shown)[1]
    asked = dict(pair.split("=") for pair in re.search(r"TRES=(\S+)", shown)[1].split(","))
    gpus = re.search(r"TresPer(Node|Job|Task)=gres.gpu(?::a100)?(?::(\d+))?", shown)
    times = {"Node": int(asked["node"]), "Job": 1, "Task": int(re.search(r"NumTasks=(\d+)", shown)[1])}
    gpu_count = times[gpus[1]] * int(gpus[2] or 1) if gpus else 0
    per_gpu = re.search(r"CpusPerTres=gres.gpu:(\d+)", shown)
    return {
        "name": re.search("JobName=(.*)", shown)[1],
        # A job with no limit is shown the partition's.
        "minutes": None if limit in ("UNLIMITED", "2-00:00:00") else parse_duration(limit) // MINUTE,
        "nodes": int(asked["node"]),
        "cpus": gpu_count * int(per_gpu[1]) if per_gpu else int(asked["cpu"]),
        "gpus": gpu_count,
        "mem": parse_size(asked["mem"]),
        "nice": int(re.search(r"Nice=(\S+)", shown)[1]),
    }
