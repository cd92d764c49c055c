"""The kernel of `Array.gather` and `Array.scatter`.

Rows are cut into *items* of at most ITEM_BYTES, so that long ones spread over many warps. A warp takes 32 items at a
time, one a lane. In a cached gather it first reads only what hits, and keeps the items that miss, one a lane, until it
has a request's worth: so a few misses among many hits cost few requests.

A pinned array is gathered a *window* of the file at a time, because the host translates addresses quickly only within
about 1 GiB. Each window has a group of warps, which look at every id and keep theirs. A GPU starts warps roughly in
order, so the windows follow one another; only speed depends on that.
"""

from typing import NamedTuple

from gpufs.device.codes import Call, Move
from gpufs.device.files.report import Subject, report
from gpufs.device.io.pieces import after
from gpufs.device.io.ranges import read_fd, write_fd
from gpufs.device.io.read import read_if_cached
from gpufs.device.layout import FD_MASK, Descriptor, Fs
from gpufs.device.tables import descriptors
from gpufs.device.tables.descriptors import is_cached
from gpufs.device.tables.rows import NO_ARRAY, find_array, require_whole, row_offset, rows_of
from gpufs.device.values import NONE, Address, Span
from gpufs.device.warp.lanes import ballot, count_bits, first_bit, lane_id, shuffle, sync, warp_id
from gpufs.device.warp.linkage import by_lane, by_warp, outlined_by_warp
from gpufs.device.warp.memory import load, load_int32, store_byte
from gpufs.device.warp.primitives import LANES, WORD_BYTES
from gpufs.device.warp.team import rank, without_first

ITEM_BYTES = 4096
WINDOW_SHIFT = 28

_ITEM_SHIFT = ITEM_BYTES.bit_length() - 1
_MOST_WINDOWS_SHIFT = 8


class Batch(NamedTuple):
    """One call's work, as the host gives it."""

    array: int  # Its handle.
    move: int  # A Move.
    ids: Address
    id_bytes: int
    buffer: Address
    completion: int


def windows_of(size_bytes: int) -> tuple[int, int]:
    """On the host, give the shift of a pinned array's windows, and their count."""
    shift = max(WINDOW_SHIFT, size_bytes.bit_length() - _MOST_WINDOWS_SHIFT)
    return shift, (max(size_bytes - 1, 0) >> shift) + 1


@by_lane
def _locate(fs: Fs, batch: Batch, item: int) -> tuple[int, Span]:
    """An item's id and its span, whose offset is NO_ROW for a bad id. The span of NONE is empty."""
    if item == NONE:
        return 0, Span(0, 0, 0)
    rows = rows_of(fs, batch.array)
    index, start = item, 0
    if rows.row_bytes > ITEM_BYTES:
        parts = (rows.row_bytes + ITEM_BYTES - 1) >> _ITEM_SHIFT
        index = item // parts
        start = (item - index * parts) << _ITEM_SHIFT
    address = batch.ids + index * batch.id_bytes
    given = load(address) if batch.id_bytes == WORD_BYTES else load_int32(address)
    if given < 0 and batch.move == Move.SCATTER_SOME:
        return 0, Span(0, 0, 0)
    offset = row_offset(rows, given + rows.total if given < 0 else given)
    buffer, length = batch.buffer + index * rows.row_bytes + start, min(rows.row_bytes - start, ITEM_BYTES)
    return given, Span(buffer, offset if offset < 0 else offset + start, length)


@by_warp
def _report(fs: Fs, batch: Batch, result: int, fd: int, row: int) -> int:
    call = Call.GATHER if batch.move == Move.GATHER else Call.SCATTER
    report(fs, batch.completion, call, result, Subject(fd, NONE, row))
    sync(fs)
    return 0


@outlined_by_warp
def move_items(fs: Fs, batch: Batch, item: int, done: int) -> int:
    """Move each per-lane item, unless NONE, past the bytes that are `done`. A row that does not exist reads as 0."""
    given, span = _locate(fs, batch, item)
    fd, error = batch.array & FD_MASK, min(span.offset, 0)
    if batch.move != Move.GATHER:
        return _report(fs, batch, write_fd(fs, fd, span, error), fd, given)
    for index in range(span.length if error else 0):
        store_byte(span.buffer + index, 0)
    return _report(fs, batch, require_whole(read_fd(fs, fd, after(span, done), error), span.length - done), fd, given)


@by_warp
def _read_hits(fs: Fs, batch: Batch, item: int) -> int:
    """Read what is cached of each per-lane item. Return its count of bytes if some are left, or else NONE."""
    buffer, offset, length = _locate(fs, batch, item)[1]
    file = descriptors.get_file(fs, batch.array & FD_MASK, Descriptor.READS)
    wanted = length if file.word >= 0 and 0 <= offset <= file.size - length else 0
    done = read_if_cached(fs, file, Span(buffer, max(offset, 0), wanted))
    return done if done < length or offset < 0 else NONE


@by_lane
def _window_of(fs: Fs, batch: Batch, item: int, window_shift: int) -> int:
    """The window that holds an item. A row that does not exist belongs to the first."""
    return max(0, _locate(fs, batch, item)[1].offset - rows_of(fs, batch.array).first) >> window_shift


@outlined_by_warp
def move_rows(fs: Fs, batch: Batch, window_shift: int, items: int, warps: int) -> int:
    """Move this warp's share of the items."""
    word = shuffle(fs, descriptors.look_up(fs, batch.array & FD_MASK, Descriptor.OPEN), 0)
    if word < 0 or find_array(fs, batch.array)[0]:  # A graph has outlived its array.
        return _report(fs, batch, NO_ARRAY, 0, 0)
    hits_first = batch.move == Move.GATHER and is_cached(word)
    kept, kept_done = NONE, 0
    window = warp_id() // warps if window_shift else 0
    first = (warp_id() - window * warps) * LANES
    while first < items:
        item = first + lane_id() if first + lane_id() < items else NONE
        if window_shift and _window_of(fs, batch, item, window_shift) != window:
            item = NONE
        done = _read_hits(fs, batch, item) if hits_first else NONE if item == NONE else 0
        missed, free = ballot(fs, done != NONE), ballot(fs, kept == NONE)
        if count_bits(missed) > count_bits(free):
            move_items(fs, batch, kept, kept_done)
            kept, kept_done = NONE if done == NONE else item, max(done, 0)
        elif missed:  # Each free lane takes over one missed item.
            giver = first_bit(without_first(missed, rank(free))) if kept == NONE else NONE
            done = shuffle(fs, done, max(giver, 0))
            kept, kept_done = (kept, kept_done) if giver == NONE else (first + giver, done)
        first += warps * LANES
    return move_items(fs, batch, kept, kept_done) if ballot(fs, kept != NONE) else 0


@by_warp
def gather(fs: Fs, batch: Batch, window_shift: int, items: int, warps: int) -> int:
    """The kernel, with this many warps for each window. A shift of 0 means one window. Each id has an item at least."""
    return move_rows(fs, batch, window_shift, items, warps)
