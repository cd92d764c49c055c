"""Reads that wait for the disk, as jobs, so that the worker goes on to other requests meanwhile.

A request with such a run is *kept*: copied aside, and answered when its last job has ended. A job's bytes stand only
if they are all that the file had, and no truncation can have zeroed them (see `transfers.bytes_left`). In any other
case, errors included, the blocking path reads the run again and has the last word.
"""

import errno

from rpc_server.data import jobs
from rpc_server.data.blocking import move
from rpc_server.data.direct_io import ALIGNMENT
from rpc_server.data.handles import borrow, give_back, known_of
from rpc_server.data.requests import extent, note_results, reply, run
from rpc_server.data.worker_state import Handle, Job, Known, Request, Runner, Total, Worker
from rpc_server.wire.native import Address, add, c_eventfd_read, c_memcpy, c_memset, file_status, get, inner, load, put
from rpc_server.wire.protocol import Slot


@inner
def keep(worker: Address, request: Address) -> Address:
    """A copy of the request in hand that lasts until `release`, and until its jobs have ended."""
    kept = jobs.take_first(worker + Worker.FREE_REQUESTS)
    c_memcpy(kept, request, Request.BYTES + 0)
    put(kept + Request.UNFINISHED, 1)
    return kept


@inner
def release(worker: Address, kept: Address) -> None:
    add(kept + Request.UNFINISHED, -1)
    if not get(kept + Request.UNFINISHED):
        reply(worker, kept)
        jobs.put_first(worker + Worker.FREE_REQUESTS, kept)


@inner
def job_for(worker: Address, kept: Address, first: int) -> Address:
    """Take a free job for the run that begins at this extent. Whoever retires it must `release` the request."""
    job = jobs.take_first(worker + Worker.FREE_JOBS)
    put(job + Job.REQUEST, kept)
    put(job + Job.FIRST, first)
    add(kept + Request.UNFINISHED, 1)
    return job


@inner
def queue_run(worker: Address, kept: Address, first: int, length: int, handle: Address, direct: bool) -> None:
    """Start to read a run that is in bounds, from the borrowed handle. A job must be free."""
    _, offset, _, place = extent(kept, first)
    buffer = get(kept + Request.STAGING) + place
    job = job_for(worker, kept, first)
    size, ctime_ns, _ = file_status(load(handle + Handle.READ_FD), worker + Worker.SCRATCH)
    put(job + Job.SIZE, size)
    put(job + Job.CTIME_NS, ctime_ns)
    if direct and (offset | length | buffer) % ALIGNMENT:
        end = offset + length + ALIGNMENT - 1 & -ALIGNMENT
        offset &= -ALIGNMENT
        buffer, length = get(job + Job.BOUNCE), end - offset
    fd = load(handle + Handle.DIRECT_FD if direct else handle + Handle.READ_FD)
    jobs.start(worker, job, handle, fd, buffer, length, offset)


@inner
def _is_direct(job: Address) -> bool:
    return get(job + Job.FD) == load(get(job + Job.HANDLE) + Handle.DIRECT_FD)


@inner
def _bytes_that_stand(worker: Address, job: Address, offset: int, length: int) -> int:
    """Or -1."""
    size_before, result = get(job + Job.SIZE), get(job + Job.RESULT)
    size, ctime_ns, _ = file_status(load(get(job + Job.HANDLE) + Handle.READ_FD), worker + Worker.SCRATCH)
    # A direct read copies from no cached page, so writes elsewhere in the file need not send it through the cache.
    changed = size < size_before or (ctime_ns != get(job + Job.CTIME_NS) and not _is_direct(job))
    count = max(0, min(length, size_before - offset))
    short = count > 0 and get(job + Job.OFFSET) + result < offset + count
    return -1 if min(size_before, result) < 0 or changed or short else count


@inner
def _finish_read(worker: Address, job: Address) -> None:
    kept, first, totals = get(job + Job.REQUEST), get(job + Job.FIRST), worker + Worker.TOTALS
    end, length = run(kept, first, get(kept + Slot.COUNT))
    inode, offset, _, place = extent(kept, first)
    target = get(kept + Request.STAGING) + place
    count = _bytes_that_stand(worker, job, offset, length)
    if count >= 0:
        if get(job + Job.BUFFER) != target:
            c_memcpy(target, get(job + Job.BUFFER) + offset - get(job + Job.OFFSET), count)
            add(totals + Total.BOUNCED_READS, 1)
        c_memset(target + count, 0, length - count)
        note_results(kept, first, end, count, 0)
        by_uring = get(worker + Worker.RUNNER) == Runner.URING
        add(totals + Total.URING_READS if by_uring else totals + Total.THREAD_READS, 1)
        add(totals + Total.DIRECT_READS, 1 if _is_direct(job) else 0)
    else:
        if get(job + Job.RESULT) == -errno.EINVAL and _is_direct(job) and borrow(worker, inode, False) >= 0:
            put(known_of(worker, inode) + Known.REFUSES_DIRECT, 1)
        move(worker, kept, first, end)
        give_back(worker)
        add(totals + Total.QUEUED_REDONE, 1)
    jobs.retire(worker, job)
    release(worker, kept)


@inner
def finish_jobs(worker: Address) -> bool:
    """Deal with the jobs that have ended, and say whether any had. What the caller has borrowed is lost."""
    before = get(worker + Worker.JOBS)
    while True:
        job = jobs.reap(worker)
        if not job:
            return get(worker + Worker.JOBS) != before
        if get(job + Job.BUFFER):
            _finish_read(worker, job)
        else:
            jobs.retire(worker, job)


@inner
def wait_for_jobs(worker: Address) -> None:
    """`finish_jobs`, once there is one to finish. Some job must be under way."""
    give_back(worker)
    jobs.submit(worker)
    while not finish_jobs(worker):
        c_eventfd_read(get(worker + Worker.WAKE_FD), worker + Worker.SCRATCH)
