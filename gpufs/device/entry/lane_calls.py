"""The entries of the lane calls. Every argument and result is per-lane.

A lane whose arguments are wrong stays with its team, with nothing to move, and helps the others.
"""

import errno

from gpufs.device.codes import Call, Reason
from gpufs.device.entry.calls import check_range
from gpufs.device.files import appends
from gpufs.device.files.report import end_call
from gpufs.device.io.prefetch import prefetch
from gpufs.device.io.ranges import read_fd, read_ranges, write_fd, write_ranges
from gpufs.device.io.row_pieces import Aim, Piece, doubt_of, only_if, row_at
from gpufs.device.io.row_reads import is_plain_row, read_rows, try_hits
from gpufs.device.io.row_writes import write_rows
from gpufs.device.layout import FD_MASK, MAX_FILE_BYTES, Descriptor, Fs
from gpufs.device.tables import descriptors
from gpufs.device.tables.descriptors import inode_of
from gpufs.device.tables.rows import Rows, find_array_for, require_whole, row_offset
from gpufs.device.values import Address, File, Span
from gpufs.device.warp.lanes import ballot, sync
from gpufs.device.warp.linkage import by_lane, by_team, outlined_by_team


@outlined_by_team
def ggather(fs: Fs, fd: int, target: Address, size_bytes: int, offset: int) -> int:
    sync(fs)
    result = read_fd(fs, fd, Span(target, offset, size_bytes), check_range(size_bytes, offset))
    return end_call(fs, Call.GGATHER, result, fd)


@outlined_by_team
def gscatter(fs: Fs, fd: int, source: Address, size_bytes: int, offset: int) -> int:
    sync(fs)
    result = write_fd(fs, fd, Span(source, offset, size_bytes), check_range(size_bytes, offset))
    return end_call(fs, Call.GSCATTER, result, fd)


@outlined_by_team
def gappend_lane(fs: Fs, fd: int, source: Address, size_bytes: int) -> int:
    sync(fs)
    error = check_range(size_bytes, 0)
    file = File(error, 0, 0) if error else descriptors.get_file(fs, fd, Descriptor.WRITES)
    file = appends.lanes_ready_to_append(fs, fd, file, size_bytes)
    error = file.word if file.word < 0 else -errno.EFBIG if file.size > MAX_FILE_BYTES - size_bytes else 0
    length = 0 if error else size_bytes
    offset = appends.take_ranges(fs, inode_of(file.word), length)
    done = write_ranges(fs, File(error or file.word, offset + length, file.epoch), Span(source, offset, length))
    return end_call(fs, Call.GAPPEND_LANE, done if done < 0 else offset if length else file.size, fd)


@by_lane
def _span_of_row(fs: Fs, array: int, row: int, buffer: Address, size_bytes: int, dtype: int) -> tuple[Rows, Span, int]:
    """The array's rows, the span that moves one, and 0 or an error."""
    error, rows = find_array_for(fs, array, dtype)
    if error == 0 and size_bytes < rows.row_bytes:
        error = check_range(size_bytes, 0) or -(errno.EINVAL | Reason.SMALL_BUFFER)
    offset = error or row_offset(rows, row)
    return rows, Span(buffer, offset, rows.row_bytes), min(offset, 0)


@by_team
def _read_row(fs: Fs, file: File, row: Piece) -> int:
    """`read_rows`, with no further call if all are cached."""
    is_plain = is_plain_row(fs, file, row, doubt_of(fs, file, row))
    is_hit = try_hits(fs, file, only_if(row, is_plain), Aim.READ + 0, True)
    done = read_rows(fs, file, only_if(row, not is_hit), Aim.MISSED + 0) if ballot(fs, not is_hit) else 0
    return row.length if is_hit else done


@outlined_by_team
def gread_row(fs: Fs, array: int, row: int, target: Address, size_bytes: int, dtype: int) -> int:
    sync(fs)
    rows, span, error = _span_of_row(fs, array, row, target, size_bytes, dtype)
    file = File(error, 0, 0) if error else descriptors.get_file(fs, array & FD_MASK, Descriptor.READS)
    if ballot(fs, rows.shape):
        done = _read_row(fs, file, row_at(rows, row, span))
    else:  # Nor do pages cache a row that is too long for cells, since it would not be whole.
        uncached = file.word if file.word < 0 else file.word | Descriptor.UNCACHED
        done = read_ranges(fs, File(uncached, file.size, file.epoch), span)
    result = require_whole(done, span.length)
    return end_call(fs, Call.GREAD_ROW, result, array & FD_MASK, row)


@outlined_by_team
def gwrite_row(fs: Fs, array: int, row: int, source: Address, size_bytes: int, dtype: int) -> int:
    sync(fs)
    rows, span, error = _span_of_row(fs, array, row, source, size_bytes, dtype)
    file = File(error, 0, 0) if error else descriptors.get_file(fs, array & FD_MASK, Descriptor.WRITES)
    return end_call(fs, Call.GWRITE_ROW, write_rows(fs, file, row_at(rows, row, span)), array & FD_MASK, row)


@outlined_by_team
def gprefetch(fs: Fs, fd: int, offset: int, length: int) -> int:
    sync(fs)
    word = check_range(0, min(offset, length)) or descriptors.look_up(fs, fd, Descriptor.OPEN)
    word = word if word < 0 or word & Descriptor.READS else -errno.EBADF
    prefetch(fs, word, offset, length)
    return end_call(fs, Call.GPREFETCH, min(word, 0), fd)
