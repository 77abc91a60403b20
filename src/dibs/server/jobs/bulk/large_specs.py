"""Checks the types of a job's lines and rows in pieces. The framework would copy them all in one call."""

from typing import Any

from msgspec import ValidationError, convert
from msgspec.structs import replace

from dibs.model.jobs.spec import JobSpec
from dibs.server.api.large_bodies import PacedRequest
from dibs.server.engine.pacing import paced, split

_ITEM_TYPES = {"each_line": list[str], "each_row": list[tuple[str, ...]]}
_ITEMS_AT_A_TIME = 2000


class RequestWithJobs(PacedRequest):
    """A request in which each large job with lines or rows becomes a `JobSpec` as it is decoded."""

    @staticmethod
    async def convert_object(fields: dict[str, Any]) -> object:
        """A job with a mistake is left as it is, so that the framework names the mistake."""
        items = {name: fields[name] for name in _ITEM_TYPES if isinstance(fields.get(name), list)}
        if not items:
            return fields
        try:
            spec = convert(fields | {name: [] for name in items}, JobSpec, strict=False)
            for name, values in items.items():
                async for piece in paced(split(values, _ITEMS_AT_A_TIME)):
                    convert(piece, _ITEM_TYPES[name])
        except ValidationError:
            return fields
        return replace(spec, **items)
