"""Calls the CUDA driver's own library. A call may hang, so neither a worker nor a keeper makes one itself."""

import ctypes


class CudaError(Exception):
    """The library is missing or too old, or a call has failed."""


class Cuda:
    """The library, initialised. That makes no context, so the process is not yet on any GPU."""

    def __init__(self) -> None:
        try:
            self._library = ctypes.CDLL("libcuda.so.1")
        except OSError:
            raise CudaError("libcuda.so.1 is not installed") from None
        self.call("cuInit", 0)

    def call(self, name: str, *arguments: object) -> None:
        if (function := getattr(self._library, name, None)) is None:
            raise CudaError(f"NVIDIA's driver lacks {name}, which came with version 570")
        if code := function(*arguments):
            self._library.cuGetErrorName(code, ctypes.byref(text := ctypes.c_char_p()))
            raise CudaError(f"{name} failed with {(text.value or b'error %d' % code).decode()}")
