"""The entries of the lane calls. All are per team, and every argument and result is the lane's own.

A lane whose arguments are wrong stays with its team, with nothing to move, and helps the others.
"""

import errno

from gpufs.device.entry.calls import check_range
from gpufs.device.files.report import finish, plain, remember
from gpufs.device.io.ranges import is_pinned, read_ranges, write_ranges
from gpufs.device.layout import HANDLE_SHIFT, MAX_FILE_BYTES, NONE, Call, Descriptor, Detail, Fs, Inode, Reason
from gpufs.device.rpc import ring
from gpufs.device.tables import cache, descriptors, inodes
from gpufs.device.warp.linkage import device, outlined_for_lanes, outlined_for_teams
from gpufs.device.warp.primitives import Address, sync

FD_MASK = (1 << HANDLE_SHIFT) - 1
NO_ARRAY = -(errno.EBADF | Reason.NO_ARRAY)
NO_ROW = -(errno.ERANGE | Reason.NO_ROW)


@device
def read_checked(fs: Fs, fd: int, target: Address, offset: int, length: int, error: int) -> int:
    """`error` is what is already known to be wrong, or 0."""
    word, size, epoch = (error, 0, 0) if error else descriptors.view_file(fs, fd, Descriptor.READS)
    done = read_ranges(fs, fd, word, size, epoch, target, offset if word >= 0 else 0, length if word >= 0 else 0)
    return word if word < 0 else done


@device
def write_checked(fs: Fs, fd: int, source: Address, offset: int, length: int, error: int) -> int:
    """As `read_checked`."""
    word, size, epoch = (error, 0, 0) if error else descriptors.view_file(fs, fd, Descriptor.WRITES)
    return write_viewed(fs, word, size, epoch, source, offset, length)


@device
def write_viewed(fs: Fs, word: int, size: int, epoch: int, source: Address, offset: int, length: int) -> int:
    """The same, given what `view_file` returned."""
    if word >= 0 and length and offset > MAX_FILE_BYTES - length:
        word = -errno.EFBIG
    if word < 0 or length == 0:
        offset = length = 0
    else:
        inodes.note_written(fs, descriptors.inode_of(word), offset, offset + length)
    done = write_ranges(fs, word, size, epoch, source, offset, length)
    return word if word < 0 else done


@outlined_for_teams
def ggather(fs: Fs, fd: int, target: Address, size_bytes: int, offset: int) -> int:
    sync(fs)
    result = read_checked(fs, fd, target, offset, size_bytes, check_range(size_bytes, offset))
    return finish(fs, Call.GGATHER, fd, NONE, 0, result)


@outlined_for_teams
def gscatter(fs: Fs, fd: int, source: Address, size_bytes: int, offset: int) -> int:
    sync(fs)
    result = write_checked(fs, fd, source, offset, size_bytes, check_range(size_bytes, offset))
    return finish(fs, Call.GSCATTER, fd, NONE, 0, result)


@device
def _locate(fs: Fs, array: int, row: int, size_bytes: int) -> tuple[int, int, int]:
    """Per lane. A row's offset and length, and 0 or an error."""
    if not descriptors.is_in_range(fs, array):
        return 0, 0, NO_ARRAY
    handle, rows = descriptors.detail(fs, array, Detail.HANDLE), descriptors.detail(fs, array, Detail.ROWS)
    first, length = descriptors.detail(fs, array, Detail.FIRST_ROW), descriptors.detail(fs, array, Detail.ROW_BYTES)
    if array != handle or array <= FD_MASK:
        return 0, 0, NO_ARRAY
    if size_bytes < length:
        return 0, 0, check_range(size_bytes, 0) or -(errno.EINVAL | Reason.SMALL_BUFFER)
    return (first + row * length, length, 0) if 0 <= row < rows else (0, 0, NO_ROW)


@device
def whole(result: int, length: int) -> int:
    """Per lane. Part of a row must not pass for one."""
    return -(errno.EIO | Reason.CUT_SHORT) if 0 <= result < length else result


@outlined_for_teams
def gread_row(fs: Fs, array: int, row: int, target: Address, size_bytes: int) -> int:
    sync(fs)
    offset, length, error = _locate(fs, array, row, size_bytes)
    result = whole(read_checked(fs, array & FD_MASK, target, offset, length, error), length)
    return finish(fs, Call.GREAD_ROW, array & FD_MASK, NONE, row, result)


@outlined_for_teams
def gwrite_row(fs: Fs, array: int, row: int, source: Address, size_bytes: int) -> int:
    sync(fs)
    offset, length, error = _locate(fs, array, row, size_bytes)
    result = write_checked(fs, array & FD_MASK, source, offset, length, error)
    return finish(fs, Call.GWRITE_ROW, array & FD_MASK, NONE, row, result)


@device
def _is_at_hand(fs: Fs, fd: int, word: int, offset: int, end: int) -> bool:
    """Per lane. A guess, by the first and the last page."""
    inode = descriptors.inode_of(word)
    return is_pinned(fs, fd, word, end) or (
        word & Descriptor.UNCACHED == 0
        and cache.has_page(fs, inode, offset >> fs.page_shift)
        and cache.has_page(fs, inode, end - 1 >> fs.page_shift)
    )


@outlined_for_lanes
def gprefetch(fs: Fs, fd: int, offset: int, length: int) -> int:
    """Per lane. It takes no snapshot, since that may wait."""
    word = (
        -(errno.EINVAL | Reason.NEGATIVE) if min(offset, length) < 0 else descriptors.look_up(fs, fd, Descriptor.OPEN)
    )
    if word >= 0 and word & Descriptor.READS == 0:
        word = -errno.EBADF
    if word < 0:
        remember(fs, Call.GPREFETCH + 0, word, fd, NONE, 0, 0, NONE)
        return plain(word)
    inode = descriptors.inode_of(word)
    end = offset + min(length, inodes.get(fs, inode, Inode.SIZE) - offset)
    if offset < end and not _is_at_hand(fs, fd, word, offset, end):
        ring.hint(fs, inode, offset, end)
    return 0
