"""Taking workers' jobs to a remote store.

The jobs of all workers come through one pipe, so the store sees neighbouring misses together, and no thread waits for
any one of them. They go back as those of `job_threads.py` do.
"""

import contextlib
import ctypes
import functools
import os
import struct
import threading
import time
from collections.abc import Sequence

from rpc_server.data import jobs, remote_workers
from rpc_server.data.hints import HINT_JOBS
from rpc_server.data.job_threads import hand_back
from rpc_server.data.worker_state import Job, Runner, Worker
from rpc_server.stores.base import FetchingStore, Want
from rpc_server.wire.native import Address, brief, get, word_at
from rpc_server.wire.protocol import MAX_EXTENTS, Geometry

_CALL = struct.Struct("4q")  # From Job.FD to Job.BUFFER.
_PIPE_BYTES = 1 << 16
_GATHER_S = 0.001  # After each batch, so that neighbours come together, and the downloads seldom wait for the GIL.


@brief
def answer(job: Address, code: int) -> None:
    if job:
        hand_back(get(job + Job.WORKER), job, -code)


def _pass_on(store: FetchingStore, pipe_fd: int) -> None:
    """Until the pipe is closed. Each address was written whole, so a read cuts none."""
    while taken := memoryview(os.read(pipe_fd, _PIPE_BYTES)).cast("q"):
        wants = []
        for job in taken:
            fd, offset, length, buffer = _CALL.unpack(ctypes.string_at(job + Job.FD, _CALL.size))
            wants.append(Want(fd, offset, length, functools.partial(answer, job) if buffer else None))
        store.fetch(wants)
        for job, want in zip(taken, wants, strict=True):
            if want.answer is None:
                answer(job, 0)
        time.sleep(_GATHER_S)


def _run(stack: contextlib.ExitStack, thread: threading.Thread) -> None:
    thread.start()
    stack.callback(thread.join)


def serve(store: FetchingStore, workers: Sequence[Address], geometry: Geometry) -> None:
    """Run the workers and their dispatcher, until they have stopped."""
    slots = -(-geometry.slots // geometry.workers)
    with contextlib.ExitStack() as stack:
        out_fd, in_fd = os.pipe()
        stack.callback(os.close, out_fd)
        _run(stack, threading.Thread(target=_pass_on, args=(store, out_fd), daemon=True))
        stack.callback(os.close, in_fd)
        for worker in workers:
            # A request's slot may be used again before its last job, or its copy, is free.
            for job in jobs.provide(stack, worker, (slots + 1) * MAX_EXTENTS + HINT_JOBS, slots + 1):
                word_at(job + Job.WORKER).value = worker
            word_at(worker + Worker.JOB_PIPE).value = in_fd
            word_at(worker + Worker.RUNNER).value = Runner.DISPATCHER
        for worker in workers:
            _run(stack, threading.Thread(target=remote_workers.serve_until_stopped, args=(worker,), daemon=True))
