"""A Slurm cluster of the test's own: munged, slurmctld and two nodes, on loopback."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from tests.support.live_site import kill, until
from tests.support.requirements import program, root

CONFIGURATION = """\
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={folder}/munge.sock
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SchedulerParameters=batch_sched_delay=0,sched_interval=1
DefMemPerCPU=100
KillWait=2
ReturnToService=2
GresTypes=gpu
NodeName=DEFAULT CPUs=4 RealMemory=4096 Gres=gpu:a100:2
NodeName=node1 NodeHostname=localhost NodeAddr=127.0.0.1 Port={ports[1]}
NodeName=node2 NodeHostname=localhost NodeAddr=127.0.0.1 Port={ports[2]}
PartitionName=main Nodes=ALL Default=YES MaxTime=2-0
"""


def free_ports(count):
    with ExitStack() as stack:
        return [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)
        ]


class Slurm:
    """The partition `main`, whose nodes each claim 4 CPUs, 4 GiB and two GPUs of the model `a100`.

    Slurm's commands find it through `env`.
    """

    nodes = ("node1", "node2")

    def __init__(self):
        root("run Slurm")
        for name in ("munged", "slurmctld", "slurmd", "sbatch"):
            program(name)
        # The paths of its sockets must be short, which those in pytest's folders are not.
        self.folder = Path(tempfile.mkdtemp(prefix="dibs-test-"))
        self.env = {"SLURM_CONF": str(self.folder / "slurm.conf")}
        self._daemons = []
        try:
            self._start()
        except BaseException:
            self.close()
            raise

    def _start(self):
        folder = self.folder
        folder.chmod(0o755)
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(os.urandom(128))
        # Slurm sets CUDA_VISIBLE_DEVICES only for GPUs that are devices of some kind.
        (folder / "gpu0").symlink_to("/dev/null")
        (folder / "gpu1").symlink_to("/dev/zero")
        (folder / "gres.conf").write_text(f"Name=gpu Type=a100 File={folder}/gpu[0-1]\n")
        (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder, ports=free_ports(3)))

        files = {"socket": "sock", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        flags = [f"--{flag}={folder}/munge.{suffix}" for flag, suffix in files.items()]
        self._spawn(program("munged"), "--foreground", "--force", *flags)
        self._await((folder / "munge.sock").exists)

        # Slurm listens on all addresses, or else on that of the machine's name, so they get another name.
        local = ("unshare", "--uts", "sh", "-c", 'hostname localhost && exec "$@"', "-")
        self._spawn(*local, program("slurmctld"), "-D")
        for node in self.nodes:
            self._spawn(*local, program("slurmd"), "-D", "-N", node)
        self._await(lambda: self.run("sinfo", "-hNo", "%T", status=None).stdout.split() == ["idle"] * 2)

    def _spawn(self, *command):
        with open(self.folder / "log", "a") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            daemon = subprocess.Popen(command, cwd=self.folder, env=os.environ | self.env, **streams)
        self._daemons.append(daemon)

    def _await(self, condition):
        def ready():
            assert all(daemon.poll() is None for daemon in self._daemons), (self.folder / "log").read_text()
            return condition()

        until(ready)

    def run(self, *command, status=0, env=None, **options):
        """Run one of Slurm's commands."""
        done = subprocess.run(
            list(map(str, command)),
            env=os.environ | self.env | (env or {}),
            capture_output=True,
            text=True,
            timeout=120,
            **options,
        )
        assert status in (None, done.returncode), (done.returncode, done.stderr)
        return done

    def jobs(self):
        """The state of each job that has not ended, by its id."""
        return dict(line.split() for line in self.run("squeue", "-ho", "%i %T").stdout.splitlines())

    def cancel_all(self):
        self.run("scancel", "--partition=main")
        until(lambda: not self.jobs())

    def _steps(self):
        """slurmstepd leaves its parent, so it is known by the sockets that it listens on."""
        found = []
        for process in psutil.process_iter(["name"]):
            with suppress(psutil.Error):
                sockets = process.net_connections("unix") if process.info["name"] == "slurmstepd" else []
                if any(one.laddr.startswith(f"{self.folder}/") for one in sockets):
                    found.append(process)
        return found

    def close(self):
        for daemon in self._daemons:
            helpers = []
            with suppress(psutil.Error):
                helpers = psutil.Process(daemon.pid).children(recursive=True)
            kill(daemon.pid, *(helper.pid for helper in helpers))
            daemon.wait()
        for step in self._steps():
            with suppress(psutil.Error):
                kill(step.pid, *(child.pid for child in step.children(recursive=True)))
        shutil.rmtree(self.folder)
