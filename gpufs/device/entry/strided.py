"""Gathers and scatters whose array is not simply a whole row for each id, end to end.

The user's array is a sequence of *units*, in C order, that lie along up to MOST_AXES strided axes. A *run* is the units
along the innermost. An id's *place* is its row of that array: its index, unless `out_ids` or `row_ids` give another.

The columns of a file's row are cut into *stretches*, and those into items. Where each item lies together in the user's
array and needs no conversion, its bytes move straight there. Otherwise a lane's item passes through its own small
*tile* of GPU memory, and the warp moves the units between tiles and array. Either way the row path sees plain buffers.
"""

from typing import NamedTuple

from gpufs.device.codes import Call
from gpufs.device.entry.batches import (
    NO_PLACE,
    Batch,
    Ids,
    given_at,
    id_at,
    is_skipped,
    number_at,
    offset_of,
    report_rows,
    row_of,
)
from gpufs.device.entry.winners import Winners, winner_of
from gpufs.device.io.row_pieces import Aim, Piece, only_if, row_at
from gpufs.device.io.row_reads import read_rows
from gpufs.device.layout import Fs
from gpufs.device.tables.rows import NO_ROW, Rows, require_whole
from gpufs.device.values import NONE, Address, File, Span
from gpufs.device.warp.lanes import ballot, lane_id, shuffle, sync, warp_id
from gpufs.device.warp.linkage import by_lane, by_warp
from gpufs.device.warp.memory import store_byte
from gpufs.device.warp.primitives import LANES
from gpufs.device.warp.units import convert_units, copy_units

MOST_AXES = 7


class Strided(NamedTuple):
    """How the rows lie in the user's array, which is the batch's buffer. Each launch gives the first four."""

    places: Address  # Or 0.
    winners: Address  # The table of a scatter's ids, or of a gather's places.
    first_place: int  # That of the launch's first id, if there are no `places`.
    tiles: Address

    place_bytes: int
    place_count: int
    winner_slots: int
    flags: int  # What a scatter adds to its descriptor's.

    is_whole: int  # An item is a whole row, which may be cached. Only its columns are used.
    skipped_bytes: int  # Of a row, before its columns.
    stretch_bytes: int
    stretch_items: int
    item_bytes: int

    tile_bytes: int  # Or 0 for no tiles.
    warp_tiles: int
    group_shift: int  # So many lanes, as a power of two, move one tile's units.
    file_kind: int  # A `Kind`, or NONE if units are copied as they are.
    array_kind: int
    unit_shift: int  # Of a unit's bytes in the file.
    row_units: int

    axes: int
    length_0: int = 1  # Each axis has these two, from the innermost on. A step is in bytes.
    step_0: int = 0
    length_1: int = 1
    step_1: int = 0
    length_2: int = 1
    step_2: int = 0
    length_3: int = 1
    step_3: int = 0
    length_4: int = 1
    step_4: int = 0
    length_5: int = 1
    step_5: int = 0
    length_6: int = 1
    step_6: int = 0


_FIRST_AXIS = Strided._fields.index("length_0")
assert len(Strided._fields) == _FIRST_AXIS + 2 * MOST_AXES


class Item(NamedTuple):
    """What a lane knows of its item, besides its piece."""

    error: int  # 0, NO_ROW or NO_PLACE.
    given: int  # The id, or the place if that is bad.
    unit: int  # Its first, in the user's array.
    units: int


@by_lane
def places_of(strided: Strided) -> Ids:
    return Ids(strided.places, strided.place_bytes, strided.place_count)


@by_lane
def winners_of(strided: Strided) -> Winners:
    return Winners(strided.winners, strided.winner_slots)


@by_lane
def _find_unit(strided: Strided, unit: int) -> tuple[int, int]:
    """A unit's offset in the user's array, and the units of its run from there on."""
    offset, left = 0, 0
    for axis in range(strided.axes):
        length = strided[_FIRST_AXIS + 2 * axis]
        outer = unit // length if unit >= length else 0
        offset += (unit - outer * length) * strided[_FIRST_AXIS + 2 * axis + 1]
        left, unit = left if axis else (outer + 1) * length - unit, outer
    return offset, left


@by_lane
def locate(batch: Batch, rows: Rows, strided: Strided, item: int) -> tuple[Item, Piece]:
    """Find an item. Its piece is empty for NONE, a skipped id or a bad place. That of a bad id has no offset."""
    index = item // batch.parts
    if item == NONE or is_skipped(batch, places_of(strided), index):
        return Item(0, 0, 0, 0), Piece(0, 0, 0, 0, 0)
    place = number_at(places_of(strided), index) if strided.places else strided.first_place + index
    if place == NONE:
        return Item(NO_PLACE, given_at(places_of(strided), index), 0, 0), Piece(0, 0, 0, 0, 0)
    part, given = item - index * batch.parts, id_at(batch, index)
    stretch = part // strided.stretch_items
    within = (part - stretch * strided.stretch_items) * strided.item_bytes
    start, length = stretch * strided.stretch_bytes + within, min(strided.item_bytes, strided.stretch_bytes - within)
    unit, offset = place * strided.row_units + (start >> strided.unit_shift), offset_of(rows, given)
    found = Item(min(offset, 0), given, unit, length >> strided.unit_shift)
    if strided.tile_bytes:
        buffer = strided.tiles + (warp_id() * strided.warp_tiles + lane_id()) * strided.tile_bytes
    else:
        buffer = batch.buffer + _find_unit(strided, unit)[0]
    if strided.is_whole:
        return found, row_at(rows, row_of(rows, given), Span(buffer, offset, rows.row_bytes))
    offset += strided.skipped_bytes + start
    return found, Piece(buffer, offset, length, offset, 0)


@by_lane
def _move_share(strided: Strided, array: Address, tile: Address, unit: int, units: int, to_array: bool) -> None:
    """Move this lane's share of a tile's units, a run at a time."""
    shift, unit_bytes = strided.group_shift, 1 << strided.unit_shift
    place = lane_id() & ((1 << shift) - 1)
    array_step, tile_step = strided.step_0 << shift, unit_bytes << shift
    while units > 0:
        offset, run = _find_unit(strided, unit)
        run = min(run, units)
        in_array, in_tile = array + offset + place * strided.step_0, tile + place * unit_bytes
        count = (run - place + (1 << shift) - 1) >> shift
        if not to_array:
            copy_units(in_tile, tile_step, in_array, array_step, count, unit_bytes)
        elif strided.file_kind == NONE:
            copy_units(in_array, array_step, in_tile, tile_step, count, unit_bytes)
        else:
            convert_units(in_array, array_step, in_tile, tile_step, count, strided.array_kind, strided.file_kind)
        tile, unit, units = tile + run * unit_bytes, unit + run, units - run


@by_warp
def move_tiles(fs: Fs, batch: Batch, strided: Strided, found: Item, piece: Piece, to_array: bool) -> None:
    """Move the units of each per-lane piece that is not empty, if it is in a tile."""
    if strided.tile_bytes == 0:
        return
    sync(fs)
    tile, units = piece.buffer + (strided.skipped_bytes if strided.is_whole else 0), found.units if piece.length else 0
    lanes, first = ballot(fs, units), 0
    while lanes >> first:
        giver = first + (lane_id() >> strided.group_shift)
        its_tile, its_unit = shuffle(fs, tile, giver), shuffle(fs, found.unit, giver)
        _move_share(strided, batch.buffer, its_tile, its_unit, shuffle(fs, units, giver), to_array)
        sync(fs)
        first += LANES >> strided.group_shift


@by_warp
def read_items(fs: Fs, batch: Batch, rows: Rows, strided: Strided, file: File, item: int, aim: int) -> bool:
    """Read each per-lane item, unless NONE, and return whether it is done. A row that does not exist reads as zeros.

    With `Aim.CACHED`, one that is bad or not cached is left for later. Otherwise its error is reported.
    """
    found, piece = locate(batch, rows, strided, item)
    if strided.places and piece.length:
        index = item // batch.parts
        piece = only_if(piece, winner_of(winners_of(strided), places_of(strided), index) == index)
    wanted = only_if(piece, found.error == 0)
    sync(fs)
    done = require_whole(read_rows(fs, file, wanted, aim), wanted.length)
    is_zeroed = found.error == NO_ROW and aim & Aim.CACHED == 0
    for at in range(piece.length if is_zeroed else 0):
        store_byte(piece.buffer + at, 0)
    error = found.error or min(done, 0)
    move_tiles(fs, batch, strided, found, only_if(piece, error == 0 or is_zeroed), True)
    if aim & Aim.CACHED == 0 and ballot(fs, error):
        report_rows(fs, batch, Call.GATHER, error, found.given)
    return error == 0
