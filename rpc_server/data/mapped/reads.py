"""Small warm rows, copied from a mapping of the file: one system call a request, where `pread` makes two a row.

An inode has one mapping. The first worker to want it claims Handle.MAPPING and makes it; the others do not wait, but
ask again later. `Handles.withdraw` unmaps it, so it is there for as long as the inode is borrowed.

Each worker decides for itself, in its `Known` entry, whether it uses the mapping:

    not using -> using   enough reads in a row were warm
    using -> not using   a copy faulted, or the file has shrunk or gained holes: the request is read again
                         a copy waited for the disk: the request stands, and the next try needs twice the warm reads

A truncation sets the size before it zeroes the cut page, and has set the ctime before the file can grow again. So a
copy saw no such zeros if the file then has its size, and a *settled* ctime: one that was already too old for a change
to leave it alone. With any other ctime, as while rows are being written, the copy is compared with the file once more.
"""

import mmap
import os
import time

from rpc_server.data.handles import reopen
from rpc_server.data.mapped.copies import Mapping, copy_rows, has_new_major_faults, has_waited_for_disk, rows_match
from rpc_server.data.worker_state import NO_MAPPING, Handle, Known, Total, Worker
from rpc_server.wire import libc, native
from rpc_server.wire.linux import LOCAL_FILE_SYSTEMS, OVERLAYFS, TMPFS
from rpc_server.wire.native import Address, add, get, inner, load, put, store
from rpc_server.wire.protocol import Slot
from rpc_server.wire.stamps import COARSE_TICK_NS, SECOND_NS, TICK_NS

HITS_UNTIL_MAPPED = 256

_MAX_SETBACKS = 8
_LEAST_MAPPED_BYTES = 1 << 30


@inner
def _is_settled(worker: Address, ctime_ns: int) -> bool:
    now_ns = libc.clock_ns(time.CLOCK_REALTIME, worker + Worker.SCRATCH)
    return now_ns >= ctime_ns + (TICK_NS if ctime_ns % SECOND_NS else COARSE_TICK_NS)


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
    size, ctime_ns, allocated = libc.file_status(fd, worker + Worker.SCRATCH)
    if size <= 0:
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
        is_copied = load(handle + Handle.WRITE_FD) >= 0  # An open for writing makes the copy too.
        new_fd = reopen(worker, fd, os.O_RDONLY) if is_copied or _is_settled(worker, ctime_ns) else 0
        if not new_fd:
            return
        _map(handle, new_fd, size, 0 if is_copied else ctime_ns)
        libc.close(new_fd)
    if load(handle + Handle.MAPPING) == NO_MAPPING or get(handle + Handle.MAPPED_CTIME_NS) not in (0, ctime_ns):
        _set_back(known)
        return
    put(known + Known.SIZE, size)
    put(known + Known.ALLOCATED, allocated if kind == TMPFS else 0)
    put(known + Known.USABLE_BYTES, min(size, get(handle + Handle.MAPPED_BYTES)))
    has_new_major_faults(worker)  # Those so far are not the mapping's.


@inner
def _copy_stands(worker: Address, request: Address, handle: Address, known: Address, fd: int) -> bool:
    """Whether the rows that were just copied are the file's. It may also end the worker's use of the mapping."""
    native.finish_loads()
    size, ctime_ns, allocated = libc.file_status(fd, worker + Worker.SCRATCH)
    has_shrunk = size < get(known + Known.SIZE) or allocated < get(known + Known.ALLOCATED)
    if has_shrunk or get(handle + Handle.MAPPED_CTIME_NS) not in (0, ctime_ns):
        put(known + Known.USABLE_BYTES, 0)
        return False
    if ctime_ns == get(known + Known.SETTLED_CTIME_NS):
        return True
    if _is_settled(worker, ctime_ns):
        put(known + Known.SETTLED_CTIME_NS, ctime_ns)
    native.finish_loads()
    return rows_match(worker, request, _mapping_of(handle))


@inner
def _mapping_of(handle: Address) -> Mapping:
    return Mapping(get(handle + Handle.MAPPING), get(handle + Handle.MAPPED_BYTES))


@inner
def read(worker: Address, request: Address, handle: Address, known: Address, fd: int, total: int) -> bool:
    """Stage the whole of a valid request that lies within Known.USABLE_BYTES, or say that it must be read again."""
    copied = copy_rows(worker, request, 0, get(request + Slot.COUNT), _mapping_of(handle), False)
    if not copied:
        put(known + Known.USABLE_BYTES, 0)
        add(worker + Worker.TOTALS + Total.MAPPED_FAULTS, 1)
    if not (copied and _copy_stands(worker, request, handle, known, fd)):
        add(worker + Worker.TOTALS + Total.MAPPED_REDONE, 1)
        return False
    add(worker + Worker.TOTALS + Total.MAPPED_REQUESTS, 1)
    if has_waited_for_disk(worker, request, total):
        _set_back(known)
        put(known + Known.HITS, 0)
        add(worker + Worker.TOTALS + Total.MAPPED_COLD, 1)
    return True
