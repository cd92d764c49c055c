"""Kernels that many tests share, since each one costs a compile on a GPU."""

import numpy as np
from numba import cuda
from support import UNTOUCHED

import gpufs
from gpufs import O_RDONLY, gclose, gfsize, gopen, gread


@cuda.jit
def read_ranges(fs, fd, ranges, out, results):
    """A row of `ranges` is a file offset, a place in `out` and a length."""
    for row in range(cuda.grid(1) // 32, len(ranges), cuda.gridsize(1) // 32):
        offset, place, length = ranges[row, 0], ranges[row, 1], ranges[row, 2]
        results[row] = gread(fs, fd, out[place : place + length], offset)


@cuda.jit
def read_files(fs, names, offsets, out, results):
    """A row of `results` gets what gopen, gfsize, gread and gclose returned."""
    for row in range(cuda.grid(1) // 32, len(names), cuda.gridsize(1) // 32):
        fd = results[row, 0] = gopen(fs, names[row], O_RDONLY)
        if fd >= 0:
            results[row, 1] = gfsize(fs, fd)
            results[row, 2] = gread(fs, fd, out[row], offsets[row])
            results[row, 3] = gclose(fs, fd)


@cuda.jit
def open_files(fs, names, flags, fds):
    for row in range(cuda.grid(1) // 32, len(names), cuda.gridsize(1) // 32):
        fds[row] = gopen(fs, names[row], flags)


@cuda.jit
def close_files(fs, fds, results):
    for row in range(cuda.grid(1) // 32, len(fds), cuda.gridsize(1) // 32):
        results[row] = gclose(fs, fds[row])


def _blocks(rows, warps):
    return (1, 32) if warps == 1 else (-(-(warps or rows) // 2), 64)


def gread_many(fs, fd, reads, *, warps=None, check=True):
    """Make each read of `(offset, length[, misalignment])`. Returns each one's bytes, or its negative errno."""
    ranges, end = [], 0
    for offset, length, *skew in reads:
        ranges.append((offset, end + 16 + sum(skew), length))
        end += (length + 63) // 16 * 16
    out = np.full(end, UNTOUCHED, np.uint8)
    results = np.zeros(len(reads), np.int64)
    fs.launch(read_ranges, *_blocks(len(reads), warps), fs, fd, np.array(ranges, np.int64), out, results, check=check)
    answers = []
    for (_, place, length), count in zip(ranges, results, strict=True):
        answers.append(out[place : place + count].tobytes() if count >= 0 else int(count))
        out[place : place + (count if count >= 0 else length)] = UNTOUCHED
    assert (out == UNTOUCHED).all(), "a read wrote past what it returned"
    return answers


def gread_one(fs, fd, offset, length, *, check=True):
    return gread_many(fs, fd, [(offset, length)], warps=1, check=check)[0]


def read_by_name(fs, names, length, *, offsets=None, warps=None):
    """Open, read and close each file. Returns each one's bytes, or the negative errno of its open."""
    out = np.zeros((len(names), length), np.uint8)
    results = np.zeros((len(names), 4), np.int64)
    offsets = np.zeros(len(names), np.int64) if offsets is None else np.array(offsets, np.int64)
    fs.launch(read_files, *_blocks(len(names), warps), fs, gpufs.paths(names), offsets, out, results)
    assert not results[:, 3].any()
    return [row[:count].tobytes() if fd >= 0 else int(fd) for row, (fd, _, count, _) in zip(out, results, strict=True)]


def gopen_many(fs, names, flags=O_RDONLY, *, warps=None, check=True):
    fds = np.zeros(len(names), np.int32)
    fs.launch(open_files, *_blocks(len(names), warps), fs, gpufs.paths(names), flags, fds, check=check)
    return fds.tolist()


def gclose_many(fs, fds, *, check=True):
    results = np.ones(len(fds), np.int64)
    fs.launch(close_files, *_blocks(len(fds), None), fs, np.array(fds, np.int32), results, check=check)
    return results.tolist()
