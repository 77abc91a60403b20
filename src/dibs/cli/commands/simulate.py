"""The `dibs simulate` command, which compares scheduling policies on a recorded workload."""

from contextlib import suppress
from typing import TYPE_CHECKING, Any

import click

from dibs.cli.common import connect, given, json_option
from dibs.cli.render import output, phrases
from dibs.client.http import requests
from dibs.model.errors import InvalidError, NotFoundError, error_context
from dibs.model.text.units import parse_duration

if TYPE_CHECKING:
    from dibs.sim.workload import Workload

_FILE = click.Path(readable=False)


@click.command()
@click.argument("trace", required=False, type=_FILE)
@click.option("--history", is_flag=True, help="Replay this site's ended jobs instead of a trace.")
@click.option(
    "--machines",
    metavar="FILE",
    type=_FILE,
    help="Simulate the workers in this CSV file, which has the columns name,cpu,mem,gpus.",
)
@click.option(
    "--encoding", metavar="NAME", help="The encoding of the trace and the machines.  [default: detected]"
)
@click.option(
    "--policy",
    "policies",
    type=click.Choice(["default", "easy", "fifo"]),
    multiple=True,
    help="The policy to replay. Repeat it to compare several.  [default: all three; with --json, default]",
)
@click.option(
    "--workers",
    type=click.IntRange(1, 100_000),
    metavar="N",
    help="Simulate this many workers, each a copy of the first.  [default: those of the trace or site]",
)
@click.option("--cpus", metavar="N", help="Give each simulated worker this many CPUs.")
@click.option("--mem", metavar="SIZE", help="Give each simulated worker this much memory.")
@click.option(
    "--gpus", type=click.IntRange(0, 1024), metavar="N", help="Give each simulated worker this many GPUs."
)
@click.option("--pausable", is_flag=True, help="Treat every job as if it had been submitted with --pausable.")
@click.option("--pause-cost", metavar="D", help="Add this time to a job's run at each resume.  [default: 0s]")
@click.option(
    "--schedule", metavar="OUT.csv", type=_FILE, help="Write the first policy's schedule to this CSV file."
)
@click.option(
    "--plot",
    metavar="OUT.png",
    type=_FILE,
    help="Plot CPU use and waiting times in this PNG, SVG or PDF file. This needs the plots extra.",
)
@json_option
def simulate(
    trace: str | None,
    history: bool,
    machines: str | None,
    encoding: str | None,
    policies: tuple[str, ...],
    pausable: bool,
    pause_cost: str | None,
    schedule: str | None,
    plot: str | None,
    as_json: bool,
    **size: Any,
) -> None:
    """Replay a workload through the real scheduler on a virtual clock.

    TRACE is a CSV file with the columns job,submit,run,cpu,mem,gpu, the output of `sacct --parsable2`, or a
    file in the Standard Workload Format. It may be gzipped. With --json, the top-level figures are the first
    policy's, and `policies` has the figures of each.

    \b
    Examples:
      dibs simulate KTH-SP2.swf.gz --plot waits.png
      dibs simulate KTH-SP2.swf --policy easy --schedule easy.csv
      dibs simulate KTH-SP2.swf --pausable --pause-cost 60s
      dibs simulate jobs.csv --machines machines.csv --schedule out.csv
      dibs simulate --history --workers 2 --gpus 8
    """
    from dibs.model.policy import POLICIES
    from dibs.sim import csv_trace, metrics, replay, reports, traces, workload

    if history == (trace is not None):
        raise InvalidError("give a trace or --history")
    if pause_cost is not None and not (pausable or history):
        raise InvalidError("--pause-cost: no job would be paused", "add --pausable")
    with error_context("--pause-cost"):
        pause_cost_ms = parse_duration(pause_cost) if pause_cost is not None else 0
    reports.check_outputs(trace, machines, schedule, plot)
    work = traces.read(trace, encoding) if trace else _history()
    if machines:
        work.machines = csv_trace.read_machines(machines, encoding)
    work = workload.resized(work, **given(size))
    if pausable:
        work = workload.all_pausable(work)
    # With --json alone, a script reads one policy's figures and should not wait for three.
    names = policies or (("default",) if as_json else tuple(POLICIES))
    schedules = {name: replay.replay(work, POLICIES[name], pause_cost_ms) for name in names}
    if not schedules[names[0]]:
        raise InvalidError("there is nothing to replay: no job has a run time and fits a worker")
    figures = {name: metrics.measure(work, placed) for name, placed in schedules.items()}
    if schedule:
        reports.write_schedule(schedule, schedules[names[0]])
    if plot:
        reports.plot(plot, work, schedules)
    if as_json:
        output.as_json({"policy": names[0], **figures[names[0]], "policies": figures})
    else:
        header = ("POLICY", "JOBS", "SKIPPED", "MEAN WAIT", "LONGEST WAIT", "BOUNDED SLOWDOWN", "UTILISATION")
        gpu_header = ("GPU UTILISATION",) if "gpu_utilisation" in figures[names[0]] else ()
        pause_header = ("PAUSES",) if "pauses" in figures[names[0]] else ()
        output.table(
            header + gpu_header + pause_header, (_row(name, found) for name, found in figures.items())
        )


def _history() -> "Workload":
    from dibs.sim import history

    connection = connect()
    tasks = (task for page in connection.pages(requests.history()) for task in page["tasks"])
    quotas, groups = connection.call(requests.quotas()), []
    with suppress(NotFoundError):  # A server of version 0.1.0 has no groups.
        groups = connection.call(requests.groups())
    return history.read(tasks, connection.call(requests.workers()), quotas, groups)


def _row(name: str, found: dict[str, float]) -> tuple[object, ...]:
    return (
        *(name, found["jobs"], found["skipped"]),
        *(phrases.duration(found["mean_wait_s"]), phrases.duration(found["max_wait_s"])),
        f"{found['mean_bounded_slowdown']:.2f}",
        *(f"{found[share]:.1%}" for share in ("utilisation", "gpu_utilisation") if share in found),
        *([found["pauses"]] if "pauses" in found else ()),
    )
