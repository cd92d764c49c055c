"""Frames of the page cache that hold rows, so that rows and pages share one memory.

A *row frame* is cut into *cells* of one size, which its key gives. Arrays whose cells are alike share frames. Bytes may
be cached only in the set of the page in which they begin, and there only in one *column*: the cell at a certain place
in each of the set's row frames. So a table takes about as many frames as it would as pages, and a page's rows are easy
to find.

Each cell has a tag. Those of cells of 512 bytes and more lie in a table of their own, so that a frame holds a power of
two of them. Those of smaller ones lie *in band*, at the start of the frame, and may be changed only with a reference.

A frame changes hands as a page's does: with no references, under its set's lock. Its key is 0 while its tags are
cleared, so a reader that still finds the old key has seen none of that.
"""

from enum import IntEnum
from typing import NamedTuple

from gpufs.device.layout import (
    PAGE_BITS,
    SET_BYTES,
    SIGHTING_SHIFT,
    TAGGED_SHIFT,
    WAY_BITS,
    WAYS,
    Counter,
    Frame,
    Fs,
    Set,
    Shape,
    Tag,
)
from gpufs.device.rpc.wait import SHORTEST_PAUSE_NS
from gpufs.device.tables import cache
from gpufs.device.values import CONTENDED, NONE, PENDING, Address
from gpufs.device.warp.atomics import atomic_add_acquire, atomic_and
from gpufs.device.warp.linkage import by_lane, outlined_by_lane
from gpufs.device.warp.memory import fence, load, store
from gpufs.device.warp.primitives import VECTOR_BYTES, sleep_ns
from gpufs.device.warp.team import count

LONGEST_ROW_BYTES = 4 << 20  # One warp moves a cached row. The link is quicker than that for a few longer ones.
SHORT_ROW_BYTES = 32  # The cell of a shorter row would be mostly tag.

_GROUP_BYTES = 128  # So such rows share one of up to this size.
_WELL_FILLED = 0.8
_SIZE_MASK = (1 << Shape.GROUP_SHIFT) - 1
_UNAVAILABLE = Frame.REFS | Frame.VIEWS | Frame.BUSY | Frame.DIRTY | Frame.STUCK
# The ranks of `_choose`. An idle frame with a key has 2.
_RESERVED, _IDLE, _USED_PAGE, _USED_ROWS, _DIRTY_ROWS, _KEPT = 0, 1, 3, 4, 5, 6


def shape_for(row_bytes: int, rows: int, page_bytes: int, writable: bool = False) -> int:
    """On the host, choose the `Shape` of an array, less its owner.

    A row that is longer than a page is cut up. Rows that are `writable` share no cell, since one is written back whole.
    """
    if not (rows and 0 < row_bytes <= LONGEST_ROW_BYTES):
        return 0

    def cells_of(cell_bytes: int) -> int:
        stride = cell_bytes + -cell_bytes % VECTOR_BYTES
        return page_bytes // (stride if stride >> TAGGED_SHIFT else stride + Tag.BYTES)

    shares = row_bytes < SHORT_ROW_BYTES and not writable
    group_shift = min(_GROUP_BYTES // row_bytes, rows).bit_length() - 1 if shares else 0
    cell_bytes = row_bytes << group_shift
    if row_bytes > page_bytes:
        least = -(-row_bytes // page_bytes)
        sizes = [-(-row_bytes // (pieces * VECTOR_BYTES)) * VECTOR_BYTES for pieces in range(least, least + 7)]
        cell_bytes = max(sizes, key=lambda size: min(size * cells_of(size) / page_bytes, _WELL_FILLED))
    return cell_bytes | cells_of(cell_bytes) << Shape.COUNT_SHIFT | group_shift << Shape.GROUP_SHIFT


def index_bytes(cache_bytes: int) -> tuple[int, int]:
    """On the host, give the sizes of the two tables that follow the frames' own: of tags, and of sightings."""
    return (cache_bytes >> TAGGED_SHIFT) * Tag.BYTES, cache_bytes >> SIGHTING_SHIFT


class Need(IntEnum):
    """How much a row needs one more frame. Each takes what those before it do."""

    NONE = 0  # Its column has a free cell. It takes only a way that its array has reserved.
    UNUSED = 1  # It is new, not prefetched, and its array has a reserve. It takes a frame that was never used.
    ROOM = 2  # It takes a frame that is not ACCESSED, or else has a page lose that bit.
    RETURNED = 3  # It keeps missing, so a row frame may lose the bit too. A scan costs other tables nothing.
    ANY = 4  # It has no cell to choose from, and takes any frame.


class Column(NamedTuple):
    """The cells in which some bytes of a file may be cached."""

    set_index: int
    frame_key: int
    key: int
    tag: Address  # Of way 0.
    tag_step: int  # To the next way's.
    start: int  # Of the cell, in its frame.


@by_lane
def cell_bytes_of(shape: int) -> int:
    return shape & Shape.BYTES_MASK


@by_lane
def cells_of(shape: int) -> int:
    return (shape >> Shape.COUNT_SHIFT) & Shape.COUNT_MASK


@by_lane
def frame_key_of(shape: int, offset: int) -> int:
    """The key of the frames for bytes at this offset. It has the offset's high bits, for which a tag has no room."""
    return ~((offset >> PAGE_BITS) << Shape.GROUP_SHIFT | (shape & _SIZE_MASK))


@by_lane
def shape_in(frame_key: int) -> int:
    return ~frame_key & _SIZE_MASK


@by_lane
def offset_in(frame_key: int, key: int) -> int:
    return (~frame_key >> Shape.GROUP_SHIFT) << PAGE_BITS | cache.page_number(key)


@by_lane
def stride_of(shape: int) -> int:
    return (cell_bytes_of(shape) + VECTOR_BYTES - 1) & -VECTOR_BYTES


@by_lane
def is_in_band(shape: int) -> bool:
    return stride_of(shape) >> TAGGED_SHIFT == 0


@by_lane
def _tag_table(fs: Fs, set_index: int) -> Address:
    """Where a set's part of the table of tags begins. The tags of each column lie side by side."""
    return fs.frames + fs.set_count * SET_BYTES + (set_index << (fs.page_shift + WAY_BITS - TAGGED_SHIFT)) * Tag.BYTES


@by_lane
def sightings(fs: Fs) -> tuple[Address, int]:
    """The table of sightings, and its size."""
    return _tag_table(fs, fs.set_count), fs.set_count << (fs.page_shift + WAY_BITS - SIGHTING_SHIFT)


@by_lane
def tag_of(fs: Fs, frame: int, shape: int, cell: int) -> Address:
    if is_in_band(shape):
        return cache.page_of(fs, frame) + cell * Tag.BYTES
    return _tag_table(fs, frame >> WAY_BITS) + (cell * WAYS + (frame & (WAYS - 1))) * Tag.BYTES


@by_lane
def tag_step_of(fs: Fs, shape: int) -> int:
    """The distance between the tags of one column in neighbouring ways."""
    return 1 << fs.page_shift if is_in_band(shape) else Tag.BYTES + 0


@by_lane
def cell_for(fs: Fs, offset: int, shape: int) -> int:
    """The number of the column for bytes at this offset, plus the number of columns if it has gone round.

    The rows of a page spread evenly over the columns, from one that its number picks, so that strides do too.
    """
    page, cells = offset >> fs.page_shift, cells_of(shape)
    turn = ((((page & 0x7FFFFFFF) * 0x4F1BBCDD) >> 15) & 0xFFFF) * cells >> 16
    return turn + ((offset - (page << fs.page_shift)) * cells >> fs.page_shift)


@by_lane
def column_of(fs: Fs, inode: int, offset: int, shape: int) -> Column:
    page, cells, cell = offset >> fs.page_shift, cells_of(shape), cell_for(fs, offset, shape)
    cell = cell - cells if cell >= cells else cell
    set_index, key = cache.set_of(fs, inode, page), cache.key_of(inode, cache.page_number(offset))
    step, skipped = tag_step_of(fs, shape), cells * Tag.BYTES if is_in_band(shape) else 0
    tag = tag_of(fs, set_index * WAYS, shape, cell)
    return Column(set_index, frame_key_of(shape, offset), key, tag, step, skipped + cell * stride_of(shape))


@by_lane
def tag_in(column: Column, way: int) -> Address:
    return column.tag + way * column.tag_step


@by_lane
def frame_in(column: Column, way: int) -> int:
    return column.set_index * WAYS + way


@by_lane
def try_ref(fs: Fs, frame: int, frame_key: int) -> bool:
    """Take a reference to a row frame if it has this key. Pairs with `_convert`."""
    seen = atomic_add_acquire(cache.word_address(fs, frame), Frame.REF)
    if seen & Frame.BUSY or cache.key_in(fs, frame) != frame_key:
        cache.change(fs, frame, -Frame.REF)
        return False
    return True


@by_lane
def ref(fs: Fs, frame: int, frame_key: int) -> bool:
    """`try_ref` until it succeeds or the key has gone. Whoever has a row frame BUSY waits for nothing."""
    while not try_ref(fs, frame, frame_key):
        if cache.key_in(fs, frame) != frame_key:
            return False
        sleep_ns(SHORTEST_PAUSE_NS)
    return True


@by_lane
def _choose(fs: Fs, set_index: int, frame_key: int, owner: int) -> tuple[int, int, int]:
    """In one trip, find `rank << WAY_BITS | way` of the best frame to take, its word, and the ways with this key.

    A frame that is changing hands may be about to get the key, and counts among those.
    """
    owners = load(cache.set_field(fs, set_index, Set.OWNERS))
    best, best_word, ways = _KEPT << WAY_BITS, 0, 0
    for way in range(WAYS):
        key, word = cache.key_in(fs, set_index * WAYS + way), cache.state_of(fs, set_index * WAYS + way)
        its_owner = cache.owner_of(owners, way)
        rank = _USED_ROWS if key < 0 else _USED_PAGE
        if word & Frame.ACCESSED == 0:
            rank = _IDLE + (1 if word & Frame.KEYED else 0)
        if cache.has_dirty_cells(word):
            rank = _DIRTY_ROWS
        if its_owner:
            rank = _RESERVED if its_owner == owner else _KEPT
        if (word & _UNAVAILABLE != 0) | (key == frame_key):
            rank = _KEPT
        ways |= (1 if (key == frame_key) | ((key == 0) & (word & Frame.KEYED != 0)) else 0) << way
        if rank << WAY_BITS | way < best:
            best, best_word = rank << WAY_BITS | way, word
    return best, best_word, ways


@by_lane
def _convert(fs: Fs, frame: int, frame_key: int) -> None:
    """Make a BUSY frame an empty row frame, and release it."""
    shape = shape_in(frame_key)
    store(cache.key_address(fs, frame), 0)
    fence()
    for cell in range(cells_of(shape)):
        store(tag_of(fs, frame, shape, cell) + Tag.KEY, 0)
        store(tag_of(fs, frame, shape, cell) + Tag.WORD, 0)
    fence()
    store(cache.key_address(fs, frame), frame_key)
    atomic_and(cache.word_address(fs, frame), ~Frame.ACCESSED)  # Until a row is read again, it is cheap to lose.
    fence()
    cache.release(fs, frame, 0)


@outlined_by_lane
def take_frame(fs: Fs, set_index: int, frame_key: int, owner: int, ways: int, need: int) -> int:
    """Try to add a frame to the `ways` that have its key. Return CONTENDED if they may have changed, or else NONE.

    Or return the way of a frame that it could take once its dirty cells were written back. That is dear, so only a
    reserve or `Need.ANY` asks for it.
    """
    choice, word, present = _choose(fs, set_index, frame_key, owner)
    rank, frame = choice >> WAY_BITS, set_index * WAYS + (choice & (WAYS - 1))
    if present != ways:
        return CONTENDED
    if rank == _KEPT or (need == Need.NONE and rank > _RESERVED) or (need == Need.UNUSED and rank > _IDLE):
        return NONE
    if rank >= _USED_PAGE and need != Need.ANY:
        if rank == _USED_PAGE or (rank == _USED_ROWS and need == Need.RETURNED):
            atomic_and(cache.word_address(fs, frame), ~Frame.ACCESSED)
        return NONE
    if cache.has_dirty_cells(word):
        return choice & (WAYS - 1)
    hand = cache.try_lock(fs, set_index)
    if hand != PENDING:
        if _choose(fs, set_index, frame_key, owner) == (choice, word, ways) and cache.seize(fs, frame, word):
            _convert(fs, frame, frame_key)
            if word & Frame.KEYED:
                count(fs, Counter.EVICTIONS, 1)
        cache.unlock(fs, set_index, hand)
    return CONTENDED
