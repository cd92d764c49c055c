"""Taking workers' jobs to a fetching store.

The jobs of all workers come through one pipe, so the store sees neighbouring misses together, and no thread waits for
any one of them. They go back as those of `job_threads.py` do.
"""

import functools
import os
import time

from rpc_server.data.job_threads import Guard, answer
from rpc_server.data.worker_state import Job
from rpc_server.stores.base import FetchingStore, Want
from rpc_server.wire.native import Address, brief, get

_PIPE_BYTES = 1 << 16
_GATHER_S = 0.001  # After each batch, so that neighbours come together, and the downloads seldom wait for the GIL.


def dispatch(store: FetchingStore, guard: Guard, pipe_fd: int) -> None:
    """Give the store the jobs from a pipe, until an address is 0. Each was written whole, so a read cuts none.

    After a failure nobody knows which jobs the store will answer. Any that it does not keep their worker from halting,
    so the client replaces the server.
    """
    while any(taken := memoryview(os.read(pipe_fd, _PIPE_BYTES)).cast("q")):
        with guard("dispatcher"):
            _hand_over(store, taken.tolist())
        time.sleep(_GATHER_S)


@brief
def call_of(job: Address) -> tuple[int, int, int, Address]:
    return get(job + Job.FD), get(job + Job.OFFSET), get(job + Job.LENGTH), get(job + Job.BUFFER)


def _hand_over(store: FetchingStore, jobs: list[Address]) -> None:
    wants = []
    for job in jobs:
        fd, offset, length, buffer = call_of(job)
        wants.append(Want(fd, offset, length, functools.partial(answer, job) if buffer else None))
    store.fetch(wants)
    for job, want in zip(jobs, wants, strict=True):
        if want.answer is None:
            answer(job, 0)
