"""A file that is pinned in host memory, which warps read with no server for as long as it has not changed."""

from gpufs.device.layout import Counter, Detail, Fs, Inode
from gpufs.device.tables import descriptors, inodes
from gpufs.device.tables.descriptors import fd_of, inode_of
from gpufs.device.values import Address, Span
from gpufs.device.warp.copy import copy_out
from gpufs.device.warp.lanes import grid_threads
from gpufs.device.warp.linkage import by_lane, by_team
from gpufs.device.warp.memory import prefetch
from gpufs.device.warp.team import count, leads, prefix_sum

_FEW_THREADS = 512  # More keep the host busy translating, and a second look at each row would halve their speed.


@by_lane
def is_current(fs: Fs, word: int, end: int) -> bool:
    """Whether the pin of a PINNED descriptor has the file's bytes of a range that ends here."""
    fd, changes = fd_of(word), inodes.get(fs, inode_of(word), Inode.CHANGES)
    pin_changes, pin_end = descriptors.detail(fs, fd, Detail.PIN_CHANGES), descriptors.detail(fs, fd, Detail.PIN_END)
    return changes == pin_changes and end <= pin_end


@by_lane
def address_of(fs: Fs, word: int, offset: int) -> Address:
    return descriptors.detail(fs, fd_of(word), Detail.PIN_ADDRESS) + offset


@by_team
def begin(fs: Fs, source: Address, total_bytes: int) -> None:
    """Count the bytes that the team is about to copy from each per-lane address of a pin, unless 0."""
    if source and grid_threads() <= _FEW_THREADS:
        prefetch(source)  # The host translates all the rows' addresses at once, not a burst at a time.
    if leads(fs):
        count(fs, Counter.BYTES_FETCHED, total_bytes)


@by_team
def read(fs: Fs, word: int, span: Span) -> None:
    """Copy each per-lane span, which may be empty, from the pin of its descriptor."""
    source = address_of(fs, word, span.offset) if span.length else 0
    begin(fs, source, prefix_sum(fs, span.length)[1])
    copy_out(fs, span.buffer, source, span.length, 1)
