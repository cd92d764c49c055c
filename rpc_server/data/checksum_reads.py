"""Where the tuples of a run of blocks come from, and where they go, in a request that asks for them."""

from rpc_server.data.handles import handle_of
from rpc_server.data.requests import extent
from rpc_server.data.worker_state import Handle, Request
from rpc_server.wire.native import Address, get, inner, load
from rpc_server.wire.protocol import BLOCK_BYTES, BLOCK_SHIFT, TUPLE_BYTES
from rpc_server.wire.sidecars import HEADER_BYTES


@inner
def tuples_target(request: Address, first: int, length: int) -> Address:
    """Of a run that is in bounds; or 0 if none are asked for, or it is not whole blocks."""
    _, offset, _, place = extent(request, first)
    if not get(request + Request.TUPLES) or (offset | length | place) % BLOCK_BYTES:
        return 0
    return get(request + Request.TUPLES) + (place >> BLOCK_SHIFT) * TUPLE_BYTES


@inner
def sidecar_read(worker: Address, request: Address, first: int, length: int) -> tuple[int, Address, int, int]:
    """The fd, target, length and offset for such a run of the borrowed record. The length is 0 if there is no need."""
    record, offset, _, _ = extent(request, first)
    fd, target = load(handle_of(worker, record) + Handle.SIDECAR_FD), tuples_target(request, first, length)
    tuple_bytes = (length >> BLOCK_SHIFT) * TUPLE_BYTES if fd >= 0 and target else 0
    return fd, target, tuple_bytes, HEADER_BYTES + (offset >> BLOCK_SHIFT) * TUPLE_BYTES
