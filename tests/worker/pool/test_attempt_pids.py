"""Which attempt a process belongs to."""

import os
import subprocess

from dibs.system.home import account_name
from dibs.worker.pool.attempt_pids import attempts_of, checked_root


def test_a_process_belongs_to_the_attempt_of_its_nearest_root():
    with subprocess.Popen(
        ["sh", "-c", "exec 3<&0; cat <&3 & echo $!; wait"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as shell:
        child = int(shell.stdout.readline())
        pids = [child, shell.pid, os.getpid(), os.getppid(), 2**22 + 1]
        assert attempts_of(pids, {shell.pid: (1, 0, 1), os.getpid(): None}) == {
            child: (1, 0, 1),
            shell.pid: (1, 0, 1),
            os.getpid(): None,
        }


def test_an_attached_users_keeper_can_name_only_that_users_processes():
    assert checked_root(os.getpid(), None) == checked_root(os.getpid(), account_name()) == os.getpid()
    assert checked_root(os.getpid(), "someone-else") is None
    assert checked_root(0, None) is None
