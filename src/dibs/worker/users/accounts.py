"""Looks up the machine's Unix accounts, and lets a keeper that runs as root act as one of them."""

import os
import pwd
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple


class Account(NamedTuple):
    name: str
    uid: int
    gid: int
    home: str
    groups: tuple[int, ...] = ()


def named(name: str) -> Account | None:
    try:
        entry = pwd.getpwnam(name)
    except (KeyError, ValueError):
        return None
    groups = tuple(os.getgrouplist(entry.pw_name, entry.pw_gid))
    return Account(entry.pw_name, entry.pw_uid, entry.pw_gid, entry.pw_dir, groups)


def own() -> Account | None:
    try:
        entry = pwd.getpwuid(os.getuid())
    except KeyError:
        return None
    return Account(entry.pw_name, entry.pw_uid, entry.pw_gid, entry.pw_dir)


def acting_as(account: Account | None) -> AbstractContextManager[None]:
    """Returns a context in which files are opened with only the account's permissions.

    The real ids do not change, so the account cannot signal the keeper meanwhile.
    """
    return _acting_as(account) if account else nullcontext()


def current() -> Account:
    """Returns this process's account with its present groups, even if the machine does not list it."""
    uid, gid = os.getuid(), os.getgid()
    return (own() or Account(str(uid), uid, gid, "/tmp"))._replace(gid=gid, groups=tuple(os.getgroups()))


@contextmanager
def _acting_as(account: Account) -> Iterator[None]:
    groups, gid = os.getgroups(), os.getegid()
    try:
        os.setgroups(account.groups)
        os.setegid(account.gid)
        os.seteuid(account.uid)
        yield
    finally:
        os.seteuid(0)
        os.setegid(gid)
        os.setgroups(groups)


def become(account: Account) -> None:
    """Switches this process to the account permanently."""
    os.setgroups(account.groups)
    os.setgid(account.gid)
    os.setuid(account.uid)
