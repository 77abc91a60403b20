"""Acts on what workers report of their GPUs. An attempt whose GPU fails runs again, and uses up no retry."""

from msgspec.structs import replace

from dibs.core.events import EventContext
from dibs.core.jobs.attempts import Attempts
from dibs.core.workers.active_attempt import ActiveAttempt
from dibs.core.workers.fleet import Fleet
from dibs.core.workers.worker import WorkerState
from dibs.model.policy import Policy
from dibs.model.protocol.worker_messages import GpuStatus, Outsider, Status
from dibs.model.records import Outcome
from dibs.model.resources import device_ids
from dibs.model.states import GPU_MAY_CAUSE, Reason


class GpuHealth:
    """Keeps each worker's `GpuAccess` up to date, and stops the attempts on GPUs that have failed."""

    def __init__(self, context: EventContext, policy: Policy, fleet: Fleet, runs: Attempts) -> None:
        self._context = context
        self._policy = policy
        self._fleet = fleet
        self._runs = runs

    def update(self, worker: WorkerState, status: Status) -> None:
        access = worker.gpus
        faults, closed = access.faults, access.closed
        statuses = (
            replace(one, outsiders=tuple(_with_user(worker, one.id, outsider) for outsider in one.outsiders))
            for one in status.gpus
        )
        access.update(statuses, status.foreign_devices, self._policy.use_busy_gpus)
        if (access.faults, access.closed) != (faults, closed):
            self._fleet.gpus_changed[worker] = None
        self._record_faults(worker)

    def _record_faults(self, worker: WorkerState) -> None:
        """Audits the changes since the faults were last stored, so that a restart repeats no event."""
        machine, reported = worker.machine, worker.gpus.faults
        faults = {gpu.id: reported[gpu.id] for gpu in machine.devices if gpu.id in reported}
        if faults == machine.gpu_faults:
            return
        for device in machine.devices:
            if (fault := faults.get(device.id)) != machine.gpu_faults.get(device.id):
                action = "gpu.suspend" if fault else "gpu.resume"
                self._context.audit(action, f"{worker.name}:{device.id}", None, fault and f"it {fault}")
        worker.machine = self._context.changes.machines[worker.name] = replace(machine, gpu_faults=faults)

    def stop_attempts(self, worker: WorkerState) -> None:
        """Stops the attempts on failed GPUs, since a program may wait for ever for such a GPU."""
        for run in worker.attempts() if worker.gpus.closed else ():
            if run.attempt.stop is None and any(status.ends_work for status in _faults(worker, run)):
                self._runs.stop(run, Reason.LOST)

    def excuse(self, worker: WorkerState, run: ActiveAttempt, outcome: Outcome) -> Outcome | None:
        """Returns the outcome to record for a failed attempt, if its GPU is to blame."""
        causes = [f"GPU {status.id} of {worker.name} {status.fault}" for status in _faults(worker, run)]
        died = causes and run.attempt.stop is None and outcome.reason in GPU_MAY_CAUSE
        if not (died or run.attempt.stop is Reason.LOST):
            return None
        return replace(outcome, reason=Reason.LOST, detail=causes[0] if causes else "its GPU failed")


def _faults(worker: WorkerState, run: ActiveAttempt) -> list[GpuStatus]:
    statuses = map(worker.gpus.statuses.get, device_ids(run.attempt.grant))
    return [status for status in statuses if status and status.fault]


def _with_user(worker: WorkerState, gpu: str, outsider: Outsider) -> Outsider:
    """Names the user where the worker cannot.

    A job that has strayed may have an account that all jobs share. A hidden process on a leased GPU is taken
    to be the holder's.
    """
    if outsider.attempt:
        job, position, number = outsider.attempt
        run = worker.held((job, position, abs(number)))  # A worker negates the number for a prepare step.
    elif outsider.account is None:
        leases = (run for run in worker.runs.values() if run.task_range.spec.lease)
        run = next((lease for lease in leases if gpu in device_ids(lease.grant)), None)
    else:
        return outsider
    return replace(outsider, user=run.task_range.spec.user if run else None)
