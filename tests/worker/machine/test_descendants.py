"""A keeper measures its processes again only if one of them has run."""

import subprocess

from dibs.worker.machine.descendants import Descendants
from tests.support.live_site import until


def test_a_sleeping_tree_keeps_its_version_until_a_process_runs():
    processes = Descendants()

    def is_unchanged():
        version = processes.version
        processes.refresh()
        return processes.version == version

    with subprocess.Popen(["sh", "-c", "read line; cat; true"], stdin=subprocess.PIPE, bufsize=0) as shell:
        until(lambda: is_unchanged() and shell.pid in processes.pids)
        before = set(processes.pids)
        shell.stdin.write(b"\n")
        until(lambda: not is_unchanged())
        until(lambda: is_unchanged() and set(processes.pids) - before)
