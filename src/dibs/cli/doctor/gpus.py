"""Checks that a worker on this machine can use the GPUs that it detects or is configured to offer."""

from collections.abc import Iterator

import pynvml

from dibs.cli.doctor.findings import Finding, ok, problem, warning
from dibs.config.settings import Size
from dibs.model.text.escaping import plural

_DRIVER = "run nvidia-smi for details; after an upgrade of the driver, reboot"


def check(size: Size, visible: str | None) -> Iterator[Finding]:
    uuids = []
    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        if error.value != pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:
            # A machine with no GPUs may have the library all the same.
            idle = error.value == pynvml.NVML_ERROR_DRIVER_NOT_LOADED and not size.gpu_ids
            yield (warning if idle else problem)("gpus", f"NVIDIA's driver does not work: {error}", _DRIVER)
            return
        count = 0
    for index in range(count):
        try:
            uuids.append(pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetHandleByIndex(index)))
        except pynvml.NVMLError as error:
            yield problem(
                "gpus", f"GPU {index} cannot be used: {error}", "look for the cause in dmesg, and reboot"
            )
    unknown = [
        one
        for one in size.gpu_ids or ()
        if one not in map(str, range(count)) and not one.startswith("MIG-")
        if not any(uuid.startswith(one) for uuid in uuids)
    ]
    if unknown:
        message = f"GPU {', '.join(unknown)} is offered, but NVIDIA's driver does not have it"
        remedy = "correct --gpu-ids, which nvidia-smi -L lists; GPUs of other makes need nothing"
        yield (problem if count else warning)("gpus", message, remedy)
    elif count and size.gpu_ids is None and visible is not None and not visible.strip():
        message = f"the worker's CUDA_VISIBLE_DEVICES is empty, which hides {plural(count, 'GPU')}"
        yield warning("gpus", message, "start it again without that variable, or with --gpu-ids")
    elif len(uuids) == count:
        yield ok(
            "gpus", f"NVIDIA's driver has {plural(count, 'GPU')}" if count else "there is no NVIDIA GPU here"
        )
