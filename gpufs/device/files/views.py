"""`gmmap`: parts of frames that a warp uses in place.

A view keeps its frame's key and holds its file open. A writable one marks its range dirty at once, and keeps it so. The
table of views says which warp has which, so that `gmunmap` needs only an address and can refuse a wrong one.

Views may hold half of a set, which leaves the other calls room. A warp that waits for room holds no view, so the warps
that it waits for are not waiting for it; one that holds a view gets ENOMEM.
"""

import errno

from gpufs.device import layout
from gpufs.device.codes import Reason
from gpufs.device.files import lifecycle
from gpufs.device.io.fetch import Lookup, Purpose, fetch
from gpufs.device.io.flush import flush_range
from gpufs.device.io.pieces import with_length
from gpufs.device.io.row_flush import settle_for_warp
from gpufs.device.io.writeback import MAX_WRITABLE_VIEWS, make_dirty, make_room, view_unit, writable_views
from gpufs.device.layout import TAKEN, WAYS, WRITES_CELLS, Counter, Frame, Fs, Inode, Set, State, View
from gpufs.device.rpc.wait import LONGEST_PAUSE_NS, back_off
from gpufs.device.tables import cache, inodes
from gpufs.device.tables.descriptors import inode_of
from gpufs.device.values import DIRTY_VICTIM, NONE, PENDING, SET_BLOCKED, TOO_MANY_VIEWS, Address, File, Span
from gpufs.device.warp.atomics import atomic_add, atomic_cas_acquire
from gpufs.device.warp.lanes import ballot, first_bit, lane_id, shuffle, warp_id
from gpufs.device.warp.linkage import by_lane, by_warp
from gpufs.device.warp.memory import load, store
from gpufs.device.warp.primitives import LANES, WORD_BYTES, clock_ns, remainder
from gpufs.device.warp.team import broadcast, count, leads, release_fence

_MOST_VIEWS = 1 << 12  # Of a frame. It is checked before it is counted, so the field has room for every warp besides.


@by_lane
def _lane_entry(fs: Fs) -> Address:
    """This lane's word of the warp's bucket."""
    return fs.state + State.VIEWS + ((warp_id() & (layout.VIEW_BUCKETS - 1)) * LANES + lane_id()) * WORD_BYTES


@by_lane
def _entry(frame: int) -> int:
    """The word that stands for a view of this warp that is not writable."""
    return (warp_id() & View.WARP_MASK) << View.WARP_SHIFT | frame << View.FRAME_SHIFT | TAKEN


@by_warp
def _holds_a_view(fs: Fs) -> bool:
    word = load(_lane_entry(fs))
    return ballot(fs, word != 0 and word >> View.WARP_SHIFT == warp_id() & View.WARP_MASK) != 0


@by_warp
def _enter(fs: Fs, entry: int) -> int:
    """Put an entry in the warp's bucket. Return the lane whose word holds it, or NONE if the bucket is full."""
    free = ballot(fs, load(_lane_entry(fs)) == 0)
    while free:
        lane = first_bit(free)
        if ballot(fs, lane == lane_id() and atomic_cas_acquire(_lane_entry(fs), 0, entry) == 0):
            return lane
        free &= free - 1
    return NONE


@by_lane
def _has_room(fs: Fs, set_index: int, frame: int) -> bool:
    """Whether this frame, or NONE, may get one more view."""
    views = cache.state_of(fs, frame) & Frame.VIEWS if frame != NONE else 0
    return views < _MOST_VIEWS * Frame.VIEW if views else cache.count_mapped(fs, set_index, NONE) < WAYS // 2


@by_lane
def _ref_to_view(fs: Fs, frame: int) -> bool:
    """Turn a reference into a view if there is room, and drop the reference in any case."""
    seen = cache.change(fs, frame, Frame.VIEW - Frame.REF)
    if seen & Frame.VIEWS or cache.count_mapped(fs, frame >> layout.WAY_BITS, NONE) <= WAYS // 2:
        return True
    cache.change(fs, frame, -Frame.VIEW)
    return False


@by_warp
def _try_to_view(fs: Fs, file: File, piece: Span) -> tuple[int, int]:
    """Count a view on a frame. Return its bytes, or an error, PENDING or TOO_MANY_VIEWS; and the frame."""
    inode, page = inode_of(file.word), piece.offset >> fs.page_shift
    key, set_index = cache.key_of(inode, page), cache.set_of(fs, inode, page)
    frame = NONE
    done = 0
    if leads(fs):
        frame = cache.find(fs, set_index, key)
        if not _has_room(fs, set_index, frame):
            done = TOO_MANY_VIEWS
        elif frame != NONE and cache.try_ref(fs, frame, key, file.epoch):
            done = piece.length
            count(fs, Counter.HITS, 1)
    done = broadcast(fs, done)
    if done == 0:
        missed = with_length(piece, piece.length if leads(fs) else 0)
        done = shuffle(fs, fetch(fs, file, missed, Lookup(set_index, frame), Purpose.MAP), 0)
        frame = cache.find(fs, set_index, key) if done > 0 and leads(fs) else NONE
    if done == SET_BLOCKED:  # If the set has a view, that will end. If not, all of it is STUCK.
        has_no_view = broadcast(fs, leads(fs) and cache.count_mapped(fs, set_index, NONE) == 0)
        done = -(errno.ENOMEM | Reason.STUCK) if has_no_view else TOO_MANY_VIEWS
    if done == DIRTY_VICTIM:
        cleaned = make_room(fs, set_index if leads(fs) else NONE)
        done = cleaned if cleaned < 0 else PENDING
    if done > 0 and not broadcast(fs, leads(fs) and _ref_to_view(fs, frame)):
        done = TOO_MANY_VIEWS
    return done, shuffle(fs, frame, 0)


@by_warp
def _make_writable(fs: Fs, inode: int, frame: int, offset: int, length: int) -> int:
    """Count a writable view, and mark its range dirty. Return 0, an error or TOO_MANY_VIEWS."""
    since_ns = 0
    while not broadcast(fs, cache.try_own(fs, frame, cache.key_in(fs, frame), 0) if leads(fs) else False):
        since_ns = back_off(fs, since_ns, LONGEST_PAUSE_NS)
        if since_ns < 0:
            return since_ns
    if broadcast(fs, writable_views(fs, frame) if leads(fs) else 0) == MAX_WRITABLE_VIEWS:
        if leads(fs):
            cache.release(fs, frame, 0)
        return TOO_MANY_VIEWS
    if leads(fs):
        atomic_add(cache.set_field(fs, frame >> layout.WAY_BITS, Set.VIEWS), view_unit(frame))
        inodes.add(fs, inode, Inode.VIEWS, 1)
        inodes.note_written(fs, inode, offset, offset + length)
    make_dirty(fs, inode, frame if leads(fs) else NONE, leads(fs), offset & ((1 << fs.page_shift) - 1), length, 0)
    return 0


@by_warp
def _settled(fs: Fs, file: File, piece: Span) -> File:
    """The file, once the cells that overlap a piece and are dirty by now have been written back; or an error."""
    writes_cells = inodes.team_get(fs, inode_of(file.word), Inode.EPOCH) & WRITES_CELLS
    if writes_cells == 0:
        return file
    return settle_for_warp(fs, File(file.word, file.size, writes_cells), piece)


@by_warp
def _try_to_map(fs: Fs, file: File, piece: Span, item_bytes: int, writable: int) -> int:
    """Try `map_view` once. It may also return PENDING or TOO_MANY_VIEWS."""
    inode, offset = inode_of(file.word), piece.offset
    length, frame = _try_to_view(fs, file, piece)
    if length <= 0:
        return length
    release_fence(fs)  # With the one in `dirty_cells.make_dirty`: a row's writer sees the view, or we see its cell.
    now = _settled(fs, file, piece)
    is_outdated = now.epoch & WRITES_CELLS != 0 and not cache.is_ready(cache.state_of(fs, frame), now.epoch)
    if now.word < 0 or ballot(fs, is_outdated):
        if leads(fs):
            cache.change(fs, frame, -Frame.VIEW)
        return now.word if now.word < 0 else PENDING
    length -= remainder(length, item_bytes)  # To nothing, if another program has just truncated the file.
    lane = _enter(fs, _entry(frame) | (View.WRITABLE if writable else 0)) if length else NONE
    error = _make_writable(fs, inode, frame, offset, length) if writable and lane != NONE else 0
    if lane == NONE or error:
        if lane == lane_id():
            store(_lane_entry(fs), 0)
        if leads(fs):
            cache.change(fs, frame, -Frame.VIEW)
        return TOO_MANY_VIEWS if length and lane == NONE else error
    if leads(fs):
        inodes.add(fs, inode, Inode.OPENS, 1)
    return ((frame << fs.page_shift) + (offset & ((1 << fs.page_shift) - 1))) << layout.VIEW_SIZE_BITS | length


@by_warp
def map_view(fs: Fs, file: File, piece: Span, item_bytes: int, writable: int) -> int:
    """Map whole items of one page. Return as VIEW_SIZE_BITS says, or an error."""
    since_ns = 0
    while since_ns >= 0:
        file = _settled(fs, file, piece)
        result = file.word if file.word < 0 else _try_to_map(fs, file, piece, item_bytes, writable)
        if result > PENDING:
            return result
        if result == TOO_MANY_VIEWS and _holds_a_view(fs):
            return -(errno.ENOMEM | Reason.QUIET)
        since_ns = back_off(fs, since_ns, LONGEST_PAUSE_NS)
    return since_ns


@by_warp
def find_view(fs: Fs, address: Address) -> tuple[int, int]:
    """The frame of this warp's view at an address, or NONE; and the lane whose word stands for it."""
    frame = (address - fs.pages) >> fs.page_shift
    word = load(_lane_entry(fs))
    entry = _entry(frame) if 0 <= frame < fs.set_count * WAYS else NONE
    # Of two views of one page we cannot tell which is meant, so the writable one is kept for as long as either is.
    lanes = ballot(fs, word == entry)
    if lanes == 0:
        lanes = ballot(fs, word == entry | View.WRITABLE)
    return frame if lanes else NONE, first_bit(lanes)


@by_warp
def sync_view(fs: Fs, frame: int) -> int:
    """Write a view's page back. Return 0 or an error."""
    key = cache.key_in(fs, frame)
    offset = cache.page_number(key) << fs.page_shift
    if inodes.team_get(fs, cache.inode_of(key), Inode.SCRATCH):
        return 0
    return min(flush_range(fs, cache.inode_of(key), offset, offset + 1), 0)


@by_warp
def unmap_view(fs: Fs, frame: int, lane: int) -> int:
    """End the view that `find_view` gave. Return 0, an error, or PENDING if another warp took that word first."""
    inode = cache.inode_of(cache.key_in(fs, frame))
    word = 0
    if lane == lane_id():
        word = load(_lane_entry(fs))
        if word & ~View.WRITABLE != _entry(frame) or atomic_cas_acquire(_lane_entry(fs), word, 0) != word:
            word = 0
    word = shuffle(fs, word, lane)
    if word == 0:
        return PENDING
    release_fence(fs)  # The view's accesses come before any write-back that finds it gone, and the frame's next use.
    if leads(fs):
        if word & View.WRITABLE:
            atomic_add(cache.set_field(fs, frame >> layout.WAY_BITS, Set.VIEWS), -view_unit(frame))
        cache.change(fs, frame, -Frame.VIEW)
        store(fs.state + State.PROGRESS_NS, clock_ns())
    return lifecycle.end_view(fs, inode, word & View.WRITABLE)
