"""Hosts and accounts in namespaces of the test's own making, so that the machine itself is left as it was."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import dibs
from tests.support.requirements import program, root


class Namespace:
    """Lasts as long as the process that holds it."""

    def __init__(self, kind):
        root("make namespaces")
        script = "echo; exec cat"
        self._holder = subprocess.Popen(
            ["unshare", kind, "sh", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        self._holder.stdout.readline()
        self.pid = self._holder.pid
        self.prefix = ("nsenter", "--target", str(self.pid), kind)

    def run(self, *command):
        return subprocess.run(
            [*self.prefix, *map(str, command)], check=True, stdout=subprocess.PIPE, text=True
        ).stdout

    def close(self):
        self._holder.communicate()


class Network:
    """Hosts at 10.77.0.N on one bridge, which lies in the first."""

    def __init__(self, hosts):
        ip = program("ip")
        self.hosts = [Namespace("--net") for _ in range(hosts)]
        first = self.hosts[0]
        first.run(ip, "link", "add", "lan", "type", "bridge")
        for number, host in enumerate(self.hosts):
            if number:
                first.run(
                    ip, "link", "add", f"to{number}", "type", "veth", "peer", "name", "lan", "netns", host.pid
                )
                first.run(ip, "link", "set", f"to{number}", "master", "lan", "up")
            host.run(ip, "address", "add", f"{self.address(number)}/24", "dev", "lan")
            for device in ("lo", "lan"):
                host.run(ip, "link", "set", device, "up")

    @staticmethod
    def address(number):
        return f"10.77.0.{number + 1}"

    def _drop(self, number, rule):
        chain = f"chain input {{ type filter hook input priority 0; {rule} drop; }}"
        self.hosts[number].run(program("nft"), f"table inet test {{ {chain}; }}")

    def allow_only_outbound(self, number):
        self._drop(number, "iifname lan tcp flags & (syn | ack) == syn")

    def cut_off(self, number):
        self._drop(number, "iifname lan")
        chain = "chain output { type filter hook postrouting priority 0; oifname lan drop; }"
        self.hosts[number].run(program("nft"), f"table inet test {{ {chain}; }}")

    def heal(self, number):
        self.hosts[number].run(program("nft"), "flush ruleset")

    def close(self):
        for host in self.hosts:
            host.close()


class Accounts:
    """A view of this machine that has three more accounts, and a /var/tmp of its own."""

    UIDS = (("ada", 61001), ("bob", 61002), ("svc", 61003))

    def __init__(self):
        self.namespace = namespace = Namespace("--mount")
        self.folder = Path(tempfile.mkdtemp(prefix="dibs-test-", dir="/tmp"))
        self.folder.chmod(0o755)
        self.common = self._make("common", 0o1777)
        for name, uid in self.UIDS:
            os.chown(self._make(name, 0o700), uid, uid)
        entries = {
            "passwd": [f"{name}:x:{uid}:{uid}::{self.folder / name}:/bin/sh\n" for name, uid in self.UIDS],
            "group": [*(f"{name}:x:{uid}:\n" for name, uid in self.UIDS), "lab:x:61000:ada\n"],
            **{table: ["ada:610000000:65536\n"] for table in ("subuid", "subgid")},
        }
        for table, lines in entries.items():
            (self.folder / table).write_text(Path("/etc", table).read_text() + "".join(lines))
            (self.folder / table).chmod(0o644)
            namespace.run("mount", "--bind", self.folder / table, f"/etc/{table}")
        namespace.run("mount", "--bind", self._make("var-tmp", 0o1777), "/var/tmp")
        self._expose_python()

    def _make(self, name, mode):
        (self.folder / name).mkdir()
        (self.folder / name).chmod(mode)
        return self.folder / name

    def _expose_python(self):
        """Where the interpreter or the code lies in a private folder, the view has only those parts."""
        needed = {
            Path(path).resolve() for path in (sys.base_prefix, sys.prefix, Path(dibs.__file__).parent.parent)
        }
        private = {}
        for path in sorted(needed):
            if top := next((up for up in reversed(path.parents) if not up.stat().st_mode & 0o001), None):
                private.setdefault(top, []).append(path)
        for number, (top, paths) in enumerate(private.items()):
            stand_in = self._make(f"view{number}", 0o755)
            for path in paths:
                self.namespace.run("install", "-d", "-m", "755", stand_in / path.relative_to(top))
                self.namespace.run("mount", "--bind", path, stand_in / path.relative_to(top))
            self.namespace.run("mount", "--rbind", stand_in, top)

    def prefix(self, name):
        home = self.folder / name
        become = () if name == "root" else ("setpriv", "--reuid", name, "--regid", name, "--init-groups")
        return (
            *self.namespace.prefix,
            *become,
            "env",
            "-C",
            str(self.common),
            f"HOME={home}",
            f"USER={name}",
        )

    def close(self):
        self.namespace.close()
        shutil.rmtree(self.folder)
