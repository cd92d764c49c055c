"""CUDA C++ kernels, beside the Numba ones that make the same calls."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from numba import cuda

import gpufs
from gpufs.bench import kernels
from gpufs.bench.harness import PAGE_BYTES, THREADS, Harness
from gpufs.bench.peers import why_missing
from gpufs.bench.results import Figure, Row
from gpufs.bench.timing import Timing, timed

SOURCE = """
#include <gpufs.cuh>
typedef long long Word;

extern "C" __global__ void read_rows(gpufs::Fs fs, int fd, const Word *order, Word *out, Word rows, Word width) {
  const Word warps = (Word)gridDim.x * blockDim.x / 32;
  for (Word row = ((Word)blockIdx.x * blockDim.x + threadIdx.x) / 32; row < rows; row += warps)
    gread(fs, fd, out + row * width, width * 8, order[row] * width * 8);
}

// Each warp copies a row at a time, a word a lane.
template <class Words>
__device__ void copy_rows(Words &words, const Word *order, Word *out, Word rows, Word width) {
  const Word warps = (Word)gridDim.x * blockDim.x / 32;
  for (Word row = ((Word)blockIdx.x * blockDim.x + threadIdx.x) / 32; row < rows; row += warps)
    for (Word first = order[row] * width, column = threadIdx.x % 32; column < width; column += 32)
      out[row * width + column] = words[first + column];
}

extern "C" __global__ void by_cursor(gpufs::Array<Word> file, const Word *order, Word *out, Word rows, Word width) {
  auto words = file.cursor();
  copy_rows(words, order, out, rows, width);
}

extern "C" __global__ void by_array(gpufs::Array<Word> file, const Word *order, Word *out, Word rows, Word width) {
  copy_rows(file, order, out, rows, width);
}
"""


def _rate(
    harness: Harness, fs: gpufs.Mount, kernel: Any, first: tuple[Any, ...], name: str, cold: bool = False
) -> Figure:
    """Of reading every page in a random order."""

    def run() -> Timing:
        order, out = (
            cuda.to_device(harness.random.permutation(harness.size_bytes // PAGE_BYTES)),
            harness.rows(PAGE_BYTES),
        )
        shape = out.shape if isinstance(kernel, gpufs.RawKernel) else ()
        if cold:
            fs.invalidate()
        timing = timed(partial(fs.launch, kernel, harness.blocks, THREADS, *first, order, out, *shape), fs)
        harness.check(order, out)
        return timing

    return harness.measure(run, name).rate(harness.size_bytes / 1e9)


def same_speed(harness: Harness) -> Iterator[Row]:
    for kind, cache_bytes in (("misses", None), ("hits", harness.size_bytes)):
        work = f"Random 4 KiB {kind} from C++"
        if why := why_missing("cupy"):
            yield Row(work, "GB/s", Figure(detail=why))
            continue
        with harness.mount(cache_bytes) as fs, fs.open(harness.warm_file()) as file:
            rate = partial(_rate, harness, fs, first=(fs, file.fd), cold=cache_bytes is None)
            ours = rate(gpufs.RawKernel(SOURCE, "read_rows"), name="gpufs")
            yield Row(work, "GB/s", ours, None, [rate(kernels.read_rows, name="the same from Numba")])


def cursor(harness: Harness) -> Iterator[Row]:
    work = "Cached 8 B elements by a cursor"
    if why := why_missing("cupy"):
        yield Row(work, "GB/s", Figure(detail=why))
        return
    ceiling, module = harness.memory_rate.times(1e-9), gpufs.RawModule(SOURCE)
    with harness.mount(harness.size_bytes) as fs, fs.array(harness.warm_file(), dtype=np.int64, shape=(-1,)) as array:
        ours = _rate(harness, fs, module.get_function("by_cursor"), (array,), "gpufs")
        yield Row(
            work, "GB/s", ours, ceiling, [_rate(harness, fs, module.get_function("by_array"), (array,), "no cursor")]
        )
