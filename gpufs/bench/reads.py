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
from gpufs.bench.peers import kvik
from gpufs.bench.results import Figure, Row
from gpufs.bench.rig import PAGE_BYTES, STREAM_BYTES, THREADS, Rig
from gpufs.bench.timing import Timing, timed

LONE_READS = 10_000
LONE_WARP = 1, 32

_Shape = tuple[int, int] | None  # The blocks and their threads. By default they fill the GPU.


def _read(
    rig: Rig, fs: gpufs.Mount, fd: int, order: Words, row_bytes: int, shape: _Shape = None
) -> tuple[Timing, gpufs.Stats]:
    """Time one checked pass, and count what it did."""
    on_gpu, out = cuda.to_device(order), rig.rows(row_bytes)
    shape = shape or (rig.blocks, THREADS)
    before = fs.stats()
    timing = timed(lambda: fs.launch(kernels.read_rows, *shape, fs, fd, on_gpu, out), fs)
    rig.check(on_gpu, out)
    return timing, fs.stats() - before


def missing_pass(rig: Rig, fs: gpufs.Mount, fd: int, order: Words, row_bytes: int, shape: _Shape = None) -> Timing:
    """One in which every byte comes from the server."""
    fs.invalidate()
    timing, counts = _read(rig, fs, fd, order, row_bytes, shape)
    pages = order.size * row_bytes // PAGE_BYTES
    if counts.bytes_fetched < pages * PAGE_BYTES or not counts.misses <= pages <= counts.misses + counts.read_ahead:
        raise AssertionError(f"a cold pass over {pages} pages had {counts}")
    return timing


def _link_latency_us(rig: Rig) -> Figure:
    pages = cuda.mapped_array((1024, PAGE_BYTES // 8), np.int64)
    pages[:] = np.roll(np.arange(len(pages)), -1)[:, None]
    out = cuda.device_array(1, np.int64)
    with warnings.catch_warnings(action="ignore"):  # Of a small grid.
        chase = kernels.chase_pinned[1, 32]
    seconds = rig.measure(lambda: timed(lambda: chase(pages, len(pages), out)), "a warp's load of pinned memory")
    return replace(seconds.times(1e6 / len(pages)), cpu=None)


def kvikio_seconds(rig: Rig, size_bytes: int) -> Figure:
    """Of its best way to read the start of the file to the GPU."""
    if why := kvik.why_absent():
        return Figure(name=kvik.NAME, detail=why)

    def run(reader: kvik.Reader, count: int) -> Timing:
        out = rig.rows(STREAM_BYTES, count)
        timing = timed(reader(out))
        rig.check(cuda.to_device(np.arange(count)), out)
        return timing

    rig.data.warm()
    with kvik.readers(rig.data.path) as readers:
        runs = {setting: partial(run, reader) for setting, reader in readers.items()}
        return sampling.best(runs, size_bytes // STREAM_BYTES, rig.repeats, kvik.NAME)


def sequential(rig: Rig) -> Iterator[Row]:
    """Through a cache of an eighth of the file."""
    gigabytes, order = rig.size_bytes / 1e9, np.arange(rig.size_bytes // STREAM_BYTES)
    peer = kvikio_seconds(rig, rig.size_bytes).rate(gigabytes)
    with rig.mount() as fs, fs.open(rig.warm_file()) as file:
        ours = rig.measure(partial(missing_pass, rig, fs, file.fd, order, STREAM_BYTES)).rate(gigabytes)
    yield Row("Sequential read, cold cache", "GB/s", ours, rig.link_rate.times(1e-9), [peer])


def misses(rig: Rig) -> Iterator[Row]:
    """Through a cache of an eighth of the file."""
    pages = rig.size_bytes // PAGE_BYTES
    with rig.mount() as fs, fs.open(rig.warm_file()) as file:

        def run(count: int, shape: _Shape = None) -> Timing:
            return missing_pass(rig, fs, file.fd, rig.random.permutation(pages)[:count], PAGE_BYTES, shape)

        rate = rig.measure(partial(run, pages)).rate(pages / 1e6)
        yield Row("Random 4 KiB misses", "M/s", rate, rig.link_rate.times(1e-6 / PAGE_BYTES))
        latency = rig.measure(partial(run, LONE_READS, LONE_WARP)).times(1e6 / LONE_READS)
        yield Row("One lone 4 KiB miss", "us", latency, _link_latency_us(rig))


def hits(rig: Rig) -> Iterator[Row]:
    """Through a cache of just the file's size."""
    ceiling = rig.memory_rate.times(1e-9)
    with rig.mount(rig.size_bytes) as fs, fs.open(rig.warm_file()) as file:

        def read_all(row_bytes: int) -> tuple[Timing, gpufs.Stats]:
            return _read(rig, fs, file.fd, rig.random.permutation(rig.size_bytes // row_bytes), row_bytes)

        def rate(row_bytes: int) -> Figure:
            return rig.measure(lambda: read_all(row_bytes)[0]).rate(rig.size_bytes / 1e9)

        read_all(PAGE_BYTES)
        yield Row("Second pass, file fits the cache", "misses", Figure([read_all(PAGE_BYTES)[1].misses]))
        for size_kib in (4, 64, 256):
            yield Row(f"Random {size_kib} KiB hits", "GB/s", rate(size_kib << 10), ceiling)
