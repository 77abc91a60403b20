"""Reads and writes the messages of PMI-1 and PMI-2.

A PMI-1 message is one line, such as `cmd=get kvsname=x key=y`. A PMI-2 message is its length in six
characters, and then fields such as `cmd=kvs-get;key=y;`, in which a semicolon is written twice. A client of
either version begins with PMI-1's `init`. Bytes are read as Latin-1, so any value comes back unchanged.
"""

import re
from typing import NamedTuple

LONGEST_MESSAGE_BYTES = 65_536
_LENGTH_CHARS = 6


class ProtocolError(Exception):
    """A task has sent something that is not PMI."""


class PmiMessage(NamedTuple):
    version: int
    fields: dict[str, str]

    def encode(self) -> bytes:
        if self.version == 1:
            text = " ".join(f"{name}={value}" for name, value in self.fields.items()) + "\n"
        else:
            body = "".join(f"{name}={value.replace(';', ';;')};" for name, value in self.fields.items())
            text = f"{len(body):<{_LENGTH_CHARS}}{body}"
        return text.encode("latin-1")


def take_message(received: bytearray) -> PmiMessage | None:
    """Removes the first message from `received` and returns it, or returns None if it is not yet whole."""
    head = bytes(received[:_LENGTH_CHARS])
    if head.strip().isdigit():
        version, start, end = 2, _LENGTH_CHARS, _LENGTH_CHARS + int(head)
    else:
        version, start, end = 1, 0, received.find(b"\n") + 1 or len(received) + 1
    if end > LONGEST_MESSAGE_BYTES:
        raise ProtocolError(f"a message of more than {LONGEST_MESSAGE_BYTES >> 10} KiB")
    if end > len(received):
        return None
    text = received[start:end].decode("latin-1")
    del received[:end]
    if version == 2:
        pairs = re.findall(r"([^=;]+)=((?:[^;]|;;)*);", text)
        fields = {name: value.replace(";;", ";") for name, value in pairs}
    else:
        # Only a value can hold spaces, and so it comes last.
        rest, valued, value = text[:-1].partition(" value=")
        fields = dict(re.findall(r"([^\s=]+)=(\S*)", rest)) | ({"value": value} if valued else {})
    if not fields.keys() & {"cmd", "mcmd"}:
        raise ProtocolError(ascii(text[:60]))
    return PmiMessage(version, fields)
