"""Reads of a file that is on the disk alone. A run reads a part of it, chosen anew, and no byte twice."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from numba import cuda

import gpufs
from gpufs.bench.data import Words
from gpufs.bench.groups import reads
from gpufs.bench.harness import FILE, PAGE_BYTES, STREAM_BYTES, Harness, Workload, by_gather
from gpufs.bench.peers import host, sweep
from gpufs.bench.results import Figure, Row, Rows
from gpufs.bench.timing import Timing, best, timed

_READER = "O_DIRECT pread"


class _Case(NamedTuple):
    work: str
    unit: str
    unit_bytes: float
    run_bytes: int
    draw: Callable[[Harness, int, int], Words]  # The ids of blocks of some size, and how many.
    read: Callable[[Harness, gpufs.Mount, int], Timing]  # Ours, of so many bytes.
    threads: tuple[int, ...]
    block_bytes: tuple[int, ...]


def _consecutive(harness: Harness, block_bytes: int, count: int) -> Words:
    return np.arange(count) + harness.random.integers(harness.size_bytes // block_bytes - count + 1)


def _scattered(harness: Harness, block_bytes: int, count: int) -> Words:
    return harness.random.choice(harness.size_bytes // block_bytes, count, replace=False)


def _stream(harness: Harness, fs: gpufs.Mount, size_bytes: int) -> Timing:
    with fs.open(FILE) as file:
        order = _consecutive(harness, STREAM_BYTES, size_bytes // STREAM_BYTES)
        return reads.missing_pass(harness, fs, file.fd, order, STREAM_BYTES)


def _gather(harness: Harness, fs: gpufs.Mount, size_bytes: int) -> Timing:
    load = Workload(harness, PAGE_BYTES, size_bytes // PAGE_BYTES, partial(_scattered, harness, PAGE_BYTES))
    with load.open(fs) as table:
        return load.run(by_gather(table), load.count, fs)


_CASES = (
    _Case("sequential", "GB/s", 1e9, 512 << 20, _consecutive, _stream, (4, 16, 64), (128 << 10, 1 << 20, 4 << 20)),
    _Case("random 4 KiB", "K/s", 1e3 * PAGE_BYTES, 128 << 20, _scattered, _gather, (16, 32, 64, 128, 256), (4096,)),
)


def _plain_seconds(harness: Harness, case: _Case) -> Figure:
    memory = host.aligned_words(case.run_bytes)

    def run(threads: int, block_bytes: int, size_bytes: int) -> Timing:
        ids = case.draw(harness, block_bytes, max(1, size_bytes // block_bytes))
        found = memory[: len(ids) * block_bytes // 8].reshape(len(ids), -1)
        with host.direct_reader(harness.data.path, threads, ids, found) as work:
            timing = timed(work)
        out = harness.rows(block_bytes, len(ids))
        out.copy_to_device(found)  # Only to be checked.
        harness.check(cuda.to_device(ids), out)
        found.fill(0)
        return timing

    runs = sweep(run, case.threads, [size for size in case.block_bytes if size <= memory.nbytes])
    return best(runs, memory.nbytes, harness.repeats, _READER)


def _our_run(harness: Harness, fs: gpufs.Mount, case: _Case) -> Timing:
    """Evict the file and read it. A run opens it anew, since pages that the server has mapped cannot be evicted."""
    if not harness.data.evict():
        raise AssertionError("the file stayed in the host's page cache between two cold runs")
    return case.read(harness, fs, case.run_bytes)


def cold(harness: Harness) -> Rows:
    """Read with and without `direct_io`. Both are skipped where the file cannot be evicted, as on tmpfs."""
    not_cold = "" if harness.data.evict() else "the file cannot be evicted from memory here"
    not_direct = not_cold or host.why_not_direct(harness.data.path)
    cases = [case._replace(run_bytes=min(case.run_bytes, harness.size_bytes // 4)) for case in _CASES]
    plain = [Figure(name=_READER, detail=not_direct) if not_direct else _plain_seconds(harness, case) for case in cases]
    for way, why_not in (("direct_io", not_direct), ("buffered", not_cold)):
        with harness.mount(direct_io=way == "direct_io" and not why_not) as fs:
            for case, ceiling in zip(cases, plain, strict=True):
                ours = Figure(detail=why_not) if why_not else harness.measure(partial(_our_run, harness, fs, case))
                amount = case.run_bytes / case.unit_bytes
                yield Row(f"Cold disk, {case.work}, {way}", case.unit, ours.rate(amount), ceiling.rate(amount))
