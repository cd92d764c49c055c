"""Writing a request's extents one after another, each stretch by its store's `pwrite` unless a mapping takes it.

It serves any extent, however wrong. One worker does this for each file.
"""

import errno
import time

from rpc_server.data import write_log
from rpc_server.data.blocking import borrow_for, bytes_left, read_fully
from rpc_server.data.handles import give_back, handle_of, record_of, source_of
from rpc_server.data.mapped.writes import note_pwrite, store_stretch
from rpc_server.data.replies import note_results
from rpc_server.data.requests import Read, Run, extent, run_at
from rpc_server.data.worker_state import RESERVED_WINDOWS, Handle, Request, Source, Worker
from rpc_server.wire import libc
from rpc_server.wire.linux import EXT4
from rpc_server.wire.native import Address, add, call_transfer, get, inner, last_errno, load, lowest_bit, put
from rpc_server.wire.protocol import DENSE_WINDOW_BYTES, Op, Slot

_KEEP_SIZE = 1


@inner
def _write_range(worker: Address, request: Address, run: Run, fd: int, start: int, end: int) -> tuple[int, int]:
    """Write a run's bytes from `start` to `end`. Returns how far it got, and the errno that stopped it, or 0."""
    pwrite, source = load(handle_of(worker, run.inode) + Handle.PWRITE), get(request + Request.STAGING) + run.place
    if store_stretch(worker, run.inode, run.offset + start, source + start, end - start):
        add(worker + Worker.WRITTEN, end - start)
        return end, 0
    while start < end:
        began_ns = libc.clock_ns(time.CLOCK_MONOTONIC, worker + Worker.SCRATCH)
        count = call_transfer(pwrite, fd, source + start, end - start, run.offset + start, 0)
        if count > 0:
            note_pwrite(worker, run.inode, count, began_ns)
            start += count
            add(worker + Worker.WRITTEN, count)
        elif count == 0 or last_errno() != errno.EINTR:
            return start, last_errno() if count else errno.EIO
    return end, 0


@inner
def _next_bit(mask: Address, start: int, end: int, invert: int) -> int:
    """The first bit from `start` that is set, or clear if `invert` is -1; or `end`, which is a multiple of 64."""
    while start < end:
        word = (load(mask + (start >> 6) * 8) ^ invert) & (-1 << (start & 63))
        if word:
            return (start & -64) + lowest_bit(word)
        start = (start & -64) + 64
    return end


@inner
def _write_masked(worker: Address, request: Address, run: Run, fd: int) -> tuple[int, int]:
    """Write each stretch of a run whose bits are set in the mask. Returns as `_write_range`."""
    mask = get(request + Request.STAGING) + get(worker + Worker.STAGE_BYTES) + run.place // 8
    start = _next_bit(mask, 0, run.length, 0)
    while start < run.length:
        end, code = _write_range(worker, request, run, fd, start, _next_bit(mask, start + 1, run.length, -1))
        if code:
            return end, code
        start = _next_bit(mask, end, run.length, 0)
    return run.length, 0


@inner
def _reserve(worker: Address, request: Address, fd: int) -> None:
    """Allocate the request's dense window, once. That spares ext4 a reservation for each block. It may fail."""
    start, end = get(request + Slot.DENSE), get(request + Slot.DENSE + 8)
    if start < 0 or not 0 < end - start <= DENSE_WINDOW_BYTES:
        return
    window = (get(worker + Worker.SERIAL) << 32) + start // DENSE_WINDOW_BYTES
    reserved = worker + Worker.RESERVED + 8 * (window % RESERVED_WINDOWS)
    if get(reserved) != window:
        put(reserved, window)
        if libc.file_system(fd, worker + Worker.SCRATCH) == EXT4:
            libc.fallocate(fd, _KEEP_SIZE, start, end - start)


@inner
def _write_row(worker: Address, request: Address, row: Run, fd: int) -> tuple[int, int]:
    """Write an extent, unless the file lacks its last byte. Returns as `_write_range`."""
    if not row.length:
        return 0, 0
    last = Read(fd, worker + Worker.SCRATCH, 1, row.offset + row.length - 1)
    if source_of(worker, row.inode) == Source.HOST_FILE:
        found, code = bytes_left(fd, last.offset, 1), 0
    else:
        found, code = read_fully(load(handle_of(worker, row.inode) + Handle.PREAD), last, 0)
    return _write_range(worker, request, row, fd, 0, row.length) if found else (0, code)


@inner
def _write_borrowed(worker: Address, request: Address, run: Run, fd: int) -> tuple[int, int]:
    if get(request + Slot.OP) == Op.WRITE_ROWS:
        return _write_row(worker, request, run, fd)
    if get(request + Slot.OP) != Op.WRITE_MASKED:
        return _write_range(worker, request, run, fd, 0, run.length)
    if run.first == 0 and source_of(worker, run.inode) == Source.HOST_FILE:
        _reserve(worker, request, fd)
    return _write_masked(worker, request, run, fd)


@inner
def write_run(worker: Address, request: Address, run: Run) -> tuple[int, int]:
    is_masked = get(request + Slot.OP) == Op.WRITE_MASKED
    fd = -errno.EINVAL if is_masked and (run.place | run.length) & 63 else borrow_for(worker, run, True)
    if fd < 0:
        return 0, -fd
    record = record_of(worker, run.inode)
    if record:
        write_log.begin_write(record, fd, worker + Worker.SCRATCH)
    outcome = _write_borrowed(worker, request, run, fd)
    if record:
        write_log.note_range(record, run.offset, run.length)
        write_log.end_write(record, fd, worker + Worker.SCRATCH)
    return outcome


@inner
def write(worker: Address, request: Address) -> None:
    """Write a request's extents, and note their results."""
    first = 0
    while first < get(request + Slot.COUNT):
        run = extent(request, first) if get(request + Slot.OP) == Op.WRITE_ROWS else run_at(request, first)
        done, code = write_run(worker, request, run)
        first = note_results(request, first, run.end, done, code)
    give_back(worker)
