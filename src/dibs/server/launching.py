"""Adds the command and the environment to the core's decision to start a task."""

import re

from dibs.core.events import Dispatch
from dibs.model.messages import Start
from dibs.model.resources import CPU, DISK, GPU, MEM, amounts_to_json, device_ids
from dibs.model.times import rfc3339
from dibs.store.programs import Programs


def launch(dispatch: Dispatch, programs: Programs) -> Start:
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
    )


def _variable_name(resource: str) -> str:
    return "DISK" if resource == DISK else "RESOURCE_" + re.sub(r"\W", "_", resource).upper()
