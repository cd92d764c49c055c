"""Choosing the quickest way to read a request that cannot give a wrong byte.

The whole request comes from the file's mapping if it can. Otherwise each run goes by its file's `Source`. It is read at
once if the host's page cache or its fetching store has it, and is deferred if not, or if that cache is to be bypassed.
"""

import errno

from rpc_server.data import deferred, jobs, shards
from rpc_server.data.blocking import bytes_left, copy_fetched, read_blocking, read_sidecars
from rpc_server.data.handles import borrow, give_back, handle_of, known_of, reads_directly, source_of
from rpc_server.data.hints import hint_now
from rpc_server.data.mapped import reads as mapped
from rpc_server.data.mapped.copies import MAX_RUN_BYTES
from rpc_server.data.replies import note_results, note_run, reply
from rpc_server.data.requests import Run, extent, in_bounds, run_at, sidecar_read, survey
from rpc_server.data.worker_state import Known, Request, Runner, Source, Total, Worker
from rpc_server.wire import libc
from rpc_server.wire.linux import RWF_NOWAIT
from rpc_server.wire.native import Address, add, c_memset, get, inner, last_errno, put
from rpc_server.wire.protocol import Slot

_PRESUMED_COLD_READS = 256  # Where RWF_NOWAIT is refused: how many are deferred after one has waited.


@inner
def read(worker: Address, request: Address) -> None:
    """Answer a READ, now or when its jobs have ended."""
    if get(request + Request.CHECKSUMS):
        read_sidecars(worker, request)
    inode = extent(request, 0).inode
    runs, total, reach = survey(worker, request) if get(worker + Worker.RUNNER) else (0, 0, 0)
    mappable = runs > 0 and total <= runs * MAX_RUN_BYTES
    fd = borrow(worker, inode, False) if runs else -1
    if fd >= 0 and source_of(worker, inode) == Source.SHARDS:
        shards.read(worker, request, fd, total)
        give_back(worker)
        reply(worker, request)
        return
    if fd >= 0 and mappable:
        handle, known = handle_of(worker, inode), known_of(worker, inode)
        if 0 < reach <= get(known + Known.USABLE_BYTES) and mapped.read(worker, request, handle, known, fd, total):
            give_back(worker)
            add(worker + Worker.TOTALS + Total.MAPPED_READS, runs)
            reply(worker, request)
            return
    _read_runs(worker, request, mappable)


@inner
def _read_runs(worker: Address, request: Address, mappable: bool) -> None:
    first = 0
    while first < get(request + Slot.COUNT):
        run = run_at(request, first)
        if _read_now(worker, request, run, mappable):
            first = run.end
        elif deferred.has_room(worker, request):
            request, first = deferred.start(worker, request, run), run.end
        else:
            deferred.wait_for_jobs(worker)
    give_back(worker)
    if deferred.is_kept(worker, request):
        jobs.submit(worker)
        deferred.release(worker, request)
    else:
        reply(worker, request)


@inner
def _read_now(worker: Address, request: Address, run: Run, mappable: bool) -> bool:
    """Read a run and note its results; or return False, with its inode borrowed, if it is to be deferred."""
    fd = borrow(worker, run.inode, False)
    is_valid = fd >= 0 and run.length > 0 and in_bounds(worker, run)
    if is_valid and source_of(worker, run.inode) == Source.FETCHING:
        return _read_if_fetched(worker, request, run)
    if not (is_valid and source_of(worker, run.inode) == Source.HOST_FILE and get(worker + Worker.RUNNER)):
        read_blocking(worker, request, run)
        return True
    handle, known = handle_of(worker, run.inode), known_of(worker, run.inode)
    # After one cold run the rest are likely cold, and io_uring tries the cache first by itself.
    uring_tries = get(worker + Worker.RUNNER) == Runner.URING and not get(known + Known.WAITS)
    skip = reads_directly(handle, known) or (deferred.is_kept(worker, request) and uring_tries)
    if skip or not _read_unless_cold(worker, request, run, known, fd):
        put(known + Known.HITS, 0)
        put(known + Known.USABLE_BYTES, 0)
        return False
    add(known + Known.HITS, 1 if mappable else 0)
    if mappable and run.end == get(request + Slot.COUNT) and not get(known + Known.PRESUMED_COLD):
        mapped.consider(worker, handle, known, fd)
    return True


@inner
def _read_if_fetched(worker: Address, request: Address, run: Run) -> bool:
    """Copy a run unless its store says EAGAIN, and then leave in Worker.DONE how far the copy got."""
    done, code = copy_fetched(worker, request, run, -sidecar_read(request, run, handle_of(worker, run.inode)).length)
    if code == errno.EAGAIN and get(request + Request.IS_PREFETCH):  # A close, or another lane's read, would wait too.
        hint_now(worker, run.inode, run.offset + done, run.length - done)
    elif code == errno.EAGAIN:
        put(worker + Worker.DONE, done)
        return False
    note_run(request, run, done, code)
    return True


@inner
def _read_unless_cold(worker: Address, request: Address, run: Run, known: Address, fd: int) -> bool:
    """Read a run unless that would wait. Where the file system will not say, go by whether the last read waited."""
    if not get(known + Known.WAITS) and _read_if_cached(worker, request, run, known, fd):
        return True
    if not get(known + Known.WAITS):
        return False
    if get(known + Known.PRESUMED_COLD):
        add(known + Known.PRESUMED_COLD, -1)
        return False
    waits = libc.thread_usage(libc.Usage.WAITS, worker + Worker.SCRATCH) if run.first == 0 else -1
    read_blocking(worker, request, run)
    if run.first == 0 and libc.thread_usage(libc.Usage.WAITS, worker + Worker.SCRATCH) != waits:
        put(known + Known.PRESUMED_COLD, _PRESUMED_COLD_READS)
    return True


@inner
def _read_if_cached(worker: Address, request: Address, run: Run, known: Address, fd: int) -> bool:
    vector, target = worker + Worker.SCRATCH, get(request + Request.STAGING) + run.place
    put(vector, target)
    put(vector + 8, run.length)
    done = libc.preadv2(fd, vector, 1, run.offset, RWF_NOWAIT)
    if done < 0:
        put(known + Known.WAITS, 1 if last_errno() == errno.EOPNOTSUPP else 0)
        return False
    left = bytes_left(fd, run.offset, run.length)
    if done < left:
        return False
    c_memset(target + left, 0, run.length - left)
    note_results(request, run.first, run.end, left, 0)
    add(worker + Worker.TOTALS + Total.PREAD_READS, 1)
    return True
