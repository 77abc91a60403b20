"""A site's own meanings for the partitions and GPU types that Slurm's commands and scripts name."""

import re
from collections.abc import Mapping

from msgspec import Struct, field

from dibs.model import labels, limits
from dibs.model.errors import InvalidError, error_context, nearest
from dibs.model.text.escaping import quote_short

Conditions = Mapping[str, str | list[str]]


class Partitions(Struct, frozen=True):
    """Each partition and each type of GPU stands for the workers whose labels meet all its conditions."""

    partitions: dict[str, list[str]] = field(default_factory=dict)
    default: str | None = None
    """The partition of a script that names none. If this is null, such a script may use every worker."""
    gpu_types: dict[str, list[str]] = field(default_factory=dict)


def parse_partitions(partitions: Conditions, default: str | None, gpu_types: Conditions) -> Partitions:
    if default is not None and default not in partitions:
        raise InvalidError(
            f"default_partition: there is no partition {quote_short(default)}",
            nearest(default, partitions) or "add it to the table partitions first",
        )
    return Partitions(_parse_table("partitions", partitions), default, _parse_table("gpu_types", gpu_types))


def _parse_table(setting: str, table: Conditions) -> dict[str, list[str]]:
    if len(table) > limits.PARTITIONS:
        raise InvalidError(f"{setting}: there are more than {limits.PARTITIONS:,}")
    parsed = {}
    for name, conditions in table.items():
        if not re.fullmatch(r"\w[\w.-]{0,63}", name, re.ASCII):
            raise InvalidError(
                f"{setting}: {quote_short(name)} cannot be used", "use up to 64 letters, digits, _ . and -"
            )
        with error_context(f"{setting}.{name}"):
            parsed[name] = list(
                labels.normalised([conditions] if isinstance(conditions, str) else conditions)
            )
    return parsed
