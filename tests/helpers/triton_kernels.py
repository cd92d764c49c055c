"""Triton kernels that the tests with and without a GPU share."""

import triton
import triton.language as tl

import gpufs.triton
from gpufs.triton import ggather, gread_row


@triton.jit
def read_rows(fs, a, ids, out, results, count, row_elements, nbytes, BLOCK: tl.constexpr):
    """Ids of -7 are masked, as are those past the count."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    rows = tl.load(ids + at, at < count, other=-7)
    tl.store(results + at, gread_row(fs, a, rows, out + at * row_elements, nbytes, mask=rows != -7), at < count)


@triton.jit
def read_ranges(fs, fd, offsets, sizes, out, results, count, pitch, BLOCK: tl.constexpr):
    """Offsets of -7 are masked."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    offset, nbytes = tl.load(offsets + at, at < count, other=-7), tl.load(sizes + at, at < count)
    tl.store(results + at, ggather(fs, fd, out + at * pitch, nbytes, offset, mask=offset != -7), at < count)


@triton.jit
def _sum_of_rows(fs, a, rows, buffers, WIDTH: tl.constexpr):
    gpufs.triton.gread_row(fs, a, rows, buffers, 4 * WIDTH)
    return tl.sum(tl.load(buffers[:, :, None] + tl.arange(0, WIDTH)), 1)


@triton.jit
def sum_bags(fs, a, ids, scratch, out, steps, BAGS: tl.constexpr, BAG: tl.constexpr, WIDTH: tl.constexpr):
    """Sum bags of rows in a loop that Triton is asked to pipeline. Every step reads into the same scratch."""
    bags = tl.program_id(0) * BAGS + tl.arange(0, BAGS)
    places = bags[:, None] * BAG + tl.arange(0, BAG)
    total = tl.zeros((BAGS, WIDTH), tl.float32)
    for step in tl.range(steps, num_stages=3):
        total += _sum_of_rows(fs, a, tl.load(ids + places * steps + step), scratch + places * WIDTH, WIDTH)
    tl.store(out + bags[:, None] * WIDTH + tl.arange(0, WIDTH), total)


@triton.jit
def follow_links(fs, a, f, out, steps):
    """Scalars: each row of one int64 names the next. The last is then taken for an offset in a file."""
    here = out + tl.program_id(0) * 2
    for _ in range(steps):
        gread_row(fs, a, tl.load(here), here, 8)
    ggather(fs, f, here + 1, 8, tl.load(here))


@triton.jit
def multiply(fs, a, ids, scratch, weights, out, SIDE: tl.constexpr):
    """A product, whose operands share the program's shared memory with the call's table."""
    side = tl.arange(0, SIDE)
    square = side[:, None] * SIDE + side
    right = tl.load(weights + square)
    total = tl.zeros((SIDE, SIDE), tl.float32)
    for step in range(4):
        gread_row(fs, a, tl.load(ids + step * SIDE + side), scratch + side * SIDE, 2 * SIDE)
        total = tl.dot(tl.load(scratch + square), right, total)
    tl.store(out + square, total)
