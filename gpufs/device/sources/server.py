"""The usual source: the server reads each extent into its place in the slot's staging."""

from gpufs.device.layout import Counter, Fs
from gpufs.device.rpc import ring, slots
from gpufs.device.rpc.ring import Extent, Request
from gpufs.device.values import Address
from gpufs.device.warp.linkage import by_team
from gpufs.device.warp.team import count, leads
from rpc_server.wire.protocol import Op


@by_team
def start(fs: Fs, slot: int, extent: Extent, total_bytes: int) -> Request:
    request = ring.start(fs, slot, Op.READ, extent)
    if leads(fs):
        count(fs, Counter.BYTES_FETCHED, total_bytes)  # While the server works, this costs nothing.
    return request


@by_team
def finish(fs: Fs, request: Request, extent: Extent) -> tuple[int, Address, int, int]:
    """Wait for the reply, and return the fields of a `miss.Arrival`."""
    status, moved = ring.finish(fs, request, extent.length)
    if moved != extent.length:
        count(fs, Counter.BYTES_FETCHED, max(moved, 0) - extent.length)
    return status, slots.staging(fs, request.slot) + extent.place, extent.length, moved
