"""The inodes of files: their sizes, their epochs, what has been written to them, and their locks.

A frame serves a call only if it was filled in the call's own epoch, so raising a file's epoch forgets its clean bytes.
Epochs never start again, not even when an inode passes to another file.

A holder of an inode's lock may wait for a slot or a frame, but for no other lock.
"""

from gpufs.device.layout import MAX_FILE_BYTES, PAGE_BITS, PENDING, Fs, Inode
from gpufs.device.rpc.wait import LONGEST_PAUSE_NS, SHORTEST_PAUSE_NS, pause
from gpufs.device.warp.linkage import device, outlined_for_lanes
from gpufs.device.warp.primitives import (
    FOLD_BITS,
    Address,
    atomic_add,
    atomic_cas_acquire,
    atomic_max,
    fence,
    load,
    load_acquire,
    load_pair_acquire,
    store,
    sync,
)
from gpufs.device.warp.team import leads, share

_LOCK_PAUSE_NS = 50_000


@device
def field(fs: Fs, inode: int, offset: int) -> Address:
    """Per lane."""
    return fs.files + inode * Inode.BYTES + offset


@device
def get(fs: Fs, inode: int, offset: int) -> int:
    """Per lane."""
    return load(field(fs, inode, offset))


@device
def agreed(fs: Fs, inode: int, offset: int) -> int:
    """Per team. A field that may be changing, as the leader sees it."""
    return share(fs, load_acquire(field(fs, inode, offset)) if leads(fs) else 0)


@device
def add(fs: Fs, inode: int, offset: int, amount: int) -> int:
    """Per lane. Returns the old value."""
    return atomic_add(field(fs, inode, offset), amount)


@device
def raise_to(fs: Fs, inode: int, offset: int, value: int) -> None:
    """Per lane. Looking first spares the word most of its atomics."""
    if get(fs, inode, offset) < value:
        atomic_max(field(fs, inode, offset), value)


@outlined_for_lanes
def pause_for_resize(fs: Fs, since_ns: int) -> int:
    """Per lane."""
    return pause(fs, since_ns, SHORTEST_PAUSE_NS, LONGEST_PAUSE_NS, False)


@device
def snapshot(fs: Fs, inode: int, waits: bool) -> tuple[int, int]:
    """Per lane. The file's size, or an error, and the epoch in which it had that size.

    The pair must match, or the zeros after the end of one version of the file could pass for bytes of another. So the
    epoch is odd while `resize` runs. Unless it `waits` for that to end, the error is PENDING.
    """
    since_ns = 0
    while since_ns >= 0:
        epoch = load(field(fs, inode, Inode.EPOCH))
        pair = load_pair_acquire(field(fs, inode, Inode.EPOCH))  # The two loads overlap, and cost one trip.
        if epoch & 1 == 0 and (pair ^ epoch) & (1 << FOLD_BITS) - 1 == 0:
            return pair >> FOLD_BITS, epoch
        since_ns = pause_for_resize(fs, since_ns) if waits else PENDING
    return since_ns, 0


@device
def resize(fs: Fs, inode: int, size: int, grow_only: bool) -> None:
    """Per lane, with the lock. Begin a new epoch."""
    atomic_add(field(fs, inode, Inode.EPOCH), 1)
    atomic_add(field(fs, inode, Inode.CHANGES), 1)
    fence()
    if grow_only:
        atomic_max(field(fs, inode, Inode.SIZE), min(size, MAX_FILE_BYTES))
    else:
        store(field(fs, inode, Inode.SIZE), min(size, MAX_FILE_BYTES))
    fence()
    atomic_add(field(fs, inode, Inode.EPOCH), 1)


@device
def invalidate(fs: Fs, inode: int) -> None:
    """Per lane. Begin a new epoch at the same size."""
    atomic_add(field(fs, inode, Inode.EPOCH), 2)


@device
def is_being_written(fs: Fs, inode: int) -> bool:
    """Per lane. If so before a request is sent, what the host's file lacks is a hole, not another's truncation."""
    return get(fs, inode, Inode.WRITING) != 0


@device
def note_written(fs: Fs, inode: int, offset: int, end: int) -> None:
    """Per lane, before these bytes are written."""
    first, last = (1 << PAGE_BITS) - (offset >> fs.page_shift), (end - 1 >> fs.page_shift) + 1
    seen_first, seen_last = get(fs, inode, Inode.WRITTEN_FROM), get(fs, inode, Inode.WRITTEN_END)  # In one trip.
    if seen_first < first:
        atomic_max(field(fs, inode, Inode.WRITTEN_FROM), first)
    if seen_last < last:
        atomic_max(field(fs, inode, Inode.WRITTEN_END), last)


@device
def written_pages(fs: Fs, inode: int) -> tuple[int, int]:
    """Per team. A range that holds every dirty page."""
    return (1 << PAGE_BITS) - agreed(fs, inode, Inode.WRITTEN_FROM), agreed(fs, inode, Inode.WRITTEN_END)


@device
def _wait_for_lock(fs: Fs, lock: Address) -> int:
    """Per lane."""
    since_ns = 0
    while since_ns >= 0:
        if load(lock) == 0 and atomic_cas_acquire(lock, 0, 1) == 0:
            return 0
        since_ns = pause(fs, since_ns, SHORTEST_PAUSE_NS, _LOCK_PAUSE_NS, False)
    return since_ns


@device
def lock(fs: Fs, inode: int) -> int:
    """Per warp. Returns 0 with the lock, or an error without it."""
    return share(fs, _wait_for_lock(fs, field(fs, inode, Inode.LOCK)) if leads(fs) else 0)


@device
def unlock(fs: Fs, inode: int) -> None:
    """Per warp."""
    sync(fs)
    if leads(fs):
        fence()
        store(field(fs, inode, Inode.LOCK), 0)
