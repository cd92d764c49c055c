"""What every gather of rows has in common, ours or a peer's: fresh ids, a timed run, and the check."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numba import cuda

import gpufs
from gpufs.bench import kernels, sampling
from gpufs.bench.data import Words
from gpufs.bench.harness import FILE, THREADS, Harness
from gpufs.bench.results import Figure
from gpufs.bench.timing import Timing, Work, timed


class Batch(NamedTuple):
    """Row `ids[i]` is to go to `out[i]`. The ids are on both sides, so that nobody pays for moving them."""

    host_ids: Words
    ids: Any
    out: Any


Gather = Callable[[Batch], Work]  # Only the work that it returns is timed.


@dataclass(frozen=True)
class Workload:
    harness: Harness
    row_bytes: int
    count: int
    draw: Callable[[int], Words]  # Fresh ids, for a count up to that of a full run.

    @property
    def shape(self) -> tuple[int, int]:
        """Of the file, as rows of words."""
        return self.harness.size_bytes // self.row_bytes, self.row_bytes // 8

    def open(self, fs: gpufs.Mount, cache: bool = False, pin: bool = False) -> Any:
        return fs.array(FILE, dtype=np.int64, shape=self.shape, cache=cache, pin=pin)

    def mapped(self) -> Words:
        rows, width = self.shape
        return self.harness.data.mapped()[: rows * width].reshape(rows, width)

    def run(self, gather: Gather, count: int, fs: gpufs.Mount | None = None) -> Timing:
        host_ids = self.draw(count)
        batch = Batch(host_ids, cuda.to_device(host_ids), self.harness.rows(self.row_bytes, len(host_ids)))
        timing = timed(gather(batch), fs)
        self.harness.check(batch.ids, batch.out)
        return timing

    def measure(self, gather: Gather, fs: gpufs.Mount) -> Figure:
        return self.harness.measure(partial(self.run, gather, self.count, fs))

    def best(self, gathers: Mapping[str, Gather], name: str) -> Figure:
        runs = {setting: partial(self.run, gather) for setting, gather in gathers.items()}
        return sampling.best(runs, self.count, self.harness.repeats, name)


def by_gather(table: Any) -> Gather:
    return lambda batch: partial(table.gather, batch.ids, batch.out)


def by_kernel(fs: gpufs.Mount, table: Any) -> Gather:
    def prepare(batch: Batch) -> Work:
        blocks = -(-len(batch.ids) // THREADS)
        return partial(fs.launch, kernels.read_a_row_each, blocks, THREADS, fs, table, batch.ids, batch.out, wait=False)

    return prepare
