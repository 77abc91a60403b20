"""A stand-in for the files that the kernel's amdgpu driver has in /sys and /dev."""

import shutil
from pathlib import Path

from dibs.worker.machine.gpus import amd


class FakeAmdgpu:
    """GPU N has the render node 128 + N and the id 1000 + N. A process uses the stand-in if it has `env`."""

    def __init__(self, folder, count=2):
        self.folder, self.count = Path(folder), 0
        self._kfd = self.folder / "sys/class/kfd/kfd"
        self.write(self._kfd / "topology/nodes/0", gpu_id=0, properties="cpu_cores_count 64\nsimd_count 0")
        self.write(self._kfd / "proc")
        moved = f"amd.SYS, amd.DEV = '{self.folder}/sys', '{self.folder}/dev'"
        (self.folder / "sitecustomize.py").write_text(f"from dibs.worker.machine.gpus import amd; {moved}")
        self.env = {"PYTHONPATH": str(self.folder)}
        for _ in range(count):
            self.add()

    def use_here(self, monkeypatch):
        monkeypatch.setattr(amd, "SYS", f"{self.folder}/sys")
        monkeypatch.setattr(amd, "DEV", f"{self.folder}/dev")
        return self

    @staticmethod
    def write(folder, **files):
        folder.mkdir(parents=True, exist_ok=True)
        for name, value in files.items():
            (folder / name).write_text(f"{value}\n")

    def device(self, n):
        return self.folder / f"sys/class/drm/renderD{128 + n}/device"

    def add(self, mem=64 << 30, unique_id=0xAB00):
        n, self.count = self.count, self.count + 1
        properties = f"simd_count 416\ngfx_target_version 90010\nvendor_id 4098\ndrm_render_minor {128 + n}"
        properties += f"\nunique_id {unique_id and unique_id + n}"
        self.write(self._kfd / f"topology/nodes/{n + 1}", gpu_id=1000 + n, properties=properties)
        self.write(self.device(n), mem_info_vram_total=mem, mem_info_vram_used=10 << 20, gpu_busy_percent=0)
        self.write(self.device(n) / "ras", umc_err_count="ue: 0\nce: 4")
        self.write(self.folder / "dev/dri", **{f"renderD{128 + n}": ""})

    def unplug(self, n):
        shutil.rmtree(self.device(n))
        shutil.rmtree(self._kfd / f"topology/nodes/{n + 1}")

    def use(self, n, pid, mem=1 << 30):
        sizes = {f"vram_{1000 + other}": mem * (other == n) for other in range(self.count)}
        self.write(self._kfd / f"proc/{pid}", **sizes)
