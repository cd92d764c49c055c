"""Columns in Arrow IPC files and streams, which include Feather 2 and the cache of Hugging Face's datasets."""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from rpc_server.formats import arrow_messages
from rpc_server.formats.arrow_messages import FILE_MAGIC, Batch
from rpc_server.formats.columns import Column, contents_of, fixed_length, storage_type, unpack_bits
from rpc_server.formats.contents import MAX_CHUNKS, Chunked, Contents, Piece, Rows, Scattered, library
from rpc_server.formats.layout import Layout
from rpc_server.formats.libraries import Refusal, blaming, check_chunk, native_dtype, read_stored
from rpc_server.formats.source import Source

SUFFIXES = (".arrow", ".arrows", ".feather")
_FEATHER_1 = b"FEA1"


class _Values(NamedTuple):
    """The numbers of one column in one batch."""

    batch: Batch
    buffer: int
    first: int  # The items of the buffer that come before them.
    lengths: tuple[int, ...]  # Of the lists at each depth.


def matches(source: Source, start: bytes) -> bool:
    return start.startswith((FILE_MAGIC + b"\0\0", _FEATHER_1 + b"\0" * 4)) or arrow_messages.starts_stream(start)


def read(source: Source) -> Contents:
    arrow = library("pyarrow", "arrow")
    start = source.read(0, len(FILE_MAGIC))
    if start.startswith(_FEATHER_1):
        raise Refusal("it is a Feather 1 file, which is not Arrow IPC; save it again as version 2")
    with blaming("the Arrow file"):
        is_file = start == FILE_MAGIC
        bare, found = arrow_messages.read_file(source) if is_file else arrow_messages.read_stream(source)
        copy = arrow.BufferOutputStream()  # Arrow's own threads read a footer, and they must not call Python.
        copy.write(bare)
        schema = (arrow.ipc.open_file if is_file else arrow.ipc.open_stream)(copy.getvalue()).schema
        batches = list(itertools.islice((batch for batch in found if batch.rows), MAX_CHUNKS + 1))
        if len(batches) > MAX_CHUNKS:
            raise ValueError(f"it has over {MAX_CHUNKS} batches")
        return contents_of("Arrow", schema, partial(_rows, source, _Places(schema), batches))


class _Places:
    """Where each column starts among a batch's nodes and buffers, which list all fields depth first."""

    def __init__(self, schema: Any) -> None:
        self._starts: list[tuple[int, ...]] = [
            (0, 0, 0, 0)
        ]  # The nodes, buffers, unions and fields of views before each column.
        for field in schema:
            self._starts.append(tuple(map(sum, zip(self._starts[-1], *_counts(field.type), strict=True))))

    def find(self, batch: Batch, place: int) -> tuple[int, int]:
        if self._start(batch, -1) != (len(batch.nodes), len(batch.buffers)):
            raise ValueError("a batch does not match the schema")
        return self._start(batch, place)

    def _start(self, batch: Batch, place: int) -> tuple[int, int]:
        nodes, buffers, unions, views = self._starts[place]
        return nodes, buffers + unions * batch.is_v4 + (int(batch.view_buffers[:views].sum()) if views else 0)


def _counts(kind: Any) -> Iterator[tuple[int, int, int, int]]:
    types, kind = library("pyarrow", "arrow").types, storage_type(kind)
    has_no_validity = types.is_null(kind) or types.is_union(kind) or types.is_run_end_encoded(kind)
    is_view = types.is_string_view(kind) or types.is_binary_view(kind)
    yield 1, kind.num_buffers - has_no_validity, types.is_union(kind), is_view
    for child in range(kind.num_fields):
        yield from _counts(kind.field(child).type)


def _rows(source: Source, places: _Places, batches: Sequence[Batch], place: int, column: Column) -> Rows:
    parts = [_values(source, column, batch, *places.find(batch, place)) for batch in batches]
    lengths = parts[0].lengths if parts else tuple(fixed_length(kind) or 0 for kind in column.lists)
    if any(part.lengths != lengths for part in parts):
        raise column.is_ragged()
    bounds = [0, *itertools.accumulate(batch.rows for batch in batches)]
    shape = (bounds[-1], *column.row_shape(lengths))
    dtype = native_dtype(column.what, column.dtype, shape)
    if dtype.kind != "b" and not any(batch.codec for batch in batches):
        pieces = [
            Piece(_place(batch, buffer).start + first * dtype.itemsize, batch.rows) for batch, buffer, first, _ in parts
        ]
        if len(pieces) > 1:
            return Scattered(dtype, shape, pieces, math.prod(lengths) * dtype.itemsize)
        return Layout(dtype, shape, pieces[0].offset if pieces else 0)
    check_chunk(column.what, dtype, (max((batch.rows for batch in batches), default=0), *lengths))

    def decode(index: int) -> np.ndarray:
        batch, buffer, first, _ = parts[index]
        count = batch.rows * math.prod(lengths)
        with blaming(column.what):
            data = _buffer(source, column, batch, buffer)
            items = (
                unpack_bits(data, first, count)
                if dtype.kind == "b"
                else np.frombuffer(data, dtype, first + count)[first:]
            )
            return items.reshape(batch.rows, *shape[1:])

    return Chunked(dtype, shape, bounds, decode)


def _values(source: Source, column: Column, batch: Batch, node: int, buffer: int) -> _Values:
    """Follow a column's lists down to its numbers. Only the offsets of lists with no fixed length are read."""
    first, count, lengths = 0, batch.rows, []
    for kind in [*column.lists, None]:
        items, nulls = batch.nodes[node].tolist()
        if nulls:
            raise column.has_nulls()
        if first < 0 or first + count > items:
            raise ValueError("a batch has fewer values than its rows need")
        node, buffer = node + 1, buffer + 1  # Past the bitmap of nulls.
        if kind is None:
            break
        if (length := fixed_length(kind)) is not None:
            first *= length
        else:
            first, length = _even_lists(column, kind, _buffer(source, column, batch, buffer), first, count)
            buffer += 1
        count *= length
        lengths.append(length)
    item_bits = 1 if column.dtype.kind == "b" else 8 * column.dtype.itemsize
    if not batch.codec and (first + count) * item_bits > 8 * len(_place(batch, buffer)):
        raise ValueError("a buffer is shorter than its values")
    return _Values(batch, buffer, first, tuple(lengths))


def _even_lists(column: Column, kind: Any, data: Any, first: int, count: int) -> tuple[int, int]:
    """Return where some lists' values start, and the length that each must have."""
    if not count:
        return 0, 0
    is_large = library("pyarrow", "arrow").types.is_large_list(kind)
    offsets = np.frombuffer(data, "<i8" if is_large else "<i4", first + count + 1)[first:]
    lengths = np.diff(offsets)
    if lengths.min() < 0:
        raise ValueError("a list ends before it starts")
    if lengths.min() != lengths.max():
        raise column.is_ragged()
    return int(offsets[0]), int(lengths[0])


def _place(batch: Batch, buffer: int) -> range:
    offset, length = batch.buffers[buffer].tolist()
    if min(offset, length) < 0 or offset + length > len(batch.body):
        raise ValueError("a buffer lies outside its batch")
    return range(batch.body.start + offset, batch.body.start + offset + length)


def _buffer(source: Source, column: Column, batch: Batch, buffer: int) -> Any:
    """Read a buffer. A compressed one starts with its full size, or with -1 if it was left as it is."""
    place = _place(batch, buffer)
    data = memoryview(read_stored(source, place.start, len(place)))
    if not batch.codec or not data:
        return data
    size_bytes = int.from_bytes(data[:8], "little")
    if size_bytes == 2**64 - 1:
        return data[8:]
    check_chunk(column.what, np.dtype(np.uint8), [size_bytes])
    # Unlike Codec.decompress, a stream tells when it has fewer bytes than were asked for.
    arrow = library("pyarrow", "arrow")
    stream = arrow.CompressedInputStream(arrow.BufferReader(data[8:]), batch.codec)
    output = stream.read_buffer(size_bytes + 1)
    if len(output) != size_bytes:
        raise ValueError(f"a buffer does not decompress to its {size_bytes} bytes")
    return output
