"""The same jobs on a real Slurm and on dibs, and what the commands of each print about them."""

import re
import shlex
from pathlib import Path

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
    text = re.sub(rf"(?m)^( +){number}\b", lambda m: letters[m[2]].rjust(len(m[0])), text)
    return re.sub(rf"(?m)(?:^|(?<=afterok:)|(?<=_3 3 )){number}(?=[_ (]|$)", lambda m: letters[m[1]], text)


def test_the_commands_print_what_slurms_do(slurm, twins, command):
    try:
        theirs = submit_all(lambda path: slurm.run("sbatch", "--parsable", path).stdout.strip())
        ours = submit_all(lambda path: twins.submit("--sbatch", path))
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
