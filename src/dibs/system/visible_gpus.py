"""Reads from the environment which of the machine's GPUs a process was told to use."""

import os

VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


def listed() -> str | None:
    """Returns the GPUs as one value of CUDA_VISIBLE_DEVICES, or None if the environment hides none.

    On AMD's GPUs, HIP's variable replaces CUDA's, and its indices count the GPUs that ROCr's variable leaves.
    """
    cuda, hip, rocr = map(os.environ.get, VARIABLES)
    if os.path.exists("/dev/nvidiactl"):
        return cuda
    inner = hip or cuda
    if rocr is None or inner is None:
        return inner if rocr is None else rocr
    outer = {str(index): name for index, name in enumerate(rocr.split(","))}
    names = inner.replace(" ", "").split(",")
    # Slurm gives all three variables the same indices, which then cannot count within each other.
    return ",".join(map(outer.__getitem__, names)) if outer.keys() >= set(names) else inner
