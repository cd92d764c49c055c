"""The entries of the warp calls: each checks its arguments, does its work, and remembers what went wrong.

All are per warp. They take `(address, size)` for a buffer or a path, and are compiled one by one with the C ABI. Those
that are inlined name their team, so that it is a constant.
"""

import errno
import os

from gpufs.device.files import lifecycle, names, paths, views
from gpufs.device.files.report import finish, plain, remember
from gpufs.device.io.hits import longest_short, try_read, try_write
from gpufs.device.io.ranges import read_ranges, write_ranges
from gpufs.device.io.read import read
from gpufs.device.io.write import write
from gpufs.device.layout import (
    ABSENT,
    ERRNO_MASK,
    MAX_FILE_BYTES,
    NONE,
    PENDING,
    PROT_READ,
    PROT_WRITE,
    STRIDED,
    WHOLE_WARP,
    Call,
    Descriptor,
    Fs,
    Inode,
    Reason,
    View,
)
from gpufs.device.rpc.wait import agreed_failure
from gpufs.device.tables import cache, descriptors, inodes
from gpufs.device.warp.linkage import device, outlined
from gpufs.device.warp.primitives import VECTOR_BYTES, Address, agree, is_local, shuffle, sync
from gpufs.device.warp.team import leads, share, with_team
from rpc_server.wire.protocol import ACCESS_MASK, O_NOCACHE, OPEN_FLAGS, Op

_DISAGREE = -(errno.EINVAL | Reason.LANES)


@device
def _finish(fs: Fs, call: int, fd: int, inode: int, result: int) -> int:
    return finish(fs, call, fd, inode, 0, result)


@device
def _finish_path(fs: Fs, call: int, path: Address, length: int, result: int) -> int:
    """A path call's failure is only returned, unless it is a misuse or the mount has failed."""
    reason = -result & ~ERRNO_MASK
    if result < 0 and reason != 0 and reason != Reason.MAX_OPEN:
        remember(fs, call + 0, result, 0, NONE, 0, path, max(length, 0))
    sync(fs)
    return plain(result)


@device
def view_file(fs: Fs, fd: int, needed: int, waits: bool = True) -> tuple[int, int, int]:
    """`descriptors.view_file`, as the leader sees it."""
    word, size, epoch = descriptors.view_file(fs, fd, needed, waits) if leads(fs) else (0, 0, 0)
    return share(fs, word), shuffle(fs, size, 0), shuffle(fs, epoch, 0)


@device
def check_range(size_bytes: int, offset: int) -> int:
    """Per lane."""
    if size_bytes == STRIDED:
        return -(errno.EINVAL | Reason.STRIDED)
    return -(errno.EINVAL | Reason.NEGATIVE) if offset < 0 or size_bytes < 0 else 0


@device
def _check_buffer(address: Address, size_bytes: int, offset: int) -> int:
    error = check_range(size_bytes, offset)
    return -(errno.EFAULT | Reason.LOCAL) if error == 0 and size_bytes and is_local(address) else error


@outlined
def open_checked(fs: Fs, path: Address, length: int, flags: int) -> int:
    if flags & os.O_TRUNC:
        return -(errno.EINVAL | Reason.TRUNCATE)
    if flags & ~(OPEN_FLAGS | O_NOCACHE) or flags & ACCESS_MASK == ACCESS_MASK:
        return -(errno.EINVAL | Reason.FLAGS)
    error = agreed_failure(fs)
    return error if error else descriptors.open_path(fs, path, length, flags)


@outlined
def gopen(fs: Fs, path: Address, size_bytes: int, flags: int) -> int:
    length = paths.measure(fs, path, size_bytes) if agree(fs, path, size_bytes, flags, 0) else _DISAGREE
    result = length if length < 0 else open_checked(fs, path, length, flags)
    return _finish_path(fs, Call.GOPEN, path, length, result)


@outlined
def gclose(fs: Fs, fd: int) -> int:
    result, taken = descriptors.close(fs, fd) if agree(fs, fd, 0, 0, 0) else (_DISAGREE, False)
    result = _finish(fs, Call.GCLOSE, fd, NONE, result)
    if taken:
        descriptors.free(fs, fd)
    return result


@device
def _view_range(fs: Fs, fd: int, needed: int, buffer: Address, length: int, offset: int) -> tuple[int, int, int]:
    """`view_file` with no wait, or what is wrong with the arguments."""
    error = _check_buffer(buffer, length, offset) if agree(fs, fd, buffer, length, offset) else _DISAGREE
    return (error, 0, 0) if error else view_file(fs, fd, needed, False)


@outlined
def finish_gread(
    fs: Fs, fd: int, word: int, size: int, epoch: int, target: Address, length: int, offset: int, done: int
) -> int:
    if word == PENDING:
        word, size, epoch = view_file(fs, fd, Descriptor.READS)
    if word < 0:
        result = word
    elif word & (Descriptor.UNCACHED | Descriptor.PINNED):
        result = shuffle(fs, read_ranges(fs, fd, word, size, epoch, target, offset, length if leads(fs) else 0), 0)
    else:
        result = read(fs, descriptors.inode_of(word), size, epoch, target, offset, length, True, done != ABSENT)
    return _finish(fs, Call.GREAD, fd, NONE, result)


@device
def gread(fs: Fs, fd: int, target: Address, size_bytes: int, offset: int) -> int:
    """Long hits go as several short reads. Keeping the file's size and epoch for all would take six more registers."""
    fs = with_team(fs, WHOLE_WARP)
    left = size_bytes
    while True:
        word, size, epoch = _view_range(fs, fd, Descriptor.READS, target, left, offset)
        done = PENDING
        if word >= 0 and word & (Descriptor.UNCACHED | Descriptor.PINNED) == 0:
            done = try_read(fs, descriptors.inode_of(word), size, epoch, target, offset, left)
        if done < 0:
            done = finish_gread(fs, fd, word, size, epoch, target, left, offset, done)
            return done if done < 0 else size_bytes - left + done
        if done == left or done < longest_short(fs, offset):
            return size_bytes - left + done
        target, offset, left = target + done, offset + done, left - done


@device
def _write(
    fs: Fs, fd: int, word: int, size: int, epoch: int, source: Address, length: int, offset: int, appends: bool
) -> int:
    """The count, or the offset of an append, or an error."""
    if word == PENDING:
        word, size, epoch = view_file(fs, fd, Descriptor.WRITES)
    if word < 0 or length == 0:
        return word if word < 0 else size if appends else 0
    if (size if appends else offset) > MAX_FILE_BYTES - length:
        return -errno.EFBIG
    inode = descriptors.inode_of(word)
    if appends:
        offset = share(fs, inodes.add(fs, inode, Inode.SIZE, length) if leads(fs) else 0)
        size = offset + length
    if leads(fs):
        inodes.note_written(fs, inode, offset, offset + length)
    if word & Descriptor.UNCACHED:
        done = shuffle(fs, write_ranges(fs, word, size, epoch, source, offset, length if leads(fs) else 0), 0)
    else:
        done = write(fs, inode, size, epoch, source, offset, length, not appends)
    return offset if appends and done >= 0 else done


@outlined
def finish_gwrite(fs: Fs, fd: int, word: int, size: int, epoch: int, source: Address, length: int, offset: int) -> int:
    return _finish(fs, Call.GWRITE, fd, NONE, _write(fs, fd, word, size, epoch, source, length, offset, False))


@device
def gwrite(fs: Fs, fd: int, source: Address, size_bytes: int, offset: int) -> int:
    fs = with_team(fs, WHOLE_WARP)
    word, size, epoch = _view_range(fs, fd, Descriptor.WRITES, source, size_bytes, offset)
    is_cached = word >= 0 and word & Descriptor.UNCACHED == 0
    if is_cached and try_write(fs, descriptors.inode_of(word), size, epoch, source, offset, size_bytes):
        return size_bytes
    return finish_gwrite(fs, fd, word, size, epoch, source, size_bytes, offset)


@outlined
def gappend(fs: Fs, fd: int, source: Address, size_bytes: int) -> int:
    word, size, epoch = _view_range(fs, fd, Descriptor.WRITES, source, size_bytes, 0)
    return _finish(fs, Call.GAPPEND, fd, NONE, _write(fs, fd, word, size, epoch, source, size_bytes, 0, True))


@device
def gfsize(fs: Fs, fd: int) -> int:
    fs = with_team(fs, WHOLE_WARP)
    word, size, _ = view_file(fs, fd, 0) if agree(fs, fd, 0, 0, 0) else (_DISAGREE, 0, 0)
    return _finish(fs, Call.GFSIZE, fd, NONE, word if word < 0 else size)


@device
def sync_checked(fs: Fs, fd: int) -> int:
    word = view_file(fs, fd, 0)[0]
    return word if word < 0 else lifecycle.sync_file(fs, descriptors.inode_of(word))


@outlined
def gfsync(fs: Fs, fd: int) -> int:
    return _finish(fs, Call.GFSYNC, fd, NONE, sync_checked(fs, fd) if agree(fs, fd, 0, 0, 0) else _DISAGREE)


@device
def truncate_checked(fs: Fs, fd: int, size: int) -> int:
    word = view_file(fs, fd, 0)[0]
    if word >= 0 and word & Descriptor.WRITES == 0:
        return -(errno.EINVAL | Reason.ACCESS)
    return word if word < 0 else lifecycle.truncate_file(fs, descriptors.inode_of(word), size)


@outlined
def gftruncate(fs: Fs, fd: int, size: int) -> int:
    result = truncate_checked(fs, fd, size) if agree(fs, fd, size, 0, 0) else _DISAGREE
    return _finish(fs, Call.GFTRUNCATE, fd, NONE, result)


@device
def _map(fs: Fs, fd: int, offset: int, length: int, prot: int, item_bytes: int) -> int:
    if offset < 0 or length < 0:
        return -(errno.EINVAL | Reason.NEGATIVE)
    if prot == 0 or prot & ~(PROT_READ | PROT_WRITE):
        return -(errno.EINVAL | Reason.FLAGS)
    word, size, epoch = view_file(fs, fd, 0)
    needed = Descriptor.READS | Descriptor.WRITES if prot & PROT_WRITE else Descriptor.READS + 0
    if word < 0 or word & needed != needed:
        return word if word < 0 else -(errno.EACCES | Reason.ACCESS)
    if size - offset < item_bytes or length == 0:
        return 0
    length = min(length, size - offset, (1 << fs.page_shift) - (offset & (1 << fs.page_shift) - 1))
    if length < item_bytes or offset & min(item_bytes & -item_bytes, VECTOR_BYTES) - 1:
        return -(errno.EINVAL | Reason.ELEMENT)
    writable = View.WRITABLE + 0 if prot & PROT_WRITE else 0
    return views.map_view(fs, descriptors.inode_of(word), size, epoch, offset, length, item_bytes, writable)


@outlined
def gmmap(fs: Fs, fd: int, offset: int, length: int, prot: int, item_bytes: int) -> int:
    result = _map(fs, fd, offset, length, prot, item_bytes) if agree(fs, fd, offset, length, prot) else _DISAGREE
    return _finish(fs, Call.GMMAP, fd, NONE, result)


@device
def _on_view(fs: Fs, call: int, address: Address, size_bytes: int) -> int:
    result = _DISAGREE if not agree(fs, address, size_bytes, 0, 0) else PENDING if size_bytes else 0
    inode = NONE
    while result == PENDING:  # A warp of another kernel may have the same number, and take our entry for its own.
        frame, lane = views.find_view(fs, address)
        if frame == NONE:
            result = -(errno.EINVAL | Reason.NO_VIEW)
        else:
            inode = cache.inode_of(cache.key_in(fs, frame))
            result = views.sync_view(fs, frame) if call == Call.GMSYNC else views.unmap_view(fs, frame, lane)
    return _finish(fs, call, 0, inode, result)


@outlined
def gmsync(fs: Fs, address: Address, size_bytes: int) -> int:
    return _on_view(fs, Call.GMSYNC, address, size_bytes)


@outlined
def gmunmap(fs: Fs, address: Address, size_bytes: int) -> int:
    return _on_view(fs, Call.GMUNMAP, address, size_bytes)


@device
def _change_name(fs: Fs, call: int, op: int, path: Address, size_bytes: int, new: Address, new_bytes: int) -> int:
    length = paths.measure(fs, path, size_bytes) if agree(fs, path, size_bytes, new, new_bytes) else _DISAGREE
    new_length = paths.measure(fs, new, new_bytes) if length >= 0 and op == Op.RENAME else min(length, 0)
    result = new_length if new_length < 0 else names.change_name(fs, op + 0, path, length, new, new_length)
    return _finish_path(fs, call, path, length, result)


@outlined
def gunlink(fs: Fs, path: Address, size_bytes: int) -> int:
    return _change_name(fs, Call.GUNLINK, Op.UNLINK, path, size_bytes, 0, 0)


@outlined
def grename(fs: Fs, old: Address, old_bytes: int, new: Address, new_bytes: int) -> int:
    return _change_name(fs, Call.GRENAME, Op.RENAME, old, old_bytes, new, new_bytes)


@outlined
def gmkdir(fs: Fs, path: Address, size_bytes: int) -> int:
    return _change_name(fs, Call.GMKDIR, Op.MKDIR, path, size_bytes, 0, 0)


@outlined
def glistdir(fs: Fs, path: Address, path_bytes: int, index: int, target: Address, size_bytes: int) -> int:
    together = agree(fs, path, path_bytes, index, target) and agree(fs, size_bytes, 0, 0, 0)
    length = paths.measure(fs, path, path_bytes) if together else _DISAGREE
    result = length if length < 0 else _check_buffer(target, size_bytes, index)
    if result == 0:
        result = names.list_folder(fs, path, length, index, target, size_bytes)
    return _finish_path(fs, Call.GLISTDIR, path, length, result)


INLINED = (gread, gwrite, gfsize)
