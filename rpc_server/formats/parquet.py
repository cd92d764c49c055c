"""Columns in Parquet files. A chunk is one column of a row group, or of a part of a large one. pyarrow decodes it."""

import array
import bisect
import io
import itertools
import math
from typing import Any

import numpy as np

from rpc_server.formats.columns import Column, contents_of, fixed_length, items_of, offsets_of
from rpc_server.formats.contents import MAX_CHUNKS, Chunked, Contents, library
from rpc_server.formats.libraries import Refusal, Through, blaming, check_chunk, native_dtype, read_stored
from rpc_server.formats.parquet_parts import Parts, read_leaf
from rpc_server.formats.parquet_thrift import ColumnChunk, Schema, check_pages, read_footer, read_schema, row_groups
from rpc_server.formats.source import Source

SUFFIXES = (".parquet", ".parq", ".pq")


def matches(source: Source, start: bytes) -> bool:
    if start.startswith(b"PARE"):  # It is encrypted, which `read` will say.
        return source.read(source.size_bytes - 4, 4) == b"PARE"
    return start.startswith(b"PAR1\x15")  # A page's header follows the magic, or the footer. Each starts with an int32.


def read(source: Source) -> Contents:
    parquet = library("pyarrow.parquet", "arrow")
    with blaming("the Parquet file"):
        footer = read_footer(source)
        file = parquet.ParquetFile(io.BytesIO(b"PAR1" + footer), pre_buffer=False)
        leaves = {path[0]: leaf for leaf, path in enumerate(file.reader.column_paths)}
        schema, metadata, groups = file.schema_arrow, file.metadata, row_groups(footer)
        stored = read_schema(footer, metadata.num_columns, metadata.created_by)

        def rows(place: int, column: Column) -> Chunked:
            leaf = leaves[schema.field(place).name]
            return _rows(source, metadata, stored, leaf, [group[leaf] for group in groups], column)

        return contents_of("Parquet", schema, rows)


def _rows(
    source: Source, metadata: Any, schema: Schema, leaf: int, in_groups: list[ColumnChunk], column: Column
) -> Chunked:
    groups = [group for group, chunk in enumerate(in_groups) if chunk.rows > 0]
    chunks = [in_groups[group] for group in groups]
    if sum(chunk.rows for chunk in chunks) != metadata.num_rows:
        raise ValueError("its row groups do not add up to its rows")
    if any(chunk.is_elsewhere for chunk in chunks):
        raise Refusal(f"{column.what} has its rows in other files; open those as a list")
    in_parts = [Parts(source, schema, leaf, chunk, column) for chunk in chunks]
    first_parts = [0, *itertools.accumulate(len(parts.starts) for parts in in_parts)]
    if first_parts[-1] > MAX_CHUNKS:
        raise ValueError(f"it claims rows for over {MAX_CHUNKS} chunks")

    lengths = [fixed_length(kind) or 0 for kind in column.lists]
    if chunks and lengths.count(0) == 1 and chunks[0].values > chunks[0].rows:
        lengths[lengths.index(0)] = max(1, chunks[0].values // chunks[0].rows // math.prod(filter(None, lengths)))
    elif chunks and 0 in lengths:  # The footer counts an empty list as one value, and does not tell depths apart.
        lengths = list(_to_numpy(column, in_parts[0].first_row()).shape[1:])
    for chunk in chunks:
        if chunk.nulls and all(lengths):
            raise Refusal(f"{column.what} has nulls or empty lists; fill or drop them, and save it again")
        if chunk.values != chunk.rows * math.prod(itertools.takewhile(bool, lengths)):
            raise column.is_ragged()
    shape, bounds = (metadata.num_rows, *column.row_shape(lengths)), array.array("q", [0])
    for chunk, parts in zip(chunks, in_parts, strict=True):
        first, step = bounds[-1], parts.starts.step
        check_chunk(column.what, column.dtype, [step, chunk.values // chunk.rows])
        bounds.extend(range(first + step, first + chunk.rows, step))
        bounds.append(first + chunk.rows)

    def decode_group(index: int) -> np.ndarray:
        fetched = _with_range(source, chunks[index].place)
        check_pages(fetched, chunks[index])
        pieces = read_leaf(fetched.stream(), metadata, groups[index], leaf).chunks
        arrays = [_to_numpy(column, piece) for piece in pieces if len(piece)]
        if any(list(each.shape[1:]) != lengths for each in arrays):
            raise column.is_ragged()
        return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)

    def decode(index: int) -> np.ndarray:
        parts = in_parts[group := bisect.bisect(first_parts, index) - 1]
        with blaming(column.what):
            rows = decode_group(group) if len(parts.starts) == 1 else parts.decode(index - first_parts[group], lengths)
            return rows.reshape(bounds[index + 1] - bounds[index], *shape[1:])

    return Chunked(native_dtype(column.what, column.dtype, shape), shape, bounds, decode)


def _with_range(source: Source, place: range) -> Source:
    """Fetch a range once, for the reads that follow."""
    data = read_stored(source, place.start, len(place))

    def read(offset: int, count: int) -> bytes:
        start = offset - place.start
        return data[start : start + count] if 0 <= start <= len(data) - count else source.read(offset, count)

    return Through(source, read)


def _to_numpy(column: Column, values: Any) -> np.ndarray:
    """View an Arrow array's numbers, with an axis for each depth of lists."""
    shape = [len(values)]
    for kind in [*column.lists, None]:
        values = getattr(values, "storage", values)
        if values.null_count:
            raise column.has_nulls()
        if kind is None:
            break
        if (length := fixed_length(kind)) is None:
            lengths = np.diff(offsets_of(values))
            length = int(lengths[0]) if len(lengths) else 0
            if (lengths != length).any():
                raise column.is_ragged()
        shape.append(length)
        values = values.flatten()
    return items_of(values, column.dtype).reshape(shape)
