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
from gpufs.bench.training.steps import Meter, Steps, needs_tensors
from gpufs.device.warp.primitives import LANES
from gpufs.units import format_size

ROW_BYTES = 512

_UNIT = "M rows/s"
_SIZES = (ROW_BYTES, 160, 4096)
_MOST_RUN_BYTES = 2 << 30
_MOST_RUN_ROWS = 1 << 23
_MOST_STEPS = 4096
_WARMING_PASSES = 3  # A cache that admits by frequency may not take a row at its first use.


def uniform(harness: Harness, row_bytes: int) -> Workload:
    """Draw ids that do not repeat within a run, since a gather would fetch their rows only once."""
    harness.data.warm()
    count = min(min(harness.size_bytes // 4, _MOST_RUN_BYTES) // row_bytes, _MOST_RUN_ROWS)
    order = harness.random.permutation(harness.size_bytes // row_bytes)

    def draw(count: int) -> Words:
        return order[harness.random.integers(len(order) - count + 1) :][:count]

    return Workload(harness, row_bytes, count, draw)


def _rate(load: Workload, seconds: Figure) -> Figure:
    return seconds.rate(load.count / 1e6)


def _beside_uniform(harness: Harness, row_bytes: int) -> tuple[Figure, list[Figure]]:
    """The ceiling and the peers of uniform ids."""
    if row_bytes not in harness.uniform_peers:
        load = uniform(harness, row_bytes)
        harness.uniform_peers[row_bytes] = _rate(load, pytorch.seconds(load, pytorch.overlapped_gathers))
    return harness.link_rate.times(1e-6 / row_bytes), [harness.uniform_peers[row_bytes]]


def _launch(fs: gpufs.Mount, table: Any, ids: Any, out: Any) -> None:
    fs.launch(kernels.read_a_row_each, -(-len(ids) // THREADS), THREADS, fs, table, ids, out, wait=False)


def _by_kernel(fs: gpufs.Mount, table: Any, batch: Batch) -> Work:
    return partial(_launch, fs, table, batch.ids, batch.out)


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
        ours = _rate(load, load.measure(by_gather(table), fs))
    yield Row("Random 512 B rows, pin=True, uncached", _UNIT, ours, *beside)


@needs_tensors("Zipf 512 B rows, user's kernel")
def skewed(harness: Harness) -> Rows:
    """Read the table of the training steps by `gread_row`, in long launches, beside `gather` on the same cache."""
    load = Steps(harness)
    count = load.fitted(_MOST_RUN_BYTES // ROW_BYTES)
    with load.mount() as fs, load.warmed(fs) as table:

        def by_kernel(ids: Any, out: Any) -> None:
            _launch(fs, table, cuda.as_cuda_array(ids), cuda.as_cuda_array(out))

        meters = [Meter(load, fs, step, count, most_steps=1) for step in (by_kernel, table.gather)]
        ours, gathered = (meter.measure().rate(count) for meter in meters)
    peers = [replace(gathered, name="gather")]
    yield Row("Zipf 512 B rows, user's kernel", _UNIT, ours, peers=peers, hit_rate=meters[0].hit_rate)


def _resident_rate(load: Workload) -> Figure:
    if gathers := in_memory.gathers(load.harness.copy_of_file(cuda.device_array, ROW_BYTES)):
        return _rate(load, load.best(gathers, in_memory.ON_GPU))
    return Figure(name=in_memory.ON_GPU, detail="CuPy is not installed")


def all_cached(harness: Harness) -> Rows:
    """Gather from the file's first half, through a cache of the file's size, which has room for tags and collisions.

    A run has as many ids as the file has rows, since a shorter one would mostly time the launch.
    """
    count = harness.size_bytes // ROW_BYTES
    load = Workload(harness, ROW_BYTES, count, lambda size: harness.random.integers(count // 2, size=size))
    harness.data.warm()
    ceiling = _resident_rate(load)
    with harness.mount(harness.size_bytes) as fs, load.open(fs, cache=True) as table:
        for _ in range(_WARMING_PASSES):
            replace(load, draw=np.arange).run(by_gather(table), count // 2, fs)
        for work, gather in _ways("Random 512 B rows, all cached", fs, table):
            before = fs.stats()
            ours = _rate(load, load.measure(gather, fs))
            missed = (fs.stats() - before).bytes_fetched / (harness.size_bytes * (1 + harness.repeats))
            yield Row(work, _UNIT, ours, ceiling, hit_rate=1 - missed if ours.samples else None)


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
        for name, pin in (("uncached", False), ("pin=True, uncached", True)):
            with load.open(fs, pin=pin) as table:
                ours = load.measure(partial(_follow, fs, table), fs).times(1e6 / load.count)
            yield Row(f"One dependent step of 32 rows, {name}", "us", ours, peers=peers)
