"""Reading or writing a span a lane, each by the way that its descriptor asks for.

- A PINNED descriptor passes the cache by, for as long as its file has not changed.
- So does an UNCACHED one, once the host has the range's dirty bytes. Where it cannot, the cache serves after all.
- The rest go through the cache.

Dirty cells that overlap a span are written back first.

Every argument and result is per-lane. A lane with an empty span, or whose file is an error, only helps the others.
"""

import errno

from gpufs.device.io import direct
from gpufs.device.io.flush import flush_range
from gpufs.device.io.pieces import with_length
from gpufs.device.io.read import read_scattered
from gpufs.device.io.row_flush import settle
from gpufs.device.io.write import grow, write_scattered
from gpufs.device.layout import MAX_FILE_BYTES, Descriptor, Fs
from gpufs.device.sources import miss
from gpufs.device.tables import descriptors, inodes
from gpufs.device.tables.descriptors import inode_of
from gpufs.device.values import NO_FILE, File, Span
from gpufs.device.warp.lanes import ballot, first_bit, lane_id, shuffle, sync
from gpufs.device.warp.linkage import by_team, outlined_by_team


@by_team
def _write_back(fs: Fs, inode: int, span: Span) -> int:
    """Write back the dirty pages of a span. Return 0, STILL_MAPPED or an error."""
    lanes = ballot(fs, span.length != 0 and inodes.has_dirty_pages(fs, inode))
    result = 0
    while lanes:
        lane = first_bit(lanes)
        lanes &= lanes - 1
        start = shuffle(fs, span.offset, lane)
        outcome = flush_range(fs, shuffle(fs, inode, lane), start, start + shuffle(fs, span.length, lane))
        result = outcome if lane == lane_id() else result
    return result


@outlined_by_team
def read_ranges(fs: Fs, file: File, span: Span) -> int:
    """Read a span up to the end of its file. Return its count or error, or the file's error."""
    file = settle(fs, file, span)
    error = min(file.word, 0)
    length = 0 if error else max(0, min(span.length, file.size - span.offset))
    span = Span(span.buffer, span.offset if length else 0, length)
    file = miss.with_current_pin(fs, file, span.offset + length) if length else NO_FILE
    done = error + miss.read_in_place(fs, file, span)
    length = 0 if done else length
    uncached = length if file.word & (Descriptor.UNCACHED | Descriptor.PINNED) else 0
    if ballot(fs, uncached):
        uncached = uncached if _write_back(fs, inode_of(file.word), with_length(span, uncached)) >= 0 else 0
        done += direct.read_direct(fs, file, with_length(span, uncached))
    return done + read_scattered(fs, file, with_length(span, length - uncached))


@outlined_by_team
def write_ranges(fs: Fs, file: File, span: Span) -> int:
    """Write a span. Return its count or error, or the file's error."""
    file = settle(fs, file, span)
    is_too_long = file.word >= 0 and span.length != 0 and span.offset > MAX_FILE_BYTES - span.length
    done = -errno.EFBIG if is_too_long else min(file.word, 0)
    if done or span.length == 0:
        file, span = NO_FILE, Span(span.buffer, 0, 0)
    else:
        inodes.note_written(fs, inode_of(file.word), span.offset, span.offset + span.length)
    uncached = span.length if file.word & Descriptor.UNCACHED else 0
    if ballot(fs, uncached):
        # A page that is still dirty would later be written back over these bytes.
        uncached = uncached if _write_back(fs, inode_of(file.word), with_length(span, uncached)) == 0 else 0
        done += direct.write_direct(fs, file, with_length(span, uncached))
        sync(fs)
        if done > 0:
            grow(fs, file, span.offset + done)
    return done + write_scattered(fs, file, with_length(span, span.length - uncached))


@by_team
def read_fd(fs: Fs, fd: int, span: Span, error: int) -> int:
    """`read_ranges` by a descriptor, unless there is an `error` already."""
    return read_ranges(fs, File(error, 0, 0) if error else descriptors.get_file(fs, fd, Descriptor.READS), span)


@by_team
def write_fd(fs: Fs, fd: int, span: Span, error: int) -> int:
    """`write_ranges` by a descriptor, unless there is an `error` already."""
    return write_ranges(fs, File(error, 0, 0) if error else descriptors.get_file(fs, fd, Descriptor.WRITES), span)
