"""The stopwatch."""

import time
from collections.abc import Callable
from typing import NamedTuple

from numba import cuda

import gpufs

Work = Callable[[], object]

_SCHEDULER_CLOCK = 2


class Timing(NamedTuple):
    seconds: float
    cpu_seconds: float


def cpu_seconds(pid: int) -> float:
    """Of all of a process's threads, even those that have ended. The clock's id is `clock_getcpuclockid`'s."""
    return time.clock_gettime(~pid << 3 | _SCHEDULER_CLOCK)


def timed(work: Work, fs: gpufs.Mount | None = None) -> Timing:
    """By the host's clock, from an idle GPU to an idle GPU. The CPU time is the mount's server's, or else our own."""
    pid = 0 if fs is None else fs.server_pid
    cuda.synchronize()
    cpu_before = cpu_seconds(pid)
    started = time.perf_counter()
    work()
    cuda.synchronize()
    timing = Timing(time.perf_counter() - started, cpu_seconds(pid) - cpu_before)
    if fs is not None:
        fs.synchronize()  # Raises what work that did not wait has left.
    return timing
