"""Runs whose bytes may come later. They become jobs, so that the worker goes on to other requests meanwhile.

A request with such a run is *kept*: copied aside, and answered when its last job has ended.

A host file's job reads from the disk. Its bytes stand only if they are all that the file had, and no truncation can
have zeroed them (see `blocking.bytes_left`). In any other case, errors included, the blocking path reads the run again
and has the last word.

A fetching store's job has it fetch the first byte of the run that is missing. The copy then goes on from that byte, and
may need another job.
"""

import errno

from rpc_server.data import jobs
from rpc_server.data.blocking import copy_fetched, read_blocking, rest_of
from rpc_server.data.direct_io import ALIGNMENT
from rpc_server.data.handles import borrow, give_back, handle_of, known_of, reads_directly, source_of
from rpc_server.data.replies import note_results, note_run, reply
from rpc_server.data.requests import Read, Run, data_read, run_at
from rpc_server.data.worker_state import Handle, Job, Known, Request, Runner, Source, Total, Worker
from rpc_server.wire import libc
from rpc_server.wire.native import Address, add, c_memcpy, c_memset, get, inner, load, put


@inner
def is_kept(worker: Address, request: Address) -> bool:
    return request != worker + Worker.REQUEST


@inner
def has_room(worker: Address, request: Address) -> bool:
    """Whether a run of this request can be deferred now. If not, some job is under way."""
    return get(worker + Worker.FREE_JOBS) != 0 and (is_kept(worker, request) or get(worker + Worker.FREE_REQUESTS) != 0)


@inner
def start(worker: Address, request: Address, run: Run) -> Address:
    """Make a job of a valid run of the borrowed inode. Returns the kept request, for the caller to `release` once."""
    if not is_kept(worker, request):
        request = c_memcpy(jobs.take_first(worker + Worker.FREE_REQUESTS), request, Request.BYTES + 0)
        put(request + Request.UNFINISHED, 1)
    if source_of(worker, run.inode) == Source.FETCHING:
        _start_fetch(worker, request, run, get(worker + Worker.DONE))
    else:
        _start_disk_read(worker, request, run)
    return request


@inner
def release(worker: Address, kept: Address) -> None:
    """Drop a reference to a kept request. The last one answers it."""
    add(kept + Request.UNFINISHED, -1)
    if not get(kept + Request.UNFINISHED):
        reply(worker, kept)
        jobs.put_first(worker + Worker.FREE_REQUESTS, kept)


@inner
def _job_for(worker: Address, kept: Address, run: Run) -> Address:
    """Take a free job for a run. It holds a reference to the request."""
    job = jobs.take_first(worker + Worker.FREE_JOBS)
    put(job + Job.REQUEST, kept)
    put(job + Job.FIRST, run.first)
    add(kept + Request.UNFINISHED, 1)
    return job


@inner
def _start_disk_read(worker: Address, kept: Address, run: Run) -> None:
    job, handle = _job_for(worker, kept, run), handle_of(worker, run.inode)
    size, ctime_ns, _ = libc.file_status(load(handle + Handle.READ_FD), worker + Worker.SCRATCH)
    put(job + Job.SIZE, size)
    put(job + Job.CTIME_NS, ctime_ns)
    direct = reads_directly(handle, known_of(worker, run.inode))
    read = data_read(kept, run, load(handle + Handle.DIRECT_FD if direct else handle + Handle.READ_FD))
    if direct and (read.target | read.length | read.offset) % ALIGNMENT:
        offset, end = run.offset & -ALIGNMENT, (run.offset + run.length + ALIGNMENT - 1) & -ALIGNMENT
        read = Read(read.fd, get(job + Job.BOUNCE), end - offset, offset)
    jobs.start(worker, job, handle, read)


@inner
def _start_fetch(worker: Address, kept: Address, run: Run, done: int) -> None:
    job, handle = _job_for(worker, kept, run), handle_of(worker, run.inode)
    put(job + Job.DONE, done)
    jobs.start(worker, job, handle, rest_of(kept, run, handle, done))


@inner
def finish_jobs(worker: Address) -> bool:
    """Finish jobs that have ended, and say whether any had. What the caller has borrowed is lost."""
    any_ended = False
    while True:
        job = jobs.reap(worker)
        if not job:
            return any_ended
        any_ended = True
        if not get(job + Job.BUFFER):
            jobs.retire(worker, job)
        elif load(get(job + Job.HANDLE) + Handle.SOURCE) == Source.FETCHING:
            _finish_fetch(worker, job)
            return True  # Thousands may end at once, each with a copy to make, and no hit is to wait behind them.
        else:
            _finish_disk_read(worker, job)


@inner
def wait_for_jobs(worker: Address) -> None:
    """Wait until a job has ended, and finish it. Some job must be under way."""
    give_back(worker)
    jobs.submit(worker)
    while not finish_jobs(worker):
        libc.eventfd_read(get(worker + Worker.WAKE_FD), worker + Worker.SCRATCH)


@inner
def _finish_fetch(worker: Address, job: Address) -> None:
    kept, done, code = get(job + Job.REQUEST), get(job + Job.DONE), -get(job + Job.RESULT)
    run = run_at(kept, get(job + Job.FIRST))
    fd = borrow(worker, run.inode, False)  # While the job still keeps the inode from passing to another file.
    jobs.retire(worker, job)
    done, code = (done, code or -fd) if code or fd < 0 else copy_fetched(worker, kept, run, done)
    if code == errno.EAGAIN:
        _start_fetch(worker, kept, run, done)
    else:
        note_run(kept, run, done, code)
    give_back(worker)
    release(worker, kept)


@inner
def _finish_disk_read(worker: Address, job: Address) -> None:
    kept, totals = get(job + Job.REQUEST), worker + Worker.TOTALS
    run = run_at(kept, get(job + Job.FIRST))
    target = get(kept + Request.STAGING) + run.place
    count = _bytes_that_stand(worker, job, run)
    if count >= 0:
        if get(job + Job.BUFFER) != target:
            c_memcpy(target, get(job + Job.BUFFER) + run.offset - get(job + Job.OFFSET), count)
            add(totals + Total.BOUNCED_READS, 1)
        c_memset(target + count, 0, run.length - count)
        note_results(kept, run.first, run.end, count, 0)
        by_uring = get(worker + Worker.RUNNER) == Runner.URING
        add(totals + Total.URING_READS if by_uring else totals + Total.THREAD_READS, 1)
        add(totals + Total.DIRECT_READS, 1 if _is_direct(job) else 0)
    else:
        if get(job + Job.RESULT) == -errno.EINVAL and _is_direct(job) and borrow(worker, run.inode, False) >= 0:
            put(known_of(worker, run.inode) + Known.REFUSES_DIRECT, 1)
        read_blocking(worker, kept, run)
        give_back(worker)
        add(totals + Total.QUEUED_REDONE, 1)
    jobs.retire(worker, job)
    release(worker, kept)


@inner
def _bytes_that_stand(worker: Address, job: Address, run: Run) -> int:
    """How many of a run's bytes its job has read from the disk, or -1 if they cannot be trusted."""
    size_before, result = get(job + Job.SIZE), get(job + Job.RESULT)
    size, ctime_ns, _ = libc.file_status(load(get(job + Job.HANDLE) + Handle.READ_FD), worker + Worker.SCRATCH)
    # A direct read copies from no cached page, so writes elsewhere in the file need not send it through the cache.
    changed = size < size_before or (ctime_ns != get(job + Job.CTIME_NS) and not _is_direct(job))
    count = max(0, min(run.length, size_before - run.offset))
    short = count > 0 and get(job + Job.OFFSET) + result < run.offset + count
    return -1 if min(size_before, result) < 0 or changed or short else count


@inner
def _is_direct(job: Address) -> bool:
    return get(job + Job.FD) == load(get(job + Job.HANDLE) + Handle.DIRECT_FD)
