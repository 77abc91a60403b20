"""Proves on the worker's own machine what can be enforced there, by running `dibs.worker.enforce.trial`."""

import os
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import TypeVar

from msgspec import DecodeError, Struct, json

from dibs.model.resources import NVIDIA
from dibs.model.text.escaping import plural
from dibs.worker.keeper.confinement import cgroup, landlock
from dibs.worker.machine.gpus.driver import Card

T = TypeVar("T")

_PATIENCE_S = 20
"""How long one proof may take. A server waits 30 s for its built-in worker to start."""


class NotProvenError(Exception):
    """Something cannot be enforced on this machine. The message says why."""


class _Sight(Struct):
    """What one process could use."""

    files: set[str]
    gpus: list[str] | None


class _Trial:
    """A running trial, which is killed when `stack` closes. One that hangs in a driver is not waited for."""

    def __init__(self, stack: ExitStack, *arguments: str) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "dibs.worker.enforce.trial", *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env={name: text for name, text in os.environ.items() if not name.endswith("_VISIBLE_DEVICES")},
        )
        stack.callback(self._process.kill)

    def result(self, kind: type[T], deadline: float) -> T:
        try:
            output, errors = self._process.communicate(timeout=max(0.1, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            raise NotProvenError(f"its trial took over {_PATIENCE_S} s") from None
        # The exit status is of no use, since a running worker reaps all its children.
        with suppress(DecodeError):
            return json.decode(_last_line(output), type=kind)
        raise NotProvenError(_last_line(errors)[:300] or "its trial crashed")


def _last_line(output: bytes) -> str:
    return output.decode(errors="replace").strip().rpartition("\n")[2]


def delegated_controllers() -> list[str]:
    """Returns the controllers that a keeper's cgroup would have. Raises NotProvenError if it gets none."""
    try:
        cgroup.check_systemd()
    except cgroup.NotDelegatedError as error:
        raise NotProvenError(str(error)) from None
    with ExitStack() as stack:
        return _Trial(stack, "cgroup").result(list[str], time.monotonic() + _PATIENCE_S)


def hidden_files(every: Sequence[Card], own: Sequence[Card]) -> tuple[str, ...]:
    """Returns the device files that a job with the cards `own` must not open."""
    needed = {file for card in own for file in card.device_files or ()}
    return tuple(sorted({file for card in every for file in card.device_files or ()} - needed))


def prove_fence(every: Sequence[Card], offered: Mapping[str, Card]) -> None:
    """Raises NotProvenError unless a fenced process sees exactly its GPU, for each offered GPU and none."""
    if trouble := landlock.trouble():
        raise NotProvenError(trouble)
    for name, card in offered.items():
        if not card.device_files:
            raise NotProvenError(f"the driver does not name the device file of GPU {name}")
    files, deadline = hidden_files(every, []), time.monotonic() + _PATIENCE_S
    vendor = next(iter(offered.values()), every[0]).vendor
    cases = {"no GPU": [], **{f"GPU {name}": [card] for name, card in offered.items()}}
    with ExitStack() as stack:

        def start(hidden: Sequence[str]) -> _Trial:
            return _Trial(stack, "gpus", vendor, json.encode(files).decode(), json.encode(hidden).decode())

        # This goes first, since CUDA creates its shared device files with a setuid program.
        unfenced = start(()).result(_Sight, deadline)
        _check_unfenced(unfenced, vendor, files, bool(offered))
        trials = {name: start(hidden_files(every, own)) for name, own in cases.items()}
        for name, own in cases.items():
            seen = trials[name].result(_Sight, deadline)
            if wrong := seen.files ^ unfenced.files.difference(hidden_files(every, own)):
                verb = "could" if min(wrong) in seen.files else "could not"
                raise NotProvenError(f"a process that was fenced to {name} {verb} open {min(wrong)}")
            if seen.gpus is not None and seen.gpus != list(map(_runtime_name, own)):
                found = "another GPU" if len(seen.gpus) == len(own) else plural(len(seen.gpus), "GPU")
                raise NotProvenError(f"a process that was fenced to {name} saw {found}")


def _check_unfenced(seen: _Sight, vendor: str, files: Sequence[str], offers_gpus: bool) -> None:
    if not seen.files:
        raise NotProvenError(f"even a process with no fence cannot open {min(files, default='any GPU')}")
    if offers_gpus and seen.gpus == []:
        raise NotProvenError("even a process with no fence sees no GPU")
    # CUDA is part of NVIDIA's driver, so if the worker lacks it no job has it. A job may bring its own HIP.
    if offers_gpus and seen.gpus is None and vendor != NVIDIA:
        raise NotProvenError("ROCm's libamdhip64.so is not installed, so a fence cannot be tried out")


def _runtime_name(card: Card) -> str:
    """Returns a card's name in a trial's list."""
    return (card.uuid or "").partition("-")[2].replace("-", "").lower() if card.vendor == NVIDIA else ""
