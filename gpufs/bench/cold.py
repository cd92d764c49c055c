"""Reads of a file that is on the disk alone. A run reads a part of it, chosen anew, and no byte twice."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
from numba import cuda

import gpufs
from gpufs.bench import reads, sampling
from gpufs.bench.data import Words
from gpufs.bench.gathers import Workload, by_gather
from gpufs.bench.harness import FILE, PAGE_BYTES, STREAM_BYTES, Harness
from gpufs.bench.peers import host
from gpufs.bench.results import Figure, Row
from gpufs.bench.timing import Timing, timed
from gpufs.units import format_size

Draw = Callable[[Harness, int, int], Words]  # The ids of blocks of some size, and how many.

_READER = "O_DIRECT pread"


class _Case(NamedTuple):
    work: str
    unit: str
    unit_bytes: float
    most_bytes: int
    draw: Draw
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


def _run_bytes(harness: Harness, case: _Case) -> int:
    return min(harness.size_bytes // 4, case.most_bytes)


def _plain_run(harness: Harness, draw: Draw, memory: Words, threads: int, block_bytes: int, size_bytes: int) -> Timing:
    """The bytes go to the GPU afterwards, only to be checked."""
    ids = draw(harness, block_bytes, max(1, size_bytes // block_bytes))
    found = memory[: len(ids) * block_bytes // 8].reshape(len(ids), -1)
    with host.direct_reader(harness.data.path, threads, ids, found) as work:
        timing = timed(work)
    out = harness.rows(block_bytes, len(ids))
    out.copy_to_device(found)
    harness.check(cuda.to_device(ids), out)
    found.fill(0)
    return timing


def _plain_seconds(harness: Harness, case: _Case) -> Figure:
    memory = host.aligned_words(_run_bytes(harness, case))
    runs = {
        f"{threads} x {format_size(block_bytes)}": partial(_plain_run, harness, case.draw, memory, threads, block_bytes)
        for threads, block_bytes in itertools.product(case.threads, case.block_bytes)
        if block_bytes <= memory.nbytes
    }
    return sampling.best(runs, memory.nbytes, harness.repeats, _READER)


def _our_seconds(harness: Harness, fs: gpufs.Mount, case: _Case) -> Figure:
    """Each run opens the file anew, since pages that the server has mapped cannot be evicted."""

    def run() -> Timing:
        if not harness.data.evict():
            raise AssertionError("the file stayed in the host's page cache between two cold runs")
        return case.read(harness, fs, _run_bytes(harness, case))

    return harness.measure(run)


def _row(harness: Harness, case: _Case, way: str, ours: Figure, plain: Figure) -> Row:
    amount = _run_bytes(harness, case) / case.unit_bytes
    return Row(f"Cold disk, {case.work}, {way}", case.unit, ours.rate(amount), plain.rate(amount))


def cold(harness: Harness) -> Iterator[Row]:
    """A file that cannot be evicted, as on tmpfs, is not on a disk alone, whichever way it is read."""
    not_cold = "" if harness.data.evict() else "the file cannot be evicted from memory here"
    not_direct = not_cold or host.why_not_direct(harness.data.path)
    plain = {
        case: Figure(name=_READER, detail=not_direct) if not_direct else _plain_seconds(harness, case)
        for case in _CASES
    }
    for way, why_not in (("direct_io", not_direct), ("buffered", not_cold)):
        if why_not:
            yield from (_row(harness, case, way, Figure(detail=why_not), plain[case]) for case in _CASES)
            continue
        with harness.mount(direct_io=way == "direct_io") as fs:
            for case in _CASES:
                yield _row(harness, case, way, _our_seconds(harness, fs, case), plain[case])
