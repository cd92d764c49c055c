"""Gathers of 512 B rows from a plain array that is all in GPU memory."""

import itertools
from functools import partial
from typing import Any

import numpy as np

from gpufs.bench.gathers import Batch, Gather
from gpufs.bench.peers import pytorch, why_missing
from gpufs.bench.timing import Work
from gpufs.device.warp.primitives import LANES

NAME = "plain GPU array"

SOURCE = """
// A row is 16 bytes a lane. A warp loads ROWS of them before it stores any, to keep more loads in flight.
extern "C" __global__ void gather(
    const uint4* __restrict__ table, const long long* __restrict__ ids, uint4* __restrict__ out, long long count) {
  const long long first = ((long long)blockIdx.x * blockDim.x + threadIdx.x) / 32 * ROWS;
  const int lane = threadIdx.x % 32;
  uint4 held[ROWS];
#pragma unroll
  for (int row = 0; row < ROWS; ++row) held[row] = table[ids[min(first + row, count - 1)] * 32 + lane];
#pragma unroll
  for (int row = 0; row < ROWS; ++row) {
    if (first + row < count) out[(first + row) * 32 + lane] = held[row];
  }
}
"""

_ROWS_A_WARP = (1, 2, 4, 8)
_WARPS_A_BLOCK = (4, 16)


def _raw_kernel(table: Any, rows: int, warps: int, batch: Batch) -> Work:
    import cupy

    kernel = cupy.RawKernel(SOURCE, "gather", options=(f"-DROWS={rows}",))
    kernel.compile()
    count = len(batch.ids)
    arguments = (*map(cupy.asarray, (table, batch.ids, batch.out)), np.int64(count))
    return partial(kernel, (-(-count // (rows * warps)),), (warps * LANES,), arguments)


def _take(table: Any, batch: Batch) -> Work:
    """It moves an element a thread, so the widest is the fastest."""
    import cupy

    source, out = (cupy.asarray(array).view(np.complex128) for array in (table, batch.out))
    return partial(cupy.take, source, cupy.asarray(batch.ids), axis=0, out=out)


def _index_select(table: Any, batch: Batch) -> Work:
    import torch

    source, ids, out = map(pytorch.on_gpu, (table, batch.ids, batch.out))
    return partial(torch.index_select, source, 0, ids, out=out)


def gathers(table: Any) -> dict[str, Gather]:
    """There are none without CuPy and PyTorch."""
    found: dict[str, Gather] = {}
    if not why_missing("cupy"):
        for rows, warps in itertools.product(_ROWS_A_WARP, _WARPS_A_BLOCK):
            found[f"RawKernel, {warps} warps x {rows} rows"] = partial(_raw_kernel, table, rows, warps)
        found["cupy.take"] = partial(_take, table)
    if not pytorch.why_absent():
        found["torch.index_select"] = partial(_index_select, table)
    return found
