"""A virtual machine with one CPU and no network, driven over a serial line."""

import json
import shlex
import socket
import subprocess

from tests.support.requirements import program
from tests.vm.image import USER, VENV

PATIENCE_S = 400
"""The CPU is emulated, so everything takes some twenty times as long as usual."""


class Machine:
    def __init__(self, folder):
        self._folder = folder
        self._qemu = self._line = None

    def boot(self):
        ours, theirs = socket.socketpair()
        with ours, theirs:
            self._qemu = subprocess.Popen(
                [
                    program("qemu-system-x86_64"),
                    *("-nodefaults", "-display", "none", "-no-reboot", "-nic", "none"),
                    *("-accel", "tcg", "-cpu", "Nehalem", "-smp", "1", "-m", "2048"),
                    *("-kernel", "kernel", "-initrd", "initrd"),
                    *("-append", "root=/dev/vda rw console=ttyS0 quiet"),
                    *("-drive", "file=disk,format=raw,if=virtio,cache=writeback"),
                    *("-chardev", "file,id=console,path=console.log,append=on", "-serial", "chardev:console"),
                    *("-chardev", f"socket,id=line,fd={theirs.fileno()}", "-serial", "chardev:line"),
                ],
                cwd=self._folder,
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )
            ours.settimeout(2 * PATIENCE_S)
            self._line = ours.makefile("rwb")
        assert next(self._answers(), None) == {"booted": True}, (self._folder / "console.log").read_text()
        self.await_state("default.target", "active")

    def cut_power(self):
        """All that the machine's kernel has not written to its disk is lost."""
        if self._qemu:
            self._qemu.kill()
            self._qemu.wait()

    def close(self):
        self.cut_power()
        if self._line:
            self._line.close()

    def _answers(self):
        """They end with the machine, which may be in the middle of one."""
        while (line := self._line.readline()).endswith(b"\n"):
            yield json.loads(line)

    def start(self, script, user=USER, env=None):
        """Yields what `guest.py` says of the script."""
        env = {"PATH": f"{VENV}/bin:/usr/bin:/usr/sbin"} | (env or {})
        self._line.write(json.dumps({"script": script, "user": user, "env": env}).encode() + b"\n")
        self._line.flush()
        return self._answers()

    def run(self, script, status=0, **options):
        stdout = ""
        for answer in self.start(script, **options):
            if "status" in answer:
                assert status in (None, answer["status"]), (script, stdout, answer)
                return subprocess.CompletedProcess(script, answer["status"], stdout, answer["stderr"])
            stdout += answer["line"]
        raise AssertionError(f"the machine stopped during: {script}")

    def output(self, script, **options):
        return self.run(script, **options).stdout.strip()

    def json(self, script, **options):
        return json.loads(self.output(script, **options))

    def until(self, script, **options):
        """Runs it until it succeeds, with pauses that leave the one CPU to what it waits for."""
        loop = shlex.quote(f"until {script}; do sleep 1; done > /dev/null")
        self.run(f"timeout {PATIENCE_S} sh -c {loop}", **options)

    def await_server(self, **options):
        """This starts none, and is far cheaper than a dibs command."""
        self.until('ss -xl | grep -F "${DIBS_HOME:-$HOME/.local/state/dibs/atlas}/api.sock"', **options)

    def await_state(self, unit, state):
        self.until(f"systemctl --user is-active {unit} | grep -x {state}")

    def unit(self, name, field):
        return self.output(f"systemctl --user show --value --property {field} {name}")
