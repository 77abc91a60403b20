"""Workers' labels, and the conditions on them that `--require` and `--prefer` take."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import lru_cache

from msgspec import Struct

from dibs.model import limits
from dibs.model.errors import InvalidError
from dibs.model.text.escaping import quote_short
from dibs.model.text.units import parse_size

NAME = "name"
CONTAINER = "container"
"""The label that names a worker's container engine: podman or docker."""
APPTAINER = "apptainer"

_KEY = r"[A-Za-z][\w./-]{0,63}"
_CONDITION = re.compile(rf"({_KEY})(?:\s*(==?|!=|>=|<=)\s*([^=<>].*)|\s+(in)\s+(.+))?")
_NUMBER = re.compile(r"[-+]?(?:[0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20})")
_FORMS = "write k=v, k!=v, k>=n, k<=n, k or 'k in a,b'"


class Condition(Struct, frozen=True):
    """A test of one label, such as `os=linux` or `gpu_mem>=40GiB`. With no operator, the label must exist."""

    key: str
    operator: str = ""
    values: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{self.key}{' in ' if self.operator == 'in' else self.operator}{','.join(self.values)}"

    def holds(self, labels: Mapping[str, str]) -> bool:
        """Whether the labels meet this condition. A worker that lacks the label meets only `!=`."""
        value = labels.get(self.key)
        equal = value is not None and any(value == one or _same_size(value, one) for one in self.values)
        if self.operator == "!=":
            return not equal
        if value is None or not self.operator:
            return value is not None
        if self.operator in ("=", "in"):
            return equal
        actual, threshold = _number(value), _number(self.values[0])
        if actual is None or threshold is None:
            return False
        return actual >= threshold if self.operator == ">=" else actual <= threshold


@lru_cache(4096)
def condition(text: str) -> Condition:
    match = _CONDITION.fullmatch(text.strip()) if len(text) <= limits.CONDITION_CHARS else None
    if not match or not text.isprintable():
        raise InvalidError(f"{quote_short(text)} is not a condition on a label", _FORMS)
    key, operator, value, among, listed = match.groups()
    if among:
        values = tuple(dict.fromkeys(filter(None, map(str.strip, listed.split(",")))))
        if not values:
            raise InvalidError(f"{quote_short(text)} lists no values", _FORMS)
        return Condition(key, "in", values)
    if operator in (">=", "<=") and _number(value) is None:
        raise InvalidError(
            f"{quote_short(text)} compares with {quote_short(value)}, which is not a number or a size"
        )
    if key == "gpu_mem" and operator:
        parse_size(value)  # Refuses a bare number, which would mean bytes and so match every GPU.
    return Condition(key, operator.replace("==", "="), (value,)) if operator else Condition(key)


def normalised(conditions: Iterable[str]) -> tuple[str, ...]:
    """Returns the conditions in one spelling and one order, so that equal requests have equal shapes."""
    found = tuple(sorted({str(condition(text)) for text in conditions}))
    if len(found) > limits.LABELS:
        raise InvalidError(f"more than {limits.LABELS} conditions")
    return found


def _number(text: str) -> float | None:
    if _NUMBER.fullmatch(text):
        return float(text)
    with suppress(InvalidError):
        return parse_size(text)
    return None


def _same_size(one: str, other: str) -> bool:
    return not (_NUMBER.fullmatch(one) or (size := _number(one)) is None) and size == _number(other)


def check_labels(labels: Mapping[str, str]) -> None:
    if len(labels) > limits.LABELS:
        raise InvalidError(f"more than {limits.LABELS} labels")
    for key, value in labels.items():
        if not re.fullmatch(_KEY, key):
            raise InvalidError(f"{quote_short(key)} cannot name a label", "use letters, digits, _ . / and -")
        if key == NAME:
            raise InvalidError("the label name is always the worker's own name")
        if len(value) > limits.NAME_CHARS or not value.isprintable():
            raise InvalidError(f"the value of {key} is too long, or holds a control character")
