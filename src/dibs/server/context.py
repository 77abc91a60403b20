"""What the routes work with."""

from collections.abc import Callable
from dataclasses import dataclass

from dibs.model.home import Home
from dibs.server.sessions import Sessions
from dibs.server.site import Caller, Site


@dataclass(frozen=True)
class Context:
    name: str
    home: Home
    site: Site
    sessions: Sessions
    caller: Caller
    """Only its owner can open the socket, so every request is theirs, and they are the site's admin."""
    started_at: int
    stop: Callable[[], None]
