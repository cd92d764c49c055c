"""What the kernels of `Array.gather` and `Array.scatter` share.

Rows may be cut into *items* of ITEM_BYTES, so that long ones spread over many warps. A warp takes up to 32 items at a
time, one a lane.
"""

import errno
from typing import NamedTuple

from gpufs.device.codes import Reason
from gpufs.device.files.report import Subject, report
from gpufs.device.io.row_pieces import Piece, row_at
from gpufs.device.layout import FD_MASK, Descriptor, Detail, Fs
from gpufs.device.tables import descriptors
from gpufs.device.tables.rows import NO_ARRAY, NO_ROW, Rows, find_array, row_offset
from gpufs.device.values import NONE, Address, Span
from gpufs.device.warp.lanes import shuffle, sync
from gpufs.device.warp.linkage import by_lane, by_warp
from gpufs.device.warp.memory import load, load_int32
from gpufs.device.warp.primitives import WORD_BYTES

ITEM_BYTES = 4096
NO_PLACE = -(errno.ERANGE | Reason.NO_PLACE)


class Batch(NamedTuple):
    """One call's work, as the host gives it."""

    array: int  # Its handle.
    ids: Address
    id_bytes: int
    parts: int  # The items of each row.
    buffer: Address
    completion: int
    bad_id_completion: int  # The same record, or REMEMBERED if the call itself is not to fail for a bad id.
    skips: int  # Whether ids that equal the next move nothing.
    skip: int


class Ids(NamedTuple):
    """An array of int32 or int64 that name some of `total` rows. An address of 0 stands for none."""

    address: Address
    id_bytes: int
    total: int


@by_warp
def descriptor_of(fs: Fs, batch: Batch) -> int:
    """The word of the array's descriptor, or an error if a graph has outlived the array or its header."""
    word = shuffle(fs, descriptors.look_up(fs, batch.array & FD_MASK, Descriptor.OPEN), 0)
    return NO_ARRAY if word < 0 else find_array(fs, batch.array)[0] or word


@by_warp
def grown(fs: Fs, batch: Batch, rows: Rows) -> Rows:
    """The rows with their number as it now is, since a graph may be replayed after an append."""
    total = descriptors.detail(fs, batch.array, Detail.ROWS)
    return Rows(rows.first, rows.row_bytes, shuffle(fs, total, 0), rows.shape)


@by_lane
def given_at(ids: Ids, index: int) -> int:
    address = ids.address + index * ids.id_bytes
    return load(address) if ids.id_bytes == WORD_BYTES else load_int32(address)


@by_lane
def number_at(ids: Ids, index: int) -> int:
    """The row that an id names, or NONE. A negative id counts from the end."""
    given = given_at(ids, index)
    row = given + ids.total if given < 0 else given
    return row if 0 <= row < ids.total else NONE


@by_lane
def ids_of(batch: Batch, rows: Rows) -> Ids:
    return Ids(batch.ids, batch.id_bytes, rows.total)


@by_lane
def id_at(batch: Batch, index: int) -> int:
    return given_at(Ids(batch.ids, batch.id_bytes, 0), index)


@by_lane
def is_skipped(batch: Batch, places: Ids, index: int) -> bool:
    """Whether an id is the batch's `skip`; or its place, if that is negative, as no row's own number is."""
    if batch.skips == 0:
        return False
    if places.address and batch.skip < 0 and given_at(places, index) == batch.skip:
        return True
    return id_at(batch, index) == batch.skip


@by_lane
def row_of(rows: Rows, given: int) -> int:
    """The row that an id names, which may not exist. A negative id counts from the end."""
    return given + rows.total if given < 0 else given


@by_lane
def offset_of(rows: Rows, given: int) -> int:
    """The offset of an id's row, or NO_ROW."""
    return row_offset(rows, row_of(rows, given))


@by_lane
def place_of(batch: Batch, item: int) -> tuple[int, int]:
    """The index of an item's id, and where the item starts in that row."""
    if batch.parts == 1:
        return item, 0
    index = item // batch.parts
    return index, (item - index * batch.parts) * ITEM_BYTES


@by_lane
def locate(batch: Batch, rows: Rows, item: int) -> tuple[int, Span]:
    """An item's id and its span, whose offset is NO_ROW for a bad id. That of NONE or a skipped id is empty."""
    if item == NONE:
        return 0, Span(0, 0, 0)
    index, start = place_of(batch, item)
    given = id_at(batch, index)
    if batch.skips and given == batch.skip:
        return given, Span(0, 0, 0)
    offset = offset_of(rows, given)
    length = rows.row_bytes if batch.parts == 1 else min(rows.row_bytes - start, ITEM_BYTES)
    return given, Span(batch.buffer + index * rows.row_bytes + start, offset if offset < 0 else offset + start, length)


@by_lane
def piece_of(batch: Batch, rows: Rows, item: int) -> Piece:
    """An item's bytes. As for `locate`, their offset is NO_ROW for a bad id."""
    given, span = locate(batch, rows, item)
    return row_at(rows, row_of(rows, given), span)


@by_warp
def report_rows(fs: Fs, batch: Batch, call: int, result: int, given: int) -> int:
    """Report each per-lane result that is an error, with the id that it is for."""
    completion = batch.bad_id_completion if result in (NO_ROW, NO_PLACE) else batch.completion
    report(fs, completion, call, result, Subject(batch.array & FD_MASK, NONE, given))
    sync(fs)
    return 0
