"""The queue by which a large gather's first kernel leaves the items that miss to its second.

It has a part for each *window* of the file. A pinned array has many, and its misses are read a window at a time,
because the host translates addresses quickly only within about 1 GiB. A full part spills into the next.

Its memory starts as zeros: a line for each part's count, and then the parts, with a word for each item. With several
windows, the first line's second word counts all the items.
"""

from typing import NamedTuple

from gpufs.device.layout import LINE_BYTES, Fs
from gpufs.device.values import NONE, Address
from gpufs.device.warp.atomics import atomic_add
from gpufs.device.warp.lanes import ballot, count_bits, first_bit, lane_id, match, shuffle
from gpufs.device.warp.linkage import by_lane, by_warp
from gpufs.device.warp.memory import load, store
from gpufs.device.warp.primitives import LANES, WORD_BYTES
from gpufs.device.warp.team import rank

WINDOW_SHIFT = 28

_MOST_WINDOWS_SHIFT = 8


class Queue(NamedTuple):
    address: Address  # Or 0 for no queue: then every item is in it, in order.
    windows: int
    window_shift: int
    room: int  # For the items of each part.


def queue_for(items: int, window_bytes: int) -> tuple[Queue, int]:
    """On the host, plan a queue whose windows cover so many bytes. Return it with no address, and its size."""
    shift = max(WINDOW_SHIFT, window_bytes.bit_length() - _MOST_WINDOWS_SHIFT)
    windows = (max(window_bytes - 1, 0) >> shift) + 1
    room = items if windows == 1 else items * 9 // (8 * windows) + LANES
    return Queue(0, windows, shift, room), windows * (LINE_BYTES + room * WORD_BYTES)


@by_lane
def _place(queue: Queue, window: int, index: int) -> Address:
    return queue.address + queue.windows * LINE_BYTES + (window * queue.room + index) * WORD_BYTES


@by_warp
def push(fs: Fs, queue: Queue, item: int, position: int) -> None:
    """Add each per-lane item, unless NONE, which lies this far into its array."""
    window = min(max(position, 0) >> queue.window_shift, queue.windows - 1)
    lanes = ballot(fs, item != NONE)
    if queue.windows > 1 and lane_id() == first_bit(lanes):
        atomic_add(queue.address + WORD_BYTES, count_bits(lanes))
    while ballot(fs, item != NONE):
        alike = match(fs, NONE if item == NONE else window)
        counts = item != NONE and lane_id() == first_bit(alike)
        index = atomic_add(queue.address + window * LINE_BYTES, count_bits(alike)) if counts else 0
        index = shuffle(fs, index, first_bit(alike)) + rank(alike)
        if item != NONE and index < queue.room:
            store(_place(queue, window, index), item)
            item = NONE
        window = window + 1 if window + 1 < queue.windows else 0


@by_lane
def length_of(queue: Queue, window: int, items: int) -> int:
    return min(load(queue.address + window * LINE_BYTES), queue.room) if queue.address else items


@by_lane
def total_of(queue: Queue, items: int) -> int:
    return load(queue.address + (WORD_BYTES if queue.windows > 1 else 0)) if queue.address else items


@by_lane
def item_at(queue: Queue, window: int, index: int) -> int:
    return load(_place(queue, window, index)) if queue.address else index
