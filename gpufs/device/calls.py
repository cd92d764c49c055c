"""The entries of the device library: each checks its arguments, does its work, and remembers what went wrong.

All are per warp. They take `(address, size)` for a buffer or a path, and are compiled one by one with the C ABI.
"""

import errno
import os

from gpufs.device import descriptors, files, paths
from gpufs.device.layout import ERRNO_MASK, NONE, STRIDED, Call, Descriptor, Fs, Reason
from gpufs.device.linkage import device, outlined
from gpufs.device.primitives import Address, agree, is_local, shuffle, sync_warp
from gpufs.device.read import read
from gpufs.device.report import plain, remember
from gpufs.device.wait import failure
from gpufs.device.warp import leads, share
from rpc_server.protocol import O_RDONLY

_DISAGREE = -(errno.EINVAL | Reason.LANES)


@device
def _finish(fs: Fs, call: int, fd: int, result: int) -> int:
    if result < 0:
        remember(fs, call, result, fd, 0, NONE)
    sync_warp()
    return plain(result)


@device
def _finish_path(fs: Fs, call: int, path: Address, length: int, result: int) -> int:
    """A path call's failure is only returned, unless it is a misuse or the mount has failed."""
    reason = -result & ~ERRNO_MASK
    if result < 0 and reason != 0 and reason != Reason.MAX_OPEN:
        remember(fs, call, result, 0, path, max(length, 0))
    sync_warp()
    return plain(result)


@device
def view_file(fs: Fs, fd: int) -> tuple[int, int, int]:
    """A descriptor's record or an error, then the file's size and epoch."""
    record = size = epoch = 0
    if leads():
        error = failure(fs)
        word = descriptors.look_up(fs, fd, Descriptor.OPEN)
        record = error if error else word if word < 0 else descriptors.record_of(word)
        if record >= 0:
            size, epoch = files.snapshot(fs, record)
    return share(size if size < 0 else record), shuffle(size, 0), shuffle(epoch, 0)


@device
def _check_buffer(address: Address, size_bytes: int, offset: int) -> int:
    if size_bytes == STRIDED:
        return -(errno.EINVAL | Reason.STRIDED)
    if offset < 0 or size_bytes < 0:
        return -(errno.EINVAL | Reason.NEGATIVE)
    if size_bytes and is_local(address):
        return -(errno.EFAULT | Reason.LOCAL)
    return 0


@outlined
def open_checked(fs: Fs, path: Address, length: int, flags: int) -> int:
    if flags & os.O_TRUNC:
        return -(errno.EINVAL | Reason.TRUNCATE)
    if flags != O_RDONLY:
        return -(errno.EINVAL | Reason.FLAGS)
    error = share(failure(fs) if leads() else 0)
    return error if error else descriptors.open_path(fs, path, length, flags)


@outlined
def gopen(fs: Fs, path: Address, size_bytes: int, flags: int) -> int:
    length = paths.measure(path, size_bytes) if agree(path, size_bytes, flags, 0) else _DISAGREE
    result = length if length < 0 else open_checked(fs, path, length, flags)
    return _finish_path(fs, Call.GOPEN, path, length, result)


@outlined
def gclose(fs: Fs, fd: int) -> int:
    result, taken = descriptors.close(fs, fd) if agree(fd, 0, 0, 0) else (_DISAGREE, False)
    result = _finish(fs, Call.GCLOSE, fd, result)
    if taken:
        descriptors.free(fs, fd)
    return result


@device
def gread(fs: Fs, fd: int, target: Address, size_bytes: int, offset: int) -> int:
    result = _check_buffer(target, size_bytes, offset) if agree(fd, target, size_bytes, offset) else _DISAGREE
    if result == 0:
        record, size, epoch = view_file(fs, fd)
        result = record if record < 0 else read(fs, record, size, epoch, target, offset, size_bytes)
    return _finish(fs, Call.GREAD, fd, result)


@device
def gfsize(fs: Fs, fd: int) -> int:
    record, size, _ = view_file(fs, fd) if agree(fd, 0, 0, 0) else (_DISAGREE, 0, 0)
    return _finish(fs, Call.GFSIZE, fd, record if record < 0 else size)


INLINED = (gread, gfsize)
