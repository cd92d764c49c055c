"""Small warm rows, copied from a mapping of the file: one system call a request, where `pread` makes two a row.

An inode has one mapping. The first worker to want it claims Handle.MAPPING and makes it; the others do not wait, but
ask again later. `Handles.withdraw` unmaps it, so it is there for as long as the inode is borrowed.

Each worker decides for itself, in its `Known` entry, whether it uses the mapping:

    not using -> using   enough reads in a row were warm, and it has a *baseline*: a size and a ctime, old enough that
                         any later change will alter one of them
    using -> not using   a copy faulted, or the file differs from the baseline after it: the request is read again
                         a copy waited for the disk: the request stands, and the next try needs twice the warm reads

A truncation sets the size before it zeroes the cut page, and has set the ctime before the file can grow again. So a
copy that saw such zeros never passes.
"""

import mmap
import time

from rpc_server.data.handles import reopen
from rpc_server.data.requests import extent
from rpc_server.data.sigbus import Guard
from rpc_server.data.worker_state import NO_MAPPING, Handle, Known, Request, Total, Worker
from rpc_server.wire import libc, native
from rpc_server.wire.linux import LOCAL_FILE_SYSTEMS, OVERLAYFS, TMPFS
from rpc_server.wire.native import Address, add, get, inner, load, put, store
from rpc_server.wire.protocol import Slot
from rpc_server.wire.stamps import COARSE_TICK_NS, SECOND_NS, TICK_NS

MAX_RUN_BYTES = 16 << 10  # On average over a request. Longer runs go by `pread`, which needs no page tables.
HITS_UNTIL_MAPPED = 256

_MAX_SETBACKS = 8
_LEAST_MAPPED_BYTES = 1 << 30
_AHEAD_BYTES = 4096  # How far the prefetches run ahead of the copy.
_PREFETCHED_ROW_BYTES = 1024  # The processor's own prefetcher follows the rest of a longer row.
_SLOW_NS = 20_000  # With the next: a copy that took longer may have waited for the disk.
_SLOW_BYTES_A_NS = 4


@inner
def _has_new_major_faults(worker: Address) -> bool:
    before = get(worker + Worker.MAJOR_FAULTS)
    put(worker + Worker.MAJOR_FAULTS, libc.thread_usage(libc.Usage.MAJOR_FAULTS, worker + Worker.SCRATCH))
    return get(worker + Worker.MAJOR_FAULTS) != before


@inner
def _set_back(known: Address) -> None:
    put(known + Known.USABLE_BYTES, 0)
    put(known + Known.SETBACKS, min(get(known + Known.SETBACKS) + 1, _MAX_SETBACKS))


@inner
def _map(handle: Address, fd: int, size: int, only_ctime_ns: int) -> None:
    if not native.replace(handle + Handle.MAPPING, 0, NO_MAPPING):
        return
    size = max(2 * size, _LEAST_MAPPED_BYTES)  # Room to grow into, which costs only addresses.
    mapping = libc.mmap(0, size, mmap.PROT_READ, mmap.MAP_SHARED, fd, 0)
    if mapping != NO_MAPPING:
        libc.madvise(mapping, size, mmap.MADV_RANDOM)
        put(handle + Handle.MAPPED_BYTES, size)
        put(handle + Handle.MAPPED_CTIME_NS, only_ctime_ns)
        store(handle + Handle.MAPPING, mapping)  # Pairs with the load in `consider`: those two are visible.


@inner
def consider(worker: Address, handle: Address, known: Address, fd: int) -> None:
    """Start to use a file's mapping, if enough reads of small rows have been warm."""
    if get(known + Known.HITS) < HITS_UNTIL_MAPPED << get(known + Known.SETBACKS) or not get(worker + Worker.GUARD):
        return
    put(known + Known.HITS, 0)
    put(known + Known.USABLE_BYTES, 0)
    now_ns = libc.clock_ns(time.CLOCK_REALTIME, worker + Worker.SCRATCH)
    size, ctime_ns, allocated = libc.file_status(fd, worker + Worker.SCRATCH)
    if size <= 0 or now_ns < ctime_ns + (TICK_NS if ctime_ns % SECOND_NS else COARSE_TICK_NS):
        return
    kind = libc.file_system(fd, worker + Worker.SCRATCH)
    refuses_nowait = get(known + Known.WAITS) and kind != TMPFS and kind != OVERLAYFS
    unknown = refuses_nowait or kind not in LOCAL_FILE_SYSTEMS  # Our clock tells nothing of a file server's ctimes.
    if unknown or (kind == TMPFS and allocated < size):  # tmpfs fills every hole that a mapping reads.
        _set_back(known)
        return
    if kind != OVERLAYFS:
        _map(handle, fd, size, 0)
    elif not load(handle + Handle.MAPPING):
        # The first write to a file of the lower layer makes a copy. Reads follow it, but a mapping shows whichever
        # file its descriptor was opened on. So that is opened after the stamp, and serves only while the stamp holds.
        new_fd = reopen(worker, fd)
        if not new_fd:
            return
        _map(handle, new_fd, size, ctime_ns)
        libc.close(new_fd)
    if load(handle + Handle.MAPPING) == NO_MAPPING or get(handle + Handle.MAPPED_CTIME_NS) not in (0, ctime_ns):
        _set_back(known)
        return
    put(known + Known.SIZE, size)
    put(known + Known.CTIME_NS, ctime_ns)
    put(known + Known.USABLE_BYTES, min(size, get(handle + Handle.MAPPED_BYTES)))
    _has_new_major_faults(worker)  # Those so far are not the mapping's.


@inner
def _prefetch_row(source: Address, target: Address, length: int) -> None:
    length = min(length, _PREFETCHED_ROW_BYTES)
    for line in range(source & -native.LINE_BYTES, source + length, native.LINE_BYTES):
        native.prefetch_to_l2(line)
    for line in range(target & -native.LINE_BYTES, target + length, native.LINE_BYTES):
        native.prefetch_to_write(line)


@inner
def _copy_rows(request: Address, mapping: Address) -> None:
    count, staging = get(request + Slot.COUNT), get(request + Request.STAGING)
    for index in range(count):  # All at once, so that the rows' misses in the TLB and the cache overlap.
        native.prefetch_to_l2(mapping + extent(request, index).offset)
    ahead = ahead_bytes = 0
    for index in range(count):
        while ahead < count and (ahead_bytes < _AHEAD_BYTES or ahead <= index + 1):
            row = extent(request, ahead)
            _prefetch_row(mapping + row.offset, staging + row.place, row.length)
            ahead += 1
            ahead_bytes += row.length
        row = extent(request, index)
        native.c_memcpy(staging + row.place, mapping + row.offset, row.length)
        ahead_bytes -= row.length


@inner
def _copy_unless_fault(guard: Address, request: Address, mapping: Address) -> bool:
    if native.set_jump(guard + Guard.JUMP):
        return False
    _copy_rows(request, mapping)
    return True


@inner
def read(worker: Address, request: Address, handle: Address, known: Address, fd: int, total: int) -> bool:
    """Stage the whole of a valid request that lies within Known.USABLE_BYTES, or say that it must be read again."""
    guard, mapping = get(worker + Worker.GUARD), get(handle + Handle.MAPPING)
    slow_ns = get(request + Request.TAKEN_NS) + _SLOW_NS + total // _SLOW_BYTES_A_NS
    store(guard + Guard.START, mapping)
    store(guard + Guard.END, mapping + get(handle + Handle.MAPPED_BYTES))
    copied = _copy_unless_fault(guard, request, mapping)
    store(guard + Guard.END, 0)
    native.finish_loads()
    size, ctime_ns, _ = libc.file_status(fd, worker + Worker.SCRATCH)
    if not copied or size != get(known + Known.SIZE) or ctime_ns != get(known + Known.CTIME_NS):
        put(known + Known.USABLE_BYTES, 0)
        add(worker + Worker.TOTALS + Total.MAPPED_REDONE, 1)
        add(worker + Worker.TOTALS + Total.MAPPED_FAULTS, 0 if copied else 1)
        return False
    add(worker + Worker.TOTALS + Total.MAPPED_REQUESTS, 1)
    if libc.clock_ns(time.CLOCK_MONOTONIC, worker + Worker.SCRATCH) > slow_ns and _has_new_major_faults(worker):
        _set_back(known)
        put(known + Known.HITS, 0)
        add(worker + Worker.TOTALS + Total.MAPPED_COLD, 1)
    return True
