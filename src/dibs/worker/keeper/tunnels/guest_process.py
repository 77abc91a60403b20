"""Starts a tunnel's command in the same way as the job's own, but in the sandbox or container that it has."""

import os
import time
from contextlib import ExitStack

from dibs.worker.containers import engines
from dibs.worker.containers.commands import Command
from dibs.worker.keeper.job_process import JobProcess, SpawnError
from dibs.worker.keeper.protocol import Launch
from dibs.worker.machine import linux

_START_S, _PAUSE_S = 60, 0.1


def running_container(launch: Launch, keeper_id: str) -> tuple[int, str]:
    """Returns the first process and the address of a job's container, which may still be starting."""
    assert launch.engine
    deadline, name = time.monotonic() + _START_S, engines.name(keeper_id, launch.start)
    while not (found := engines.locate(launch.engine, name, launch.account)):
        if time.monotonic() > deadline:
            raise SpawnError("its container is not running")
        time.sleep(_PAUSE_S)
    return found


class GuestProcess(JobProcess):
    """A command that joins a running job. With `job_pid`, it sees the processes in that job's sandbox."""

    def __init__(self, launch: Launch, stack: ExitStack, job_pid: int | None) -> None:
        super().__init__(launch, stack)
        self._job_pid = job_pid

    def _in_container(
        self, engine: str, argv: list[str], variables: dict[str, str], marker: str, fd: int
    ) -> Command:
        if engines.is_apptainer(engine):  # Its containers share the machine's processes and network.
            return super()._in_container(engine, argv, variables, marker, fd)
        running_container(self._launch, marker)
        self._keep_only_niceness()
        options = ["--tty", f"--env=TERM={variables.get('TERM', 'xterm')}"] if self._start.terminal else []
        return Command(
            [engine, "exec", "--interactive", *options, engines.name(marker, self._start), *argv], {}
        )

    def _run(self, path: str, argv: list[str], variables: dict[str, str], fds: list[int]) -> int:
        """Needs no confined thread, since the tunnel process is a fork of that very thread."""
        return self._spawn_or_fork(path, argv, variables, fds)

    def _namespaces(self) -> list[int]:
        if self._job_pid is None:
            return []
        # Until bubblewrap has started the job, it has only one child, and its namespaces are unfinished.
        deadline = time.monotonic() + _START_S
        while len(inside := linux.descendants(self._job_pid)) < 2:
            if time.monotonic() > deadline:
                raise SpawnError("its sandbox is not running")
            time.sleep(_PAUSE_S)
        opened = linux.open_namespaces(inside[0], "pid")
        opened.append(os.open(f"/proc/{inside[0]}/ns/user", os.O_RDONLY))
        for fd in opened:
            self._stack.callback(os.close, fd)
        return (
            opened if opened[2:] else []
        )  # A bubblewrap that is setuid has no user namespace, and joins none.
