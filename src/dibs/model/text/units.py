"""Reads and writes sizes, CPU amounts, counts and durations. Everything becomes an integer."""

import re
from collections.abc import Mapping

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
LEAST_NAMED_BYTES = 2**20
"""The smallest size of a named resource. Smaller amounts are always counts."""

_NUMBER = r"([0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20})"
_SIZE_PREFIXES = ("kilo kibi", "mega mebi meg", "giga gibi gig", "tera tebi", "peta pebi")
_DURATION_UNITS = {
    name: unit_ms
    for names, unit_ms in (
        ("ms msec msecs millisecond milliseconds", 1),
        ("s sec secs second seconds", SECOND),
        ("m min mins minute minutes", MINUTE),
        ("h hr hrs hour hours", HOUR),
        ("d day days", DAY),
        ("w wk wks week weeks", 7 * DAY),
        ("y yr yrs year years", 365 * DAY),
    )
    for name in names.split()
}
_NEXT_UNIT = {DAY: "h", HOUR: "m", MINUTE: "s"}
# These rewrite other spellings of a duration as numbers with units. The first ones need the spaces.
_DURATION_WORDS = (
    (r"^half an? ", "0.5"),
    (r"^(?:an?|one) ", "1"),
    (r"(?<=[a-z])(?:,? and |, ?| ?\+ ?)(?=[0-9])|^\+|(?<=[a-z])\.$", ""),
    (r"^p(?=[0-9]|t[0-9])((?:[0-9.]+[ywd])*)(?:t((?:[0-9.]+[hms])+))?$", r"\1\2"),
)
_SIXTY = "([0-5]?[0-9])"
_DURATION_CLOCKS = (
    (rf"(?:([0-9]+)(?:-|:|d|days?))?([0-9]+):{_SIXTY}:([0-5]?[0-9](?:\.[0-9]+)?)", "dhms"),
    (rf"([0-9]+)(?:-|d|days?)([0-9]+):{_SIXTY}", "dhm"),
    (r"([0-9]+)-([01]?[0-9]|2[0-3])", "dh"),
    (rf"([0-9]+):{_SIXTY}(?:h|hrs?|hours?)", "hm"),
    (rf"([0-9]+):{_SIXTY}(?:m|mins?|minutes?)", "ms"),
)
_DURATION_EXAMPLES = "durations look like 90s, 1h30m, 2d or 01:30:00"


def _size_units() -> dict[str, int]:
    units = dict.fromkeys(("b", "byte", "bytes"), 1)
    for power, names in enumerate(_SIZE_PREFIXES, 1):
        decimal, binary, *short = names.split()
        letter = decimal[0]
        units[f"{letter}b"] = 1000**power
        units |= dict.fromkeys((letter, f"{letter}i", f"{letter}ib"), 1024**power)
        for ending in ("", "s"):
            units |= dict.fromkeys((f"{decimal}byte{ending}", f"{letter}byte{ending}"), 1000**power)
            units |= {word + ending: 1024**power for word in (f"{binary}byte", *short)}
    return units


_SIZE_UNITS = _size_units()


def _normalise(value: Quantity) -> str:
    """Returns the value in lower case, with single spaces."""
    if isinstance(value, float):
        value = f"{value:.9f}".rstrip("0").rstrip(".")  # 0.1 + 0.2 means 0.3.
    if len(text := " ".join(str(value).lower().split())) > limits.NAME_CHARS:
        raise InvalidError(f"{quote_short(value)} is too long")
    return text


def _compact(text: str, value: Quantity) -> str:
    """Removes the spaces, and writes each number with a decimal point and no separators of thousands."""

    def plain(number: re.Match[str]) -> str:
        digits = number[0]
        if re.fullmatch(r"[1-9][0-9]{0,2},[0-9]{3}", digits):
            raise InvalidError(
                f"{quote_short(value)} is ambiguous: the comma could mark thousands or a fraction",
                f"write {digits.replace(',', '')} or {digits.replace(',', '.')}",
            )
        if re.fullmatch(r"[1-9][0-9]{0,2}(?:[ ,][0-9]{3})+(?:\.[0-9]+)?|[0-9]+(?:_[0-9]+)+", digits):
            return re.sub("[ ,_]", "", digits)
        if " " in digits:
            raise InvalidError(f"{quote_short(value)} has two numbers in a row")
        return digits.replace(",", ".")

    if text.isalnum():
        return text
    return re.sub(r"[0-9]+(?:(?:[ ,_.]|[,.] )[0-9]+)+", plain, text).replace(" ", "")


def _refuse_negative(text: str, value: Quantity) -> None:
    if re.match(r"-[0-9.]", text):
        raise InvalidError(f"{quote_short(value)} is negative")


def _unknown_unit(value: Quantity, units: dict[str, int]) -> str:
    """Returns the end of a message that names the first word after a number that is no unit, if any is."""
    words = re.findall(r"(?<=[0-9]) ?([a-z]{2,}|[a-df-z])", _normalise(value))
    return next((f": there is no unit {word!r}" for word in words if word not in units), "")


def _scale(number: str, unit: int) -> int:
    """Multiplies without floating point, and rounds up so that a small need never becomes zero."""
    whole, _, fraction = number.partition(".")
    amount: int = -(-int(whole + fraction) * unit // 10 ** len(fraction))
    if amount > limits.AMOUNT:
        raise InvalidError(f"{number} is too large")
    return amount


def parse_size(value: Quantity) -> int:
    """Parses a size into bytes. `4GiB` and `4G` are binary, and `4GB` is decimal."""
    text = _compact(_normalise(value), value)
    match = re.fullmatch(_NUMBER + "([a-z]*)", text)
    if match and not match[2]:
        if float(match[1]) == 0:
            return 0
        raise InvalidError(f"the size {value} has no unit", f"write {value}MiB or {value}GiB")
    if not match or match[2] not in _SIZE_UNITS:
        _refuse_negative(text, value)
        cause = _unknown_unit(value, _SIZE_UNITS)
        raise InvalidError(
            f"{quote_short(value)} is not a size{cause}", "sizes look like 512MiB, 4G or 1.5GB"
        )
    return _scale(match[1], _SIZE_UNITS[match[2]])


def parse_thousandths(value: Quantity) -> int:
    """Parses a number of CPUs or GPUs, such as `2`, `0.5` or `100m`, into thousandths."""
    if re.fullmatch(r"[0-9]+(?:, ?[0-9]+)+", text := _normalise(value)):
        raise InvalidError(
            f"{quote_short(value)} is ambiguous: it could be a list of ids or one number",
            "give how many, such as 2 or 0.5",
        )
    if not (match := re.fullmatch(_NUMBER + "(m?)", _compact(text, value))):
        _refuse_negative(text, value)
        raise InvalidError(f"{quote_short(value)} is not an amount", "amounts look like 2, 0.5 or 100m")
    return _scale(match[1], 1 if match[2] else WHOLE)


def parse_int(value: Quantity, least: int = 0, most: int = limits.AMOUNT) -> int:
    # A whole number has no fraction, so its comma can only mark thousands.
    text = re.sub(r"^([-+]?[1-9][0-9]{0,2}),([0-9]{3})$", r"\1\2", _normalise(value))
    if not re.fullmatch(r"[-+]?[0-9]{1,30}", text := _compact(text, value).removesuffix(".0")):
        raise InvalidError(f"{quote_short(value)} is not a whole number")
    if not least <= int(text) <= most:
        allowed = f"at least {least:,}" if int(text) < least else f"at most {most:,}"
        raise InvalidError(f"must be {allowed}, not {text}")
    return int(text)


def has_size_unit(value: Quantity) -> bool:
    unit = re.search(r"[0-9.] ?([a-z]+)$", _normalise(value))
    return bool(unit and unit[1] in _SIZE_UNITS)


def parse_count_or_size(value: Quantity) -> int:
    """Parses an amount of a named resource: a count such as `2`, or a size such as `2T` into bytes."""
    if not has_size_unit(value):
        return parse_int(value)
    if 0 < (size_bytes := parse_size(value)) < LEAST_NAMED_BYTES:
        raise InvalidError(f"{quote_short(value)} is less than 1MiB", "write a count with no unit")
    return size_bytes


def is_shown_as_size(amount: float) -> bool:
    """Whether an amount of a named resource is written as a size. No amount is stored with its unit."""
    return amount >= 10**9 or (amount > 0 and amount % LEAST_NAMED_BYTES == 0)


def parse_duration(value: Quantity) -> int:
    """Parses a duration, such as `90s`, `1h30m`, `01:30:00` or `1-12:00:00`, into milliseconds."""
    text = _normalise(value)
    parts = _with_units(text) or _other_duration(text, value)
    total_ms = sum(_scale(number, _DURATION_UNITS[unit]) for number, unit in parts)
    if total_ms > limits.DURATION_MS:
        raise InvalidError(f"{quote_short(value)} is longer than 100 years")
    return total_ms


def _with_units(text: str) -> list[tuple[str, str]] | None:
    """Splits a text such as `1h30m` into numbers and their units, or returns None if it holds more."""
    parts = re.findall(_NUMBER + "([a-z]+)", text)
    complete = all(unit in _DURATION_UNITS for _, unit in parts) and "".join(map("".join, parts)) == text
    return parts if complete else None


def _other_duration(text: str, value: Quantity) -> list[tuple[str, str]]:
    for pattern, replacement in _DURATION_WORDS:
        text = re.sub(pattern, replacement, text)
    text = _compact(text, value)
    if parts := _with_units(text):
        return parts
    for pattern, units in _DURATION_CLOCKS:
        if clock := re.fullmatch(pattern, text):
            return list(zip(clock.groups("0"), units, strict=True))
    # In `1h30`, the last number has the next smaller unit.
    if (short := re.fullmatch(r"(.*[a-z])([0-5]?[0-9])", text)) and (parts := _with_units(short[1])):
        unit = _NEXT_UNIT.get(_DURATION_UNITS[parts[-1][1]])
        if unit and (unit != "h" or int(short[2]) < 24):
            return [*parts, (short[2], unit)]
    if re.fullmatch(_NUMBER, text) and float(text) == 0:
        return []
    raise _why_no_duration(text, value)


def _why_no_duration(text: str, value: Quantity) -> InvalidError:
    _refuse_negative(text, value)
    quoted, cause = quote_short(value), ""
    if re.fullmatch(_NUMBER, text):
        return InvalidError(f"the duration {value} has no unit", f"write {value}s, {value}m or {value}h")
    if re.fullmatch(r"[0-9]+:[0-9]+", text):
        return InvalidError(
            f"{quoted} could be hours and minutes, or minutes and seconds", "write 1h30m or 01:30:00"
        )
    if re.search(r"[0-9](?:mo|mos|months?)(?![a-z])|^p[0-9y]*[0-9]m", text):
        return InvalidError(f"{quoted} is in months, which differ in length", "write it in days, such as 30d")
    if re.fullmatch(r"(?:[0-9]+-)?[0-9]+(?::[0-9]{1,2}){1,2}", text):
        cause = ": minutes and seconds must be in 0..59"
    elif unknown := _unknown_unit(value, _DURATION_UNITS):
        cause = unknown
    elif re.fullmatch(r"[0-9].*[a-z][0-9.]+", text):
        cause = ": its last number has no unit"
    return InvalidError(f"{quoted} is not a duration{cause}", _DURATION_EXAMPLES)


def format_size(size_bytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB", "PiB"):
        if abs(size_bytes) < 1024 or unit == "PiB":
            break
        size_bytes /= 1024
    return f"{size_bytes:.1f}".removesuffix(".0") + unit


def exact_size(size_bytes: int) -> str:
    """Formats a size without rounding, in the shortest form that `parse_size` reads back."""
    if not size_bytes:
        return "0B"
    units = ("GiB", "TiB", "MiB", "KiB", "PiB", "GB", "TB", "MB", "kB", "B")
    forms = (f"{size_bytes / _SIZE_UNITS[unit.lower()]:.3f}".rstrip("0").rstrip(".") + unit for unit in units)
    same = (form for form in (*forms, f"{size_bytes}B") if parse_size(form) == size_bytes)
    return min(same, key=lambda form: (form.startswith("0."), len(form.rstrip("KkMGTPiB"))))


def exact_duration(duration_ms: int) -> str:
    """Formats a duration without rounding, as in `1d2h30m`."""
    parts = []
    for unit in ("d", "h", "m", "s", "ms"):
        count, duration_ms = divmod(duration_ms, _DURATION_UNITS[unit])
        parts += [f"{count}{unit}"] * bool(count)
    return "".join(parts) or "0s"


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


def format_amount(name: str, value: float) -> str:
    is_size = name in ("mem", "mem_peak", "disk", "gpu_mem")
    is_size |= name not in ("cpu", "gpu") and is_shown_as_size(value)
    return format_size(value) if is_size else f"{value:.10g}"


def format_amounts(values: Mapping[str, float], up_to: Mapping[str, float] | None = None) -> str:
    """Formats amounts as in `cpu=2..8,mem=4GiB`."""
    up_to = up_to or {}
    return ",".join(
        "cpu=all"
        if name == "all_cpu"
        else f"{name}={format_amount(name, value)}"
        + (f"..{format_amount(name, up_to[name])}" if name in up_to else "")
        for name, value in values.items()
    )
