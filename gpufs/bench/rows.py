"""Random rows of a file that is in the host's page cache.

A peer is timed before the mount starts. So no server runs beside its threads, and they are asleep by the time one does.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numba import cuda

import gpufs
from gpufs.bench.data import Words
from gpufs.bench.gathers import Gather, Workload, by_gather, by_kernel
from gpufs.bench.harness import Harness
from gpufs.bench.peers import pytorch, resident
from gpufs.bench.results import Figure, Row
from gpufs.units import format_size

ROW_BYTES = 512

_UNIT = "M rows/s"
_SIZES = (ROW_BYTES, 160, 4096)
_MOST_RUN_BYTES = 2 << 30
_MOST_RUN_ROWS = 1 << 23
_HOT_SHARE_OF_FILE = 0.05
_HOT_SHARE_OF_IDS = 0.9
_WARMING_PASSES = 2  # Of as many ids as the file has rows. Their cold tenth is twice what the cache holds.


def uniform(harness: Harness, row_bytes: int) -> Workload:
    count = min(min(harness.size_bytes // 4, _MOST_RUN_BYTES) // row_bytes, _MOST_RUN_ROWS)
    return Workload(
        harness, row_bytes, count, lambda count: harness.random.integers(harness.size_bytes // row_bytes, size=count)
    )


def skewed_ids(random: np.random.Generator, order: Words, count: int) -> Words:
    """The hot rows are those at the start of `order`."""
    hot = int(len(order) * _HOT_SHARE_OF_FILE)
    places = random.integers(hot, size=count)
    cold = random.random(count) >= _HOT_SHARE_OF_IDS
    places[cold] = random.integers(hot, len(order), size=np.count_nonzero(cold))
    return order[places]


def _rate(load: Workload, seconds: Figure) -> Figure:
    return seconds.rate(load.count / 1e6)


def _pytorch_rate(load: Workload) -> Figure:
    if why := pytorch.why_absent():
        return Figure(name=pytorch.NAME, detail=why)
    return _rate(load, load.best(pytorch.overlapped_gathers(load.mapped()), pytorch.NAME))


def _beside_uniform(harness: Harness, row_bytes: int) -> tuple[Figure, list[Figure]]:
    """The ceiling and the peers."""
    if row_bytes not in harness.uniform_peers:
        harness.uniform_peers[row_bytes] = _pytorch_rate(uniform(harness, row_bytes))
    return harness.link_rate.times(1e-6 / row_bytes), [harness.uniform_peers[row_bytes]]


def _ways(work: str, fs: gpufs.Mount, table: Any, with_kernel: bool = True) -> Iterator[tuple[str, Gather]]:
    yield work, by_gather(table)
    if with_kernel:
        yield f"{work}, user's kernel", by_kernel(fs, table)


def uncached(harness: Harness) -> Iterator[Row]:
    harness.data.warm()
    beside = {row_bytes: _beside_uniform(harness, row_bytes) for row_bytes in _SIZES}
    with harness.mount() as fs:
        for row_bytes in _SIZES:
            load, title = uniform(harness, row_bytes), f"Random {format_size(row_bytes)} rows, uncached"
            with load.open(fs) as table:
                for work, gather in _ways(title, fs, table, with_kernel=row_bytes == ROW_BYTES):
                    yield Row(work, _UNIT, _rate(load, load.measure(gather, fs)), *beside[row_bytes])


def pinned(harness: Harness) -> Iterator[Row]:
    harness.data.warm()
    load, beside = uniform(harness, ROW_BYTES), _beside_uniform(harness, ROW_BYTES)
    with harness.mount() as fs, load.open(fs, pin=True) as table:
        yield Row("Random 512 B rows, pin=True", _UNIT, _rate(load, load.measure(by_gather(table), fs)), *beside)


def _through_cache(load: Workload, gather: Gather, fs: gpufs.Mount) -> tuple[Figure, float | None]:
    """The rate, and the share of the rows that did not miss. A row is a page."""
    before = fs.stats()
    rate = _rate(load, load.measure(gather, fs))
    if rate.error:
        return rate, None
    return rate, 1 - (fs.stats() - before).misses / (load.count * (1 + load.harness.repeats))


def skewed(harness: Harness) -> Iterator[Row]:
    """The hot rows are scattered over the file, and the cache holds a tenth of it."""
    harness.data.warm()
    order = harness.random.permutation(harness.size_bytes // ROW_BYTES)
    load = replace(uniform(harness, ROW_BYTES), draw=lambda count: skewed_ids(harness.random, order, count))
    peer = _pytorch_rate(load)
    ceiling = replace(
        harness.link_rate.times(1e-6 / ROW_BYTES / (1 - _HOT_SHARE_OF_IDS)), detail="of the cold tenth alone"
    )
    with harness.mount(harness.size_bytes // 10, page_size=ROW_BYTES) as fs, load.open(fs, cache=True) as table:
        for _ in range(0, _WARMING_PASSES * len(order), load.count):
            load.run(by_gather(table), load.count, fs)
        for work, gather in _ways("Skewed 512 B rows, cache of a tenth", fs, table):
            rate, hit_rate = _through_cache(load, gather, fs)
            yield Row(work, _UNIT, rate, ceiling, [peer], hit_rate)


def _resident_rate(load: Workload) -> Figure:
    table = cuda.device_array(load.shape, np.int64)
    load.harness.fill(cuda.to_device(np.arange(len(table))), table)
    if gathers := resident.gathers(table):
        return _rate(load, load.best(gathers, resident.NAME))
    return Figure(name=resident.NAME, detail="CuPy is not installed")


def all_cached(harness: Harness) -> Iterator[Row]:
    """A run has as many ids as the file has rows, since a shorter one would mostly time the launch."""
    harness.data.warm()
    load = replace(uniform(harness, ROW_BYTES), count=harness.size_bytes // ROW_BYTES)
    ceiling = _resident_rate(load)
    with harness.mount(harness.size_bytes, page_size=ROW_BYTES) as fs, load.open(fs, cache=True) as table:
        replace(load, draw=np.arange).run(by_gather(table), load.count, fs)
        for work, gather in _ways("Random 512 B rows, all cached", fs, table):
            rate, hit_rate = _through_cache(load, gather, fs)
            yield Row(work, _UNIT, rate, ceiling, hit_rate=hit_rate)
