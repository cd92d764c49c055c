"""Steps over a table in pinned host memory: by itself (zero-copy), or with its hottest tenth on the GPU (foresight).

Foresight is told the law of the ids, so no cache of its size misses less, and it spends nothing on adapting.
"""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from numba import cuda

from gpufs.bench.harness import Harness
from gpufs.bench.peers import in_memory, torch
from gpufs.bench.results import Figure
from gpufs.bench.timing import best
from gpufs.bench.training.steps import CACHE_SHARE, ROW_BYTES, Step, Steps
from gpufs.device.warp.primitives import LANES

FORESIGHT, ZERO_COPY = "foresight", "zero-copy"

SOURCE = """
// A warp copies ROWS rows, 16 bytes a lane at a time. A row whose rank is below `hot_rows` comes from `hot`.
extern "C" __global__ void gather(
    const uint4* __restrict__ table, const uint4* __restrict__ hot, const int* __restrict__ ranks, long long hot_rows,
    long long width, const long long* __restrict__ ids, uint4* __restrict__ out, long long count) {
  const long long first = ((long long)blockIdx.x * blockDim.x + threadIdx.x) / 32 * ROWS;
  if (first >= count) return;
  const uint4* sources[ROWS];
#pragma unroll
  for (int row = 0; row < ROWS; ++row) {
    const long long id = ids[min(first + row, count - 1)], rank = hot_rows ? ranks[id] : 0;
    sources[row] = rank < hot_rows ? hot + rank * width : table + id * width;
  }
#pragma unroll 1
  for (int column = threadIdx.x % 32; column < width; column += 32) {
    uint4 held[ROWS];
#pragma unroll
    for (int row = 0; row < ROWS; ++row) held[row] = sources[row][column];
#pragma unroll
    for (int row = 0; row < ROWS; ++row)
      if (first + row < count) out[(first + row) * width + column] = held[row];
  }
}
"""
_LANE_BYTES = 16
_SHAPES = tuple(itertools.product((1, 4), (4, 16)))  # Rows a warp, and warps a block.


@functools.cache
def _kernel(rows: int) -> Any:
    return in_memory.compiled(SOURCE, "gather", f"-DROWS={rows}")


def _step(table: tuple[int, ...], count: int, rows: int, warps: int) -> Step:
    """A step that is one launch. `table` has the kernel's first five arguments."""
    kernel, grid, block = _kernel(rows), (-(-count // (rows * warps)),), (warps * LANES,)
    return lambda ids, out: kernel(grid, block, (*table, ids.data_ptr(), out.data_ptr(), count))


def _best(load: Steps, table: tuple[int, ...], count: int, name: str) -> Figure:
    """The microseconds of a step, with the kernel's best shape."""

    def run(rows: int, warps: int, steps: int) -> Any:
        return load.run(_step(table, load.fitted(count), rows, warps), count, steps)

    runs = {f"{warps} warps x {rows} rows": partial(run, rows, warps) for rows, warps in _SHAPES}
    steps = load.in_a_run(count)
    return best(runs, steps, load.harness.repeats, name).times(1e6 / steps)


class Pinned:
    """The table's words in pinned host memory. They are the same for any size of row, so one copy serves all."""

    def __init__(self, harness: Harness) -> None:
        self._words = harness.copy_of_file(cuda.mapped_array, ROW_BYTES)

    def zero_copy(self, load: Steps, count: int) -> Figure:
        return _best(load, self._arguments(load, 0, 0, 0), count, ZERO_COPY)

    def peers(self, load: Steps, counts: Sequence[int]) -> dict[int, list[Figure]]:
        """Foresight and zero-copy, by the ids of a step."""
        hot_rows = load.rows // CACHE_SHARE
        hot = torch.empty((hot_rows, load.row_bytes // 8), dtype=torch.int64, device=load.device)
        load.harness.fill(cuda.as_cuda_array(load.by_rank[:hot_rows]), cuda.as_cuda_array(hot))
        ranks = load.by_rank.argsort().int()
        table = self._arguments(load, hot.data_ptr(), ranks.data_ptr(), hot_rows)
        hits = f"{float(load.shares[hot_rows - 1]):.1%} hits"

        def foresight(count: int) -> Figure:
            found = _best(load, table, count, FORESIGHT)
            return replace(found, detail=f"{found.detail}, {hits}") if found.samples else found

        return {count: [foresight(count), self.zero_copy(load, count)] for count in counts}

    def _arguments(self, load: Steps, hot: int, ranks: int, hot_rows: int) -> tuple[int, ...]:
        return int(in_memory.address(self._words)), hot, ranks, hot_rows, load.row_bytes // _LANE_BYTES
