"""Rows and short stretches, stored into a shared mapping of the file. Any number of workers may do so at once.

A store does less than a `pwrite`, so the rest is done around it:

    before   The bytes must lie within the file, and within RLIMIT_FSIZE.
    during   A full disk, a truncation or a disk's error raises SIGBUS.
    after    The bytes must still lie within the file, since a store past the end raises nothing in the last page.
             The file's times are moved to this tick of the clock, since a store to a dirty page moves none.

If any of that fails, the caller writes the same bytes by `pwrite`, which has the last word.

A file that outgrows its mapping gets a larger one. Other workers may be using the smaller, so all stay until
`Handles.withdraw`.
"""

import mmap
import os
import resource
import time

from rpc_server.data import write_log
from rpc_server.data.handles import borrow, handle_of, known_of, record_of, reopen, source_of, write_mapping_bytes
from rpc_server.data.mapped.copies import MAX_RUN_BYTES, Mapping, copy_rows, copy_to_file, has_waited_for_disk
from rpc_server.data.requests import extent, in_bounds
from rpc_server.data.worker_state import NO_MAPPING, WRITE_MAPPINGS, Handle, Known, Source, Total, Worker
from rpc_server.wire import libc, native
from rpc_server.wire.linux import CLOCK_REALTIME_COARSE, FOR_MAPPED_STORES
from rpc_server.wire.native import Address, add, get, inner, load, put
from rpc_server.wire.protocol import Slot
from rpc_server.wire.stamps import SECOND_NS, TICK_NS

SLOW_PWRITES_UNTIL_MAPPED = 64

_SLOW_PWRITE_NS = 8000  # With half a nanosecond a byte. A store and its system calls take about half as long.
_MISS_PENALTY = 8  # Slow writes to make up for a stretch that could not be stored, so that few pay for the checks.
_WARM_REQUESTS = 16  # After this many in a row, a worker no longer asks whether each row is in the host's page cache.
_READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE
_PAGE_BYTES = mmap.PAGESIZE


@inner
def _map(worker: Address, fd: int, size_bytes: int) -> Address:
    """Map the file of a writable descriptor, or return NO_MAPPING."""
    if libc.file_system(fd, worker + Worker.SCRATCH) not in FOR_MAPPED_STORES:
        return NO_MAPPING
    start = libc.mmap(0, size_bytes, _READ_WRITE, mmap.MAP_SHARED, fd, 0)
    new_fd = reopen(worker, fd, os.O_RDWR) if start == NO_MAPPING else 0  # A write-only one cannot be mapped.
    if new_fd:
        start = libc.mmap(0, size_bytes, _READ_WRITE, mmap.MAP_SHARED, new_fd, 0)
        libc.close(new_fd)
    if start != NO_MAPPING:
        libc.madvise(start, size_bytes, mmap.MADV_RANDOM)
    return start


@inner
def _mapping_for(worker: Address, inode: int, fd: int, reach: int) -> Mapping:
    """The mapping for stores that end by `reach` in a borrowed inode. It starts at NO_MAPPING if none may be made."""
    size = libc.file_status(fd, worker + Worker.SCRATCH)[0]
    if size < reach or 0 <= libc.soft_limit(resource.RLIMIT_FSIZE, worker + Worker.SCRATCH) < reach:
        return Mapping(NO_MAPPING, 0)
    handle = handle_of(worker, inode)
    for index in range(WRITE_MAPPINGS):
        word, size_bytes = handle + Handle.WRITE_MAPPINGS + 8 * index, write_mapping_bytes(index)
        if size <= size_bytes:
            if not load(word):
                start = _map(worker, load(handle + Handle.WRITE_FD), size_bytes)
                if not native.replace(word, 0, start) and start != NO_MAPPING:  # Another worker was first.
                    libc.munmap(start, size_bytes)
            return Mapping(load(word), size_bytes)
    return Mapping(NO_MAPPING, 0)


@inner
def _confirm(worker: Address, fd: int, reach: int) -> bool:
    """Say whether the stores that were just made are in the file, and its times show them."""
    native.fence()  # A truncation that the size below does not show comes after the stores.
    tick_ns = libc.clock_ns(CLOCK_REALTIME_COARSE, worker + Worker.SCRATCH)
    size, mtime_ns = libc.size_and_mtime(fd, worker + Worker.SCRATCH)
    if size < reach:
        return False
    if not mtime_ns % SECOND_NS:  # The file system keeps whole seconds.
        tick_ns -= tick_ns % SECOND_NS
    return tick_ns <= mtime_ns < tick_ns + TICK_NS or libc.futimens(fd, 0) == 0


@inner
def _is_cached(worker: Address, mapping: Mapping, offset: int, length: int) -> bool:
    """Whether the host's page cache has all of a range of at most MAX_RUN_BYTES."""
    start, pages = offset & -_PAGE_BYTES, worker + Worker.SCRATCH
    put(pages, -1)  # It gets a byte for each page, whose lowest bit is the answer.
    failed = libc.mincore(mapping.start + start, offset + length - start, pages)
    return not failed and not ~get(pages) & 0x0101010101010101


@inner
def _borrow_to_store(worker: Address, inode: int) -> int:
    """Borrow a plain file that is open for writing, or return -1. The descriptor is the worker's own, if it has one."""
    write_fd = borrow(worker, inode, True)
    if write_fd < 0 or source_of(worker, inode) != Source.HOST_FILE or not get(worker + Worker.GUARD):
        return -1
    read_fd = borrow(worker, inode, False)
    return read_fd if read_fd >= 0 else write_fd


@inner
def _start_disk_reads(worker: Address, request: Address, first: int, end: int, mapping: Mapping, fd: int) -> bool:
    """Have Linux read all the pages that these rows lack at once, and say whether there were any."""
    any_cold = False
    for index in range(first, end):
        row = extent(request, index)
        if row.length and not _is_cached(worker, mapping, row.offset, min(row.length, MAX_RUN_BYTES)):
            libc.fadvise(fd, row.offset, row.length, os.POSIX_FADV_WILLNEED)
            add(worker + Worker.TOTALS + Total.COLD_ROWS, 1)
            any_cold = True
    return any_cold


@inner
def _store_rows_of_file(worker: Address, request: Address, first: int, end: int) -> bool:
    """Store the extents from `first` to before `end`, which are of one inode."""
    inode, total, reach = extent(request, first).inode, 0, 0
    for index in range(first, end):
        row = extent(request, index)
        if not in_bounds(worker, row):
            return False
        total, reach = total + row.length, max(reach, row.offset + row.length)
    fd = _borrow_to_store(worker, inode)
    mapping = _mapping_for(worker, inode, fd, reach) if fd >= 0 and total else Mapping(NO_MAPPING, 0)
    if mapping.start == NO_MAPPING:
        return False
    warm = known_of(worker, inode) + Known.WARM_STORES
    is_cold = get(warm) < _WARM_REQUESTS and _start_disk_reads(worker, request, first, end, mapping, fd)
    record = record_of(worker, inode)
    if record:
        write_log.begin_write(record, fd, worker + Worker.SCRATCH)
    copied = copy_rows(worker, request, first, end, mapping, True)
    put(warm, 0 if has_waited_for_disk(worker, request, total) or is_cold else get(warm) + 1)
    add(worker + Worker.TOTALS + Total.STORE_FAULTS, 0 if copied else 1)
    add(worker + Worker.WRITTEN, total)
    is_stored = copied and _confirm(worker, fd, reach)
    if record:
        for index in range(first, end):
            write_log.note_range(record, extent(request, index).offset, extent(request, index).length)
        write_log.end_write(record, fd, worker + Worker.SCRATCH)
    return is_stored


@inner
def store_rows(worker: Address, request: Address) -> bool:
    """Store the whole of a WRITE_ROWS, or say that it must all be written again. The caller gives the inode back."""
    first, count = 0, get(request + Slot.COUNT)
    for end in range(1, count + 1):
        if end == count or extent(request, end).inode != extent(request, first).inode:
            if not _store_rows_of_file(worker, request, first, end):
                put(worker + Worker.WRITTEN, 0)
                return False
            first = end
    add(worker + Worker.TOTALS + Total.MAPPED_WRITES, count)
    return True


@inner
def note_pwrite(worker: Address, inode: int, length: int, began_ns: int) -> None:
    """Note how long the last `pwrite` to the borrowed inode took. Into a large folio it is slow, however short."""
    if length <= MAX_RUN_BYTES:
        slow = known_of(worker, inode) + Known.SLOW_PWRITES
        elapsed_ns = libc.clock_ns(time.CLOCK_MONOTONIC, worker + Worker.SCRATCH) - began_ns
        put(slow, max(0, get(slow) + (1 if elapsed_ns > _SLOW_PWRITE_NS + length // 2 else -1)))


@inner
def store_stretch(worker: Address, inode: int, offset: int, source: Address, length: int) -> bool:
    """Store a few bytes in the borrowed inode, if that is quicker than `pwrite`. Says whether they are in the file.

    It is not for a page that the host has not cached, which a store would read even to fill it.
    """
    slow = known_of(worker, inode) + Known.SLOW_PWRITES
    if not 0 < length <= MAX_RUN_BYTES or get(slow) < SLOW_PWRITES_UNTIL_MAPPED:
        return False
    fd = _borrow_to_store(worker, inode)
    mapping = _mapping_for(worker, inode, fd, offset + length) if fd >= 0 else Mapping(NO_MAPPING, 0)
    if mapping.start == NO_MAPPING or not _is_cached(worker, mapping, offset, length):
        put(slow, SLOW_PWRITES_UNTIL_MAPPED - _MISS_PENALTY)
        return False
    copied = copy_to_file(worker, mapping, offset, source, length)
    stored = copied and _confirm(worker, fd, offset + length)
    add(worker + Worker.TOTALS + Total.STORE_FAULTS, 0 if copied else 1)
    add(worker + Worker.TOTALS + Total.MAPPED_WRITES, 1 if stored else 0)
    return stored
