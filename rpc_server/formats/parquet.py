"""Columns in Parquet files. A chunk is one column of one row group, which pyarrow decodes."""

import itertools
import math
from functools import partial
from typing import Any

import numpy as np

from rpc_server.formats.columns import Column, contents_of, fixed_length, unpack_bits
from rpc_server.formats.contents import Chunked, Contents, library
from rpc_server.formats.libraries import Refusal, blaming, check_chunk, native_dtype
from rpc_server.formats.source import Source

SUFFIXES = (".parquet", ".parq", ".pq")
_PEEK_BYTES = 1 << 20


def matches(source: Source, start: bytes) -> bool:
    return start.startswith(b"PAR1\x15")  # A page's header follows the magic, or the footer. Each starts with an int32.


def read(source: Source) -> Contents:
    with blaming("the Parquet file"):
        file = _open(source, None)
        leaves = {path[0]: leaf for leaf, path in enumerate(file.reader.column_paths)}
        schema = file.schema_arrow
        return contents_of("Parquet", schema, partial(_rows, source, file.metadata, [*map(leaves.get, schema.names)]))


def _open(source: Source, metadata: Any, buffer_size: int = 0) -> Any:
    """Make a reader for one thread. With no pre-buffering, none of Arrow's own threads ever calls Python."""
    return library("pyarrow.parquet", "arrow").ParquetFile(
        source.stream(), metadata=metadata, buffer_size=buffer_size, pre_buffer=False, page_checksum_verification=True
    )


def _rows(source: Source, metadata: Any, leaves: list[Any], place: int, column: Column) -> Chunked:
    leaf = leaves[place]
    groups = {index: metadata.row_group(index) for index in range(metadata.num_row_groups)}
    groups = {index: group for index, group in groups.items() if group.num_rows}
    counts = [group.num_rows for group in groups.values()]
    if sum(counts) != metadata.num_rows or min(counts, default=0) < 0:
        raise ValueError("its row groups do not add up to its rows")
    chunks = [group.column(leaf) for group in groups.values()]
    for chunk in chunks:
        if chunk.file_path:
            raise ValueError("its rows are in other files; open those as a list")
        check_chunk(column.what, column.dtype, [chunk.num_values])

    lengths = [fixed_length(kind) or 0 for kind in column.lists]
    if groups and not all(lengths):
        reader = _open(source, metadata, _PEEK_BYTES).reader
        first_row = next(reader.iter_batches(1, [min(groups)], column_indices=[leaf], use_threads=False))
        lengths = list(_to_numpy(column, first_row.column(0)).shape[1:])
    for count, chunk in zip(counts, chunks, strict=True):
        if all(lengths) and chunk.is_stats_set and chunk.statistics.null_count:
            raise Refusal(f"{column.what} has nulls or empty lists; fill or drop them, and save it again")
        if chunk.num_values != count * math.prod(filter(None, lengths)):
            raise column.is_ragged()
    shape, indexes = (sum(counts), *column.row_shape(lengths)), list(groups)

    def decode(index: int) -> np.ndarray:
        with blaming(column.what):
            table = _open(source, metadata).reader.read_row_group(indexes[index], [leaf], use_threads=False)
            parts = [_to_numpy(column, part) for part in table.column(0).chunks if len(part)]
            if any(list(part.shape[1:]) != lengths for part in parts):
                raise column.is_ragged()
            return (parts[0] if len(parts) == 1 else np.concatenate(parts)).reshape(counts[index], *shape[1:])

    return Chunked(native_dtype(column.what, column.dtype, shape), shape, [0, *itertools.accumulate(counts)], decode)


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
