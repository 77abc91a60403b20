"""Has the kernel limit a job's CPU time, memory and processes, in a cgroup that systemd has delegated.

A keeper asks systemd for a *scope* of its own, and makes cgroups only inside that. A scope is no part of the
worker's unit, so the limits outlast a restart of that unit. systemd removes a scope once it is empty.

    dibs-keeper-XXXX.scope/keeper    the keeper, with no limits
    dibs-keeper-XXXX.scope/job-N     the processes of one attempt, or of one interpreter
"""

import os
import subprocess
import time
from contextlib import suppress
from pathlib import Path

from dibs.model.resources import CPU, MEM, PEAK, Amounts
from dibs.model.text.units import WHOLE
from dibs.system.home import account_name

CONTROLLERS = ("cpu", "memory", "pids")
_PROCESSES_PER_CPU = 2048
"""The most processes and threads that a job may have, for each CPU or part of a CPU that it was granted."""
_PERIOD_US, _LEAST_QUOTA_US = 100_000, 1000
_ROOT = Path("/sys/fs/cgroup")
_SYSTEMD_S = 20
_START_UNIT = (
    *("org.freedesktop.systemd1", "/org/freedesktop/systemd1", "org.freedesktop.systemd1.Manager"),
    *("StartTransientUnit", "ssa(sv)a(sa(sv))"),
)


class NotDelegatedError(Exception):
    """systemd does not delegate a cgroup to this account. The message says why."""


def check_systemd() -> None:
    """Raises NotDelegatedError unless there is a systemd to ask, which lasts as long as this process."""
    if not os.path.isdir("/run/systemd/system"):
        raise NotDelegatedError("its machine does not run systemd")
    if not (_ROOT / "cgroup.controllers").exists():
        raise NotDelegatedError("its machine does not use cgroup v2")
    uid, name = os.getuid(), account_name()
    if uid and not (
        os.path.exists(f"/var/lib/systemd/linger/{name}") or f"user@{uid}.service" in _own().parts
    ):
        raise NotDelegatedError(f"systemd may end the jobs at a logout; run loginctl enable-linger {name}")


class Scope:
    """The scope that this process has moved into."""

    def __init__(self) -> None:
        """Raises NotDelegatedError or OSError."""
        check_systemd()
        self._folder = _enter_scope()
        offered = (self._folder / "cgroup.controllers").read_text().split()
        self.controllers = [name for name in CONTROLLERS if name in offered]
        # A cgroup that limits those below it may hold no process itself.
        (self._folder / "keeper").mkdir()
        join(self._folder / "keeper")
        (self._folder / "cgroup.subtree_control").write_text(" ".join(f"+{one}" for one in self.controllers))
        self._made = 0

    def new_cgroup(self, grant: Amounts, mem_limit_bytes: int | None) -> Path:
        """Replaces the last cgroup, which would still be charged for what its job left in /dev/shm."""
        with suppress(OSError):
            (self._folder / f"job-{self._made}").rmdir()
        self._made += 1
        (folder := self._folder / f"job-{self._made}").mkdir()
        for name, value in limits(grant, mem_limit_bytes).items():
            if (folder / name).exists():  # A controller, or the accounting of swap, may be missing.
                (folder / name).write_text(value)
        return folder


def limits(grant: Amounts, mem_limit_bytes: int | None) -> dict[str, str]:
    """Returns the text for each of a cgroup's files."""
    granted = dict(grant)
    found = {
        "cpu.max": f"{max(_LEAST_QUOTA_US, granted[CPU] * _PERIOD_US // WHOLE)} {_PERIOD_US}",
        "pids.max": str(-(-granted[CPU] // WHOLE) * _PROCESSES_PER_CPU),
    }
    if mem_limit_bytes:
        swap_bytes = max(0, granted.get(PEAK, 0) - granted.get(MEM, 0))
        found |= {"memory.max": str(mem_limit_bytes), "memory.swap.max": str(swap_bytes)}
        found["memory.oom.group"] = "1"  # The kernel kills the whole job, and not just one process.
    return found


def join(cgroup: Path) -> None:
    (cgroup / "cgroup.procs").write_text("0")


def set_memory_limit(cgroup: Path, limit_bytes: int) -> None:
    if (cgroup / "memory.max").exists():
        (cgroup / "memory.max").write_text(str(limit_bytes))


def kill_together(cgroup: Path, together: bool) -> None:
    """Sets whether the kernel kills all the cgroup's processes when its memory runs out, or only one."""
    with suppress(OSError):
        (cgroup / "memory.oom.group").write_text(str(int(together)))


def memory_kills(cgroup: Path) -> int:
    with suppress(OSError):
        counts = dict(line.split() for line in (cgroup / "memory.events").read_text().splitlines())
        return int(counts.get("oom_kill", 0))
    return 0


def _own() -> Path:
    return _ROOT / Path("/proc/self/cgroup").read_text().partition("0::/")[2].partition("\n")[0]


def _enter_scope() -> Path:
    name, uid = f"dibs-keeper-{os.urandom(8).hex()}.scope", os.getuid()
    properties = [
        ("PIDs", "au", "1", str(os.getpid())),
        ("Delegate", "b", "true"),  # This also keeps systemd from stopping the scope after an OOM kill.
        ("TasksMax", "t", str(2**64 - 1)),
        ("CollectMode", "s", "inactive-or-failed"),
    ]
    arguments = [name, "fail", str(len(properties)), *(word for one in properties for word in one), "0"]
    done = subprocess.run(
        [
            "busctl",
            "--user" if uid else "--system",
            f"--timeout={_SYSTEMD_S}",
            "call",
            *_START_UNIT,
            *arguments,
        ],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        env={"PATH": os.environ.get("PATH", os.defpath), "XDG_RUNTIME_DIR": f"/run/user/{uid}"},
    )
    if done.returncode:
        raise NotDelegatedError(f"systemd cannot be asked for a cgroup ({done.stderr.strip()})")
    # systemd answers before it moves the process.
    deadline = time.monotonic() + _SYSTEMD_S
    while (folder := _own()).name != name:
        if time.monotonic() > deadline:
            raise NotDelegatedError(f"systemd did not start the unit {name}; its journal may say why")
        time.sleep(0.002)
    return folder
