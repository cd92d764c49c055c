"""The kernels of `Array.scatter` and `Array.scatter_add`. Of the ids that name one row, the last is its *winner*.

`find_winners` enters every id in a hash table, and `scatter` then writes the rows of the ids that are still there. To
add, `sum_repeats` adds each row to its winner's sums, and `scatter_add` adds those to the array. All read the ids as
they then are, so a CUDA graph can replay them.

The table starts as zeros, and is probed linearly. A slot is 0, or one more than the index of an id. It stands for that
id's row for good, and only ever rises to a later index of the same row. At most half the slots are taken.
"""

from typing import NamedTuple

from gpufs.device.codes import Call
from gpufs.device.entry.batches import Batch, descriptor_of, id_at, locate, offset_of, piece_of, place_of, report_rows
from gpufs.device.io.row_pieces import Piece, with_shape
from gpufs.device.io.row_writes import add_to_rows, write_rows
from gpufs.device.layout import FD_MASK, REMEMBERED, Descriptor, Fs
from gpufs.device.tables.descriptors import get_file_for_warp, inode_of
from gpufs.device.tables.rows import NO_ROW, Rows, rows_of
from gpufs.device.values import NONE, Address
from gpufs.device.warp.atomics import atomic_cas_acquire, atomic_max
from gpufs.device.warp.hashing import mix
from gpufs.device.warp.lanes import ballot, first_bit, lane_id, shuffle, warp_id
from gpufs.device.warp.linkage import by_lane, by_warp, outlined_by_warp
from gpufs.device.warp.memory import load, store
from gpufs.device.warp.primitives import LANES, WORD_BYTES
from gpufs.device.warp.sums import accumulate


class Winners(NamedTuple):
    """The table. A word follows its slots, which is set if a bad id is to stop the whole scatter."""

    address: Address
    slots: int  # A power of two.


class Sums(NamedTuple):
    """For each id, room for a row of sums, which start as zeros, and then for a row."""

    address: Address
    pitch: int
    row_start: int
    kind: int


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
def _winner_of(batch: Batch, rows: Rows, winners: Winners, index: int) -> int:
    """The index of the last id that names the same row as this one. A bad id has NONE."""
    offset = offset_of(rows, id_at(batch, index))
    probe = mix(offset)
    while _is_of_other_row(batch, rows, load(_slot(winners, probe)), offset):
        probe += 1
    return load(_slot(winners, probe)) - 1


@by_warp
def _begin(fs: Fs, batch: Batch, winners: Winners, call: int) -> int:
    """The word of the array's descriptor; or a negative number if nothing is to be written."""
    word = descriptor_of(fs, batch)
    if word < 0:
        report_rows(fs, batch, call, word, 0)
    return NO_ROW if load(_refusal(winners)) else word


@outlined_by_warp
def enter_ids(fs: Fs, batch: Batch, winners: Winners, call: int, ids: int, warps: int) -> int:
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
        report_rows(fs, batch, call, offset, given)
        first += warps * LANES
    return 0


@outlined_by_warp
def write_winners(fs: Fs, batch: Batch, winners: Winners, items: int, warps: int) -> int:
    """Write this warp's share of the items."""
    if _begin(fs, batch, winners, Call.SCATTER) < 0:
        return 0
    for first in range(warp_id() * LANES, items, warps * LANES):
        rows, item = rows_of(fs, batch.array), first + lane_id()
        index = place_of(batch, item)[0]
        if item >= items or _winner_of(batch, rows, winners, index) != index:
            item = NONE
        file = get_file_for_warp(fs, batch.array & FD_MASK, Descriptor.WRITES)
        piece = piece_of(batch, rows, item)
        done = write_rows(fs, file, with_shape(piece, piece.shape if batch.parts == 1 else 0))  # A part is no row.
        report_rows(fs, batch, Call.SCATTER, done, locate(batch, rows, item)[0])
    return 0


@outlined_by_warp
def add_to_winners(fs: Fs, batch: Batch, winners: Winners, sums: Sums, ids: int, warps: int) -> int:
    """Add the rows of this warp's share of the ids to their winners' sums."""
    if _begin(fs, batch, winners, Call.SCATTER_ADD) < 0:
        return 0
    rows = rows_of(fs, batch.array)
    for first in range(warp_id() * LANES, ids, warps * LANES):
        winner = _winner_of(batch, rows, winners, first + lane_id()) if first + lane_id() < ids else NONE
        lanes = ballot(fs, winner != NONE)
        while lanes:
            lane = first_bit(lanes)
            lanes &= lanes - 1
            target = sums.address + shuffle(fs, winner, lane) * sums.pitch
            accumulate(sums.kind, target, batch.buffer + (first + lane) * rows.row_bytes, rows.row_bytes)
    return 0


@outlined_by_warp
def add_winners(fs: Fs, batch: Batch, winners: Winners, sums: Sums, ids: int, warps: int) -> int:
    """Add the sums of this warp's share of the winners to their rows."""
    word = _begin(fs, batch, winners, Call.SCATTER_ADD)
    for first in range(warp_id() * LANES, ids if word >= 0 else 0, warps * LANES):
        rows, index = rows_of(fs, batch.array), min(first + lane_id(), ids - 1)
        wins = _winner_of(batch, rows, winners, index) == first + lane_id()
        own, given = sums.address + index * sums.pitch, piece_of(batch, rows, index)
        row = Piece(own + sums.row_start, given.offset, given.length if wins else 0, given.start, given.shape)
        done = add_to_rows(fs, batch.array & FD_MASK, inode_of(word), row, own, sums.kind)
        report_rows(fs, batch, Call.SCATTER_ADD, done, id_at(batch, index))
    return 0


@by_warp
def find_winners(fs: Fs, batch: Batch, winners: Winners, call: int, ids: int, warps: int) -> int:
    """Run `enter_ids` as a kernel."""
    return enter_ids(fs, batch, winners, call, ids, warps)


@by_warp
def scatter(fs: Fs, batch: Batch, winners: Winners, items: int, warps: int) -> int:
    """Run `write_winners` as a kernel."""
    return write_winners(fs, batch, winners, items, warps)


@by_warp
def sum_repeats(fs: Fs, batch: Batch, winners: Winners, sums: Sums, ids: int, warps: int) -> int:
    """Run `add_to_winners` as a kernel."""
    return add_to_winners(fs, batch, winners, sums, ids, warps)


@by_warp
def scatter_add(fs: Fs, batch: Batch, winners: Winners, sums: Sums, ids: int, warps: int) -> int:
    """Run `add_winners` as a kernel."""
    return add_winners(fs, batch, winners, sums, ids, warps)
