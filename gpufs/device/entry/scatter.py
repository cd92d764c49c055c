"""The two kernels of `Array.scatter`, which make the last of the ids that name one row win.

`find_winners` enters every id in a hash table, and `scatter` then writes the rows of the ids that are still there. Both
read the ids as they then are, so a CUDA graph can replay them.

The table starts as zeros, and is probed linearly. A slot is 0, or one more than the index of an id. It stands for that
id's row for good, and only ever rises to a later index of the same row. At most half the slots are taken.
"""

from typing import NamedTuple

from gpufs.device.codes import Call
from gpufs.device.entry.batches import Batch, descriptor_of, id_at, locate, offset_of, place_of, report_rows
from gpufs.device.io.ranges import write_fd
from gpufs.device.layout import FD_MASK, REMEMBERED, Fs
from gpufs.device.tables.rows import NO_ROW, Rows, rows_of
from gpufs.device.values import NONE, Address
from gpufs.device.warp.atomics import atomic_cas_acquire, atomic_max
from gpufs.device.warp.hashing import mix
from gpufs.device.warp.lanes import lane_id, warp_id
from gpufs.device.warp.linkage import by_lane, by_warp, outlined_by_warp
from gpufs.device.warp.memory import load, store
from gpufs.device.warp.primitives import LANES, WORD_BYTES


class Winners(NamedTuple):
    """The table. A word follows its slots, which is set if a bad id is to stop the whole scatter."""

    address: Address
    slots: int  # A power of two.


def table_for(ids: int) -> tuple[int, int]:
    """On the host, give the slots of the table for so many ids, and its size in bytes."""
    slots = 2 << (ids - 1).bit_length()
    return slots, (slots + 1) * WORD_BYTES


@by_lane
def _refusal(winners: Winners) -> Address:
    return winners.address + winners.slots * WORD_BYTES


@by_lane
def _slot(winners: Winners, probe: int) -> Address:
    return winners.address + (probe & (winners.slots - 1)) * WORD_BYTES


@by_lane
def _is_of_other_row(batch: Batch, rows: Rows, held: int, offset: int) -> bool:
    """Whether a slot that holds this is taken by another row than the one at `offset`."""
    return held != 0 and offset_of(rows, id_at(batch, held - 1)) != offset


@by_lane
def _enter(batch: Batch, rows: Rows, winners: Winners, index: int, offset: int) -> int:
    probe = mix(offset)
    while _is_of_other_row(batch, rows, atomic_cas_acquire(_slot(winners, probe), 0, index + 1), offset):
        probe += 1
    return atomic_max(_slot(winners, probe), index + 1)


@by_lane
def _wins(fs: Fs, batch: Batch, winners: Winners, item: int) -> bool:
    """Whether an item's id is the last for its row. A bad id is not in the table."""
    rows = rows_of(fs, batch.array)
    index = place_of(batch, item)[0]
    offset = offset_of(rows, id_at(batch, index))
    probe = mix(offset)
    while _is_of_other_row(batch, rows, load(_slot(winners, probe)), offset):
        probe += 1
    return load(_slot(winners, probe)) == index + 1


@outlined_by_warp
def enter_ids(fs: Fs, batch: Batch, winners: Winners, ids: int, warps: int) -> int:
    """Enter this warp's share of the ids, and report those that are bad."""
    if descriptor_of(fs, batch) < 0:
        return 0
    rows, first = rows_of(fs, batch.array), warp_id() * LANES
    while first < ids:
        index = first + lane_id()
        given = id_at(batch, min(index, ids - 1))
        offset = offset_of(rows, given)
        if offset != NO_ROW and index < ids:
            _enter(batch, rows, winners, index, offset)
        if offset == NO_ROW and batch.bad_id_completion != REMEMBERED:
            store(_refusal(winners), 1)
        report_rows(fs, batch, Call.SCATTER, offset, given)
        first += warps * LANES
    return 0


@outlined_by_warp
def write_winners(fs: Fs, batch: Batch, winners: Winners, items: int, warps: int) -> int:
    """Write this warp's share of the items."""
    word = descriptor_of(fs, batch)
    if word < 0:
        return report_rows(fs, batch, Call.SCATTER, word, 0)
    if load(_refusal(winners)):
        return 0
    first = warp_id() * LANES
    while first < items:
        item = first + lane_id()
        if item >= items or not _wins(fs, batch, winners, item):
            item = NONE
        given, span = locate(batch, rows_of(fs, batch.array), item)
        report_rows(fs, batch, Call.SCATTER, write_fd(fs, batch.array & FD_MASK, span, min(span.offset, 0)), given)
        first += warps * LANES
    return 0


@by_warp
def find_winners(fs: Fs, batch: Batch, winners: Winners, ids: int, warps: int) -> int:
    """Run `enter_ids` as a kernel."""
    return enter_ids(fs, batch, winners, ids, warps)


@by_warp
def scatter(fs: Fs, batch: Batch, winners: Winners, items: int, warps: int) -> int:
    """Run `write_winners` as a kernel."""
    return write_winners(fs, batch, winners, items, warps)
