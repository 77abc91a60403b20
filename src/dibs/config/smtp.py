"""Parses the `smtp_` settings, which say how the site sends mail. No message repeats the password."""

import ipaddress
from contextlib import suppress

from msgspec import Struct

from dibs.model.access.tokens import split_address
from dibs.model.errors import InvalidError, error_context
from dibs.model.text.escaping import quote_short

_SECURITIES = ("starttls", "tls", "none")
_TLS_PORT = 465


class SmtpSettings(Struct, frozen=True):
    """The site's SMTP server, and the address that its mail comes from."""

    host: str
    port: int
    security: str
    sender: str
    login: tuple[str, str] | None
    ca_file: str | None

    def __repr__(self) -> str:
        return f"SmtpSettings({self.host}:{self.port})"


def parse_smtp(
    server: str | None,
    sender: str | None,
    security: str | None,
    user: str | None,
    password: str | None,
    ca_file: str | None,
) -> SmtpSettings | None:
    """Returns None if there is no server. The other keys may be there already, as they are set one by one."""
    if sender is not None:
        from dibs.model.subscriptions import check_address

        with error_context("smtp_from"):
            check_address(sender)
    if security not in (None, *_SECURITIES):
        raise InvalidError(f"smtp_security: {quote_short(security)} is not starttls, tls or none")
    for key, value in (("smtp_user", user), ("smtp_password", password)):
        if value is not None and not (value.isascii() and value.isprintable()):
            raise InvalidError(f"{key}: it must be printable ASCII")
    if ca_file is not None and not (ca_file.startswith("/") and ca_file.isprintable()):
        raise InvalidError("smtp_ca_file: it must be an absolute path")
    if server is None:
        return None
    if "/" in server or "@" in server:
        raise InvalidError(
            "smtp_server: it must be HOST:PORT, and not a URL", "a login goes in smtp_user and smtp_password"
        )
    host, port = _host_and_port(server)
    if sender is None:
        raise InvalidError(
            "smtp_server needs smtp_from", "first set smtp_from to the address that mail is to come from"
        )
    if user is not None and password is None:
        raise InvalidError("smtp_user needs smtp_password", "set smtp_password first")
    local = _is_loopback(host)
    security = security or ("tls" if port == _TLS_PORT else "none" if local else "starttls")
    if user is not None and security == "none" and not local:
        raise InvalidError(
            "smtp_security: with none, smtp_password would cross the network unencrypted",
            "use starttls or tls",
        )
    login = None if user is None else (user, password or "")
    return SmtpSettings(host, port, security, sender, login, ca_file)


def _host_and_port(server: str) -> tuple[str, int]:
    with suppress(InvalidError):
        host, port = split_address(server)
        if port and not server.strip().startswith(":"):
            return host, port
    raise InvalidError(f"smtp_server: {quote_short(server)} is not HOST:PORT", "write smtp.example.org:587")


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
