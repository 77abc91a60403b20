"""Turns an action's platform properties into the options of a job."""

from typing import Any

from dibs.model import labels, limits
from dibs.model.errors import InvalidError, error_context
from dibs.model.text.escaping import quote_short
from dibs.server.remote_execution.protocol.messages import Platform

_OPTIONS = ("cpu", "mem", "mem_peak", "disk", "gpu", "gpu_mem", "kind", "group", "time", "queue_timeout")
_CONDITIONS = ("require", "prefer")
_RESOURCE = "resource:"
_IMAGE, _DOCKER = "container-image", "docker://"
_LABELS = {"osfamily": "os", "isa": "arch"}
"""The specification's standard properties, each with the label that every worker has for it."""
_MACHINES = {"x86-64": "x86_64", "x86-32": "i686", "arm-a64": "aarch64", "power-isa-le": "ppc64le"}
"""The specification's names for instruction sets, each with the name that Linux has for it."""


def job_options(platform: Platform) -> dict[str, Any]:
    """Returns fields of a `JobSpec`. A property that dibs does not know is a condition on a label.

    For example, `cpu=4` is `--cpu 4`, and `pool=fast` is `--require pool=fast`.
    """
    if len(platform.properties) > limits.LABELS:
        raise InvalidError(f"the action has more than {limits.LABELS} platform properties")
    options: dict[str, Any] = {"require": [], "prefer": [], "resource": {}}
    for one in platform.properties:
        if one.value:  # Bazel takes a property away by making it empty.
            with error_context(f"the platform property {quote_short(one.name)}"):
                _add(options, one.name, one.value)
    return options


def _add(options: dict[str, Any], name: str, value: str) -> None:
    if (option := name.replace("-", "_")) in _OPTIONS:
        _set_once(options, option, value)
    elif name in _CONDITIONS:
        options[name].append(str(labels.condition(value)))
    elif name.startswith(_RESOURCE):
        _set_once(options["resource"], name.removeprefix(_RESOURCE), value)
    elif name == _IMAGE:
        _set_once(options, "image", value.removeprefix(_DOCKER))
        options["entrypoint"] = ""
    else:
        if label := _LABELS.get(name.lower()):
            name, value = label, _MACHINES.get(value.lower(), value.lower())
        if labels.condition(text := f"{name}={value}") != labels.Condition(name, "=", (value,)):
            raise InvalidError(f"{quote_short(text)} is not a label and a value")
        options["require"].append(text)


def _set_once(values: dict[str, Any], name: str, value: str) -> None:
    if values.setdefault(name, value) != value:
        raise InvalidError("it has two values")
