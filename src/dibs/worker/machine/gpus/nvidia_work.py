"""Asks NVIDIA's driver whether a GPU has worked since the last time, so that no burst of work is missed.

A GPU's utilisation covers only its last sample period, of 1/6 s to 1 s. The driver also keeps its recent
samples in buffers, and gives those that are newer than a timestamp which it gave before.
"""

from typing import Any

import pynvml

_ENGINES = (
    pynvml.NVML_GPU_UTILIZATION_SAMPLES,
    pynvml.NVML_ENC_UTILIZATION_SAMPLES,
    pynvml.NVML_DEC_UTILIZATION_SAMPLES,
)


class WorkRecord:
    """Reads one GPU's buffers of samples, each from where the last call left off."""

    def __init__(self) -> None:
        self._seen_us = dict.fromkeys(_ENGINES, 0)
        self._processes_seen_us = 0

    def worked(self, handle: Any) -> bool | None:
        """Whether the GPU has computed, encoded or decoded, or None if the driver keeps no samples of it."""
        computed, *video = (self._engine_worked(handle, engine) for engine in _ENGINES)
        return any(video) or computed  # Many GPUs have no encoder or decoder.

    def _engine_worked(self, handle: Any, engine: int) -> bool | None:
        try:
            _, samples = pynvml.nvmlDeviceGetSamples(handle, engine, self._seen_us[engine])
        except pynvml.NVMLError as error:
            # Some drivers add no samples while a GPU is idle. One that has never added any may keep none.
            return False if error.value == pynvml.NVML_ERROR_NOT_FOUND and self._seen_us[engine] else None
        self._seen_us[engine] = max((one.timeStamp for one in samples), default=self._seen_us[engine])
        return any(one.sampleValue.uiVal for one in samples)

    def worked_pids(self, handle: Any) -> frozenset[int] | None:
        """Returns the processes that have worked, which may have gone, or None if the driver cannot say."""
        try:
            samples = pynvml.nvmlDeviceGetProcessUtilization(handle, self._processes_seen_us)
        except pynvml.NVMLError as error:
            return frozenset() if error.value == pynvml.NVML_ERROR_NOT_FOUND else None
        samples = [one for one in samples if one.pid]  # Some drivers pad the list with zeros.
        self._processes_seen_us = max((one.timeStamp for one in samples), default=self._processes_seen_us)
        return frozenset(
            one.pid for one in samples if one.smUtil or one.memUtil or one.encUtil or one.decUtil
        )
