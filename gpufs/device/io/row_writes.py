"""Writing an array's rows, a row a lane.

A row that fills a cell is written there with no fetch, and the cell becomes dirty. A file's dirty cells are all of one
*grid*: rows of one size that lie a whole number of rows apart. Any other row is written as any range is. So is one
whose page is dirty or mapped, one for which no cell can be had, and one of a file that is being filled in order.

A view that is mapped meanwhile must not keep the old row. A writer marks its cell and then looks at the pages, and a
mapper counts its view and then looks at the cells, so one of them sees the other.
"""

from gpufs.device.io import row_pieces
from gpufs.device.io.ranges import write_ranges
from gpufs.device.io.row_pieces import (
    Aim,
    Piece,
    aim_at,
    claim_pieces,
    column_for,
    grid_of,
    only_if,
    span_of,
    with_shape,
)
from gpufs.device.io.row_reads import read_rows
from gpufs.device.layout import WHOLE_WARP, WRITES_CELLS, Descriptor, Frame, Fs
from gpufs.device.rpc.wait import LONGEST_PAUSE_NS, back_off
from gpufs.device.sources import miss
from gpufs.device.tables import cells, descriptors, dirty_cells, inodes
from gpufs.device.tables.descriptors import inode_of
from gpufs.device.tables.row_frames import SHORT_ROW_BYTES
from gpufs.device.tables.rows import require_whole
from gpufs.device.values import NONE, PENDING, Address, File
from gpufs.device.warp.copy import copy_rows_in
from gpufs.device.warp.lanes import ballot, first_bit, lane_id, match, shuffle, sync
from gpufs.device.warp.linkage import by_lane, by_team, by_warp, outlined_by_team
from gpufs.device.warp.sums import add_sums
from gpufs.device.warp.team import leader, release_fence


@by_lane
def _is_page_in_use(fs: Fs, file: File, row: Piece) -> bool:
    return row_pieces.has_page_with(fs, file, row, Frame.DIRTY | Frame.VIEWS)


@by_team
def _write_cells(fs: Fs, file: File, row: Piece) -> int:
    """Write each per-lane row to a cell. Return its count; 0 if it must go to its pages; or an error."""
    done, since_ns, tries = PENDING if row.length else 0, 0, 0
    while since_ns >= 0 and ballot(fs, done == PENDING):
        serial, column = cells.take_serials(fs, 1), column_for(fs, file, row)
        way = claim_pieces(fs, file, only_if(row, done == PENDING), aim_at(Aim.WRITE + 0, tries), serial, 1)
        done, tries = 0 if done == PENDING and way == NONE else done, tries + 1
        if ballot(fs, way >= 0):
            sync(fs)
            copy_rows_in(fs, cells.address_of(fs, column, way), row.buffer, row.length if way >= 0 else 0)
            word = dirty_cells.make_dirty(fs, column, way)
            if way >= 0:
                done = 0 if _is_page_in_use(fs, file, row) else row.length
                dirty_cells.release(fs, column, way, word, file.epoch, serial)
        elif ballot(fs, done == PENDING):
            since_ns = back_off(fs, since_ns, LONGEST_PAUSE_NS)
    return since_ns if done == PENDING else done


@by_team
def _is_fill(fs: Fs, file: File, row: Piece) -> bool:
    """Whether a whole warp's rows follow one another, and are short or not cached. Pages write those back far faster.

    Rows that a step has just read are left in their cells, since a table's hottest are often its first.
    """
    follows = row.offset == shuffle(fs, row.offset, leader(fs)) + lane_id() * row.length
    if ballot(fs, follows and row.length != 0 and row.shape != 0) != WHOLE_WARP:
        return False
    return ballot(fs, row.length >= SHORT_ROW_BYTES and cells.ways_holding(fs, column_for(fs, file, row)) != 0) == 0


@outlined_by_team
def write_locked_rows(fs: Fs, file: File, row: Piece) -> int:
    """Write each per-lane row, whose lock is held if it has a grid. Return its count or error, after a fence."""
    inode, grid, end = inode_of(file.word), grid_of(row), row.offset + row.length
    # A volume, which is verified, writes whole blocks, so it needs the rows of a page together.
    in_cell = grid != NONE and end <= file.size and miss.is_plain(file) and not _is_page_in_use(fs, file, row)
    if in_cell and inodes.take_grid(fs, inode, file.epoch, grid):
        inodes.note_written(fs, inode, row.offset, end)
        file = File(file.word, file.size, file.epoch | WRITES_CELLS)
    else:
        in_cell = False
    done = _write_cells(fs, file, only_if(row, in_cell))
    rest = only_if(row, done == 0)
    if ballot(fs, rest.length):
        later = write_ranges(fs, file, span_of(rest))
        done = later if rest.length else done
    release_fence(fs)
    return done


@outlined_by_team
def write_rows(fs: Fs, file: File, row: Piece) -> int:
    """Write each per-lane row, which may be empty. Return its count or error, or its file's error."""
    row, inode = only_if(row, file.word >= 0), inode_of(file.word)
    row = with_shape(row, 0 if _is_fill(fs, file, row) else row.shape)
    locks = grid_of(row) != NONE
    owner = first_bit(match(fs, row.offset if locks else ~lane_id()) & match(fs, inode) & match(fs, row.length))
    done, since_ns = PENDING if row.length and owner == lane_id() else min(file.word, 0), 0
    while since_ns >= 0 and ballot(fs, done == PENDING):
        goes = done == PENDING and (not locks or dirty_cells.try_lock(fs, inode, row.offset))
        if ballot(fs, goes):
            written = write_locked_rows(fs, file, only_if(row, goes))
            done, since_ns = written if goes else done, 0
        else:
            since_ns = back_off(fs, since_ns, LONGEST_PAUSE_NS)
        if goes and locks:
            dirty_cells.unlock(fs, inode, row.offset)
    return shuffle(fs, since_ns if done == PENDING else done, owner)


@by_warp
def _add_locked(fs: Fs, fd: int, row: Piece, sums: Address, kind: int) -> int:
    # Only now is the file looked at, since the lock's last holder may have been the first to write a cell.
    file = descriptors.get_file_for_warp(fs, fd, Descriptor.READS | Descriptor.WRITES)
    done = require_whole(read_rows(fs, file, row, Aim.READ + 0), row.length)
    lanes = ballot(fs, done > 0)
    sync(fs)
    while lanes:
        lane = first_bit(lanes)
        lanes &= lanes - 1
        add_sums(kind, shuffle(fs, row.buffer, lane), shuffle(fs, sums, lane), shuffle(fs, row.length, lane))
    release_fence(fs)
    written = write_locked_rows(fs, file, only_if(row, done > 0))
    return written if done > 0 else done


@by_warp
def add_to_rows(fs: Fs, fd: int, inode: int, row: Piece, sums: Address, kind: int) -> int:
    """Read each per-lane row to its buffer, add its sums and write it, all under its lock. Return a count or error."""
    done, since_ns = PENDING if row.length else 0, 0
    while since_ns >= 0 and ballot(fs, done == PENDING):
        goes = done == PENDING and dirty_cells.try_lock(fs, inode, row.offset)
        if ballot(fs, goes):
            written = _add_locked(fs, fd, only_if(row, goes), sums, kind)
            done, since_ns = written if goes else done, 0
        else:
            since_ns = back_off(fs, since_ns, LONGEST_PAUSE_NS)
        if goes:
            dirty_cells.unlock(fs, inode, row.offset)
    return since_ns if done == PENDING else done
