"""Gathers the calls that wait to be sent into batches, and makes the request for each."""

import sys
from binascii import b2a_base64
from collections import deque
from hashlib import sha256
from typing import TYPE_CHECKING, Any, NamedTuple

from dibs.client.futures import Future
from dibs.client.http import requests
from dibs.client.http.requests import ApiRequest, Json
from dibs.model import file_trees
from dibs.model.protocol.worker_messages import INLINE_BYTES
from dibs.model.text.escaping import printable

if TYPE_CHECKING:
    from dibs.client.http.answers import AcceptedBatchJson

_BATCH_BYTES = 2**20
_NAME_CHARS = 64

PYTHON = f"{sys.implementation.name} {sys.version_info[0]}.{sys.version_info[1]}"


class Unsent(NamedTuple):
    future: Future[Any]
    name: str
    function: bytes
    arguments: bytes
    weight: int
    """The bytes that it alone keeps in memory."""


def take(waiting: deque[Unsent], most: int) -> list[Unsent]:
    """The first few. What is large goes alone, so that only its own call fails if it is refused."""
    batch, size = [waiting.popleft()], 0
    while waiting and len(batch) < most and size + len(batch[0].arguments) < _BATCH_BYTES:
        following = waiting[0]
        size += len(following.arguments)
        if following.function is not batch[-1].function:
            size += len(following.function) + len(batch[-1].function)
        if size > _BATCH_BYTES:
            break
        batch.append(waiting.popleft())
    return batch


def request(
    spec: Json, about: Json, batch: list[Unsent]
) -> tuple["ApiRequest[AcceptedBatchJson]", dict[str, bytes]]:
    """With the files that must be sent first, by digest."""
    files: dict[str, bytes] = {}

    def pickled(data: bytes) -> Json:
        if len(data) <= INLINE_BYTES:
            return {"data": b2a_base64(data, newline=False).decode()}
        files[digest := sha256(data).hexdigest()] = data
        return {"digest": digest}

    places: dict[bytes, int] = {}
    made = [(places.setdefault(call.function, len(places)), pickled(call.arguments)) for call in batch]
    about = about | {"functions": [pickled(function) for function in places], "calls": made}
    spec = {"name": printable(batch[0].name)[:_NAME_CHARS] or "call"} | spec
    if files:
        tree = file_trees.encode(
            file_trees.Entry(digest, 0o600, digest, len(data)) for digest, data in files.items()
        )
        spec["input_tree"] = digest = sha256(tree).hexdigest()
        files[digest] = tree
    return requests.submit_calls(spec, about), files
