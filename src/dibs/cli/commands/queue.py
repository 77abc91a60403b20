"""The `dibs queue` command, which shows the scheduler's view of the queue."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from dibs.cli.common import connect, json_option
from dibs.cli.render import output, phrases
from dibs.client.http import requests
from dibs.model.text.units import format_size

if TYPE_CHECKING:
    from dibs.client.http.answers import LaneJson, WindowJson

_IDS_SHOWN = 6


@click.command()
@json_option
def queue(as_json: bool) -> None:
    """Show the queue in scheduling order, and what workers are preparing.

    Waiting tasks that are alike form a lane. The first table has a row for each lane, with its first task
    under HEAD. The second table shows each worker's prepare slots in use, the tasks that are preparing or
    ready there, and the jobs for which its capacity is set aside.

    \b
    Example:
      dibs queue
    """
    view = connect().call(requests.queue())
    if as_json:
        output.as_json(view)
        return
    output.table(
        ("HEAD", "TO", "TASKS", "USER", "PRIORITY", "KIND", "NEEDS", "NOTE"), map(_lane_row, view["lanes"])
    )
    output.say("")
    output.table(
        ("WORKER", "RUNNING", "SLOTS", "PREPARING", "READY", "EARMARKED FOR"),
        map(_window_row, view["windows"]),
    )
    output.say("")
    used = f"{format_size(view['file_store_used'])} of {format_size(view['file_store_size'])}"
    output.fields(
        [
            ("file store", used),
            ("selector", _selector_text(view["selector"], view["selector_trouble"])),
            *(
                (f"selector of {one['kind']}", _selector_text(one["selector"], one["trouble"]))
                for one in view.get("kind_selectors", ())
            ),
        ]
    )


def _selector_text(name: str | None, trouble: str | None) -> str | None:
    return f"{name} (failing: {trouble})" if trouble else name


def _lane_row(lane: LaneJson) -> tuple[object, ...]:
    return (
        *(lane[name] for name in ("head", "phase", "tasks", "user", "priority", "kind")),
        phrases.amounts(lane["needs"]),
        lane["why"],
    )


def _window_row(window: WindowJson) -> tuple[object, ...]:
    lists = (window[name] for name in ("preparing", "ready", "earmarked_for"))
    ids = (",".join(ids[:_IDS_SHOWN] + ["..."] * (len(ids) > _IDS_SHOWN)) for ids in lists)
    used = window.get("prepare_slots_used", len(window["preparing"]))
    return window["worker"], window["running"], f"{used}/{window['prepare_slots']}", *ids
