"""Passes blocks of standard input from the server to keepers, and their answers back."""

import asyncio
from contextlib import suppress

from dibs.model.protocol.worker_messages import InputTaken, WriteInput
from dibs.model.records import AttemptKey
from dibs.worker.pool.pool import Pool

_ANSWER_S = 3.0
"""How long to wait for a job to read. The server waits for the worker's answer a little longer."""


class JobInput:
    """Pairs each write with its keeper's next answer, which counts all the input and so fits any write."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._waiting: dict[asyncio.Future[InputTaken], AttemptKey] = {}

    async def write(self, block: WriteInput) -> InputTaken | None:
        """Returns None if no keeper has answered, in which case the client sends the block again."""
        self._waiting[answer := asyncio.Future[InputTaken]()] = block.key
        try:
            self._pool.send([block])
            with suppress(TimeoutError):
                return await asyncio.wait_for(answer, _ANSWER_S)
            return None
        finally:
            del self._waiting[answer]

    def on_taken(self, taken: InputTaken) -> None:
        for answer, key in self._waiting.items():
            if key == taken.key and not answer.done():
                answer.set_result(taken)
