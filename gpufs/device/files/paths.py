"""Paths as kernels give them: bytes in any kind of memory, up to the first NUL."""

import errno
from typing import NamedTuple

from gpufs.device.codes import Reason
from gpufs.device.layout import Fs
from gpufs.device.values import STRIDED, Address
from gpufs.device.warp.lanes import agree, ballot, first_bit, lane_id
from gpufs.device.warp.linkage import by_lane, by_warp
from gpufs.device.warp.memory import is_local, load_byte, store_byte
from gpufs.device.warp.primitives import LANES
from gpufs.device.warp.team import prefix_sum
from rpc_server.wire.protocol import PATH_BYTES

HASH_MASK = (1 << 31) - 1


class Path(NamedTuple):
    address: Address
    length: int  # Or an error.


@by_lane
def _mix(state: int, byte: int) -> int:
    state = ((state + byte + 1) * 0x2C1B3C6D) & HASH_MASK
    return state ^ (state >> 14)


@by_lane
def _hash_alone(address: Address, size_bytes: int) -> int:
    state = 0
    for index in range(min(size_bytes, PATH_BYTES)):
        byte = load_byte(address + index)
        if byte == 0:
            break
        state = _mix(state, byte)
    return state


@by_warp
def measure(fs: Fs, address: Address, size_bytes: int) -> int:
    """The length of the path in a buffer, or an error. A local array will do if all lanes have the same in theirs."""
    if size_bytes == STRIDED:
        return -(errno.EINVAL | Reason.STRIDED)
    if is_local(address) and not agree(fs, _hash_alone(address, size_bytes), 0, 0, 0):
        return -(errno.EINVAL | Reason.LANES)
    for start in range(0, PATH_BYTES, LANES):
        index = start + lane_id()
        ends = ballot(fs, index >= size_bytes or load_byte(address + index) == 0)
        if ends:
            return start + first_bit(ends)
    return -errno.ENAMETOOLONG


@by_warp
def hash_of(fs: Fs, path: Path, flags: int) -> int:
    state = _mix(lane_id() << 8, flags & HASH_MASK)
    for index in range(lane_id(), path.length, LANES):
        state = _mix(_mix(state, load_byte(path.address + index)), 0)
    return _mix(prefix_sum(fs, state)[1] & HASH_MASK, 0)


@by_warp
def put(target: Address, path: Path) -> None:
    for index in range(lane_id(), path.length, LANES):
        store_byte(target + index, load_byte(path.address + index))


@by_warp
def equal(fs: Fs, other: Address, path: Path) -> bool:
    """Whether the bytes at `other` begin with the path."""
    differ = False
    for index in range(lane_id(), path.length, LANES):
        differ |= load_byte(other + index) != load_byte(path.address + index)
    return ballot(fs, differ) == 0
