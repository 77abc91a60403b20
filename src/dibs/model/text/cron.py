"""Checks cron expressions, and rewrites their other spellings as the ones that cronsim reads."""

import re
from functools import lru_cache
from typing import NamedTuple

from dibs.model import limits
from dibs.model.errors import InvalidError
from dibs.model.text.escaping import plural, quote_short

FIELDS_HINT = "the fields are minute, hour, day, month and weekday, as in '30 2 * * mon-fri'"


class _CronField(NamedTuple):
    unit: str
    values: range
    names: tuple[str, ...] = ()


_MONTHS = "january february march april may june july august september october november december"
_WEEKDAYS = "sunday monday tuesday wednesday thursday friday saturday"
_FIELDS = _SECOND, _MINUTE, _HOUR, _DAY, _MONTH, _WEEKDAY = (
    _CronField("second", range(60)),
    _CronField("minute", range(60)),
    _CronField("hour", range(24)),
    _CronField("day", range(1, 32)),
    _CronField("month", range(1, 13), tuple(_MONTHS.split())),
    _CronField("weekday", range(7), tuple(_WEEKDAYS.split())),
)
_NICKNAMES = {
    "hourly": "0 * * * *",
    "daily": "0 0 * * *",
    "midnight": "0 0 * * *",
    "weekly": "0 0 * * 0",
    "monthly": "0 0 1 * *",
    "yearly": "0 0 1 1 *",
    "annually": "0 0 1 1 *",
}


@lru_cache(256)
def standard_form(cron: str) -> str:
    """Writes out nicknames, names, `?`, and ranges that wrap round, such as `fri-mon`."""
    return " ".join(
        ",".join(_standard_term(field, term) for term in text.split(",")) for field, text in _fields(cron)
    )


def check(cron: str) -> list[str]:
    """Refuses a new expression that cannot do what it seems to say, and returns notes on what may surprise.

    Stored expressions are not checked again, so a job that an earlier version accepted keeps its schedule.
    """
    fields, notes = dict(_fields(cron)), []
    if _SECOND in fields:
        if "?" in cron and re.match(r"[0-9]", fields[_WEEKDAY]):
            raise InvalidError(
                f"{quote_short(cron)} is written for Quartz, which numbers the weekdays otherwise than cron",
                "name the weekday, as in mon",
            )
        notes.append(f"{quote_short(cron)} has six fields, so the first is the second and not the minute")
    for field, text in fields.items():
        for step in map(int, re.findall(r"/([0-9]+)", text)):
            if step > len(field.values):
                raise InvalidError(
                    f"{quote_short(cron)} cannot recur every {step} {field.unit}s: "
                    f"a step starts again after {plural(len(field.values), field.unit)}",
                    "use a step in a larger field, as in '0 */2 * * *' for every 2 hours",
                )
            rest = step and len(field.values) % step
            if rest and field in (_SECOND, _MINUTE, _HOUR) and text == f"*/{step}":
                notes.append(
                    f"in {quote_short(cron)}, {text} starts again at {field.unit} 0, "
                    f"so one gap is only {plural(rest, field.unit)}"
                )
    if not {fields[_DAY][0], fields[_WEEKDAY][0]} & {"*", "?"}:
        notes.append(f"{quote_short(cron)} matches both on its days of the month and on its weekdays")
    return notes


def _fields(cron: str) -> list[tuple[_CronField, str]]:
    if len(cron) > limits.SETTING_CHARS:
        raise InvalidError(f"{quote_short(cron)} is too long for a cron expression")
    text = " ".join(cron.lower().split()).replace(", ", ",")
    words = _NICKNAMES.get(text.removeprefix("@"), text).split()
    hint = FIELDS_HINT
    if text == "@reboot":
        cause, hint = "dibs starts no job at boot", "--service keeps a job running"
    elif re.match("(?:cron_)?tz=", text):
        cause, hint = "it begins with a time zone", "give the zone with --timezone"
    elif text.startswith("@") and len(words) < 5:
        cause = f"the nicknames are @{', @'.join(_NICKNAMES)}"
    elif len(words) not in (5, 6):
        cause = f"it has {plural(len(words), 'field')}, and not 5"
    elif len(words) == 6 and _is_no_weekday(words[5]):
        cause = f"{quote_short(words[5])} follows its 5 fields"
    elif re.search("[0-9]{20}", text):
        cause = "a number is too large"
    else:
        return list(zip(_FIELDS[-len(words) :], words, strict=True))
    raise InvalidError(f"{quote_short(cron)} is not a cron expression: {cause}", hint)


def _is_no_weekday(text: str) -> bool:
    """Whether a sixth field is something else, such as a year or the command of a crontab line."""
    return not re.match(r"[*?]|0*[0-7](?![0-9])|sun|mon|tue|wed|thu|fri|sat", text)


def _standard_term(field: _CronField, term: str) -> str:
    if term == "?" and field in (_DAY, _WEEKDAY):
        return "*"

    def number(word: re.Match[str]) -> str:
        named = (
            value for value, name in zip(field.values, field.names, strict=False) if name.startswith(word[0])
        )
        return str(next(named, word[0]))

    term = re.sub("[a-z]{3,}", number, term)
    if span := re.fullmatch(r"([0-9]+)-([0-9]+)(?:/([1-9][0-9]*))?", term):
        first, last, values = int(span[1]), int(span[2]), list(field.values)
        if last < first and last in values and (first in values or (field is _WEEKDAY and first == 7)):
            wrapped = [value for value in values if value >= first] + values[: values.index(last) + 1]
            return ",".join(map(str, wrapped[:: int(span[3] or 1)]))
    return term
