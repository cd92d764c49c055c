"""The footer and the pages' headers of a Parquet file, in Thrift's compact protocol.

pyarrow ends the process if asked about a column chunk whose entry is damaged, and decodes whatever size a page claims.
So both are looked at here. Nor can it seek within a chunk, so a footer for a few of its pages is written here too.
The numbers of the fields are those of parquet.thrift.
"""

import operator
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, NamedTuple

from rpc_server.formats.contents import MAX_CHUNK_BYTES
from rpc_server.formats.libraries import Refusal, read_exactly
from rpc_server.formats.source import Source

MAX_FOOTER_BYTES = 100_000_000
_MAX_PAGE_HEADER_BYTES = 1024  # With the statistics of numbers, one has about 100.
_TRUE, _FALSE, _BYTE, _INT16, _INT32, _INT64, _DOUBLE, _BINARY, _LIST, _STRUCT = 1, 2, 3, 4, 5, 6, 7, 8, 9, 12
_DATA_PAGES = 0, 3  # Their types, in versions 1 and 2.

Struct = dict[int, Any]  # By the numbers of its fields.


class ColumnChunk(NamedTuple):
    rows: int
    values: int  # A null or an empty list counts as one.
    nulls: int  # Or 0 if the writer kept no statistics.
    place: range  # In the file.
    is_elsewhere: bool
    pages: int  # Of data, or 0 if the writer did not count them.
    physical_type: int
    codec: int


class Page(NamedTuple):
    place: range  # In the file, with its header.
    values: int  # A dictionary has none.
    rows: int  # Or 0 in version 1, whose headers do not say, and where a row may span pages.


def read_footer(source: Source) -> bytes:
    """Return the end of the file, from the start of its footer."""
    trailer = read_exactly(source, source.size_bytes - 8, 8)
    if trailer[4:] != b"PAR1":
        cause = "is encrypted" if trailer[4:] == b"PARE" else "has no footer: it is cut short, or was never closed"
        raise Refusal(f"the Parquet file {cause}")
    if (length := int.from_bytes(trailer[:4], "little")) > MAX_FOOTER_BYTES:
        raise ValueError(f"its footer claims {length} bytes, over the limit of {MAX_FOOTER_BYTES}")
    return read_exactly(source, source.size_bytes - 8 - length, length) + trailer


def row_groups(footer: bytes) -> list[list[ColumnChunk]]:
    """Return each row group's chunks, one for each leaf of the schema."""
    return _struct(iter(footer), {4: lambda group: [_column_chunk(group[3], chunk) for chunk in group[1]]})[4]


def _column_chunk(rows: int, chunk: Struct) -> ColumnChunk:
    about = chunk[3]
    values, stored_bytes, first_page, dictionary = about[5], about[7], about[9], about.get(11, 0)
    start, nulls = dictionary if 0 < dictionary < first_page else first_page, about.get(12, {}).get(3, 0)
    pages = sum(count[3] for count in about.get(13, []) if count[1] in _DATA_PAGES)
    place = range(start, start + stored_bytes)
    return ColumnChunk(rows, values, nulls, place, bool(chunk.get(1)), pages, about[1], about[4])


def read_page(source: Source, chunk: ColumnChunk, position: int) -> Page:
    """Parse a page's header. Raise unless the page is within the limit."""
    data = read_exactly(source, position, min(_MAX_PAGE_HEADER_BYTES, chunk.place.stop - position))
    rest = iter(data)
    header = _struct(rest)
    full_bytes, stored_bytes = header.get(2, -1), header.get(3, -1)
    in_version_1, in_dictionary, in_version_2 = (header.get(kind, {}).get(1, 0) for kind in (5, 7, 8))
    sizes = full_bytes, stored_bytes, in_version_1, in_dictionary, in_version_2
    if min(sizes) < 0 or max(sizes) > MAX_CHUNK_BYTES:
        raise ValueError(f"a page claims a size that is negative, or over the limit of {MAX_CHUNK_BYTES}")
    end = position + len(data) - operator.length_hint(rest) + stored_bytes
    return Page(range(position, end), in_version_1 + in_version_2, header.get(8, {}).get(3, 0))


def check_pages(source: Source, chunk: ColumnChunk) -> None:
    """Raise unless the pages hold as many values as the footer says, and each is within the limit."""
    position, values = chunk.place.start, 0
    while values < chunk.values and position < chunk.place.stop:
        page = read_page(source, chunk, position)
        position, values = page.place.stop, values + page.values
    if values != chunk.values:
        raise miscounted(chunk, values)


def miscounted(chunk: ColumnChunk, values: int) -> ValueError:
    return ValueError(f"the pages of a row group hold {values} values, and the footer says {chunk.values}")


class Schema(NamedTuple):
    """What a new footer takes from a file's own. Without Arrow's additions, lists of a fixed size are plain ones."""

    start: bytes  # The footer's first two fields as they are stored: the version and the schema.
    leaves: int
    writer: bytes  # pyarrow makes up for the faults of some.

    def footer_of(self, chunk: ColumnChunk) -> bytes:
        """Return the end of a file with one row group, in which each leaf has this chunk."""
        size, start = _integer(len(chunk.place)), _integer(chunk.place.start)
        about = _fields(
            (1, _INT32, _integer(chunk.physical_type)),
            (2, _LIST, _list(_INT32, 0, b"")),
            (3, _LIST, _list(_BINARY, 0, b"")),
            (4, _INT32, _integer(chunk.codec)),
            (5, _INT64, _integer(chunk.values)),
            (6, _INT64, size),
            (7, _INT64, size),
            (9, _INT64, start),
        )
        columns = _list(_STRUCT, self.leaves, _fields((2, _INT64, start), (3, _STRUCT, about)))
        group = _fields((1, _LIST, columns), (2, _INT64, size), (3, _INT64, _integer(chunk.rows)))
        footer = self.start + _fields(
            (3, _INT64, _integer(chunk.rows)),
            (4, _LIST, _list(_STRUCT, 1, group)),
            (6, _BINARY, _varint(len(self.writer)) + self.writer),
        )
        return footer + len(footer).to_bytes(4, "little") + b"PAR1"


def read_schema(footer: bytes, leaves: int, writer: str) -> Schema:
    rest = iter(footer)
    _struct(rest, last=2)
    return Schema(footer[: len(footer) - operator.length_hint(rest)], leaves, writer.encode())


def _fields(*fields: tuple[int, int, bytes]) -> bytes:
    """Encode the fields of a struct, and its end. Each has its number, its type and its encoded value."""
    return b"".join(bytes([kind]) + _integer(field) + value for field, kind, value in fields) + b"\0"


def _list(kind: int, count: int, item: bytes) -> bytes:
    return bytes([0xF0 | kind]) + _varint(count) + item * count


def _integer(number: int) -> bytes:
    return _varint(number << 1 if number >= 0 else ~(number << 1))


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _struct(data: Iterator[int], shrink: dict[int, Callable[[Any], Any]] | None = None, last: int = -1) -> Struct:
    """Parse a struct, to its end or through the field `last`.

    `shrink` has a function for the items of some of its lists, which would take much memory.
    """
    fields: Struct = {}
    field = 0
    while field != last and (tag := next(data, 0)):
        field, kind = field + (tag >> 4) if tag >> 4 else _signed(data), tag & 15
        if kind == _LIST and shrink and field in shrink:
            fields[field] = [*map(shrink[field], _items(data))]
        elif kind not in (_TRUE, _FALSE):
            fields[field] = _value(data, kind)
    return fields


def _value(data: Iterator[int], kind: int) -> Any:
    if kind in (_INT16, _INT32, _INT64):
        return _signed(data)
    if kind == _STRUCT:
        return _struct(data)
    if kind == _LIST:
        return list(_items(data))
    if kind not in (_TRUE, _FALSE, _BYTE, _DOUBLE, _BINARY):
        raise ValueError(f"its metadata has a field of type {kind}")
    return bytes(islice(data, _unsigned(data) if kind == _BINARY else 8 if kind == _DOUBLE else 1))


def _items(data: Iterator[int]) -> Iterator[Any]:
    count, kind = divmod(next(data, 0), 16)
    if count == 15 and (count := _unsigned(data)) > operator.length_hint(data):
        raise ValueError("a list in its metadata is longer than the metadata")
    return (_value(data, kind) for _ in range(count))


def _unsigned(data: Iterator[int]) -> int:
    number = shift = 0
    for byte in data:
        number |= (byte & 127) << shift
        if byte < 128:
            return number
        if (shift := shift + 7) > 63:
            break
    raise ValueError("a number in its metadata has no end")


def _signed(data: Iterator[int]) -> int:
    number = _unsigned(data)
    return number >> 1 ^ -(number & 1)
