"""The kernel of `Array.gather` and `Array.scatter`. All of it is per warp.

Rows are cut into *items* of at most ITEM_BYTES, so that long ones spread over many warps. A warp takes 32 items at a
time, one a lane. In a cached gather it first reads only what hits, and keeps the items that miss, one a lane, until it
has a request's worth: so a few misses among many hits cost few requests.

A pinned array is gathered a *window* of the file at a time, because the host translates addresses quickly only within
about 1 GiB. Each window has warps of its own, which look at every id and keep theirs. A GPU starts warps roughly in
order, so the windows follow one another; only speed depends on that.
"""

from gpufs.device.entry.lane_calls import FD_MASK, NO_ARRAY, NO_ROW, read_checked, whole, write_checked
from gpufs.device.files.report import finish, where
from gpufs.device.io.read import read_if_cached
from gpufs.device.layout import NONE, Call, Descriptor, Detail, Fs, Move
from gpufs.device.tables import descriptors
from gpufs.device.warp.linkage import device, outlined
from gpufs.device.warp.primitives import (
    LANES,
    WORD_BYTES,
    Address,
    ballot,
    count_bits,
    first_bit,
    lane_id,
    load,
    load_int32,
    shuffle,
    store_byte,
    store_host_pair,
    warp_id,
)
from gpufs.device.warp.team import rank, without_first

ITEM_BYTES = 4096
WINDOW_SHIFT = 28

_ITEM_SHIFT = ITEM_BYTES.bit_length() - 1
_MOST_WINDOWS_SHIFT = 8


def windows_of(size_bytes: int) -> tuple[int, int]:
    """For the host. The shift of a pinned array's windows, and their count."""
    shift = max(WINDOW_SHIFT, size_bytes.bit_length() - _MOST_WINDOWS_SHIFT)
    return shift, (max(size_bytes - 1, 0) >> shift) + 1


@device
def _locate(fs: Fs, fd: int, move: int, ids: Address, id_bytes: int, item: int) -> tuple[int, int, int, int]:
    """Per lane. An item's id, its offset in the file (NONE if there is no such row) and the buffer, and its length."""
    if item == NONE:
        return 0, 0, 0, 0
    rows, row_bytes = descriptors.detail(fs, fd, Detail.ROWS), descriptors.detail(fs, fd, Detail.ROW_BYTES)
    index, start = item, 0
    if row_bytes > ITEM_BYTES:
        parts = row_bytes + ITEM_BYTES - 1 >> _ITEM_SHIFT
        index = item // parts
        start = item - index * parts << _ITEM_SHIFT
    given = load(ids + index * id_bytes) if id_bytes == WORD_BYTES else load_int32(ids + index * id_bytes)
    if given < 0 and move == Move.SCATTER_SOME:
        return 0, 0, 0, 0
    row = given + rows if given < 0 else given
    offset = descriptors.detail(fs, fd, Detail.FIRST_ROW) + row * row_bytes + start if 0 <= row < rows else NONE
    return given, offset, index * row_bytes + start, min(row_bytes - start, ITEM_BYTES)


@device
def _finish(fs: Fs, fd: int, move: int, outcome: Address, row: int, result: int) -> int:
    """A host that waits gets its own errors in `outcome`, where no other thread can take them."""
    if outcome and result < 0:
        store_host_pair(outcome, -result, where(fs, result, fd, row))
    call = Call.GATHER + 0 if move == Move.GATHER else Call.SCATTER + 0
    return finish(fs, call, fd, NONE, row, 0 if outcome else result)


@outlined
def move_items(
    fs: Fs, fd: int, move: int, ids: Address, id_bytes: int, buffer: Address, outcome: Address, item: int, done: int
) -> int:
    """Move each lane's own item, unless NONE, past the bytes that are `done`. A row that does not exist reads as 0."""
    given, offset, place, length = _locate(fs, fd, move, ids, id_bytes, item)
    error = NO_ROW if offset == NONE else 0
    if move != Move.GATHER:
        return _finish(fs, fd, move, outcome, given, write_checked(fs, fd, buffer + place, offset, length, error))
    for index in range(length if error else 0):
        store_byte(buffer + place + index, 0)
    result = read_checked(fs, fd, buffer + place + done, offset + done, length - done, error)
    return _finish(fs, fd, move, outcome, given, whole(result, length - done))


@device
def _read_hits(fs: Fs, fd: int, ids: Address, id_bytes: int, buffer: Address, item: int) -> int:
    """Read what is cached of each lane's own item. Returns its own count of bytes if some are left, else NONE."""
    _, offset, place, length = _locate(fs, fd, Move.GATHER + 0, ids, id_bytes, item)
    word, size, epoch = descriptors.view_file(fs, fd, Descriptor.READS)
    wanted = length if word >= 0 and 0 <= offset <= size - length else 0
    done = read_if_cached(fs, descriptors.inode_of(word), epoch, buffer + place, max(offset, 0), wanted)
    return done if done < length or offset == NONE else NONE


@device
def _window_of(fs: Fs, fd: int, ids: Address, id_bytes: int, item: int, window_shift: int) -> int:
    """Per lane. A row that does not exist belongs to the first."""
    offset = _locate(fs, fd, Move.GATHER + 0, ids, id_bytes, item)[1]
    return max(0, offset - descriptors.detail(fs, fd, Detail.FIRST_ROW)) >> window_shift


@outlined
def move_rows(
    fs: Fs,
    array: int,
    move: int,
    ids: Address,
    id_bytes: int,
    buffer: Address,
    outcome: Address,
    window_shift: int,
    items: int,
    warps: int,
) -> int:
    fd = array & FD_MASK
    word = shuffle(fs, descriptors.look_up(fs, fd, Descriptor.OPEN), 0)
    if word < 0 or descriptors.detail(fs, fd, Detail.HANDLE) != array:  # A graph has outlived its array.
        return _finish(fs, 0, move, outcome, 0, NO_ARRAY)
    sorts = move == Move.GATHER and word & (Descriptor.UNCACHED | Descriptor.PINNED) == 0
    kept, kept_done = NONE, 0
    window = warp_id() // warps if window_shift else 0
    first = (warp_id() - window * warps) * LANES
    while first < items:
        item = first + lane_id() if first + lane_id() < items else NONE
        if window_shift and _window_of(fs, fd, ids, id_bytes, item, window_shift) != window:
            item = NONE
        done = _read_hits(fs, fd, ids, id_bytes, buffer, item) if sorts else NONE if item == NONE else 0
        missed, free = ballot(fs, done != NONE), ballot(fs, kept == NONE)
        if count_bits(missed) > count_bits(free):
            move_items(fs, fd, move, ids, id_bytes, buffer, outcome, kept, kept_done)
            kept, kept_done = NONE if done == NONE else item, max(done, 0)
        elif missed:
            giver = first_bit(without_first(missed, rank(free))) if kept == NONE else NONE
            done = shuffle(fs, done, max(giver, 0))
            kept, kept_done = (kept, kept_done) if giver == NONE else (first + giver, done)
        first += warps * LANES
    return move_items(fs, fd, move, ids, id_bytes, buffer, outcome, kept, kept_done) if ballot(fs, kept != NONE) else 0


@device
def gather(
    fs: Fs,
    array: int,
    move: int,
    ids: Address,
    id_bytes: int,
    buffer: Address,
    outcome: Address,
    window_shift: int,
    items: int,
    warps: int,
) -> int:
    """The kernel, with this many warps for each window. A shift of 0 means one window. Each id has an item at least."""
    return move_rows(fs, array, move, ids, id_bytes, buffer, outcome, window_shift, items, warps)
