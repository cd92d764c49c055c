"""Choosing the quickest way to read a request that cannot give a wrong byte.

The whole request comes from the file's mapping if it can. Otherwise each run is read at once if the host's page cache
has it, and becomes a job if not, or if that cache is to be bypassed.
"""

import errno

from rpc_server.data import jobs
from rpc_server.data.blocking import bytes_left, move
from rpc_server.data.cold import keep, queue_run, release, wait_for_jobs
from rpc_server.data.handles import borrow, give_back, handle_of, is_ordinary, known_of
from rpc_server.data.mapped import MAX_RUN_BYTES, consider, read_mapped
from rpc_server.data.requests import extent, in_bounds, note_results, reply, run, survey
from rpc_server.data.worker_state import Handle, Known, Request, Runner, Total, Worker
from rpc_server.wire.linux import RWF_NOWAIT
from rpc_server.wire.native import (
    Address,
    Usage,
    add,
    c_memset,
    c_preadv2,
    get,
    inner,
    last_errno,
    load,
    put,
    thread_usage,
)
from rpc_server.wire.protocol import Slot

PRESUMED_COLD_READS = 256  # Where RWF_NOWAIT is refused: those that are queued after one has waited.


@inner
def reads_directly(handle: Address, known: Address) -> bool:
    return load(handle + Handle.DIRECT_FD) >= 0 and not get(known + Known.REFUSES_DIRECT)


@inner
def _read_if_cached(
    worker: Address, request: Address, first: int, end: int, length: int, known: Address, fd: int
) -> bool:
    _, offset, _, place = extent(request, first)
    vector, target = worker + Worker.SCRATCH, get(request + Request.STAGING) + place
    put(vector, target)
    put(vector + 8, length)
    done = c_preadv2(fd, vector, 1, offset, RWF_NOWAIT)
    if done < 0:
        put(known + Known.WAITS, 1 if last_errno() == errno.EOPNOTSUPP else 0)
        return False
    left = bytes_left(fd, offset, length)
    if done < left:
        return False
    c_memset(target + left, 0, length - left)
    note_results(request, first, end, left, 0)
    add(worker + Worker.TOTALS + Total.PREAD_READS, 1)
    return True


@inner
def _read_unless_cold(
    worker: Address, request: Address, first: int, end: int, length: int, known: Address, fd: int
) -> bool:
    """Where the file system will not say whether a read would wait, it goes by whether the last one did."""
    if not get(known + Known.WAITS) and _read_if_cached(worker, request, first, end, length, known, fd):
        return True
    if not get(known + Known.WAITS):
        return False
    if get(known + Known.PRESUMED_COLD):
        add(known + Known.PRESUMED_COLD, -1)
        return False
    waits = thread_usage(Usage.WAITS, worker + Worker.SCRATCH) if first == 0 else -1
    move(worker, request, first, end)
    if first == 0 and thread_usage(Usage.WAITS, worker + Worker.SCRATCH) != waits:
        put(known + Known.PRESUMED_COLD, PRESUMED_COLD_READS)
    return True


@inner
def _read_runs(worker: Address, request: Address, mappable: bool) -> None:
    first, count, kept = 0, get(request + Slot.COUNT), False
    while first < count:
        end, length = run(request, first, count)
        inode, offset, _, place = extent(request, first)
        fd = borrow(worker, inode, False)
        is_sound = fd >= 0 and length > 0 and in_bounds(offset, length, place, get(worker + Worker.STAGE_BYTES))
        if not (is_sound and is_ordinary(worker, inode)):
            move(worker, request, first, end)
            first = end
            continue
        handle, known = handle_of(worker, inode), known_of(worker, inode)
        direct = reads_directly(handle, known)
        # After one cold run the rest are likely cold, and io_uring tries the cache first by itself.
        skip = direct or (kept and get(worker + Worker.RUNNER) == Runner.URING and not get(known + Known.WAITS))
        if not skip and _read_unless_cold(worker, request, first, end, length, known, fd):
            add(known + Known.HITS, 1 if mappable else 0)
            if mappable and end == count and not get(known + Known.PRESUMED_COLD):
                consider(worker, handle, known, fd)
        elif get(worker + Worker.FREE_JOBS):
            put(known + Known.HITS, 0)
            put(known + Known.USABLE_BYTES, 0)
            request, kept = request if kept else keep(worker, request), True
            queue_run(worker, request, first, length, handle, direct)
        else:
            wait_for_jobs(worker)
            continue
        first = end
    give_back(worker)
    if kept:
        jobs.submit(worker)
        release(worker, request)
    else:
        reply(worker, request)


@inner
def read(worker: Address, request: Address) -> None:
    """Answer a well-formed request, now or when its jobs have ended."""
    inode = extent(request, 0)[0]
    runs, total, reach = survey(request, get(worker + Worker.STAGE_BYTES))
    mappable = runs > 0 and total <= runs * MAX_RUN_BYTES
    fd = borrow(worker, inode, False) if mappable else -1
    if fd >= 0:
        handle, known = handle_of(worker, inode), known_of(worker, inode)
        if 0 < reach <= get(known + Known.USABLE_BYTES) and read_mapped(worker, request, handle, known, fd, total):
            give_back(worker)
            add(worker + Worker.TOTALS + Total.MAPPED_READS, runs)
            reply(worker, request)
            return
    _read_runs(worker, request, mappable)
