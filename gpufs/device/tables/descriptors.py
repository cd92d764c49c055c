"""The descriptor table. Each `gopen` gets a word of its own, so a second `gclose` or a late `gread` is caught.

A word is free, then TAKEN while its open is under way, then OPEN too, then only TAKEN again while it closes. Its
generation changes with each use, and is part of the number that the kernel holds.
"""

import errno

from gpufs.device.files import lifecycle, single_flight
from gpufs.device.layout import ERRNO_MASK, TAKEN, Counter, Descriptor, Detail, Fs, Reason, State
from gpufs.device.rpc.wait import claim_any, failure
from gpufs.device.tables import inodes
from gpufs.device.warp.linkage import device
from gpufs.device.warp.primitives import (
    WORD_BYTES,
    Address,
    atomic_add,
    atomic_cas_acquire,
    fence,
    load,
    load_acquire,
    store,
)
from gpufs.device.warp.team import count, leads, share
from rpc_server.wire.protocol import ACCESS_MASK, O_NOCACHE, O_RDONLY, O_WRONLY, Extent

_INDEX_MASK = (1 << Descriptor.INDEX_BITS) - 1


def word_offset(fd: int) -> int:
    """In a table with a word for each descriptor."""
    return (fd & _INDEX_MASK) * WORD_BYTES


_word_offset = device(word_offset)


@device
def _word(fs: Fs, fd: int) -> Address:
    return fs.state + State.DESCRIPTORS + _word_offset(fd)


def detail_address(fs: Fs, fd: int) -> Address:
    return fs.state + State.DESCRIPTORS + fs.max_open * WORD_BYTES + (fd & _INDEX_MASK) * Detail.BYTES


_detail_address = device(detail_address)


@device
def inode_of(word: int) -> int:
    """Per lane."""
    return word >> Descriptor.INODE_SHIFT & Extent.INODE_MASK


@device
def look_up(fs: Fs, fd: int, state: int) -> int:
    """Per lane. The descriptor's word if it has the bit `state`, or an error."""
    if -ERRNO_MASK <= fd < 0:
        return -(-fd | Reason.FAILED_OPEN)
    if not is_in_range(fs, fd):
        return -errno.EBADF
    word = load_acquire(_word(fs, fd))
    if word & state == 0 or word >> Descriptor.GENERATION_SHIFT != fd >> Descriptor.INDEX_BITS:
        return -errno.EBADF
    return word


@device
def detail(fs: Fs, fd: int, field: int) -> int:
    """Per lane. A field of the Detail of a descriptor whose index is in range."""
    return load(_detail_address(fs, fd) + field)


@device
def is_in_range(fs: Fs, fd: int) -> bool:
    """Per lane."""
    return fd & _INDEX_MASK < fs.max_open


@device
def view_file(fs: Fs, fd: int, needed: int, waits: bool = True) -> tuple[int, int, int]:
    """Per lane. The word of a descriptor that has these bits, or an error; then `inodes.snapshot`."""
    error = failure(fs)
    word = look_up(fs, fd, Descriptor.OPEN)
    if error or word < 0 or word & needed != needed:
        return error if error else word if word < 0 else -errno.EBADF, 0, 0
    size, epoch = inodes.snapshot(fs, inode_of(word), waits)
    return size if size < 0 else word, size, epoch


@device
def _reserve(fs: Fs) -> int:
    """Per lane. Where to look for a free word, or an error."""
    if atomic_add(fs.state + State.OPEN_COUNT, 1) >= fs.max_open:
        atomic_add(fs.state + State.OPEN_COUNT, -1)
        return -(errno.EMFILE | Reason.MAX_OPEN)
    return atomic_add(fs.state + State.NEXT_DESCRIPTOR, 1) % fs.max_open


@device
def _publish(fs: Fs, index: int, inode: int, flags: int) -> int:
    """Per lane. Returns the descriptor."""
    generation = (load(_word(fs, index)) >> Descriptor.GENERATION_SHIFT) % Descriptor.GENERATIONS + 1
    fence()  # A warp that is handed the descriptor must see the inode as this open left it.
    word = generation << Descriptor.GENERATION_SHIFT | inode << Descriptor.INODE_SHIFT | Descriptor.OPEN | TAKEN
    if flags & ACCESS_MASK != O_WRONLY:
        word |= Descriptor.READS
    if flags & ACCESS_MASK != O_RDONLY:
        word |= Descriptor.WRITES
    if flags & O_NOCACHE:
        word |= Descriptor.UNCACHED
    store(_word(fs, index), word)
    count(fs, Counter.OPENS, 1)
    return generation << Descriptor.INDEX_BITS | index


@device
def free(fs: Fs, fd: int) -> None:
    """Per warp. Of a word that is TAKEN and not OPEN."""
    if leads(fs):
        atomic_add(_word(fs, fd), -TAKEN)
        atomic_add(fs.state + State.OPEN_COUNT, -1)


@device
def open_path(fs: Fs, path: Address, length: int, flags: int) -> int:
    """Per warp. A descriptor, or an error."""
    start = share(fs, _reserve(fs) if leads(fs) else 0)
    index = start if start < 0 else claim_any(fs, fs.state + State.DESCRIPTORS, fs.max_open, start)
    if index < 0:
        return index
    inode = single_flight.open_inode(fs, path, length, flags & ~O_NOCACHE)
    if inode < 0:
        free(fs, index)
        return inode
    return share(fs, _publish(fs, index, inode, flags) if leads(fs) else 0)


@device
def _shut(fs: Fs, fd: int) -> int:
    """Per lane. Of two closes, only one gets the word."""
    word = look_up(fs, fd, Descriptor.OPEN)
    if word >= 0 and atomic_cas_acquire(_word(fs, fd), word, word - Descriptor.OPEN) != word:
        return -errno.EBADF
    return word


@device
def close(fs: Fs, fd: int) -> tuple[int, bool]:
    """Per warp. Returns 0 or an error, and whether the caller is to `free` the descriptor, error or not."""
    word = share(fs, _shut(fs, fd) if leads(fs) else 0)
    if word < 0:
        return word, False
    return lifecycle.close_inode(fs, inode_of(word), word & Descriptor.WRITES), True
