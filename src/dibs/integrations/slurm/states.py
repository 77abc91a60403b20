"""Slurm's job states and exit codes, and those that dibs's states and reasons stand for."""

from dibs.model.errors import InvalidError, nearest
from dibs.model.text.escaping import quote_short

CODES = {
    "PENDING": "PD",
    "RUNNING": "R",
    "COMPLETING": "CG",
    "COMPLETED": "CD",
    "CANCELLED": "CA",
    "FAILED": "F",
    "TIMEOUT": "TO",
    "NODE_FAIL": "NF",
    "PREEMPTED": "PR",
    "DEADLINE": "DL",
    "OUT_OF_MEMORY": "OOM",
    "REQUEUED": "RQ",
    "SUSPENDED": "S",
    # No job of dibs is in these states, but a filter may name them.
    "BOOT_FAIL": "BF",
    "CONFIGURING": "CF",
    "REQUEUE_FED": "RF",
    "REQUEUE_HOLD": "RH",
    "RESIZING": "RS",
    "RESV_DEL_HOLD": "RD",
    "REVOKED": "RV",
    "SIGNALING": "SI",
    "SPECIAL_EXIT": "SE",
    "STAGE_OUT": "SO",
    "STOPPED": "ST",
}
"""The short form of each state."""
LIVE = frozenset(("PENDING", "RUNNING", "SUSPENDED", "COMPLETING"))
_BY_STATE = {"running": "RUNNING", "succeeded": "COMPLETED", "cancelled": "CANCELLED"}
_BY_REASON: dict[str | None, str] = {
    "timeout": "TIMEOUT",
    "expired": "TIMEOUT",
    "memory": "OUT_OF_MEMORY",
    "gpu-memory": "OUT_OF_MEMORY",
    "queue-timeout": "DEADLINE",
    "deadline": "DEADLINE",
    "lost": "NODE_FAIL",
    "preempted": "PREEMPTED",
    "requeued": "REQUEUED",
    "dependency": "CANCELLED",
    "idle": "CANCELLED",
    "cancelled": "CANCELLED",
}


def from_dibs(state: str, reason: str | None) -> str:
    """Returns Slurm's name for the state of a job or a task."""
    return _BY_REASON.get(reason, "FAILED") if state == "failed" else _BY_STATE.get(state, "PENDING")


def parse(text: str) -> set[str]:
    """Parses a list of states, each in its long or short form, or `all`."""
    known = {code: name for name, code in CODES.items()} | {name: name for name in CODES}
    found: set[str] = set()
    for word in filter(None, text.upper().split(",")):
        if word != "ALL" and word not in known:
            raise InvalidError(f"Invalid job state specified: {quote_short(word)}", nearest(word, CODES))
        found.update(CODES if word == "ALL" else [known[word]])
    return found
