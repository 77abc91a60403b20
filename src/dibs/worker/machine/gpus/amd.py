"""Detects and measures AMD's GPUs, through the files that the kernel's amdgpu driver has in /sys.

The driver's compute interface, KFD, lists the GPUs in the order in which ROCm numbers them. Each entry leads
to the GPU's render node, beside which are its memory, load and error counts.
"""

import os
from contextlib import suppress
from glob import glob

from dibs.model.resources import AMD
from dibs.worker.machine.gpus.driver import LOST, Card, DriverError, GpuProcess, GpuReading

SYS, DEV = "/sys", "/dev"


class Amd:
    """The `GpuDriver` for AMD."""

    def __init__(self) -> None:
        self._places: dict[Card, tuple[str, str]] = {}
        """For each card, its id in KFD and its folder in /sys."""

    def detect(self) -> list[Card]:
        """Lists the GPUs. Like ROCm, it skips those that this process may not open."""
        self._places, barred = {}, False
        nodes = glob(f"{SYS}/class/kfd/kfd/topology/nodes/[0-9]*")
        for node in sorted(nodes, key=lambda path: int(os.path.basename(path))):
            properties = _pairs(f"{node}/properties")
            if not properties.get("simd_count"):  # The node is a CPU, or a cgroup hides it.
                continue
            render = f"renderD{properties.get('drm_render_minor')}"
            folder, file = f"{SYS}/class/drm/{render}/device", f"{DEV}/dri/{render}"
            if os.access(file, os.R_OK | os.W_OK):
                card = _card(len(self._places), properties, folder, file)
                self._places[card] = _text(f"{node}/gpu_id"), folder
            elif os.path.exists(file):
                barred |= not _card(0, properties, folder, file).integrated
        if barred and not self._places:
            raise DriverError("this account may not open AMD's GPUs", "add the account to the group render")
        return list(self._places)

    def read(self, card: Card) -> GpuReading:
        gpu_id, folder = self._places[card]
        if not os.path.isdir(folder):
            return LOST
        uncorrected = _pairs(f"{folder}/ras/umc_err_count").get("ue")
        return GpuReading(
            utilisation=self.utilisation(card),
            mem_used_bytes=_number(f"{folder}/mem_info_vram_used"),
            processes=_processes(gpu_id),
            fault="has uncorrectable memory errors" if uncorrected else None,
            ends_work=bool(uncorrected),
        )

    def utilisation(self, card: Card) -> float | None:
        percent = _number(f"{self._places[card][1]}/gpu_busy_percent")
        return None if percent is None else min(1.0, percent / 100)

    def close(self) -> None:
        """Does nothing, since no file stays open."""


def _card(index: int, properties: dict[str, int], folder: str, file: str) -> Card:
    unique_id = properties.get("unique_id")
    # Only server cards give their name, so the others go by their architecture, such as gfx1100.
    version = properties.get("gfx_target_version", 0)
    architecture = f"AMD gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}" if version else None
    return Card(
        AMD,
        index,
        uuid=f"GPU-{unique_id:016x}" if unique_id else None,
        model=_text(f"{folder}/product_name") or architecture,
        mem_bytes=_number(f"{folder}/mem_info_vram_total"),
        device_files=(file,),
        near_cpus=_cpus(_text(f"{folder}/local_cpulist")),
    )


def _processes(gpu_id: str) -> tuple[GpuProcess, ...] | None:
    """Lists the processes that compute on a GPU. Each process has a file for every GPU, even unused ones."""
    try:
        pids = os.listdir(folder := f"{SYS}/class/kfd/kfd/proc")
    except OSError:
        return None
    sizes = {int(pid): _number(f"{folder}/{pid}/vram_{gpu_id}") for pid in pids if pid.isdecimal()}
    return tuple(GpuProcess(pid, mem_bytes) for pid, mem_bytes in sorted(sizes.items()) if mem_bytes)


def _cpus(listed: str) -> frozenset[int] | None:
    """Parses a list such as `0-15,32-47`."""
    ranges = (one.split("-") for one in listed.split(",") if one)
    return frozenset(cpu for ends in ranges for cpu in range(int(ends[0]), int(ends[-1]) + 1)) or None


def _text(path: str) -> str:
    """Returns a file's text, or nothing. The driver refuses some reads while a GPU sleeps or resets."""
    with suppress(OSError), open(path, errors="replace") as file:
        return file.read().strip()
    return ""


def _number(path: str) -> int | None:
    return int(text) if (text := _text(path)).isdecimal() else None


def _pairs(path: str) -> dict[str, int]:
    """Parses lines such as `simd_count 440` or `ue: 0`."""
    rows = (line.split() for line in _text(path).splitlines())
    return {row[0].rstrip(":"): int(row[1]) for row in rows if len(row) == 2 and row[1].isdecimal()}
