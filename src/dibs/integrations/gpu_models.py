"""Matches the short names that users give GPU models with the full names that the driver reports."""

import re

_WORD = re.compile("[a-z0-9]+")


def is_model(asked: str, model: str) -> bool:
    """Whether a short name fits a model: `a100` and `a100_80gb` fit NVIDIA A100-SXM4-80GB, but `a10` does
    not.
    """
    words = _WORD.findall(model.lower())
    runs = {"".join(words[first:end]) for end in range(len(words) + 1) for first in range(end)}
    wanted = _WORD.findall(asked.lower())
    return bool(wanted) and all(word in runs or f"{word}b" in runs for word in wanted)
