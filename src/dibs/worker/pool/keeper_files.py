"""Starts a keeper process, and maintains the files from which a worker learns about its keepers."""

import os
import secrets
import sys
from contextlib import suppress

from msgspec import DecodeError

from dibs.link.frames import Reader, frame
from dibs.model.records import AttemptKey
from dibs.system.home import Home, open_private, read_saved
from dibs.worker.machine import linux

KINDS = ("sock", "given", "journal")


def spawn(home: Home, keeper_id: str, listener: int, journal: int, logs: int | None = None) -> int:
    argv = [sys.executable, "-P", "-m", "dibs.worker.keeper", home.path, keeper_id]
    actions = [(os.POSIX_SPAWN_DUP2, listener, 0), (os.POSIX_SPAWN_DUP2, journal, 1)]
    if logs is not None:
        argv.append("attached")
        actions.append((os.POSIX_SPAWN_DUP2, logs, 3))
    # A job's text is UTF-8, whatever the locale of the command that started the worker.
    environment = os.environ | {"PYTHONUTF8": "1"}
    return os.posix_spawn(argv[0], argv, environment, file_actions=actions, setsigmask=())


def incarnation(home: Home) -> tuple[str, bool]:
    """Returns the worker's incarnation, and whether it is new.

    An incarnation is a name that lasts for as long as the journals can be trusted to be complete. A reboot
    ends it.
    """
    with suppress(FileNotFoundError), open(f"{home.keepers}/incarnation", errors="replace") as file:
        if (name := file.read()).startswith(linux.boot_id()):
            return name, False
    return new_incarnation(home), True


def new_incarnation(home: Home) -> str:
    name = f"{linux.boot_id()}/{secrets.token_hex(8)}"
    with suppress(OSError), open(f"{home.keepers}/incarnation", "w", opener=open_private) as file:
        file.write(name)
    return name


def note_given(home: Home, keeper_id: str, user: str, key: AttemptKey) -> None:
    """Records that an attached user's keeper was given an attempt.

    That user can write anything in the keeper's journal, so only records of these attempts are believed.
    """
    with open(home.keeper_file(keeper_id, "given"), "ab", opener=open_private) as file:
        file.write(frame((user, key)))


def given(home: Home, keeper_id: str) -> tuple[str | None, set[AttemptKey]]:
    """Returns the user of an attached keeper and the attempts that it was given. Other keepers have none."""
    entries: list[tuple[str, AttemptKey]] = []
    with suppress(DecodeError):
        reader = Reader[tuple[str, AttemptKey]](tuple[str, AttemptKey])
        entries += reader.feed(read_saved(home.keeper_file(keeper_id, "given")) or b"")
    return entries[0][0] if entries else None, {key for _, key in entries}
