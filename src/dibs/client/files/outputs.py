"""Downloads a job's outputs into a folder."""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import BinaryIO

from msgspec import json

from dibs.client.files import transfers
from dibs.client.files.transfers import Progress
from dibs.client.http import requests
from dibs.client.http.connection import Connection
from dibs.model import file_trees
from dibs.model.errors import InvalidError
from dibs.model.file_trees import Entry
from dibs.model.text.escaping import printable, unpack
from dibs.system import tree_io


def fetch(
    connection: Connection, job_id: str, folder: str, note: Callable[[str], None], progress: Progress
) -> list[str]:
    """Writes a job's outputs into the folder, and returns the paths of the files and empty folders.

    A file that is already up to date is not written again, but its path is still returned.
    """
    entries, clashes = dict[str, Entry](), dict[str, None]()
    for task in connection.call(requests.outputs(job_id)):
        for entry in file_trees.decode(json.encode(task["entries"])):
            if entries.get(entry.path, entry).digest != entry.digest:
                clashes[entry.path] = None
            entries[entry.path] = entry
    if clashes:
        note(f"several tasks made {printable(min(clashes))}, so only the last task's copy is kept")
    try:
        os.makedirs(folder, exist_ok=True)
    except OSError as error:
        raise InvalidError(f"cannot write to {folder}: {error.strerror}") from None
    wanted = [entry for entry in entries.values() if not _is_up_to_date(folder, entry)]
    progress(0, sum(entry.size for entry in wanted))

    def source(entry: Entry, file: BinaryIO) -> None:
        transfers.receive(
            connection,
            entry.digest or "",
            lambda block: progress(file.write(block), 0),
            printable(entry.path),
        )

    tree_io.lay_out(folder, wanted, source)
    filled = set(map(os.path.dirname, entries))
    return [os.path.join(folder, unpack(path)) for path in entries if path not in filled]


def _is_up_to_date(folder: str, entry: Entry) -> bool:
    path = os.path.join(folder, unpack(entry.path))
    with suppress(OSError):
        if entry.digest and os.path.isfile(path) and os.path.getsize(path) == entry.size:
            if os.stat(path).st_mode & 0o777 != entry.mode & 0o777:
                return False
            with open(path, "rb") as file:
                return transfers.digest_of(file)[0] == entry.digest
    return False
