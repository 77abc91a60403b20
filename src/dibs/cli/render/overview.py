"""Draws the overview and the timeline as lines of a terminal."""

from __future__ import annotations

from datetime import datetime
from itertools import groupby
from typing import TYPE_CHECKING
from zlib import crc32

from rich.text import Text

from dibs.cli.render import output, phrases, use
from dibs.model.text.escaping import plural, printable

if TYPE_CHECKING:
    from dibs.client.http.answers import BarJson, DeviceJson, TimelinePageJson, TopJson, TrackJson

_COLOURS = ("blue", "green", "magenta", "cyan", "yellow", "bright_blue", "bright_green", "bright_magenta")
_FILLS = {"run": "━", "paused": "‖", "lease": "≈", "booking": "═", "earmark": "┄"}
_FILLS |= dict.fromkeys(("downtime", "closing"), "╳")  # noqa: RUF001
_DRAWN_AS: dict[str | None, str] = {"paused": "paused", "resumes": "earmark"}
_LEGEND = "  ".join(f"{_FILLS[kind] * 2} {kind}" for kind in list(_FILLS)[:-1])
_KEYS = "q quit  ↑↓ scroll  +- zoom"
_SIDE, _HOLDER, _USE, _TICK = 22, 34, 14, 12
_NARROW = 90


def _seconds(moment: str) -> float:
    return datetime.fromisoformat(moment).timestamp()


def _when(seconds: float, now: str) -> str:
    local = datetime.fromtimestamp(seconds)
    today = datetime.fromtimestamp(_seconds(now)).date()
    if abs(seconds - _seconds(now)) < 6 * 86_400:
        return f"{local:%H:%M}" if local.date() == today else f"{local:%a %H:%M}"
    return f"{local:%d %b}" if local.year == today.year else f"{local:%Y-%m-%d}"


def _cell(text: str, width: int, style: str = "") -> Text:
    cell = Text(printable(text), style)
    cell.truncate(width - 1, overflow="ellipsis", pad=True)
    return Text.assemble(cell, " ")


def _colour(user: str | None) -> str:
    return _COLOURS[crc32(user.encode()) % len(_COLOURS)] if user else "white"


def _columns(width: int) -> int:
    return max(10, width - _SIDE - _USE - _HOLDER * (width >= _NARROW))


def head(view: TopJson, width: int) -> list[Text]:
    total, free, page = view["total"], view["free"], view["timeline"]
    capacity = [
        f"{free[name]:,g} of {total[name]:,g} {name.upper()}s free" for name in ("gpu", "cpu") if total[name]
    ]
    ready = f"{view['workers'].get('ready', 0):,} of {plural(sum(view['workers'].values()), 'worker')} ready"
    figures = [*capacity, f"{view['running']:,} running", f"{view['queued']:,} waiting", ready]
    start, end, columns = _seconds(page["start"]), _seconds(page["end"]), _columns(width)
    now = columns // 4
    ticks = "".join(
        ("│now" if at == now else "╷" + _when(start + (end - start) * at / columns, view["now"])).ljust(_TICK)
        for at in range(now % _TICK, columns - 10, _TICK)
    )
    titles = "WORKER".ljust(_SIDE) + "NOW".ljust(_HOLDER) * (width >= _NARROW) + "USING".ljust(_USE)
    return [
        Text.assemble((printable(view["site"]), "bold"), "  ", "  ·  ".join(figures)),
        Text(),
        Text(titles + " " * (now % _TICK) + ticks.rstrip(), "bold"),
    ]


def tracks(view: TopJson, width: int) -> list[Text]:
    lines = []
    for worker in view["timeline"]["workers"]:
        for place, device in enumerate([*worker["devices"], None]):
            bars = [
                bar
                for bar in worker["bars"]
                if not bar["inside"]
                and (
                    bar["kind"] in ("downtime", "closing")
                    or (device["id"] in bar["devices"] if device else not bar["devices"])
                )
            ]
            line = _cell("" if place else worker["name"], _SIDE - 7, "bold")
            line += _cell(f"GPU {device['id']}" if device else "CPUs", 7, "dim")
            if width >= _NARROW:
                line += _holder(worker, device, bars, view["now"])
            line += _using(worker, device)
            lines.append(line + _strip(bars, view["timeline"], _columns(width), worker["state"] == "ready"))
    return lines or [Text("No workers.", "dim")]


def _holder(worker: TrackJson, device: DeviceJson | None, bars: list[BarJson], now: str) -> Text:
    holders = [bar for bar in bars if bar["state"] in ("preparing", "running", "active")]
    if device and holders:
        last = max(holders, key=lambda bar: bar["end"] or "~")
        who = ", ".join(dict.fromkeys(bar["user"] for bar in holders if bar["user"]))
        who = "downtime" if last["kind"] == "downtime" else who
        until = f"until {_when(_seconds(last['end']), now)}" if last["end"] else "no limit"
        return _cell(f"{who} {last['name'] or last['kind']}", _HOLDER - 17, _colour(last["user"])) + _cell(
            until, 17
        )
    if worker["state"] != "ready":
        return _cell(worker["state"], _HOLDER, output.COLOURS.get(worker["state"], "dim"))
    if device and device.get("fault"):
        return _cell("set aside", _HOLDER, "red")
    if device:
        return _cell(*(("in use outside dibs", _HOLDER) if device["foreign"] else ("free", _HOLDER, "green")))
    return _cell(f"{worker['free']['cpu']:g} of {worker['total']['cpu']:g} free", _HOLDER, "dim")


def _using(worker: TrackJson, device: DeviceJson | None) -> Text:
    """Returns what a GPU's holders use of it, or with no GPU the CPUs and memory that all work uses."""
    holders = [one for one in worker.get("stats", ()) if not one["inside"]]
    if device is None:
        cpu, mem = _total([one["cpu"] for one in holders]), _total([one["mem"] for one in holders])
        return _cell(f"{use.cpus(cpu)} {use.size(mem)}" if holders else "", _USE)
    holders = [one for one in holders if any(gpu["id"] == device["id"] for gpu in one["gpus"])]
    gpus = [gpu for one in holders for gpu in one["gpus"] if gpu["id"] == device["id"]]
    busy, mem = _total([gpu["utilisation"] for gpu in gpus]), _total([gpu["mem"] for gpu in gpus])
    text = f"{use.percent(busy and min(1.0, busy))} {use.size(mem)}" if gpus else ""
    return _cell(text, _USE, "yellow" if all(map(use.idle, holders)) else "")


def _total(values: list[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) if known else None


def _strip(bars: list[BarJson], page: TimelinePageJson, columns: int, ready: bool) -> Text:
    start, end = _seconds(page["start"]), _seconds(page["end"])

    def column(moment: str | None, otherwise: int) -> int:
        at = round(columns * (_seconds(moment) - start) / (end - start)) if moment else otherwise
        return min(columns, max(0, at))

    cells: list[int | None] = [None] * columns
    order = sorted(range(len(bars)), key=lambda index: _layer(bars[index]))
    for index in order:
        left = min(columns - 1, column(bars[index]["start"], columns - columns // 8))
        right = max(left + 1, column(bars[index]["end"], columns))
        cells[left:right] = [index] * (right - left)
    strip = Text()
    for found, run in groupby(cells):
        size = len(list(run))
        if found is None:
            strip.append(("·" if ready else " ") * size, "dim")
            continue
        bar = bars[found]
        fill = _FILLS[_DRAWN_AS.get(bar["state"], bar["kind"])]
        over = (bar["end"] or "~") <= page["now"] and bar["state"] not in ("running", "paused")
        words = [bar["kind"]] if fill == _FILLS["downtime"] else [bar["user"], bar["name"]]
        labels = [f"{fill}{printable(' '.join(filter(None, words[:count])))}" for count in (2, 1)]
        label = Text(next((text for text in labels if Text(text).cell_len < size), ""))
        colour = (
            "red" if bar["state"] == "failed" else "white" if words == [bar["kind"]] else _colour(bar["user"])
        )
        strip.append(label.plain + fill * (size - label.cell_len), colour + " dim" * over)
    return strip


def _layer(bar: BarJson) -> tuple[bool, str]:
    """Orders bars by their ends, so that live bars cover ended ones. A pause is below all others."""
    return bar["state"] != "paused", bar["end"] or "~"


def queue(view: TopJson) -> list[Text]:
    lines = [Text(), Text("NEXT IN LINE", "bold")]
    for one in view["heads"]:
        start = one["estimated_start"] and f"by {_when(_seconds(one['estimated_start']), view['now'])}"
        needs = f"{one['tasks']:,} x " * (one["tasks"] > 1) + phrases.amounts(one["needs"])
        who = _cell(one["id"], 8) + _cell(one["user"], 10, _colour(one["user"]))
        what = _cell(one["name"] or one["kind"], 20) + _cell(needs, 28, "dim")
        lines.append(who + what + _cell(start or "", 14, "bold") + Text(printable(one["why"])))
    if (more := view["queued"] - sum(one["tasks"] for one in view["heads"] if one["kind"] == "job")) > 0:
        lines.append(Text(f"and {more:,} more waiting", "dim"))
    return lines if view["heads"] else []


def screen(
    view: TopJson, width: int, height: int, first: int, skipped: int, trouble: str | None
) -> list[Text]:
    above, below = head(view, width), queue(view)[: height // 3]
    track_lines, rows = max(1, height - len(above) - len(below) - 1), tracks(view, width)[skipped:]
    place = f"from worker {first + 1:,} of {view['timeline']['matching']:,}  " * bool(
        first or len(rows) > track_lines
    )
    foot = Text(f"{_KEYS}   {place} {_LEGEND}", "dim")
    if trouble:
        foot = Text(f"Out of date, trying again: {printable(trouble)}", "bold black on yellow")
    lines = [*above, *rows[:track_lines], *below]
    lines = [*lines, *[Text()] * height][: height - 1] + [foot]  # noqa: RUF005
    for line in lines:
        line.truncate(width, overflow="ellipsis")
    return lines
