"""Reads of 512 B rows from a plain array: in GPU memory, or in pinned host memory (zero-copy)."""

import itertools
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
from numba import cuda

from gpufs.bench.harness import Batch, Fetch, Gather, Workload
from gpufs.bench.peers import cupy, pytorch, torch, why_missing
from gpufs.bench.results import Figure
from gpufs.bench.timing import Work
from gpufs.device.warp.primitives import LANES

ON_GPU, PINNED = "plain GPU array", "pinned host memory"

COPY_ROWS = """
// Per warp. Copy the row that each lane names to 32 rows of `out`, with all their loads in flight at once.
__device__ void copy_rows(const uint4* table, long long id, long long* out) {
  uint4 held[32];
#pragma unroll
  for (int row = 0; row < 32; ++row) held[row] = table[__shfl_sync(~0u, id, row) * 32 + threadIdx.x];
#pragma unroll
  for (int row = 0; row < 32; ++row) ((uint4*)out)[row * 32 + threadIdx.x] = held[row];
}
"""
CHAIN = """
// As `kernels.follow_chain`.
extern "C" __global__ void follow_chain(
    const uint4* table, long long rows, const long long* first_ids, long long* out, long long steps) {
  long long id = first_ids[threadIdx.x];
  for (long long step = 0; step < steps; ++step, out += 32 * 64) {
    copy_rows(table, id, out);
    __syncwarp();
    const long long modulus = rows - 1 - 2 * (step + threadIdx.x), rest = out[threadIdx.x * 64 + 63] % modulus;
    id = rest < 0 ? rest + modulus : rest;
  }
}
"""
GATHER = """
// A row is 16 bytes a lane. A warp loads ROWS of them before it stores any, to keep more loads in flight.
extern "C" __global__ void gather(
    const uint4* __restrict__ table, const long long* __restrict__ ids, uint4* __restrict__ out, long long count) {
  const long long first = ((long long)blockIdx.x * blockDim.x + threadIdx.x) / 32 * ROWS;
  const int lane = threadIdx.x % 32;
  uint4 held[ROWS];
#pragma unroll
  for (int row = 0; row < ROWS; ++row) held[row] = table[ids[min(first + row, count - 1)] * 32 + lane];
#pragma unroll
  for (int row = 0; row < ROWS; ++row)
    if (first + row < count) out[(first + row) * 32 + lane] = held[row];
}
"""


def address(array: Any) -> np.uintp:
    """A pointer to an array of Numba's, which CuPy passes to a kernel as it is."""
    return np.uintp(array.__cuda_array_interface__["data"][0])


def compiled(source: str, name: str, *options: str) -> Any:
    kernel = cupy.RawKernel(source, name, options=options)
    kernel.compile()
    return kernel


def fetches(application: Callable[[Fetch, Batch], Work], table: np.uintp) -> dict[str, Gather]:
    """Runs of an application whose fetch is one launch of the plain gather."""

    def prepare(rows: int, warps: int, batch: Batch) -> Work:
        kernel = compiled(GATHER, "gather", f"-DROWS={rows}")

        def fetch(ids: Any, out: Any) -> None:
            arguments = table, cupy.asarray(ids), cupy.asarray(out), np.int64(len(ids))
            kernel((-(-len(ids) // (rows * warps)),), (warps * LANES,), arguments)

        return application(fetch, Batch(batch.host_ids, cupy.asarray(batch.ids), cupy.asarray(batch.out)))

    shapes = itertools.product((1, 2, 4, 8), (4, 16))
    return {f"RawKernel, {warps} warps x {rows} rows": partial(prepare, rows, warps) for rows, warps in shapes}


def _take(table: Any, batch: Batch) -> Work:
    """Prepare `cupy.take`. It moves an element a thread, so the widest type is the fastest."""
    source, out = (cupy.asarray(array).view(np.complex128) for array in (table, batch.out))
    return partial(cupy.take, source, cupy.asarray(batch.ids), axis=0, out=out)


def _index_select(table: Any, batch: Batch) -> Work:
    source, ids, out = map(pytorch.on_gpu, (table, batch.ids, batch.out))
    return partial(torch.index_select, source, 0, ids, out=out)


def gathers(table: Any) -> dict[str, Gather]:
    """Gathers from an array in GPU memory. There are none without CuPy and PyTorch."""
    found: dict[str, Gather] = {}
    if not why_missing("cupy"):
        found = fetches(lambda fetch, batch: partial(fetch, batch.ids, batch.out), address(table))
        found["cupy.take"] = partial(_take, table)
    if not pytorch.why_absent():
        found["torch.index_select"] = partial(_index_select, table)
    return found


def pinned_seconds(load: Workload, gathers: Callable[[np.uintp], Mapping[str, Gather]]) -> Figure:
    """Time the best of the gathers that a function makes from the address of a pinned copy of the file."""
    if why := why_missing("cupy"):
        return Figure(name=PINNED, detail=f"CuPy: {why}")
    table = load.harness.copy_of_file(cuda.mapped_array, load.row_bytes)
    return load.best(gathers(address(table)), PINNED)


def chain(table: np.uintp, rows: int, batch: Batch) -> Work:
    """Prepare the steps of `kernels.follow_chain`, from a batch's first 32 ids."""
    arguments = table, np.int64(rows), address(batch.ids), address(batch.out), np.int64(len(batch.ids) // LANES)
    return partial(compiled(COPY_ROWS + CHAIN, "follow_chain"), (1,), (LANES,), arguments)
