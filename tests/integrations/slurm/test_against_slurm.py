"""The same jobs on a real Slurm and on dibs, and what the commands of each print about them."""

import re
import shlex
from pathlib import Path

import pytest

from tests.support.live_site import until

SCRIPTS = {
    "running": "-w node1 -c 2 --mem=1536M -t 1:30:00 --gres=gpu:1 -o out-%x.txt",
    "wide": "-N 2 -n 2 --mem=100M -t 1-2",
    "a-long-name": "--hold --array=1-5,9%2 --mem=2G -t 5",
    "follower": "--dependency=afterok:{running} --mem=100M -t 5",
    "blocked": "-w node1 -c 4 --mem=100M -t 5",
}
LINES = """
squeue -S i
squeue -l -S i -t R,PD -u root
squeue -h -t pd -S -i -o '%j|%T|%r|%E|%K|%D|%C|%m|%l|%L'
squeue -j {running},{wide} -S i -o 'x%.10j %5t%N|%b|%c|%d|%U|%o|%Z'
squeue -r -n a-long-name -S i -o %.12i
squeue --noheader --format='%i %t' --job '{running}'
squeue -j {a-long-name}_3 -o '%i %K %F'
squeue -w node2 -O Name,State:.12,NumNodes:|,NumCPUs:6x,TimeLimit:0
squeue --me -j{running} -O Name,UserName,NodeList,MinMemory,ReasonList,RestartCnt,StateCompact,cpus-per-task
squeue -j 9999
squeue -h -S i -u no-such-user,root -o %j
squeue -j 9998,9999
sinfo -o '%.5a %.6D %.6t %N'
sinfo -o '%N|%c|%m|%C|%F|%A'
sinfo -N -o '%9N %.6D %6t %T %z'
sinfo -h -t idle -o %D
sinfo -n node2 -O NodeList,CPUsState:.10,AllocMem
sinfo -R
scontrol show hostnames a[08-10,3],b
scontrol show hostlist a1,a2,a3,b,a07,a08,a10,c9,c10
scontrol show hostlistsorted n3,n1,n2
scontrol show job 9999
scontrol show node none
scontrol hold 9999
scontrol requeue {follower}
scancel 9999
scancel -u no-such-user
scancel
"""
KEYS = """JobName JobState Reason Restarts BatchFlag ExitCode TimeLimit NodeList BatchHost NumCPUs NumTasks
CPUs/Task MinMemoryNode Command WorkDir StdIn StdOut StdErr TresPerNode UserId"""


def submit_all(submit):
    jobs = {}
    for name, options in SCRIPTS.items():
        path = Path(f"{name}.sh").absolute()
        path.write_text(f"#!/bin/bash\n#SBATCH -p main -J {name} {options.format(**jobs)}\nsleep 600\n")
        jobs[name] = submit(path)
    return jobs


def without_ids(text, jobs):
    """Replaces each id with a letter and each clock with zeros, and keeps the columns in their places."""
    text = re.sub(r"(?m)^\w{3} \w{3} \d\d [\d:]{8} \d{4}$", "DATE", text)
    text = re.sub(r"(?<= )0:\d\d(?= )", "0:00", text)
    letters = dict(zip(jobs.values(), "ABCDE", strict=True))
    number = rf"({'|'.join(letters)})"
    text = re.sub(rf"(?m)^( +){number}(?=_|\b)", lambda m: letters[m[2]].rjust(len(m[0])), text)
    return re.sub(rf"(?m)(?:^|(?<=afterok:)|(?<=_3 3 )){number}(?=[_ (]|$)", lambda m: letters[m[1]], text)


def test_the_commands_print_what_slurms_do(slurm, twins, command):
    try:
        theirs = submit_all(lambda path: slurm.run("sbatch", "--parsable", path).stdout.strip())
        ours = submit_all(lambda path: command(twins, f"sbatch --parsable {path}").strip())
        settled = ["None", "None", "JobHeldUser", "Dependency", "Resources"]
        until(lambda: slurm.run("squeue", "-hS", "i", "-o%r").stdout.split() == settled)
        until(lambda: command(twins, "squeue -h -t R -o %j").split() == ["running", "wide"])

        printed, expected = {}, {}
        for line in LINES.strip().splitlines():
            done = slurm.run(*shlex.split(line.format(**theirs)), status=None)
            said = command(twins, line.format(**ours), done.returncode)
            if not done.returncode:
                expected[line], printed[line] = without_ids(done.stdout, theirs), without_ids(said, ours)
        differing = [
            f"$ {one}\n{expected[one]}{printed[one]}" for one in expected if expected[one] != printed[one]
        ]
        assert not differing, "\n".join(differing)

        def record(text):
            pairs = dict(word.partition("=")[::2] for word in text.split())
            return {key: pairs.get(key) for key in KEYS.split()}

        real = slurm.run("scontrol", "show", "job", theirs["running"]).stdout
        assert record(command(twins, f"scontrol show job {ours['running']}")) == record(real)
    finally:
        slurm.cancel_all()
        command(twins, "scancel --me")


LISTENER = """#!/bin/bash
for name in USR1 USR2; do trap "echo $name >> $1" $name; done
[[ $1 == script ]] && { trap : USR1; srun bash listen.sh step; echo srun > ended; } &
echo ready >> $1
while :; do sleep 0.05; done
"""


@pytest.mark.soak
def test_signals_reach_the_same_processes(slurm, twins, command, monkeypatch, tmp_path):
    def outcomes(name, run):
        (folder := tmp_path / name).mkdir()
        monkeypatch.chdir(folder)
        Path("listen.sh").write_text(LISTENER)

        def heard(who):
            return Path(who).read_text().split() if Path(who).exists() else []

        job = run("sbatch --parsable listen.sh script", 0).strip()
        held = run("sbatch --parsable --hold listen.sh script", 0).strip()
        until(lambda: heard("step") and heard("script"))
        run(f"scancel --signal=USR1 {job}", 0)
        until(lambda: "USR1" in heard("step"))
        run(f"scancel --batch --signal=USR2 {job}", 0)
        until(lambda: "USR2" in heard("script"))
        found = heard("step"), heard("script")
        run(f"scancel --full --signal=USR1 {job}", 0)
        until(lambda: "USR1" in heard("script") and heard("step").count("USR1") > 1)
        run(f"scancel --signal=USR2 {job}", 0)
        until(lambda: "USR2" in heard("step"))
        assert heard("ended") == []
        run(f"scancel --signal=KILL {job} {held}", 0)
        until(lambda: not run("squeue -h", 0))
        run(f"scancel {job}", 0)
        for gone in (job, 9999):
            run(f"scancel --signal=USR1 {gone}", 1)
        return found

    try:
        real = outcomes("slurm", lambda line, status: slurm.run(*line.split(), status=status).stdout)
        assert outcomes("dibs", lambda line, status: command(twins, line, status)) == real
    finally:
        slurm.cancel_all()
