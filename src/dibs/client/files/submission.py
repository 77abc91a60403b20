"""Uploads the files that a submission names, before the submission itself is sent."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

from dibs.client.http.connection import Connection
from dibs.client.http.requests import ApiRequest

if TYPE_CHECKING:
    from dibs.client.files.transfers import Progress


def send_files(
    connection: Connection,
    request: ApiRequest[Any],
    note: Callable[[str], None],
    progress_bar: "AbstractContextManager[Progress] | None" = None,
) -> None:
    """Uploads the inputs and snapshots of the request's jobs, and adds their digests to its body."""
    if specs := request.specs_with_files():
        # Most jobs have no files, and their commands should not wait for these imports.
        from dibs.client.files import inputs, transfers

        with progress_bar or nullcontext(transfers.no_progress) as progress:
            inputs.Sender(note).send(connection, specs, progress)
