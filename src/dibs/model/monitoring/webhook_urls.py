"""Checks the URL of a job's webhook. A URL often holds a secret, so no message repeats one."""

import re
from collections.abc import Iterable, Sequence

from dibs.model.errors import InvalidError
from dibs.model.text.escaping import quote_short

_URL_CHARS = 4096
_HOST = r"(?P<host>[a-z0-9_-]{1,63}(?:\.[a-z0-9_-]{1,63})*|\[[0-9a-f:.]+\])(?::(?P<port>[0-9]{1,5}))?"
# This is narrower than the standard, so that no HTTP library can find a different host in a URL that matches.
_URL = rf"(?P<scheme>https?)://(?:[\w.~%!$&'()*+,;=:-]*@)?{_HOST}(?:[/?][!-\[\]-~]*)?"
_PORTS = {"http": 80, "https": 443}


def _match(pattern: str, text: str) -> re.Match[str] | None:
    found = re.fullmatch(pattern, text, re.ASCII | re.IGNORECASE) if len(text) <= _URL_CHARS else None
    return found if found and 0 < int(found["port"] or 1) < 65536 else None


def parse_hosts(given: str | Iterable[str]) -> tuple[str, ...]:
    hosts = tuple(filter(None, map(str.strip, given.split(",") if isinstance(given, str) else given)))
    for host in hosts:
        if not _match(rf"(?:\*\.)?{_HOST}", host):
            shown = "a URL" if "/" in host else quote_short(host)
            raise InvalidError(
                f"{shown} is not a host", "write hooks.example.org, *.example.org or 10.0.0.5:8080"
            )
    return tuple(host.lower() for host in hosts)


def _parse(url: str) -> tuple[str, int, bool]:
    """Returns the URL's host and port, and whether the port is the default for its scheme."""
    if (found := _match(_URL, url)) is None:
        raise InvalidError(
            "that is not an http or https URL",
            f"write https://HOST/PATH in up to {_URL_CHARS:,} characters of ASCII, with a space as %20",
        )
    usual = _PORTS[found["scheme"].lower()]
    port = int(found["port"] or usual)
    return found["host"].lower(), port, port == usual


def host_of(url: str) -> str:
    """Returns the host and any unusual port, which is all of a URL that may be shown or logged."""
    host, port, usual = _parse(url)
    return host if usual else f"{host}:{port}"


def check(url: str, allowed: Sequence[str]) -> None:
    """Refuses a URL whose host is not allowed. An entry with no port allows only the scheme's default."""
    host, port, usual = _parse(url)
    names = [f"{host}:{port}", *[host] * usual]
    if not any(
        name.endswith(entry[1:]) if entry.startswith("*.") else name == entry
        for entry in allowed
        for name in names
    ):
        raise InvalidError(
            f"this site does not allow calls to {host_of(url)}",
            f'an admin can add "{host_of(url)}" to webhook_hosts in config.toml and run dibs server reload',
        )
