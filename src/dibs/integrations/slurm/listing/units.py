"""Writes durations, times, sizes and lists of hosts as Slurm does."""

import os
import re
import time
from collections.abc import Iterable

from dibs.model.text.escaping import printable

MIB = 2**20


def _parts(seconds: float) -> tuple[int, int, int, int]:
    minutes, whole = divmod(max(0, int(seconds)), 60)
    return minutes // 1440, minutes // 60 % 24, minutes % 60, whole


def long_duration(seconds: float | None) -> str:
    """Writes `[DAYS-]HH:MM:SS`, as sacct and scontrol do."""
    if seconds is None:
        return "UNLIMITED"
    days, hours, minutes, whole = _parts(seconds)
    return f"{days}-" * bool(days) + f"{hours:02}:{minutes:02}:{whole:02}"


def short_duration(seconds: float | None) -> str:
    """Writes `[[DAYS-]HOURS:]M:SS`, as squeue and sinfo do."""
    if seconds is None or seconds >= 86400:
        return long_duration(seconds)
    _, hours, minutes, whole = _parts(seconds)
    return f"{hours}:{minutes:02}:{whole:02}" if hours else f"{minutes}:{whole:02}"


def cpu_duration(seconds: float) -> str:
    """Writes CPU time, which has milliseconds if it is under an hour."""
    if seconds >= 3600 or not seconds:
        return long_duration(seconds)
    return f"{int(seconds // 60):02}:{seconds % 60:06.3f}"


def moment(at: float | None, missing: str = "Unknown") -> str:
    """Writes a local time. SLURM_TIME_FORMAT may hold a format for strftime."""
    pattern = os.environ.get("SLURM_TIME_FORMAT", "")
    pattern = pattern if "%" in pattern else "%Y-%m-%dT%H:%M:%S"
    return missing if at is None else time.strftime(pattern, time.localtime(at))


def size(size_bytes: float, least: str = "M", unit: str | None = None) -> str:
    """Writes a size in `unit`, or else in the largest unit from `least` up of which it is a whole number."""
    units = "KMGTP"
    place = units.index(unit or least)
    number = size_bytes / 1024 ** (place + 1)
    if not unit:
        number = -(-number // 1)
        # As in Slurm, a half is exact enough: 1536M is 1.50G.
        while number >= 1024 and not number % 512 and place < len(units) - 1:
            number, place = number / 1024, place + 1
    return "0" if not number else f"{number:.{2 * bool(number % 1)}f}{units[place]}"


def host_list(hosts: Iterable[str]) -> str:
    """Joins neighbouring hosts that differ only in their last number, as in `gpu[01-03,07],atlas`."""
    groups: list[tuple[str, list[list[str]]]] = []
    for host in hosts:
        match = re.fullmatch(r"(.*?)([0-9]{1,15})", host)
        if not match:
            groups.append((host, []))
            continue
        stem, number = match.groups()
        if not (groups and groups[-1][0] == stem and groups[-1][1]):
            groups.append((stem, []))
        runs = groups[-1][1]
        if runs and number == str(int(runs[-1][1]) + 1).zfill(len(runs[-1][0])):
            runs[-1][1] = number
        else:
            runs.append([number, number])
    written = []
    for stem, runs in groups:
        numbers = ",".join(first if first == last else f"{first}-{last}" for first, last in runs)
        written.append(stem + (numbers if numbers.isdecimal() or not runs else f"[{numbers}]"))
    return printable(",".join(written))


def natural(text: str) -> list[tuple[str, int]]:
    """A key for sorting, by which `node2` comes before `node10`."""
    return [(word, int(digits or -1)) for word, digits in re.findall(r"([^0-9]*)([0-9]{0,15})", text)]
