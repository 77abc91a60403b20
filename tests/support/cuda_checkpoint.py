"""A stand-in for the CUDA driver's checkpoints, beside the stand-in for NVML, and a job that uses a GPU."""

import subprocess
import sys
from pathlib import Path

from tests.support.requirements import program

NOT_SUPPORTED = 801
HANG, CRASH = -1, -2
"""In place of an error: the call blocks until `mend`, or ends the process that made it."""
STAY = -3
"""The checkpoint succeeds, and yet the process stays on its GPU."""
RUIN = -4
"""The call fails, and leaves the process in the state `failed`."""

_COUNTER = """
import ctypes, os, sys, time
name, cuda, size = sys.argv[1], ctypes.CDLL("libcuda.so.1"), ctypes.c_size_t
device, context, address, on_gpu = ctypes.c_int(), ctypes.c_void_p(), ctypes.c_uint64(), ctypes.c_int()
assert not (cuda.cuInit(0) or cuda.cuDeviceGet(ctypes.byref(device), 0))
assert not (cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), device) or cuda.cuCtxSetCurrent(context))
assert not cuda.cuMemAlloc_v2(ctypes.byref(address), size(int(sys.argv[2]) << 20))
open(name + ".pid", "w").write(str(os.getpid()))
with open(name + ".count", "wb", buffering=0) as progress:
    count = 0
    while not os.path.exists("done"):
        count += progress.write(b".")
        assert not cuda.cuMemcpyHtoD_v2(address, ctypes.byref(ctypes.c_int(count)), size(4))
        time.sleep(0.01)
        assert not cuda.cuMemcpyDtoH_v2(ctypes.byref(on_gpu), address, size(4)) and on_gpu.value == count
"""


def counter(name, mebibytes=1):
    """A command that counts in GPU memory until the file `done` exists, and fails if that memory changes.

    It writes its pid to NAME.pid, and a byte to NAME.count for each step. It also runs on a real GPU.
    """
    return [sys.executable, "-I", "-S", "-c", _COUNTER, name, str(mebibytes)]


class FakeCuda:
    """The library, in the folder of a `FakeNvml`. A checkpoint call is named by its end, such as `Lock`."""

    def __init__(self, nvml, *flags):
        self.nvml, self._folder = nvml, nvml.folder
        source, library = Path(__file__).with_suffix(".c"), self._folder / "libcuda.so.1"
        subprocess.run(
            [program("gcc"), "-shared", "-fPIC", *flags, "-o", library, source, "-ldl"], check=True
        )

    def fail(self, call, fault=NOT_SUPPORTED, pid=None):
        (self._folder / (f"fault.{call}.{pid}" if pid else f"fault.{call}")).write_text(str(fault))

    def mend(self):
        for file in self._folder.glob("fault.*"):
            file.unlink()

    def calls(self, pid=None):
        file = self._folder / "calls"
        noted = map(str.split, file.read_text().splitlines() if file.exists() else [])
        return [call for call, its_pid in noted if pid in (None, int(its_pid))]

    def is_on_gpu(self, pid):
        return any(self._folder.glob(f"memory.*.{pid}"))
