"""Dependent steps, as in the search of a graph: the 32 rows that one step reads decide which the next one reads."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import gpufs
from gpufs.bench import kernels
from gpufs.bench.data import Words, words_at
from gpufs.bench.gathers import Batch, Workload
from gpufs.bench.harness import Harness
from gpufs.bench.peers import pytorch
from gpufs.bench.results import Figure, Row
from gpufs.bench.rows import ROW_BYTES
from gpufs.bench.timing import Work
from gpufs.device.warp.primitives import LANES

_MOST_STEPS = 4096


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


def _pytorch_seconds(load: Workload) -> Figure:
    if why := pytorch.why_absent():
        return Figure(name=pytorch.NAME, detail=why)
    return load.best(pytorch.round_trips(load.mapped()), pytorch.NAME)


def steps(harness: Harness) -> Iterator[Row]:
    harness.data.warm()
    rows = harness.size_bytes // ROW_BYTES
    load = Workload(harness, ROW_BYTES, min(_MOST_STEPS, rows // 4 // LANES), partial(chain, harness.random, rows))
    to_us_a_step = 1e6 / load.count
    peer = _pytorch_seconds(load).times(to_us_a_step)
    with harness.mount() as fs:
        for name, pin in (("uncached", False), ("pin=True", True)):
            with load.open(fs, pin=pin) as table:
                ours = load.measure(partial(_follow, fs, table), fs).times(to_us_a_step)
            yield Row(f"One dependent step of 32 rows, {name}", "us", ours, peers=[peer])
