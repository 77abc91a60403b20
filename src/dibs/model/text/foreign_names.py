"""What other schedulers, such as Slurm, PBS, LSF and Kubernetes, call the commands and options of dibs.

dibs does not accept these names. It uses them to answer an unknown name by its meaning, where the nearest
spelling would mislead: `--max-time` is nearest to `--max-running`, but means `--time`.
"""

from collections.abc import Collection, Iterable

from dibs.model.errors import InvalidError

_COMMANDS = {
    "submit": "qsub bsub condor_submit add enqueue create start",
    "submit --sbatch SCRIPT": "sbatch",
    "run": "srun",
    "shell": "salloc alloc qrsh qlogin interactive",
    "ls": "squeue qstat bjobs condor_q sacct list ps jobs status history get",
    "show": "scontrol describe info inspect",
    "logs": "log tail cat output bpeek follow",
    "cancel": "scancel qdel bkill condor_rm kill stop delete rm remove abort",
    "hold": "qhold",
    "unhold": "qrls release",
    "pause": "bstop suspend freeze",
    "resume": "bresume unpause continue",
    "update": "qalter bmod edit modify",
    "retry": "restart resubmit",
    "why": "sprio explain",
    "worker ls": "sinfo pbsnodes bhosts qhost condor_status nodes hosts workers",
    "usage": "sreport sshare",
    "book add": "reserve reservation",
    "fetch": "cp download",
    "--help": "help",
    "--version": "version",
}
_OPTIONS = {
    "time": "t W max-time maxtime time-limit timelimit walltime wall-time timeout runtime duration",
    "for": "t time length duration walltime",
    "cpu": "c cpus cores ncpus num-cpus threads cpus-per-task",
    "mem": "m memory ram max-mem max-memory mem-per-cpu mem-per-gpu",
    "gpu": "G g gpus ngpus num-gpus gres gpus-per-node gpus-per-task",
    "gpu-mem": "vram gpu-memory",
    "nodes": "N nnodes num-nodes",
    "name": "J job-name jobname",
    "array": "a",
    "max-running": "j jobs parallel parallelism concurrency max-parallel max-jobs throttle",
    "after": "d dependency depend depends depends-on afterok hold-jid needs",
    "after-any": "afterany",
    "after-each": "aftercorr",
    "after-failure": "afternotok",
    "notify": "mail-type",
    "notify-email": "mail-user",
    "at": "begin start start-time delay",
    "cron": "schedule every repeat",
    "retries": "retry max-retries attempts backoff-limit",
    "preemptible": "requeue spot",
    "priority": "nice prio",
    "require": "C w constraint nodelist exclude host worker node partition queue node-selector",
    "resource": "l licenses",
    "disk": "tmp storage",
    "group": "A account project",
    "cwd": "D chdir workdir working-dir directory",
    "env": "export environment",
    "shell": "wrap",
    "image": "container container-image docker",
    "log-file": "o e log error stdout stderr",
    "booking": "reservation",
    "tty": "pty interactive",
    "dry-run": "test-only",
    "user": "u me",
    "state": "states status",
    "tail": "n lines",
}


def command_hint(name: str, known: Collection[str]) -> str | None:
    meant = next((command for command, names in _COMMANDS.items() if name.lower() in names.split()), None)
    if meant:
        return f"use dibs {meant}"
    return (close := _misspelt(name, known)) and f"did you mean {close!r}?"


def option_meant(name: str, known: Collection[str]) -> str | None:
    """Returns the known option that means the same, or else the one that `name` misspells.

    The names have hyphens between their words, and none in front.
    """
    same = (option for option, names in _OPTIONS.items() if option in known and name in names.split())
    return next(same, None) or _misspelt(name, known)


def check_options(given: Iterable[str], known: Collection[str]) -> None:
    """Refuses an unknown key of a job file, or an unknown keyword in Python."""
    for key in given:
        if key not in known:
            meant = option_meant(key.replace("_", "-"), [name.replace("_", "-") for name in known])
            hint = meant and f"did you mean {meant.replace('-', '_')!r}?"
            raise InvalidError(f"unknown key {key[:100]!r}", hint)


def _misspelt(name: str, known: Collection[str]) -> str | None:
    import difflib

    name = name[:100].lower()
    begun = [one for one in known if len(name) > 2 and one.startswith(name)]
    return next(iter(difflib.get_close_matches(name, known, n=1, cutoff=0.72) or begun), None)
