"""Reading a table's rows into tensors, one by one or summed by bags.

Bag `i` has the ids from `bounds[i]` up to `bounds[i + 1]`. A row that cannot be read counts as zeros.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from numba import cuda

from gpufs.api.array import Array
from gpufs.device.warp.linkage import device
from gpufs.device.warp.primitives import LANES
from gpufs.torch.floats import Tile, load, read_slot
from gpufs.torch.launching import THREADS, launch, new_tile

NO_PADDING = -1

_MANY_WARPS = 4096
_MOST_TURN_IDS = 4 * LANES


class Bags(NamedTuple):
    ids: Any
    bounds: Any
    weights: Any  # One for each id, or None.
    padding: int  # An id that is left out of the sums.


def dtype_of(array: Array) -> torch.dtype:
    dtype = getattr(torch, array.dtype.name, None)
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"{array._file.name!r} holds {array.dtype}, which PyTorch has no dtype for")
    return dtype


def gather(array: Array, ids: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Queue the read of some rows. `dtype` is the array's."""
    rows = torch.empty((*ids.shape, *array.shape[1:]), dtype=dtype, device=ids.device)
    if ids.numel():
        array.gather(ids.contiguous(), rows)
    return rows


def pool(array: Array, bags: Bags) -> torch.Tensor:
    """Queue the float32 sum of each bag's rows, with no tensor of all the rows."""
    count, ids, width = len(bags.bounds) - 1, len(bags.ids), array.shape[1]
    sums = torch.zeros(count, width, dtype=torch.float32, device=bags.ids.device)
    if count and ids:
        turn_bags = max(1, min(max(LANES, ids // _MANY_WARPS), _MOST_TURN_IDS) * count // ids)
        blocks, tile = new_tile(array, -(-count * LANES // (turn_bags * THREADS)), THREADS)
        weights = sums.new_empty(0) if bags.weights is None else bags.weights.contiguous()
        bags = Bags(bags.ids.contiguous(), bags.bounds.contiguous(), weights, bags.padding)
        launch(sum_bags, blocks, [array], array._tables.fs, array._handle, bags, turn_bags, width, tile, sums)
    return sums


def pool_rows(rows: torch.Tensor, bags: Bags) -> tuple[torch.Tensor, torch.Tensor]:
    """`pool`, given a row for each id. Also return those as float32, with zeros for the padding."""
    rows = rows.float().masked_fill_((bags.ids == bags.padding)[:, None], 0)
    if len(rows) == 0:
        return rows.new_zeros(len(bags.bounds) - 1, rows.shape[1]), rows
    places = torch.arange(len(rows), device=rows.device)
    weights = None if bags.weights is None else bags.weights.detach()
    sums = torch.nn.functional.embedding_bag(places, rows, bags.bounds[:-1], mode="sum", per_sample_weights=weights)
    return sums, rows


@device
def _add_to_bag(bags: Bags, bag: int, start: int, end: int, width: int, tile: Tile, first_slot: int, sums: Any) -> None:
    """Add to a bag's sum those of its rows that are in the tile, which has the ids from `start` to `end`."""
    first, last = max(bags.bounds[bag], start), min(bags.bounds[bag + 1], end)
    for column in range(cuda.laneid, width, LANES):
        total = sums[bag * width + column] if first > bags.bounds[bag] else np.float32(0)
        for place in range(first, last):
            value = load(tile, first_slot + place - start, column)
            if bags.ids[place] != bags.padding:
                total += value * bags.weights[place] if len(bags.weights) else value
        sums[bag * width + column] = total


@cuda.jit
def sum_bags(fs: Any, array: int, bags: Bags, turn_bags: int, width: int, tile: Tile, sums: Any) -> None:
    """A warp takes `turn_bags` bags at a time, and reads their rows, one a lane, into its 32 slots of the tile."""
    warp, lane, count = cuda.grid(1) // LANES, cuda.laneid, len(bags.bounds) - 1
    slot = warp * LANES + lane
    for first_bag in range(warp * turn_bags, count, cuda.gridsize(1) // LANES * turn_bags):
        bag, end_bag = first_bag, min(first_bag + turn_bags, count)
        for start in range(bags.bounds[first_bag], bags.bounds[end_bag], LANES):
            end = min(start + LANES, bags.bounds[end_bag])
            row = bags.ids[min(start + lane, end - 1)]  # Idle lanes repeat a read, since a whole warp is quickest.
            cuda.syncwarp()
            if read_slot(fs, array, row, tile, slot) < 0:
                for index in range(slot * tile.slot_words, (slot + 1) * tile.slot_words):
                    tile.words[index] = 0
            cuda.syncwarp()
            while bag < end_bag and bags.bounds[bag] < end:
                _add_to_bag(bags, bag, start, end, width, tile, warp * LANES, sums)
                if bags.bounds[bag + 1] > end:
                    break
                bag += 1
