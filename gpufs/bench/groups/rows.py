"""Random rows of a file that is in the host's page cache.

A peer is timed before the mount starts. So no server runs beside its threads, and they are asleep by the time one does.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numba import cuda

import gpufs
from gpufs.bench import kernels
from gpufs.bench.data import Words, words_at
from gpufs.bench.harness import THREADS, Batch, Gather, Harness, Workload, by_gather
from gpufs.bench.peers import in_memory, pytorch
from gpufs.bench.results import Figure, Row, Rows
from gpufs.bench.timing import Work
from gpufs.device.warp.primitives import LANES
from gpufs.units import format_size

ROW_BYTES = 512

_UNIT = "M rows/s"
_SIZES = (ROW_BYTES, 160, 4096)
_MOST_RUN_BYTES = 2 << 30
_MOST_RUN_ROWS = 1 << 23
_MOST_STEPS = 4096
_HOT_SHARE_OF_FILE = 0.05
_HOT_SHARE_OF_IDS = 0.9
_WARMING_PASSES = 2  # Of as many ids as the file has rows. Their cold tenth is twice what the cache holds.


def uniform(harness: Harness, row_bytes: int) -> Workload:
    harness.data.warm()
    count = min(min(harness.size_bytes // 4, _MOST_RUN_BYTES) // row_bytes, _MOST_RUN_ROWS)
    rows = harness.size_bytes // row_bytes
    return Workload(harness, row_bytes, count, lambda count: harness.random.integers(rows, size=count))


def skewed_ids(random: np.random.Generator, order: Words, count: int) -> Words:
    """Draw ids that are mostly of the hot rows, which are those at the start of `order`."""
    hot = int(len(order) * _HOT_SHARE_OF_FILE)
    places = random.integers(hot, size=count)
    cold = random.random(count) >= _HOT_SHARE_OF_IDS
    places[cold] = random.integers(hot, len(order), size=np.count_nonzero(cold))
    return order[places]


def _rate(load: Workload, seconds: Figure) -> Figure:
    return seconds.rate(load.count / 1e6)


def _beside_uniform(harness: Harness, row_bytes: int) -> tuple[Figure, list[Figure]]:
    """The ceiling and the peers of uniform ids."""
    if row_bytes not in harness.uniform_peers:
        load = uniform(harness, row_bytes)
        harness.uniform_peers[row_bytes] = _rate(load, pytorch.seconds(load, pytorch.overlapped_gathers))
    return harness.link_rate.times(1e-6 / row_bytes), [harness.uniform_peers[row_bytes]]


def _by_kernel(fs: gpufs.Mount, table: Any, batch: Batch) -> Work:
    blocks = -(-len(batch.ids) // THREADS)
    return partial(fs.launch, kernels.read_a_row_each, blocks, THREADS, fs, table, batch.ids, batch.out, wait=False)


def _ways(work: str, fs: gpufs.Mount, table: Any, with_kernel: bool = True) -> Iterator[tuple[str, Gather]]:
    yield work, by_gather(table)
    if with_kernel:
        yield f"{work}, user's kernel", partial(_by_kernel, fs, table)


def uncached(harness: Harness) -> Rows:
    beside = {row_bytes: _beside_uniform(harness, row_bytes) for row_bytes in _SIZES}
    with harness.mount() as fs:
        for row_bytes in _SIZES:
            load, title = uniform(harness, row_bytes), f"Random {format_size(row_bytes)} rows, uncached"
            with load.open(fs) as table:
                for work, gather in _ways(title, fs, table, with_kernel=row_bytes == ROW_BYTES):
                    yield Row(work, _UNIT, _rate(load, load.measure(gather, fs)), *beside[row_bytes])


def pinned(harness: Harness) -> Rows:
    load, beside = uniform(harness, ROW_BYTES), _beside_uniform(harness, ROW_BYTES)
    with harness.mount() as fs, load.open(fs, pin=True) as table:
        yield Row("Random 512 B rows, pin=True", _UNIT, _rate(load, load.measure(by_gather(table), fs)), *beside)


def _through_cache(work: str, load: Workload, fs: gpufs.Mount, table: Any, ceiling: Figure, *peers: Figure) -> Rows:
    """Time both ways to gather, with the share of their rows that did not miss. A row must be a page."""
    for title, gather in _ways(work, fs, table):
        before = fs.stats()
        rate = _rate(load, load.measure(gather, fs))
        missed = (fs.stats() - before).misses / (load.count * (1 + load.harness.repeats)) if rate.samples else None
        yield Row(title, _UNIT, rate, ceiling, peers, None if missed is None else 1 - missed)


def skewed(harness: Harness) -> Rows:
    """Gather hot rows that are scattered over the file, through a cache of a tenth of it."""
    order = harness.random.permutation(harness.size_bytes // ROW_BYTES)
    load = replace(uniform(harness, ROW_BYTES), draw=lambda count: skewed_ids(harness.random, order, count))
    peer = _rate(load, pytorch.seconds(load, pytorch.overlapped_gathers))
    link = harness.link_rate.times(1e-6 / ROW_BYTES / (1 - _HOT_SHARE_OF_IDS))
    ceiling = replace(link, detail="of the cold tenth alone")
    with harness.mount(harness.size_bytes // 10, page_size=ROW_BYTES) as fs, load.open(fs, cache=True) as table:
        for _ in range(0, _WARMING_PASSES * len(order), load.count):
            load.run(by_gather(table), load.count, fs)
        yield from _through_cache("Skewed 512 B rows, cache of a tenth", load, fs, table, ceiling, peer)


def _resident_rate(load: Workload) -> Figure:
    if gathers := in_memory.gathers(load.harness.copy_of_file(cuda.device_array, ROW_BYTES)):
        return _rate(load, load.best(gathers, in_memory.ON_GPU))
    return Figure(name=in_memory.ON_GPU, detail="CuPy is not installed")


def all_cached(harness: Harness) -> Rows:
    """Gather as many ids as the file has rows, since a shorter run would mostly time the launch."""
    load = replace(uniform(harness, ROW_BYTES), count=harness.size_bytes // ROW_BYTES)
    ceiling = _resident_rate(load)
    with harness.mount(harness.size_bytes, page_size=ROW_BYTES) as fs, load.open(fs, cache=True) as table:
        replace(load, draw=np.arange).run(by_gather(table), load.count, fs)
        yield from _through_cache("Random 512 B rows, all cached", load, fs, table, ceiling)


def chain(random: np.random.Generator, rows: int, steps: int) -> Words:
    """The ids that `kernels.follow_chain` must visit from a random start, worked out without the file."""
    width, lanes = ROW_BYTES // 8, np.arange(LANES)
    ids = [random.integers(rows, size=LANES)]
    for step in range(steps - 1):
        ids.append(words_at(ids[-1] * width + width - 1) % kernels.chain_modulus.py_func(rows, step, lanes))
    return np.concatenate(ids)


def _follow(fs: gpufs.Mount, table: Any, batch: Batch) -> Work:
    arguments = fs, table, table.shape[0], batch.ids[:LANES], batch.out
    return partial(fs.launch, kernels.follow_chain, 1, LANES, *arguments, wait=False)


def steps(harness: Harness) -> Rows:
    """Take dependent steps, as in the search of a graph: the 32 rows that one reads decide which the next reads."""
    harness.data.warm()
    rows = harness.size_bytes // ROW_BYTES
    load = Workload(harness, ROW_BYTES, min(_MOST_STEPS, rows // 4 // LANES), partial(chain, harness.random, rows))
    zero_copy = in_memory.pinned_seconds(load, lambda table: {"": partial(in_memory.chain, table, rows)})
    peers = [peer.times(1e6 / load.count) for peer in (pytorch.seconds(load, pytorch.round_trips), zero_copy)]
    with harness.mount() as fs:
        for name, pin in (("uncached", False), ("pin=True", True)):
            with load.open(fs, pin=pin) as table:
                ours = load.measure(partial(_follow, fs, table), fs).times(1e6 / load.count)
            yield Row(f"One dependent step of 32 rows, {name}", "us", ours, peers=peers)
