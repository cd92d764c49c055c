"""`gmmap`: parts of frames, lent to a warp.

A view keeps its frame's key and holds its file open. A writable one marks its range dirty at once, and keeps it so. The
table of views says which warp has which, so that `gmunmap` needs only an address and can refuse a wrong one.

Views may hold half of a set, which leaves the other calls room. A warp that waits for room holds no view, so the warps
that it waits for are not waiting for it; one that holds a view gets ENOMEM.
"""

import errno

from gpufs.device.files import lifecycle
from gpufs.device.io.fetch import fetch
from gpufs.device.io.flush import flush_range
from gpufs.device.io.writeback import MAX_WRITABLE_VIEWS, make_dirty, make_room, view_unit, writable_views
from gpufs.device.layout import (
    NO_ROOM,
    NONE,
    PENDING,
    TAKEN,
    VIEW_BUCKETS,
    WAY_BITS,
    WAYS,
    Counter,
    Frame,
    Fs,
    Inode,
    Reason,
    Set,
    State,
    View,
)
from gpufs.device.rpc.wait import LONGEST_PAUSE_NS, back_off
from gpufs.device.tables import cache, inodes
from gpufs.device.warp.linkage import device
from gpufs.device.warp.primitives import (
    LANES,
    WORD_BYTES,
    Address,
    atomic_add,
    atomic_cas_acquire,
    ballot,
    clock_ns,
    first_bit,
    lane_id,
    load,
    remainder,
    shuffle,
    store,
    warp_id,
)
from gpufs.device.warp.team import count, leads, release_fence, share

_CROWDED = NO_ROOM - 1  # Only the end of another view can help.
_MOST_VIEWS = 1 << 12  # Of a frame. It is checked before it is counted, so the field has room for every warp besides.


@device
def _own_entry(fs: Fs) -> Address:
    """Per lane. Its word of the warp's bucket."""
    return fs.state + State.VIEWS + ((warp_id() & VIEW_BUCKETS - 1) * LANES + lane_id()) * WORD_BYTES


@device
def _entry(frame: int) -> int:
    """Per lane. For a view of this warp that is not writable."""
    return (warp_id() & View.WARP_MASK) << View.WARP_SHIFT | frame << View.FRAME_SHIFT | TAKEN


@device
def _holds_a_view(fs: Fs) -> bool:
    """Per warp."""
    word = load(_own_entry(fs))
    return ballot(fs, word != 0 and word >> View.WARP_SHIFT == warp_id() & View.WARP_MASK) != 0


@device
def _enter(fs: Fs, entry: int) -> int:
    """Per warp. The lane whose word of the bucket now holds the entry, or NONE if the bucket is full."""
    free = ballot(fs, load(_own_entry(fs)) == 0)
    while free:
        lane = first_bit(free)
        if ballot(fs, lane == lane_id() and atomic_cas_acquire(_own_entry(fs), 0, entry) == 0):
            return lane
        free &= free - 1
    return NONE


@device
def _has_room(fs: Fs, set_index: int, frame: int, limit: int) -> bool:
    """Per lane. Whether this frame has a view, or fewer than `limit` of the set's frames have."""
    mapped = 0
    for way in range(WAYS):
        views = cache.state_of(fs, set_index * WAYS + way) & Frame.VIEWS
        if set_index * WAYS + way == frame and views:
            return views < _MOST_VIEWS * Frame.VIEW
        mapped += 1 if views else 0
    return mapped < limit


@device
def _pin_to_view(fs: Fs, frame: int) -> bool:
    """Per lane. Turn a pin into a view if there is room, and drop the pin in any case."""
    seen = cache.change(fs, frame, Frame.VIEW - Frame.PIN)
    if seen & Frame.VIEWS or _has_room(fs, frame >> WAY_BITS, NONE, WAYS // 2 + 1):
        return True
    cache.change(fs, frame, -Frame.VIEW)
    return False


@device
def _try_to_view(fs: Fs, inode: int, size: int, epoch: int, offset: int, length: int) -> tuple[int, int]:
    """Per warp. The bytes that can be viewed and their frame; or 0, an error, PENDING or _CROWDED."""
    key = cache.key_of(inode, offset >> fs.page_shift)
    set_index = cache.set_of(fs, inode, offset >> fs.page_shift)
    frame = NONE
    done = 0
    if leads(fs):
        frame = cache.find(fs, set_index, key)
        if not _has_room(fs, set_index, frame, WAYS // 2):
            done = _CROWDED
        elif frame != NONE and cache.try_pin(fs, frame, key, epoch):
            done = length
            count(fs, Counter.HITS, 1)
    done = share(fs, done)
    if done == 0:
        done = shuffle(fs, fetch(fs, inode, size, epoch, set_index, frame, 0, offset, length if leads(fs) else 0, 1), 0)
        frame = cache.find(fs, set_index, key) if done > 0 and leads(fs) else NONE
    if done == -(errno.ENOMEM | Reason.STUCK) and not share(
        fs, _has_room(fs, set_index, NONE, 1) if leads(fs) else False
    ):
        done = _CROWDED  # Not all of the set is STUCK, and a view will end.
    if done == NO_ROOM:
        cleaned = make_room(fs, set_index if leads(fs) else NONE)
        done = cleaned if cleaned < 0 else PENDING
    if done > 0 and not share(fs, _pin_to_view(fs, frame) if leads(fs) else False):
        done = _CROWDED
    return done, shuffle(fs, frame, 0)


@device
def _make_writable(fs: Fs, inode: int, frame: int, offset: int, length: int) -> int:
    """Per warp. Returns 0, an error or _CROWDED."""
    since_ns = 0
    while not share(fs, cache.try_own(fs, frame, cache.key_in(fs, frame), 0) if leads(fs) else False):
        since_ns = back_off(fs, since_ns, LONGEST_PAUSE_NS)
        if since_ns < 0:
            return since_ns
    if share(fs, writable_views(fs, frame) if leads(fs) else 0) == MAX_WRITABLE_VIEWS:
        if leads(fs):
            cache.release(fs, frame, 0)
        return _CROWDED
    if leads(fs):
        atomic_add(cache.set_field(fs, frame >> WAY_BITS, Set.VIEWS), view_unit(frame))
        inodes.add(fs, inode, Inode.VIEWS, 1)
        inodes.note_written(fs, inode, offset, offset + length)
    make_dirty(fs, inode, frame if leads(fs) else NONE, leads(fs), offset & (1 << fs.page_shift) - 1, length, 0)
    return 0


@device
def _try_to_map(
    fs: Fs, inode: int, size: int, epoch: int, offset: int, length: int, item_bytes: int, writable: int
) -> int:
    """Per warp. As `map_view`, or PENDING or _CROWDED."""
    length, frame = _try_to_view(fs, inode, size, epoch, offset, length)
    if length <= 0:
        return length
    length -= remainder(length, item_bytes)  # To nothing, if another program has just truncated the file.
    lane = _enter(fs, _entry(frame) | writable) if length else NONE
    error = _make_writable(fs, inode, frame, offset, length) if writable and lane != NONE else 0
    if lane == NONE or error:
        if lane == lane_id():
            store(_own_entry(fs), 0)
        if leads(fs):
            cache.change(fs, frame, -Frame.VIEW)
        return _CROWDED if length and lane == NONE else error
    if leads(fs):
        inodes.add(fs, inode, Inode.OPENS, 1)
    return (frame << fs.page_shift) + (offset & (1 << fs.page_shift) - 1) << View.SIZE_BITS | length


@device
def map_view(
    fs: Fs, inode: int, size: int, epoch: int, offset: int, length: int, item_bytes: int, writable: int
) -> int:
    """Per warp. Map whole items of one page. `writable` is View.WRITABLE or 0. Returns as View says, or an error."""
    since_ns = 0
    while since_ns >= 0:
        result = _try_to_map(fs, inode, size, epoch, offset, length, item_bytes, writable)
        if result > PENDING:
            return result
        if result == _CROWDED and _holds_a_view(fs):
            return -(errno.ENOMEM | Reason.QUIET)
        since_ns = back_off(fs, since_ns, LONGEST_PAUSE_NS)
    return since_ns


@device
def find_view(fs: Fs, address: Address) -> tuple[int, int]:
    """Per warp. The frame of this warp's view at an address, or NONE; and the lane whose word stands for it."""
    frame = address - fs.pages >> fs.page_shift
    word = load(_own_entry(fs))
    entry = _entry(frame) if 0 <= frame < fs.set_count * WAYS else NONE
    # Of two views of one page we cannot tell which is meant, so the writable one is kept for as long as either is.
    lanes = ballot(fs, word == entry)
    if lanes == 0:
        lanes = ballot(fs, word == entry | View.WRITABLE)
    return frame if lanes else NONE, first_bit(lanes)


@device
def sync_view(fs: Fs, frame: int) -> int:
    """Per warp. Returns 0 or an error."""
    key = cache.key_in(fs, frame)
    offset = cache.page_number(key) << fs.page_shift
    if inodes.agreed(fs, cache.inode_of(key), Inode.SCRATCH):
        return 0
    return min(flush_range(fs, cache.inode_of(key), offset, offset + 1), 0)


@device
def unmap_view(fs: Fs, frame: int, lane: int) -> int:
    """Per warp, with what `find_view` gave. Returns 0, an error, or PENDING if another warp took that word first."""
    inode = cache.inode_of(cache.key_in(fs, frame))
    word = 0
    if lane == lane_id():
        word = load(_own_entry(fs))
        if word & ~View.WRITABLE != _entry(frame) or atomic_cas_acquire(_own_entry(fs), word, 0) != word:
            word = 0
    word = shuffle(fs, word, lane)
    if word == 0:
        return PENDING
    release_fence(
        fs
    )  # The view's loads and stores come before any write-back that finds it gone, and the frame's next use.
    if leads(fs):
        if word & View.WRITABLE:
            atomic_add(cache.set_field(fs, frame >> WAY_BITS, Set.VIEWS), -view_unit(frame))
        cache.change(fs, frame, -Frame.VIEW)
        store(fs.state + State.PROGRESS_NS, clock_ns())
    return lifecycle.end_view(fs, inode, word & View.WRITABLE)
