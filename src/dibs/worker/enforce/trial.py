"""The program with which a starting worker tries out what it can enforce. It prints its findings as JSON.

    python -m dibs.worker.enforce.trial cgroup
    python -m dibs.worker.enforce.trial gpus VENDOR FILES HIDDEN

FILES and HIDDEN are JSON lists of device files. Each trial needs a process, since none can be undone.
"""

import ctypes
import json
import os
import sys
from contextlib import suppress

from dibs.model.resources import CPU, NVIDIA
from dibs.model.text.units import WHOLE
from dibs.worker.keeper.confinement import cgroup, landlock
from dibs.worker.machine import linux

_UUID_BYTES = 16


def try_cgroup() -> list[str]:
    """Does what a keeper would, and returns the controllers that systemd delegates."""
    limits, scope = linux.cgroup_limits(), cgroup.Scope()
    if any(
        old and (new is None or new > old) for old, new in zip(limits, linux.cgroup_limits(), strict=True)
    ):
        raise cgroup.NotDelegatedError("jobs would escape the limits of the worker's own cgroup")
    cgroup.join(scope.new_cgroup(((CPU, WHOLE),), None))
    return scope.controllers


def try_gpus(vendor: str, files: list[str], hidden: list[str]) -> dict[str, list[str] | None]:
    """Returns the device files that a fenced process can open, and the GPUs that its runtime lists."""
    if hidden:
        landlock.hide(hidden)
    return {"gpus": _cuda_gpus() if vendor == NVIDIA else _hip_gpus(), "files": list(filter(_opens, files))}


def _opens(path: str) -> bool:
    for flags in (os.O_RDONLY, os.O_WRONLY):
        with suppress(OSError):
            os.close(os.open(path, flags))
            return True
    return False


def _cuda_gpus() -> list[str] | None:
    """Lists the UUIDs in hexadecimal, or returns None if CUDA is not installed."""
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    count, device, uuid = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(_UUID_BYTES)
    if cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)):
        return []
    return [
        uuid.raw.hex()
        for number in range(count.value)
        # Only the second version of this call tells the slices of one GPU apart.
        if not (cuda.cuDeviceGet(ctypes.byref(device), number) or cuda.cuDeviceGetUuid_v2(uuid, device))
    ]


def _hip_gpus() -> list[str] | None:
    """Lists an empty name for each GPU, as not all of AMD's have a UUID. None if HIP is not installed."""
    for path in ("libamdhip64.so", f"{os.environ.get('ROCM_PATH', '/opt/rocm')}/lib/libamdhip64.so"):
        with suppress(OSError):
            hip, count = ctypes.CDLL(path), ctypes.c_int()
            return [] if hip.hipGetDeviceCount(ctypes.byref(count)) else [""] * count.value
    return None


def main() -> None:
    kind, *arguments = sys.argv[1:]
    try:
        found = try_cgroup() if kind == "cgroup" else try_gpus(arguments[0], *map(json.loads, arguments[1:]))
    except (cgroup.NotDelegatedError, OSError) as error:
        sys.exit(str(error))
    print(json.dumps(found), flush=True)


if __name__ == "__main__":
    main()
