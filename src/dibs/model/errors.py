"""Every error that a user can meet, with its exit status and its HTTP status."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class DibsError(Exception):
    """Something that dibs could not do. `message` names the cause and `hint` the way out."""

    code = "failed"
    exit_status = 1
    http_status = 500

    def __init__(self, message: str, hint: str | None = None) -> None:
        super().__init__(message, hint)
        self.message = message
        self.hint = hint

    def __str__(self) -> str:
        return f"{self.message} ({self.hint})" if self.hint else self.message


class InvalidError(DibsError):
    """The input is wrong, and nothing was stored."""

    code = "invalid"
    exit_status = 2
    http_status = 400


class NotFoundError(InvalidError):
    """No such job or task."""

    code = "not-found"
    http_status = 404


class BusyError(DibsError):
    """The request is sound, but there is no room for it now."""

    code = "busy"
    http_status = 409


class NotAllowedError(DibsError):
    """The caller lacks the right."""

    code = "not-allowed"
    exit_status = 3
    http_status = 403


class UnreachableError(DibsError):
    """The server did not answer."""

    code = "unreachable"
    exit_status = 3
    http_status = 503


class StoreError(DibsError):
    """The record could not be read or written."""

    code = "store"
    http_status = 507


class DiskFullError(StoreError):
    """The record's disk has no space left."""

    def __init__(self, message: str, hint: str | None = None) -> None:
        super().__init__(
            message, hint or "free some space on the disk that holds DIBS_HOME, as dibs prune does"
        )


class StoreAwayError(StoreError, UnreachableError):
    """The database cannot be reached. To a client that is an outage, and worth trying again."""

    code, exit_status, http_status = (
        UnreachableError.code,
        UnreachableError.exit_status,
        UnreachableError.http_status,
    )


class WaitTimeoutError(DibsError, TimeoutError):
    """The caller's timeout ran out. The job goes on."""

    code = "timeout"
    exit_status = 124
    http_status = 408


class LeaseLostError(DibsError):
    """A lease ended while it was being held."""

    code = "lease-lost"


class CallError(DibsError):
    """A call of a function failed, and has no exception of its own to show for it."""

    code = "call"
    reason: str | None = None
    """As in `dibs show`."""


_SENT = (InvalidError, NotFoundError, BusyError, NotAllowedError, UnreachableError, StoreError)


def to_json(error: DibsError) -> dict[str, str | None]:
    return {"code": error.code, "message": error.message, "hint": error.hint}


def from_json(fields: dict[str, str]) -> DibsError:
    kind = next((kind for kind in _SENT if kind.code == fields.get("code")), DibsError)
    return kind(fields.get("message", "the server gave no reason"), fields.get("hint"))


def unexpected(error: BaseException) -> str:
    """The cause that an attempt is given for an error that nothing had foreseen. The log has the rest."""
    return f"dibs met an unexpected error, {ascii(error)[:500]}; see its log"


@contextmanager
def error_context(place: str) -> Iterator[None]:
    """Says where in the input an error raised inside the block lies."""
    try:
        yield
    except InvalidError as error:
        if not place:
            raise
        raise type(error)(f"{place}: {error.message}", error.hint) from None


def nearest(word: str, known: Iterable[str]) -> str | None:
    """A hint that names the known word most like a misspelt one."""
    import difflib

    lowered = {one.lower(): one for one in known}
    close = difflib.get_close_matches(word[:100].lower(), lowered, n=1, cutoff=0.5)
    return f"did you mean {lowered[close[0]]!r}?" if close else None


def check_keys(given: Iterable[str], known: Iterable[str]) -> None:
    known = tuple(known)
    for key in given:
        if key not in known:
            raise InvalidError(f"unknown key {key[:100]!r}", nearest(key, known))
