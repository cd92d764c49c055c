"""The blocking path: the store's own functions, one call after another.

It serves any request, however wrong. The faster paths take only sound ones, and leave whatever is odd to this.
"""

import errno
import os

from rpc_server.data.checksum_reads import checksums_target, sidecar_read
from rpc_server.data.handles import borrow, handle_of, is_ordinary
from rpc_server.data.requests import extent, in_bounds, note_results, run
from rpc_server.data.worker_state import RESERVED_WINDOWS, Handle, Request, Total, Worker
from rpc_server.wire.native import (
    EXT4,
    Address,
    add,
    c_fallocate,
    c_lseek,
    c_memset,
    call_transfer,
    file_system,
    get,
    inner,
    last_errno,
    load,
    lowest_bit,
    put,
)
from rpc_server.wire.protocol import BLOCK_BYTES, BLOCK_SHIFT, CHECKSUM_BYTES, DENSE_WINDOW_BYTES, Op, Slot

_KEEP_SIZE = 1


@inner
def bytes_left(fd: int, offset: int, length: int) -> int:
    """How much of a range the file has now. Ask after every read, and believe no more than that.

    A truncation sets the size and then zeroes the cut page in place, and a read under way returns those zeros.
    """
    size = c_lseek(fd, 0, os.SEEK_END)
    return length if size < 0 else max(0, min(length, size - offset))


@inner
def _read_fully(
    pread: Address, fd: int, target: Address, length: int, offset: int, checksums: Address
) -> tuple[int, int]:
    """The bytes read, and the errno that cut them short, or 0."""
    done = 0
    while done < length and not (checksums and done % BLOCK_BYTES):  # Only a file's last block is short.
        its_checksums = checksums + (done >> BLOCK_SHIFT) * CHECKSUM_BYTES if checksums else 0
        count = call_transfer(pread, fd, target + done, length - done, offset + done, its_checksums)
        if count > 0:
            done += count
        elif count == 0 or last_errno() != errno.EINTR:
            return done, last_errno() if count else 0
    return done, 0


@inner
def _read_run(worker: Address, request: Address, first: int, length: int, fd: int) -> tuple[int, int]:
    """As `_read_fully`. The rest of the run is zeros."""
    add(worker + Worker.TOTALS + Total.PREAD_READS, 1)
    inode, offset, _, place = extent(request, first)
    target, ordinary = get(request + Request.STAGING) + place, is_ordinary(worker, inode)
    checksums = 0 if ordinary else checksums_target(request, first, length)
    done, code = _read_fully(load(handle_of(worker, inode) + Handle.PREAD), fd, target, length, offset, checksums)
    done = bytes_left(fd, offset, done) if ordinary else done
    c_memset(target + done, 0, length - done)
    return done, code


@inner
def read_sidecars(worker: Address, request: Address) -> None:
    """Stage the checksums for a well-formed request. Those that cannot be read are zeros, which fail their check."""
    first, count = 0, get(request + Slot.COUNT)
    while first < count:
        end, length = run(request, first, count)
        inode, offset, _, place = extent(request, first)
        if in_bounds(offset, length, place, get(worker + Worker.STAGE_BYTES)) and borrow(worker, inode, False) >= 0:
            fd, target, length, offset = sidecar_read(worker, request, first, length)
            done = _read_fully(get(worker + Worker.PREAD), fd, target, length, offset, 0)[0]
            c_memset(target + done, 0, length - done)
        first = end


@inner
def _write_fully(worker: Address, inode: int, fd: int, source: Address, length: int, offset: int) -> tuple[int, int]:
    """The bytes written, and the errno that cut them short, or 0."""
    pwrite, done = load(handle_of(worker, inode) + Handle.PWRITE), 0
    while done < length:
        count = call_transfer(pwrite, fd, source + done, length - done, offset + done, 0)
        if count > 0:
            done += count
            add(worker + Worker.WRITTEN, count)
        elif count == 0 or last_errno() != errno.EINTR:
            return done, last_errno() if count else errno.EIO
    return done, 0


@inner
def _next_bit(mask: Address, start: int, end: int, invert: int) -> int:
    """The first bit from `start` that is set, or clear if `invert` is -1; or `end`, which is a multiple of 64."""
    while start < end:
        word = (load(mask + (start >> 6) * 8) ^ invert) & -1 << (start & 63)
        if word:
            return (start & -64) + lowest_bit(word)
        start = (start & -64) + 64
    return end


@inner
def _write_masked(
    worker: Address, inode: int, fd: int, source: Address, mask: Address, length: int, offset: int
) -> tuple[int, int]:
    """One `pwrite` for each run of set bits. Returns how far it got, and the errno that stopped it, or 0."""
    start = _next_bit(mask, 0, length, 0)
    while start < length:
        end = _next_bit(mask, start + 1, length, -1)
        done, code = _write_fully(worker, inode, fd, source + start, end - start, offset + start)
        if code:
            return start + done, code
        start = _next_bit(mask, end, length, 0)
    return length, 0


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
        if file_system(fd, worker + Worker.SCRATCH) == EXT4:
            c_fallocate(fd, _KEEP_SIZE, start, end - start)


@inner
def _move_run(worker: Address, request: Address, first: int, length: int) -> tuple[int, int]:
    op, staging = get(request + Slot.OP), get(request + Request.STAGING)
    inode, offset, _, place = extent(request, first)
    stage_bytes = get(worker + Worker.STAGE_BYTES)
    misaligned = op == Op.WRITE_MASKED and (place | length) & 63 != 0
    if misaligned or not in_bounds(offset, length, place, stage_bytes):
        return 0, errno.EINVAL
    fd = borrow(worker, inode, op != Op.READ)
    if fd < 0:
        return 0, -fd
    if op == Op.READ:
        return _read_run(worker, request, first, length, fd)
    if op == Op.WRITE:
        return _write_fully(worker, inode, fd, staging + place, length, offset)
    if first == 0 and is_ordinary(worker, inode):
        _reserve(worker, request, fd)
    return _write_masked(worker, inode, fd, staging + place, staging + stage_bytes + place // 8, length, offset)


@inner
def move(worker: Address, request: Address, first: int, end: int) -> None:
    """Move these extents, and note their results. It borrows descriptors, and the caller gives the last one back."""
    while first < end:
        run_end, length = run(request, first, end)
        done, code = _move_run(worker, request, first, length)
        first = note_results(request, first, run_end, done, code)
