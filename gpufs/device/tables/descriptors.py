"""Looking descriptors up. Each `gopen` gets a word of its own, so a second `gclose` or a late `gread` is caught.

A word is free, then TAKEN while its open is under way, then OPEN too, then only TAKEN again while it closes. It holds
the fd that it was opened as, whose generation changes with each use. Each mount has its own range of fds, so
another mount's matches no word.
"""

import errno

from gpufs.device.codes import ERRNO_MASK, Reason
from gpufs.device.layout import FD_SHIFT, INODE_MASK, INODE_SHIFT, WRITES_CELLS, Descriptor, Detail, Fs, State
from gpufs.device.rpc.wait import failure
from gpufs.device.tables import inodes
from gpufs.device.values import NO_FILE, Address, File
from gpufs.device.warp.lanes import shuffle
from gpufs.device.warp.linkage import by_lane, by_warp
from gpufs.device.warp.memory import load, load_acquire
from gpufs.device.warp.primitives import WORD_BYTES
from gpufs.device.warp.team import broadcast, leads


@by_lane
def word_offset(fs: Fs, fd: int) -> int:
    """Where a descriptor lies in a table that has a word for each."""
    return (fd & fs.index_mask) * WORD_BYTES


@by_lane
def word_address(fs: Fs, fd: int) -> Address:
    return fs.state + State.DESCRIPTORS + word_offset(fs, fd)


@by_lane
def detail_address(fs: Fs, fd: int) -> Address:
    return fs.state + State.DESCRIPTORS + fs.max_open * WORD_BYTES + (fd & fs.index_mask) * Detail.BYTES


@by_lane
def detail(fs: Fs, fd: int, field: int) -> int:
    """Load a field of the Detail of a descriptor that `is_in_range`."""
    return load(detail_address(fs, fd) + field)


@by_lane
def is_in_range(fs: Fs, fd: int) -> bool:
    return fd & fs.index_mask < fs.max_open


@by_lane
def inode_of(word: int) -> int:
    return (word >> INODE_SHIFT) & INODE_MASK


@by_lane
def fd_of(word: int) -> int:
    return word >> FD_SHIFT


@by_lane
def is_cached(word: int) -> bool:
    """Whether this is no error, but the word of a descriptor whose reads go through the cache."""
    return word >= 0 and word & (Descriptor.UNCACHED | Descriptor.PINNED) == 0


@by_lane
def writes_cells(file: File) -> bool:
    """Whether a file may have dirty cells, which any other call must first write back."""
    return file.epoch & WRITES_CELLS != 0


@by_lane
def look_up(fs: Fs, fd: int, state: int) -> int:
    """The descriptor's word if it has the bit `state`, or an error."""
    if -ERRNO_MASK <= fd < 0:
        return -(-fd | Reason.FAILED_OPEN)
    if not is_in_range(fs, fd):
        return -errno.EBADF
    word = load_acquire(word_address(fs, fd))
    return word if word & state and fd_of(word) == fd else -errno.EBADF


@by_lane
def get_file(fs: Fs, fd: int, needed: int, waits: bool = True) -> File:
    """Look up a descriptor that must have the bits `needed`, and take an `inodes.snapshot` of its file."""
    error = failure(fs)
    word = look_up(fs, fd, Descriptor.OPEN)
    if error or word < 0 or word & needed != needed:
        return File(error if error else word if word < 0 else -errno.EBADF, 0, 0)
    size, epoch = inodes.snapshot(fs, inode_of(word), waits)
    return File(size if size < 0 else word, size, epoch)


@by_warp
def get_file_for_warp(fs: Fs, fd: int, needed: int, waits: bool = True) -> File:
    """`get_file`, as the leader sees it."""
    file = get_file(fs, fd, needed, waits) if leads(fs) else NO_FILE
    return File(broadcast(fs, file.word), shuffle(fs, file.size, 0), shuffle(fs, file.epoch, 0))
