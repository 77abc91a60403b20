"""What `dibs` and the Slurm commands both do as programs: how they start, print, ask and exit."""

import gc
import os
import sys
import warnings
from collections.abc import Callable
from importlib import import_module
from typing import TextIO

from dibs.model.text.escaping import printable


def run_and_exit(run: Callable[[], int | None], note: Callable[[str], None], connects: bool = True) -> None:
    """Runs a command as the whole of this process. `note` prints its warnings."""
    # A connection would take the number of a closed stream, and be read as input or be sent the output.
    if sys.stdin is None:
        os.open(os.devnull, os.O_WRONLY)
    sys.stdout = sys.stdout or open(os.open(os.devnull, os.O_RDONLY), "w")  # noqa: SIM115
    sys.stderr = sys.stderr or open(os.devnull, "w")  # noqa: SIM115
    # A warning, such as the encoding that a file was read in, is shown without its place in the source.
    warnings.simplefilter("default", UnicodeWarning)
    warnings.showwarning = lambda message, *where, **more: note(f"note: {message}")
    if connects:
        _import_http_without_https()
    status = run()
    gc.freeze()  # Otherwise Python would search everything imported for garbage before it exits.
    sys.exit(status)


def _import_http_without_https() -> None:
    """Imports `http.client` without `ssl`, which would take a tenth of a command's time.

    `http.client` needs `ssl` only for its HTTPSConnection, and does without if the import fails. dibs never
    uses that class: it imports `ssl` and wraps the socket itself, and only for a site that has TLS.
    """
    if "ssl" not in sys.modules:
        sys.modules["ssl"] = None  # type: ignore[assignment]
        import_module("http.client")
        del sys.modules["ssl"]


def write_line(stream: TextIO, text: str) -> None:
    """Prints text on one line, with escapes for control characters and for what the encoding lacks."""
    encoding = stream.encoding or "utf-8"
    print(printable(text).encode(encoding, "backslashreplace").decode(encoding), file=stream)


def discard_stdout() -> None:
    """Discards a closed or full stdout, which Python would try to flush at exit, and then print an error."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def trusts(account: str) -> bool:
    """Asks someone at a terminal whether to use the site that another account runs on this machine."""
    if not (os.isatty(0) and os.isatty(2)):
        return True
    import click

    question = f"{account} runs a dibs site on this machine. Send it your jobs, with their environment?"
    try:
        return click.confirm(printable(question), default=True, err=True)
    except click.Abort:
        raise KeyboardInterrupt from None
