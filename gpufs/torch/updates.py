"""The kernel that applies an optimizer's rule to each distinct row of a gradient.

A block takes 32 rows at a time. Its first warp reads them from the table into a *plane* of the tile, and the next two
read their state into planes of their own. All its threads then change the elements, and the same warps write them back.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from gpufs.api.array import Array
from gpufs.cuda.compiler import REGISTERS
from gpufs.device.warp.linkage import device
from gpufs.device.warp.primitives import LANES
from gpufs.torch.floats import Tile, load, read_slot, store, write_slot
from gpufs.torch.launching import THREADS, launch, new_tile
from gpufs.torch.runs import Gradient, Runs, count_runs, row_of, sort, sum_of

SGD, ADAGRAD, ROWWISE_ADAGRAD, ADAM = range(4)
_MOST_ARRAYS = 3


class Rule(NamedTuple):
    """An optimizer's step. What may change between the replays of a CUDA graph is in tensors, which may be empty."""

    lr: float
    lr_factor: Any  # One float64.
    scale: float  # Of the gradient.
    scale_factor: Any  # One float32.
    step: Any  # One int64, which counts this step.
    kind: int
    eps: float = 0.0
    beta1: float = 0.0
    beta2: float = 0.0


def update(arrays: Sequence[Array], gradient: Gradient, rule: Rule) -> None:
    """Queue a step of a table, which is the first array, and of its state."""
    table = arrays[0]
    if count := gradient.ids.numel():
        runs = sort(table, gradient)
        planes = len(arrays) + (rule.kind == ROWWISE_ADAGRAD)  # That rule keeps the gradient in one.
        blocks, tile = new_tile(table, -(-count // LANES), planes * LANES)
        handles = (*(array._handle for array in arrays), 0, 0)[:_MOST_ARRAYS]
        launch(update_rows, blocks, arrays, table._tables.fs, handles, runs, rule, tile, planes)


@device
def _step_size(rule: Rule) -> Any:
    lr = rule.lr * rule.lr_factor[0] if len(rule.lr_factor) else rule.lr
    if rule.kind == ADAM:
        step = np.float64(rule.step[0])
        lr *= math.sqrt(1 - math.pow(rule.beta2, step)) / (1 - math.pow(rule.beta1, step))
    return np.float32(lr)


@device
def _direction(rule: Rule, tile: Tile, slot: int, column: int, gradient: Any) -> Any:
    """Advance an element's state, and return what the step size is multiplied by."""
    if rule.kind == SGD:
        return gradient
    first = (slot + LANES) * tile.slot_words + column
    if rule.kind == ADAGRAD:
        squares = tile.words[first] + gradient * gradient
        tile.words[first] = squares
        return gradient / (math.sqrt(squares) + np.float32(rule.eps))
    second = first + LANES * tile.slot_words
    mean = tile.words[first] + (gradient - tile.words[first]) * np.float32(1 - rule.beta1)
    squares = tile.words[second] + (gradient * gradient - tile.words[second]) * np.float32(1 - rule.beta2)
    tile.words[first], tile.words[second] = mean, squares
    return mean / (math.sqrt(squares) + np.float32(rule.eps))


@device
def _was_read(results: Any, lane: int) -> Any:
    return min(results[lane], results[LANES + lane], results[2 * LANES + lane]) > 0


@device
def _finish_rowwise(rule: Rule, tile: Tile, first_slot: int, width: int, results: Any, step_size: Any) -> None:
    """Add each row's mean squared gradient to its one word of state, and then change the row."""
    thread, words = cuda.threadIdx.x, tile.words
    cuda.syncthreads()
    if thread < LANES and _was_read(results, thread):
        squares, start = np.float32(0), (first_slot + 2 * LANES + thread) * tile.slot_words
        for index in range(start, start + width):
            squares += words[index] * words[index]
        words[(first_slot + LANES + thread) * tile.slot_words] += squares / np.float32(width)
    cuda.syncthreads()
    for item in range(thread, LANES * width, THREADS):
        slot, column = first_slot + item // width, item % width
        if _was_read(results, slot - first_slot):
            root = math.sqrt(words[(slot + LANES) * tile.slot_words]) + np.float32(rule.eps)
            direction = words[(slot + 2 * LANES) * tile.slot_words + column] / root
            store(tile, slot, column, load(tile, slot, column) - step_size * direction)


@cuda.jit(max_registers=REGISTERS)  # So that every block is resident.
def update_rows(fs: Any, arrays: tuple[int, int, int], runs: Runs, rule: Rule, tile: Tile, planes: int) -> None:
    """Runs are dealt to the turns as cards are, so that long ones side by side go to different blocks."""
    results = cuda.shared.array(THREADS, np.int64)  # Of each thread's read. A row is changed only if it has them all.
    thread, lane, width = cuda.threadIdx.x, cuda.laneid, runs.width
    array = arrays[thread // LANES] if thread < _MOST_ARRAYS * LANES else 0
    first_slot, turns = cuda.blockIdx.x * planes * LANES, (count_runs(runs) + LANES - 1) // LANES
    step_size = _step_size(rule)
    scale = np.float32(rule.scale * rule.scale_factor[0] if len(rule.scale_factor) else rule.scale)
    for turn in range(cuda.blockIdx.x, turns, cuda.gridDim.x):
        row = row_of(runs, lane * turns + turn)
        result = 1 if row >= 0 else 0
        cuda.syncwarp()
        if array != 0 and row >= 0:
            result = read_slot(fs, array, row, tile, first_slot + thread)
        results[thread] = result
        cuda.syncthreads()
        for item in range(thread, LANES * width, THREADS):
            owner, column = item // width, item % width
            if _was_read(results, owner):
                slot, gradient = first_slot + owner, sum_of(runs, owner * turns + turn, column) * scale
                if rule.kind == ROWWISE_ADAGRAD:
                    tile.words[(slot + 2 * LANES) * tile.slot_words + column] = gradient
                else:
                    change = step_size * _direction(rule, tile, slot, column, gradient)
                    store(tile, slot, column, load(tile, slot, column) - change)
        if rule.kind == ROWWISE_ADAGRAD:
            _finish_rowwise(rule, tile, first_slot, width, results, step_size)
        writes = array != 0 and _was_read(results, lane)
        cuda.syncthreads()
        if writes:
            write_slot(fs, array, row, tile, first_slot + thread)
