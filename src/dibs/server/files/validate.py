"""Checks a job's options for files, `--prepare`, `--cache` and containers."""

import posixpath
import re
from collections.abc import Sequence

from dibs.model import file_trees, limits
from dibs.model.errors import InvalidError, error_context
from dibs.model.jobs import options, placeholders
from dibs.model.jobs.ids import Indices
from dibs.model.jobs.program import Item, Program
from dibs.model.jobs.spec import JobSpec
from dibs.model.protocol.worker_messages import IMAGE_FILE, Files
from dibs.model.text.escaping import check_packed, quote_short

_NEVER_REUSED = [option for option in options.IN_SPEC if not option.rules.with_cache]


def files(spec: JobSpec) -> Files | None:
    private = bool(spec.input or spec.snapshot or spec.cache)
    if spec.entrypoint is not None and spec.image is None:
        raise InvalidError("--entrypoint goes with --image")
    if not (private or spec.output or spec.prepare is not None or spec.image is not None):
        return None
    if private and spec.cwd:
        raise InvalidError(
            "--cwd cannot go with --input, --snapshot or --cache, which give the job a private folder"
        )
    if spec.prepare is not None and not 0 < len(spec.prepare.strip()) <= limits.COMMAND_BYTES:
        raise InvalidError(f"--prepare: the command must have 1 to {limits.COMMAND_BYTES:,} characters")
    if len(spec.input) + len(spec.output) > limits.PATHS:
        raise InvalidError(f"more than {limits.PATHS:,} inputs and outputs", "name a folder instead")
    check_packed("\n".join([*spec.input, *spec.output, spec.prepare or "", spec.subfolder]))
    for digest in filter(None, (spec.input_tree, spec.snapshot_tree)):
        file_trees.check_digest(digest)
    if spec.cache:
        options.refuse(spec, _NEVER_REUSED, "and --cache cannot be used together")
    _check_image(spec)
    return Files(
        private=private,
        subfolder=file_trees.relative(spec.subfolder) if spec.subfolder not in ("", ".") else "",
        snapshot=spec.snapshot_tree,
        inputs=spec.input_tree,
        input_paths=list(dict.fromkeys([*spec.input, *([spec.stdin] if private and spec.stdin else [])])),
        prepare=spec.prepare,
        outputs=spec.output,
        image=_image(spec),
        image_id=spec.image_id,
        entrypoint=spec.entrypoint,
    )


def _image(spec: JobSpec) -> str | None:
    """Returns the image's name or path. An image file stays where it is, unless it is also an input."""
    if spec.image and spec.image.endswith(IMAGE_FILE):
        sent = spec.image in spec.input
        return file_trees.place(spec.image, spec.folder) if sent else posixpath.join(spec.folder, spec.image)
    return spec.image


def _check_image(spec: JobSpec) -> None:
    for name, text in (("image", spec.image or ""), ("entrypoint", spec.entrypoint or "")):
        with error_context(options.flag(name)):
            check_packed(text)
            if len(text) > limits.PATH_CHARS:
                raise InvalidError(f"the value has more than {limits.PATH_CHARS:,} characters")
    if spec.image is not None and spec.image.endswith(IMAGE_FILE):
        if "://" in spec.image:
            raise InvalidError(
                f"--image: {quote_short(spec.image)} is not a file", "get it with apptainer pull"
            )
    elif spec.image is not None and not re.fullmatch(r"[A-Za-z0-9][\w./:@-]{0,510}", spec.image, re.ASCII):
        raise InvalidError(
            f"--image: {quote_short(spec.image)} is not a reference",
            "write docker.io/library/python:3.12, or FILE.sif",
        )
    if spec.image_id is not None:
        file_trees.check_digest(spec.image_id)
    if spec.cache and spec.image and not (spec.image_id or "@sha256:" in spec.image):
        raise InvalidError(
            f"--cache needs to know which image {spec.image} is",
            "pull it on this machine, or write IMAGE@sha256:...",
        )


def check_paths(program: Program, items: Sequence[Item]) -> None:
    """Checks that no path leads outside the job's folder.

    An item can make a path do that, so every task of a list, sheet or grid is checked. An index
    cannot.
    """
    if program.files is None:
        return
    paths = (*program.files.input_paths, *program.files.outputs)
    varying = bool(items or program.grid) and any("{}" in path or placeholders.names(path) for path in paths)
    indices = Indices(program.array or [(0, 1, 1)])
    for position in range(len(indices) if varying else 1):
        with error_context(f"task {indices[position]}" if varying else ""):
            program.task_files(program.values(indices[position], items[position] if items else None), ())


def checkpoint_note(name: str, program: Program) -> str | None:
    """Warns of a job that will be requeued, if nothing that it saves in its folder would be kept."""
    if program.files and program.files.private and not program.files.outputs:
        return (
            f"{name} starts each attempt in a new private folder, so a checkpoint in that folder is lost; "
            "a checkpoint that --output names is carried over"
        )
    return None
