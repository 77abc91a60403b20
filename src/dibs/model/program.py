"""What a job runs: the part of it that the core never sees."""

import csv
import io
import posixpath
from collections.abc import Sequence

from msgspec import Struct

from dibs.model import template
from dibs.model.indices import Ranges

LOCALISED = ("HOME", "USER", "LOGNAME", "TMPDIR", "PATH", "XDG_RUNTIME_DIR")
"""Variables that mean something else on another machine."""

Item = str | list[str]
"""A line of a list, or the cells of a row."""


class Program(Struct, frozen=True, omit_defaults=True):
    command: list[str]
    folder: str
    """The submitter's. Relative paths start here."""
    umask: int
    cwd: str = ""
    shell: bool = False
    stdin: str | None = None
    warning: tuple[str, int] | None = None
    array: Ranges | None = None
    has_items: bool = False
    columns: Sequence[str] = ()
    literal: bool = False
    """Its tasks are ranks or workers, and so it has no placeholders."""
    admin: bool = False
    local: bool = False
    """It was submitted on the server's own machine."""
    own_variables: tuple[str, ...] = ()
    """Those that a worker would otherwise supply, but that the submitter set on purpose."""
    terminal: tuple[int, int] | None = None

    def values(self, index: int, item: Item | None) -> template.Values | None:
        """What the placeholders of one task stand for. A plain job has no placeholders."""
        if self.array is None or self.literal:
            return None
        if not isinstance(item, list):
            return {"": str(index) if item is None else item}
        line = io.StringIO()
        csv.writer(line).writerow(item)
        return dict(zip(self.columns, item, strict=True)) | {"": line.getvalue().removesuffix("\r\n")}

    def argv(self, values: template.Values | None) -> list[str]:
        if self.shell:
            script = " ".join(self.command)
            return ["/bin/sh", "-c", template.fill_script(script, values) if values else script]
        return [template.fill(word, values) for word in self.command] if values else self.command

    def path(self, path: str, values: template.Values | None) -> str:
        if not path:
            return self.folder
        return posixpath.join(self.folder, template.fill(path, values) if values else path)
