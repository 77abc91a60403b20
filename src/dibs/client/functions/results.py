"""Fetches the result of a function call by its id, for a program that did not submit the call."""

from contextlib import closing
from typing import Any

from dibs.client import futures
from dibs.client.functions.connection import ExecutorConnection
from dibs.client.http import requests
from dibs.client.http.connection import Connection


def fetch(connection: Connection, call_id: str) -> Any:
    """Returns what a call that has ended returned, or raises what its future would."""
    future = futures.Future[Any](lambda _: None)
    future.id = call_id
    with closing(ExecutorConnection(connection)) as own:
        futures.complete(future, own.call(requests.call_result(call_id)), own.fetch)
    return future.result()
