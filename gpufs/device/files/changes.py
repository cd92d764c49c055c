"""Forgetting only the bytes of a file that other mounts have changed, where the server knows which those are.

The file keeps its epoch, so each frame and cell that overlaps a changed piece must lose VALID. The new bytes are in the
file by then. A fill has its key before it sends its request or checks its pin, so it is either found here or gets them.
"""

from gpufs.device.files.sizes import ask, take_growth
from gpufs.device.layout import WAY_BITS, Fs, Inode, State
from gpufs.device.rpc import ring, slots
from gpufs.device.rpc.wait import LONGEST_PAUSE_NS, back_off
from gpufs.device.tables import cache, cells, inodes
from gpufs.device.warp.atomics import atomic_add
from gpufs.device.warp.lanes import ballot, lane_id
from gpufs.device.warp.linkage import by_warp, outlined_by_warp
from gpufs.device.warp.memory import load_host
from gpufs.device.warp.primitives import LANES, WORD_BYTES
from gpufs.device.warp.team import leads, release_fence
from rpc_server.wire.protocol import BLOCK_BYTES, BLOCK_SHIFT, Mark, Op

_WORTH_SHIFT = 14  # Forgetting a piece takes about as long as fetching 16 KiB again.
_LEAST_PIECES = 4096
_BUSY_TRIES = 48


@by_warp
def _forget_in_page(fs: Fs, inode: int, start: int, end: int) -> None:
    """Forget each per-lane range, which lies in one page and may be empty."""
    is_left, tries, since_ns = start < end, 0, 0
    if is_left:
        cells.forget_bytes(fs, inode, start, end)
    while since_ns >= 0 and tries < _BUSY_TRIES:
        is_left = is_left and not cache.try_outdate(fs, inode, start >> fs.page_shift)
        if ballot(fs, is_left) == 0:
            return
        tries, since_ns = tries + 1, back_off(fs, since_ns, LONGEST_PAUSE_NS)
    if leads(fs):  # A holder of a slot must not wait for a frame for long.
        inodes.invalidate(fs, inode)


@by_warp
def _outdate_copies(fs: Fs, inode: int) -> None:
    """Keep a pin or a prefetch from putting old bytes where the search has been."""
    if leads(fs):
        inodes.add(fs, inode, Inode.CHANGES, 1)
        atomic_add(fs.state + State.WRITE_ENDS, 1)
    release_fence(fs)


@by_warp
def _forget_pieces(fs: Fs, inode: int, slot: int, count: int) -> None:
    _outdate_copies(fs, inode)  # After each reply, which may have a later open's pieces.
    for first in range(0, count, LANES):
        index = first + lane_id()
        piece = load_host(slots.metadata_staging(fs, slot) + index * WORD_BYTES) if index < count else 0
        start = piece >> BLOCK_SHIFT
        end = start + (piece & (BLOCK_BYTES - 1)) + 1 if index < count else start
        while ballot(fs, start < end):
            stop = min(end, ((start >> fs.page_shift) + 1) << fs.page_shift)
            _forget_in_page(fs, inode, start, stop)
            start = stop


@outlined_by_warp
def forget_changes(fs: Fs, inode: int) -> int:
    """With the lock, bring an inode up to its file's latest version with no new epoch, if that can be done. Return 0.

    If not, the inode keeps its version, and so the open's own reply outdates all of the file.
    """
    known = inodes.team_get(fs, inode, Inode.VERSION)
    most = max(_LEAST_PIECES, (fs.set_count << (fs.page_shift + WAY_BITS)) >> _WORTH_SHIFT)
    count, version, size = 1, 0, 0
    while count > 0 and version == 0:
        slot = ask(fs, Op.CHANGES + 0, inode | most << Mark.TAG_SHIFT, known)
        count, version, size = ring.results_of(fs, slot)
        if slot >= 0:
            _forget_pieces(fs, inode, slot, count)
            release_fence(fs)
            slots.release(fs, slot)
    if version and leads(fs):
        take_growth(fs, inode, version, size)
    release_fence(fs)
    return 0
