"""The identity of the user who made a request."""

from msgspec import Struct


class Principal(Struct, frozen=True):
    user: str
    admin: bool
    local: bool = False
    """The request came through the Unix socket in the home, and so from the server's own machine."""
