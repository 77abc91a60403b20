"""Defines what a job runs, which is the part of a job that the scheduler never sees."""

import csv
import io
import posixpath
from collections.abc import Sequence
from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace

from dibs.model import file_trees
from dibs.model.jobs import grids, placeholders
from dibs.model.jobs.ids import Ranges
from dibs.model.jobs.spec import ProcessOptions
from dibs.model.limits import NAME_CHARS
from dibs.model.monitoring.trace_context import Trace
from dibs.model.protocol.worker_messages import Files
from dibs.model.text.escaping import printable, unpack

LOCALISED = ("HOME", "USER", "LOGNAME", "TMPDIR", "PATH", "XDG_RUNTIME_DIR")
"""Variables that mean something else on another machine."""

Item = str | Sequence[str]
"""A line of a list, or the cells of a row."""


class BuildAction(Struct, frozen=True, omit_defaults=True):
    """What the server needs to know of a build's action to answer for it, even after a restart."""

    digest: str
    size: int
    folders: Sequence[str] | None = None
    """The outputs that must be folders, if the client says which outputs are folders and which are files."""
    folder_blobs: bool = False
    """Whether the client wants a blob for each output folder, besides the one that has them all."""


class Program(ProcessOptions, frozen=True, omit_defaults=True):  # type: ignore[misc]
    """A job's command, folder and files as they are stored, with methods that fill in one task's values."""

    command: list[str]
    folder: str
    """The submitter's folder. Relative paths start here."""
    umask: int
    launcher: Sequence[str] = ()
    """Words that go before the command. They have no placeholders, and are not shown."""
    cwd: str = ""
    shell: bool = False
    stdin: str | None = None
    warning: tuple[str, int] | None = None
    array: Ranges | None = None
    has_items: bool = False
    columns: Sequence[str] = ()
    literal: bool = False
    """The job's tasks are ranks or workers, so its command has no placeholders."""
    admin: bool = False
    local: bool = False
    """The job was submitted on the server's own machine."""
    own_variables: tuple[str, ...] = ()
    """Those of `LOCALISED` and `THREAD_VARIABLES` that were set with `--env`, which a worker leaves alone."""
    terminal: tuple[int, int] | None = None
    nodes: bool = False
    """The job was given `--nodes`, even if it was `--nodes 1`."""
    files: Files | None = None
    """The job's files, with their placeholders not yet filled."""
    variables: dict[str, str] = field(default_factory=dict)
    """Variables that override all others: the submitter's trace, or a peer's job's ids and item there."""
    trace: Trace | None = None
    passed_from: Sequence[tuple[int, bool]] = ()
    """The jobs whose outputs this job is given, each with whether they are passed task by task."""
    calls: bool = False
    """The job's tasks are function calls, and its command is their interpreter."""
    limits: str = ""
    """The submitter's niceness and soft limits."""
    grid: dict[str, list[str]] = field(default_factory=dict)
    task_env: dict[str, str] = field(default_factory=dict)
    """The variables of `--env` that have placeholders, which are not yet filled."""
    named_tasks: bool = False
    """The job's `--name` has placeholders. No other name is filled, since other users see names."""
    first_serial: int | None = None
    """The serial number of the first task, if the job is a batch script's array. See `batch_runtime`."""
    action: BuildAction | None = None
    options: dict[str, Any] | None = None
    """The fields of the job's spec that are stored nowhere else as they were given, for `dibs rerun`.

    Under `env` are only the names of the variables. Version 0.1.0 stored no options.
    """

    def serial(self, position: int) -> int | None:
        return self.first_serial and self.first_serial + position

    def values(self, index: int, item: Item | None) -> placeholders.Values | None:
        """Returns what the placeholders of one task stand for. A plain job has no placeholders."""
        if self.array is None or self.literal:
            return None
        if self.grid:
            chosen = grids.combination(self.grid, index)
            return chosen | {"": " ".join(f"{name}={value}" for name, value in chosen.items())}
        if item is None or isinstance(item, str):
            return {"": str(index) if item is None else item}
        line = io.StringIO()
        csv.writer(line).writerow(item)
        return dict(zip(self.columns, item, strict=True)) | {"": line.getvalue().removesuffix("\r\n")}

    def argv(self, values: placeholders.Values | None) -> list[str]:
        if self.shell:
            script = " ".join(self.command)
            return ["/bin/sh", "-c", placeholders.fill_script(script, values) if values else script]
        return [placeholders.fill(word, values) for word in self.command] if values else self.command

    def task_variables(self, values: placeholders.Values | None) -> dict[str, str]:
        if not (values and self.task_env):
            return {}
        return {name: placeholders.fill_variable(text, values) for name, text in self.task_env.items()}

    def task_name(self, job_name: str, values: placeholders.Values | None) -> str:
        """Returns the job's name with one task's values."""
        if not (values and self.named_tasks):
            return job_name
        return printable(unpack(placeholders.fill(job_name, values)))[:NAME_CHARS]

    def task_files(self, values: placeholders.Values | None, passed: Sequence[str]) -> Files | None:
        """Returns one task's files. Raises InvalidError if an item makes a path lead outside the folder."""
        if (files := self.files) is None:
            return None

        def filled(text: str) -> str:
            return placeholders.fill(text, values) if values else text

        return replace(
            files,
            input_paths=[file_trees.place(filled(path), self.folder) for path in files.input_paths],
            outputs=[
                file_trees.place_output(filled(path), self.path(self.cwd, values)) for path in files.outputs
            ],
            prepare=placeholders.fill_script(files.prepare, values)
            if files.prepare and values
            else files.prepare,
            passed=passed,
        )

    def task_stdin(self, values: placeholders.Values | None) -> str | None:
        if self.stdin and self.files and self.stdin in self.files.input_paths:
            return file_trees.place(
                placeholders.fill(self.stdin, values) if values else self.stdin, self.folder
            )
        return self.stdin and self.path(self.stdin, values)

    def path(self, path: str, values: placeholders.Values | None) -> str:
        if not path:
            return self.folder
        return posixpath.join(self.folder, placeholders.fill(path, values) if values else path)
