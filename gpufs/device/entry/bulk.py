"""The device's part in `File.read` and `File.write`. All of it is per warp.

Both act as O_NOCACHE does, so a long transfer evicts nothing and a write is in the file when it ends; but a read takes
the pages that are cached from the cache. `move_array` moves the bytes of an array on the GPU. Those of an array on the
host are moved by the host, between `begin_on_host` and, for a write, `end_on_host`.
"""

from gpufs.device.entry.calls import view_file
from gpufs.device.entry.lane_calls import write_viewed
from gpufs.device.files.report import where
from gpufs.device.io import verify
from gpufs.device.io.flush import flush_range
from gpufs.device.io.ranges import read_ranges
from gpufs.device.io.read import read_if_cached
from gpufs.device.io.write import grow
from gpufs.device.layout import Client, Descriptor, Fs, Mailbox, Outcome, State
from gpufs.device.tables import descriptors, inodes
from gpufs.device.warp.linkage import device, outlined
from gpufs.device.warp.primitives import (
    LANES,
    WORD_BYTES,
    Address,
    atomic_max,
    ballot,
    lane_id,
    load_host,
    store_host,
    store_host_pair,
    warp_id,
)
from gpufs.device.warp.team import leads, share

PIECE_BYTES = 4096
STEP_BYTES = LANES * PIECE_BYTES


@device
def _move(fs: Fs, fd: int, writes: int, buffer: Address, offset: int, length: int) -> int:
    """Returns the count or error of each lane's own range."""
    word, size, epoch = view_file(fs, fd, Descriptor.WRITES + 0 if writes else Descriptor.READS + 0)
    if word < 0:
        return word
    word |= Descriptor.UNCACHED
    if writes:
        return write_viewed(fs, word, size, epoch, buffer, offset, length)
    length = max(0, min(length, size - offset))
    cached = read_if_cached(fs, descriptors.inode_of(word), epoch, buffer, offset, length)
    done = read_ranges(fs, fd, word, size, epoch, buffer + cached, offset + cached, length - cached)
    return done if done < 0 else cached + done


@outlined
def move_bytes(fs: Fs, fd: int, writes: int, buffer: Address, offset: int, length: int, number: int, warps: int) -> int:
    end, outcome = offset + length, fs.host + Client.OUTCOMES + number * Outcome.BYTES
    step = (offset & -PIECE_BYTES) + warp_id() * STEP_BYTES
    while step < end:
        start = max(offset, step + lane_id() * PIECE_BYTES)
        wanted = max(0, min(end, step + (lane_id() + 1) * PIECE_BYTES) - start)
        done = _move(fs, fd, writes, buffer + start - offset, start, wanted)
        if done < 0:
            store_host_pair(outcome + Outcome.ERROR, -done, where(fs, done, fd, 0))
        elif done != wanted:
            atomic_max(fs.state + State.SHORTFALLS + number * WORD_BYTES, end - start - done)
            store_host(outcome + Outcome.IS_SHORT, 1)
        step = end if ballot(fs, done != wanted) else step + warps * STEP_BYTES
    return 0


@device
def move_array(fs: Fs, fd: int, writes: int, buffer: Address, offset: int, length: int, number: int, warps: int) -> int:
    """The kernel, which tells the Outcome of this number how it went."""
    return move_bytes(fs, fd, writes, buffer, offset, length, number, warps)


@device
def begin_on_host(fs: Fs, fd: int, offset: int, writes: bool) -> int:
    """Write back the range whose length is in the mailbox, and fill that in. Returns the file's size or an error."""
    mailbox = fs.host + Client.MAILBOX
    word, size, _ = view_file(fs, fd, Descriptor.WRITES + 0 if writes else Descriptor.READS + 0)
    if word < 0:
        return word
    inode, end = descriptors.inode_of(word), offset + share(fs, load_host(mailbox + Mailbox.LENGTH))
    if writes and leads(fs):
        inodes.note_written(fs, inode, offset, end)
    has_holes = inodes.is_being_written(fs, inode)
    flushed = flush_range(fs, inode, offset, end)
    if leads(fs):
        store_host(mailbox + Mailbox.INODE, inode)
        store_host(mailbox + Mailbox.HAS_HOLES, 1 if has_holes else 0)
        store_host(mailbox + Mailbox.IS_CURRENT, 1 if flushed == 0 and (writes or not verify.covers(fs, inode)) else 0)
    return size


@device
def end_on_host(fs: Fs, fd: int, end: int) -> int:
    """The host has written bytes that end here. Returns 0 or an error."""
    word, size, _ = view_file(fs, fd, Descriptor.WRITES)
    if word >= 0 and leads(fs):
        inodes.invalidate(fs, descriptors.inode_of(word))
        grow(fs, descriptors.inode_of(word), size, end)
    return min(word, 0)
