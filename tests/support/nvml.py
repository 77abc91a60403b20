"""A stand-in for NVIDIA's driver, under the real nvidia-ml-py. The fixture `nvml` has one with two GPUs.

    nvml.cards[0].set(utilisation=0.9).use(pid, mem=4 << 30, utilisation=0.9)
    nvml.cards[1].set(error=LOST)

Each change is seen by the next call, in this process and in every process that it starts.
"""

import atexit
import os
import shutil
import subprocess
import tempfile
import time
from functools import cache
from pathlib import Path

from tests.support.requirements import program

NOT_SUPPORTED, NO_PERMISSION, NOT_LOADED, NO_FUNCTION, LOST, MISMATCH, UNKNOWN = 3, 4, 9, 13, 15, 18, 999
NOT_FOUND = 6
HANG = -1
"""In place of an error, makes a call block until the error is taken away."""
COMPUTING, ENCODING = 1, 3
LIBRARY = "libnvidia-ml.so.1"
_HANDLES_PER_CARD = 16
_NOT_AVAILABLE = 2**64 - 1


@cache
def _built():
    folder = tempfile.mkdtemp(prefix="nvml")
    atexit.register(shutil.rmtree, folder)
    source, library = Path(__file__).with_suffix(".c"), Path(folder, LIBRARY)
    subprocess.run([program("gcc"), "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
    return library


class FakeCard:
    """A GPU or a MIG slice. A value of None makes its call answer "not supported"."""

    def __init__(self, nvml, handle, uuid, **values):
        self._nvml, self.handle, self.uuid = nvml, handle, uuid
        self.name, self.total, self.reserved = "Fake 24G", 24 << 30, 400 << 20
        self.used = 0
        """The memory that is in use besides that of the listed processes."""
        self.utilisation = 0.0
        self.minor = self.cpus = self.mig = None
        self.corrected = self.uncorrected = self.uncorrected_ever = self.remap_failed = 0
        self.error = 0
        """What every call fails with."""
        self.errors = {}
        """What some calls fail with, by their names in C."""
        self.processes, self.slices = {}, []
        self.bursts, self.paths = {}, {}
        vars(self).update(values)

    def set(self, **values):
        assert values.keys() <= vars(self).keys()
        vars(self).update(values)
        self._nvml.write()
        return self

    def use(self, pid, mem=1 << 30, utilisation=0.0, kind="C"):
        """Lists a process for as long as it lives. `kind` has C for compute, G for graphics, M for MPS.

        With H in `kind`, the pid belongs to another namespace, and stays listed until `leave`.
        """
        self.processes[pid] = f"{pid} {_NOT_AVAILABLE if mem is None else mem} {utilisation * 100:.0f} {kind}"
        return self.set()

    def burst(self, engine=COMPUTING):
        """Leaves work in the driver's buffer of samples, and not in the present utilisation."""
        self.bursts[f"burst{engine}"] = time.time_ns() // 1000
        return self.set()

    def connect(self, other, level, nvlink=False):
        """Gives the two cards a path over PCIe, with one of NVML's levels from 0 to 50."""
        for start, end in ((self, other), (other, self)):
            start.paths |= {f"path{end.handle}": level, f"link{end.handle}": int(nvlink)}
        return self.set()

    def leave(self, pid):
        del self.processes[pid]
        return self.set()

    def split(self, *gibibytes):
        """Turns MIG on, with a slice of each size."""
        values = {"utilisation": None, "reserved": 0}
        slices = [
            FakeCard(self._nvml, self.handle + n, f"MIG-{self.uuid[4:11]}{n}", total=size << 30, **values)
            for n, size in enumerate(gibibytes, 1)
        ]
        for one in slices:
            one.name = f"{self.name} MIG 1g.{one.total >> 30}gb"
        return self.set(mig=1, utilisation=None, slices=slices).slices

    def lines(self, error=0):
        keys = ("uuid", "name", "total", "reserved", "used", "minor", "mig", "remap_failed")
        values = {key: vars(self)[key] for key in (*keys, "corrected", "uncorrected", "uncorrected_ever")}
        values |= {
            **self.errors,
            **self.bursts,
            **self.paths,
            "error": self.error or error,
            "percent": None if self.utilisation is None else round(self.utilisation * 100),
            "cpus": self.cpus and " ".join(map(str, self.cpus)),
            "processes": " ".join(self.processes.values()) or None,
        }
        yield from (f"{self.handle} {key} {value}" for key, value in values.items() if value is not None)
        for one in self.slices:
            yield from one.lines(self.error)


class FakeNvml:
    """The driver. A process uses it if it has `env`. Card N has the UUID GPU-NNNNNNNN and the minor N."""

    def __init__(self, folder, count=2):
        self.folder = Path(folder)
        self.folder.mkdir(exist_ok=True)
        self.library = shutil.copy(_built(), self.folder)
        self.env = {"LD_LIBRARY_PATH": str(self.folder)}
        self.error = 0
        """What starting the driver and listing its cards fail with."""
        self.cards = []
        self.add(count)

    def add(self, count):
        for n in range(len(self.cards), len(self.cards) + count):
            self.cards.append(FakeCard(self, (n + 1) * _HANDLES_PER_CARD, f"GPU-{str(n) * 8}", minor=n))
        return self.set()

    def set(self, **values):
        assert values.keys() <= vars(self).keys()
        vars(self).update(values)
        self.write()
        return self

    def write(self):
        lines = [f"0 error {self.error}", f"0 count {len(self.cards)}"]
        for index, card in enumerate(self.cards):
            lines += [f"0 handle{index} {card.handle}", *card.lines()]
        (draft := self.folder / "draft").write_bytes(os.fsencode("\n".join(lines) + "\n"))
        draft.replace(self.folder / "state")
