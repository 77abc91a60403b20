"""What `dibs shell` sends to the terminal in its lease. The terminal's output comes back as plain bytes."""

import struct

KEYS, RESIZE = 0, 1
_HEADER = struct.Struct("!BH")


def pack(kind: int, body: bytes) -> bytes:
    return _HEADER.pack(kind, len(body)) + body


def unpack(buffer: bytearray) -> list[tuple[int, bytes]]:
    """Takes the messages that are whole out of the buffer."""
    messages = []
    while len(buffer) >= _HEADER.size:
        kind, length = _HEADER.unpack_from(buffer)
        if len(buffer) < (end := _HEADER.size + length):
            break
        messages.append((kind, bytes(buffer[_HEADER.size : end])))
        del buffer[:end]
    return messages
