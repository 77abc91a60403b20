"""A job scheduler for people who share machines. Only the names exported here are public."""

from importlib import import_module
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
    from dibs.client.aio import AsyncClient, AsyncJob, AsyncLease
    from dibs.client.executor import Executor
    from dibs.client.futures import Future
    from dibs.client.sync import Client, Job, Lease

__version__ = "0.2.0"
__all__ = [
    "AsyncClient",
    "AsyncJob",
    "AsyncLease",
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
]

# Every command and keeper imports this package, so the clients load only when they are named.
_LAZY = {
    "Client": "sync",
    "Job": "sync",
    "AsyncClient": "aio",
    "AsyncJob": "aio",
    "Lease": "sync",
    "AsyncLease": "aio",
    "Executor": "executor",
    "Future": "futures",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _LAZY:
            raise AttributeError(f"module 'dibs' has no attribute {name!r}")
        return getattr(import_module(f"dibs.client.{_LAZY[name]}"), name)
