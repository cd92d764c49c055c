"""Asking the server about an inode, and taking the file's size from its replies.

Each reply that gives a size has a version, and one older than the inode's is ignored. A new version raises the epoch,
unless `changes` has taken it.
While the inode is WRITING the host may lack bytes, so a reply can only raise its size. One that gives less than the
host is known to have had is either old or tells of another program's truncation, so the server is asked again.
"""

from gpufs.device.files.report import record_of
from gpufs.device.io.flush import flush
from gpufs.device.layout import MAX_FILE_BYTES, REMEMBERED, Completion, Fs, Inode
from gpufs.device.rpc import ring, slots
from gpufs.device.tables import inodes
from gpufs.device.tables.inodes import get, put, team_get
from gpufs.device.warp.atomics import atomic_cas_acquire
from gpufs.device.warp.linkage import by_lane, by_team, outlined_by_team
from gpufs.device.warp.memory import fence, store_host_release
from gpufs.device.warp.team import broadcast, leads
from rpc_server.wire.protocol import Op


@outlined_by_team
def ask(fs: Fs, op: int, first: int, second: int) -> int:
    return ring.exchange(fs, slots.claim_for_metadata(fs), op, first, second)


@by_team
def query(fs: Fs, op: int, first: int, second: int) -> tuple[int, int, int]:
    """Make a metadata request with no path, and return its three results."""
    return ring.take_results(fs, ask(fs, op, first, second))


@by_lane
def _tell_host(fs: Fs, inode: int, version: int) -> None:
    """Announce a file's new version if it has another open. It may be an array's, whose header the host must check."""
    if get(fs, inode, Inode.OPENS) > 1:
        store_host_release(record_of(fs, REMEMBERED) + Completion.REVISION, version)


@by_lane
def take_growth(fs: Fs, inode: int, version: int, size: int) -> None:
    """With the lock, take a version whose changes have been forgotten piece by piece. It has cut nothing off."""
    size = min(size, MAX_FILE_BYTES)
    put(fs, inode, Inode.VERSION, version)
    inodes.raise_to(fs, inode, Inode.HOST_SIZE, size)
    fence()  # A miss that sees the new size must not take the new bytes for a hole.
    inodes.raise_to(fs, inode, Inode.SIZE, size)
    _tell_host(fs, inode, version)


@by_lane
def apply_version(fs: Fs, inode: int, version: int, size: int) -> None:
    """With the lock, take the size from a reply, unless a later one has been seen."""
    known = get(fs, inode, Inode.VERSION)
    writing = get(fs, inode, Inode.WRITING) != 0
    if version > known or (version == known and not writing and size != get(fs, inode, Inode.SIZE)):
        put(fs, inode, Inode.VERSION, version)
        inodes.resize(fs, inode, size, writing)
        if known:
            _tell_host(fs, inode, version)


@by_team
def _shrink_to_host(fs: Fs, inode: int) -> None:
    """With the lock, take the size that the host's file has once the dirty bytes are in it, if they can be written.

    A call that began before this is as unordered as it would be with a `gftruncate`.
    """
    if leads(fs):
        inodes.begin_resize(fs, inode)
    old_size = team_get(fs, inode, Inode.SIZE)
    # A size past what the host has been sent is that of an append under way, which will grow the file again.
    if flush(fs, inode, 0) == 0 and old_size <= team_get(fs, inode, Inode.HOST_SIZE):
        result, version, size = query(fs, Op.MEASURE, inode, 0)
        if result >= 0 and leads(fs):
            size = min(size, MAX_FILE_BYTES)
            put(fs, inode, Inode.VERSION, version)
            atomic_cas_acquire(inodes.field(fs, inode, Inode.SIZE), old_size, size)  # Unless such a call has raised it.
            fence()  # As in `inodes.resize`.
            put(fs, inode, Inode.HOST_SIZE, size)
    if leads(fs):
        inodes.end_resize(fs, inode)


@outlined_by_team
def follow_truncation(fs: Fs, inode: int) -> int:
    """With the lock, shrink a WRITING inode if another program has truncated its file. Return 0."""
    host_size = team_get(fs, inode, Inode.HOST_SIZE)
    result, _, size = query(fs, Op.MEASURE, inode, 0)
    if result >= 0 and size < host_size:
        _shrink_to_host(fs, inode)
    return 0


@by_team
def take_size(fs: Fs, inode: int, version: int, size: int) -> None:
    """With the lock, take the size from a reply that may have been made before some of this mount's writes."""
    is_short = False
    if leads(fs):
        writing, host_size = get(fs, inode, Inode.WRITING), get(fs, inode, Inode.HOST_SIZE)
        is_short = writing != 0 and size < host_size and version >= get(fs, inode, Inode.VERSION)
        apply_version(fs, inode, version, size)
    if broadcast(fs, is_short):
        follow_truncation(fs, inode)
