"""The identity of the user who made a request."""

from msgspec import Struct


class Principal(Struct, frozen=True):
    user: str
    admin: bool
    local: bool = False
    """The request came through the Unix socket in the home, and so from the server's own machine."""
    only_job: int | None = None
    """The caller is a batch script that may act on its own job, and on no other of its user's."""
    root_job: bool = False
    """The caller is a batch script that may run as root, as then may the jobs that it submits."""

    def reaches(self, job: int) -> bool:
        return self.only_job in (None, job)
