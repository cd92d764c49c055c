"""The compiled workers of a remote store.

A worker copies what the store has at hand. At the first byte of a run that is missing it makes a job, which `dispatcher.py`
takes to the store, and goes on from that byte when the job comes back. It has a job for every extent that its slots
can ask for, so it never waits, and a hit is never behind a miss.

`done` counts the bytes of a run that are staged. Checksums from a sidecar come first, and meanwhile it is negative.
"""

import errno

from rpc_server.data import jobs
from rpc_server.data.checksum_reads import sidecar_read
from rpc_server.data.cold import job_for, keep, release
from rpc_server.data.handles import borrow, give_back, handle_of
from rpc_server.data.hints import follow_hints
from rpc_server.data.requests import begin, extent, in_bounds, is_well_formed, note_results, refuse, reply, run
from rpc_server.data.rings import NONE, linger, park, take
from rpc_server.data.worker_state import Job, Request, Total, Worker
from rpc_server.wire.native import (
    Address,
    add,
    c_eventfd_read,
    c_memset,
    call_transfer,
    compiled,
    get,
    inner,
    last_errno,
    load,
    put,
)
from rpc_server.wire.protocol import MAX_EXTENTS, Op, Slot


@inner
def _borrow_for(worker: Address, request: Address, first: int, length: int) -> int:
    """As `borrow`, for so many bytes from an extent on, which may be out of bounds."""
    inode, offset, _, place = extent(request, first)
    if not in_bounds(offset, length, place, get(worker + Worker.STAGE_BYTES)):
        return -errno.EINVAL
    return borrow(worker, inode, False)


@inner
def _rest(
    worker: Address, request: Address, first: int, length: int, fd: int, done: int
) -> tuple[int, Address, int, int]:
    """The fd, target, length and offset of what a run needs next."""
    if done < 0:
        sidecar_fd, target, checksum_bytes, offset = sidecar_read(worker, request, first, length)
        return sidecar_fd, target + checksum_bytes + done, -done, offset + checksum_bytes + done
    _, offset, _, place = extent(request, first)
    return fd, get(request + Request.STAGING) + place + done, length - done, offset + done


@inner
def _copy(worker: Address, request: Address, first: int, length: int, fd: int, done: int) -> tuple[int, int]:
    """Go on with a run. Returns how far it then is, and why not at its end: an errno, or 0."""
    while done < length:
        its_fd, target, left, offset = _rest(worker, request, first, length, fd, done)
        count = call_transfer(get(worker + Worker.PREAD), its_fd, target, left, offset, 0)
        if count < 0:
            return done, last_errno()
        if count == 0:
            c_memset(target, 0, left)
            if done >= 0:
                break
        done += count or left
    add(worker + Worker.TOTALS + Total.PREAD_READS, 1)
    return done, 0


@inner
def _ask_for_rest(worker: Address, kept: Address, first: int, length: int, fd: int, done: int) -> None:
    """The run's inode is borrowed, and a job is free."""
    job = job_for(worker, kept, first)
    put(job + Job.DONE, done)
    fd, target, left, offset = _rest(worker, kept, first, length, fd, done)
    jobs.start(worker, job, handle_of(worker, extent(kept, first)[0]), fd, target, left, offset)


@inner
def _read_run(worker: Address, request: Address, first: int, end: int, length: int, fd: int, done: int) -> Address:
    """End a run, or leave a job for it, and give its inode back. `fd` is the borrowed one, or a negative errno.

    Returns the request, which is a kept one once it has a job.
    """
    done, code = _copy(worker, request, first, length, fd, done) if fd >= 0 else (done, -fd)
    in_hand = request == worker + Worker.REQUEST
    has_room = get(worker + Worker.FREE_JOBS) != 0 and (get(worker + Worker.FREE_REQUESTS) != 0 or not in_hand)
    if code == errno.EAGAIN and has_room:  # Only a client that reuses a busy slot finds none.
        request = keep(worker, request) if in_hand else request
        _ask_for_rest(worker, request, first, length, fd, done)
    else:
        while first < end:
            first, done = note_results(request, first, end, max(done, 0), code), 0
    give_back(worker)
    return request


@inner
def _read(worker: Address, request: Address) -> Address:
    """Begin each run. Returns as `_read_run`."""
    first = 0
    while first < get(request + Slot.COUNT):
        end, length = run(request, first, get(request + Slot.COUNT))
        fd = _borrow_for(worker, request, first, length)
        checksum_bytes = sidecar_read(worker, request, first, length)[2] if fd >= 0 else 0
        request, first = _read_run(worker, request, first, end, length, fd, -checksum_bytes), end
    return request


@inner
def _forget(worker: Address, request: Address) -> None:
    for index in range(min(get(request + Slot.COUNT), MAX_EXTENTS)):
        _, offset, length, _ = extent(request, index)
        fd = _borrow_for(worker, request, index, length)
        if fd >= 0:
            call_transfer(get(worker + Worker.FORGET), fd, 0, length, offset, 0)
            fd, _, length, offset = sidecar_read(worker, request, index, length)
            if length:
                call_transfer(get(worker + Worker.FORGET), fd, 0, length, offset, 0)
    give_back(worker)


@inner
def _serve_next(worker: Address) -> bool:
    entry = take(worker)
    if entry == NONE:
        return False
    request = begin(worker, entry)
    if is_well_formed(request) and get(request + Slot.OP) == Op.READ:
        request = _read(worker, request)
    elif get(request + Slot.OP) == Op.FORGET:
        _forget(worker, request)
    else:
        refuse(request, errno.EROFS if is_well_formed(request) else errno.EINVAL)
    if request == worker + Worker.REQUEST:
        reply(worker, request)
    else:
        release(worker, request)
    return True


@inner
def _finish_job(worker: Address) -> bool:
    """Deal with one that has come back, if any has."""
    job = jobs.reap(worker)
    if not job:
        return False
    if not get(job + Job.BUFFER):
        jobs.retire(worker, job)
        return True
    kept, first = get(job + Job.REQUEST), get(job + Job.FIRST)
    done, failure = get(job + Job.DONE), get(job + Job.RESULT)
    end, length = run(kept, first, get(kept + Slot.COUNT))
    fd = _borrow_for(worker, kept, first, length)  # While the job still keeps the inode from passing to another file.
    jobs.retire(worker, job)
    _read_run(worker, kept, first, end, length, failure or fd, done)
    release(worker, kept)
    return True


@compiled
def serve_until_stopped(worker: Address) -> None:
    """When it returns, it has no job left."""
    polls = 0
    while not load(worker + Worker.STOP):
        busy = _serve_next(worker) | _finish_job(worker) | follow_hints(worker)
        polls = 0 if busy else polls + 1
        if polls and not linger(worker, polls):
            park(worker)  # A job that ends also wakes it.
            polls = 0
    while get(worker + Worker.JOBS):
        if not _finish_job(worker):
            c_eventfd_read(get(worker + Worker.WAKE_FD), worker + Worker.SCRATCH)
