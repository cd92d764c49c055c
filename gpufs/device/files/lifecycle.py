"""A file's life in a mount: who holds it open, and what its last close, a sync and a truncation do.

The server keeps a file open while it has granted more opens than were returned. The last close returns the open references that
the inode has counted, so an open whose reply is still on its way keeps the file. A file with dirty bytes keeps its
open references until a flush succeeds.

Each reply that gives a size has a version, and one older than the inode's is ignored. A new version raises the epoch.
From a writable open until all is written back, the inode is WRITING and a reply can only raise its size. It stops by a
request of its own, whose version outdates every reply that was made before the host had all the bytes.
"""

import errno

from gpufs.device.io.flush import cut_to, flush, has_failed, help_last_close
from gpufs.device.layout import MAX_FILE_BYTES, NONE, TAG_MASK, Fs, Inode, Reason, State
from gpufs.device.rpc import ring
from gpufs.device.rpc.wait import fails_mount
from gpufs.device.tables import inodes
from gpufs.device.tables.inodes import add, agreed, field, get
from gpufs.device.warp.linkage import device, outlined
from gpufs.device.warp.primitives import atomic_add_acquire, atomic_max, fence, lane_id, shuffle, store
from gpufs.device.warp.team import leads, release_fence, share
from rpc_server.wire.protocol import Extent, Mark, Op


@outlined
def ask(fs: Fs, op: int, first: int, second: int) -> int:
    """Per warp. A metadata request with no path. Returns the first result in lane 0, the second in lane 1, and so on."""
    results = ring.call(fs, ring.claim_metadata_slot(fs), op, first, second)
    return results[0] if leads(fs) else results[1] if lane_id() == 1 else results[2]


@device
def _ask(fs: Fs, op: int, first: int, second: int) -> tuple[int, int, int]:
    """Per warp."""
    own = ask(fs, op + 0, first, second)
    return shuffle(fs, own, 0), shuffle(fs, own, 1), shuffle(fs, own, 2)


@device
def _take_in(fs: Fs, inode: int, version: int, size: int) -> None:
    """Per lane, with the lock."""
    known = get(fs, inode, Inode.VERSION)
    writing = get(fs, inode, Inode.WRITING) != 0
    if version > known or (version == known and not writing and size != get(fs, inode, Inode.SIZE)):
        store(field(fs, inode, Inode.VERSION), version)
        inodes.resize(fs, inode, size, writing)


@device
def _stop_writing(fs: Fs, inode: int) -> None:
    """Per lane, with the lock."""
    store(field(fs, inode, Inode.WRITTEN_FROM), 0)
    store(field(fs, inode, Inode.WRITTEN_END), 0)
    store(field(fs, inode, Inode.FAILURES_MENDED), get(fs, inode, Inode.FAILURES))
    fence()  # A fetch that sees WRITING clear must find all of the bytes on the host.
    store(field(fs, inode, Inode.WRITING), 0)


@device
def _retire_scratch(fs: Fs, inode: int) -> int:
    """Per warp, with the lock. Only the server knows whether a name, or an open on its way, still keeps the file."""
    open_refs = agreed(fs, inode, Inode.OPEN_REFS)
    if open_refs == 0 or agreed(fs, inode, Inode.OPENS):
        return 0
    result = _ask(fs, Op.CLOSE, inode, open_refs)[0]
    if result == Mark.DISCARD:
        result = cut_to(fs, inode, 0)
        if result == 0 and leads(fs):
            _stop_writing(fs, inode)
            store(field(fs, inode, Inode.SCRATCH), 0)
        result = result if result else _ask(fs, Op.CLOSE, inode | Mark.DISCARD, open_refs)[0]
    if result == 0 and leads(fs):
        store(field(fs, inode, Inode.OPEN_REFS), 0)
    return result


@device
def _retire_file(fs: Fs, inode: int) -> int:
    """Per warp, with the lock."""
    # In this order: only a writable descriptor can make a view, and only either can make a page dirty.
    if agreed(fs, inode, Inode.WRITERS) or agreed(fs, inode, Inode.VIEWS) or agreed(fs, inode, Inode.DIRTY):
        return 0
    wrote = agreed(fs, inode, Inode.WRITTEN_END) != 0
    open_refs = 0 if agreed(fs, inode, Inode.OPENS) else agreed(fs, inode, Inode.OPEN_REFS)
    result = version = size = 0
    if wrote or open_refs:
        result, version, size = _ask(fs, Op.CLOSE, inode | Mark.WROTE if wrote else inode, open_refs)
    if leads(fs):
        add(fs, inode, Inode.OPEN_REFS, -open_refs)
        _stop_writing(fs, inode)
        if version:
            _take_in(fs, inode, version, size if size >= 0 else get(fs, inode, Inode.SIZE))
    return result


@outlined
def retire(fs: Fs, inode: int) -> int:
    """Per warp. End the inode's WRITING, and return its open references, as far as nothing needs them. 0 or an error."""
    result = inodes.lock(fs, inode)
    if result == 0:
        result = _retire_scratch(fs, inode) if agreed(fs, inode, Inode.SCRATCH) else _retire_file(fs, inode)
        inodes.unlock(fs, inode)
    return result


@outlined
def hold(fs: Fs, reply: int, version: int, size: int, opens: int, writers: int) -> int:
    """Per warp. Take in an open reference that stands for this many opens. Returns the inode, or an error."""
    inode = reply & Extent.INODE_MASK
    error = inodes.lock(fs, inode)
    if error:
        return error
    if leads(fs):
        atomic_max(fs.state + State.INODE_END, inode + 1)
        add(fs, inode, Inode.OPEN_REFS, 1)
        add(fs, inode, Inode.OPENS, opens)
        store(field(fs, inode, Inode.SCRATCH), reply & Mark.SCRATCH)
        if get(fs, inode, Inode.PROTECTION) & TAG_MASK != reply >> Mark.TAG_SHIFT:  # Else keep its bad block.
            store(field(fs, inode, Inode.PROTECTION), reply >> Mark.TAG_SHIFT)
    # A last close that failed left the inode WRITING. If its bytes have got through since, the host is to be believed.
    if reply & Mark.SCRATCH == 0 and agreed(fs, inode, Inode.FAILURES):
        _retire_file(fs, inode)
    if leads(fs):
        add(fs, inode, Inode.WRITERS, writers)
        _take_in(fs, inode, version, size)
        if writers:
            store(field(fs, inode, Inode.WRITING), 1)
            fence()  # A host that pins the file and has seen the new CHANGES must see WRITING.
            add(fs, inode, Inode.CHANGES, 1)
    inodes.unlock(fs, inode)
    return inode


@device
def drop(fs: Fs, inode: int, counter: int) -> int:
    """Per warp. Count one holder less, and return how many are left. Whoever leaves last sees what all have done."""
    release_fence(fs)
    return share(fs, atomic_add_acquire(field(fs, inode, counter), -1) - 1 if leads(fs) else 0)


@device
def _let_go(fs: Fs, inode: int, flushed: bool, result: int) -> int:
    """Per warp. Count an open less. Returns `result`, or else 0 or an error of its own."""
    retired = retire(fs, inode) if drop(fs, inode, Inode.OPENS) == 0 or flushed else 0
    return result if result else retired


@outlined
def close_inode(fs: Fs, inode: int, writable: int) -> int:
    """Per warp. End one open. Returns 0 or an error."""
    result = 0
    writers = drop(fs, inode, Inode.WRITERS) if writable else NONE
    if writable and not agreed(fs, inode, Inode.SCRATCH):
        if writers == 0 or has_failed(fs, inode):
            result = flush(fs, inode, writers == 0)
        else:
            help_last_close(fs, inode)
    return _let_go(fs, inode, writers == 0, result)


@device
def end_view(fs: Fs, inode: int, writable: int) -> int:
    """Per warp. A view that outlived the writable descriptors does the work of their last close. 0 or an error."""
    flushes = False
    if writable:
        drop(fs, inode, Inode.VIEWS)
        release_fence(fs)  # With an atomic on WRITERS: we see the last close, or its flush sees that this view is gone.
        flushes = share(fs, atomic_add_acquire(field(fs, inode, Inode.WRITERS), 0) if leads(fs) else 0) == 0
    result = flush(fs, inode, 1) if flushes and not agreed(fs, inode, Inode.SCRATCH) else 0
    return _let_go(fs, inode, flushes, result)


@outlined
def sync_file(fs: Fs, inode: int) -> int:
    """Per warp. Returns 0 or an error."""
    if agreed(fs, inode, Inode.SCRATCH):
        return 0
    result = flush(fs, inode, 0)
    return result if result else _ask(fs, Op.SYNC, inode, 0)[0]


@device
def _truncate(fs: Fs, inode: int, size: int) -> int:
    """Per warp, with the lock. Nothing is dropped unless the host has agreed."""
    if agreed(fs, inode, Inode.VIEWS):
        return -(errno.EBUSY | Reason.MAPPED)
    was_dirty = agreed(fs, inode, Inode.DIRTY) != 0
    result, version, _ = _ask(fs, Op.TRUNCATE, inode, size)
    if result:
        return result
    if was_dirty and size < agreed(fs, inode, Inode.SIZE):
        result = cut_to(fs, inode, size)
        if result:
            return result
        result, again, _ = _ask(fs, Op.TRUNCATE, inode, size)  # An eviction may have written past the end meanwhile.
        version = max(version, again)
    if leads(fs):
        store(field(fs, inode, Inode.VERSION), version)
        inodes.resize(fs, inode, size, False)
    return result


@outlined
def truncate_file(fs: Fs, inode: int, size: int) -> int:
    """Per warp. Returns 0 or an error."""
    if size < 0 or size > MAX_FILE_BYTES:
        return -(errno.EINVAL | Reason.NEGATIVE) if size < 0 else -errno.EFBIG
    result = inodes.lock(fs, inode)
    if result == 0:
        if leads(fs):
            store(field(fs, inode, Inode.TRUNCATING), size + 1)
        result = _truncate(fs, inode, size)
        if leads(fs) and not fails_mount(result):
            store(field(fs, inode, Inode.TRUNCATING), 0)
        inodes.unlock(fs, inode)
    return result
