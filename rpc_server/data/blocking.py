"""The blocking path: the store's own functions, one call after another. Only a fetching store's never wait.

It serves any extent, however wrong. The faster paths take only valid ones, and leave whatever is odd to this.
"""

import errno
import os

from rpc_server.data.handles import borrow, give_back, handle_of, source_of
from rpc_server.data.replies import note_results
from rpc_server.data.requests import Read, Run, checksums_target, data_read, extent, in_bounds, run_at, sidecar_read
from rpc_server.data.worker_state import RESERVED_WINDOWS, Handle, Request, Source, Total, Worker
from rpc_server.wire import libc
from rpc_server.wire.linux import EXT4
from rpc_server.wire.native import Address, add, c_memset, call_transfer, get, inner, last_errno, load, lowest_bit, put
from rpc_server.wire.protocol import BLOCK_BYTES, BLOCK_SHIFT, CHECKSUM_BYTES, DENSE_WINDOW_BYTES, Op, Slot

_KEEP_SIZE = 1


@inner
def _borrow_for(worker: Address, run: Run, to_write: bool) -> int:
    """Borrow a run's descriptor, or return a negative errno, as for a run that is out of bounds."""
    return borrow(worker, run.inode, to_write) if in_bounds(worker, run) else -errno.EINVAL


@inner
def bytes_left(fd: int, offset: int, length: int) -> int:
    """How much of a range the file has now. Ask after every read, and believe no more than that.

    A truncation sets the size and then zeroes the cut page in place, and a read under way returns those zeros.
    """
    size = libc.lseek(fd, 0, os.SEEK_END)
    return length if size < 0 else max(0, min(length, size - offset))


@inner
def read_fully(pread: Address, read: Read, checksums: Address) -> tuple[int, int]:
    """Call a store's `pread` until the read or the file ends. Returns the count, and the errno that cut it short."""
    done = 0
    while done < read.length and not (checksums and done % BLOCK_BYTES):  # Only a file's last block is short.
        its_checksums = checksums + (done >> BLOCK_SHIFT) * CHECKSUM_BYTES if checksums else 0
        count = call_transfer(pread, read.fd, read.target + done, read.length - done, read.offset + done, its_checksums)
        if count > 0:
            done += count
        elif count == 0 or last_errno() != errno.EINTR:
            return done, last_errno() if count else 0
    return done, 0


@inner
def _read_run(worker: Address, request: Address, run: Run) -> tuple[int, int]:
    """Stage a run, with zeros for what could not be read. Returns as `read_fully`."""
    fd = _borrow_for(worker, run, False)
    if fd < 0:
        return 0, -fd
    add(worker + Worker.TOTALS + Total.PREAD_READS, 1)
    read, is_host_file = data_read(request, run, fd), source_of(worker, run.inode) == Source.HOST_FILE
    checksums = 0 if is_host_file else checksums_target(request, run)
    done, code = read_fully(load(handle_of(worker, run.inode) + Handle.PREAD), read, checksums)
    done = bytes_left(fd, run.offset, done) if is_host_file else done
    c_memset(read.target + done, 0, run.length - done)
    return done, code


@inner
def read_blocking(worker: Address, request: Address, run: Run) -> None:
    """Read a run, and note its results. The caller gives the borrowed inode back."""
    while True:
        done, code = _read_run(worker, request, run)
        first = note_results(request, run.first, run.end, done, code)
        if first == run.end:
            return
        run = run_at(request, first)


@inner
def rest_of(request: Address, run: Run, handle: Address, done: int) -> Read:
    """The read that a run of a fetching store needs next. See Job.DONE."""
    whole = sidecar_read(request, run, handle) if done < 0 else data_read(request, run, load(handle + Handle.READ_FD))
    skipped = whole.length + done if done < 0 else done
    return Read(whole.fd, whole.target + skipped, whole.length - skipped, whole.offset + skipped)


@inner
def copy_fetched(worker: Address, request: Address, run: Run, done: int) -> tuple[int, int]:
    """Stage more of a borrowed inode's run from a fetching store. Returns the new `done`, and an errno or 0."""
    handle = handle_of(worker, run.inode)
    while True:
        read = rest_of(request, run, handle, done)
        count, code = read_fully(load(handle + Handle.PREAD), read, 0)
        if code:
            return done + count, code
        if count < read.length:
            c_memset(read.target + count, 0, read.length - count)
        if done >= 0:
            add(worker + Worker.TOTALS + Total.PREAD_READS, 1)
            return done + count, 0
        done = 0


@inner
def read_sidecars(worker: Address, request: Address) -> None:
    """Stage the checksums of a request's host files. Those that cannot be read are zeros, which fail their check."""
    first = 0
    while first < get(request + Slot.COUNT):
        run = run_at(request, first)
        if _borrow_for(worker, run, False) >= 0 and source_of(worker, run.inode) == Source.HOST_FILE:
            handle = handle_of(worker, run.inode)
            read = sidecar_read(request, run, handle)
            done = read_fully(load(handle + Handle.PREAD), read, 0)[0]
            c_memset(read.target + done, 0, read.length - done)
        first = run.end


@inner
def forget(worker: Address, request: Address) -> None:
    """Have the stores that keep copies drop those of a request's extents, and of their checksums."""
    for index in range(get(request + Slot.COUNT)):
        run = extent(request, index)
        fd, handle = _borrow_for(worker, run, False), handle_of(worker, run.inode)
        if fd >= 0 and load(handle + Handle.FORGET):
            for read in (data_read(request, run, fd), sidecar_read(request, run, handle)):
                if read.length:
                    call_transfer(load(handle + Handle.FORGET), read.fd, 0, read.length, read.offset, 0)
    give_back(worker)


@inner
def _write_range(worker: Address, request: Address, run: Run, fd: int, start: int, end: int) -> tuple[int, int]:
    """Write a run's bytes from `start` to `end`. Returns how far it got, and the errno that stopped it, or 0."""
    pwrite, source = load(handle_of(worker, run.inode) + Handle.PWRITE), get(request + Request.STAGING) + run.place
    while start < end:
        count = call_transfer(pwrite, fd, source + start, end - start, run.offset + start, 0)
        if count > 0:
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
def _write_run(worker: Address, request: Address, run: Run) -> tuple[int, int]:
    is_masked = get(request + Slot.OP) == Op.WRITE_MASKED
    fd = -errno.EINVAL if is_masked and (run.place | run.length) & 63 else _borrow_for(worker, run, True)
    if fd < 0:
        return 0, -fd
    if not is_masked:
        return _write_range(worker, request, run, fd, 0, run.length)
    if run.first == 0 and source_of(worker, run.inode) == Source.HOST_FILE:
        _reserve(worker, request, fd)
    return _write_masked(worker, request, run, fd)


@inner
def write(worker: Address, request: Address) -> None:
    """Write a request's extents, and note their results."""
    first = 0
    while first < get(request + Slot.COUNT):
        run = run_at(request, first)
        done, code = _write_run(worker, request, run)
        first = note_results(request, first, run.end, done, code)
    give_back(worker)
