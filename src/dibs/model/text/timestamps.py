"""Timestamps, time zones and cron expressions. A timestamp is in milliseconds since the Unix epoch."""

from datetime import UTC, datetime
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from dibs.model.errors import InvalidError
from dibs.model.text.escaping import quote_short

NEVER = 2**62
"""The end of a claim that has no time limit."""

_CRON_NAMES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
}


def rfc3339(moment: int) -> str:
    whole = datetime.fromtimestamp(moment // 1000, UTC)
    return f"{whole:%Y-%m-%dT%H:%M:%S}.{moment % 1000:03}Z"


def zone_named(name: str) -> ZoneInfo:
    try:
        return ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise InvalidError(
            f"unknown time zone {quote_short(name)}", "zones look like Europe/Berlin"
        ) from None


def next_firing(cron: str, timezone: str, after: int) -> int:
    """Returns the first time later than `after` that matches the cron expression, or NEVER."""
    from cronsim import CronSim, CronSimError

    moment = datetime.fromtimestamp(after // 1000, zone_named(timezone))
    try:
        firings = CronSim(_CRON_NAMES.get(cron.strip().lower(), cron), moment)
    except (CronSimError, ValueError) as error:
        raise InvalidError(
            f"{quote_short(cron)} is not a cron expression: {str(error).lower()}",
            "the fields are minute, hour, day, month and weekday, as in '30 2 * * mon-fri'",
        ) from None
    # When the clocks go back an hour repeats, and the library can return the first of the two, which has
    # passed.
    return next((at for firing in firings if (at := int(firing.timestamp()) * 1000) > after), NEVER)
