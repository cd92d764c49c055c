"""The kernels of `Array.scatter` and `Array.scatter_add`.

`find_winners` enters every id in a table of `winners`, and `scatter` or `scatter_strided` then writes the rows of those
that won. To add, `sum_repeats` adds each row to its winner's sums, and `scatter_add` adds those to the array. All read
the ids as they then are, so a CUDA graph can replay them.

A gather with `out_ids` runs `find_winners` too, on those.
"""

from typing import NamedTuple

from gpufs.device.codes import Call
from gpufs.device.entry import strided
from gpufs.device.entry.batches import (
    NO_PLACE,
    Batch,
    Ids,
    descriptor_of,
    given_at,
    id_at,
    ids_of,
    is_skipped,
    locate,
    number_at,
    piece_of,
    place_of,
    report_rows,
)
from gpufs.device.entry.strided import Strided
from gpufs.device.entry.winners import Winners, enter, refusal_of, winner_of
from gpufs.device.io.row_pieces import Piece, with_shape
from gpufs.device.io.row_writes import add_to_rows, write_rows
from gpufs.device.layout import FD_MASK, REMEMBERED, WHOLE_WARP, Descriptor, Fs
from gpufs.device.tables.descriptors import get_file_for_warp, inode_of
from gpufs.device.tables.rows import NO_ROW, Rows, require_whole, rows_of
from gpufs.device.values import NONE, Address, File
from gpufs.device.warp.lanes import ballot, first_bit, lane_id, shuffle, warp_id
from gpufs.device.warp.linkage import by_lane, by_warp, outlined_by_warp
from gpufs.device.warp.memory import load, store
from gpufs.device.warp.primitives import LANES
from gpufs.device.warp.sums import accumulate
from gpufs.device.warp.team import with_team


class Sums(NamedTuple):
    """For each id, room for a row of sums, which start as zeros, and then for a row."""

    address: Address
    pitch: int
    row_start: int
    kind: int


@by_lane
def _winner_of(batch: Batch, rows: Rows, winners: Winners, index: int) -> int:
    return winner_of(winners, ids_of(batch, rows), index)


@by_warp
def _begin(fs: Fs, batch: Batch, winners: Winners, call: int) -> int:
    """The word of the array's descriptor; or a negative number if nothing is to be written."""
    word = descriptor_of(fs, batch)
    if word < 0:
        report_rows(fs, batch, call, word, 0)
    return NO_ROW if load(refusal_of(winners)) else word


@outlined_by_warp
def enter_ids(fs: Fs, batch: Batch, places: Ids, winners: Winners, call: int, count: int, warps: int) -> int:
    """Enter this warp's share of a gather's places; or of a scatter's ids, and report those that are bad."""
    if descriptor_of(fs, batch) < 0:
        return 0
    ids = ids_of(batch, rows_of(fs, batch.array))
    for first in range(warp_id() * LANES, count, warps * LANES):
        index, error, given = first + lane_id(), 0, 0
        if index < count and not is_skipped(batch, places, index):
            if places.address and number_at(places, index) == NONE:
                error, given = NO_PLACE, given_at(places, index)
            elif call != Call.GATHER and number_at(ids, index) == NONE:
                error, given = NO_ROW, given_at(ids, index)
            else:
                enter(winners, places if call == Call.GATHER else ids, index)
        if error and batch.bad_id_completion != REMEMBERED:
            store(refusal_of(winners), 1)
        report_rows(fs, batch, call, 0 if call == Call.GATHER else error, given)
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
def scatter_strided(fs: Fs, batch: Batch, source: Strided, items: int, warps: int) -> int:
    """The kernel that writes this warp's share of a strided array's items."""
    fs, winners, share = with_team(fs, WHOLE_WARP), strided.winners_of(source), source.warp_tiles
    if _begin(fs, batch, winners, Call.SCATTER) < 0:
        return 0
    for first in range(warp_id() * share, items, warps * share):
        rows, item = rows_of(fs, batch.array), first + lane_id()
        index = item // batch.parts
        if item >= min(first + share, items) or _winner_of(batch, rows, winners, index) != index:
            item = NONE
        found, piece = strided.locate(batch, rows, source, item)
        strided.move_tiles(fs, batch, source, found, piece, False)
        word, size, epoch = get_file_for_warp(fs, batch.array & FD_MASK, Descriptor.WRITES)
        done = write_rows(fs, File(word if word < 0 else word | source.flags, size, epoch), piece)
        report_rows(fs, batch, Call.SCATTER, require_whole(done, piece.length), found.given)
    return 0


@by_warp
def find_winners(fs: Fs, batch: Batch, places: Ids, winners: Winners, call: int, count: int, warps: int) -> int:
    """Run `enter_ids` as a kernel."""
    return enter_ids(fs, batch, places, winners, call, count, warps)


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
