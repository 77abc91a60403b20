"""Implements `dibs submit` and `dibs run`."""

from __future__ import annotations

import os
import signal
import sys
import threading
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import click

from dibs.cli import transfers
from dibs.cli.common import connect, given, json_option, together
from dibs.cli.job_options import FILE, job_options
from dibs.cli.render import output
from dibs.client import options
from dibs.client.command_line import discard_stdout
from dibs.client.http import requests
from dibs.client.http.connection import Connection
from dibs.client.http.requests import Json
from dibs.client.http.submitted_jobs import SubmittedJobs
from dibs.model.errors import DibsError, InvalidError
from dibs.model.text.escaping import unpack

if TYPE_CHECKING:
    from dibs.client.http.answers import JobJson, PreviewJson

_AFTER_OPTIONS = {"allow_interspersed_args": False}
_CANCEL_S = _LAST_OUTPUT_S = 2

_job_options = together(
    job_options,
    click.option(
        "--dry-run", is_flag=True, help="Check the job and print its first commands, but queue nothing."
    ),
    click.argument("command", nargs=-1, type=FILE),
)


@click.command(context_settings=_AFTER_OPTIONS)
@click.option(
    "--file", "path", metavar="FILE", type=FILE, help="Queue the steps of a TOML, YAML or JSON file."
)
@click.option(
    "--sbatch",
    "script",
    metavar="SCRIPT",
    type=FILE,
    help="Queue a Slurm batch script, with COMMAND as its arguments. Flags win over the script's options.",
)
@json_option
@_job_options
def submit(
    path: str | None, script: str | None, as_json: bool, dry_run: bool, command: tuple[str, ...], **job: Any
) -> int:
    """Queue a job and print its id.

    \b
    Examples:
      dibs submit --cpu 4 --mem 8GiB --time 2h -- python train.py
      dibs submit --array 1-100 --max-running 10 -- ./trial --seed {}
      dibs submit --grid lr=1e-3,1e-4 --grid bs=32,64 -- ./train --lr {lr} --bs {bs}
      dibs submit --each-row samples.csv --shell -- 'align {reads} > {sample}.bam'
      dibs submit --after 12 -- ./report
      dibs submit --file jobs.toml
      dibs submit --sbatch train.sh --time 4h -- --epochs 10
    """
    if path and script is not None:
        raise InvalidError("give --sbatch or --file, not both")
    if path and command:
        raise InvalidError("give a command or --file, not both")
    if script is not None:
        check_stdin(job)
        return _submit_script(script, command, given(job), dry_run, as_json)
    if path:
        from dibs.client.readers import job_files

        workflow = job_files.workflow(path, given(job))
    else:
        workflow = _one_step(command, job)
    if dry_run:
        print_preview(workflow, as_json)
    else:
        _print_jobs(_send(connect(), workflow), as_json, as_steps=bool(path))
    return 0


def _print_jobs(jobs: SubmittedJobs, as_json: bool, as_steps: bool = False) -> None:
    if as_json:
        output.as_json(jobs.in_full() if as_steps else jobs[""])
        return
    for step, job_id in jobs.ids().items():
        output.say(f"{job_id}  {step}" if step and sys.stdout.isatty() else job_id)


def _submit_script(
    path: str, arguments: tuple[str, ...], flags: dict[str, Any], dry_run: bool, as_json: bool
) -> int:
    from dibs.integrations.sbatch import job

    batch = job.submission(path, arguments, flags, connection := connect())
    for note in batch.notes:
        output.note(f"note: {note}")
    if dry_run or "test-only" in batch.directives:
        from dibs.integrations.sbatch.dry_run import report

        (preview,) = print_preview(batch.workflow, as_json)
        for line in report(batch, preview):
            output.note(line)
        return 0
    _print_jobs(jobs := _send(connection, batch.workflow), as_json)
    return job.wait(connection, jobs[""]["id"]) if "wait" in batch.directives else 0


def _one_step(command: tuple[str, ...], job: dict[str, Any], **more: object) -> Json:
    if not command:
        raise InvalidError(
            "there is no command to run", "put it after --, as in: dibs submit -- python train.py"
        )
    check_stdin(job)
    return {"steps": {"": options.spec(command, given(job)) | more}, "environment": options.environment()}


def check_stdin(job: dict[str, Any]) -> None:
    if job["stdin"] == "-":
        raise InvalidError(
            "a job cannot read this command's standard input",
            "use dibs run, or save it to a file for --stdin",
        )


def _send(connection: Connection, workflow: Json) -> SubmittedJobs:
    answer = transfers.submit(connection, requests.submit_workflow(workflow))
    for note in answer["notes"]:
        output.note(f"note: {note}")
    return answer["jobs"]


def print_preview(workflow: Json, as_json: bool) -> list[PreviewJson]:
    import shlex

    previews = connect().call(requests.preview(workflow))
    if as_json:
        output.as_json(previews)
        return previews
    for preview in previews:
        if len(previews) > 1:
            output.say(f"# {preview['name']}")
        for command in preview["commands"]:
            output.say(shlex.join(command))
        sys.stdout.flush()
        if more := preview["tasks"] - len(preview["commands"]):
            output.note(f"... and {more:,} more")
        for note in preview["notes"]:
            output.note(f"note: {note}")
    return previews


@click.command(context_settings=_AFTER_OPTIONS)
@_job_options
def run(dry_run: bool, command: tuple[str, ...], **job: Any) -> int:
    """Queue a job, stream its output, and exit as it did.

    Ctrl-C cancels the job, and shows what it prints while it stops; a second Ctrl-C does not wait for that.
    The job is also cancelled if this command is killed or suspended for a minute. An array's output comes
    task after task. If dibs itself fails, the status is 125.

    With --tty, every key goes to the job, including Ctrl-C. Ctrl-] and then d detaches from it.

    \b
    Examples:
      dibs run --gpu 1 -- python train.py
      dibs run --tty -- python -m pdb train.py
      zcat big.gz | dibs run --stdin - -- sort
      dibs run --each-line hosts.txt -- ping -c1 {}
    """
    from dibs.cli.commands.jobs import logs
    from dibs.client.keepalive import keep_alive

    # Into a pipe, Python would print nothing until its buffer was full, and lose that if it was stopped.
    os.environ.setdefault("PYTHONUNBUFFERED", "1")
    if job["stdin"] == "-":
        job["stdin"] = _own_input(job["tty"])
    workflow = _one_step(command, job, keepalive=True)
    if dry_run:
        print_preview(workflow, as_json=False)
        return 0
    connection = connect()
    submitted = _send(connection, workflow)[""]
    job_id = submitted["id"]
    keep_alive(connection, submitted)
    interruption = _Interruption(connection, job_id)
    try:
        if submitted["why"] and sys.stderr.isatty():
            output.note(f"dibs: job {job_id} is {submitted['state']}: {submitted['why']}")
        if (submitted["nodes"] > 1 or submitted["each_worker"]) and sys.stderr.isatty():
            output.note(f"dibs: tasks are shown in turn; dibs logs -f --label {job_id} follows all now")
        try:
            if job["stdin"] == options.PIPE:
                threading.Thread(
                    target=_pass_input, args=(connection, job_id, interruption), daemon=True
                ).start()
            if not job["tty"]:
                logs.copy_output(connection.follow(requests.logs(job_id, "both", follow=True, attempt=1)))
            elif _relay_terminal(connection, job_id):
                return 0
        except OSError as error:  # The pipe's reader or the terminal has gone.
            if not (isinstance(error, BrokenPipeError) or interruption.number):
                raise
            discard_stdout()
            if not interruption.number:
                interruption.cancel(signal.SIGPIPE)
            for _ in connection.follow(requests.watch([job_id])):
                pass
        return _report_end(connection, job_id, job, interruption)
    except _Interrupted:
        if interruption.failure:
            raise interruption.failure from None
        discard_stdout()
        _mention_outputs(submitted)
        return 128 + interruption.number


def _own_input(tty: bool) -> int | None:
    """Returns the job's `stdin` for `--stdin -`. A job with `--tty` gets what is typed in any case."""
    if tty and not os.isatty(0):
        raise InvalidError("a terminal would change the bytes of --stdin -", "leave out --tty")
    return None if tty else options.PIPE


def _pass_input(connection: Connection, job_id: str, interruption: _Interruption) -> None:
    """Sends this process's standard input. If that fails, the job is cancelled and never sees its end."""
    from dibs.client.job_input import read_blocks, send_input

    try:
        send_input(connection, job_id, read_blocks(0), close=True)
    except DibsError as error:
        interruption.fail(error)
    except OSError as error:
        interruption.fail(DibsError(f"cannot read the standard input: {error.strerror}"))


def _relay_terminal(connection: Connection, job_id: str) -> bool:
    from dibs.cli.commands.interactive.terminal import TerminalRelay, note_detached

    if detached := TerminalRelay(connection, job_id).run():
        note_detached(job_id)
    return detached


def _report_end(
    connection: Connection, job_id: str, asked: dict[str, Any], interruption: _Interruption
) -> int:
    from dibs.cli.render import phrases

    interruption.job_has_ended = True
    if interruption.failure:
        raise interruption.failure
    ended = connection.call(requests.show(job_id))
    if ended["cached"]:
        source = f"job {ended['same_as']}" if ended["same_as"] else "earlier jobs"
        output.note(f"dibs: job {job_id} did not run; --cache reused the result of {source}")
    unexplained = ended["array"] or ended["reason"] != "exit" or ended["detail"]
    if ended["state"] != "succeeded" and unexplained and not interruption.number:
        output.note(f"dibs: {phrases.ending(ended)}")
    elif ended["state"] == "succeeded" and ended["detail"] and asked["log_file"]:
        output.note(f"dibs: job {job_id}: {ended['detail']}")
    _bring_back(connection, ended, asked)
    return 128 + interruption.number if interruption.number else exit_status(ended)


def _bring_back(connection: Connection, job: JobJson, asked: dict[str, Any]) -> None:
    if job["outputs"]:
        transfers.bring_back(
            connection, job["id"], "." if "{" in (asked["cwd"] or "") else unpack(job["cwd"])
        )


def _mention_outputs(job: JobJson) -> None:
    if job["outputs"]:
        with suppress(OSError):
            output.note(f"hint: dibs fetch {job['id']} brings back its outputs")


class _Interrupted(BaseException):
    pass


class _Interruption:
    """Handles Ctrl-C, SIGTERM and SIGHUP in `dibs run`.

    The first signal cancels the job, whose last output is still shown. The second ends the waiting.
    """

    def __init__(self, connection: Connection, job_id: str) -> None:
        self._connection, self._job_id = connection, job_id
        self._cancelled = threading.Event()
        self.number = 0
        self.failure: DibsError | None = None
        self.job_has_ended = False
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self._handle)

    def _handle(self, number: int, frame: object) -> None:
        if self.number or self.job_has_ended:
            if self.number and not self.failure:
                self._cancelled.wait(_CANCEL_S)
            self.number = self.number or number
            raise _Interrupted
        self.cancel(number)

    def fail(self, error: DibsError) -> None:
        """Cancels the job, and has the command end with this error."""
        if not (self.number or self.job_has_ended):
            self.failure = error
            self.cancel(signal.SIGTERM)

    def cancel(self, number: int) -> None:
        """Cancels the job from a thread, since the signal may have interrupted a request or a write."""
        self.number = number
        threading.Thread(target=self._cancel, daemon=True).start()

    def _cancel(self) -> None:
        with suppress(OSError):
            os.write(2, f"dibs: cancelling job {self._job_id}\n".encode())
        try:
            self._connection.call(requests.act("cancel", [self._job_id]))
        except DibsError as error:
            self.failure = error
        self._cancelled.set()
        if not self.failure and self.number in (signal.SIGTERM, signal.SIGHUP):
            # The signal's sender may be waiting for this process, and may have stopped reading its output.
            with suppress(DibsError):
                for _ in self._connection.follow(requests.watch([self._job_id])):
                    pass
            time.sleep(_LAST_OUTPUT_S)
        if self.failure or not (self.job_has_ended or self.number in (signal.SIGINT, signal.SIGPIPE)):
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


def exit_status(job: JobJson) -> int:
    if job["state"] == "succeeded":
        return 0
    # A command that was stopped may still exit with 0, which must not pass for success.
    return job["exit_code"] or (124 if job["reason"] == "timeout" else 125)
