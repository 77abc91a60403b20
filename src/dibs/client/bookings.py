"""Holds what the two clients' bookings share: their keywords, their fields and their requests."""

import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Self, TypedDict, cast

from dibs.client import options
from dibs.client.http import requests
from dibs.client.http.requests import ApiRequest, Json
from dibs.client.options import Duration, Moment, NeedsOptions
from dibs.model.errors import InvalidError, check_keys

if TYPE_CHECKING:
    from dibs.client.http.answers import BookedJson, BookingJson


class MoveOptions(TypedDict, total=False):
    at: Moment
    asap: bool
    preempt: bool
    timezone: str | None


class BookingOptions(NeedsOptions, MoveOptions, total=False):
    """The flags of `dibs book add`. `length` stands for `--for`, which is a keyword in Python."""

    length: Duration
    until: Moment
    cron: str | None
    repeat_until: Moment
    downtime: str | None
    workflow: options.Path | None
    encoding: str | None
    site: str | Iterable[str] | None
    priority: int | None
    group: str | None
    name: str | None


class ResizeOptions(NeedsOptions, total=False):
    at: Moment
    until: Moment
    length: Duration
    series: bool
    preempt: bool
    timezone: str | None


def _body(given: Mapping[str, Any]) -> Json:
    """Turns keywords into fields. The needs go in a field of their own."""
    body: Json = {}
    needs = {name: value for name, value in given.items() if name in NeedsOptions.__annotations__}
    for name, value in given.items():
        if value is not None and name not in needs:
            read = options.moment if name in ("at", "until", "repeat_until") else options.plain
            body["for" if name == "length" else name] = (
                options.texts(value) if name == "site" else read(value)
            )
    body["timezone"] = body.get("timezone") or options.local_zone()
    return body | ({"needs": options.needs(needs)} if needs else {})


def spec(given: Mapping[str, Any]) -> Json:
    check_keys(given, BookingOptions.__annotations__)
    body = options.default_group() | _body(given)
    if (encoding := body.pop("encoding", None)) is not None and "workflow" not in body:
        raise InvalidError("--encoding needs a file to read", "name one with --workflow")
    if "workflow" in body:
        from dibs.client.readers import job_files

        body["workflow"] = job_files.workflow(os.fspath(body["workflow"]), {"encoding": encoding})
    return body


def move(booking_id: str, given: Mapping[str, Any]) -> "ApiRequest[BookedJson]":
    check_keys(given, MoveOptions.__annotations__)
    return requests.move_booking(booking_id, _body(given))


def changes(given: Mapping[str, Any]) -> Json:
    check_keys(given, ResizeOptions.__annotations__)
    return _body(given)


def extend(booking_id: str, by: Duration, preempt: bool, series: bool) -> "ApiRequest[BookedJson]":
    if series:
        return requests.change_booking(
            booking_id, _body({"extend_by": by, "preempt": preempt, "series": True})
        )
    return requests.extend_booking(booking_id, options.plain(by), preempt)


def shorten(booking_id: str, by: Duration, series: bool) -> "ApiRequest[BookedJson]":
    return requests.change_booking(booking_id, _body({"shorten_by": by, "series": series}))


class BookingHandle:
    """A booking, as the server last described it."""

    def __init__(self, info: "BookingJson") -> None:
        self.info = cast(Json, info)
        """The fields that `dibs book show --json` prints."""

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id} {self.state}>"

    @property
    def id(self) -> str:
        return str(self.info["id"])

    @property
    def state(self) -> str:
        return str(self.info["state"])

    @property
    def granted(self) -> dict[str, float]:
        return dict(self.info["granted"])

    def _adopt(self, info: "BookingJson") -> Self:
        self.info = cast(Json, info)
        return self


def own_part(booked: "BookedJson", booking_id: str | None = None) -> "BookingJson":
    """Returns the booking with this id, or else the first, and logs the answer's warnings."""
    for warning in booked["warnings"]:
        import logging

        logging.getLogger("dibs").warning("%s", warning)
    return next((one for one in booked["bookings"] if one["id"] == booking_id), booked["bookings"][0])
