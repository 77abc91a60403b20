"""Builds the `Start` message: the core's decision to start a task, with its command and environment."""

import re
from collections.abc import Mapping
from functools import lru_cache

from msgspec.structs import replace

from dibs.core.events import Dispatch
from dibs.model.jobs import batch_runtime, log_file
from dibs.model.jobs.options import PROCESS_OPTIONS
from dibs.model.jobs.program import LOCALISED
from dibs.model.monitoring import trace_context
from dibs.model.protocol.worker_messages import Files, FunctionCall, Start
from dibs.model.records import WorkerInfo
from dibs.model.resources import CPU, DISK, GPU, MEM, PEAK, Amounts, amounts_to_json, device_ids
from dibs.model.text.timestamps import rfc3339
from dibs.model.text.units import SECOND
from dibs.store.store import Store
from dibs.system import process_limits
from dibs.system.home import FLEET_VARIABLE

_PORTS = range(20_000, 30_000)
"""The ports for MASTER_PORT. They are below the range that the kernel hands out by itself."""


def task_files(store: Store, job: int, position: int, afresh: bool = False) -> Files | None:
    """Returns a task's files, including the outputs of the jobs that it waited for.

    If its cache identity was made from particular outputs, those are used, unless `afresh` is set.
    """
    stored = store.programs.get(job)
    passed = store.files.passed(job, position) if stored.program.passed_from and not afresh else None
    if passed is None:
        passed = [
            tree
            for upstream, each in stored.program.passed_from
            for _, tree in store.queries.outputs(upstream, position if each else None)
        ]
    values = stored.program.values(stored.indices[position], store.programs.item(job, position))
    return stored.program.task_files(values, passed)


def _with_checkpoint(files: Files | None, dispatch: Dispatch, store: Store) -> Files | None:
    """Gives a task that continues in a new private folder the outputs that its last attempt left."""
    attempt, spec = dispatch.attempt, dispatch.spec
    if not (files and files.private and (spec.requeue_on or spec.requeues)):
        return files
    continues = attempt.number > 1 and (spec.requeues or not spec.cron)
    last = store.queries.last_outputs(attempt.job, attempt.position) if continues else None
    return replace(files, passed=[*files.passed, *filter(None, [last])], requeue_on=spec.requeue_on)


def launch(dispatch: Dispatch, store: Store, here: bool) -> Start:
    """Builds the message that starts an attempt. `here` means the worker on the server's own machine."""
    attempt, spec, programs = dispatch.attempt, dispatch.spec, store.programs
    stored = programs.get(attempt.job)
    program, index = stored.program, stored.indices[attempt.position]
    values = program.values(index, programs.item(attempt.job, attempt.position))
    grant_variables, gpus = _grant_variables(attempt.grant)
    variables = {
        **program.task_variables(values),
        "DIBS_JOB_ID": str(attempt.job),
        "DIBS_TASK_INDEX": str(index),
        "DIBS_ITEM": values[""] if values else "",
        "DIBS_ATTEMPT": str(attempt.number),
        "DIBS_WORKER": attempt.worker,
        **grant_variables,
    }
    if dispatch.yield_at is not None:
        variables["DIBS_YIELD_AT"] = rfc3339(dispatch.yield_at)
    if program.nodes:
        variables |= _rank_variables(dispatch, gpus)
    if program.launcher:
        variables[batch_runtime.SERIAL] = str(program.serial(attempt.position) or "")
        variables[batch_runtime.LIMIT] = str((spec.limit_ms or 0) // SECOND)
    if not here:
        variables[FLEET_VARIABLE] = "1"
    same_machine = here and program.local
    localised, own_threads = _own_variables(program.own_variables)
    if program.action:  # Nothing may make two runs of an action differ, apart from the GPUs that they get.
        variables = {"CUDA_VISIBLE_DEVICES": variables["CUDA_VISIBLE_DEVICES"]}
    if gpus:
        # CUDA numbers devices fastest first unless told otherwise, and NVML by their bus.
        variables["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
    variables |= program.variables
    if (trace := program.trace) and not program.action:
        variables[trace_context.PARENT] = trace.traceparent(
            trace.of_attempt(attempt.position, attempt.number)
        )
    start = Start(
        key=attempt.key,
        grant=attempt.grant,
        argv=[*program.launcher, *program.argv(values)],
        cwd=program.path(program.cwd, values),
        environment=programs.environment(stored.environment),
        variables=variables,
        grace_ms=spec.grace_ms,
        limit_ms=spec.limit_ms,
        stdin=program.task_stdin(values),
        warning=program.warning,
        workspace=attempt.claim if dispatch.in_lease else None,
        window_ms=dispatch.window_ms,
        user=spec.user,
        admin=program.admin,
        localised=() if same_machine else localised,
        own_threads=own_threads,
        same_folder=values is None or "{" not in program.cwd,
        terminal=program.terminal,
        files=program.files
        and _with_checkpoint(task_files(store, attempt.job, attempt.position), dispatch, store),
        prepare_only=dispatch.prepare_only,
        defers_step=dispatch.prepare_only and spec.prepare_shape is not None and not dispatch.runs_step,
        runs_step=dispatch.runs_step,
        call=_call(store, attempt.job, attempt.position, bool(program.cwd)) if program.calls else None,
        limits=_limits(program.limits, program.admin, same_machine),
        shell=program.shell and not program.launcher,
        **{option.field: getattr(program, option.field) for option in PROCESS_OPTIONS},
    )
    if program.log_file and (entry := store.queries.job(attempt.job)):
        name = program.task_name(entry.name, values)
        start.log_file = log_file.fill(
            program.log_file, values, attempt.job, index, attempt.number, name, attempt.worker
        )
        start.same_folder &= "{" not in program.log_file
    return start


@lru_cache(32)
def _grant_variables(grant: Amounts) -> tuple[Mapping[str, str], int]:
    """Returns the variables that describe a grant, and its number of GPUs."""
    granted, devices = amounts_to_json(grant), device_ids(grant)
    variables = {
        "DIBS_CPU": str(granted.pop(CPU)),
        "DIBS_MEM": str(granted.pop(MEM, 0)),
        "DIBS_GPU": str(granted.pop(GPU, 0)),
        "CUDA_VISIBLE_DEVICES": ",".join(devices),
    }
    variables |= {"DIBS_" + _variable_name(name): str(amount) for name, amount in granted.items()}
    return variables, len(devices)


@lru_cache(32)
def _own_variables(own: tuple[str, ...]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Returns `Start.localised` for another machine, and `Start.own_threads`."""
    localised = tuple(name for name in LOCALISED if name not in own)
    return localised, tuple(name for name in own if name not in LOCALISED)


@lru_cache(32)
def _limits(given: str, admin: bool, same_machine: bool) -> str:
    """Returns the limits to send. A root worker could grant any niceness, so only an admin's is negative."""
    return process_limits.as_text(
        (name, max(0, value) if name == process_limits.NICE and not admin else value)
        for name, value in process_limits.parse(given)
        if same_machine or name not in process_limits.OF_THE_MACHINE
    )


def too_old(start: Start, worker: str, version: str) -> str | None:
    """Returns why a worker must not be sent this message: it would ignore a field that changes the run."""
    if version != "0.1.0":
        return None
    if start.log_file or start.stdin_pipe:
        unknown = "--log-file" if start.log_file else "--stdin -"
        return f"{worker} runs dibs {version}, which does not know {unknown}"
    if start.files and start.files.action:
        return f"{worker} runs dibs {version}, which cannot run a build's actions"
    if start.files and start.files.entrypoint is not None:
        return f"{worker} runs dibs {version}, which does not know --entrypoint"
    if start.defers_step:
        return f"{worker} runs dibs {version}, which does not know the needs of a prepare step"
    if start.call and start.call.initializer:
        return f"{worker} runs dibs {version}, which does not know an executor's initializer"
    return None


def input_is_spent(start: Start) -> str | None:
    """Returns why a job must not run again: it would wait for ever, or get only the rest of its input."""
    if start.stdin_pipe and start.key[2] > 1:
        return "it cannot run again, because its first attempt had the input from --stdin -"
    return None


def _call(store: Store, job: int, position: int, needs_folder: bool) -> FunctionCall:
    batch = store.calls.batch(job)
    function, arguments = batch.calls[position]
    return FunctionCall(
        batch.executor,
        batch.python,
        batch.path,
        batch.functions[function],
        arguments,
        needs_folder,
        batch.initializer,
    )


def _rank_variables(dispatch: Dispatch, gpus: int) -> dict[str, str]:
    """Returns the variables of one rank of a job on many nodes.

    torchrun takes each of its options from PET_NAME, and a bare `init_process_group` reads the rest.
    """
    attempt, ranks = dispatch.attempt, dispatch.ranks or [WorkerInfo("localhost", ())]
    port = _PORTS[
        (attempt.job * 8 + attempt.number + (0 if dispatch.ranks else attempt.position)) % len(_PORTS)
    ]
    common = {
        "NNODES": str(len(ranks)),
        "NODE_RANK": str(attempt.position if dispatch.ranks else 0),
        "MASTER_ADDR": ranks[0].address or ranks[0].name,
        "MASTER_PORT": str(port),
    }
    address = ranks[int(common["NODE_RANK"])].address
    return {
        **common,
        # Without these, torchrun's c10d rendezvous goes by host names, which Debian maps to 127.0.1.1.
        **({"PET_RDZV_CONF": "is_host=1"} if common["NODE_RANK"] == "0" else {}),
        **({"PET_LOCAL_ADDR": address} if address else {}),
        # Accelerate needs LOCAL_RANK to see one job. With several GPUs, setting it would keep Lightning
        # from starting its processes.
        **({"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"} if gpus <= 1 else {}),
        **{f"PET_{name}": value for name, value in common.items()},
        "PET_NPROC_PER_NODE": str(max(1, gpus)),
        "RANK": common["NODE_RANK"],
        "WORLD_SIZE": common["NNODES"],
        "DIBS_NODES": ",".join(machine.address or machine.name for machine in ranks),
    }


def _variable_name(resource: str) -> str:
    return (
        resource.upper() if resource in (DISK, PEAK) else "RESOURCE_" + re.sub(r"\W", "_", resource).upper()
    )
