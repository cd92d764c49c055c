"""The device code of the Triton calls. Every thread of a program, which is a block, makes a call together.

Triton may give an element of a tensor to any thread, or to many. So a call first writes a *record* of each element to a
table in shared memory. The entries here deal the records out to whole warps, each once, and leave the results in them.

`program_read_rows` copies the rows that are cached, and then deals out the misses anew. A program so sends a few full
requests, where each of its warps would send one that is nearly empty. No warp holds a slot or a cell at a barrier.
"""

import errno
from typing import Any

from numba import cuda

from gpufs.device.codes import Call, Reason
from gpufs.device.entry import lane_calls
from gpufs.device.entry.calls import check_range
from gpufs.device.files.report import end_call
from gpufs.device.io.ranges import read_ranges
from gpufs.device.io.row_pieces import Aim, Piece, doubt_of, only_if, row_at
from gpufs.device.io.row_reads import is_plain_row, read_rows, try_hits
from gpufs.device.layout import FD_MASK, Descriptor, Fs
from gpufs.device.tables import descriptors
from gpufs.device.tables.row_frames import cell_bytes_of
from gpufs.device.tables.rows import Rows, find_array_for, require_whole, row_offset
from gpufs.device.values import File, Span
from gpufs.device.warp.lanes import ballot, first_bit, lane_id, shuffle, sync
from gpufs.device.warp.linkage import by_lane, by_warp, device
from gpufs.device.warp.primitives import LANES

Table = Any  # An array of words: a header, and then the records.

HEADER_WORDS, RECORD_WORDS = 2, 4
_MISS_COUNT = 0  # In the header.

# A record's words. PLACE is a row or an offset. SIZE is the buffer's, and then becomes the result.
BUFFER, SIZE, PLACE, FD = range(RECORD_WORDS)
_MISS = FD  # Rows have no descriptor of their own, so this word of record `n` names the record of the `n`th miss.

MASKED = -1  # The BUFFER of an element that is masked off. Its SIZE is 0.


@by_lane
def _at(record: int, word: int) -> int:
    return HEADER_WORDS + record * RECORD_WORDS + word


@by_lane
def _parts(total: int, part: int) -> int:
    """Divide, rounding up."""
    return (total + part - 1) // part


@by_lane
def _warp() -> int:
    return cuda.threadIdx.x // LANES


@by_lane
def _warps() -> int:
    return cuda.blockDim.x // LANES


@by_warp
def _meet(fs: Fs) -> None:
    """Wait for all the program's threads, and order their accesses to memory."""
    sync(fs)
    cuda.syncthreads()


@by_warp
def _find_for_warp(fs: Fs, array: int, dtype: int) -> tuple[int, Rows]:
    """`find_array_for`, as the first lane sees it."""
    error, (first, row_bytes, total, shape) = find_array_for(fs, array, dtype)
    rows = Rows(shuffle(fs, first, 0), shuffle(fs, row_bytes, 0), shuffle(fs, total, 0), shuffle(fs, shape, 0))
    return shuffle(fs, error, 0), rows


@by_lane
def _piece_of(rows: Rows, table: Table, record: int) -> tuple[Piece, int]:
    """A record's row, and 0 or what is wrong with it."""
    row, size_bytes = table[_at(record, PLACE)], table[_at(record, SIZE)]
    offset = row_offset(rows, row)
    if size_bytes < rows.row_bytes:
        offset = check_range(size_bytes, 0) or -(errno.EINVAL | Reason.SMALL_BUFFER)
    return row_at(rows, row, Span(table[_at(record, BUFFER)], offset, rows.row_bytes)), min(offset, 0)


@by_warp
def _read_hits(fs: Fs, file: File, rows: Rows, table: Table, count: int) -> None:
    """Copy the plain rows that are cached, and list every other record that is not masked as a miss."""
    doubt = doubt_of(fs, file, row_at(rows, 0, Span(0, rows.first, rows.row_bytes)))
    share = min(LANES, _parts(count, _warps()))
    first = _warp() * share
    while first < count:
        record = min(first + lane_id(), count - 1)
        is_wanted = lane_id() < min(share, count - first) and table[_at(record, BUFFER)] != MASKED
        piece = only_if(_piece_of(rows, table, record)[0], is_wanted)
        if try_hits(fs, file, only_if(piece, is_plain_row(fs, file, piece, doubt)), Aim.READ + 0, True):
            table[_at(record, SIZE)] = rows.row_bytes
        elif is_wanted:
            table[_at(cuda.atomic.add(table, _MISS_COUNT, 1), _MISS)] = record
        sync(fs)
        first += _warps() * share


@by_lane
def _miss_share(fs: Fs, rows: Rows, misses: int) -> int:
    """The misses of a warp's turn: as few turns as fill their requests, all alike. A long row takes a whole warp."""
    if rows.row_bytes > (cell_bytes_of(rows.shape) if rows.shape else fs.stage_bytes):
        return 1
    most = max(1, min(LANES, fs.stage_bytes // max(rows.row_bytes, 1)))
    return _parts(misses, _parts(misses, most))


@by_warp
def _read_misses(fs: Fs, file: File, rows: Rows, table: Table, fd: int) -> None:
    """Read the listed rows. A lane that has none, or a wrong one, stays to help its warp."""
    misses = table[_MISS_COUNT]
    share = _miss_share(fs, rows, max(misses, 1))
    first = _warp() * share
    while first < misses:
        is_wanted = lane_id() < min(share, misses - first)
        record = table[_at(first + lane_id() if is_wanted else first, _MISS)]
        piece, error = _piece_of(rows, table, record)
        word = file.word if file.word < 0 or error == 0 else error
        word = word if is_wanted else -errno.ECANCELED
        sync(fs)
        if ballot(fs, rows.shape):
            done = read_rows(fs, File(word, file.size, file.epoch), piece, Aim.READ + 0)
        else:  # As in `lane_calls.gread_row`, pages do not cache a row.
            word = word if word < 0 else word | Descriptor.UNCACHED
            done = read_ranges(fs, File(word, file.size, file.epoch), Span(piece.buffer, piece.offset, piece.length))
        result = require_whole(done, piece.length) if is_wanted else 0
        result = end_call(fs, Call.GREAD_ROW, result, fd, table[_at(record, PLACE)])
        if is_wanted:
            table[_at(record, SIZE)] = result
        sync(fs)
        first += _warps() * share


@device
def program_read_rows(fs: Fs, table: Table, count: int, array: int, dtype: int) -> None:
    """`gread_row` for each of `count` records."""
    if cuda.threadIdx.x == 0:
        table[_MISS_COUNT] = 0
    error, rows = _find_for_warp(fs, array, dtype)
    file = descriptors.get_file_for_warp(fs, array & FD_MASK, Descriptor.READS)
    file = File(error or file.word, file.size, file.epoch)
    _meet(fs)
    _read_hits(fs, file, rows, table, count)
    _meet(fs)
    _read_misses(fs, file, rows, table, array & FD_MASK)
    _meet(fs)


@device
def program_gather(fs: Fs, table: Table, count: int) -> None:
    """`ggather` for each of `count` records. A lane that has none reads no bytes of another's file, and so helps."""
    _meet(fs)
    share = min(LANES, _parts(count, _warps()))
    first = _warp() * share
    while first < count:
        record = min(first + lane_id(), count - 1)
        is_wanted = lane_id() < min(share, count - first) and table[_at(record, BUFFER)] != MASKED
        lanes = ballot(fs, is_wanted)
        if lanes:
            fd = shuffle(fs, table[_at(record, FD)], lane_id() if is_wanted else first_bit(lanes))
            buffer, size_bytes, offset = 0, 0, 0
            if is_wanted:
                buffer, size_bytes = table[_at(record, BUFFER)], table[_at(record, SIZE)]
                offset = table[_at(record, PLACE)]
            sync(fs)
            result = lane_calls.ggather(fs, fd, buffer, size_bytes, offset)
            if is_wanted:
                table[_at(record, SIZE)] = result
        sync(fs)
        first += _warps() * share
    _meet(fs)
