"""The flags that `dibs show` suggests."""

import pytest

from dibs.model.states import Reason
from dibs.server.stats.suggestions import Asked, suggest
from dibs.store.tables.use_histories import UseTotals

MIB, GIB = 2**20, 2**30
BUSY = {"gpu_measured": 1, "gpus_used": 1, "gpu_utilisation": 9, "gpu_samples": 10}
KILLED = {"gpu_bytes": 24 * GIB, "failures": [Reason.GPU_MEMORY]}


@pytest.mark.parametrize(
    ("asked", "used", "flags"),
    [
        (
            Asked({"cpu": 8, "mem": 32 * GIB}),
            {"mean_cpu": 1.02, "mem_bytes": 3 * GIB},
            "--cpu 1 --mem 3840MiB",
        ),
        (Asked({"cpu": 8}), {"mean_cpu": 2, "peak_cpu": 7.5}, ""),
        (Asked({"cpu": 1}), {"mean_cpu": 3.7}, "--cpu 4"),
        (Asked({"cpu": 0.1}), {"mean_cpu": 0.42}, "--cpu 0.5"),
        (Asked({"cpu": 1, "mem": 4 * GIB}), {"mean_cpu": 0.9, "mem_bytes": 3 * GIB}, ""),
        (Asked({"mem": 4 * GIB}), {"mem_bytes": 4000 * MIB}, "--mem 5GiB"),
        (Asked({}), {"mem_bytes": 5 * MIB}, ""),
        (Asked({}), {"mem_bytes": 10 * GIB}, "--mem 13GiB"),
        (Asked({"mem": GIB}, failures=[Reason.MEMORY]), {"succeeded": 0, "mem_bytes": GIB}, "--mem 2GiB"),
        (Asked({"cpu": 8, "mem": GIB}, 3600), {"succeeded": 0, "mean_cpu": 0.1, "mem_bytes": MIB}, ""),
        (Asked({}, 86_400), {"longest_ms": 3_000_000}, "--time 75m"),
        (Asked({}, 3600, failures=[Reason.TIMEOUT]), {"longest_ms": 3_600_000}, "--time 2h"),
        (Asked({}, 86_400, open_ended=True), {}, ""),
        (Asked({"gpu": 4}), BUSY, "--gpu 1"),
        (Asked({"gpu": 4}), {}, ""),
        (Asked({"gpu": 4}), BUSY | {"attempts": 50}, ""),
        (Asked({"gpu": 1}), BUSY | {"gpus_used": 0}, "--gpu 0"),
        (Asked({"gpu": 1}), BUSY | {"gpus_used": 0, "gpu_mem_bytes": GIB}, ""),
        (Asked({"gpu": 1}, gpu_bytes=80 * GIB), BUSY | {"gpu_mem_bytes": GIB}, ""),
        (
            Asked({"gpu": 1}, gpu_bytes=80 * GIB),
            BUSY | {"gpu_mem_bytes": GIB, "gpu_utilisation": 1},
            "--gpu 0.25",
        ),
        (Asked({"gpu_mem": 20 * GIB}), BUSY | {"gpu_mem_bytes": 4 * GIB}, "--gpu-mem 5GiB"),
        (Asked({"gpu_mem": 4 * GIB}, **KILLED), {"succeeded": 0}, "--gpu-mem 8GiB"),
        (Asked({"gpu_mem": 16 * GIB}, **KILLED), {"succeeded": 0}, "--gpu 1"),
        (Asked({"gpu": 0.25}, **KILLED), {"succeeded": 0}, "--gpu 0.5"),
        (Asked({"gpu": 0.1}, **KILLED), {"succeeded": 0, "gpu_mem_bytes": 12 * GIB}, "--gpu 0.65"),
    ],
)
def test_a_suggestion_has_a_margin_and_needs_evidence(asked, used, flags):
    totals = UseTotals(**{"attempts": 1, "succeeded": 1, "longest_ms": 20_000} | used)
    assert " ".join(suggest(asked, totals)) == flags
