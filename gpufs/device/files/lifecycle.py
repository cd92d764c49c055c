"""A file's life in a mount: who holds it open, and what its last close, a sync and a truncation do.

The server keeps a file open while it has granted more opens than were returned. The last close returns the grants that
the record has counted, so an open whose reply is still on its way keeps the file. A file with dirty bytes keeps its
grants until a flush succeeds.

Each reply that gives a size has a version, and one older than the record's is ignored. A new version raises the epoch.
From a writable open until all is written back, the record is WRITING and a reply can only raise its size. It stops by a
request of its own, whose version outdates every reply that was made before the host had all the bytes.
"""

import errno

from gpufs.device.io.flush import cut_to, flush, has_failed, help_last_close
from gpufs.device.layout import MAX_FILE_BYTES, NONE, TAG_MASK, Fs, Reason, Record, State
from gpufs.device.rpc import ring
from gpufs.device.rpc.wait import fails_mount
from gpufs.device.tables import records
from gpufs.device.tables.records import add, agreed, field, get
from gpufs.device.warp.linkage import device, outlined
from gpufs.device.warp.primitives import atomic_add_acquire, atomic_max, fence, lane_id, shuffle, store
from gpufs.device.warp.team import leads, settle, share
from rpc_server.wire.protocol import Extent, Mark, Op


@outlined
def ask(fs: Fs, op: int, first: int, second: int) -> int:
    """Per warp. A slow call with no path. Returns the first result in lane 0, the second in lane 1, and so on."""
    results = ring.call(fs, ring.claim_slow_slot(fs), op, first, second)
    return results[0] if leads(fs) else results[1] if lane_id() == 1 else results[2]


@device
def _ask(fs: Fs, op: int, first: int, second: int) -> tuple[int, int, int]:
    """Per warp."""
    own = ask(fs, op + 0, first, second)
    return shuffle(fs, own, 0), shuffle(fs, own, 1), shuffle(fs, own, 2)


@device
def _take_in(fs: Fs, record: int, version: int, size: int) -> None:
    """Per lane, with the lock."""
    known = get(fs, record, Record.VERSION)
    writing = get(fs, record, Record.WRITING) != 0
    if version > known or (version == known and not writing and size != get(fs, record, Record.SIZE)):
        store(field(fs, record, Record.VERSION), version)
        records.resize(fs, record, size, writing)


@device
def _stop_writing(fs: Fs, record: int) -> None:
    """Per lane, with the lock."""
    store(field(fs, record, Record.WRITTEN_FROM), 0)
    store(field(fs, record, Record.WRITTEN_END), 0)
    store(field(fs, record, Record.FAILURES_MENDED), get(fs, record, Record.FAILURES))
    fence()  # A fetch that sees WRITING clear must find all of the bytes on the host.
    store(field(fs, record, Record.WRITING), 0)


@device
def _retire_scratch(fs: Fs, record: int) -> int:
    """Per warp, with the lock. Only the server knows whether a name, or an open on its way, still keeps the file."""
    grants = agreed(fs, record, Record.GRANTS)
    if grants == 0 or agreed(fs, record, Record.OPENS):
        return 0
    result = _ask(fs, Op.CLOSE, record, grants)[0]
    if result == Mark.DISCARD:
        result = cut_to(fs, record, 0)
        if result == 0 and leads(fs):
            _stop_writing(fs, record)
            store(field(fs, record, Record.SCRATCH), 0)
        result = result if result else _ask(fs, Op.CLOSE, record | Mark.DISCARD, grants)[0]
    if result == 0 and leads(fs):
        store(field(fs, record, Record.GRANTS), 0)
    return result


@device
def _retire_file(fs: Fs, record: int) -> int:
    """Per warp, with the lock."""
    # In this order: only a writable descriptor can make a view, and only either can make a page dirty.
    if agreed(fs, record, Record.WRITERS) or agreed(fs, record, Record.VIEWS) or agreed(fs, record, Record.DIRTY):
        return 0
    wrote = agreed(fs, record, Record.WRITTEN_END) != 0
    grants = 0 if agreed(fs, record, Record.OPENS) else agreed(fs, record, Record.GRANTS)
    result = version = size = 0
    if wrote or grants:
        result, version, size = _ask(fs, Op.CLOSE, record | Mark.WROTE if wrote else record, grants)
    if leads(fs):
        add(fs, record, Record.GRANTS, -grants)
        _stop_writing(fs, record)
        if version:
            _take_in(fs, record, version, size if size >= 0 else get(fs, record, Record.SIZE))
    return result


@outlined
def retire(fs: Fs, record: int) -> int:
    """Per warp. End the record's WRITING, and return its grants, as far as nothing needs them. 0 or an error."""
    result = records.lock(fs, record)
    if result == 0:
        result = _retire_scratch(fs, record) if agreed(fs, record, Record.SCRATCH) else _retire_file(fs, record)
        records.unlock(fs, record)
    return result


@outlined
def hold(fs: Fs, reply: int, version: int, size: int, opens: int, writers: int) -> int:
    """Per warp. Take in a grant that stands for this many opens. Returns the record, or an error."""
    record = reply & Extent.RECORD_MASK
    error = records.lock(fs, record)
    if error:
        return error
    if leads(fs):
        atomic_max(fs.state + State.RECORD_END, record + 1)
        add(fs, record, Record.GRANTS, 1)
        add(fs, record, Record.OPENS, opens)
        store(field(fs, record, Record.SCRATCH), reply & Mark.SCRATCH)
        if get(fs, record, Record.PROTECTION) & TAG_MASK != reply >> Mark.TAG_SHIFT:  # Else keep its bad block.
            store(field(fs, record, Record.PROTECTION), reply >> Mark.TAG_SHIFT)
    # A last close that failed left the record WRITING. If its bytes have got through since, the host is to be believed.
    if reply & Mark.SCRATCH == 0 and agreed(fs, record, Record.FAILURES):
        _retire_file(fs, record)
    if leads(fs):
        add(fs, record, Record.WRITERS, writers)
        _take_in(fs, record, version, size)
        if writers:
            store(field(fs, record, Record.WRITING), 1)
            fence()  # A host that pins the file and has seen the new CHANGES must see WRITING.
            add(fs, record, Record.CHANGES, 1)
    records.unlock(fs, record)
    return record


@device
def drop(fs: Fs, record: int, counter: int) -> int:
    """Per warp. Count one holder less, and return how many are left. Whoever leaves last sees what all have done."""
    settle(fs)
    return share(fs, atomic_add_acquire(field(fs, record, counter), -1) - 1 if leads(fs) else 0)


@device
def _let_go(fs: Fs, record: int, flushed: bool, result: int) -> int:
    """Per warp. Count an open less. Returns `result`, or else 0 or an error of its own."""
    retired = retire(fs, record) if drop(fs, record, Record.OPENS) == 0 or flushed else 0
    return result if result else retired


@outlined
def close_record(fs: Fs, record: int, writable: int) -> int:
    """Per warp. End one open. Returns 0 or an error."""
    result = 0
    writers = drop(fs, record, Record.WRITERS) if writable else NONE
    if writable and not agreed(fs, record, Record.SCRATCH):
        if writers == 0 or has_failed(fs, record):
            result = flush(fs, record, writers == 0)
        else:
            help_last_close(fs, record)
    return _let_go(fs, record, writers == 0, result)


@device
def end_view(fs: Fs, record: int, writable: int) -> int:
    """Per warp. A view that outlived the writable descriptors does the work of their last close. 0 or an error."""
    flushes = False
    if writable:
        drop(fs, record, Record.VIEWS)
        settle(fs)  # With an atomic on WRITERS: we see the last close, or its flush sees that this view is gone.
        flushes = share(fs, atomic_add_acquire(field(fs, record, Record.WRITERS), 0) if leads(fs) else 0) == 0
    result = flush(fs, record, 1) if flushes and not agreed(fs, record, Record.SCRATCH) else 0
    return _let_go(fs, record, flushes, result)


@outlined
def sync_file(fs: Fs, record: int) -> int:
    """Per warp. Returns 0 or an error."""
    if agreed(fs, record, Record.SCRATCH):
        return 0
    result = flush(fs, record, 0)
    return result if result else _ask(fs, Op.SYNC, record, 0)[0]


@device
def _truncate(fs: Fs, record: int, size: int) -> int:
    """Per warp, with the lock. Nothing is dropped unless the host has agreed."""
    if agreed(fs, record, Record.VIEWS):
        return -(errno.EBUSY | Reason.MAPPED)
    was_dirty = agreed(fs, record, Record.DIRTY) != 0
    result, version, _ = _ask(fs, Op.TRUNCATE, record, size)
    if result:
        return result
    if was_dirty and size < agreed(fs, record, Record.SIZE):
        result = cut_to(fs, record, size)
        if result:
            return result
        result, again, _ = _ask(fs, Op.TRUNCATE, record, size)  # An eviction may have written past the end meanwhile.
        version = max(version, again)
    if leads(fs):
        store(field(fs, record, Record.VERSION), version)
        records.resize(fs, record, size, False)
    return result


@outlined
def truncate_file(fs: Fs, record: int, size: int) -> int:
    """Per warp. Returns 0 or an error."""
    if size < 0 or size > MAX_FILE_BYTES:
        return -(errno.EINVAL | Reason.NEGATIVE) if size < 0 else -errno.EFBIG
    result = records.lock(fs, record)
    if result == 0:
        if leads(fs):
            store(field(fs, record, Record.TRUNCATING), size + 1)
        result = _truncate(fs, record, size)
        if leads(fs) and not fails_mount(result):
            store(field(fs, record, Record.TRUNCATING), 0)
        records.unlock(fs, record)
    return result
