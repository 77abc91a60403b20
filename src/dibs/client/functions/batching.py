"""Groups the function calls that wait to be sent into batches, and builds the request for each batch."""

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
    """A function call that has been pickled, and waits to be sent."""

    future: Future[Any]
    name: str
    function: bytes
    arguments: bytes
    memory_bytes: int
    """The memory that only this call holds. A function that several calls share counts for the first."""


class Initializer:
    """An executor's pickled initializer. Every batch names it, so a large one is hashed only once."""

    def __init__(self, data: bytes) -> None:
        self.data, self.digest = data, sha256(data).hexdigest()


def take(waiting: deque[Unsent], max_calls: int) -> list[Unsent]:
    """Removes the next batch from the front of `waiting`.

    A large call gets a batch of its own, so that no other call fails if the server refuses it.
    """
    batch, size = [waiting.popleft()], 0
    while waiting and len(batch) < max_calls and size + len(batch[0].arguments) < _BATCH_BYTES:
        following = waiting[0]
        size += len(following.arguments)
        if following.function is not batch[-1].function:
            size += len(following.function) + len(batch[-1].function)
        if size > _BATCH_BYTES:
            break
        batch.append(waiting.popleft())
    return batch


def request(
    spec: Json, fields: Json, batch: list[Unsent], initializer: Initializer | None
) -> tuple["ApiRequest[AcceptedBatchJson]", dict[str, bytes]]:
    """Returns the request for a batch, and the files that must be uploaded first, keyed by digest."""
    files: dict[str, bytes] = {}

    def pickled(data: bytes, digest: str = "") -> Json:
        if len(data) <= INLINE_BYTES:
            return {"data": b2a_base64(data, newline=False).decode()}
        files[digest := digest or sha256(data).hexdigest()] = data
        return {"digest": digest}

    positions: dict[bytes, int] = {}
    calls = [(positions.setdefault(call.function, len(positions)), pickled(call.arguments)) for call in batch]
    fields = fields | {"functions": [pickled(function) for function in positions], "calls": calls}
    if initializer:
        fields["initializer"] = pickled(initializer.data, initializer.digest)
    spec = {"name": printable(batch[0].name)[:_NAME_CHARS] or "call"} | spec
    if files:
        tree = file_trees.encode(
            file_trees.Entry(digest, 0o600, digest, len(data)) for digest, data in files.items()
        )
        spec["input_tree"] = digest = sha256(tree).hexdigest()
        files[digest] = tree
    return requests.submit_calls(spec, fields), files
