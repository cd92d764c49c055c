"""Run as a program by `costs`: time a new process's CUDA context, its mount, and two first launches."""

import json
import sys
import time
from typing import Any

import numpy as np
from numba import cuda

import gpufs
from gpufs.bench import kernels
from gpufs.bench.data import pattern
from gpufs.bench.timing import timed


def _plain(names: Any, out: Any) -> None:
    """`kernels.open_and_read` without its calls."""
    for row in range(cuda.grid(1) // 32, names.shape[0], cuda.gridsize(1) // 32):
        out[row, cuda.laneid] = names[row, 0]


def main(folder: str, name: str) -> None:
    started = time.perf_counter()
    cuda.current_context()
    context_s = time.perf_counter() - started
    with gpufs.mount(folder) as fs:
        mount_s = time.perf_counter() - started
        names, out = gpufs.paths([name]), np.zeros((1, 512), np.int64)
        fs.launch(cuda.jit(_plain), 1, 32, names, out)  # Numba's own start-up is no part of either figure.
        plain_s = timed(lambda: fs.launch(cuda.jit(_plain), 1, 32, names, out)).seconds
        linked_s = timed(lambda: fs.launch(kernels.open_and_read, 1, 32, fs, names, out)).seconds
    np.testing.assert_array_equal(out[0], pattern(0, out.nbytes))
    print(json.dumps([mount_s, context_s, linked_s - plain_s, plain_s]))


if __name__ == "__main__":
    main(*sys.argv[1:])
