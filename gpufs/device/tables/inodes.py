"""Inodes: each file's size and epoch, what has been written to it, and its lock.

A frame serves a call only if it was filled in the call's own epoch, so raising a file's epoch forgets its clean bytes.
Epochs never start again, not even when an inode passes to another file. `sweeps` says why their low bits are enough.

A holder of an inode's lock may wait for a slot or a frame, but for no other lock.
"""

from gpufs.device.layout import MAX_FILE_BYTES, PAGE_BITS, WRITES_CELLS, Fs, Inode, State
from gpufs.device.rpc.wait import LONGEST_PAUSE_NS, SHORTEST_PAUSE_NS, pause
from gpufs.device.tables.sweeps import sweep_if_due
from gpufs.device.values import PENDING, Address, File
from gpufs.device.warp.atomics import atomic_add, atomic_cas_acquire, atomic_max, atomic_or
from gpufs.device.warp.lanes import sync
from gpufs.device.warp.linkage import by_lane, by_team, by_warp, outlined_by_lane
from gpufs.device.warp.memory import fence, load, load_acquire, load_pair_acquire, store
from gpufs.device.warp.primitives import FOLD_BITS
from gpufs.device.warp.team import broadcast, leads

_LOCK_PAUSE_NS = 50_000


@by_lane
def field(fs: Fs, inode: int, offset: int) -> Address:
    return fs.inodes + inode * Inode.BYTES + offset


@by_lane
def get(fs: Fs, inode: int, offset: int) -> int:
    return load(field(fs, inode, offset))


@by_lane
def put(fs: Fs, inode: int, offset: int, value: int) -> None:
    store(field(fs, inode, offset), value)


@by_team
def team_get(fs: Fs, inode: int, offset: int) -> int:
    """Load a field that may be changing, as the leader sees it."""
    return broadcast(fs, load_acquire(field(fs, inode, offset)) if leads(fs) else 0)


@by_lane
def has_dirty_pages(fs: Fs, inode: int) -> bool:
    """Whether a file has dirty pages. If not, all that their write-backs did is visible."""
    return fs.masks != 0 and load_acquire(field(fs, inode, Inode.DIRTY_PAGES)) != 0


@by_lane
def _end_epoch(fs: Fs, inode: int, amount: int) -> None:
    sweep_if_due(fs, inode, atomic_add(field(fs, inode, Inode.EPOCH), amount))


@by_lane
def take_grid(fs: Fs, inode: int, epoch: int, grid: int) -> bool:
    """With a writable descriptor, say whether the rows of this grid may be dirty in cells. The first to ask may."""
    known = get(fs, inode, Inode.GRID) or atomic_cas_acquire(field(fs, inode, Inode.GRID), 0, grid) or grid
    if known == grid and epoch & WRITES_CELLS == 0:
        fence()
        atomic_or(field(fs, inode, Inode.EPOCH), WRITES_CELLS)
    return known == grid


@by_lane
def has_grid(fs: Fs, inode: int, epoch: int, grid: int) -> bool:
    """Whether it is this grid that WRITES_CELLS in that epoch."""
    return load_acquire(field(fs, inode, Inode.GRID)) == grid and get(fs, inode, Inode.EPOCH) == epoch


@by_lane
def end_grid(fs: Fs, inode: int) -> None:
    """With the lock and no writer, begin an epoch without WRITES_CELLS. That ends the stale cells of other grids."""
    if get(fs, inode, Inode.EPOCH) & WRITES_CELLS:
        _end_epoch(fs, inode, 2 - WRITES_CELLS)
        fence()
        put(fs, inode, Inode.GRID, 0)


@by_lane
def add(fs: Fs, inode: int, offset: int, amount: int) -> int:
    """Add to a field, and return its old value."""
    return atomic_add(field(fs, inode, offset), amount)


@by_lane
def raise_to(fs: Fs, inode: int, offset: int, value: int) -> None:
    """Raise a field to at least this value. Looking first spares the word most of its atomics."""
    if get(fs, inode, offset) < value:
        atomic_max(field(fs, inode, offset), value)


@outlined_by_lane
def pause_for_resize(fs: Fs, since_ns: int) -> int:
    return pause(fs, since_ns, SHORTEST_PAUSE_NS, LONGEST_PAUSE_NS, False)


@by_lane
def snapshot(fs: Fs, inode: int, waits: bool) -> tuple[int, int]:
    """The file's size, or an error, and the epoch in which it had that size.

    The pair must match, or the zeros after the end of one version of the file could pass for bytes of another. So the
    epoch is odd during a resize. Unless it `waits` for that to end, the error is PENDING.
    """
    since_ns = 0
    while since_ns >= 0:
        epoch = load(field(fs, inode, Inode.EPOCH))
        pair = load_pair_acquire(field(fs, inode, Inode.EPOCH))  # The two loads overlap, and cost one trip.
        if epoch & 1 == 0 and (pair ^ epoch) & ((1 << FOLD_BITS) - 1) == 0:
            return pair >> FOLD_BITS, epoch
        since_ns = pause_for_resize(fs, since_ns) if waits else PENDING
    return since_ns, 0


@by_lane
def begin_resize(fs: Fs, inode: int) -> None:
    """With the lock, make new calls on the file wait until `end_resize`."""
    atomic_add(field(fs, inode, Inode.EPOCH), 1)
    atomic_add(field(fs, inode, Inode.CHANGES), 1)
    fence()


@by_lane
def end_resize(fs: Fs, inode: int) -> None:
    fence()
    _end_epoch(fs, inode, 1)


@by_lane
def resize(fs: Fs, inode: int, size: int, grow_only: bool) -> None:
    """With the lock, take a size that the host's file has had, and begin a new epoch."""
    size = min(size, MAX_FILE_BYTES)
    begin_resize(fs, inode)
    if grow_only:
        atomic_max(field(fs, inode, Inode.HOST_SIZE), size)
        atomic_max(field(fs, inode, Inode.SIZE), size)
    else:
        put(fs, inode, Inode.SIZE, size)
        fence()  # A miss that sees a lower HOST_SIZE must see this, or it would take what was cut for a hole.
        put(fs, inode, Inode.HOST_SIZE, size)
    end_resize(fs, inode)


@by_lane
def invalidate(fs: Fs, inode: int) -> None:
    """Begin a new epoch at the same size."""
    _end_epoch(fs, inode, 2)


@by_lane
def note_written(fs: Fs, inode: int, offset: int, end: int) -> None:
    """Widen the inode's written range, before these bytes are written."""
    first, last = (1 << PAGE_BITS) - (offset >> fs.page_shift), ((end - 1) >> fs.page_shift) + 1
    seen_first, seen_last = get(fs, inode, Inode.WRITTEN_FROM), get(fs, inode, Inode.WRITTEN_END)  # In one trip.
    if seen_first < first:
        atomic_max(field(fs, inode, Inode.WRITTEN_FROM), first)
    if seen_last < last:
        atomic_max(field(fs, inode, Inode.WRITTEN_END), last)


@by_lane
def may_be_written(fs: Fs, inode: int, page: int) -> bool:
    """Whether a page lies in the written range. If that has ended instead, the new State.WRITE_ENDS is visible."""
    if fs.masks == 0:
        return False
    first = (1 << PAGE_BITS) - load_acquire(field(fs, inode, Inode.WRITTEN_FROM))
    return first <= page < load_acquire(field(fs, inode, Inode.WRITTEN_END))


@by_lane
def end_written(fs: Fs, inode: int) -> None:
    """With the lock, empty the written range, once the host has all its bytes."""
    if get(fs, inode, Inode.WRITTEN_END):
        fence()
        atomic_add(fs.state + State.WRITE_ENDS, 1)
        fence()
    put(fs, inode, Inode.WRITTEN_FROM, 0)
    put(fs, inode, Inode.WRITTEN_END, 0)


@by_lane
def note_stored(fs: Fs, file: File, inode: int, end: int) -> None:
    """Note that the host has taken bytes that end here, unless a truncation has since cut them off."""
    raise_to(fs, inode, Inode.HOST_SIZE, end if end > file.size else min(end, get(fs, inode, Inode.SIZE)))


@by_team
def written_pages(fs: Fs, inode: int) -> tuple[int, int]:
    """A range of pages that holds every dirty one."""
    return (1 << PAGE_BITS) - team_get(fs, inode, Inode.WRITTEN_FROM), team_get(fs, inode, Inode.WRITTEN_END)


@by_lane
def try_lock(fs: Fs, inode: int) -> bool:
    return get(fs, inode, Inode.LOCK) == 0 and atomic_cas_acquire(field(fs, inode, Inode.LOCK), 0, 1) == 0


@by_lane
def _wait_for_lock(fs: Fs, inode: int) -> int:
    since_ns = 0
    while since_ns >= 0:
        if try_lock(fs, inode):
            return 0
        since_ns = pause(fs, since_ns, SHORTEST_PAUSE_NS, _LOCK_PAUSE_NS, False)
    return since_ns


@by_warp
def lock(fs: Fs, inode: int) -> int:
    """Take the inode's lock and return 0, or return an error without it."""
    return broadcast(fs, _wait_for_lock(fs, inode) if leads(fs) else 0)


@by_team
def unlock(fs: Fs, inode: int) -> None:
    sync(fs)
    if leads(fs):
        fence()
        put(fs, inode, Inode.LOCK, 0)
