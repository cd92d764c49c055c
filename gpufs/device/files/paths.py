"""Paths as kernels give them: bytes in any kind of memory, up to the first NUL."""

import errno

from gpufs.device.layout import STRIDED, Fs, Reason
from gpufs.device.warp.linkage import device
from gpufs.device.warp.primitives import (
    LANES,
    Address,
    agree,
    ballot,
    first_bit,
    is_local,
    lane_id,
    load_byte,
    store_byte,
)
from gpufs.device.warp.team import sums
from rpc_server.wire.protocol import PATH_BYTES

_HASH_MASK = (1 << 31) - 1


@device
def _mix(state: int, byte: int) -> int:
    """Per lane."""
    state = (state + byte + 1) * 0x2C1B3C6D & _HASH_MASK
    return state ^ state >> 14


@device
def _own_hash(path: Address, size_bytes: int) -> int:
    """Per lane."""
    state = 0
    for index in range(min(size_bytes, PATH_BYTES)):
        byte = load_byte(path + index)
        if byte == 0:
            break
        state = _mix(state, byte)
    return state


@device
def measure(fs: Fs, path: Address, size_bytes: int) -> int:
    """Per warp. The path's length, or an error. A local array will do if all lanes have the same path in theirs."""
    if size_bytes == STRIDED:
        return -(errno.EINVAL | Reason.STRIDED)
    if is_local(path) and not agree(fs, _own_hash(path, size_bytes), 0, 0, 0):
        return -(errno.EINVAL | Reason.LANES)
    for start in range(0, PATH_BYTES, LANES):
        index = start + lane_id()
        ends = ballot(fs, index >= size_bytes or load_byte(path + index) == 0)
        if ends:
            return start + first_bit(ends)
    return -errno.ENAMETOOLONG


@device
def hash_of(fs: Fs, path: Address, length: int, flags: int) -> int:
    """Per warp. 31 bits."""
    state = _mix(lane_id() << 8, flags & _HASH_MASK)
    for index in range(lane_id(), length, LANES):
        state = _mix(_mix(state, load_byte(path + index)), 0)
    return _mix(sums(fs, state)[1] & _HASH_MASK, 0)


@device
def put(target: Address, path: Address, length: int) -> None:
    """Per warp."""
    for index in range(lane_id(), length, LANES):
        store_byte(target + index, load_byte(path + index))


@device
def equal(fs: Fs, first: Address, second: Address, length: int) -> bool:
    """Per warp."""
    differ = False
    for index in range(lane_id(), length, LANES):
        differ |= load_byte(first + index) != load_byte(second + index)
    return ballot(fs, differ) == 0
