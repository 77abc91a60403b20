"""The driver process, which calls NVIDIA's driver for a keeper, since any such call may hang or crash.

Each line of its input is a JSON list of a method of `_DriverCalls` and its arguments. Each line of its
output is a JSON list of an error message and the method's value. A keeper may be older than this program, so
no method may change.
"""

import ctypes
import json
import sys
from functools import cached_property

import pynvml

from dibs.worker.machine.gpus.cuda import Cuda, CudaError
from dibs.worker.machine.gpus.driver import Card, DriverError
from dibs.worker.machine.gpus.nvidia import Nvidia

_LOCK_TIMEOUT_MS = 10_000
"""How long a lock waits for the work that is on the GPU. The driver then leaves the process running."""
_Arguments = ctypes.c_uint32 * 16
"""The 64 bytes of each CUcheckpoint...Args. All are zero, except for a lock's timeout at the start."""


class _DriverCalls:
    def __init__(self) -> None:
        self._nvml = Nvidia()

    @cached_property
    def _cards(self) -> dict[str | None, Card]:
        return {card.uuid: card for card in self._nvml.detect()}

    @cached_property
    def _cuda(self) -> Cuda:
        return Cuda()

    def usage(self, uuid: str) -> tuple[int, list[tuple[int, int | None]]]:
        """Returns a GPU's free memory, and each process that is on the GPU with its memory."""
        card = self._cards.get(uuid)
        if card is None or (processes := self._nvml.read(card).processes) is None:
            raise CudaError("NVML does not list the processes on its GPU")
        return self._nvml.free_bytes(card), [(one.pid, one.mem_bytes) for one in processes]

    def state(self, pid: int) -> int:
        self._cuda.call("cuCheckpointProcessGetState", pid, ctypes.byref(state := ctypes.c_int()))
        return state.value

    def lock(self, pid: int) -> None:
        self._cuda.call("cuCheckpointProcessLock", pid, _Arguments(_LOCK_TIMEOUT_MS))

    def checkpoint(self, pid: int) -> None:
        self._cuda.call("cuCheckpointProcessCheckpoint", pid, _Arguments())

    def restore(self, pid: int) -> None:
        self._cuda.call("cuCheckpointProcessRestore", pid, _Arguments())

    def unlock(self, pid: int) -> None:
        self._cuda.call("cuCheckpointProcessUnlock", pid, _Arguments())


def main() -> None:
    driver = _DriverCalls()
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        try:
            answer = [None, getattr(driver, method)(*arguments)]
        except (CudaError, DriverError) as error:
            answer = [str(error), None]
        except pynvml.NVMLError as error:
            answer = [f"NVML cannot read its GPU: {error}", None]
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
