"""The records of files: their sizes and epochs, and who holds them open.

A frame serves a call only if it was filled in the call's own epoch, so raising a file's epoch forgets its clean bytes.
The server gives each OPEN a version, and a new version raises the epoch. Epochs never start again, not even when a
record passes to another file.

The server keeps a file open while it has granted more opens than were returned. The last close returns the grants that
the record has counted, so an open whose reply is still on its way keeps the file.

A holder of a record's lock may wait for a slot or a frame, but for no other lock.
"""

from gpufs.device import ring
from gpufs.device.layout import MAX_FILE_BYTES, Fs, Record
from gpufs.device.linkage import device, outlined, outlined_for_lanes
from gpufs.device.primitives import (
    FOLD_BITS,
    Address,
    atomic_add,
    atomic_cas_acquire,
    fence,
    load,
    load_pair_acquire,
    store,
    sync_warp,
)
from gpufs.device.wait import LONGEST_PAUSE_NS, SHORTEST_PAUSE_NS, pause
from gpufs.device.warp import leads, share
from rpc_server.protocol import Op

_LOCK_PAUSE_NS = 50_000


@device
def field(fs: Fs, record: int, offset: int) -> Address:
    """Per lane."""
    return fs.files + record * Record.BYTES + offset


@outlined_for_lanes
def pause_for_resize(fs: Fs, since_ns: int) -> int:
    """Per lane."""
    return pause(fs, since_ns, SHORTEST_PAUSE_NS, LONGEST_PAUSE_NS, False)


@device
def snapshot(fs: Fs, record: int) -> tuple[int, int]:
    """Per lane. The file's size, or an error, and the epoch in which it had that size.

    The pair must match, or the zeros after the end of one version of the file could pass for bytes of another. So the
    epoch is odd while `_resize` runs.
    """
    since_ns = 0
    while since_ns >= 0:
        epoch = load(field(fs, record, Record.EPOCH))
        pair = load_pair_acquire(field(fs, record, Record.EPOCH))  # The two loads overlap, and cost one trip.
        if epoch & 1 == 0 and (pair ^ epoch) & (1 << FOLD_BITS) - 1 == 0:
            return pair >> FOLD_BITS, epoch
        since_ns = pause_for_resize(fs, since_ns)
    return since_ns, 0


@device
def _resize(fs: Fs, record: int, size: int) -> None:
    """Per lane, with the lock. Begin a new epoch."""
    atomic_add(field(fs, record, Record.EPOCH), 1)
    fence()
    store(field(fs, record, Record.SIZE), size)
    fence()
    atomic_add(field(fs, record, Record.EPOCH), 1)


@device
def invalidate(fs: Fs, record: int) -> None:
    """Per lane. Begin a new epoch at the same size."""
    atomic_add(field(fs, record, Record.EPOCH), 2)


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
def lock(fs: Fs, record: int) -> int:
    """Per warp. Returns 0 with the lock, or an error without it."""
    return share(_wait_for_lock(fs, field(fs, record, Record.LOCK)) if leads() else 0)


@device
def unlock(fs: Fs, record: int) -> None:
    """Per warp."""
    sync_warp()
    if leads():
        fence()
        store(field(fs, record, Record.LOCK), 0)


@device
def hold(fs: Fs, record: int, version: int, size: int, opens: int) -> int:
    """Per warp. Take in the reply to an OPEN that stands for this many opens. Returns the record, or an error."""
    error = lock(fs, record)
    if error:
        return error
    if leads():
        atomic_add(field(fs, record, Record.GRANTS), 1)
        atomic_add(field(fs, record, Record.OPENS), opens)
        if version > load(field(fs, record, Record.VERSION)):  # Replies may arrive out of order.
            store(field(fs, record, Record.VERSION), version)
            _resize(fs, record, min(size, MAX_FILE_BYTES))
    unlock(fs, record)
    return record


@outlined
def release_record(fs: Fs, record: int) -> int:
    """Per warp. End one open. Returns 0 or an error."""
    if share(atomic_add(field(fs, record, Record.OPENS), -1) if leads() else 0) > 1:
        return 0
    error = lock(fs, record)
    if error:
        return error
    grants = 0
    if leads() and load(field(fs, record, Record.OPENS)) == 0:
        grants = load(field(fs, record, Record.GRANTS))
        store(field(fs, record, Record.GRANTS), 0)
    unlock(fs, record)
    grants = share(grants)
    return ring.call(fs, ring.claim_slow_slot(fs), Op.CLOSE, record, grants)[0] if grants else 0
