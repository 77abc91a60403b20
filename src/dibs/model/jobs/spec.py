"""Defines what a client submits. Each field of `JobSpec` has an entry in `dibs.model.jobs.options`.

Values are as users write them, such as `"4GiB"`, and text is packed by `dibs.model.text.escaping`.
"""

from collections.abc import Sequence
from typing import Annotated

from msgspec import Meta, Struct, field

from dibs.model.resources import Needs
from dibs.model.text.units import Quantity

TerminalSize = Annotated[int, Meta(ge=0, le=65535)]


class JobSpec(Needs, kw_only=True):
    """A job. The fields follow the options of `dibs submit`, but lists and sheets come already read."""

    command: list[str]
    launcher: list[str] = field(default_factory=list)
    """A program that is run in the command's place, with the command as its last arguments."""
    folder: str = "/"
    """The submitter's folder. The job runs here unless it has a `cwd`, and relative paths start here."""
    cwd: str | None = None
    name: str | None = None
    shell: bool = False
    stdin: str | None = None
    stdin_pipe: bool = False
    """Give the job a pipe as its standard input, which `POST /jobs/{id}/stdin` writes to."""
    log_file: str | None = None
    env: dict[str, str] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)
    """The submitter's environment. `env` is laid over it, and the digest of `key` leaves it out."""
    copy_of: str | None = None
    """A job or task of the same user, whose inherited environment this job gets if it is sent with none."""
    clean_env: bool = False
    umask: int = 0o022
    key: str | None = None
    webhook: str | None = None
    """A URL to which the server posts whenever the job ends."""
    notify: str | None = None
    notify_email: str | None = None

    time: Quantity | None = None
    grace: Quantity | None = None
    signal: str | None = None
    queue_timeout: Quantity | None = None
    priority: Quantity | None = None
    group: str | None = None
    preemptible: bool = False
    pausable: bool = False
    retries: Quantity | None = None
    lost_retries: Quantity | None = None
    requeue_on: str | int | None = None
    mem_up_to: Quantity | None = None
    wait_for_worker: bool = False
    hold: bool = False
    at: str | None = None
    deadline: str | None = None
    lease: str | None = None
    booking: str | None = None
    site: str | None = None
    """Chooses a site of a multi-site booking, or says where a step of a booked workflow may go."""
    service: bool = False
    cron: str | None = None
    timezone: str | None = None

    array: Quantity | None = None
    each_line: list[str] | None = None
    each_row: list[Sequence[str]] | None = None
    """The first row names the columns."""
    grid: dict[str, list[str]] = field(default_factory=dict)
    """The values of each name. There is a task for every combination, and the last name varies fastest."""
    max_running: Quantity | None = None
    each_worker: bool = False
    nodes: Quantity | None = None

    kind: str | None = None
    prepare: str | None = None
    prepare_cpu: Quantity | None = None
    prepare_mem: Quantity | None = None
    prepare_resource: dict[str, Quantity] = field(default_factory=dict)
    input: list[str] = field(default_factory=list)
    input_tree: str | None = None
    """The digest of a tree, sent beforehand, that holds the inputs of all the job's tasks."""
    snapshot: bool = False
    snapshot_tree: str | None = None
    subfolder: str = ""
    """Where `folder` lies inside the snapshot."""
    output: list[str] = field(default_factory=list)
    cache: bool = False
    image: str | None = None
    image_id: str | None = None
    entrypoint: str | None = None
    """Replaces the image's own entrypoint. If this is empty, the command runs by itself."""

    keepalive: Quantity | bool = False
    """Cancel the job if its client is silent for this long. True stands for the site's client timeout."""
    terminal: tuple[TerminalSize, TerminalSize] | None = None
    """Run the job on a terminal with this many rows and columns. All its output counts as stdout."""

    after: list[str] = field(default_factory=list)
    after_any: list[str] = field(default_factory=list)
    after_each: list[str] = field(default_factory=list)
    after_failure: list[str] = field(default_factory=list)


class ProcessOptions(Struct, kw_only=True):
    """The place to declare the parsed value of an option that only a task's keeper acts on.

    The stored `Program`, the `Start` message and a peer's `RemoteAttempt` inherit these fields, and the table
    of options has them copied from each to the next. A field needs a default, which is never sent or stored.
    `umask` travels the same way, but is declared in those three structs, since it has no default.
    """

    log_file: str | None = None
    """The user's own file for the output. A `Start` has its placeholders filled."""
    stdin_pipe: bool = False


class Workflow(Struct, forbid_unknown_fields=True):
    """Jobs that are accepted all or none. A step's dependencies may name other steps."""

    steps: dict[str, JobSpec]
    environment: dict[str, str] = field(default_factory=dict)
    """The environment of the steps that have none of their own."""
