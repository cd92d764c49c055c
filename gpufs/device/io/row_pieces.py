"""The steps of a call through the row cache, for a *piece* a lane: a row, or as much of a long one as a cell holds.

A lane whose piece is empty only helps its team.
"""

from enum import IntEnum
from typing import NamedTuple

from gpufs.device.io import direct
from gpufs.device.io.pieces import with_length
from gpufs.device.io.row_flush import clean_frames, write_back_cells
from gpufs.device.layout import WAYS, Cell, Counter, Descriptor, Frame, Fs, Shape
from gpufs.device.sources import miss
from gpufs.device.tables import cache, cells, inodes
from gpufs.device.tables.cells import Filler
from gpufs.device.tables.descriptors import inode_of, writes_cells
from gpufs.device.tables.row_frames import Column, cell_bytes_of, column_of, frame_in, tag_in
from gpufs.device.tables.rows import Rows
from gpufs.device.values import CONTENDED, NO_FILE, NONE, PENDING, File, Span
from gpufs.device.warp.copy import copy_out_apart, copy_rows
from gpufs.device.warp.lanes import ballot, count_bits, sync
from gpufs.device.warp.linkage import by_lane, by_team, outlined_by_team
from gpufs.device.warp.memory import fence, store_byte
from gpufs.device.warp.team import count, leads, release_fence

_QUICK_TRIES = 32  # At a claim. A lane that goes without one waits for its team's request, and then sends another.
_PATIENCE = 16  # The tries after which a call is LATE.


class Aim(IntEnum):
    """What a call is to do. These are flags."""

    READ = 0
    MISSED = 1  # The row was not cached a moment ago.
    CACHED = 2  # Fetch nothing.
    AHEAD = 4  # Copy nothing: this is a prefetch.
    LATE = 8  # Pass the cache by, rather than contend for a frame again. Two lanes could take turns at it for ever.
    WRITE = 16


class Doubt(IntEnum):
    """Why the cells of an array, or the host's file, may not have its rows as they now are."""

    PAGES = 1  # The file has dirty pages.
    OTHER_GRID = 2  # It may have dirty cells, and those are not the array's.


class Piece(NamedTuple):
    buffer: int
    offset: int
    length: int
    start: int  # The offset of the bytes that its cell holds. Short rows share one.
    shape: int  # Of its array.


@by_lane
def row_at(rows: Rows, row: int, span: Span) -> Piece:
    """The piece that is this row, whole. The last cell of short rows overlaps the one before, so that it is full."""
    group = 1 << ((rows.shape >> Shape.GROUP_SHIFT) & Shape.GROUP_MASK)
    start = span.offset - (row - min(row & -group, rows.total - group)) * rows.row_bytes
    return Piece(span.buffer, span.offset, span.length, start, rows.shape)


@by_lane
def only_if(piece: Piece, wanted: bool) -> Piece:
    return Piece(piece.buffer, piece.offset, piece.length if wanted else 0, piece.start, piece.shape)


@by_lane
def with_shape(piece: Piece, shape: int) -> Piece:
    return Piece(piece.buffer, piece.offset, piece.length, piece.start, shape)


@by_lane
def span_of(piece: Piece) -> Span:
    return Span(piece.buffer, piece.offset, piece.length)


@by_lane
def column_for(fs: Fs, file: File, piece: Piece) -> Column:
    return column_of(fs, inode_of(file.word), piece.start, piece.shape)


@by_lane
def aim_at(aim: int, tries: int) -> int:
    return aim | (Aim.LATE + 0 if tries > _PATIENCE else 0)


@by_lane
def grid_of(row: Piece) -> int:
    """A word for the size and the placing of an array's rows; or NONE unless each is a cell."""
    is_cell = row.length != 0 and row.length == cell_bytes_of(row.shape)
    return row.length << Shape.COUNT_SHIFT | row.offset % row.length if is_cell else NONE


@by_lane
def doubt_of(fs: Fs, file: File, row: Piece) -> int:
    """The `Doubt` of a row's array, or 0. With none, the cells that pages have outdated are visibly gone."""
    if file.word < 0 or row.length == 0:
        return 0
    if writes_cells(file) and not inodes.has_grid(fs, inode_of(file.word), file.epoch, grid_of(row)):
        return Doubt.OTHER_GRID + 0
    return Doubt.PAGES + 0 if inodes.has_dirty_pages(fs, inode_of(file.word)) else 0


@by_lane
def has_page_with(fs: Fs, file: File, piece: Piece, bits: int) -> bool:
    """Whether a piece's cell overlaps a page whose frame has any of these bits."""
    inode, last = inode_of(file.word), (piece.start + cell_bytes_of(piece.shape) - 1) >> fs.page_shift
    for page in range(piece.start >> fs.page_shift, last + 1):
        frame = cache.find(fs, cache.set_of(fs, inode, page), cache.key_of(inode, page))
        if frame != NONE and cache.state_of(fs, frame) & bits:
            return True
    return False


@by_lane
def is_dirty(fs: Fs, file: File, piece: Piece) -> bool:
    """Whether a piece's cell overlaps a dirty page. If not, the cells that pages have outdated are visibly gone."""
    overlaps = has_page_with(fs, file, piece, Frame.DIRTY + 0)
    fence()
    return overlaps


@by_lane
def prefetch_index(fs: Fs, file: File, piece: Piece) -> None:
    """Get ready to claim a cell for a piece, if it may have one."""
    if piece.length and piece.shape:
        cells.prefetch_for_claim(fs, column_for(fs, file, piece), piece.shape)


@by_team
def count_rows(fs: Fs, counter: int, counts: bool) -> None:
    """Add the lanes that say so to a statistic."""
    lanes = ballot(fs, counts)
    if lanes and leads(fs):
        count(fs, counter, count_bits(lanes))


@by_team
def count_fetched(fs: Fs, file: File, aim: int, counts: bool) -> None:
    """Count rows that are about to be fetched. As with pages, only one that the server is asked for is a miss."""
    if aim & Aim.AHEAD:
        count_rows(fs, Counter.READ_AHEAD, counts)
    else:
        count_rows(fs, Counter.MISSES, counts and file.word & Descriptor.PINNED == 0)


def hit_pieces(fs: Fs, file: File, piece: Piece, aim: int) -> int:
    """Copy each piece that has a cell. Return that cell's serial; or NONE, with any bytes in the buffer."""
    column = column_for(fs, file, piece)
    way, word = cells.find(fs, column, file.epoch) if piece.length else (NONE, 0)
    if ballot(fs, way != NONE) == 0:
        return NONE
    if aim & Aim.AHEAD == 0:
        sync(fs)
        source = cells.address_of(fs, column, way) + piece.offset - piece.start
        copy_rows(fs, piece.buffer, source, 0 if way == NONE else piece.length)
    release_fence(fs)
    is_hit = way != NONE and cells.confirm(fs, column, way, word, aim & Aim.AHEAD != 0)
    return cells.serial_of(word) if is_hit else NONE


@outlined_by_team
def evict_for_claim(fs: Fs, column: Column, filler: Filler, claimed: int) -> int:
    """Do the write-back that each per-lane result of `cells.claim` asks for, if any. Return what the result then is."""
    way, has_cell = claimed & (WAYS - 1), cells.CLEAN_CELL <= claimed < cells.CLEAN_FRAME
    frame, tag = frame_in(column, way), tag_in(column, way)
    error = write_back_cells(fs, frame if has_cell else NONE, tag) if ballot(fs, has_cell) else 0
    if has_cell and error:
        cells.let_go(fs, frame, tag)
    elif has_cell:
        cells.take_over(column, way, filler)
    if ballot(fs, claimed >= cells.CLEAN_FRAME):
        clean_frames(fs, frame if claimed >= cells.CLEAN_FRAME else NONE)
    if has_cell:
        return NONE if error else way
    return CONTENDED if claimed >= cells.CLEAN_FRAME else claimed


def claim_pieces(fs: Fs, file: File, piece: Piece, aim: int, serial: int, refills: int) -> int:
    """Claim a cell for each piece. Return its way; NONE if it is to pass the cache by; or PENDING, as `cells.claim`."""
    column = column_for(fs, file, piece)
    address, sighting = cells.sighting_of(fs, column, piece.shape) if piece.length else (0, 0)
    standing = cells.uses_earned(sighting) | (Cell.AHEAD + 0 if aim & Aim.AHEAD else 0)
    standing |= Cell.DIRTY + 0 if aim & Aim.WRITE else 0
    filler = Filler(file.epoch, serial, standing, piece.shape >> Shape.OWNER_SHIFT)
    way, tries = CONTENDED if piece.length else NONE, 0
    while ballot(fs, way == CONTENDED and tries < _QUICK_TRIES):
        if way == CONTENDED:
            way = cells.claim(fs, column, filler, refills != 0)
        tries += 1
    if ballot(fs, way >= WAYS):
        way = evict_for_claim(fs, column, filler, way)
    if way == CONTENDED:
        way = NONE if aim & Aim.LATE else PENDING
    if piece.length and way != PENDING:
        store_byte(address, sighting)
    return way


@outlined_by_team
def fetch_any_pieces(fs: Fs, file: File, piece: Piece, aim: int, way: int) -> int:
    """`fetch_pieces` for any sizes and sources. A piece that has a cell is read into that, and copied from there."""
    cell, wanted = cells.address_of(fs, column_for(fs, file, piece), way), 0 if aim & Aim.AHEAD else piece.length
    span = with_length(span_of(piece), wanted) if way == NONE else Span(cell, piece.start, cell_bytes_of(piece.shape))
    file = miss.with_current_pin(fs, file, span.offset + span.length) if span.length else NO_FILE
    moved = miss.read_in_place(fs, file, span)
    if ballot(fs, span.length - moved):
        moved += direct.read_direct(fs, file, with_length(span, span.length - moved))
    skipped = piece.offset - piece.start
    copied = wanted if way != NONE and moved >= skipped + wanted else 0
    if ballot(fs, copied):
        sync(fs)
        copy_out_apart(fs, piece.buffer, cell + skipped, copied)
    release_fence(fs)
    return moved


def fetch_pieces(fs: Fs, file: File, piece: Piece, aim: int, way: int) -> int:
    """Bring each piece from its file's source, to its cell too unless `way` is NONE. Return an error or a count.

    That is the count of the cell's bytes, if it has one. The caller must then `release_piece`.
    """
    cell, moved = cells.address_of(fs, column_for(fs, file, piece), way) if way != NONE else 0, PENDING
    span = Span(0, piece.offset, piece.length if cell else 0) if aim & Aim.AHEAD else span_of(piece)
    if cell and file.word & Descriptor.PINNED:
        fence()  # No request releases the key. Whoever outdates the pin must see that, or this lane see the change.
    if ballot(fs, cell != 0 and piece.length != cell_bytes_of(piece.shape)) == 0:
        moved = direct.try_read_alike(fs, file, span, cell)
    return fetch_any_pieces(fs, file, piece, aim, way) if moved == PENDING else moved


# A call saves and restores some thirty registers, which a gather's few blocks have no time for.
hit_inline, claim_inline, fetch_inline = by_team(hit_pieces), by_team(claim_pieces), by_team(fetch_pieces)
hit_pieces = outlined_by_team(hit_pieces)
claim_pieces = outlined_by_team(claim_pieces)
fetch_pieces = outlined_by_team(fetch_pieces)


@by_lane
def count_of(piece: Piece, way: int, moved: int) -> int:
    """A piece's own count or error, by what `fetch_pieces` returned."""
    return moved if moved < 0 or way == NONE else max(0, min(moved - (piece.offset - piece.start), piece.length))


@by_lane
def release_piece(fs: Fs, file: File, piece: Piece, way: int, serial: int, moved: int) -> None:
    if way != NONE:
        cells.release(fs, column_for(fs, file, piece), way, serial, moved == cell_bytes_of(piece.shape))
