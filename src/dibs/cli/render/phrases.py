"""Formats the API's values as short phrases."""

from __future__ import annotations

import shlex
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from dibs.model.text.units import format_amount, format_amounts, format_duration

if TYPE_CHECKING:
    from dibs.client.http.answers import AttemptJson, ClaimJson, FailureGroupJson, JobJson

amount, amounts = format_amount, format_amounts


def duration(seconds: float | None) -> str | None:
    return None if seconds is None else format_duration(seconds * 1000)


def elapsed(since: str | None, until: str | None = None, paused_s: float = 0) -> str | None:
    if since is None:
        return None
    end = datetime.fromisoformat(until) if until else datetime.now(UTC)
    return duration((end - datetime.fromisoformat(since)).total_seconds() - paused_s)


def local_time(moment: str | None) -> str | None:
    return moment and f"{datetime.fromisoformat(moment).astimezone():%Y-%m-%d %H:%M:%S}"


def state(job: JobJson) -> str:
    """Returns a job's state, or the phase of its pause if none of its tasks is running on."""
    pause = job.get("pause")
    return pause["phase"] if pause and job["paused"] == job["tasks"]["running"] else job["state"]


def counts(tasks: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {state}" for state, count in tasks.items() if count)


def cause(ended: JobJson | AttemptJson | FailureGroupJson) -> str | None:
    """Returns why a job, an attempt or a group of tasks failed, as in `exit 3` or `memory`."""
    reason = ended["reason"]
    if reason == "signal" and ended["exit_code"] is not None:
        return f"signal {ended['exit_code'] - 128}"
    return f"exit {ended['exit_code']}" if reason == "exit" else reason


def ending(job: JobJson) -> str:
    """Describes how a job ended, as in `job 3 (train) failed: memory: it used ...`."""
    text = f"job {job['id']} ({job['name']}) {'was ' * (job['state'] == 'cancelled')}{job['state']}"
    marks = [
        mark
        for mark in job.get("marks", ())
        if mark["kind"] == "cancel" or (mark["kind"] == "time" and job["reason"] == "timeout")
    ]
    many = job["array"] and job["nodes"] == 1
    if job["state"] == "cancelled" and marks and not many:
        return ": ".join(filter(None, (f"{text} by {marks[-1]['by']}", marks[-1]["reason"], job["detail"])))
    if many:
        text = f"{text}: {counts(job['tasks'])}" + "; the first" * bool(job["reason"])
    if job["reason"] or not many:
        text = ": ".join(filter(None, (text, cause(job), job["detail"])))
    return "; ".join([text, *(mark["text"] for mark in marks)])


def cancelled_by_others(job: JobJson) -> str | None:
    """Returns who cancelled a job and why, if that was not its owner."""
    marks = (mark for mark in job.get("marks", ()) if mark["kind"] == "cancel" and mark["binding"])
    return next((mark["text"] for mark in marks), None)


def remaining(until: str) -> str | None:
    return elapsed(datetime.now(UTC).isoformat(), until)


def nonzero_amounts(values: Mapping[str, float]) -> str:
    return amounts({name: value for name, value in values.items() if value})


def granted(claim: ClaimJson | AttemptJson) -> str:
    held = nonzero_amounts(claim["granted"])
    return held + (f" on GPU {','.join(claim['devices'])}" if claim["devices"] else "")


def left_out_flags(last: Mapping[str, Any], flags: Mapping[str, Any]) -> str:
    """Formats the flags of `last` that `flags` lacks, counting each NAME=VALUE of a repeated flag."""
    return flag_words(
        {
            name: {key: value[key] for key in value if key not in flags.get(name, ())}
            if isinstance(value, dict)
            else value
            for name, value in last.items()
            if isinstance(value, dict) or name not in flags
        }
    )


def flag_words(flags: Mapping[str, object]) -> str:
    """Formats saved flags as they were typed, as in `--cpu 8 --label rack=b --fleet`."""
    words = []
    for name, value in flags.items():
        given = [f"{key}={one}" for key, one in value.items()] if isinstance(value, dict) else [value]
        for one in given:
            words += [f"--{name.replace('_', '-')}", *([] if one is True else [str(one)])]
    return shlex.join(words)


def by_reason(reasons: Mapping[str, str]) -> dict[str, str]:
    """Turns a reason for each name into each reason with a list of its names."""
    names: dict[str, list[str]] = {}
    for name, why in reasons.items():
        names.setdefault(why, []).append(name)
    return {why: ", ".join(its) for why, its in names.items()}
