"""Formats what work is using, and what an ended job used. A figure that is unknown is `?`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from dibs.cli.render import output, phrases
from dibs.model.text.escaping import plural
from dibs.model.text.units import format_size

if TYPE_CHECKING:
    from dibs.client.http.answers import GpuUseJson, JobJson, StatsJson, UsedJson

_UNKNOWN = "?"
_IDLE_SHOWN_S = 5
"""Shorter idle times are only the gaps in ordinary work."""


def cpus(count: float | None) -> str:
    return _UNKNOWN if count is None else f"{count:.2f}" if count < 1 else f"{count:.1f}"


def size(size_bytes: float | None) -> str:
    return _UNKNOWN if size_bytes is None else format_size(size_bytes)


def percent(share: float | None) -> str:
    return _UNKNOWN if share is None else f"{share:.0%}"


def gpu(one: GpuUseJson) -> str:
    return f"{percent(one['utilisation'])} {size(one['mem'])}"


def idle(one: StatsJson) -> str | None:
    return phrases.duration(round(idle_s)) if (idle_s := one["idle_s"] or 0) >= _IDLE_SHOWN_S else None


def _against_grant(one: StatsJson) -> tuple[str, str]:
    """Returns the CPUs and the memory in use, each with the amount that was granted."""
    granted = one["granted"]
    return (
        f"{cpus(one['cpu'])} of {granted.get('cpu', 0):g}",
        size(one["mem"]) + (f" of {size(granted['mem'])}" if "mem" in granted else ""),
    )


def print_table(found: list[StatsJson]) -> None:
    """Prints a row for each attempt or lease, and a further row for each of its GPUs after the first."""
    header = ["ID", "NAME", "USER", "WORKER", "CPU", "MEM"]
    header += ["GPU", "BUSY", "GPU MEM", "IDLE"] * any(one["gpus"] for one in found)
    output.table(header, (row[: len(header)] for one in found for row in _rows(one)))


def _rows(one: StatsJson) -> Iterator[tuple[object, ...]]:
    name = one["name"] if one["kind"] == "job" else " ".join(filter(None, (one["name"], f"({one['kind']})")))
    gpus = [(its["id"], percent(its["utilisation"]), size(its["mem"])) for its in one["gpus"]]
    first, *others = gpus or [("", "", "")]
    yield one["job"], name, one["user"], one["worker"], *_against_grant(one), *first, idle(one)
    for other in others:
        yield *" " * 6, *other, " "


def current_fields(one: StatsJson) -> Iterable[tuple[str, object]]:
    """Returns the lines of `dibs show` for an attempt or a lease that is running."""
    cpu, mem = _against_grant(one)
    yield "using", f"{cpu} CPUs, {mem} memory"
    for its in one["gpus"]:
        yield f"GPU {its['id']}", f"{percent(its['utilisation'])} busy, {size(its['mem'])} memory"
    yield "GPUs idle", idle(one)


def print_comparison(job: JobJson, used: UsedJson) -> None:
    """Prints what a job asked for beside what it used, and then any better flags."""
    needs, up_to = job["needs"], job["needs_up_to"]

    def asked(name: str) -> str | None:
        given = {name: needs[name]} if name in needs else {}
        return phrases.amounts(given, up_to).partition("=")[2] or None

    cpu = f"{cpus(used['cpu'])} on average, {cpus(used['peak_cpu'])} at most"
    rows = [
        ("cpu", asked("cpu") or "all", _UNKNOWN if used["cpu"] is None else cpu),
        ("mem", asked("mem"), _at_most(size(used["peak_mem"]))),
    ]
    if "gpu" in needs or "gpu_mem" in needs:
        worked = _UNKNOWN if used["gpus_used"] is None else used["gpus_used"]
        busy = f"work on {worked}, {percent(used['gpu_utilisation'])} busy on average"
        rows.append(("gpu", asked("gpu"), _UNKNOWN if used["gpu_utilisation"] is None else busy))
        rows.append(("gpu-mem", asked("gpu_mem"), _at_most(size(used["peak_gpu_mem"]))))
    longest = phrases.duration(used["longest_s"]) or _UNKNOWN
    rows.append(
        ("time", phrases.duration(job["time_s"]), _at_most(longest) if used["attempts"] > 1 else longest)
    )
    output.say("")
    over = f" BY {plural(used['attempts'], 'attempt').upper()}" * (used["attempts"] > 1)
    output.table(("RESOURCE", "ASKED", f"USED{over}"), rows)
    if used["suggested"]:
        output.say(f"Suggested: {' '.join(used['suggested'])}")


def _at_most(text: str) -> str:
    return text if text == _UNKNOWN else f"{text} at most"
