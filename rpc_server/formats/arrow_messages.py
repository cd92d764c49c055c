"""Where the buffers of an Arrow IPC file lie. pyarrow tells only by reading them, so this parses the FlatBuffers.

The numbers of the fields are those of Arrow's Message.fbs, File.fbs and Schema.fbs.
"""

import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from rpc_server.formats.libraries import Refusal, read_exactly
from rpc_server.formats.source import Source

FILE_MAGIC = b"ARROW1"
MAX_METADATA_BYTES = 100_000_000
_CONTINUATION = b"\xff" * 4
_SCHEMA, _DICTIONARY, _RECORD_BATCH = 1, 2, 3
_V4, _V5 = 3, 4
_FIRST_READ_BYTES = 4096


class Batch(NamedTuple):
    rows: int
    nodes: np.ndarray  # A length and a count of nulls for each field, depth first.
    buffers: np.ndarray  # An offset in the body and a length for each.
    view_buffers: np.ndarray  # How many buffers of text each field of views has.
    codec: str | None
    body: range  # Its place in the file.
    is_v4: bool


class _Table:
    def __init__(self, data: bytes, pointer: int = 0) -> None:
        self._data = data
        self._start = pointer + self._at("I", pointer)
        self._slots = self._start - self._at("i", self._start)

    def number(self, field: int, code: str) -> int:
        return self._at(code, place) if (place := self._place(field)) else 0

    def table(self, field: int) -> "_Table | None":
        return _Table(self._data, place) if (place := self._place(field)) else None

    def count(self, field: int) -> int:
        """Return the length of a vector."""
        return self._at("I", place + self._at("I", place)) if (place := self._place(field)) else 0

    def structs(self, field: int, words: int) -> np.ndarray:
        """Return a vector of structs, each as a row of int64."""
        if not (place := self._place(field)):
            return np.empty((0, words), np.int64)
        place += self._at("I", place)
        return np.frombuffer(self._data, "<i8", self._at("I", place) * words, place + 4).reshape(-1, words)

    def _place(self, field: int) -> int:
        slot = 4 + 2 * field
        offset = self._at("H", self._slots + slot) if slot < self._at("H", self._slots) else 0
        return offset and self._start + offset

    def _at(self, code: str, place: int) -> Any:
        if not 0 <= place <= len(self._data) - struct.calcsize(code):
            raise ValueError("a message points outside itself")
        return struct.unpack_from("<" + code, self._data, place)[0]


def starts_stream(start: bytes) -> bool:
    """Tell whether these bytes begin a message with a schema. A stream has no magic number."""
    try:
        message = _Table(start[8:])
        is_schema = message.number(0, "h") in (_V4, _V5) and message.number(1, "B") == _SCHEMA
        return start[:4] == _CONTINUATION and is_schema and not message.number(3, "q")
    except ValueError:
        return False


def read_file(source: Source) -> tuple[bytes, Iterator[Batch]]:
    """Return a file with the same footer and nothing else, and the batches that the footer lists."""
    end = source.size_bytes - 4 - len(FILE_MAGIC)
    trailer = read_exactly(source, end, source.size_bytes - end)
    if not trailer.endswith(FILE_MAGIC):
        raise Refusal("the Arrow file is cut short, or its writer was never closed: it has no footer")
    length = int.from_bytes(trailer[:4], "little")
    footer = _metadata(source, end - length, length)
    return FILE_MAGIC + b"\0\0" + footer + trailer, _listed(source, _Table(footer))


def read_stream(source: Source) -> tuple[bytes, Iterator[Batch]]:
    """Return a stream with the same schema and nothing else, and the batches."""
    message, body = _message(source, 0)
    _check_schema(message and message.table(2))
    return read_exactly(source, 0, body.start), _following(source, body)


def _listed(source: Source, footer: _Table) -> Iterator[Batch]:
    _check_schema(footer.table(1))
    reach = 0
    for offset, _, body_bytes in footer.structs(3, 3).tolist():
        message, body = _message(source, offset)
        reach += body.stop - offset
        if (
            not message
            or message.number(1, "B") != _RECORD_BATCH
            or len(body) != body_bytes
            or reach > source.size_bytes
        ):
            raise ValueError("its footer does not match its batches")
        yield _batch(message, body)


def _following(source: Source, body: range) -> Iterator[Batch]:
    while body.stop < source.size_bytes:
        message, body = _message(source, body.stop)
        if not message:
            if body.stop < source.size_bytes:
                raise ValueError(f"{source.size_bytes - body.stop} bytes follow the end of its stream")
        elif message.number(1, "B") == _RECORD_BATCH:
            yield _batch(message, body)
        elif message.number(1, "B") != _DICTIONARY:
            raise ValueError("a message is neither a batch nor a dictionary")


def _check_schema(schema: _Table | None) -> None:
    if not schema or schema.number(0, "h"):
        raise ValueError("its schema is missing, or is big-endian")


def _metadata(source: Source, offset: int, length: int) -> bytes:
    if length > MAX_METADATA_BYTES:
        raise ValueError(f"a message claims {length} bytes, over the limit of {MAX_METADATA_BYTES}")
    return read_exactly(source, offset, length)


def _message(source: Source, offset: int) -> tuple[_Table | None, range]:
    """Return the message at an offset, or None for the end of a stream, and the place of its body."""
    data = read_exactly(source, offset, max(4, min(_FIRST_READ_BYTES, source.size_bytes - offset)))
    prefix = 8 if data[:4] == _CONTINUATION else 4  # Arrow before 0.15 wrote only the length.
    length = int.from_bytes(data[prefix - 4 : prefix], "little")
    data = (
        data[prefix : prefix + length] if prefix + length <= len(data) else _metadata(source, offset + prefix, length)
    )
    start = offset + prefix + length
    message = _Table(data) if length else None
    stop = start + (message.number(3, "Q") if message else 0)
    if stop > source.size_bytes:
        raise Refusal(f"the Arrow file is cut short: it lacks {stop - source.size_bytes} bytes; fetch it again")
    return message, range(start, stop)


def _batch(message: _Table, body: range) -> Batch:
    if not (header := message.table(2)) or header.number(0, "q") < 0:
        raise ValueError("a batch has no header, or a negative length")
    compression, is_v4 = header.table(3), message.number(0, "h") == _V4
    codec = ("lz4", "zstd")[compression.number(0, "B")] if compression else None
    if is_v4 and message.count(4):
        raise ValueError("a batch has the custom metadata by which Arrow 0.17 marked compression")
    nodes, buffers, view_buffers = header.structs(1, 2), header.structs(2, 2), header.structs(4, 1)
    return Batch(header.number(0, "q"), nodes, buffers, view_buffers, codec, body, is_v4)
