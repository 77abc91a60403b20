"""`dibs ls`, `dibs show` and `dibs why`."""

from __future__ import annotations

import os
import shlex
import sys
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import TYPE_CHECKING, Any

import click

from dibs.cli.commands.jobs import selecting
from dibs.cli.commands.jobs.logs import failed_task, last_lines
from dibs.cli.common import connect, id_argument, json_option
from dibs.cli.render import output, phrases, use
from dibs.client.http import requests
from dibs.client.http.connection import Connection
from dibs.model.errors import InvalidError
from dibs.model.jobs.ids import abbreviate
from dibs.model.states import ENDED
from dibs.model.text.escaping import plural, unpack
from dibs.model.text.units import format_size

if TYPE_CHECKING:
    from dibs.client.http.answers import AttemptJson, BuildJson, FailureGroupJson, JobJson, WebhookJson

_ATTEMPTS_SHOWN = 10
_REMEDIES = {"memory": " --mem SIZE", "gpu-memory": " --gpu-mem SIZE", "timeout": " --time D"}


@click.command()
@selecting.filter_options
@click.option("-a", "--all", "ended_too", is_flag=True, help="Also list the jobs that have ended.")
@click.option("--worker", metavar="NAME", help="List only the jobs or tasks that ran on this worker.")
@click.option(
    "--items", is_flag=True, help="With the ID of an array, print only each task's input line, row or index."
)
@json_option
def ls(
    ids: tuple[str, ...], ended_too: bool, worker: str | None, items: bool, as_json: bool, **filters: Any
) -> None:
    """List the jobs that have not ended, or the tasks of one job.

    An ID may be a range, such as 10-20 or 12.3-9. With several IDs, a range, --state or --since, the jobs
    that have ended are listed too. The actions of a build are only counted, unless IDs, --name or --build
    select them.

    \b
    Examples:
      dibs ls --all
      dibs ls --name 'sweep-*' --since yesterday
      dibs ls 12 --state failed --items > again.txt
    """
    one_id = len(ids) == 1 and "-" not in ids[0]
    of_tasks = one_id or (bool(ids) and all("." in text for text in ids))
    if items and not of_tasks:
        raise InvalidError("--items needs the id of an array")
    state, user, connection = filters["state"], filters["user"], connect()
    builds: list[BuildJson] = []
    if (ids and not one_id) or any(filters[name] is not None for name in ("name", "since", "build")):
        jobs = _selected(connection, ids, filters, ended_too, worker, of_tasks)
    else:
        call = requests.tasks(ids[0], state, worker) if ids else requests.jobs(ended_too, state, user, worker)
        first = next(pages := connection.pages(call))
        jobs = (job for page in chain([first], pages) for job in page["jobs"] if user in (None, job["user"]))
        builds = first.get("builds", [])
    if as_json:
        output.as_json_list(jobs)
    elif items:
        _print_items(job["item"] for job in jobs if job["item"] is not None)
    elif of_tasks:
        _print_tasks(jobs)
    elif rows := [_job_row(job) for job in jobs]:
        output.table(("ID", "NAME", "USER", "STATE", "TASKS", "TIME", "NEEDS", "NOTE"), rows)
    elif sys.stdout.isatty() and not builds:
        history = ended_too or state or ids or filters["since"]
        output.note("No jobs." if history else "No jobs are waiting or running. --all lists ended ones.")
    for build in () if as_json else builds:
        actions = f"{plural(build['actions'], 'action')} ({build['running']:,} running)"
        output.note(f"A build of {build['user']} has {actions}: dibs ls --build {shlex.quote(build['id'])}")


def _selected(
    connection: Connection,
    ids: tuple[str, ...],
    filters: dict[str, Any],
    ended_too: bool,
    worker: str | None,
    of_tasks: bool,
) -> Iterator[JobJson]:
    from dibs.client import selection

    search = selection.find("list", ids, filters, ended=ended_too, worker=worker, tasks=of_tasks)
    pages = selection.pages(connection.call(search))
    jobs = (job for page in pages for job in connection.call(page))
    return (job for job in jobs if job["index"] is None or worker in (None, job["worker"]))


def _print_items(items: Iterable[str]) -> None:
    for item in items:
        if sys.stdout.isatty():
            output.say(item)
        else:
            sys.stdout.buffer.write(os.fsencode(unpack(item)) + b"\n")


def _run_time(job: JobJson) -> str | None:
    if job["state"] == "running" or job["state"] in ENDED:
        paused_s = job["attempts"][-1].get("paused_s", 0) if job["attempts"] and not job["array"] else 0
        return phrases.elapsed(job["started_at"], job["ended_at"], paused_s)
    return None


def _job_row(job: JobJson) -> tuple[object, ...]:
    tasks = job["tasks"]
    progress = f"{sum(tasks[state] for state in ENDED)}/{sum(tasks.values())}" if job["array"] else None
    failed = f"{tasks['failed']:,} failed" if job["array"] and tasks["failed"] else phrases.cause(job)
    needs = phrases.amounts(job["needs"], job["needs_up_to"])
    return (
        job["id"],
        job["name"],
        job["user"],
        phrases.state(job),
        progress,
        _run_time(job),
        needs,
        job["why"] or failed or phrases.cancelled_by_others(job) or (job["cached"] and "cached") or None,
    )


def _print_tasks(tasks: Iterable[JobJson]) -> None:
    """Prints a table of tasks, which has a column of names only if those differ."""
    rows = [(*_task_row(task), task["name"]) for task in tasks]
    header = ("ID", "STATE", "TIME", "WORKER", "NOTE", "ITEM", "NAME")
    shown = slice(None if len({row[-1] for row in rows}) > 1 else -1)
    output.table(header[shown], (row[shown] for row in rows))


def _task_row(task: JobJson) -> tuple[object, ...]:
    note = task["why"] or phrases.cause(task) or phrases.cancelled_by_others(task)
    return task["id"], phrases.state(task), _run_time(task), task["worker"], note, task["item"]


@click.command()
@id_argument()
@json_option
def show(job_id: str, as_json: bool) -> None:
    """Show the details of a job or a task.

    ID is a job's id, such as 12, or a task's, such as 12.7. An array's failures are grouped by cause.

    \b
    Examples:
      dibs show 12
      dibs show 12.7 --json
    """
    job = (connection := connect()).call(requests.show(job_id))
    if as_json:
        output.as_json(job)
        return
    running = job.get("stats", [])
    kinds = (
        job["kind"],
        job["service"] and "service",
        "pausable" if job.get("pausable") else job["preemptible"] and "preemptible",
        job["each_worker"] and "on each worker",
    )
    output.fields(
        [
            *((name, job[name]) for name in ("id", "name", "user")),
            ("state", phrases.state(job)),
            ("reason", ": ".join(filter(None, (phrases.cause(job), job["detail"])))),
            ("why", job["why"]),
            *(
                ("note", f"{mark['text']} ({phrases.local_time(mark['at'])})")
                for mark in job.get("marks", ())
            ),
            ("tasks", (job["array"] and phrases.counts(job["tasks"])) or None),
            *(("grid", f"{name}={','.join(values)}") for name, values in job.get("grid", {}).items()),
            ("item", job["item"]),
            ("command", shlex.join(job["command"])),
            ("folder", "a private one" if job["private_folder"] else job["cwd"]),
            ("kept in", (job["attempts"] and job["attempts"][-1]["folder"]) or None),
            ("log file", job.get("log_file")),
            ("prepare", job["prepare"]),
            ("prepare needs", phrases.amounts(job.get("prepare_needs", {}), {})),
            ("image", job["image"]),
            *((name, shlex.join(job[name])) for name in ("inputs", "outputs")),
            ("same as", job["same_as"] and f"job {job['same_as']}"),
            ("needs", phrases.amounts(job["needs"], job["needs_up_to"])),
            ("require", " ".join(job["require"])),
            ("prefer", " ".join(job["prefer"])),
            ("nodes", job["nodes"] if job["nodes"] > 1 else None),
            ("device", job["device"]),
            ("time limit", phrases.duration(job["time_s"])),
            ("requeue on", ", ".join(job.get("requeue_on", ()))),
            (
                "requeued",
                ((times := job.get("requeues")) and not job["array"] and plural(times, "time")) or None,
            ),
            ("mem up to", (most := job.get("mem_up_to")) and format_size(most)),
            ("priority", job["priority"] or None),
            ("group", job.get("group")),
            ("kind", ", ".join(kind for kind in kinds if kind)),
            ("charge", (charge := job.get("charge")) and f"{charge * 100:g}% in fair share"),
            ("build", job.get("build")),
            ("lease", job["lease"]),
            ("booking", job["booking"]),
            ("must yield", phrases.local_time(job["yield_at"])),
            ("cron", job["cron"] and f"{job['cron']} ({job['timezone']})"),
            *((kind.replace("_", " "), " ".join(job[kind])) for kind in ("after", "after_any", "after_each")),
            ("after failure", " ".join(job.get("after_failure", ()))),
            ("submitted", phrases.local_time(job["submitted_at"])),
            ("not before", phrases.local_time(job.get("at"))),
            ("deadline", phrases.local_time(job.get("deadline"))),
            ("started", phrases.local_time(job["started_at"])),
            ("ended", phrases.local_time(job["ended_at"])),
            *_pause_fields(job),
            *(use.current_fields(running[0]) if running and not (job["array"] or job.get("pause")) else ()),
            ("notify", ", ".join(job.get("notify", ()))),
            ("webhook", job["webhook"] and _webhook(job["webhook"])),
            ("trace", job["trace_id"]),
        ]
    )
    if job["array"] and running:
        output.say("")
        use.print_table(running[:_ATTEMPTS_SHOWN])
        if more := max(0, job["tasks"]["running"] - _ATTEMPTS_SHOWN):
            output.say(f"... and {more:,} more, which `dibs stats {job['id']}` shows")
    elif job["attempts"] and not job["array"]:
        output.say("")
        header = ("ATTEMPT", "WORKER", "GRANTED", "TIME", "CPU", "PEAK", "RESULT")
        output.table(header, map(_attempt_row, job["attempts"][-_ATTEMPTS_SHOWN:]))
    if used := job.get("used"):
        use.print_comparison(job, used)
    if job["array"]:
        _print_failures(job)
    if quote := last_lines(connection, job):
        for line in ("", *quote):
            output.say(line)
    if job["array"] and job["failures"]:
        _hint_at_failures(job)


def _pause_fields(job: JobJson) -> Iterator[tuple[str, object]]:
    if pause := job.get("pause"):
        yield "paused at", phrases.local_time(pause["since"])
        yield "resumes by", phrases.local_time(pause["resumes_by"])
        yield "GPU memory", (pause["gpu_mem"] and f"{format_size(pause['gpu_mem'])}, in RAM") or None
    if job["attempts"] and not job["array"]:
        last = job["attempts"][-1]
        yield "time paused", phrases.duration(last.get("paused_s") or None)
        yield "cannot pause", last.get("pause_failure")


def _webhook(call: WebhookJson) -> str:
    tries = call["tries"] > 1 and f"tried {call['tries']} times"
    again = call["tries"] and call["next_try_at"] and f"next try {phrases.local_time(call['next_try_at'])}"
    parts = (f"{call['host']}, {call['state']}", call["detail"], tries, again)
    return "; ".join(part for part in parts if part)


def _attempt_row(attempt: AttemptJson) -> tuple[object, ...]:
    return (
        attempt["number"],
        attempt["worker"],
        phrases.granted(attempt),
        phrases.elapsed(attempt["started_at"], attempt["ended_at"], attempt.get("paused_s", 0)),
        phrases.duration(attempt["cpu_time_s"]),
        attempt["peak_mem"] and format_size(attempt["peak_mem"]),
        phrases.cause(attempt) or ("succeeded" if attempt["ended_at"] else "running"),
    )


def _print_failures(job: JobJson) -> None:
    if not (groups := job["failures"]):
        return
    output.say("")
    output.table(("FAILED", "CAUSE", "INDICES", "NOTE"), map(_failure_row, groups))


def _hint_at_failures(job: JobJson) -> None:
    sys.stdout.flush()
    worst = job["failures"][0]
    shown = "the rank that failed first" if job["nodes"] > 1 else "one of them"
    output.note(f"hint: dibs logs {failed_task(job)} --stderr shows {shown}")
    output.note(
        f"hint: dibs retry {job['id']} --reason {worst['reason']}{_REMEDIES.get(worst['reason'], '')}"
    )


def _failure_row(group: FailureGroupJson) -> tuple[object, ...]:
    runs = abbreviate(group["indices"]).split(",")
    more = len(runs) > 6 or group["count"] > len(group["indices"])
    return group["count"], phrases.cause(group), ",".join(runs[:6] + ["..."] * more), group["detail"]


@click.command()
@id_argument()
@json_option
def why(job_id: str, as_json: bool) -> None:
    """Explain why a job is waiting, until when, and what would help.

    \b
    Example:
      dibs why 12
    """
    answer = connect().call(requests.why(job_id))
    if as_json:
        output.as_json(answer)
        return
    paused = answer.get("paused")
    output.say(f"Job {answer['id']}: {'paused' if paused else answer['state']}")
    for reason in answer["reasons"]:
        output.say(f"  {reason}")
    if start := answer["estimated_start"]:
        title = "Resumes by" if paused else "Estimated start"
        output.say(f"{title}: {phrases.local_time(start)} (in {phrases.remaining(start)})")
    elif answer["state"] == "queued":
        output.say("Estimated start: unknown")
    if answer["hints"]:
        output.say(f"To {'resume' if paused else 'start'} it sooner:")
    for hint in answer["hints"]:
        output.say(f"  {hint}")
