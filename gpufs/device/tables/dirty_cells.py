"""Cells that hold a row which the host does not have yet, and the locks of those who write rows.

A cell is DIRTY only with one whole row. It is counted in its frame, which therefore keeps its key, and in its inode.

A writer holds its row's *lock*, so a row is never DIRTY in two cells. The locks are bits of one table, picked by a
hash. They are only tried, and a team gives up all that it has before it tries for more.

Other copies of the row may be older: a second cell, or a page. They are outdated before the cell becomes clean, and
until then no call uses them.
"""

from gpufs.device.layout import ROW_LOCK_WORDS, Cell, Frame, Fs, Inode, State, Tag
from gpufs.device.tables import cache, cells, inodes, row_frames
from gpufs.device.tables.row_frames import Column, frame_in, tag_in
from gpufs.device.values import Address
from gpufs.device.warp.atomics import atomic_and, atomic_or, atomic_or_acquire
from gpufs.device.warp.hashing import mix
from gpufs.device.warp.lanes import ballot, count_bits, first_bit, lane_id, match
from gpufs.device.warp.linkage import by_lane, by_team
from gpufs.device.warp.memory import fence, load, load_acquire, store
from gpufs.device.warp.primitives import WORD_BYTES
from gpufs.device.warp.team import release_fence

_LOCK_BITS = 5  # A word has two to this power.


@by_lane
def _lock_of(fs: Fs, inode: int, offset: int) -> tuple[Address, int]:
    """A row's word of the table, and its bit there."""
    number = mix(cache.key_of(inode, cache.page_number(offset)))
    word = fs.state + State.ROW_LOCKS + ((number >> _LOCK_BITS) & (ROW_LOCK_WORDS - 1)) * WORD_BYTES
    return word, 1 << (number & ((1 << _LOCK_BITS) - 1))


@by_lane
def try_lock(fs: Fs, inode: int, offset: int) -> bool:
    word, bit = _lock_of(fs, inode, offset)
    return atomic_or_acquire(word, bit) & bit == 0


@by_lane
def unlock(fs: Fs, inode: int, offset: int) -> None:
    """After `release_fence`."""
    word, bit = _lock_of(fs, inode, offset)
    atomic_and(word, ~bit)


@by_team
def _count_in_inodes(fs: Fs, inode: int, counts: bool, sign: int) -> None:
    lanes = ballot(fs, counts) & match(fs, inode)
    if lane_id() == first_bit(lanes):
        inodes.add(fs, inode, Inode.DIRTY, sign * count_bits(lanes))


@by_team
def make_dirty(fs: Fs, column: Column, way: int) -> int:
    """Mark each per-lane BUSY cell that the team has written, unless its way is negative. Return its former word."""
    word = atomic_or(tag_in(column, way) + Tag.WORD, Cell.DIRTY) if way >= 0 else Cell.DIRTY + 0
    if word & Cell.DIRTY == 0:
        cache.change(fs, frame_in(column, way), Frame.EPOCH)
    _count_in_inodes(fs, cache.inode_of(column.key), word & Cell.DIRTY == 0, 1)
    release_fence(fs)
    return word


@by_lane
def release(fs: Fs, column: Column, way: int, word: int, epoch: int, serial: int) -> None:
    """End a write, by the word that `make_dirty` gave. Pairs with `find`."""
    uses = min((word & Cell.USES) + Cell.USE, Cell.USES + 0) if word & Cell.DIRTY else word & Cell.USES
    marks = cells.stamp(epoch) | (serial & cells.SERIAL_MASK) * Cell.SERIAL | Cell.DIRTY
    store(tag_in(column, way) + Tag.WORD, marks | uses | (word & Cell.STUCK))
    if cache.state_of(fs, frame_in(column, way)) & Frame.ACCESSED == 0:
        cache.touch(fs, frame_in(column, way))
    cache.unref(fs, frame_in(column, way))


@by_lane
def next_dirty(fs: Fs, frame: int, frame_key: int, cell: int, inode: int, start: int, end: int) -> tuple[int, int]:
    """With a reference to a frame, find its first DIRTY cell from this one on that overlaps a range of a file.

    Return it and its word, which is 0 if there is none. A negative `inode` stands for all files.
    """
    shape = row_frames.shape_in(frame_key)
    while cell < row_frames.cells_of(shape):
        tag = row_frames.tag_of(fs, frame, shape, cell)
        word = load_acquire(tag + Tag.WORD)
        key = load(tag + Tag.KEY) if word & Cell.DIRTY else 0
        overlaps = start - row_frames.cell_bytes_of(shape) < row_frames.offset_in(frame_key, key) < end
        if key and overlaps and (inode < 0 or inode == cache.inode_of(key)):
            return cell, word
        cell += 1
    return cell, 0


@by_lane
def outdate_copies(fs: Fs, column: Column, frame: int) -> None:
    """Once the host has the row of this frame's BUSY cell, keep calls from older copies of it."""
    others = cells.ways_holding(fs, column) & ~(1 << (frame - frame_in(column, 0)))
    while others:
        way, others = first_bit(others), others & (others - 1)
        cells.forget_cell(fs, frame_in(column, way), column.frame_key, tag_in(column, way))
    inode, offset = cache.inode_of(column.key), row_frames.offset_in(column.frame_key, column.key)
    last = offset + row_frames.cell_bytes_of(row_frames.shape_in(column.frame_key)) - 1
    for page in range(offset >> fs.page_shift, (last >> fs.page_shift) + 1):
        if not cache.try_outdate(fs, inode, page):
            inodes.invalidate(fs, inode)


@by_team
def make_clean(fs: Fs, frame: int, tag: Address, inode: int, cleans: bool) -> None:
    """Take DIRTY from each per-lane cell that `cleans`. It stays BUSY."""
    release_fence(fs)
    _count_in_inodes(fs, inode, cleans, -1)  # First: a close that finds no dirty cell must count none either.
    release_fence(fs)
    if cleans:
        if atomic_and(tag + Tag.WORD, ~(Cell.DIRTY | Cell.STUCK)) & Cell.STUCK:
            atomic_and(cache.word_address(fs, frame), ~Frame.STUCK)  # Another such cell sets it again when it is tried.
        cache.change(fs, frame, -Frame.EPOCH)


@by_lane
def make_stuck(fs: Fs, frame: int, tag: Address, inode: int) -> None:
    """Note that the write-back of a BUSY cell has failed."""
    inodes.add(fs, inode, Inode.FAILURES, 1)
    atomic_or(cache.word_address(fs, frame), Frame.STUCK)
    atomic_or(tag + Tag.WORD, Cell.STUCK)
    fence()
