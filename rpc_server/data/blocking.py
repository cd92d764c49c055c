"""The blocking path for reads: the store's own functions, one call after another. Only a fetching store's never wait.

It serves any extent, however wrong. The faster paths take only valid ones, and leave whatever is odd to this.
"""

import errno
import os

from rpc_server.data.handles import borrow, give_back, handle_of, source_of
from rpc_server.data.replies import note_results
from rpc_server.data.requests import Read, Run, checksums_target, data_read, extent, in_bounds, run_at, sidecar_read
from rpc_server.data.worker_state import Handle, Source, Total, Worker
from rpc_server.wire import libc
from rpc_server.wire.native import Address, add, c_memset, call_transfer, get, inner, last_errno, load
from rpc_server.wire.protocol import BLOCK_BYTES, BLOCK_SHIFT, CHECKSUM_BYTES, Slot


@inner
def borrow_for(worker: Address, run: Run, to_write: bool) -> int:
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
    fd = borrow_for(worker, run, False)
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
        if borrow_for(worker, run, False) >= 0 and source_of(worker, run.inode) == Source.HOST_FILE:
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
        fd, handle = borrow_for(worker, run, False), handle_of(worker, run.inode)
        if fd >= 0 and load(handle + Handle.FORGET):
            for read in (data_read(request, run, fd), sidecar_read(request, run, handle)):
                if read.length:
                    call_transfer(load(handle + Handle.FORGET), read.fd, 0, read.length, read.offset, 0)
    give_back(worker)
