"""Timestamps, time zones and cron expressions. A timestamp is in milliseconds since the Unix epoch."""

import io
import re
import struct
from contextlib import suppress
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from functools import cache, lru_cache
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError, available_timezones

from dibs.model import limits
from dibs.model.errors import InvalidError, nearest
from dibs.model.text.escaping import quote_short

NEVER = 2**62
"""The end of a claim that has no time limit."""

POSIX_PREFIX = "TZ="
"""Marks a zone as a POSIX rule, such as `TZ=JST-9`. A rule counts hours westwards, unlike `UTC+9`."""


def rfc3339(moment: int) -> str:
    whole = datetime.fromtimestamp(moment // 1000, UTC)
    return f"{whole:%Y-%m-%dT%H:%M:%S}.{moment % 1000:03}Z"


@lru_cache(256)
def zone_named(name: str) -> tzinfo:
    """Returns the zone that has this name in any case, is named after this city, or has this offset."""
    folded = "_".join(name.lower().split())
    with suppress(ZoneInfoNotFoundError, ValueError, OSError):
        if len(name) > limits.NAME_CHARS or not name.isprintable():
            raise ValueError
        if name.startswith(POSIX_PREFIX):
            return _posix_zone(name)
        if folded in ("z", "utc", "gmt"):
            return ZoneInfo("GMT" if folded == "gmt" else "UTC")
        offset = re.fullmatch(r"(?:utc|gmt)?_?([+-])_?([0-9]{1,2})(?::?([0-5][0-9]))?", folded)
        if offset:
            ahead = timedelta(hours=int(offset[2]), minutes=int(offset[3] or 0))
            return timezone(ahead if offset[1] == "+" else -ahead)
        with suppress(ZoneInfoNotFoundError):
            return ZoneInfo(name)
        if folded in _zone_keys():
            return ZoneInfo(_zone_keys()[folded])
    if re.fullmatch(r"[a-z]{2,3}t(?:[+-]?[0-9].*)?", folded):
        raise InvalidError(
            f"the time zone {quote_short(name)} is an abbreviation, which several zones may share",
            "write a name such as America/Los_Angeles, or an offset such as UTC-8",
        )
    hint = nearest(name, set(_zone_keys().values())) if "/" in name else None
    raise InvalidError(f"unknown time zone {quote_short(name)}", hint or "zones look like Europe/Berlin")


@cache
def _zone_keys() -> dict[str, str]:
    """Maps each zone's name in lower case, and each city that names only one zone, to the zone's key."""
    keys = available_timezones() - {"localtime"}
    cities: dict[str, list[str]] = {}
    for key in keys:
        if re.fullmatch(r"(?:Africa|America|Asia|Australia|Europe|Pacific)/(?!North|South|West)[^/]+", key):
            cities.setdefault(key.partition("/")[2].lower(), []).append(key)
    by_city = {city: found[0] for city, found in cities.items() if len(found) == 1}
    return by_city | {key.lower(): key for key in keys}


def _posix_zone(name: str) -> ZoneInfo:
    """zoneinfo reads a POSIX rule only as the last line of a zone's file, so this makes an empty file."""
    rule = name.removeprefix(POSIX_PREFIX)
    if not re.match(r"(?:[A-Za-z]{3,}|<[^>]+>)[+-]?[0-9]", rule):
        raise ValueError
    empty = b"TZif2" + bytes(15) + struct.pack(">6l", 0, 0, 0, 0, 1, 1) + bytes(7)
    zone = ZoneInfo.from_file(io.BytesIO(2 * empty + f"\n{rule}\n".encode("ascii")), name)
    datetime(2000, 1, 1, tzinfo=zone).utcoffset()  # This raises if the offset is a day or more.
    datetime(2000, 7, 1, tzinfo=zone).utcoffset()
    return zone


def next_firing(cron: str, timezone: str, after: int) -> int:
    """Returns the first time later than `after` that matches the cron expression, or NEVER."""
    from cronsim import CronSim, CronSimError

    from dibs.model.text.cron import FIELDS_HINT, standard_form

    moment = datetime.fromtimestamp(after // 1000, zone_named(timezone))
    try:
        firings = CronSim(standard_form(cron), moment)
    except (CronSimError, ValueError) as error:
        raise InvalidError(
            f"{quote_short(cron)} is not a cron expression: {str(error).lower()}", FIELDS_HINT
        ) from None
    # When the clocks go back an hour repeats, and the library can return the first of the two, which has
    # passed.
    return next((at for firing in firings if (at := int(firing.timestamp()) * 1000) > after), NEVER)
