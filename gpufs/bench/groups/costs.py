"""What a mount costs apart from its I/O: time to start, an idle CPU, and memory."""

import contextlib
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from numba import cuda

import gpufs
from gpufs.bench import kernels
from gpufs.bench.child import Child
from gpufs.bench.data import pattern, require_words
from gpufs.bench.harness import Harness, memory_mib
from gpufs.bench.results import Figure, Row, Rows
from gpufs.bench.timing import cpu_seconds, timed
from rpc_server.wire.cgroups import usable_cpus

_STARTS = 3
_START_S = 600
_IDLE_S = 2


def _plain(names: Any, out: Any) -> None:
    """Do what `kernels.open_and_read` does, without its calls."""
    for row in range(cuda.grid(1) // 32, names.shape[0], cuda.gridsize(1) // 32):
        out[row, cuda.laneid] = names[row, 0]


def _start_up(folder: Path, name: str) -> Iterator[tuple[float, ...]]:
    """In a new process, time its mount, its CUDA context, and first launches with and without gpufs."""
    started = time.perf_counter()
    cuda.current_context()
    context_s = time.perf_counter() - started
    with gpufs.mount(folder) as fs:
        mount_s = time.perf_counter() - started
        names, out = gpufs.paths([name]), np.zeros((1, 512), np.int64)
        fs.launch(cuda.jit(_plain), 1, 32, names, out)  # Numba's own start-up is no part of either figure.
        plain_s = timed(lambda: fs.launch(cuda.jit(_plain), 1, 32, names, out)).seconds
        linked_s = timed(lambda: fs.launch(kernels.open_and_read, 1, 32, fs, names, out)).seconds
    require_words(out[0], pattern(0, out.nbytes))
    yield mount_s, context_s, linked_s - plain_s, plain_s


def costs(harness: Harness) -> Rows:
    with harness.mount() as fs:  # It also takes what CUDA allocates once for a process.
        time.sleep(1)  # The workers spin for a moment after a start.
        before = cpu_seconds(fs.server_pid) + time.process_time()
        time.sleep(_IDLE_S)
        busy_s = cpu_seconds(fs.server_pid) + time.process_time() - before
    yield Row("Idle mount", "% of a core", Figure([busy_s / _IDLE_S * 100]))
    for name, readonly in (("read-only", True), ("writable", False)):
        free_bytes, shared_mib = harness.free_bytes(), memory_mib(os.getpid(), "RssShmem")
        with harness.mount(readonly=readonly) as fs:
            if readonly:  # Pinning makes the memory that is shared with the server resident.
                yield Row("Pinned host memory", "MiB", Figure([memory_mib(os.getpid(), "RssShmem") - shared_mib]))
            extra = (free_bytes - harness.free_bytes()) / fs.cache_size - 1
        yield Row(f"Bookkeeping, {name}", "% of cache", Figure([extra * 100]))
    runs: list[tuple[float, ...]] = []
    for _ in range(min(_STARTS, harness.repeats)):
        with contextlib.closing(Child()) as child:
            runs += child.run(_START_S, _start_up, harness.folder, harness.warm_file())
    mounts, contexts, links, plain = zip(*runs, strict=True)
    yield Row("mount, in a new process", "s", Figure(mounts), Figure(contexts, "creating the CUDA context"))
    yield Row("Added to a kernel's first launch", "s", Figure(links), Figure(plain, "a first launch without gpufs"))


def _mount_and_open(folder: Path, name: str) -> Iterator[float]:
    """In a new process, time a mount and its first open, which needs both the library and the server."""
    started = time.perf_counter()
    with gpufs.mount(folder) as fs, fs.open(name):
        yield time.perf_counter() - started


def first_mount(harness: Harness) -> Rows:
    """Time one first mount, and another mount from the cache that it fills."""
    name, runs = harness.warm_file(), list[float]()
    with tempfile.TemporaryDirectory(dir=harness.folder) as cache, mock.patch.dict(os.environ, GPUFS_CACHE_DIR=cache):
        for _ in range(2):
            with contextlib.closing(Child()) as child:
                runs += child.run(_START_S, _mount_and_open, harness.folder, name)
    work = f"The first mount, with an empty compile cache, on {usable_cpus()} cores"
    yield Row(work, "s", Figure(runs[:1]), Figure(runs[1:], "the next mount"))
