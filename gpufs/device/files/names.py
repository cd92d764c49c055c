"""The calls on paths, other than `gopen`. The server does all of their work."""

import errno

from gpufs.device.files import lifecycle, paths
from gpufs.device.files.paths import Path
from gpufs.device.layout import Fs
from gpufs.device.rpc import ring, slots
from gpufs.device.rpc.wait import fails_mount, team_failure
from gpufs.device.values import Address
from gpufs.device.warp.linkage import by_warp, outlined_by_warp
from gpufs.device.warp.team import release_fence
from rpc_server.wire.protocol import PATH_BYTES, Mark, Op


@by_warp
def _stage(fs: Fs, path: Path) -> int:
    """Claim a slot and put the path in it. Return the slot, or an error."""
    slot = team_failure(fs) or slots.claim_for_metadata(fs)
    if slot >= 0:
        paths.put(slots.metadata_staging(fs, slot), path)
    return slot


@outlined_by_warp
def change_name(fs: Fs, op: int, path: Path, second: Path) -> int:
    """Make an UNLINK, RENAME or MKDIR request. Return 0 or an error."""
    slot = _stage(fs, path)
    if slot >= 0:
        paths.put(slots.metadata_staging(fs, slot) + PATH_BYTES, second)
    reply, version, size = ring.take_results(fs, ring.exchange(fs, slot, op, second.length, path.length))
    if reply < 0 or reply & Mark.SCRATCH == 0:
        return reply
    # A scratch file lost its name. The name's reference ends as an open does, and the file with it if it was the last.
    inode = lifecycle.hold(fs, reply, version, size, 1, 0)
    return inode if inode < 0 else lifecycle.close_inode(fs, inode, 0)


@by_warp
def list_folder(fs: Fs, path: Path, index: int, target: Address, size_bytes: int) -> int:
    """Copy one of a folder's names to `target`. Return its length, or an error."""
    slot = _stage(fs, path)
    result = ring.results_of(fs, ring.exchange(fs, slot, Op.LIST, index, path.length))[0]
    if fails_mount(result):
        return result
    if result > 0 and result >= size_bytes:
        result = -errno.ERANGE
    if result >= 0:
        paths.put(target, Path(slots.metadata_staging(fs, slot) + PATH_BYTES, min(result + 1, size_bytes)))
    release_fence(fs)
    slots.release(fs, slot)
    return result
