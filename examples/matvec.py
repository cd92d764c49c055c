"""Multiply a float32 matrix that is larger than the GPU's cache by a vector, and check the product against NumPy.

The kernel maps the matrix a page at a time with `gmmap`, so it computes on the cache itself, and writes the product
to a .npy file with `gwrite`. The vector is `np.random.default_rng(0).standard_normal(columns, np.float32)`.
"""

import argparse
import os
import sys
import time
from typing import Any

import common
import numpy as np
from numba import cuda
from numpy.lib.format import open_memmap
from numpy.typing import NDArray

import gpufs
from gpufs import PROT_READ, gmmap, gmunmap, gwrite

ALL_LANES = 0xFFFFFFFF
WARPS = 1024
MIN_CACHE_PAGES = 64
TOLERANCE = 1e-6


@cuda.jit
def multiply(fs: Any, matrix_fd: int, matrix_at: int, rows: int, vector: Any, out_fd: int, out_at: int) -> None:
    """Multiply a row at a time in each block, which is one warp. It holds one view at most, so it gets no ENOMEM."""
    lane, columns = cuda.threadIdx.x, len(vector)
    result = cuda.shared.array(1, np.float32)
    for row in range(cuda.blockIdx.x, rows, cuda.gridDim.x):
        total, column = 0.0, 0
        while column < columns:
            offset = matrix_at + 4 * (row * columns + column)
            view, status = gmmap(fs, matrix_fd, offset, 4 * (columns - column), PROT_READ, np.float32)
            if status <= 0:
                return  # `launch` raises an error, and the check notices a file that has shrunk.
            for index in range(lane, len(view), 32):  # The view ends with the row or the page.
                total += np.float64(view[index]) * vector[column + index]
            column += len(view)
            gmunmap(fs, view)
        for distance in (16, 8, 4, 2, 1):
            total += cuda.shfl_xor_sync(ALL_LANES, total, distance)
        if lane == 0:
            result[0] = total
        gwrite(fs, out_fd, result, out_at + 4 * row)


def largest_error(matrix: NDArray[Any], vector: NDArray[Any], product: NDArray[Any]) -> float:
    """The largest error of a row, relative to the sum of its terms' magnitudes, since the terms may cancel."""
    blocks = (block.astype(np.float64) for block in common.row_blocks(matrix))
    with np.errstate(all="ignore"):
        expected, scale = np.hstack([(rows @ vector, abs(rows) @ abs(vector)) for rows in blocks])
        errors = abs(product - expected) / (scale + np.finfo(np.float32).tiny)
        both_infinite = np.isinf(product) & (product == expected.astype(np.float32))
        both_nan = np.isnan(product) & np.isnan(expected)
    return float(np.where(both_infinite | both_nan, 0, errors).max())


def run(options: argparse.Namespace, folder: str) -> bool:
    if options.matrix and options.given_sizes:
        raise ValueError("--rows and --columns are only for the random matrix")
    source = options.matrix or common.random_table(f"{folder}/matrix.npy", options.rows, options.columns)
    output = options.output or f"{folder}/product.npy"
    matrix = common.map_npy(source, 2, "float32")
    if os.path.exists(output) and os.path.samefile(source, output):
        raise ValueError(f"{output} is the matrix; choose another output")
    rows, columns = matrix.shape
    vector = np.random.default_rng(0).standard_normal((columns,), np.float32)
    page_bytes = 2 << 10 if options.simulated else 64 << 10  # Rows start and end in the middle of pages.
    cache_size = options.cache_size or max(matrix.nbytes // 8, MIN_CACHE_PAGES * page_bytes)

    with gpufs.mount("/", cache_size=cache_size, page_size=page_bytes, device=options.device) as fs:
        print(f"matrix: {rows:,} x {columns:,}, {matrix.nbytes:,} bytes, through a cache of {fs.cache_size:,} bytes")
        matrix_at = open_memmap(source, "r").offset
        out_at = open_memmap(output, "w+", np.float32, (rows,)).offset  # NumPy writes the header.
        began = time.perf_counter()
        with fs.open(common.in_mount(source)) as file, fs.open(common.in_mount(output), "r+") as out:
            fs.launch(multiply, min(rows, WARPS), 32, fs, file.fd, matrix_at, rows, vector, out.fd, out_at)
        where = "the simulator" if options.simulated else f"GPU {fs.device}, compiling included"
        print(f"time: {time.perf_counter() - began:.2f} s on {where}")
        stats = fs.stats()
    print(f"cache: {stats.hits:,} hits, {stats.misses:,} misses, {stats.evictions:,} evictions")
    print(f"moved: {stats.bytes_fetched:,} bytes fetched, {stats.bytes_written:,} bytes written")
    error = largest_error(matrix, vector, open_memmap(output, "r"))
    return common.verdict(f"error: {error:.1e} against NumPy in float64", error <= TOLERANCE)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("matvec", description=__doc__)
    parser.add_argument("matrix", nargs="?", help="a 2-D float32 .npy in C order (default: a temporary, random one)")
    parser.add_argument("--output", metavar="FILE", help="keep the product in this .npy file")
    sizes = {"rows": (128, 16_384, "of the random matrix"), "columns": (2_100, 33_000, "of the random matrix")}
    return common.main(run, parser, argv, None, **sizes)


if __name__ == "__main__":
    sys.exit(main())
