"""Reaches a site over TCP. It checks each server's certificate against the token, and finds the leader."""

import http.client
import json
import socket
import ssl
import time
from contextlib import suppress
from hashlib import sha256

from dibs.model.access.tokens import SITE_NAME, parse_token, split_address
from dibs.model.errors import InvalidError, NotAllowedError, UnreachableError
from dibs.system.home import Home, read_saved, save

_SINGLE_SERVER_S, _WITH_STANDBYS_S = 10.0, 1.5
"""How long a server gets to accept a connection and finish the TLS handshake."""
_ELECTION_S = 20.0


class Remote:
    """A site that is reached with a token: its servers' addresses, and the credential to send them."""

    def __init__(self, home: Home, token: str) -> None:
        self._home = home
        self.ticket = parse_token(token)
        self.authorization = f"Bearer {self.ticket.token()}"
        self._site = self.ticket.fingerprint.hex()
        self._certificate: bytes | None = None
        self._learnt: list[str] = []
        with suppress(TypeError, AttributeError, InvalidError):  # The file is only a cache.
            self._learnt = [one for one in self._saved_addresses().get(self._site, []) if split_address(one)]
        self.addresses = list(dict.fromkeys((*self._learnt, *self.ticket.addresses)))
        """The addresses of the site's servers. The last known leader comes first."""

    def _saved_addresses(self) -> dict[str, list[str]]:
        with suppress(ValueError, InvalidError):
            if isinstance(known := json.loads(read_saved(self._home.known_servers) or b"{}"), dict):
                return known
        return {}

    def learn(self, addresses: list[str]) -> None:
        """Saves the site's addresses. A token names only the servers that existed when it was made."""
        if addresses != self._learnt and (self._learnt or set(addresses) != set(self.addresses)):
            self._learnt = addresses
            self.addresses = list(dict.fromkeys((*self.addresses, *addresses)))
            with suppress(OSError, InvalidError):
                self._home.create()
                save(
                    self._home.known_servers,
                    json.dumps(self._saved_addresses() | {self._site: addresses}).encode(),
                )

    @property
    def headers(self) -> dict[str, str]:
        return {"authorization": self.authorization}

    @property
    def has_standbys(self) -> bool:
        return len(self.addresses) > 1

    def _connect_to(self, address: str) -> ssl.SSLSocket:
        """Opens a TLS connection, and checks the certificate before any request or secret is sent."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        timeout_s = _WITH_STANDBYS_S if self.has_standbys else _SINGLE_SERVER_S
        plain = socket.create_connection(split_address(address), timeout_s)
        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection = context.wrap_socket(plain, server_hostname=SITE_NAME)
        certificate = connection.getpeercert(binary_form=True) or b""
        if sha256(certificate).digest() != self.ticket.fingerprint:
            connection.close()
            raise NotAllowedError(
                f"the server at {address} does not belong to this token's site: its certificate differs",
                "if the site has been set up again, ask for a new token",
            )
        self._certificate = certificate
        return connection

    def _role(self, connection: ssl.SSLSocket) -> str:
        connection.sendall(b"GET /healthz HTTP/1.1\r\nhost: dibs\r\n\r\n")
        with http.client.HTTPResponse(connection) as response:
            response.begin()
            response.read()
            return response.getheader("dibs-role") or ""

    def certificate(self) -> bytes:
        """Returns the site's certificate, fetching it from any of its servers if necessary."""
        for address in self.addresses if self._certificate is None else ():
            with suppress(OSError, NotAllowedError), self._connect_to(address):
                break
        if self._certificate is None:
            raise UnreachableError(f"cannot reach {' or '.join(self.addresses)}")
        return self._certificate

    def connect(self) -> ssl.SSLSocket:
        """Connects to the leader. If only standbys answer, this waits for one of them to be elected."""
        deadline = time.monotonic() + _ELECTION_S
        while True:
            found_standby = False
            failure: NotAllowedError | UnreachableError | None = None
            for address in list(self.addresses):
                try:
                    connection = self._connect_to(address)
                    if not self.has_standbys or self._role(connection) == "leader":
                        self.addresses = list(dict.fromkeys((address, *self.addresses)))
                        return connection
                    connection.close()
                    found_standby = True
                except NotAllowedError as error:
                    failure = error
                except (OSError, http.client.HTTPException, UnicodeError) as error:
                    cause = getattr(error, "strerror", None) or "it does not answer"
                    failure = failure or UnreachableError(f"cannot reach the server at {address}: {cause}")
            if not found_standby or time.monotonic() > deadline:
                if failure and not found_standby:
                    raise failure
                raise UnreachableError(
                    "none of the site's servers is the leader", "try again, or run dibs doctor"
                )
            time.sleep(0.2)

    def leader(self) -> str:
        self.connect().close()
        return self.addresses[0]

    def superseded(self, address: str) -> bool:
        """Returns whether a server other than the one at `address` has become the leader."""
        for other in [other for other in self.addresses if other != address]:
            with (
                suppress(OSError, http.client.HTTPException, NotAllowedError),
                self._connect_to(other) as connection,
            ):
                if self._role(connection) == "leader":
                    self.addresses = list(dict.fromkeys((other, *self.addresses)))
                    return True
        return False


def trusting(certificate: bytes) -> ssl.SSLContext:
    """Returns a TLS context that accepts only what the site's certificate has signed, under any host name."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.load_verify_locations(cadata=certificate)
    return context
