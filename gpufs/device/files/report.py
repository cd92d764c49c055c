"""The one way for an error to reach the host: a completion record, whose first error stays until the host takes it.

A call that the host waits for has a record of its own. All others, such as those of users' kernels, share REMEMBERED.
"""

import errno
from typing import NamedTuple

from gpufs.device.codes import ERRNO_MASK, Reason
from gpufs.device.files.paths import Path
from gpufs.device.layout import REMEMBERED, TAKEN, Completion, Fs, Inode, State
from gpufs.device.sources import miss
from gpufs.device.tables import descriptors, inodes
from gpufs.device.tables.descriptors import inode_of
from gpufs.device.values import NONE, Address
from gpufs.device.warp.atomics import atomic_cas_acquire
from gpufs.device.warp.lanes import sync, warp_id
from gpufs.device.warp.linkage import by_lane, by_team, by_warp, outlined_by_lane
from gpufs.device.warp.memory import load, load_byte, load_constant, store_byte, store_host, store_host_release
from gpufs.device.warp.primitives import WORD_BYTES


class Subject(NamedTuple):
    """What a call that failed was working on."""

    fd: int
    inode: int  # For a call with no descriptor; or NONE.
    row: int


_NO_PATH = Path(0, NONE)


@by_lane
def record_of(fs: Fs, completion: int) -> Address:
    """The address of the completion record with this number."""
    return load_constant(fs.state + State.COMPLETIONS) + completion * Completion.BYTES


@outlined_by_lane
def report_error(fs: Fs, completion: int, call: int, error: int, subject: Subject, path: Path) -> None:
    """Write an error to a completion record, unless that has one. One lane does it, since the warp may lack some."""
    claim = fs.state + State.ERROR_CLAIMS + completion * WORD_BYTES
    if load(claim) or atomic_cas_acquire(claim, 0, 1):
        return
    record, word = record_of(fs, completion), descriptors.look_up(fs, subject.fd, TAKEN)
    inode = inode_of(word) if word >= 0 else subject.inode
    is_corrupt = error == -(errno.EIO | Reason.CORRUPT) and inode != NONE
    store_host(record + Completion.CALL, call)
    store_host(record + Completion.WARP, warp_id())
    store_host(record + Completion.FD, subject.fd)
    store_host(record + Completion.INODE, inode)
    store_host(record + Completion.VERSION, inodes.get(fs, inode, Inode.VERSION) if inode != NONE else 0)
    store_host(record + Completion.WHERE, miss.fault_offset(fs, inode) if is_corrupt else subject.row)
    store_host(record + Completion.PATH_LENGTH, path.length)
    for index in range(path.length):
        store_byte(record + Completion.DATA + index, load_byte(path.address + index))
    store_host_release(record + Completion.ERROR, -error)  # A host that sees it must see the rest.


@by_lane
def without_reason(result: int) -> int:
    """A result as kernels see it."""
    return result if result >= 0 else -(-result & ERRNO_MASK)


@by_lane
def report(fs: Fs, completion: int, call: int, result: int, subject: Subject) -> int:
    """Report a result if it is an error, and return it as kernels see it."""
    if result < 0 and -result & ~ERRNO_MASK != Reason.QUIET:
        report_error(fs, completion, call, result, subject, _NO_PATH)
    return without_reason(result)


@by_team
def end_call(fs: Fs, call: int, result: int, fd: int, row: int = 0) -> int:
    """End a kernel's call on a descriptor, with a per-lane result."""
    result = report(fs, REMEMBERED, call, result, Subject(fd, NONE, row))
    sync(fs)
    return result


@by_warp
def end_path_call(fs: Fs, call: int, result: int, path: Path) -> int:
    """End a kernel's call on a path. Its failure is only returned, unless it is a misuse or the mount has failed."""
    reason = -result & ~ERRNO_MASK
    if result < 0 and reason != 0 and reason != Reason.MAX_OPEN:
        report_error(fs, REMEMBERED, call, result, Subject(0, NONE, 0), Path(path.address, max(path.length, 0)))
    sync(fs)
    return without_reason(result)
