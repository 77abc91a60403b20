"""The program on which a starting worker tries out a checkpoint.

It puts random bytes on its GPU, and checks them once its input has ended. After each of the two steps it
prints `ok`, or else what is wrong.
"""

import ctypes
import os
import sys

from dibs.worker.machine.gpus.cuda import Cuda, CudaError

_BYTES = 2**20


def main() -> None:
    cuda, data, size = Cuda(), os.urandom(_BYTES), ctypes.c_size_t(_BYTES)
    device, context, address = ctypes.c_int(), ctypes.c_void_p(), ctypes.c_uint64()
    cuda.call("cuDeviceGet", ctypes.byref(device), 0)
    cuda.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    cuda.call("cuCtxSetCurrent", context)
    cuda.call("cuMemAlloc_v2", ctypes.byref(address), size)
    cuda.call("cuMemcpyHtoD_v2", address, data, size)
    print("ok", flush=True)
    sys.stdin.read()
    cuda.call("cuMemcpyDtoH_v2", found := ctypes.create_string_buffer(_BYTES), address, size)
    print("ok" if found.raw == data else "the GPU's memory was not the same after a checkpoint", flush=True)


if __name__ == "__main__":
    try:
        main()
    except CudaError as error:
        print(error, flush=True)
