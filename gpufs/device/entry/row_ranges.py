"""The kernel of `Array.windows` and `Array.slices`, which reads ranges of rows as bytes and lays them end to end.

The file is cut into aligned *units* of at most a page. An *item* is a range's part of one unit, so a warp that takes an
item a lane brings them all by one request. Each range has as many items as it could need wherever it began, and the
last may be empty. So a lane finds its item by arithmetic, and long ranges spread over the warps as short ones do.
"""

from collections import namedtuple
from typing import Any, NamedTuple

from gpufs.device.codes import Call
from gpufs.device.entry.batches import Batch, descriptor_of, grown, id_at, report_rows, row_of
from gpufs.device.io.ranges import read_ranges
from gpufs.device.layout import FD_MASK, WHOLE_WARP, Descriptor, Fs
from gpufs.device.tables.descriptors import get_file_for_warp
from gpufs.device.tables.rows import NO_ROW, Rows, require_whole
from gpufs.device.values import Address, Span
from gpufs.device.warp.lanes import ballot, lane_id, shuffle, sync, warp_id
from gpufs.device.warp.linkage import by_lane, by_warp
from gpufs.device.warp.memory import load, store_byte
from gpufs.device.warp.primitives import WORD_BYTES
from gpufs.device.warp.team import with_team

MOST_LISTED = 64
ITEMS_A_SLICE = 2  # And one more for each whole unit's worth of the result that ends within it.

# The starts themselves, if the batch has no address for them. The launch brings a few far sooner than a copy could.
Listed: Any = namedtuple("Listed", [f"start_{index}" for index in range(MOST_LISTED)])  # type: ignore[misc]


class Ranges(NamedTuple):
    """A call's ranges. The batch's ids are their first rows, and its `parts` the items of each window."""

    total: int
    length: int  # The rows of each window.
    bounds: Address  # The rows before each slice, and then of all, as words; or 0 for windows.
    unit_shift: int
    items: int
    share: int  # The items that a warp takes at a time.


@by_lane
def _bound(ranges: Ranges, index: int) -> int:
    return load(ranges.bounds + index * WORD_BYTES)


@by_lane
def _first_item(rows: Rows, ranges: Ranges, index: int) -> int:
    """The first item of a slice."""
    return index * ITEMS_A_SLICE + ((_bound(ranges, index) * rows.row_bytes) >> ranges.unit_shift)


@by_lane
def _find_range(batch: Batch, rows: Rows, ranges: Ranges, item: int) -> tuple[int, int, int, int]:
    """The index of an item's range, that range's first item, the rows before it in the result, and its own rows."""
    if ranges.bounds == 0:
        index = item // batch.parts
        return index, index * batch.parts, index * ranges.length, ranges.length
    index, end = 0, ranges.total
    while end - index > 1:
        middle = (index + end) >> 1
        if _first_item(rows, ranges, middle) <= item:
            index = middle
        else:
            end = middle
    before = _bound(ranges, index)
    return index, _first_item(rows, ranges, index), before, _bound(ranges, index + 1) - before


@by_lane
def _locate(batch: Batch, rows: Rows, ranges: Ranges, listed: Listed, item: int) -> tuple[int, Span, bool]:
    """The start that was given for an item's range, the item's span, and whether the array lacks that range."""
    index, first_item, before, length = _find_range(batch, rows, ranges, item)
    given = id_at(batch, index) if batch.ids else listed[index]
    row = row_of(rows, given)
    is_bad = row < 0 or row > rows.total - length
    offset = 0 if is_bad else rows.first + row * rows.row_bytes
    unit = (offset >> ranges.unit_shift) + item - first_item
    start = max(offset, unit << ranges.unit_shift)
    end = min(offset + length * rows.row_bytes, (unit + 1) << ranges.unit_shift)
    return given, Span(batch.buffer + before * rows.row_bytes + start - offset, start, max(0, end - start)), is_bad


@by_warp
def read_row_ranges(fs: Fs, batch: Batch, rows: Rows, ranges: Ranges, listed: Listed, warps: int) -> int:
    """The kernel. A range that the array lacks reads as zeros."""
    fs = with_team(fs, WHOLE_WARP)
    rows = grown(fs, batch, rows)
    word, first = shuffle(fs, descriptor_of(fs, batch), 0), warp_id() * ranges.share
    if word < 0:
        return report_rows(fs, batch, Call.WINDOWS, word, 0)
    while first < ranges.items:
        file = get_file_for_warp(fs, batch.array & FD_MASK, Descriptor.READS)
        has_item = lane_id() < min(ranges.share, ranges.items - first)
        given, span, is_bad = _locate(batch, rows, ranges, listed, first + lane_id() if has_item else first)
        for index in range(span.length if has_item and is_bad else 0):
            store_byte(span.buffer + index, 0)
        length = span.length if has_item and not is_bad else 0
        sync(fs)
        done = read_ranges(fs, file, Span(span.buffer, span.offset, length))
        error = NO_ROW if is_bad else min(require_whole(done, length), 0)
        if ballot(fs, error):
            report_rows(fs, batch, Call.WINDOWS, error, given)
        first += warps * ranges.share
    return 0
