"""A worker's queue of calls that may wait for the disk, the same over io_uring, threads and a dispatcher.

    free -> `start` -> under way -> `reap` -> the worker's again -> `retire` -> free

The jobs are few and made beforehand. From `start` to `retire` a job is counted in its file's handle, which keeps its
descriptor open. One with no buffer is a piece of a hint. A job that ends posts the worker's eventfd. A job may fail for
no fault of the file's.
"""

import contextlib
import errno
import mmap
import os
from collections.abc import Iterator

from rpc_server.data import direct_io, job_threads, uring
from rpc_server.data.worker_state import Handle, Job, Request, Runner, Worker
from rpc_server.wire.native import Address, add, add_atomically, address_of, get, inner, private_memory, put, word_at
from rpc_server.wire.protocol import Geometry

JOBS_A_WORKER = 128
THREADS = 128  # Of all workers together.

_MOST_THREADS_A_WORKER = 64
_BOUNCE_BYTES_A_WORKER = 32 << 20  # It has fewer jobs if their bounce buffers would take more.


def _link(head: Address, items: range) -> None:
    """Make a list in which each item's first word is the address of the next."""
    for place, item in zip([head, *items], [*items, 0], strict=True):
        word_at(place).value = item


def _allocate(stack: contextlib.ExitStack, count: int, item_bytes: int) -> range:
    memory = stack.enter_context(private_memory(count * item_bytes))
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_NOHUGEPAGE)  # Small reads touch little of their bounce buffers.
    return range(address_of(memory), address_of(memory) + len(memory), item_bytes)


def provide(stack: contextlib.ExitStack, worker: Address, count: int, requests: int) -> range:
    """Give the worker this many jobs, and room to keep this many requests. Returns the jobs."""
    jobs = _allocate(stack, count, Job.BYTES)
    _link(worker + Worker.FREE_JOBS, jobs)
    _link(worker + Worker.FREE_REQUESTS, _allocate(stack, requests, Request.BYTES))
    return jobs


def _choose_runner(stack: contextlib.ExitStack, worker: Address, count: int, threads: int, fd: int | None) -> Runner:
    if os.environ.get("GPUFS_IO_URING") != "0":
        with contextlib.suppress(OSError):
            stack.enter_context(uring.opened(worker, count, fd))
            return Runner.URING
    stack.enter_context(job_threads.started(worker, threads))
    return Runner.THREADS


@contextlib.contextmanager
def running(worker: Address, geometry: Geometry, staging_lock: direct_io.StagingLock | None) -> Iterator[None]:
    """Give the worker its jobs and something to run them, or raise OSError. It must retire them all before the end."""
    bounce_bytes = direct_io.bounce_bytes(geometry.stage_bytes)
    count = min(JOBS_A_WORKER, _BOUNCE_BYTES_A_WORKER // bounce_bytes) if geometry.direct_io else JOBS_A_WORKER
    threads = min(-(-THREADS // geometry.workers), _MOST_THREADS_A_WORKER, count)
    with contextlib.ExitStack() as stack:
        jobs = provide(stack, worker, count, count + 1)  # Each kept request has a job, but for the one in hand.
        if geometry.direct_io:
            for job, bounce in zip(jobs, _allocate(stack, count, bounce_bytes), strict=True):
                word_at(job + Job.BOUNCE).value = bounce
        runner = word_at(worker + Worker.RUNNER)
        runner.value = _choose_runner(stack, worker, count, threads, staging_lock.fd if staging_lock else None)
        try:
            yield
        finally:
            runner.value = Runner.NONE


@inner
def take_first(head: Address) -> Address:
    """From a list that is not empty."""
    item = get(head)
    put(head, get(item))
    return item


@inner
def put_first(head: Address, item: Address) -> None:
    put(item, get(head))
    put(head, item)


@inner
def start(worker: Address, job: Address, handle: Address, fd: int, buffer: Address, length: int, offset: int) -> None:
    """Queue a job taken from FREE_JOBS, with a descriptor of the borrowed handle. It may wait for `submit`."""
    put(job + Job.HANDLE, handle)
    put(job + Job.FD, fd)
    put(job + Job.BUFFER, buffer)
    put(job + Job.LENGTH, length)
    put(job + Job.OFFSET, offset)
    add_atomically(handle + Handle.JOBS, 1)
    add(worker + Worker.JOBS, 1)
    if not buffer:
        add(worker + Worker.HINT_JOBS, 1)
    if get(worker + Worker.RUNNER) == Runner.URING:
        uring.push(worker + Worker.URING, job)
    else:
        job_threads.push(worker, job)


@inner
def submit(worker: Address) -> None:
    while get(worker + Worker.RUNNER) == Runner.URING:
        refused = uring.submit(worker + Worker.URING)
        if not refused:
            break
        job_threads.hand_back(worker, refused, -errno.EAGAIN)


@inner
def reap(worker: Address) -> Address:
    """A job that has ended, or 0."""
    job = job_threads.reap(worker)
    return uring.reap(worker + Worker.URING) if not job and get(worker + Worker.RUNNER) == Runner.URING else job


@inner
def retire(worker: Address, job: Address) -> None:
    add_atomically(get(job + Job.HANDLE) + Handle.JOBS, -1)
    add(worker + Worker.JOBS, -1)
    if not get(job + Job.BUFFER):
        add(worker + Worker.HINT_JOBS, -1)
    put_first(worker + Worker.FREE_JOBS, job)
