"""Reads and writes sizes, CPU amounts, counts and durations. Everything becomes an integer."""

import re

from dibs.model import limits
from dibs.model.errors import InvalidError
from dibs.model.text.escaping import quote_short

Quantity = str | int | float

SECOND = 1000
MINUTE = 60 * SECOND
HOUR = 60 * MINUTE
DAY = 24 * HOUR
WHOLE = 1000
"""One CPU or one GPU, in the thousandths that they are counted in."""

_NUMBER = r"([0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20})"
_SIZE_UNITS = {"b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgtp", 1)
    for suffix, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}
_DURATION_UNITS = {
    name: unit_ms
    for names, unit_ms in (
        ("ms", 1),
        ("s sec secs second seconds", SECOND),
        ("m min mins minute minutes", MINUTE),
        ("h hr hrs hour hours", HOUR),
        ("d day days", DAY),
        ("w week weeks", 7 * DAY),
    )
    for name in names.split()
}


def _normalise(value: Quantity) -> str:
    if isinstance(value, float):
        value = f"{value:.9f}".rstrip("0").rstrip(".")  # 0.1 + 0.2 means 0.3.
    return "".join(str(value).split()).lower()


def _scale(number: str, unit: int) -> int:
    """Multiplies without floating point, and rounds up so that a small need never becomes zero."""
    whole, _, fraction = number.partition(".")
    amount: int = -(-int(whole + fraction) * unit // 10 ** len(fraction))
    if amount > limits.AMOUNT:
        raise InvalidError(f"{number} is too large")
    return amount


def parse_size(value: Quantity) -> int:
    """Parses a size into bytes. `4GiB` and `4G` are binary, and `4GB` is decimal."""
    match = re.fullmatch(_NUMBER + "([a-z]*)", _normalise(value))
    if match and not match[2]:
        if float(match[1]) == 0:
            return 0
        raise InvalidError(f"the size {value} has no unit", f"write {value}MiB or {value}GiB")
    if not match or match[2] not in _SIZE_UNITS:
        raise InvalidError(f"{quote_short(value)} is not a size", "sizes look like 512MiB, 4G or 1.5GB")
    return _scale(match[1], _SIZE_UNITS[match[2]])


def parse_thousandths(value: Quantity) -> int:
    """Parses a number of CPUs or GPUs, such as `2`, `0.5` or `100m`, into thousandths."""
    match = re.fullmatch(_NUMBER + "(m?)", _normalise(value))
    if not match:
        raise InvalidError(f"{quote_short(value)} is not an amount", "amounts look like 2, 0.5 or 100m")
    return _scale(match[1], 1 if match[2] else WHOLE)


def parse_int(value: Quantity, least: int = 0, most: int = limits.AMOUNT) -> int:
    text = _normalise(value)
    if not re.fullmatch(r"[-+]?[0-9]{1,30}", text):
        raise InvalidError(f"{quote_short(value)} is not a whole number")
    if not least <= int(text) <= most:
        allowed = f"at least {least:,}" if int(text) < least else f"at most {most:,}"
        raise InvalidError(f"must be {allowed}, not {text}")
    return int(text)


def parse_duration(value: Quantity) -> int:
    """Parses a duration, such as `90s`, `1h30m`, `01:30:00` or `1-12:00:00`, into milliseconds."""
    text = _normalise(value)
    if re.fullmatch(_NUMBER, text):
        if float(text) == 0:
            return 0
        raise InvalidError(f"the duration {value} has no unit", f"write {value}s, {value}m or {value}h")
    if re.fullmatch(r"[0-9]+:[0-9]+", text):
        raise InvalidError(
            f"{quote_short(value)} could be hours and minutes, or minutes and seconds",
            "write 1h30m or 01:30:00",
        )
    if clock := re.fullmatch(r"(?:([0-9]{1,9})-)?([0-9]{1,9}):([0-5]?[0-9]):([0-5]?[0-9])", text):
        parts = list(zip(clock.groups("0"), "dhms", strict=True))
    else:
        parts = re.findall(_NUMBER + "([a-z]+)", text[:100])
        known = parts and all(unit in _DURATION_UNITS for _, unit in parts)
        if not known or "".join(map("".join, parts)) != text:
            raise InvalidError(
                f"{quote_short(value)} is not a duration", "durations look like 90s, 1h30m, 2d or 01:30:00"
            )
    total_ms = sum(_scale(number, _DURATION_UNITS[unit]) for number, unit in parts)
    if total_ms > limits.DURATION_MS:
        raise InvalidError(f"{quote_short(value)} is longer than 100 years")
    return total_ms


def format_size(size_bytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB", "PiB"):
        if abs(size_bytes) < 1024 or unit == "PiB":
            break
        size_bytes /= 1024
    return f"{size_bytes:.1f}".removesuffix(".0") + unit


def format_duration(duration_ms: float) -> str:
    """Formats a duration with its two largest units, rounded down, in a form that `parse_duration` reads."""
    rest = max(0, int(duration_ms))
    if rest < SECOND:
        return f"{rest}ms"
    if rest < 10 * SECOND:
        return f"{rest // 100 / 10:g}s"
    parts: list[str] = []
    for unit, unit_ms in (("d", DAY), ("h", HOUR), ("m", MINUTE), ("s", SECOND)):
        count, rest = divmod(rest, unit_ms)
        if count or parts:
            parts.append(f"{count}{unit}" if count else "")
    return "".join(parts[:2])
