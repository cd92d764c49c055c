"""Running a worker's jobs in threads, where io_uring is forbidden.

Jobs' addresses go to the threads through a pipe, and come back on a list to which any thread may add and from which
only the worker takes.
"""

import contextlib
import errno
import os
import threading
from collections.abc import Iterator

from rpc_server.data.worker_state import Job, Worker
from rpc_server.wire.native import (
    Address,
    c_eventfd_write,
    c_fadvise,
    c_read,
    c_write,
    call_transfer,
    compiled,
    get,
    inner,
    last_errno,
    load,
    put,
    replace,
    stack_word,
    word_at,
)


@contextlib.contextmanager
def started(worker: Address, count: int) -> Iterator[None]:
    """Give the worker this many threads, or as many as the system allows. Raises OSError if that is none."""
    out_fd, in_fd = os.pipe()
    threads = []
    try:
        with contextlib.suppress(RuntimeError):
            for _ in range(count):
                thread = threading.Thread(target=serve, args=(worker, out_fd), daemon=True)
                thread.start()
                threads.append(thread)
        if not threads:
            raise OSError(errno.EAGAIN, "no thread can be started")
        word_at(worker + Worker.JOB_PIPE).value = in_fd
        yield
    finally:
        os.write(in_fd, bytes(8 * len(threads)))
        for thread in threads:
            thread.join()
        os.close(in_fd)
        os.close(out_fd)


@inner
def hand_back(worker: Address, job: Address, result: int) -> None:
    """Any thread may. Pairs with the swap in `reap`: the result and the bytes read are visible."""
    put(job + Job.RESULT, result)
    while True:
        others = load(worker + Worker.FINISHED_JOBS)
        put(job + Job.NEXT, others)
        if replace(worker + Worker.FINISHED_JOBS, others, job):
            break
    if not others:  # The worker sleeps only after it has found the list empty.
        c_eventfd_write(get(worker + Worker.WAKE_FD), 1)


@inner
def reap(worker: Address) -> Address:
    """A job that was handed back, or 0."""
    while True:
        job = load(worker + Worker.FINISHED_JOBS)
        if not job or replace(worker + Worker.FINISHED_JOBS, job, get(job + Job.NEXT)):
            return job


@inner
def push(worker: Address, job: Address) -> None:
    put(worker + Worker.SCRATCH, job)
    if c_write(get(worker + Worker.JOB_PIPE), worker + Worker.SCRATCH, 8) < 0:
        hand_back(worker, job, -last_errno())


@compiled
def serve(worker: Address, pipe_fd: int) -> None:
    """Run jobs until one's address is 0."""
    word = stack_word()
    while True:
        count = c_read(pipe_fd, word, 8)
        if count < 0 and last_errno() == errno.EINTR:
            continue
        if count != 8 or not load(word):
            return
        job = load(word)
        fd, offset, length = get(job + Job.FD), get(job + Job.OFFSET), get(job + Job.LENGTH)
        if get(job + Job.BUFFER):
            count = call_transfer(get(worker + Worker.PREAD), fd, get(job + Job.BUFFER), length, offset, 0)
            hand_back(worker, job, count if count >= 0 else -last_errno())
        else:
            hand_back(worker, job, -c_fadvise(fd, offset, length, os.POSIX_FADV_WILLNEED))
