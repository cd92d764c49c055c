"""A file's life in a mount: who holds it open, and what its last close, a sync and a truncation do.

The server keeps a file open while it has given out more *open references* than were returned. The last close returns
those that the inode has counted, so an open whose reply is still on its way keeps the file. A file with dirty bytes
keeps its references until a flush succeeds.

From a writable open until all is written back, the inode is WRITING. It stops by a request of its own, whose version
outdates every reply that was made before the host had all the bytes. `sizes` says what is taken from replies.
"""

import errno

from gpufs.device.codes import Reason
from gpufs.device.files.changes import forget_changes
from gpufs.device.files.sizes import apply_version, query, take_size
from gpufs.device.io.flush import cut_to, flush, has_failed, help_last_close
from gpufs.device.io.row_flush import WRITE, Range, sweep_cells
from gpufs.device.layout import INODE_MASK, MAX_FILE_BYTES, Appending, Descriptor, Fs, Inode, State
from gpufs.device.rpc.wait import fails_mount
from gpufs.device.sources import miss
from gpufs.device.tables import inodes
from gpufs.device.tables.descriptors import get_file_for_warp, inode_of
from gpufs.device.tables.inodes import add, get, put, team_get
from gpufs.device.values import NONE
from gpufs.device.warp.atomics import atomic_add_acquire, atomic_cas_acquire, atomic_max
from gpufs.device.warp.linkage import by_lane, by_warp, outlined_by_warp
from gpufs.device.warp.memory import fence
from gpufs.device.warp.team import broadcast, leads, release_fence
from rpc_server.wire.protocol import Mark, Op


@by_lane
def _stop_writing(fs: Fs, inode: int) -> None:
    """With the lock, end the inode's WRITING."""
    inodes.end_grid(fs, inode)
    inodes.end_written(fs, inode)
    put(fs, inode, Inode.APPENDING, 0)
    put(fs, inode, Inode.FAILURES_MENDED, get(fs, inode, Inode.FAILURES))
    fence()  # A host that sees WRITING clear, and pins the file, must find all of the bytes there.
    put(fs, inode, Inode.WRITING, 0)


@by_warp
def _retire_scratch(fs: Fs, inode: int) -> int:
    """With the lock, offer a scratch file's references back. Only the server knows if a name or an open keeps it."""
    open_refs = team_get(fs, inode, Inode.OPEN_REFS)
    if open_refs == 0 or team_get(fs, inode, Inode.OPENS):
        return 0
    result = query(fs, Op.CLOSE, inode, open_refs)[0]
    if result == Mark.DISCARD:
        result = cut_to(fs, inode, 0)
        if result == 0 and leads(fs):
            _stop_writing(fs, inode)
            put(fs, inode, Inode.SCRATCH, 0)
        result = result if result else query(fs, Op.CLOSE, inode | Mark.DISCARD, open_refs)[0]
    if result == 0 and leads(fs):
        put(fs, inode, Inode.OPEN_REFS, 0)
    return result


@by_warp
def _retire_file(fs: Fs, inode: int) -> int:
    """With the lock, tell the server that all is written back and return the references, as far as either holds."""
    # In this order: only a writable descriptor can make a view, and only either can make a page dirty.
    if team_get(fs, inode, Inode.WRITERS) or team_get(fs, inode, Inode.VIEWS) or team_get(fs, inode, Inode.DIRTY):
        return 0
    wrote = team_get(fs, inode, Inode.WRITTEN_END) != 0 or team_get(fs, inode, Inode.APPENDING) != 0
    open_refs = 0 if team_get(fs, inode, Inode.OPENS) else team_get(fs, inode, Inode.OPEN_REFS)
    result = version = size = 0
    if wrote or open_refs:
        result, version, size = query(fs, Op.CLOSE, inode | Mark.WROTE if wrote else inode, open_refs)
    if leads(fs):
        add(fs, inode, Inode.OPEN_REFS, -open_refs)
        _stop_writing(fs, inode)
        if version:
            apply_version(fs, inode, version, size if size >= 0 else get(fs, inode, Inode.SIZE))
    return result


@outlined_by_warp
def retire(fs: Fs, inode: int) -> int:
    """End the inode's WRITING and return its open references, as far as nothing needs them. Return 0 or an error."""
    result = inodes.lock(fs, inode)
    if result == 0:
        result = _retire_scratch(fs, inode) if team_get(fs, inode, Inode.SCRATCH) else _retire_file(fs, inode)
        inodes.unlock(fs, inode)
    return result


@outlined_by_warp
def hold(fs: Fs, reply: int, version: int, size: int, opens: int, writers: int) -> int:
    """Count an open reference from a reply, which stands for this many opens. Return the inode, or an error."""
    inode = reply & INODE_MASK
    error = inodes.lock(fs, inode)
    if error:
        return error
    if leads(fs):
        atomic_max(fs.state + State.INODE_END, inode + 1)
        add(fs, inode, Inode.OPEN_REFS, 1)
        add(fs, inode, Inode.OPENS, opens)
        put(fs, inode, Inode.SCRATCH, reply & Mark.SCRATCH)
        miss.note_source(fs, inode, reply)
    # A last close that failed left the inode WRITING. If its bytes have got through since, the host is to be believed.
    if reply & Mark.SCRATCH == 0 and team_get(fs, inode, Inode.FAILURES):
        _retire_file(fs, inode)
    if leads(fs):
        add(fs, inode, Inode.WRITERS, writers)
    if reply & Mark.CHANGED:
        forget_changes(fs, inode)
    take_size(fs, inode, version, size)
    if writers and leads(fs):
        put(fs, inode, Inode.WRITING, 1)
        fence()  # A host that pins the file and has seen the new CHANGES must see WRITING.
        add(fs, inode, Inode.CHANGES, 1)
    inodes.unlock(fs, inode)
    return inode


@by_warp
def drop(fs: Fs, inode: int, counter: int) -> int:
    """Count one holder less, and return how many are left. Whoever leaves last sees what all have done."""
    release_fence(fs)
    return broadcast(fs, atomic_add_acquire(inodes.field(fs, inode, counter), -1) - 1 if leads(fs) else 0)


@by_warp
def _end_open(fs: Fs, inode: int, flushed: bool, result: int) -> int:
    """Count an open less. Return `result`, or else 0 or an error of its own."""
    retired = retire(fs, inode) if drop(fs, inode, Inode.OPENS) == 0 or flushed else 0
    return result if result else retired


@outlined_by_warp
def close_inode(fs: Fs, inode: int, writable: int) -> int:
    """End one open. Return 0 or an error."""
    result = 0
    writers = drop(fs, inode, Inode.WRITERS) if writable else NONE
    if writable and not team_get(fs, inode, Inode.SCRATCH):
        if writers == 0 or has_failed(fs, inode):
            result = flush(fs, inode, writers == 0)
        else:
            help_last_close(fs, inode)
    return _end_open(fs, inode, writers == 0, result)


@by_warp
def end_view(fs: Fs, inode: int, writable: int) -> int:
    """End a view's open. One that outlived the writable descriptors does their last close's work. 0 or an error."""
    flushes = False
    if writable:
        drop(fs, inode, Inode.VIEWS)
        release_fence(fs)  # With an atomic on WRITERS: we see the last close, or its flush sees that this view is gone.
        flushes = broadcast(fs, atomic_add_acquire(inodes.field(fs, inode, Inode.WRITERS), 0) if leads(fs) else 0) == 0
    result = flush(fs, inode, 1) if flushes and not team_get(fs, inode, Inode.SCRATCH) else 0
    return _end_open(fs, inode, flushes, result)


@outlined_by_warp
def sync_file(fs: Fs, fd: int) -> int:
    """Write a file back and have the server sync it. Return 0 or an error."""
    word = get_file_for_warp(fs, fd, 0).word
    inode = inode_of(word)
    if word < 0 or team_get(fs, inode, Inode.SCRATCH):
        return min(word, 0)
    result = flush(fs, inode, 0)
    if leads(fs):
        atomic_cas_acquire(inodes.field(fs, inode, Inode.APPENDING), Appending.AT_END + 0, Appending.UNSURE + 0)
    return result if result else query(fs, Op.SYNC, inode, 0)[0]


@by_warp
def _truncate(fs: Fs, inode: int, size: int) -> int:
    """With the lock, set the size. Nothing is dropped unless the host has agreed."""
    if team_get(fs, inode, Inode.VIEWS):
        return -(errno.EBUSY | Reason.MAPPED)
    was_dirty = team_get(fs, inode, Inode.DIRTY) != 0
    result = sweep_cells(fs, Range(inode, size, size), WRITE, 0) if was_dirty else 0  # A row that is cut in two.
    if result:
        return result
    result, version, _ = query(fs, Op.TRUNCATE, inode, size)
    if result:
        return result
    if was_dirty and size < team_get(fs, inode, Inode.SIZE):
        result = cut_to(fs, inode, size)
        if result:
            return result
        result, again, _ = query(fs, Op.TRUNCATE, inode, size)  # An eviction may have written past the end meanwhile.
        version = max(version, again)
    if leads(fs):
        put(fs, inode, Inode.VERSION, version)
        inodes.resize(fs, inode, size, False)
    return result


@outlined_by_warp
def truncate_inode(fs: Fs, inode: int, size: int) -> int:
    """Set a file's size. Return 0 or an error."""
    if size < 0 or size > MAX_FILE_BYTES:
        return -(errno.EINVAL | Reason.NEGATIVE) if size < 0 else -errno.EFBIG
    result = inodes.lock(fs, inode)
    if result == 0:
        if leads(fs):
            put(fs, inode, Inode.TRUNCATING, size + 1)
        result = _truncate(fs, inode, size)
        if leads(fs) and not fails_mount(result):
            put(fs, inode, Inode.TRUNCATING, 0)
        inodes.unlock(fs, inode)
    return result


@by_warp
def truncate_file(fs: Fs, fd: int, size: int) -> int:
    word = get_file_for_warp(fs, fd, 0).word
    if word >= 0 and word & Descriptor.WRITES == 0:
        return -(errno.EINVAL | Reason.ACCESS)
    return word if word < 0 else truncate_inode(fs, inode_of(word), size)
