"""Reading or writing a range a lane, each by the way that its descriptor asks for. All of it is per team.

- A PINNED descriptor is read from host memory, for as long as its file has not changed.
- For an UNCACHED one the host is made current for the range first. Where it cannot be, the cache serves after all.
- The rest go through the cache.

Of a protected file, `verify` reads what the first two would.

A *file* here is what `descriptors.view_file` gave the lane: a descriptor's word, a size and an epoch. Every argument is
the lane's own. A lane with nothing to do gives a length of 0, and its word may then be an error.
"""

from gpufs.device.io import direct, verify
from gpufs.device.io.flush import flush_range
from gpufs.device.io.read import read_scattered
from gpufs.device.io.write import grow, write_scattered
from gpufs.device.layout import NONE, Counter, Descriptor, Detail, Fs, Inode
from gpufs.device.tables import descriptors, inodes
from gpufs.device.warp.copy import deliver
from gpufs.device.warp.linkage import device, outlined_for_teams
from gpufs.device.warp.primitives import (
    Address,
    ballot,
    first_bit,
    grid_threads,
    lane_id,
    load_acquire,
    prefetch,
    shuffle,
    sync,
)
from gpufs.device.warp.team import count, leads, sums
from rpc_server.wire.protocol import Op

_FEW_THREADS = 512  # More keep the host busy translating, and a second look at each row would halve their speed.


@device
def _make_current(fs: Fs, inode: int, offset: int, length: int) -> int:
    """Write back the pages of each lane's own range. Returns its own 0, STILL_MAPPED or error."""
    is_dirty = fs.masks != 0 and length != 0 and load_acquire(inodes.field(fs, inode, Inode.DIRTY)) != 0
    lanes = ballot(fs, is_dirty)
    own = 0
    while lanes:
        lane = first_bit(lanes)
        lanes &= lanes - 1
        start = shuffle(fs, offset, lane)
        outcome = flush_range(fs, shuffle(fs, inode, lane), start, start + shuffle(fs, length, lane))
        own = outcome if lane == lane_id() else own
    return own


@device
def is_pinned(fs: Fs, fd: int, word: int, end: int) -> bool:
    """Per lane. Whether host memory has the file's bytes of a range that ends here."""
    if word & Descriptor.PINNED == 0:
        return False
    changes = inodes.get(fs, descriptors.inode_of(word), Inode.CHANGES)
    pin_changes, pin_end = descriptors.detail(fs, fd, Detail.PIN_CHANGES), descriptors.detail(fs, fd, Detail.PIN_END)
    return changes == pin_changes and end <= pin_end


@device
def _read_pinned(fs: Fs, fd: int, target: Address, offset: int, length: int) -> None:
    source = descriptors.detail(fs, fd, Detail.PIN_ADDRESS) + offset if length else 0
    if length and grid_threads() <= _FEW_THREADS:
        prefetch(source)  # The host translates all the rows' addresses at once, not a burst at a time.
    deliver(fs, target, source, length)
    fetched = sums(fs, length)[1]
    if leads(fs):
        count(fs, Counter.BYTES_FETCHED, fetched)


@outlined_for_teams
def read_ranges(fs: Fs, fd: int, word: int, size: int, epoch: int, target: Address, offset: int, length: int) -> int:
    """Returns the lane's own count or error."""
    length = max(0, min(length, size - offset))
    inode = descriptors.inode_of(word) if length else 0
    done = 0
    pinned = length != 0 and is_pinned(fs, fd, word, offset + length)
    checked = length != 0 and verify.covers(fs, inode)
    if ballot(fs, pinned and not checked):
        done, length = (length, 0) if pinned and not checked else (0, length)
        _read_pinned(fs, fd, target, offset, done)
    uncached = length if word & Descriptor.UNCACHED or pinned else 0
    if ballot(fs, uncached):
        uncached = uncached if _make_current(fs, inode, offset, uncached) >= 0 else 0
        done += direct.transfer(fs, Op.READ + 0, inode, target, offset, 0 if checked else uncached)
        if ballot(fs, checked):
            pinned_fd = fd if pinned else NONE
            done += verify.transfer_verified(fs, pinned_fd, inode, target, offset, uncached if checked else 0)
    return done + read_scattered(fs, inode, size, epoch, target, offset, length - uncached)


@outlined_for_teams
def write_ranges(fs: Fs, word: int, size: int, epoch: int, source: Address, offset: int, length: int) -> int:
    """Of ranges that were noted as written. Returns the lane's own count or error."""
    inode = descriptors.inode_of(word) if length else 0
    done = 0
    uncached = length if word & Descriptor.UNCACHED else 0
    if ballot(fs, uncached):
        # A page that is still dirty would later be written back over these bytes.
        uncached = uncached if _make_current(fs, inode, offset, uncached) == 0 else 0
        done = direct.transfer(fs, Op.WRITE + 0, inode, source, offset, uncached)
        sync(fs)
        if done > 0:
            grow(fs, inode, size, offset + done)
    return done + write_scattered(fs, inode, size, epoch, source, offset, length - uncached)
