"""An attempt's history of use stays small, and keeps its means and peaks."""

from msgspec import msgpack

from dibs.model import limits
from dibs.model.protocol.samples import AttemptSample, GpuSample
from dibs.model.use_history import UseHistory


def test_a_long_history_is_bounded_and_keeps_its_means_and_peaks():
    history, count = UseHistory(["0", "1"]), 5000
    for n in range(count):
        gpu = GpuSample("0", n % 2, 100, idle_ms=0 if n % 2 else 2000)
        history.add(AttemptSample((1, 0, 1), 8 if n == 7 else 1, 999 if n == 11 else 5, (gpu,)), 2000 * n)
        assert len(history.points) <= limits.HISTORY_POINTS
    history = msgpack.decode(encoded := msgpack.encode(history), type=UseHistory)
    assert len(encoded) < 16 * 2**10 and len(history.points) >= limits.HISTORY_POINTS // 2
    assert history.points[0].at == 0 and history.points[-1].at > 0.97 * 2000 * count
    assert (history.peak_cpu, history.points[0].mem_bytes, history.points[1].mem_bytes) == (8, 999, 5)
    measured, unknown = history.gpu_totals()
    assert (measured.utilisation.value, measured.idle.value, measured.was_used) == (0.5, 0.5, True)
    assert (unknown.utilisation.value, unknown.mem_bytes) == (None, None)
