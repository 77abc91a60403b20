"""dibs is a job scheduler for people who share machines. Only the names exported here are public."""

import sys
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

from dibs.model.errors import (
    BusyError,
    CallError,
    DibsError,
    InvalidError,
    LeaseLostError,
    NotAllowedError,
    NotFoundError,
    StoreError,
    UnreachableError,
    WaitTimeoutError,
)

if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec

    from dibs.client.aio import AsyncBooking, AsyncClient, AsyncJob, AsyncLease
    from dibs.client.executor import Executor
    from dibs.client.futures import Future
    from dibs.client.inside_job import requeue
    from dibs.client.sync import Booking, Client, Job, Lease

__version__ = "0.2.0"
__all__ = [
    "AsyncBooking",
    "AsyncClient",
    "AsyncJob",
    "AsyncLease",
    "Booking",
    "BusyError",
    "CallError",
    "Client",
    "DibsError",
    "Executor",
    "Future",
    "InvalidError",
    "Job",
    "Lease",
    "LeaseLostError",
    "NotAllowedError",
    "NotFoundError",
    "StoreError",
    "UnreachableError",
    "WaitTimeoutError",
    "requeue",
]

# Every command and every keeper imports this package and must start quickly. Each of these names is
# therefore imported from its module in `dibs.client` only when a program first uses it.
_LAZY = {
    "Client": "sync",
    "Job": "sync",
    "AsyncClient": "aio",
    "AsyncJob": "aio",
    "Lease": "sync",
    "AsyncLease": "aio",
    "Booking": "sync",
    "AsyncBooking": "aio",
    "Executor": "executor",
    "Future": "futures",
    "requeue": "inside_job",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _LAZY:
            raise AttributeError(f"module 'dibs' has no attribute {name!r}")
        return getattr(import_module(f"dibs.client.{_LAZY[name]}"), name)


# Pickles that dibs 0.1.0 made of clients, jobs and errors name these modules, and such pickles are stored
# in function calls. Each entry gives the name in the pickle, and then the class's module and name.
_PICKLED = {
    "dibs.client.async_connection": {"AsyncConnection": "client.http.async_connection:AsyncConnection"},
    "dibs.client.calls": {
        "Call": "client.http.requests:ApiRequest",
        "StandbyError": "client.http.recovery:StandbyError",
    },
    "dibs.client.connection": {"Connection": "client.http.connection:Connection"},
    "dibs.client.remote": {"Remote": "client.http.leader_discovery:Remote"},
    "dibs.model.home": {"Home": "system.home:Home"},
    "dibs.model.tokens": {"Ticket": "model.access.tokens:ParsedToken"},
    "dibs.model.trees": {"FileTroubleError": "model.file_trees:FileTroubleError"},
}


class _PickledModuleFinder:
    """Makes the modules in `_PICKLED` importable. Python asks it only for modules that it cannot find."""

    def find_spec(self, name: str, *_: object) -> "ModuleSpec | None":
        if name not in _PICKLED:
            return None
        from importlib.machinery import ModuleSpec

        return ModuleSpec(name, self)  # type: ignore[arg-type]  # Subclassing Loader would slow every start.

    def create_module(self, spec: "ModuleSpec") -> None:
        """Returns None, which asks Python for an ordinary empty module."""

    def exec_module(self, module: ModuleType) -> None:
        from pkgutil import resolve_name

        for name, target in _PICKLED[module.__name__].items():
            setattr(module, name, resolve_name(f"dibs.{target}"))


sys.meta_path.append(_PickledModuleFinder())
