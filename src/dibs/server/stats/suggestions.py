"""Suggests better needs for a job, from what its attempts used.

A suggestion leaves a margin, and is made only if it differs enough from the job's own needs to be worth
typing. Less is suggested only on good evidence, since a job that crashed as it started has used little.
"""

from collections.abc import Collection, Mapping
from math import ceil

from msgspec import Struct

from dibs.model.resources import CPU, GPU, MEM, PEAK
from dibs.model.states import Reason
from dibs.model.text.units import HOUR, MINUTE, SECOND
from dibs.store.tables.use_histories import UseTotals

_MIB, _GIB = 2**20, 2**30
_MEM_MARGIN, _TIME_MARGIN = 1.25, 1.5
_WORTH_CHANGING = 0.75
"""Less is suggested if it is at most this share of what the job asked for."""
_LONG_ENOUGH_MS = 10 * MINUTE
"""An attempt that ran for this long has shown what it needs, even if it did not succeed."""
_NOTABLE_MEM_BYTES = 256 * _MIB
_SHAREABLE_UTILISATION = 0.3


class Asked(Struct, frozen=True):
    """What a job asked for, with amounts in the API's units."""

    needs: Mapping[str, float]
    time_s: float | None = None
    gpu_bytes: int | None = None
    """The memory of one of the GPUs that the job was given."""
    failures: Collection[Reason | None] = ()
    open_ended: bool = False
    """Whether the job is a service or a shell, whose run time says nothing about the next."""


def suggest(asked: Asked, used: UseTotals) -> list[str]:
    """Returns flags and their values, as words of a command line."""
    proven = bool(used.succeeded) or used.longest_ms >= _LONG_ENOUGH_MS or Reason.IDLE in asked.failures
    flags = {"--cpu": _cpu(asked, used, proven), "--mem": _mem(asked, used, proven)}
    if Reason.GPU_MEMORY in asked.failures:
        flags |= _larger_share(asked, used)
    elif proven:
        flags |= _gpu(asked, used)
    flags["--time"] = _time(asked, used)
    return [word for flag, value in flags.items() if value for word in (flag, value)]


def _cpu(asked: Asked, used: UseTotals, proven: bool) -> str | None:
    if used.mean_cpu is None or (cpu := asked.needs.get(CPU)) is None:
        return None
    if used.mean_cpu > 1.25 * cpu + 0.1:
        return f"{ceil(10 * used.mean_cpu) / 10:g}" if used.mean_cpu < 0.9 else str(ceil(used.mean_cpu - 0.1))
    busiest = max(1, ceil(max(used.mean_cpu, used.peak_cpu or 0) - 0.1))
    return str(busiest) if proven and busiest <= _WORTH_CHANGING * cpu else None


def _mem(asked: Asked, used: UseTotals, proven: bool) -> str | None:
    mem_bytes, peak_bytes = asked.needs.get(MEM), used.mem_bytes
    if PEAK in asked.needs:
        return None  # The job's peak is meant to be far from its usual memory.
    if mem_bytes and Reason.MEMORY in asked.failures:
        return _size(max(2 * mem_bytes, _MEM_MARGIN * (peak_bytes or 0)))
    if not (peak_bytes and proven):
        return None
    better = _rounded_bytes(_MEM_MARGIN * peak_bytes)
    if not mem_bytes:
        return _size(better) if peak_bytes >= _NOTABLE_MEM_BYTES else None
    return _size(better) if better <= _WORTH_CHANGING * mem_bytes or peak_bytes > 0.9 * mem_bytes else None


def _gpu(asked: Asked, used: UseTotals) -> dict[str, str | None]:
    gpus, share_bytes = asked.needs.get(GPU, 0), asked.needs.get("gpu_mem")
    # Attempts that ended before their first sample may be the very ones that work on the GPUs.
    if used.gpus_used is None or 2 * used.gpu_measured < used.attempts:
        return {}
    if not used.gpus_used:  # A program that holds memory on a GPU would not run without one.
        return {} if (used.gpu_mem_bytes or 0) >= _NOTABLE_MEM_BYTES else {"--gpu": "0"}
    if used.gpus_used < gpus:
        return {"--gpu": str(used.gpus_used)}
    if not used.gpu_mem_bytes:
        return {}
    better = _rounded_bytes(_MEM_MARGIN * used.gpu_mem_bytes)
    if share_bytes and not gpus:
        differs = better <= _WORTH_CHANGING * share_bytes or used.gpu_mem_bytes > share_bytes
        return {"--gpu-mem": _size(better)} if differs else {}
    utilisation = used.gpu_utilisation / max(1, used.gpu_samples)
    if gpus == 1 and not share_bytes and asked.gpu_bytes and utilisation < _SHAREABLE_UTILISATION:
        needed = max(utilisation, better / asked.gpu_bytes)
        return {"--gpu": next((f"{share:g}" for share in (0.25, 0.5) if needed <= share), None)}
    return {}


def _larger_share(asked: Asked, used: UseTotals) -> dict[str, str | None]:
    """Doubles the share of a job that was killed on its way to a peak which is therefore unknown."""
    least_bytes, whole_bytes = _MEM_MARGIN * (used.gpu_mem_bytes or 0), asked.gpu_bytes
    if share_bytes := asked.needs.get("gpu_mem"):
        better = _rounded_bytes(max(2 * share_bytes, least_bytes))
        return {"--gpu": "1"} if whole_bytes and better >= whole_bytes else {"--gpu-mem": _size(better)}
    share = max(2 * asked.needs.get(GPU, 1), least_bytes / whole_bytes if whole_bytes else 0)
    return {"--gpu": f"{min(1, ceil(20 * share) / 20):g}"}


def _time(asked: Asked, used: UseTotals) -> str | None:
    limit_ms = asked.time_s and asked.time_s * SECOND
    if asked.open_ended:
        return None
    if limit_ms and Reason.TIMEOUT in asked.failures:
        return _duration(2 * limit_ms)
    if not used.succeeded:
        return None
    better_ms = max(MINUTE, _TIME_MARGIN * used.longest_ms)
    if not limit_ms:
        return _duration(better_ms) if used.longest_ms >= MINUTE else None
    return _duration(better_ms) if 2 * better_ms <= limit_ms or used.longest_ms > 0.9 * limit_ms else None


def _rounded_up(value: float, step: int) -> int:
    return step * ceil(value / step)


def _rounded_bytes(size_bytes: float) -> int:
    return _rounded_up(
        size_bytes, _GIB if size_bytes > 4 * _GIB else 256 * _MIB if size_bytes > _GIB else 64 * _MIB
    )


def _size(size_bytes: float) -> str:
    rounded = _rounded_bytes(size_bytes)
    return f"{rounded // _MIB}MiB" if rounded % _GIB else f"{rounded // _GIB}GiB"


def _duration(duration_ms: float) -> str:
    rounded = _rounded_up(
        duration_ms, HOUR if duration_ms > 3 * HOUR else 5 * MINUTE if duration_ms > 20 * MINUTE else MINUTE
    )
    return f"{rounded // MINUTE}m" if rounded % HOUR else f"{rounded // HOUR}h"
