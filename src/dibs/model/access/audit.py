"""The entries of the audit log, which records who changed what. `dibs events` shows them."""

from msgspec import Struct


class AuditEntry(Struct, frozen=True):
    """One change to the site."""

    at: int
    actor: str | None
    """The user who made the change, or None if dibs made it by itself."""
    action: str
    """The kind of the subject and a verb, such as `job.cancel`."""
    subject: str
    """The id or name of what was changed. It is empty for a change to the whole site."""
    owner: str | None = None
    """The user whose job, claim, quota or token was changed. That user may see the entry too."""
    detail: str = ""
    reason: str | None = None
    """The reason that the actor gave."""


class AuditFilter(Struct, frozen=True):
    """The conditions that entries must all meet. One that is None or empty lets every entry through."""

    user: str | None = None
    """This user must be the entry's actor or its owner."""
    actor: str | None = None
    subject: str | None = None
    actions: tuple[str, ...] = ()
    """The entry's action, its noun or its verb must be one of these."""
    since: int | None = None
    until: int | None = None
