"""Finds the attempt to which a process belongs, such as a process that a GPU's driver lists.

A keeper is a subreaper, so every process of its attempt descends from it, whatever the process does. The
exception is a Docker container, whose processes descend from the container's first process instead. Keepers
and those first processes are the *roots*, which `Pool.process_roots` lists.
"""

from collections.abc import Iterable, Mapping

from dibs.model.records import AttemptKey
from dibs.system.home import account_name
from dibs.worker.machine import linux

Roots = Mapping[int, AttemptKey | None]
"""The attempt of each root, by process id. An idle keeper, which may have an interpreter, has None."""


def attempts_of(pids: Iterable[int], roots: Roots) -> dict[int, AttemptKey | None]:
    """Returns the attempt of each process that is dibs's own. The other processes are left out."""
    found = {}
    for pid in pids:
        ancestor = pid
        while ancestor and ancestor not in roots:
            ancestor = linux.parent(ancestor)
        if ancestor:
            found[pid] = roots[ancestor]
    return found


def checked_root(pid: int, user: str | None) -> int | None:
    """Returns a root that a keeper has named. An attached `user` can name only a process of their own."""
    uid = linux.real_uid(pid)
    return pid if uid is not None and user in (None, account_name(uid)) else None
