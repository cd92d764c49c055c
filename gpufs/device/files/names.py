"""The calls on paths, other than `gopen`. The server does all of their work."""

import errno

from gpufs.device.files import lifecycle, paths
from gpufs.device.layout import Fs
from gpufs.device.rpc import ring
from gpufs.device.rpc.wait import agreed_failure
from gpufs.device.warp.linkage import device, outlined
from gpufs.device.warp.primitives import Address
from gpufs.device.warp.team import leads, release_fence, share
from rpc_server.wire.protocol import PATH_BYTES, Mark, Op


@device
def _stage(fs: Fs, path: Address, length: int) -> int:
    """Per warp. A slot that holds the path, or an error."""
    error = agreed_failure(fs)
    slot = error if error else ring.claim_metadata_slot(fs)
    if slot >= 0:
        paths.put(ring.metadata_staging(fs, slot), path, length)
    return slot


@outlined
def change_name(fs: Fs, op: int, path: Address, length: int, second: Address, second_length: int) -> int:
    """Per warp. UNLINK, RENAME or MKDIR. Returns 0 or an error."""
    slot = _stage(fs, path, length)
    if slot >= 0:
        paths.put(ring.metadata_staging(fs, slot) + PATH_BYTES, second, second_length)
    reply, version, size = ring.call(fs, slot, op, second_length, length)
    if reply < 0 or reply & Mark.SCRATCH == 0:
        return reply
    # A scratch file lost its name. The name's open reference ends as an open does, and the file with it if it was the last.
    inode = lifecycle.hold(fs, reply, version, size, 1, 0)
    return inode if inode < 0 else lifecycle.close_inode(fs, inode, 0)


@device
def list_folder(fs: Fs, path: Address, length: int, index: int, target: Address, size_bytes: int) -> int:
    """Per warp. The name's length, or an error."""
    slot = _stage(fs, path, length)
    status = slot if slot < 0 else ring.exchange(fs, slot, Op.LIST, index, length)
    if status < 0:
        return status
    result = share(fs, ring.result(fs, slot, 0) if leads(fs) else 0)
    if result > 0 and result >= size_bytes:
        result = -errno.ERANGE
    if result >= 0:
        paths.put(target, ring.metadata_staging(fs, slot) + PATH_BYTES, min(result + 1, size_bytes))
    release_fence(fs)
    ring.release_slot(fs, slot)
    return result
