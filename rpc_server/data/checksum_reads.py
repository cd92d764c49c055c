"""Where the checksums of a run of blocks come from, and where they go, in a request that asks for them."""

from rpc_server.data.handles import handle_of
from rpc_server.data.requests import extent
from rpc_server.data.worker_state import Handle, Request
from rpc_server.wire.native import Address, get, inner, load
from rpc_server.wire.protocol import BLOCK_BYTES, BLOCK_SHIFT, CHECKSUM_BYTES
from rpc_server.wire.sidecars import HEADER_BYTES


@inner
def checksums_target(request: Address, first: int, length: int) -> Address:
    """Of a run that is in bounds; or 0 if none are asked for, or it is not whole blocks."""
    _, offset, _, place = extent(request, first)
    if not get(request + Request.CHECKSUMS) or (offset | length | place) % BLOCK_BYTES:
        return 0
    return get(request + Request.CHECKSUMS) + (place >> BLOCK_SHIFT) * CHECKSUM_BYTES


@inner
def sidecar_read(worker: Address, request: Address, first: int, length: int) -> tuple[int, Address, int, int]:
    """The fd, target, length and offset for such a run of the borrowed inode. The length is 0 if there is no need."""
    inode, offset, _, _ = extent(request, first)
    fd, target = load(handle_of(worker, inode) + Handle.SIDECAR_FD), checksums_target(request, first, length)
    checksum_bytes = (length >> BLOCK_SHIFT) * CHECKSUM_BYTES if fd >= 0 and target else 0
    return fd, target, checksum_bytes, HEADER_BYTES + (offset >> BLOCK_SHIFT) * CHECKSUM_BYTES
