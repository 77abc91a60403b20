"""Runs the benchmarks that are named, or all but the slowest: `python -m benchmarks [NAME...]`."""

import os
import platform
import sys

from benchmarks import (
    bookings,
    builds,
    core,
    enforcing,
    files,
    fleet,
    functions,
    live,
    million,
    packing,
    pages,
    peers,
    released,
    replays,
    rivals,
    sampling,
    stalls,
    tunnels,
    workflows,
)

BENCHMARKS = {
    "throughput": rivals.throughput,
    "rivals": rivals.rivals,
    "released": released.beside_the_release,
    "enforce": enforcing.beside_counting,
    "round-trip": rivals.round_trip,
    "array": live.million_task_array,
    "start-up": live.start_up,
    "functions": functions.no_op_calls,
    "million": million.million_jobs,
    "idle": million.idle,
    "sampling": sampling.sampling,
    "stalls": stalls.second_client,
    "fleet": fleet.protocol_level_workers,
    "overlap": files.overlap,
    "large-input": files.large_input,
    "tunnels": tunnels.bulk_data,
    "queue-length": core.queue_length,
    "crowds": core.crowds,
    "rescan": core.against_rescan,
    "shapes": core.shapes,
    "bookings": bookings.earliest_slot,
    "peers": peers.check_across_peers,
    "pages": pages.large_site,
    "replays": replays.replays,
    "packing": packing.alibaba,
    "packing-speed": packing.speed,
    "snakemake": workflows.snakemake,
    "bazel": builds.small_actions,
}

if unknown := set(sys.argv[1:]) - set(BENCHMARKS):
    sys.exit(f"there is no benchmark {min(unknown)}; there are: {', '.join(BENCHMARKS)}")
print(f"{len(os.sched_getaffinity(0))} cores, {platform.machine()}, Python {platform.python_version()}")
for name in sys.argv[1:] or [name for name in BENCHMARKS if name not in ("snakemake", "bazel")]:
    print(f"\n{name}", flush=True)
    BENCHMARKS[name]()
