"""Pickles a connection so that any release of dibs can load it.

A client or a job may be passed to a function call, and the Python that runs the call may have an older dibs,
whose modules have other names. The pickle therefore names only the public class. In effect it says
`Client(home, token=token)._connection`, and it leaves the open sockets behind.
"""

from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from dibs.client.http.local_site import LocalSite
from dibs.system.home import Home

if TYPE_CHECKING:
    from dibs.client.http.leader_discovery import Remote


class _MadeOnLoad:
    """Unpickles as the result of calling `make`."""

    def __init__(self, make: Callable[[], object]) -> None:
        self._make = make

    def __reduce__(self) -> tuple[Any, ...]:
        return self._make, ()


def reduce_connection(
    client_class: Callable[..., object],
    home: Home,
    remote: "Remote | LocalSite | None",
    state: dict[str, object],
) -> tuple[Any, ...]:
    """Returns the value for `__reduce__`. Loading sets the attributes in `state` on the new connection."""
    token = None  # The home itself names a local site.
    if remote and not isinstance(remote, LocalSite):
        token = remote.ticket._replace(addresses=tuple(remote.addresses)).token()
    client = _MadeOnLoad(partial(client_class, home.path, token=token))
    return attrgetter("_connection"), (client,), state
