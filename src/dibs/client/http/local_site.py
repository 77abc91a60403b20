"""Reaches a site that another account runs on this machine with `--local-users`, which needs no token.

No token vouches for such a site, and a job's environment is sent to it. So the first use names the account
that runs the site and saves its uid, and every later connection is checked against that uid.
"""

from __future__ import annotations

import json
import os
import socket
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from dibs.client.http import upgrade
from dibs.model.errors import InvalidError, NotAllowedError, NotFoundError, UnreachableError
from dibs.model.text.escaping import quote_short
from dibs.system import site_sockets
from dibs.system.home import FLEET_VARIABLE, Home, account_name, read_saved, save
from dibs.system.peer_credentials import peer_is_sandboxed, peer_uid
from dibs.system.site_sockets import API, SERVER, SHARED_WORKER, WORKER, SiteSocket

if TYPE_CHECKING:
    import httpx


class LocalSite:
    """The site behind one socket. A connection uses it in place of a `Remote`, as a site with one server."""

    has_standbys = False

    def __init__(self, found: SiteSocket) -> None:
        self.socket = found
        self.addresses = ["dibs"]
        self.headers: dict[str, str] = {}

    def connect(self) -> socket.socket:
        try:
            connection = site_sockets.connect(self.socket.name)
        except OSError:
            raise self.unreachable() from None
        try:
            self._check_listener(connection)
        except BaseException:
            connection.close()
            raise
        return connection

    def learn(self, addresses: list[str]) -> None:
        """Does nothing, since a local user cannot use the site's other servers."""

    def superseded(self, address: str) -> bool:
        return False

    def unreachable(self) -> UnreachableError:
        return UnreachableError(
            f"the site that {self.socket.account} runs on this machine is stopped, or takes no local users",
            f"ask {self.socket.account} to start it with --local-users, or leave it with dibs logout",
        )

    def _check_listener(self, connection: socket.socket) -> None:
        """Raises unless the site's own account is listening. Anyone could while the server is away."""
        if (uid := peer_uid(connection)) != self.socket.uid or peer_is_sandboxed(connection):
            holder = "a sandboxed process" if uid == self.socket.uid else account_name(uid)
            raise NotAllowedError(
                f"the socket of {self.socket.account}'s site is held by {holder}, so nothing was sent to it",
                f"tell {self.socket.account}",
            )

    def transport(self, **options: Any) -> httpx.AsyncBaseTransport:
        """Returns a transport for httpx that checks the listener of each connection before using it."""
        import httpx

        async def check(event: str, details: dict[str, Any]) -> None:
            if event == "connection.connect_unix_socket.complete":
                try:
                    self._check_listener(details["return_value"].get_extra_info("socket"))
                except BaseException:
                    await details["return_value"].aclose()
                    raise

        class CheckedTransport(httpx.AsyncHTTPTransport):
            async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
                request.extensions["trace"] = check
                return await super().handle_async_request(request)

        return CheckedTransport(uds=f"\0{self.socket.name}", **options)

    def remember(self, home: Home) -> None:
        home.create()
        save(home.local_login, json.dumps(self.socket).encode())


def _on_offer() -> list[SiteSocket]:
    """Lists the sites that take this account as a local user. An account's own site does not."""
    return [found for found in site_sockets.find(API) if found.uid != os.getuid()]


def choose(account: str | None) -> LocalSite:
    """Returns the site that `account` runs, or the only site if no account is named."""
    found = [one for one in _on_offer() if account in (None, one.account)]
    if not found:
        whose = "another account" if account is None else quote_short(account)
        raise NotFoundError(
            f"no site of {whose} takes local users on this machine",
            "its admin can start it with --local-users, or give you a token",
        )
    return _only(found)


def _only(found: list[SiteSocket]) -> LocalSite:
    if len(found) == 1:
        return LocalSite(found[0])
    accounts = sorted({one.account for one in found})
    hint = "choose one with dibs login --local ACCOUNT" if len(accounts) > 1 else "ask for a token"
    raise InvalidError(f"{len(found)} sites take local users here, run by {', '.join(accounts)}", hint)


def for_home(
    home: Home, adopt: bool = False, confirm: Callable[[str], bool] | None = None
) -> LocalSite | None:
    """Returns the local site that the home uses. A home that has no site yet takes the one on offer.

    With `adopt`, that choice is announced and saved, if `confirm` agrees to the account that runs the site.
    """
    if saved := read_saved(home.local_login):
        try:
            name, uid = json.loads(saved)
            return LocalSite(SiteSocket(str(name), int(uid)))
        except (ValueError, TypeError):
            raise InvalidError(f"{home.local_login} is damaged", "run dibs login --local") from None
    has_own = any(map(os.path.exists, (home.store, home.flags, home.config, home.server_lock, home.login)))
    # A job on a joined worker belongs to that worker's site, which may not be the one on this machine.
    if has_own or os.environ.get(FLEET_VARIABLE) or not (found := _on_offer()):
        return None
    site = _only(found)
    if adopt:
        account = site.socket.account
        if site.socket.uid != 0 and confirm and not confirm(account):
            raise NotAllowedError(
                f"nothing was sent to {account}'s site", "dibs server start starts a personal server instead"
            )
        site.remember(home)
        upgrade.say(
            f"you are using the site that {account} runs on this machine; it receives your jobs, with their "
            "environment"
        )
    return site


def start_notes(home: Home) -> Iterator[str]:
    """Yields what someone who has just started the home's server should know of this machine's sites."""
    from dibs.config import load

    settings = load.last_settings(home)
    if os.path.exists(home.local_login):
        yield "your commands go to another account's site until you run dibs logout"
    if settings.local_users:
        if SiteSocket(name := site_sockets.name_of(API, home), os.getuid()) not in site_sockets.find(API):
            yield f"local users cannot connect until another process gives up the socket @{name}"
    elif not settings.listen and (others := site_sockets.find(API, SERVER, WORKER, SHARED_WORKER)):
        yield _how_to_use(others)
        if settings.worker.size.gpu_ids is None and site_sockets.offered_gpus() != set():
            yield "your personal server leaves that site's GPUs alone"


def _how_to_use(others: list[SiteSocket]) -> str:
    if on_offer := _on_offer():
        account, how = on_offer[0].account, f"run dibs login --local {on_offer[0].account}"
    elif (account := others[0].account) == account_name():
        how = "set DIBS_HOME to its home, or run dibs login TOKEN"
    else:
        how = "ask its admin for a token, and run dibs login TOKEN"
    return f"a site already serves this machine, under the account {account}; to use that site, {how}"
