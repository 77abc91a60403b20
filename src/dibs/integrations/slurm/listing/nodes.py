"""Fetches a site's workers and limits, as Slurm's nodes and partitions."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

from dibs.client.http import requests
from dibs.client.http.connection import Connection
from dibs.integrations.slurm.listing import units
from dibs.integrations.slurm.listing.jobs import PARTITION

if TYPE_CHECKING:
    from dibs.client.http.answers import WorkerJson

STATES = {
    "down*": "down*",
    "draining": "drng",
    "drained": "drain",
    "mixed": "mix",
    "allocated": "alloc",
    "idle": "idle",
}
"""The short form of each state, in the order in which sinfo lists them."""
_NOT_GRES = ("cpu", "mem", "mem_peak", "disk")


class SlurmNode:
    """A worker."""

    def __init__(self, worker: WorkerJson) -> None:
        self.worker, self.name, self.total = worker, worker["name"], worker["total"]
        self.cpus = math.ceil(self.total.get("cpu", 0))
        # An offline worker shows nothing as free.
        free = worker["free"] if worker["online"] else self.total
        self.used = {name: amount - free.get(name, 0) for name, amount in self.total.items()}
        self.used_cpus = math.ceil(self.used.get("cpu", 0))

    @property
    def state(self) -> str:
        if not self.worker["online"]:
            return "down*"
        if self.worker["state"] != "ready":
            return "draining" if self.worker["running"] else "drained"
        return "idle" if not self.used_cpus else "allocated" if self.used_cpus >= self.cpus else "mixed"

    @property
    def usable(self) -> bool:
        return self.state in ("idle", "mixed", "allocated")

    @property
    def reason(self) -> str:
        if self.usable:
            return "none"
        worker = self.worker
        return worker["drain_reason"] or (
            worker["status"] or worker["state"] if worker["online"] else "Not responding"
        )

    def mebibytes(self, resource: str, used: bool = False) -> int:
        return int((self.used if used else self.total).get(resource, 0)) // units.MIB

    def gres(self, used: bool = False) -> str:
        amounts = self.used if used else self.total
        return (
            ",".join(
                f"{name}:{amounts[name]:g}"
                for name in self.total
                if name not in _NOT_GRES and self.total[name]
            )
            or "(null)"
        )

    @property
    def features(self) -> str:
        """The names of the worker's labels, which are what --constraint takes."""
        return ",".join(self.worker["labels"]) or "(null)"


class Partition(NamedTuple):
    name: str
    nodes: list[SlurmNode]
    max_time_s: float | None
    is_default: bool


def partitions(connection: Connection) -> list[Partition]:
    """Returns the site's partitions. The one of every worker is left out if the others cover them all."""
    site, workers = connection.call(requests.partitions()), connection.call(requests.workers())
    every = sorted(map(SlurmNode, workers), key=lambda node: units.natural(node.name))
    members = {name: _meeting(conditions, every) for name, conditions in site["partitions"].items()}
    if not site["default"] or set(every).difference(*members.values()):
        members = {PARTITION: every} | members
    default = site["default"] or PARTITION
    return [Partition(name, nodes, site["max_time_s"], name == default) for name, nodes in members.items()]


def _meeting(conditions: list[str], nodes: list[SlurmNode]) -> list[SlurmNode]:
    from dibs.model.labels import condition

    return [
        node for node in nodes if all(condition(text).holds(node.worker["labels"]) for text in conditions)
    ]
