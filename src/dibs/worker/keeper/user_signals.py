"""Chooses the processes of an attempt that get a signal which its user has sent.

A batch script's processes are told apart as Slurm's variables mark them. The script is the topmost process
that has SLURM_TASK_PID, and the tasks of `srun` also have SLURM_STEP_ID.
"""

import signal
from collections.abc import Iterable

from dibs.model.protocol.worker_messages import SendSignal
from dibs.worker.keeper.process_tree import signal_all
from dibs.worker.machine import linux


def deliver_signal(order: SendSignal, pids: list[int], is_script: bool, guests: Iterable[int]) -> None:
    """`pids` has the attempt's own processes, with parents before their children.

    The steps of `salloc` are below `guests`, which are the attempt's tunnel processes.
    """
    number = signal.Signals[order.name]
    if is_script:
        entered = [pid for guest in guests for pid in linux.descendants(guest)]
        in_steps = _with_descendants([*pids, *entered], "SLURM_STEP_ID")
        in_script = _with_descendants(pids, "SLURM_TASK_PID")
        first = [pid for pid in in_script if pid not in in_steps][:1]
        chosen = {"first": first, "all": list(in_script | in_steps)}.get(order.to, list(in_steps))
    else:
        handlers = pids[:1] and linux.topmost_handlers(pids[0], number)
        chosen = {"first": pids[:1], "all": pids}.get(order.to, handlers or pids[:1])
    signal_all(chosen, number)


def _with_descendants(pids: list[int], variable: str) -> dict[int, None]:
    """Lists the processes that began with the variable, and their descendants, which may have dropped it."""
    found: dict[int, None] = {}
    for pid in pids:
        if pid not in found and linux.has_variable(pid, variable):
            found |= dict.fromkeys((pid, *linux.descendants(pid)))
    return found
