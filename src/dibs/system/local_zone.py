"""Names the time zone in which this process shows times, so that the server reads typed times in it too."""

import os
from contextlib import suppress
from datetime import datetime
from zoneinfo import ZoneInfo

from dibs.model.errors import InvalidError
from dibs.model.text.escaping import quote_short
from dibs.model.text.timestamps import POSIX_PREFIX, zone_named

_MACHINE_FILE = "/etc/localtime"


def name() -> str:
    """Returns a name that `zone_named` reads. Like the C library, it goes by TZ if that is set."""
    setting = os.environ.get("TZ", _MACHINE_FILE).removeprefix(":") or "UTC"
    with suppress(OSError, ValueError, LookupError, InvalidError):
        if setting == _MACHINE_FILE:
            return _of_machine()
        if os.path.isabs(setting):
            return _of_file(setting)
        with suppress(OSError, ValueError, LookupError):
            return ZoneInfo(setting).key
        return _of_rule(setting)
    cause = f"TZ is {quote_short(setting)}, which is no time zone"
    raise InvalidError(
        "this machine's time zone has no name" if setting == _MACHINE_FILE else cause,
        "give --timezone, or set TZ to a zone such as Europe/Berlin",
    )


def _of_machine() -> str:
    import tzlocal

    # tzlocal also believes files such as /etc/timezone, which the C library ignores and which can be stale.
    with suppress(LookupError, ValueError):
        now = datetime.now().astimezone()
        if (found := tzlocal.get_localzone_name()) and ZoneInfo(found).utcoffset(now) == now.utcoffset():
            return found
    return _of_file(_MACHINE_FILE) if os.path.exists(_MACHINE_FILE) else "UTC"


def _of_file(path: str) -> str:
    """Names a zone's file by its path, or else by the POSIX rule on its last line (RFC 8536)."""
    if key := os.path.realpath(path).partition("/zoneinfo/")[2]:
        return ZoneInfo(key).key
    with open(path, "rb") as file:
        return _of_rule(file.read(2**20).split(b"\n")[-2].decode())


def _of_rule(rule: str) -> str:
    """A server at 0.1.0 refuses any rule, so the commonest one goes by its name."""
    return "UTC" if rule == "UTC0" else str(zone_named(POSIX_PREFIX + rule))
