"""Making a mount the one that appends to a file.

Appends take their ranges from the inode's size, with no request. So the first has the server take the file's append
lock, and give the size anew. The lock goes when the inode stops WRITING.
"""

import errno

from gpufs.device.codes import Reason
from gpufs.device.files.sizes import query, take_size
from gpufs.device.layout import MAX_FILE_BYTES, Appending, Descriptor, Fs, Inode
from gpufs.device.rpc.wait import LONGEST_PAUSE_NS, back_off
from gpufs.device.tables import inodes
from gpufs.device.tables.descriptors import get_file, get_file_for_warp, inode_of
from gpufs.device.tables.inodes import put, team_get
from gpufs.device.values import NONE, File
from gpufs.device.warp.lanes import ballot, first_bit, shuffle
from gpufs.device.warp.linkage import by_team, by_warp, outlined_by_team
from gpufs.device.warp.memory import fence, load_acquire
from gpufs.device.warp.team import broadcast, leads, prefix_sum
from rpc_server.wire.protocol import Op


@by_team
def _is_at_end(fs: Fs, inode: int) -> bool:
    return team_get(fs, inode, Inode.APPENDING) == Appending.AT_END


@by_team
def _find_end(fs: Fs, inode: int) -> int:
    """With the lock, get the file's append lock and its size. Return 0 or an error."""
    result, version, size = query(fs, Op.APPEND, inode, 0)
    if result < 0:
        return -(errno.EBUSY | Reason.APPENDER) if result == -errno.EBUSY else result
    if size != team_get(fs, inode, Inode.HOST_SIZE):  # Else no one took a turn, and the cached pages stay.
        take_size(fs, inode, version, size)
    if leads(fs):
        fence()  # A warp that sees the state must see the size.
        put(fs, inode, Inode.APPENDING, Appending.AT_END + 0)
    return 0


@outlined_by_team
def begin_appending(fs: Fs, inode: int) -> int:
    """Make an inode AT_END, or wait for the team that does, with no turn at the lock. Return 0 or an error."""
    since_ns = 0
    while since_ns >= 0 and not _is_at_end(fs, inode):
        if broadcast(fs, leads(fs) and inodes.try_lock(fs, inode)):
            result = 0 if _is_at_end(fs, inode) else _find_end(fs, inode)
            inodes.unlock(fs, inode)
            return result
        since_ns = back_off(fs, since_ns, LONGEST_PAUSE_NS)
    return min(since_ns, 0)


@by_warp
def ready_to_append(fs: Fs, fd: int, file: File) -> File:
    """The file of a writable descriptor, once its size is where to append; or an error."""
    if _is_at_end(fs, inode_of(file.word)):
        return file
    error = begin_appending(fs, inode_of(file.word))
    return File(error, 0, 0) if error else get_file_for_warp(fs, fd, Descriptor.WRITES)


@by_team
def lanes_ready_to_append(fs: Fs, fd: int, file: File, length: int) -> File:
    """`ready_to_append` for each per-lane file, unless that is an error or the length is 0."""
    inode = inode_of(file.word) if file.word >= 0 and length else NONE
    lanes = ballot(fs, inode != NONE and load_acquire(inodes.field(fs, inode, Inode.APPENDING)) != Appending.AT_END)
    while lanes:
        its_inode = shuffle(fs, inode, first_bit(lanes))
        error = begin_appending(fs, its_inode)
        if inode == its_inode:
            file = File(error, 0, 0) if error else get_file(fs, fd, Descriptor.WRITES)
        lanes &= ~ballot(fs, inode == its_inode)
    return file


@by_team
def take_ranges(fs: Fs, inode: int, length: int) -> int:
    """Give each per-lane length, unless 0, a range at the end of its inode, and return its offset.

    The ranges of one file follow each other in the order of the lanes, and cost one atomic together.
    """
    lanes, offset = ballot(fs, length), 0
    while lanes:
        its_inode = shuffle(fs, inode, first_bit(lanes))
        is_ours = length != 0 and inode == its_inode
        before, total = prefix_sum(fs, length if is_ours else 0)
        start = 0
        if leads(fs):
            start = inodes.add(fs, its_inode, Inode.SIZE, total)
            if start + total > MAX_FILE_BYTES:  # The lanes that do not fit will fail.
                inodes.add(fs, its_inode, Inode.SIZE, -min(total, start + total - MAX_FILE_BYTES))
            inodes.note_written(fs, its_inode, start, min(start + total, MAX_FILE_BYTES))  # Or each lane would.
        start = broadcast(fs, start)
        offset = start + before if is_ours else offset
        lanes &= ~ballot(fs, is_ours)
    return offset
