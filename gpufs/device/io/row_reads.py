"""Reading an array's rows, a row a lane.

A row comes from the row cache, unless its array has none or it overlaps a dirty page. Then it is read as any range is.

A row is whole: all its bytes come from one fetch. One that is longer than a cell has a cell for each piece, with
serials that follow one another, and hits only if they all do. Its first cell stays BUSY while the others are filled.

No team waits for another while it has a BUSY cell.
"""

from gpufs.device.io import row_pieces
from gpufs.device.io.pieces import with_length, work_of
from gpufs.device.io.ranges import read_ranges
from gpufs.device.io.read import read_if_cached
from gpufs.device.io.row_pieces import (
    Aim,
    Piece,
    claim_pieces,
    count_fetched,
    count_of,
    count_rows,
    fetch_pieces,
    hit_pieces,
    only_if,
    release_piece,
    span_of,
)
from gpufs.device.layout import Counter, Fs
from gpufs.device.rpc.wait import LONGEST_PAUSE_NS, back_off
from gpufs.device.tables.cells import SERIAL_MASK, take_serials
from gpufs.device.tables.row_frames import cell_bytes_of
from gpufs.device.values import NO_FILE, NONE, PENDING, File, Span
from gpufs.device.warp.lanes import ballot, first_bit, lane_id, shuffle, sync
from gpufs.device.warp.linkage import by_lane, by_team, outlined_by_team
from gpufs.device.warp.memory import is_local
from gpufs.device.warp.team import leader, leads, place, width, with_team

_IN_PAGES = PENDING - 1  # In place of a long row's count.


@by_team
def _read_short(fs: Fs, file: File, row: Piece, aim: int) -> int:
    """Read each per-lane row that fits a cell. Return its count or error."""
    done = since_ns = 0
    is_left, looks = row.length != 0, aim & Aim.MISSED == 0
    while since_ns >= 0:
        if looks:
            is_hit = hit_pieces(fs, file, only_if(row, is_left), aim) != NONE
            count_rows(fs, Counter.HITS, is_hit and aim & Aim.AHEAD == 0)
            done, is_left = row.length if is_hit else done, is_left and not is_hit
        if aim & Aim.CACHED or ballot(fs, is_left) == 0:
            return done
        serial = take_serials(fs, 1)
        way = claim_pieces(fs, file, only_if(row, is_left), aim, serial, 0)
        fetches = is_left and way != PENDING and (way != NONE or aim & Aim.AHEAD == 0)
        is_left, way, looks = way == PENDING, max(way, NONE), True
        if ballot(fs, fetches):
            count_fetched(fs, file, aim, fetches)
            count_rows(fs, Counter.BYPASSES, fetches and way == NONE)
            moved = fetch_pieces(fs, file, only_if(row, fetches), aim, way)
            release_piece(fs, file, row, way, serial, moved)
            done = count_of(row, way, moved) if fetches else done
        elif ballot(fs, is_left):
            since_ns = back_off(fs, since_ns, LONGEST_PAUSE_NS)
        if ballot(fs, is_left) == 0:
            return done
    return since_ns if is_left else done


@by_lane
def _piece_at(row: Piece, index: int, pieces: int) -> Piece:
    """A piece of a long row, which is empty past the last. That one overlaps the one before, so that it is full."""
    cell_bytes = cell_bytes_of(row.shape)
    skipped = min(index * cell_bytes, row.length - cell_bytes)
    offset = row.offset + skipped
    return Piece(row.buffer + skipped, offset, cell_bytes if index < pieces else 0, offset, row.shape)


@by_team
def _is_any_dirty(fs: Fs, file: File, row: Piece, pieces: int) -> bool:
    is_dirty, index = False, place(fs) if row_pieces.may_be_dirty(fs, file) else pieces
    while index < pieces and not is_dirty:
        is_dirty, index = row_pieces.is_dirty(fs, file, _piece_at(row, index, pieces)), index + width(fs)
    sync(fs)
    return ballot(fs, is_dirty) != 0


@by_team
def _hit_long(fs: Fs, file: File, row: Piece, pieces: int, aim: int) -> bool:
    first = first_serial = 0
    while first < pieces:
        index = first + place(fs)
        serial = hit_pieces(fs, file, _piece_at(row, index, pieces), aim)
        first_serial = first_serial if first else shuffle(fs, serial, leader(fs))
        if ballot(fs, (index < pieces and serial != (first_serial + index) & SERIAL_MASK) or first_serial == NONE):
            return False
        first += width(fs)
    return True


@by_team
def _fetch_long(fs: Fs, file: File, row: Piece, pieces: int, aim: int, serial: int, first_way: int) -> int:
    """Fetch every piece of a row. If the first has a cell, whose way the leader gives, so may the others."""
    is_cached, done, first = ballot(fs, first_way != NONE) != 0, row.length, 0
    while first < pieces and done == row.length:
        index = first + place(fs)
        piece = _piece_at(row, index, pieces)
        way = max(claim_pieces(fs, file, only_if(piece, is_cached and index != 0), aim, serial + index, 1), NONE)
        moved = fetch_pieces(fs, file, piece, aim, way if index else first_way)
        release_piece(fs, file, piece, way, serial + index, moved)
        failed = ballot(fs, moved != piece.length and (aim & Aim.AHEAD == 0 or moved != 0 or index == 0))
        done = min(shuffle(fs, moved, first_bit(failed)), 0) if failed else done
        first += width(fs)
    release_piece(fs, file, _piece_at(row, 0, pieces), first_way, serial, cell_bytes_of(row.shape) if done > 0 else 0)
    return done


@outlined_by_team
def read_long_row(fs: Fs, file: File, row: Piece, aim: int) -> int:
    """Read one row of several pieces together. Return its count, an error or _IN_PAGES."""
    pieces = (row.length - 1) // cell_bytes_of(row.shape) + 1
    if _is_any_dirty(fs, file, row, pieces):
        return _IN_PAGES
    since_ns = 0
    while since_ns >= 0:
        if _hit_long(fs, file, row, pieces, aim):
            count_rows(fs, Counter.HITS, leads(fs) and aim & Aim.AHEAD == 0)
            return row.length
        if aim & Aim.CACHED:
            return 0
        serial = take_serials(fs, pieces)
        way = claim_pieces(fs, file, only_if(_piece_at(row, 0, pieces), leads(fs)), aim, serial, 1)
        if ballot(fs, way == PENDING) == 0:
            if aim & Aim.AHEAD and ballot(fs, way != NONE) == 0:
                return 0
            count_fetched(fs, file, aim, leads(fs))
            count_rows(fs, Counter.BYPASSES, leads(fs) and way == NONE)
            return _fetch_long(fs, file, row, pieces, aim, serial, way)
        since_ns = back_off(fs, since_ns, LONGEST_PAUSE_NS)
    return since_ns


@by_team
def _read_long(fs: Fs, file: File, row: Piece, aim: int) -> int:
    """Read the per-lane long rows in turn. A lane whose buffer is local has to read its own alone."""
    lanes, done = ballot(fs, row.length), 0
    while lanes:
        lane = first_bit(lanes)
        lanes &= lanes - 1
        its_file, (buffer, offset, length) = work_of(fs, lane, file, span_of(row))
        its_row = Piece(buffer, offset, length, offset, shuffle(fs, row.shape, lane))
        team = 1 << lane if shuffle(fs, is_local(row.buffer), lane) else fs.team
        result = read_long_row(with_team(fs, team), its_file, its_row, aim) if team >> lane_id() & 1 else 0
        sync(fs)
        done = result if lane == lane_id() else done
    return done


@outlined_by_team
def read_rows(fs: Fs, file: File, row: Piece, aim: int) -> int:
    """Read each per-lane row, which may be empty. Return its count or error, or its file's error.

    With `Aim.CACHED`, a count that is short says nothing of the buffer. With `Aim.AHEAD` it says nothing at all.
    """
    error = min(file.word, 0)
    if error or row.length == 0:
        file, row = NO_FILE, Piece(0, 0, 0, 0, 0)
    is_long = row.length > cell_bytes_of(row.shape)
    by_cell = row.shape != 0 and row.start + max(row.length, cell_bytes_of(row.shape)) <= file.size
    if by_cell and not is_long and row_pieces.may_be_dirty(fs, file):
        by_cell = not row_pieces.is_dirty(fs, file, row)
    done = _read_short(fs, file, only_if(row, by_cell and not is_long), aim)
    if ballot(fs, by_cell and is_long):
        done += _read_long(fs, file, only_if(row, by_cell and is_long), aim)
    span = with_length(span_of(row), row.length if done == _IN_PAGES or not by_cell else 0)
    done = 0 if span.length else done
    if aim & Aim.AHEAD == 0 and ballot(fs, span.length):
        done += _read_pages(fs, file, span, aim)
    return error + done


@by_team
def _read_pages(fs: Fs, file: File, span: Span, aim: int) -> int:
    if aim & Aim.CACHED:
        return read_if_cached(fs, file, with_length(span, span.length if span.offset + span.length <= file.size else 0))
    return read_ranges(fs, file, span)
