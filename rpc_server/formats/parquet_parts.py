"""Decoding a part of one column of a large row group. pyarrow's default group holds gigabytes of embeddings.

pyarrow reads a group only from its start. But a page needs nothing except the group's dictionary, so the pages that
hold a part are given to it as a small file of their own. All rows have as many values, and each page's header counts
its values, which tells where a row lies. The headers are read once, as far as the parts so far have needed.
"""

import bisect
import math
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from rpc_server.formats.columns import Column, fixed_length, items_of, offsets_of
from rpc_server.formats.contents import MAX_CHUNK_BYTES, library
from rpc_server.formats.libraries import check_chunk, read_stored
from rpc_server.formats.parquet_thrift import ColumnChunk, Schema, check_pages, miscounted, read_page
from rpc_server.formats.source import OneFile, Source

PART_BYTES = 8 << 20
_LEAST_PAGES = 4  # In a part, since the pages at its ends are decoded for its neighbours too.


def read_leaf(stream: Any, metadata: Any, group: int, leaf: int) -> Any:
    """Decode a column of a row group. With no pre-buffering, none of Arrow's own threads ever calls Python."""
    file = library("pyarrow.parquet", "arrow").ParquetFile(
        stream, metadata=metadata, pre_buffer=False, page_checksum_verification=True
    )
    return file.reader.read_row_group(group, [leaf], use_threads=False).column(0)


class Parts:
    """One column of one row group. Any thread may call it."""

    def __init__(self, source: Source, schema: Schema, leaf: int, chunk: ColumnChunk, column: Column) -> None:
        self._source, self._schema, self._leaf, self._chunk, self._column = source, schema, leaf, chunk, column
        self._row_values = max(1, chunk.values // chunk.rows)
        self._lock = threading.RLock()
        self._pages: list[range] = []  # The places of the pages of data that have been found.
        self._firsts = [0]  # The first value of each, and of the next.
        self._position = chunk.place.start  # Of the next header.
        self._even_values = 0 if None in map(fixed_length, column.lists) else chunk.values  # See `decode`.
        self.starts = range(0, chunk.rows, self._rows_per_part())  # The first row of each part.

    def _rows_per_part(self) -> int:
        chunk, row_bytes = self._chunk, self._row_values * self._column.dtype.itemsize
        may_be_empty = self._column.lists and self._row_values == 1
        if may_be_empty or chunk.rows * row_bytes <= PART_BYTES:
            return chunk.rows
        page_values = chunk.values // chunk.pages if chunk.pages > 0 else self._firsts[self._pages_of(0, 0).stop]
        part_bytes = max(PART_BYTES, _LEAST_PAGES * page_values * self._column.dtype.itemsize)
        if chunk.rows * row_bytes <= min(part_bytes, MAX_CHUNK_BYTES):
            return chunk.rows
        return min(chunk.rows, max(1, min(part_bytes, MAX_CHUNK_BYTES // 4) // row_bytes))

    def first_row(self) -> Any:
        """Return an Arrow array of it. It may be cut short if it is longer than the others."""
        return self._read(self._pages_of(0, self._row_values))[:1]

    def decode(self, part: int, lengths: Sequence[int]) -> np.ndarray:
        """Return a part's values, given the length of its lists at each depth.

        Uneven lists in an earlier part would shift its rows. So unless the schema or the headers rule that out, the
        earlier parts are checked first, once.
        """
        part_values = self.starts.step * self._row_values
        self._pages_of(first := part * part_values, first)
        while self._even_values < first:
            with self._lock:
                if self._even_values < first:
                    self._decode(self._even_values, min(self._even_values + part_values, first), lengths)
        return self._decode(first, min(first + part_values, self._chunk.values), lengths)

    def _decode(self, first: int, stop: int, lengths: Sequence[int]) -> np.ndarray:
        pages = self._pages_of(first, stop)  # With the next value, which shows that the last row ends.
        begin, end = self._firsts[pages.start], self._firsts[pages.stop]
        lead = self._firsts[1] if begin % self._row_values else 0  # A file must start with a row, as page 0 does.
        values, starts = _flatten(self._column, self._read(pages, lead), lead + end - begin)
        for depth, found in enumerate(starts):
            span = math.prod(lengths[depth:])
            if not np.array_equal(found[found >= lead] - lead, np.arange(-begin % span, end - begin, span)):
                raise self._column.is_ragged()
        self._note_even(first, stop)
        return values[lead + first - begin : lead + stop - begin]

    def _note_even(self, first: int, stop: int) -> None:
        if first <= self._even_values < stop:
            with self._lock:
                self._even_values = max(self._even_values, stop)

    def _pages_of(self, first: int, last: int) -> range:
        """Return the numbers of the pages that hold these values and those between."""
        last = min(last, self._chunk.values - 1)
        while self._firsts[-1] <= last:
            with self._lock:
                if self._firsts[-1] <= last:
                    self._find_next_page()
        return range(bisect.bisect(self._firsts, first) - 1, bisect.bisect(self._firsts, last))

    def _find_next_page(self) -> None:
        chunk, first = self._chunk, self._firsts[-1]
        if self._position >= chunk.place.stop:
            raise miscounted(chunk, first)
        page = read_page(self._source, chunk, self._position)
        if first + page.values > chunk.values:
            raise miscounted(chunk, first + page.values)
        self._position = page.place.stop
        if page.values:
            self._pages.append(page.place)
            self._firsts.append(first + page.values)
        if page.values == page.rows * self._row_values:
            self._note_even(first, first + page.values)

    def _read(self, pages: range, lead: int = 0) -> Any:
        """Decode some pages as an Arrow array. With `lead`, the values of page 0, they follow that page."""
        begin, end, row_values = self._firsts[pages.start], self._firsts[pages.stop], self._row_values
        check_chunk(self._column.what, self._column.dtype, [lead + end - begin])
        dictionary = range(self._chunk.place.start, self._pages[0].stop if lead else self._pages[0].start)
        places = dictionary, range(self._pages[pages.start].start, self._pages[pages[-1]].stop)
        stored = [read_stored(self._source, place.start, len(place)) for place in places]
        rows = len(range(0, lead, row_values)) + len(range(begin + -begin % row_values, end, row_values))
        chunk = self._chunk._replace(rows=rows, values=lead + end - begin, place=range(4, 4 + sum(map(len, stored))))
        data = b"".join([b"PAR1", *stored, self._schema.footer_of(chunk)])
        file = OneFile(self._source.path, lambda offset, count: data[offset : offset + count], len(data))
        check_pages(file, chunk)  # The source may have changed since its headers were read.
        return read_leaf(library("pyarrow", "arrow").BufferReader(data), None, 0, self._leaf).combine_chunks()


def _flatten(column: Column, array: Any, count: int) -> tuple[np.ndarray, list[np.ndarray]]:
    """Return the `count` numbers of an Arrow array, and for each depth the places among them where lists start."""
    starts: list[np.ndarray] = []
    for _ in column.lists:
        if array.null_count:
            raise column.has_nulls()
        offsets = offsets_of(array)
        starts = [*(offsets[outer] for outer in starts), offsets[:-1]]
        array = array.values
    if array.null_count:
        raise column.has_nulls()
    if len(array) != count:  # An empty list counts as a value.
        raise column.is_ragged()
    if array.type != library("pyarrow", "arrow").from_numpy_dtype(column.dtype):
        raise ValueError(f"its values are stored as {array.type}")
    return items_of(array, column.dtype), starts
