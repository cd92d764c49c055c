"""Steps over a table in pinned host memory: by itself (zero-copy), or with its hottest tenth on the GPU (foresight).

Foresight is told the law of the ids, so no cache of its size misses less, and it spends nothing on adapting.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numba import cuda

from gpufs.bench.harness import Harness
from gpufs.bench.peers import in_memory, torch
from gpufs.bench.results import Figure
from gpufs.bench.timing import Timing, best
from gpufs.bench.training.steps import CACHE_SHARE, ROW_BYTES, Step, Steps
from gpufs.bench.training.twin import IDS, Twin, Update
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
SCATTER = """
// A warp stores ROWS rows of 512 bytes, or adds them to the table's. No id repeats.
extern "C" __global__ void scatter(
    float4* __restrict__ table, long long adds, const long long* __restrict__ ids, const float4* __restrict__ rows,
    long long count) {
  const long long first = ((long long)blockIdx.x * blockDim.x + threadIdx.x) / 32 * ROWS;
  const int lane = threadIdx.x % 32;
  float4 old[ROWS] = {};
#pragma unroll
  for (int row = 0; row < ROWS; ++row)
    if (adds && first + row < count) old[row] = table[ids[first + row] * 32 + lane];
#pragma unroll
  for (int row = 0; row < ROWS; ++row) {
    if (first + row >= count) return;
    const float4 a = old[row], b = rows[(first + row) * 32 + lane];
    table[ids[first + row] * 32 + lane] = make_float4(a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w);
  }
}
"""
_LANE_BYTES = 16
_SHAPES = tuple(itertools.product((1, 4), (4, 16)))  # Rows a warp, and warps a block.


@functools.cache
def _kernel(name: str, rows: int) -> Any:
    return in_memory.compiled(SOURCE + SCATTER, name, f"-DROWS={rows}")


def _step(table: tuple[int, ...], count: int, rows: int, warps: int, name: str = "gather") -> Step:
    """A step that is one launch. `table` has the kernel's arguments before the ids."""
    kernel, grid, block = _kernel(name, rows), (-(-count // (rows * warps)),), (warps * LANES,)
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


class Table:
    """The calls of an array of 512 B rows in pinned host memory, for distinct ids. None of them waits."""

    def __init__(self, address: int, rows: int, warps: int) -> None:
        self._address, self._shape = address, (rows, warps)

    def gather(self, ids: Any, out: Any) -> None:
        _step((self._address, 0, 0, 0, ROW_BYTES // _LANE_BYTES), len(ids), *self._shape)(ids, out)

    def scatter(self, ids: Any, rows: Any, wait: bool) -> None:
        _step((self._address, 0), len(ids), *self._shape, "scatter")(ids, rows)

    def scatter_add(self, ids: Any, rows: Any, wait: bool) -> None:
        _step((self._address, 1), len(ids), *self._shape, "scatter")(ids, rows)


def updates(twin: Twin, ways: Iterable[Callable[[Twin, Table], Update]]) -> list[Figure]:
    """The microseconds of each way's step, with the kernels' best shape. It gives the twin new values."""
    pinned, steps = cuda.mapped_array(tuple(twin.table.shape), np.float32), twin.law.in_a_run(IDS)
    twin.randomize()
    torch.from_numpy(np.asarray(pinned)).copy_(twin.table)

    def run(way: Callable[[Twin, Table], Update], rows: int, warps: int, steps: int) -> Timing:
        table = Table(int(in_memory.address(pinned)), rows, warps)
        timing = twin.run(way(twin, table), IDS, steps)
        expected = twin.table[twin.last_ids]
        table.gather(twin.last_ids, found := torch.zeros_like(expected))
        twin.require(found, expected)
        return timing

    def fastest(way: Callable[[Twin, Table], Update]) -> Figure:
        runs = {f"{warps} warps x {rows} rows": partial(run, way, rows, warps) for rows, warps in _SHAPES}
        return best(runs, steps, twin.harness.repeats, ZERO_COPY).times(1e6 / steps)

    return [fastest(way) for way in ways]
