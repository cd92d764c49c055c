"""Warps' reads of a file that is in the host's page cache."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
from numba import cuda

import gpufs
from gpufs.bench import kernels, sampling
from gpufs.bench.data import Words
from gpufs.bench.harness import PAGE_BYTES, STREAM_BYTES, THREADS, Harness
from gpufs.bench.peers import kvik
from gpufs.bench.results import Figure, Row
from gpufs.bench.timing import Timing, timed

LONE_READS = 10_000
LONE_WARP = 1, 32

_Shape = tuple[int, int] | None  # The blocks and their threads. By default they fill the GPU.


def _read(
    harness: Harness, fs: gpufs.Mount, fd: int, order: Words, row_bytes: int, shape: _Shape = None
) -> tuple[Timing, gpufs.Stats]:
    """Time one checked pass, and count what it did."""
    on_gpu, out = cuda.to_device(order), harness.rows(row_bytes)
    shape = shape or (harness.blocks, THREADS)
    before = fs.stats()
    timing = timed(lambda: fs.launch(kernels.read_rows, *shape, fs, fd, on_gpu, out), fs)
    harness.check(on_gpu, out)
    return timing, fs.stats() - before


def missing_pass(
    harness: Harness, fs: gpufs.Mount, fd: int, order: Words, row_bytes: int, shape: _Shape = None
) -> Timing:
    """One in which every byte comes from the server."""
    fs.invalidate()
    timing, counts = _read(harness, fs, fd, order, row_bytes, shape)
    pages = order.size * row_bytes // PAGE_BYTES
    if counts.bytes_fetched < pages * PAGE_BYTES or not counts.misses <= pages <= counts.misses + counts.read_ahead:
        raise AssertionError(f"a cold pass over {pages} pages had {counts}")
    return timing


def _link_latency_us(harness: Harness) -> Figure:
    pages = cuda.mapped_array((1024, PAGE_BYTES // 8), np.int64)
    pages[:] = np.roll(np.arange(len(pages)), -1)[:, None]
    out = cuda.device_array(1, np.int64)
    with warnings.catch_warnings(action="ignore"):  # Of a small grid.
        chase = kernels.chase_pinned[1, 32]
    seconds = harness.measure(lambda: timed(lambda: chase(pages, len(pages), out)), "a warp's load of pinned memory")
    return replace(seconds.times(1e6 / len(pages)), cpu=None)


def kvikio_seconds(harness: Harness, size_bytes: int) -> Figure:
    """Of its best way to read the start of the file to the GPU."""
    if why := kvik.why_absent():
        return Figure(name=kvik.NAME, detail=why)

    def run(reader: kvik.Reader, count: int) -> Timing:
        out = harness.rows(STREAM_BYTES, count)
        timing = timed(reader(out))
        harness.check(cuda.to_device(np.arange(count)), out)
        return timing

    harness.data.warm()
    with kvik.readers(harness.data.path) as readers:
        runs = {setting: partial(run, reader) for setting, reader in readers.items()}
        return sampling.best(runs, size_bytes // STREAM_BYTES, harness.repeats, kvik.NAME)


def sequential(harness: Harness) -> Iterator[Row]:
    """Through a cache of an eighth of the file."""
    gigabytes, order = harness.size_bytes / 1e9, np.arange(harness.size_bytes // STREAM_BYTES)
    peer = kvikio_seconds(harness, harness.size_bytes).rate(gigabytes)
    with harness.mount() as fs, fs.open(harness.warm_file()) as file:
        ours = harness.measure(partial(missing_pass, harness, fs, file.fd, order, STREAM_BYTES)).rate(gigabytes)
    yield Row("Sequential read, cold cache", "GB/s", ours, harness.link_rate.times(1e-9), [peer])


def misses(harness: Harness) -> Iterator[Row]:
    """Through a cache of an eighth of the file."""
    pages = harness.size_bytes // PAGE_BYTES
    with harness.mount() as fs, fs.open(harness.warm_file()) as file:

        def run(count: int, shape: _Shape = None) -> Timing:
            return missing_pass(harness, fs, file.fd, harness.random.permutation(pages)[:count], PAGE_BYTES, shape)

        rate = harness.measure(partial(run, pages)).rate(pages / 1e6)
        yield Row("Random 4 KiB misses", "M/s", rate, harness.link_rate.times(1e-6 / PAGE_BYTES))
        latency = harness.measure(partial(run, LONE_READS, LONE_WARP)).times(1e6 / LONE_READS)
        yield Row("One lone 4 KiB miss", "us", latency, _link_latency_us(harness))


def hits(harness: Harness) -> Iterator[Row]:
    """Through a cache of just the file's size."""
    ceiling = harness.memory_rate.times(1e-9)
    with harness.mount(harness.size_bytes) as fs, fs.open(harness.warm_file()) as file:

        def read_all(row_bytes: int) -> tuple[Timing, gpufs.Stats]:
            return _read(harness, fs, file.fd, harness.random.permutation(harness.size_bytes // row_bytes), row_bytes)

        def rate(row_bytes: int) -> Figure:
            return harness.measure(lambda: read_all(row_bytes)[0]).rate(harness.size_bytes / 1e9)

        read_all(PAGE_BYTES)
        yield Row("Second pass, file fits the cache", "misses", Figure([read_all(PAGE_BYTES)[1].misses]))
        for size_kib in (4, 64, 256):
            yield Row(f"Random {size_kib} KiB hits", "GB/s", rate(size_kib << 10), ceiling)
