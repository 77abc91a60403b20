"""Works out what each node of a script's job needs, from its tasks, CPUs, memory and GPUs."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from dibs.integrations.sbatch import constraints, values
from dibs.integrations.sbatch.constraints import CandidateNode
from dibs.integrations.sbatch.request import BatchRequest
from dibs.integrations.sbatch.values import GpuCount
from dibs.model import limits
from dibs.model.errors import InvalidError, error_context
from dibs.model.text.escaping import plural
from dibs.model.text.units import parse_int

if TYPE_CHECKING:
    from dibs.client.http.answers import PartitionsJson, ProviderJson, WorkerJson

_MOST_CPUS = 65_535
_GPU_FLAGS = ("gpu", "gpu_mem", "device")
_ECHOED = ("gpus", "gpus-per-node", "gpus-per-task", "gpu-bind", "cpus-per-gpu", "ntasks-per-gpu")
"""The options whose values the job gets in variables of the same name, as in SLURM_GPUS_PER_NODE."""


def _divide_up(amount: int, parts: int) -> int:
    return -(-amount // parts)


class NodeNeeds:
    """The number of nodes in a script's job, and the resources of each.

    Every node gets what the busiest one needs, since all ranks of a job have the same shape.
    """

    def __init__(
        self,
        request: BatchRequest,
        workers: Sequence[WorkerJson],
        providers: Sequence[ProviderJson] = (),
        site: PartitionsJson = constraints.NO_PARTITIONS,
    ) -> None:
        self._request, self._site = request, site
        self._labelled = [
            *(
                CandidateNode(one["name"], one["labels"], one["total"], bool(one["allocation"]))
                for one in workers
            ),
            *(CandidateNode(None, one["labels"], one["total"], borrowed=True) for one in providers),
        ]
        # Borrowed workers are left out: each was sized for earlier work, and will soon be returned.
        sized = [
            *(one for one in self._labelled if not one.borrowed),
            *(
                CandidateNode(None, one["labels"], one["total"], borrowed=True)
                for one in providers
                for _ in range(min(one["max_allocations"], limits.NODES))
            ),
        ]
        in_partitions = constraints.in_partitions(request, self._labelled, site)
        self._sizes = [one.total for one in constraints.eligible(sized, in_partitions)]
        self._gres, self._resources = request.get("gres", values.gres) or (None, {})
        if any(flag in request.flags for flag in _GPU_FLAGS):
            self._gres = None
        self._total_gpus, self._node_gpus, self._task_gpus = (
            request.get(name, values.gpus) for name in ("gpus", "gpus-per-node", "gpus-per-task")
        )
        self._per_node = request.get("ntasks-per-node", values.count)
        self._task_cpus = request.get("cpus-per-task", values.count)
        self._asked_tasks = request.get("ntasks", values.count)
        choices = self._node_counts()
        self._lay_out(next((nodes for nodes in choices if self._fits(nodes)), choices[0]))

    def _fits(self, nodes: int) -> bool:
        self._lay_out(nodes)
        return nodes <= sum(
            one["cpu"] >= self._cpus and one.get("gpu", 0) >= self._gpus.number for one in self._sizes
        )

    def _lay_out(self, nodes: int) -> None:
        self.nodes = nodes
        self._ntasks = self._asked_tasks or self._implied_tasks()
        total = self._ntasks or self.nodes
        self.tasks = [total // self.nodes + (node < total % self.nodes) for node in range(self.nodes)]
        self._gpus = self._count_gpus()
        self._cpus = self._count_cpus()

    def _node_counts(self) -> range:
        """Returns the possible numbers of nodes. The job takes the first for which the workers are large
        enough.
        """
        request, ntasks = self._request, self._asked_tasks
        needed = _divide_up(ntasks, self._per_node) if ntasks and self._per_node else 1
        if "nodes" in request.flags:
            with error_context("nodes"):
                least = most = parse_int(request.flags["nodes"], 1, limits.NODES)
        else:
            least, most = request.get("nodes", _node_range) or (len(constraints.named_nodes(request)), 0)
        if most and needed > most:
            raise InvalidError(
                f"--ntasks={ntasks} with --ntasks-per-node={self._per_node} needs more than --nodes={most}"
            )
        nodes = max(least, needed)
        if ntasks and ntasks < nodes:
            request.notes.append(f"it has only {plural(ntasks, 'task')}, so it gets {plural(ntasks, 'node')}")
            nodes = ntasks
        if nodes > limits.NODES:
            raise InvalidError(f"it needs more than {limits.NODES:,} nodes")
        return range(nodes, max(nodes, min(most or limits.NODES, ntasks or 1, len(self._sizes))) + 1)

    def _implied_tasks(self) -> int | None:
        if self._per_node:
            return self._per_node * self.nodes
        if self._total_gpus and self._task_gpus and self._task_gpus.number:
            return max(self.nodes, self._total_gpus.number // self._task_gpus.number)
        per_gpu = self._request.get("ntasks-per-gpu", values.count)
        return per_gpu and per_gpu * self._asked_gpus(1).number * self.nodes

    def _asked_gpus(self, tasks: int) -> GpuCount:
        asked = [one for one in (self._gres, self._node_gpus) if one]
        if total := self._total_gpus:
            asked.append(total._replace(number=_divide_up(total.number, self.nodes)))
        if each := self._task_gpus:
            asked.append(each._replace(number=each.number * tasks))
        if len(models := {one.model for one in asked if one.model}) > 1:
            raise InvalidError(f"dibs does not support several models of GPU in one job: {sorted(models)}")
        return GpuCount(max((one.number for one in asked), default=0), min(models, default=None))

    def _count_gpus(self) -> GpuCount:
        if any(flag in self._request.flags for flag in _GPU_FLAGS):
            return GpuCount(_whole(self._request.flags.get("gpu")) or 1)
        asked = self._asked_gpus(self.tasks[0])
        if not asked.number and (per_gpu := self._request.get("ntasks-per-gpu", values.count)):
            return GpuCount(_divide_up(self.tasks[0], per_gpu))
        return asked

    def _count_cpus(self) -> int:
        request = self._request
        tasks = 1 if "overcommit" in request else self.tasks[0]
        return _whole(request.flags.get("cpu")) or max(
            tasks * (self._task_cpus or 1),
            (request.get("cpus-per-gpu", values.count) or 0) * self._gpus.number,
            request.get("mincpus", values.count) or 0,
        )

    @property
    def shares_cpus(self) -> bool:
        """Whether SLURM_CPUS_PER_TASK follows from what the job is granted, and not from the script."""
        return "cpu" in self._request.flags and self._task_cpus is not None

    @property
    def planned_cpus(self) -> int:
        """The CPUs of a node for which the script's SLURM_CPUS_PER_TASK holds, or 0 if it holds for any.

        A job is granted another number only if an update, a retry or a rerun has changed its needs.
        """
        return 0 if self._task_cpus is None or "exclusive" in self._request else self._cpus

    @property
    def fills_cpus(self) -> bool:
        """Whether the script gives no number of tasks, in which case Slurm would report one for each CPU."""
        return self._ntasks is None and self._task_cpus is None

    def options(self) -> dict[str, Any]:
        request, model = self._request, self._gpus.model if self._gpus.number else None
        require = constraints.conditions(request, self._labelled, self._site, model)
        eligible = constraints.eligible(self._labelled, request.flags.get("require", require))
        workers = [worker for worker in eligible if not worker.borrowed]
        disk = request.get("tmp", values.mebibytes)
        found: dict[str, Any] = {
            "nodes": self.nodes if self.nodes > 1 else None,
            "cpu": self._cpus,
            "gpu": self._gpus.number or None,
            "disk": f"{disk}MiB" if disk else None,
            "resource": self._resources | (request.get("licenses", self._licences) or {}),
            "require": require,
            "prefer": request.get("prefer", partial(constraints.features, workers=eligible, site=self._site)),
        }
        most_cpus = self._cpus
        large = [worker for worker in workers if worker.total["cpu"] >= self._cpus]
        if "exclusive" in request and (large or not workers):
            # With no worker to name, only a range of CPUs keeps the job off a worker that is too small.
            found["cpu"] = "all" if large or self._cpus == 1 else f"{self._cpus}..{_MOST_CPUS}"
            if large and len(large) < len(eligible):
                require.append(f"name in {','.join(worker.name for worker in large if worker.name)}")
            workers = large
            most_cpus = max((int(worker.total["cpu"]) for worker in large), default=most_cpus)
            counts = [int(worker.total.get("gpu", 0)) for worker in large] or [0]
            least = self._gpus.number or min(1, *counts)
            found["gpu"] = f"{least}..{max(least, *counts)}" if least else None
        if any(flag in request.flags for flag in _GPU_FLAGS):
            found["gpu"] = None
        return found | {"mem": self._memory(workers, most_cpus)}

    def _licences(self, text: str) -> dict[str, int]:
        if self.nodes > 1 and text:
            raise InvalidError("dibs does not support it on many nodes", "each would take its own")
        return values.licences(text)

    def _memory(self, workers: Sequence[CandidateNode], most_cpus: int) -> str | None:
        request = self._request
        per_node, per_cpu, per_gpu = (
            request.get(name, values.mebibytes) for name in ("mem", "mem-per-cpu", "mem-per-gpu")
        )
        if 0 in (per_node, per_cpu):
            sizes = [int(worker.total["mem"]) for worker in workers]
            return f"{min(sizes)}B..{max(sizes)}B" if sizes else None
        if per_cpu:
            return f"{per_cpu * self._cpus}MiB..{per_cpu * most_cpus}MiB"
        size = per_node or (per_gpu or 0) * self._gpus.number
        return f"{size}MiB" if size else None

    def variables(self) -> dict[str, object]:
        """Returns the SLURM_ variables that are known before the job starts."""
        request, more = self._request, sum(self.tasks) % self.nodes
        groups = ((self.tasks[0], more), (self.tasks[-1], self.nodes - more))
        found = {
            "SLURM_JOB_NUM_NODES": self.nodes,
            "SLURM_NNODES": self.nodes,
            "SLURM_NTASKS": self._ntasks,
            "SLURM_NPROCS": self._ntasks,
            "SLURM_NTASKS_PER_NODE": self._per_node,
            "SLURM_TASKS_PER_NODE": ",".join(
                f"{tasks}(x{nodes})" if nodes > 1 else str(tasks) for tasks, nodes in groups if nodes
            ),
            "SLURM_CPUS_PER_TASK": self._task_cpus,
            "SLURM_MEM_PER_CPU": request.get("mem-per-cpu", values.mebibytes),
            "SLURM_MEM_PER_GPU": request.get("mem-per-gpu", values.mebibytes),
            **{"SLURM_" + name.upper().replace("-", "_"): request.get(name, str) for name in _ECHOED},
        }
        if (per_gpu := request.get("ntasks-per-gpu", values.count)) and "gpu-bind" not in request:
            found["SLURM_GPU_BIND"] = f"single:{per_gpu}"
        return {name: value for name, value in found.items() if value is not None}


def _node_range(text: str) -> tuple[int, int]:
    least, _, most = text.partition("-")
    return values.count(least), values.count(most or least, values.count(least))


def _whole(flag: object) -> int | None:
    """Returns the minimum of a dibs flag such as `--cpu 2..8`, or None if that is not a whole number."""
    with suppress(InvalidError):
        return parse_int(str(flag).partition("..")[0], 1)
    return None
