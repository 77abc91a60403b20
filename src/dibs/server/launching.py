"""Adds the command and the environment to the core's decision to start a task."""

import re

from dibs.core.events import Dispatch
from dibs.model.messages import Start
from dibs.model.program import LOCALISED
from dibs.model.resources import CPU, DISK, GPU, MEM, amounts_to_json, device_ids
from dibs.model.times import rfc3339
from dibs.store.programs import Programs

_PORTS = range(20_000, 30_000)
"""Below those that the kernel hands out by itself."""


def launch(dispatch: Dispatch, programs: Programs, here: bool) -> Start:
    """`here` is for the worker on the server's own machine."""
    attempt, terms = dispatch.attempt, dispatch.terms
    stored = programs.get(attempt.job)
    program, index = stored.program, stored.indices[attempt.position]
    values = program.values(index, programs.item(attempt.job, attempt.position))
    granted, devices = amounts_to_json(attempt.grant), device_ids(attempt.grant)
    variables = {
        "DIBS_JOB_ID": str(attempt.job),
        "DIBS_TASK_INDEX": str(index),
        "DIBS_ITEM": values[""] if values else "",
        "DIBS_ATTEMPT": str(attempt.number),
        "DIBS_WORKER": attempt.worker,
        "DIBS_CPU": str(granted.pop(CPU)),
        "DIBS_MEM": str(granted.pop(MEM, 0)),
        "DIBS_GPU": str(granted.pop(GPU, 0)),
        "CUDA_VISIBLE_DEVICES": ",".join(devices),
    }
    for name, amount in granted.items():
        variables["DIBS_" + _variable_name(name)] = str(amount)
    if dispatch.yield_at is not None:
        variables["DIBS_YIELD_AT"] = rfc3339(dispatch.yield_at)
    if dispatch.ranks:
        variables |= _rank_variables(dispatch, len(devices))
    elsewhere = () if here and program.local else LOCALISED
    if devices:
        # CUDA numbers devices fastest first unless told otherwise, and NVML by their bus.
        variables["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
    return Start(
        key=attempt.key,
        grant=attempt.grant,
        argv=program.argv(values),
        cwd=program.path(program.cwd, values),
        environment=programs.environment(stored.environment),
        variables=variables,
        umask=program.umask,
        grace_ms=terms.grace_ms,
        limit_ms=terms.limit_ms,
        stdin=program.stdin and program.path(program.stdin, values),
        warning=program.warning,
        workspace=attempt.claim if dispatch.in_lease else None,
        window_ms=dispatch.window_ms,
        user=terms.user,
        admin=program.admin,
        localised=tuple(name for name in elsewhere if name not in program.own_variables),
        same_folder=values is None or "{" not in program.cwd,
        terminal=program.terminal,
    )


def _rank_variables(dispatch: Dispatch, gpus: int) -> dict[str, str]:
    """torchrun takes each of its options from PET_NAME, and a bare `init_process_group` reads the rest."""
    attempt, ranks = dispatch.attempt, dispatch.ranks
    port = _PORTS[(attempt.job * 8 + attempt.number) % len(_PORTS)]
    common = {
        "NNODES": str(len(ranks)),
        "NODE_RANK": str(attempt.position),
        "MASTER_ADDR": ranks[0].address or ranks[0].name,
        "MASTER_PORT": str(port),
    }
    return {
        **common,
        **{f"PET_{name}": value for name, value in common.items()},
        "PET_NPROC_PER_NODE": str(max(1, gpus)),
        "RANK": common["NODE_RANK"],
        "WORLD_SIZE": common["NNODES"],
        "DIBS_NODES": ",".join(machine.address or machine.name for machine in ranks),
    }


def _variable_name(resource: str) -> str:
    return "DISK" if resource == DISK else "RESOURCE_" + re.sub(r"\W", "_", resource).upper()
