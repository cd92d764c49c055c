"""Columns in Parquet files. A chunk is one column of one row group, which pyarrow decodes."""

import io
import itertools
import math
from typing import Any

import numpy as np

from rpc_server.formats.columns import Column, contents_of, fixed_length, unpack_bits
from rpc_server.formats.contents import Chunked, Contents, library
from rpc_server.formats.libraries import Refusal, Through, blaming, check_chunk, native_dtype, read_stored
from rpc_server.formats.parquet_thrift import ColumnChunk, check_pages, read_footer, row_groups
from rpc_server.formats.source import Source

SUFFIXES = (".parquet", ".parq", ".pq")
_PEEK_BYTES = 1 << 20


def matches(source: Source, start: bytes) -> bool:
    return start.startswith(b"PAR1\x15")  # A page's header follows the magic, or the footer. Each starts with an int32.


def read(source: Source) -> Contents:
    parquet = library("pyarrow.parquet", "arrow")
    with blaming("the Parquet file"):
        footer = read_footer(source)
        file = parquet.ParquetFile(io.BytesIO(b"PAR1" + footer), pre_buffer=False)
        leaves = {path[0]: leaf for leaf, path in enumerate(file.reader.column_paths)}
        schema, metadata, groups = file.schema_arrow, file.metadata, row_groups(footer)

        def rows(place: int, column: Column) -> Chunked:
            leaf = leaves[schema.field(place).name]
            return _rows(source, metadata, leaf, [group[leaf] for group in groups], column)

        return contents_of("Parquet", schema, rows)


def _open(source: Source, metadata: Any, buffer_size: int = 0) -> Any:
    """Make a reader for one thread. With no pre-buffering, none of Arrow's own threads ever calls Python."""
    return library("pyarrow.parquet", "arrow").ParquetFile(
        source.stream(), metadata=metadata, buffer_size=buffer_size, pre_buffer=False, page_checksum_verification=True
    )


def _rows(source: Source, metadata: Any, leaf: int, in_groups: list[ColumnChunk], column: Column) -> Chunked:
    groups = [group for group, chunk in enumerate(in_groups) if chunk.rows > 0]
    chunks = [in_groups[group] for group in groups]
    bounds = [0, *itertools.accumulate(chunk.rows for chunk in chunks)]
    if bounds[-1] != metadata.num_rows:
        raise ValueError("its row groups do not add up to its rows")
    for chunk in chunks:
        if chunk.is_elsewhere:
            raise Refusal(f"{column.what} has its rows in other files; open those as a list")
        check_chunk(column.what, column.dtype, [chunk.values])

    lengths = [fixed_length(kind) or 0 for kind in column.lists]
    if chunks and lengths.count(0) == 1 and chunks[0].values > chunks[0].rows:
        lengths[lengths.index(0)] = max(1, chunks[0].values // chunks[0].rows // math.prod(filter(None, lengths)))
    elif chunks and 0 in lengths:  # The footer counts an empty list as one value, and does not tell depths apart.
        check_pages(source, chunks[0])
        reader = _open(source, metadata, _PEEK_BYTES).reader
        first_row = next(reader.iter_batches(1, groups[:1], column_indices=[leaf], use_threads=False))
        lengths = list(_to_numpy(column, first_row.column(0)).shape[1:])
    for chunk in chunks:
        if chunk.nulls and all(lengths):
            raise Refusal(f"{column.what} has nulls or empty lists; fill or drop them, and save it again")
        if chunk.values != chunk.rows * math.prod(itertools.takewhile(bool, lengths)):
            raise column.is_ragged()
    shape = (bounds[-1], *column.row_shape(lengths))

    def decode(index: int) -> np.ndarray:
        with blaming(column.what):
            fetched = _with_range(source, chunks[index].place)
            check_pages(fetched, chunks[index])
            table = _open(fetched, metadata).reader.read_row_group(groups[index], [leaf], use_threads=False)
            parts = [_to_numpy(column, part) for part in table.column(0).chunks if len(part)]
            if any(list(part.shape[1:]) != lengths for part in parts):
                raise column.is_ragged()
            return (parts[0] if len(parts) == 1 else np.concatenate(parts)).reshape(chunks[index].rows, *shape[1:])

    return Chunked(native_dtype(column.what, column.dtype, shape), shape, bounds, decode)


def _with_range(source: Source, place: range) -> Source:
    """Fetch a range once, for the reads that follow."""
    data = read_stored(source, place.start, len(place))

    def read(offset: int, count: int) -> bytes:
        start = offset - place.start
        return data[start : start + count] if 0 <= start <= len(data) - count else source.read(offset, count)

    return Through(source, read)


def _to_numpy(column: Column, array: Any) -> np.ndarray:
    """View an Arrow array's numbers, with an axis for each depth of lists. Arrow's own way would import pandas."""
    shape = [len(array)]
    for kind in [*column.lists, None]:
        array = getattr(array, "storage", array)
        if array.null_count:
            raise column.has_nulls()
        if kind is None:
            break
        if (length := fixed_length(kind)) is None:
            lengths = np.diff(_items(array.offsets, np.dtype(f"i{array.offsets.type.bit_width // 8}")))
            length = int(lengths[0]) if len(lengths) else 0
            if (lengths != length).any():
                raise column.is_ragged()
        shape.append(length)
        array = array.flatten()
    return _items(array, column.dtype).reshape(shape)


def _items(array: Any, dtype: np.dtype) -> np.ndarray:
    data = array.buffers()[1] or b""
    if dtype.kind == "b":
        return unpack_bits(data, array.offset, len(array))
    return np.frombuffer(data, dtype, len(array), array.offset * dtype.itemsize)
