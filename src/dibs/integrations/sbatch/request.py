"""The options that a script asks for, without those that dibs's own flags override."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from dibs.integrations.sbatch import values
from dibs.integrations.sbatch.directives import COMMAND_LINE, SITE_ONLY, Directives
from dibs.model.errors import error_context

T = TypeVar("T")

_DEPENDENCY = ("dependency",)
_GPUS = ("gpus", "gpus-per-node", "gpus-per-task")
_OVERRULED = {
    "after": _DEPENDENCY,
    "after_any": _DEPENDENCY,
    "after_each": _DEPENDENCY,
    "after_failure": _DEPENDENCY,
    "array": ("array",),
    "booking": ("begin",),
    "at": ("begin",),
    "cpu": ("exclusive", "mincpus"),
    "cwd": ("chdir",),
    "deadline": ("deadline",),
    "device": _GPUS,
    "disk": ("tmp",),
    "gpu": _GPUS,
    "gpu_mem": _GPUS,
    "group": ("account",),
    "mem": ("mem", "mem-per-cpu", "mem-per-gpu"),
    "name": ("job-name",),
    "nodes": ("nodes",),
    "notify": ("mail-type",),
    "notify_email": ("mail-user",),
    "prefer": ("prefer",),
    "priority": ("nice", "priority"),
    "require": ("constraint", "exclude", "nodefile", "nodelist"),
    "stdin": ("input",),
    "time": ("time",),
}


class BatchRequest:
    """A script's directives, the dibs flags given with it, and the notes to show to the user."""

    def __init__(self, path: str, directives: Directives, flags: Mapping[str, Any]) -> None:
        overruled = {name for flag in flags for name in _OVERRULED.get(flag, ())}
        self.directives = {name: one for name, one in directives.items() if name not in overruled}
        self.flags = flags
        self.notes: list[str] = []
        self.ignored = [name for name in self.directives if name in SITE_ONLY]
        """The options that mean nothing at this site."""
        self._path = path
        if self.get("exclusive", values.whole_nodes) is False:
            self.notes.append(
                f"--exclusive={self.directives.pop('exclusive').value} is ignored, so other users' jobs may "
                "share its workers; --exclusive alone takes whole workers"
            )

    def __contains__(self, name: str) -> bool:
        return name in self.directives

    def get(self, name: str, read: Callable[[str], T]) -> T | None:
        """Parses an option's value with `read`, or returns None. An error names the option and its line."""
        if (directive := self.directives.get(name)) is None:
            return None
        place = "" if directive.place == COMMAND_LINE else f"{self._path}: {directive.place}: "
        with error_context(f"{place}--{name}"):
            return read(directive.value)

    def text(self, name: str) -> str:
        return self.get(name, str) or ""
