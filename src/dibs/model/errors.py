"""Every error that a user can meet, with its exit status and its HTTP status."""

from collections.abc import Iterable


class DibsError(Exception):
    """The base of all dibs errors. `message` names the cause and `hint` the way out."""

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
    """The job or task does not exist."""

    code = "not-found"
    http_status = 404


class ChangedError(InvalidError):
    """Someone has changed a record since the caller read it, so the caller's own change was not stored."""

    code = "changed"
    http_status = 409


class BusyError(DibsError):
    """The request is valid, but there is no free capacity for it at present."""

    code = "busy"
    http_status = 409


class JobEndingError(BusyError):
    """A tunnel led into an attempt that has ended, though the server may not know that yet."""

    code = "job-ending"


class NotAllowedError(DibsError):
    """The caller does not have permission."""

    code = "not-allowed"
    exit_status = 3
    http_status = 403


class UnreachableError(DibsError):
    """The server did not answer."""

    code = "unreachable"
    exit_status = 3
    http_status = 503


class StoreError(DibsError):
    """The database could not be read or written."""

    code = "store"
    http_status = 507


class DiskFullError(StoreError):
    """The disk that holds the database has no space left."""

    def __init__(self, message: str, hint: str | None = None) -> None:
        super().__init__(
            message, hint or "free some space on the disk that holds DIBS_HOME, as dibs prune does"
        )


class StoreAwayError(StoreError, UnreachableError):
    """The database cannot be reached. A client treats that as an outage, and tries again."""

    code, exit_status, http_status = (
        UnreachableError.code,
        UnreachableError.exit_status,
        UnreachableError.http_status,
    )

    def repeated(self) -> "StoreAwayError":
        """Returns the error for a later request, which the same outage keeps from being tried."""
        return StoreAwayError(
            self.message, "running jobs go on, and the site resumes once its database is back"
        )


class WaitTimeoutError(DibsError, TimeoutError):
    """The caller's timeout ran out. The job keeps running."""

    code = "timeout"
    exit_status = 124
    http_status = 408


class LeaseLostError(DibsError):
    """A lease ended while it was being held."""

    code = "lease-lost"


class CallError(DibsError):
    """A function call failed without raising an exception of its own, as when its process was killed."""

    code = "call"
    reason: str | None = None
    """The reason for the failure, as `dibs show` prints it."""


_SENT = (
    InvalidError,
    NotFoundError,
    ChangedError,
    BusyError,
    JobEndingError,
    NotAllowedError,
    UnreachableError,
    StoreError,
)


def to_json(error: DibsError) -> dict[str, str | None]:
    return {"code": error.code, "message": error.message, "hint": error.hint}


def from_json(fields: dict[str, str]) -> DibsError:
    kind = next((kind for kind in _SENT if kind.code == fields.get("code")), DibsError)
    return kind(fields.get("message", "the server gave no reason"), fields.get("hint"))


def unexpected(error: BaseException) -> str:
    """Describes an unforeseen error briefly, as the cause of an attempt's failure. The log has the rest."""
    return f"dibs met an unexpected error, {ascii(error)[:500]}; see its log"


class error_context:  # A generator would cost three times as much, in each step of a job file.
    """Prefixes an InvalidError raised inside the block with the place in the input, as in `mem: ...`."""

    __slots__ = ("_place",)

    def __init__(self, place: str) -> None:
        self._place = place

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error and self._place and isinstance(error, InvalidError):
            raise type(error)(f"{self._place}: {error.message}", error.hint) from None


def nearest(word: str, known: Iterable[str]) -> str | None:
    """Returns a "did you mean" hint with the known word nearest to a misspelt one, or None."""
    import difflib

    lowered = {one.lower(): one for one in known}
    close = difflib.get_close_matches(word[:100].lower(), lowered, n=1, cutoff=0.5)
    return f"did you mean {lowered[close[0]]!r}?" if close else None


def check_keys(given: Iterable[str], known: Iterable[str]) -> None:
    known = tuple(known)
    for key in given:
        if key not in known:
            raise InvalidError(f"unknown key {key[:100]!r}", nearest(key, known))
