"""The CRC of a range of memory, shared among the lanes of a team. It needs no table and no shared memory.

A CRC is linear, so each of 32 places takes the vectors that lie a row apart, as if all others were zero, and the XOR of
the 32 shares is the CRC. A CRC64 is the int64 with its bits, and so may be negative. Only `fs.team` is used of `fs`.
"""

from gpufs.device.layout import WHOLE_WARP, Fs
from gpufs.device.values import Address
from gpufs.device.warp.lanes import first_bit, lane_id, shuffle
from gpufs.device.warp.linkage import by_team
from gpufs.device.warp.polynomials import CRC32C
from gpufs.device.warp.primitives import LANES, crc_share
from gpufs.device.warp.team import place, width
from rpc_server.wire.protocol import BLOCK_BYTES


@by_team
def _xor_of_all(fs: Fs, value: int) -> int:
    """XOR a per-lane value over the team."""
    if fs.team == WHOLE_WARP:
        distance = LANES >> 1
        while distance:
            value ^= shuffle(fs, value, lane_id() ^ distance)
            distance >>= 1
        return value
    total, lanes = 0, fs.team
    while lanes:
        total ^= shuffle(fs, value, first_bit(lanes))
        lanes &= lanes - 1
    return total


@by_team
def crc_of_range(fs: Fs, guard: int, seed: int, address: Address, size_bytes: int) -> int:
    """The CRC of 1 to 2**30 bytes at any alignment, which follow bytes whose CRC is `seed`."""
    shares, its_place = 0, place(fs)
    while its_place < LANES:
        shares ^= crc_share(guard, seed, address, size_bytes, its_place)
        its_place += width(fs)
    return _xor_of_all(fs, shares)


@by_team
def crc32c_of_block(fs: Fs, address: Address) -> int:
    """The CRC32C of BLOCK_BYTES at an aligned address, which are loaded past L1."""
    return crc_of_range(fs, CRC32C, 0, address & -16, BLOCK_BYTES)  # The mask lets the compiler drop the ragged ends.
