"""Reading an array's rows, a row a lane.

A row comes from the row cache, unless its array has none, it overlaps a dirty page, or another array's rows may be
dirty in cells. Then it is read as any range is.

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
    Doubt,
    Piece,
    aim_at,
    claim_inline,
    claim_pieces,
    count_fetched,
    count_of,
    count_rows,
    doubt_of,
    fetch_inline,
    fetch_pieces,
    hit_inline,
    hit_pieces,
    only_if,
    release_piece,
    span_of,
    with_shape,
)
from gpufs.device.layout import Counter, Descriptor, Fs
from gpufs.device.rpc.wait import LONGEST_PAUSE_NS, back_off
from gpufs.device.tables import inodes
from gpufs.device.tables.cells import SERIAL_MASK, take_serials
from gpufs.device.tables.descriptors import inode_of
from gpufs.device.tables.row_frames import cell_bytes_of
from gpufs.device.values import IN_PAGES, NO_FILE, NONE, PENDING, File, Span
from gpufs.device.warp.lanes import ballot, first_bit, lane_id, shuffle, sync
from gpufs.device.warp.linkage import by_lane, by_team, outlined_by_team
from gpufs.device.warp.memory import is_local
from gpufs.device.warp.team import leader, leads, place, width, with_team

_PIECE_TRIES = 4


@by_lane
def is_plain_row(fs: Fs, file: File, row: Piece, doubt: int) -> bool:
    """Whether `try_hits` and `try_fetch` can read a row: it is in its file, fits any cell, and is in no doubt."""
    cell_bytes = cell_bytes_of(row.shape) if row.shape else row.length
    if min(file.word, row.offset) < 0 or not 0 < row.length <= cell_bytes or row.start > file.size - cell_bytes:
        return False
    return doubt == 0 or (doubt == Doubt.PAGES and row.shape != 0 and not row_pieces.is_dirty(fs, file, row))


@by_team
def try_hits(fs: Fs, file: File, row: Piece, aim: int, inline: bool) -> bool:
    """Read each per-lane plain row if it is cached, and return whether it was."""
    row = only_if(row, row.shape != 0)
    is_hit = (hit_inline(fs, file, row, aim) if inline else hit_pieces(fs, file, row, aim)) != NONE
    count_rows(fs, Counter.HITS, is_hit and aim & Aim.AHEAD == 0)
    return is_hit


@by_team
def try_fetch(fs: Fs, file: File, row: Piece, aim: int, inline: bool) -> int:
    """Fetch each per-lane plain row, and cache it if it can. Return its count, an error, or PENDING if another has.

    The team's writes to a buffer whose row was fetched have passed a `release_fence`.
    """
    way, serial, cached = NONE, 0, only_if(row, row.shape != 0)
    if ballot(fs, cached.length):
        serial = take_serials(fs, 1)
        way = (
            claim_inline(fs, file, cached, aim, serial, 0) if inline else claim_pieces(fs, file, cached, aim, serial, 0)
        )
    done = PENDING if way == PENDING else 0
    row, way = only_if(row, way >= 0 or (way == NONE and aim & Aim.AHEAD == 0)), max(way, NONE)
    if ballot(fs, row.length) == 0:
        return done
    count_fetched(fs, file, aim, row.length != 0 and row.shape != 0)
    count_rows(fs, Counter.BYPASSES, row.length != 0 and row.shape != 0 and way == NONE)
    moved = fetch_inline(fs, file, row, aim, way) if inline else fetch_pieces(fs, file, row, aim, way)
    release_piece(fs, file, row, way, serial, moved)
    return count_of(row, way, moved) if row.length else done


@by_team
def _read_plain(fs: Fs, file: File, row: Piece, aim: int) -> int:
    """Read each per-lane plain row. Return its count or error."""
    done, since_ns, tries = PENDING if row.length else 0, 0, 0
    while since_ns >= 0:
        before = ballot(fs, done == PENDING)
        looks = before != 0 and (tries != 0 or aim & Aim.MISSED == 0)
        if looks and try_hits(fs, file, only_if(row, done == PENDING), aim, False):
            done = row.length
        if aim & Aim.CACHED or ballot(fs, done == PENDING) == 0:
            return max(done, 0) if aim & Aim.CACHED else done
        fetched = try_fetch(fs, file, only_if(row, done == PENDING), aim_at(aim, tries), False)
        done, tries = fetched if done == PENDING else done, tries + 1
        if ballot(fs, done == PENDING) == before:
            since_ns = back_off(fs, since_ns, LONGEST_PAUSE_NS)
    return since_ns if done == PENDING else done


@by_lane
def _piece_at(row: Piece, index: int, pieces: int) -> Piece:
    """A piece of a long row, which is empty past the last. That one overlaps the one before, so that it is full."""
    cell_bytes = cell_bytes_of(row.shape)
    skipped = min(index * cell_bytes, row.length - cell_bytes)
    offset = row.offset + skipped
    return Piece(row.buffer + skipped, offset, cell_bytes if index < pieces else 0, offset, row.shape)


@by_team
def _is_any_dirty(fs: Fs, file: File, row: Piece, pieces: int) -> bool:
    is_dirty, index = False, place(fs) if inodes.has_dirty_pages(fs, inode_of(file.word)) else pieces
    while index < pieces and not is_dirty:
        is_dirty, index = row_pieces.is_dirty(fs, file, _piece_at(row, index, pieces)), index + width(fs)
    sync(fs)
    return ballot(fs, is_dirty) != 0


@by_team
def _hit_long(fs: Fs, file: File, row: Piece, pieces: int, aim: int) -> tuple[bool, bool]:
    """Read a row if it is cached. Return whether it was, and whether its first piece was."""
    first = first_serial = 0
    while first < pieces:
        index = first + place(fs)
        serial = hit_pieces(fs, file, _piece_at(row, index, pieces), aim)
        first_serial = first_serial if first else shuffle(fs, serial, leader(fs))
        if ballot(fs, (index < pieces and serial != (first_serial + index) & SERIAL_MASK) or first_serial == NONE):
            return False, first_serial != NONE
        first += width(fs)
    return True, True


@by_team
def _claim_later_pieces(fs: Fs, file: File, piece: Piece, aim: int, serial: int) -> int:
    """Claim a cell for each piece, or give NONE. The team has BUSY cells, so it soon stops trying."""
    way, since_ns, tries = PENDING, 0, 0
    while since_ns >= 0:
        claimed = claim_pieces(fs, file, only_if(piece, way == PENDING), aim, serial, 1)
        way, tries = claimed if way == PENDING else way, tries + 1
        if tries == _PIECE_TRIES or ballot(fs, way == PENDING) == 0:
            break
        since_ns = back_off(fs, since_ns, LONGEST_PAUSE_NS)
    return max(way, NONE)


@by_team
def _fetch_long(fs: Fs, file: File, row: Piece, pieces: int, aim: int, serial: int, first_way: int) -> int:
    """Fetch every piece of a row. If the first has a cell, whose way the leader gives, so may the others."""
    is_cached, done, first = ballot(fs, first_way != NONE) != 0, row.length, 0
    while first < pieces and done == row.length:
        index = first + place(fs)
        piece = _piece_at(row, index, pieces)
        way = _claim_later_pieces(fs, file, only_if(piece, is_cached and index != 0), aim, serial + index)
        moved = fetch_pieces(fs, file, piece, aim, way if index else first_way)
        release_piece(fs, file, piece, way, serial + index, moved)
        was_asked = piece.length != 0 and (aim & Aim.AHEAD == 0 or way != NONE or index == 0)
        failed = ballot(fs, was_asked and moved != piece.length)
        done = min(shuffle(fs, moved, first_bit(failed)), 0) if failed else done
        first += width(fs)
    release_piece(fs, file, _piece_at(row, 0, pieces), first_way, serial, cell_bytes_of(row.shape) if done > 0 else 0)
    return done


@outlined_by_team
def read_long_row(fs: Fs, file: File, row: Piece, aim: int) -> int:
    """Read one row of several pieces together. Return its count, an error or IN_PAGES."""
    pieces = (row.length - 1) // cell_bytes_of(row.shape) + 1
    if _is_any_dirty(fs, file, row, pieces):
        return IN_PAGES
    since_ns = tries = 0
    while since_ns >= 0:
        is_hit, has_first = _hit_long(fs, file, row, pieces, aim)
        if is_hit:
            count_rows(fs, Counter.HITS, leads(fs) and aim & Aim.AHEAD == 0)
            return row.length
        if aim & Aim.CACHED:
            return 0
        serial = take_serials(fs, pieces)
        first = only_if(_piece_at(row, 0, pieces), leads(fs))
        way = claim_pieces(fs, file, first, aim_at(aim, tries), serial, 1 if has_first else 0)
        if ballot(fs, way == PENDING) == 0:
            if aim & Aim.AHEAD and ballot(fs, way != NONE) == 0:
                return 0
            count_fetched(fs, file, aim, leads(fs))
            count_rows(fs, Counter.BYPASSES, leads(fs) and way == NONE)
            return _fetch_long(fs, file, row, pieces, aim, serial, way)
        since_ns, tries = back_off(fs, since_ns, LONGEST_PAUSE_NS), tries + 1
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


@by_team
def _read_pages(fs: Fs, file: File, span: Span, aim: int) -> int:
    if aim & Aim.CACHED:
        return read_if_cached(fs, file, with_length(span, span.length if span.offset + span.length <= file.size else 0))
    return read_ranges(fs, file, span)


@outlined_by_team
def read_rows(fs: Fs, file: File, row: Piece, aim: int) -> int:
    """Read each per-lane row, which may be empty. Return its count or error, or its file's error.

    With `Aim.CACHED`, a count that is short says nothing of the buffer. With `Aim.AHEAD` it says nothing at all.
    """
    error = min(file.word, 0)
    if error or row.length == 0:
        file, row = NO_FILE, Piece(0, 0, 0, 0, 0)
    doubt = doubt_of(fs, file, row)
    if doubt == Doubt.OTHER_GRID:  # From pages the row might not be whole.
        file, row = File(file.word | Descriptor.UNCACHED, file.size, file.epoch), with_shape(row, 0)
    is_plain = is_plain_row(fs, file, row, doubt)
    is_long = row.shape != 0 and row.length > cell_bytes_of(row.shape) and row.offset + row.length <= file.size
    done = _read_plain(fs, file, only_if(row, is_plain), aim)
    if ballot(fs, is_long):
        done += _read_long(fs, file, only_if(row, is_long), aim)
    span = with_length(span_of(row), row.length if done == IN_PAGES or not (is_plain or is_long) else 0)
    done = 0 if span.length else done
    if aim & Aim.AHEAD == 0 and ballot(fs, span.length):
        done += _read_pages(fs, file, span, aim)
    return error + done
