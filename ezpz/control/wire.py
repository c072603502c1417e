"""Messages as bytes: a length, the kind's number, and the marshalled fields.

Both ends run the same ezpz, and nothing is decoded before the handshake has succeeded.
"""

import marshal
import struct
import typing

from ezpz.control.messages import Message

HEADER = struct.Struct("!IB")

_KINDS = typing.get_args(Message)
_NUMBERS = {kind: number for number, kind in enumerate(_KINDS)}
_MAX_BYTES = 256 << 20


def encode(message: Message) -> bytes:
    fields: tuple[typing.Any, ...] = tuple(message)
    body = marshal.dumps(fields)
    return HEADER.pack(len(body), _NUMBERS[type(message)]) + body


def decode(data: bytes) -> tuple[list[Message], bytes]:
    """Return the whole messages in `data`, and the rest. Raise ValueError for garbage."""
    messages, start = [], 0
    while len(data) - start >= HEADER.size:
        length, number = HEADER.unpack_from(data, start)
        if length > _MAX_BYTES or number >= len(_KINDS):
            raise ValueError("no message begins so")
        end = start + HEADER.size + length
        if end > len(data):
            break
        try:
            messages.append(_KINDS[number]._make(marshal.loads(data[end - length : end])))
        except (EOFError, TypeError) as error:
            raise ValueError(error) from None
        start = end
    return messages, data[start:]
