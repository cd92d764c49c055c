"""Summing the gradients of ids that repeat, in a fixed order and with no wait for the GPU.

The ids are sorted, so that those of one row make a *run*. One row may have a tenth of a batch, so runs are summed in
two levels. The sorted ids are cut into equal *chunks*, and `sum_chunks` adds up the ids with which each chunk starts,
if they continue a run. A run's sum is then its ids in its first chunk, and one such partial sum for each later chunk.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from numba import cuda

from gpufs.api.array import Array
from gpufs.device.warp.linkage import device
from gpufs.torch.launching import THREADS, blocks_for, launch_plain, nothing

_LEAST_CHUNK_SHIFT = 4


class Gradient(NamedTuple):
    """Row `ids[i]` has the gradient `values[sources[i]] * scales[i]`, unless the table has no such row."""

    ids: torch.Tensor
    values: torch.Tensor
    sources: torch.Tensor | None = None  # By default `i`.
    scales: torch.Tensor | None = None


class Runs(NamedTuple):
    """A `Gradient` in the order of its ids."""

    ids: Any
    values: Any
    sources: Any
    scales: Any  # Or none.
    numbers: Any  # The run of each id but the first.
    starts: Any  # Of each run, and then the last one's end.
    partials: Any
    chunk_shift: int
    rows: int
    width: int


def joined(parts: list[Gradient]) -> Gradient:
    if len(parts) == 1:
        return parts[0]
    sources, scales, skipped = [], [], 0
    for ids, values, own_sources, own_scales in parts:
        sources.append((torch.arange(len(ids), device=ids.device) if own_sources is None else own_sources) + skipped)
        scales.append(values.new_ones(len(ids)) if own_scales is None else own_scales)
        skipped += len(values)
    ids, values = torch.cat([part.ids for part in parts]), torch.cat([part.values for part in parts])
    return Gradient(ids, values, torch.cat(sources), torch.cat(scales))


def sort(array: Array, gradient: Gradient) -> Runs:
    """Queue the sort and the first level of sums, for a gradient that has ids."""
    ids, order = torch.sort(gradient.ids, stable=True)
    count, values, (rows, width) = ids.numel(), gradient.values, array.shape
    sources = order if gradient.sources is None else gradient.sources.index_select(0, order)
    scales = nothing(ids.device, values.dtype) if gradient.scales is None else gradient.scales.index_select(0, order)
    chunk_shift = max(_LEAST_CHUNK_SHIFT, count.bit_length() // 2 - 2)  # The two levels then take about as long.
    partials = values.new_empty(((count - 1) >> chunk_shift) * width)
    numbers, starts = torch.cumsum(ids[1:] != ids[:-1], 0), order.new_empty(count + 1)
    runs = Runs(ids, values, sources, scales, numbers, starts, partials, chunk_shift, rows, width)
    launch_plain(sum_chunks, blocks_for(array, -(-max(count, partials.numel()) // THREADS)), array, runs)
    return runs


def coalesced(array: Array, gradient: Gradient) -> Gradient:
    """The same gradient, with each of its rows once. It waits for the GPU, to count them."""
    if len(gradient.ids) == 0:
        return Gradient(gradient.ids, gradient.values[:0])
    runs = sort(array, gradient)
    ids = torch.unique_consecutive(runs.ids)
    sums = gradient.values.new_empty(len(ids), runs.width)
    launch_plain(sum_runs, blocks_for(array, -(-sums.numel() // THREADS)), array, runs, sums)
    exists = (ids >= 0) & (ids < runs.rows)
    return Gradient(ids[exists], sums[exists])


@device
def _run_at(runs: Runs, place: int) -> Any:
    return runs.numbers[place - 1] if place else 0


@device
def count_runs(runs: Runs) -> Any:
    return _run_at(runs, len(runs.ids) - 1) + 1


@device
def row_of(runs: Runs, run: int) -> Any:
    """A run's row, or -1 if there is no such run or row."""
    row = np.int64(runs.ids[runs.starts[run]]) if run < count_runs(runs) else -1
    return row if row < runs.rows else -1


@device
def _term(runs: Runs, place: int, column: int) -> Any:
    value = runs.values[runs.sources[place] * runs.width + column]
    return value * runs.scales[place] if len(runs.scales) else value


@device
def sum_of(runs: Runs, run: int, column: int) -> Any:
    """One element of the gradient of a run's row."""
    start, end, total = runs.starts[run], runs.starts[run + 1], np.float32(0)
    chunk = start >> runs.chunk_shift
    for place in range(start, min(end, (chunk + 1) << runs.chunk_shift)):
        total += _term(runs, place, column)
    for partial in range(chunk, (end - 1) >> runs.chunk_shift):
        total += runs.partials[partial * runs.width + column]
    return total


@cuda.jit
def sum_chunks(runs: Runs) -> None:
    """Fill `starts`, and `partials`, which has a row for each chunk but the first."""
    count = len(runs.ids)
    for place in range(cuda.grid(1), count + 1, cuda.gridsize(1)):
        if place == count:
            runs.starts[count_runs(runs)] = count
        elif place == 0 or runs.ids[place] != runs.ids[place - 1]:
            runs.starts[_run_at(runs, place)] = place
    for item in range(cuda.grid(1), len(runs.partials), cuda.gridsize(1)):
        chunk, column = item // runs.width + 1, item % runs.width
        place, end = chunk << runs.chunk_shift, min(count, (chunk + 1) << runs.chunk_shift)
        row, total = runs.ids[place - 1], np.float32(0)
        while place < end and runs.ids[place] == row:
            total += _term(runs, place, column)
            place += 1
        runs.partials[item] = total


@cuda.jit
def sum_runs(runs: Runs, sums: Any) -> None:
    for item in range(cuda.grid(1), len(sums), cuda.gridsize(1)):
        sums[item] = sum_of(runs, item // runs.width, item % runs.width)
