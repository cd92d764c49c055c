"""Remembering an error for the host to raise. The first one stays until the host has taken it."""

import errno

from gpufs.device.layout import ERRNO_MASK, NONE, TAG_BITS, TAKEN, Client, Fs, Inode, Reason, Report, State
from gpufs.device.tables import descriptors, inodes
from gpufs.device.warp.linkage import device, outlined_for_lanes
from gpufs.device.warp.primitives import (
    Address,
    atomic_cas_acquire,
    load,
    load_byte,
    load_host,
    store_byte,
    store_host,
    store_host_release,
    sync,
    warp_id,
)
from rpc_server.wire.protocol import BLOCK_SHIFT


@device
def where(fs: Fs, error: int, fd: int, row: int) -> int:
    """Per lane. As Report.WHERE, for the error of a call on this descriptor."""
    word = descriptors.look_up(fs, fd, TAKEN) if error == -(errno.EIO | Reason.CORRUPT) else NONE
    if word < 0:
        return row
    return inodes.get(fs, descriptors.inode_of(word), Inode.PROTECTION) >> TAG_BITS << BLOCK_SHIFT


@outlined_for_lanes
def remember(fs: Fs, call: int, error: int, fd: int, inode: int, row: int, path: Address, length: int) -> None:
    """Per lane, since the warp may be missing some. Of `inode` and `length`, what is not known is NONE."""
    if load(fs.state + State.REPORT_TAKEN) or atomic_cas_acquire(fs.state + State.REPORT_TAKEN, 0, 1):
        return
    report = fs.host + Client.REPORT
    word = descriptors.look_up(fs, fd, TAKEN)
    if word >= 0:
        inode = descriptors.inode_of(word)
    store_host(report + Report.ERROR, -error)
    store_host(report + Report.CALL, call)
    store_host(report + Report.WARP, warp_id())
    store_host(report + Report.FD, fd)
    store_host(report + Report.INODE, inode)
    store_host(report + Report.VERSION, inodes.get(fs, inode, Inode.VERSION) if inode != NONE else 0)
    store_host(report + Report.WHERE, where(fs, error, fd, row))
    store_host(report + Report.PATH_LENGTH, length)
    for index in range(length):
        store_byte(report + Report.PATH + index, load_byte(path + index))
    store_host_release(report + Report.SERIAL, load_host(report + Report.SERIAL) + 1)


@device
def finish(fs: Fs, call: int, fd: int, inode: int, row: int, result: int) -> int:
    """Per team. End a call on a descriptor or a view: remember each lane's own error, and return its `plain` result."""
    if result < 0 and -result & ~ERRNO_MASK != Reason.QUIET:
        remember(fs, call + 0, result, fd, inode, row, 0, NONE)
    sync(fs)
    return plain(result)


@device
def plain(result: int) -> int:
    """Per lane. A result as kernels see it, with no Reason."""
    return result if result >= 0 else -(-result & ERRNO_MASK)
