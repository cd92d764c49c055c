"""Reads of a file that is in the host's page cache."""

import statistics
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numba import cuda

import gpufs
from gpufs.bench import kernels
from gpufs.bench.report import Row
from gpufs.bench.rig import PAGE_BYTES, THREADS, Rig, seconds

_STREAM_BYTES = 128 << 10
_LONE_READS = 10_000


def _read(rig: Rig, fs: gpufs.Mount, fd: int, order: Any, row_bytes: int, lone: bool = False) -> tuple[float, int]:
    """Time one checked pass. Returns its seconds and its misses."""
    out = rig.rows(row_bytes)
    shape = (1, 32) if lone else (rig.blocks, THREADS)
    before = fs.stats()
    elapsed = seconds(lambda: fs.launch(kernels.read_rows, *shape, fs, fd, order, out))
    rig.check(order, out)
    return elapsed, (fs.stats() - before).misses


def _cold(
    rig: Rig, fs: gpufs.Mount, fd: int, rows: Callable[[], Any], row_bytes: int, lone: bool = False
) -> list[float]:
    """The seconds of passes in which every page misses."""

    def run() -> float:
        order = cuda.to_device(rows())
        fs.invalidate()
        elapsed, missed = _read(rig, fs, fd, order, row_bytes, lone)
        if missed * PAGE_BYTES != order.size * row_bytes:
            raise AssertionError(f"a cold pass over {order.size * row_bytes} bytes had {missed} misses")
        return elapsed

    return rig.repeat(run)


def _link_latency_us(rig: Rig) -> float:
    pages = cuda.mapped_array((1024, PAGE_BYTES // 8), np.int64)
    pages[:] = np.roll(np.arange(len(pages)), -1)[:, None]
    out = cuda.device_array(1, np.int64)
    with warnings.catch_warnings(action="ignore"):  # Of a small grid.
        chase = kernels.chase_pinned[1, 32]
    times = rig.repeat(lambda: seconds(lambda: chase(pages, len(pages), out)))
    return statistics.median(times) / len(pages) * 1e6


def misses(rig: Rig) -> Iterator[Row]:
    """Through a cache of an eighth of the file."""
    pages = rig.size_bytes // PAGE_BYTES
    with rig.mount(rig.size_bytes // 8) as fs, fs.open(rig.file) as file:
        times = _cold(rig, fs, file.fd, lambda: np.arange(rig.size_bytes // _STREAM_BYTES), _STREAM_BYTES)
        rates = [rig.size_bytes / time / 1e9 for time in times]
        yield Row("Sequential read, cold cache", "GB/s", rates, rig.link_rate / 1e9, "pinned cudaMemcpy")

        times = _cold(rig, fs, file.fd, lambda: rig.random.permutation(pages), PAGE_BYTES)
        ceiling = rig.link_rate / PAGE_BYTES / 1e6
        yield Row("Random 4 KiB misses", "M/s", [pages / time / 1e6 for time in times], ceiling, "pinned cudaMemcpy")

        times = _cold(rig, fs, file.fd, lambda: rig.random.permutation(pages)[:_LONE_READS], PAGE_BYTES, lone=True)
        times = [time / _LONE_READS * 1e6 for time in times]
        yield Row("One lone 4 KiB miss", "us", times, _link_latency_us(rig), "a warp's load of pinned memory")


def hits(rig: Rig) -> Iterator[Row]:
    """Through a cache of just the file's size."""
    ceiling = rig.memory_rate / 1e9
    with rig.mount(rig.size_bytes) as fs, fs.open(rig.file) as file:
        pages = cuda.to_device(rig.random.permutation(rig.size_bytes // PAGE_BYTES))
        _read(rig, fs, file.fd, pages, PAGE_BYTES)
        yield Row("Second pass, file fits the cache", "misses", [_read(rig, fs, file.fd, pages, PAGE_BYTES)[1]])

        def rates(row_bytes: int) -> list[float]:
            order = cuda.to_device(rig.random.permutation(rig.size_bytes // row_bytes))
            return rig.repeat(lambda: rig.size_bytes / _read(rig, fs, file.fd, order, row_bytes)[0] / 1e9)

        for size_kib in (4, 64):
            yield Row(f"Random {size_kib} KiB hits", "GB/s", rates(size_kib << 10), ceiling, "device-to-device copy")
