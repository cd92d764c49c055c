"""The operations that Python cannot express. `primitives.cu` implements them for a GPU, and `gpufs.sim` without one.

`lanes`, `memory` and `atomics` declare most of them. Those here copy, compute and tell the time.
"""

from typing import cast

from gpufs.device.values import Address
from gpufs.device.warp.linkage import Function, declare, device

LANES = 32
WORD_BYTES = 8
VECTOR_BYTES = 16
ROW_SHIFT = 9
ROW_BYTES = 1 << ROW_SHIFT  # What a warp moves with one instruction: a vector a lane.
FOLD_BITS = 11
BURST = 8  # The vectors that a lane keeps in flight.
SHORT_BURST = 4  # The same where each needs an address of its own.
SHORT_RANGE_BYTES = 1024
ALIKE_RANGE_BYTES = 64 << 10

PRIMITIVE_NAMES: dict[int, str] = {}  # By the `id` of the declaration, which is how the simulator recognises one.


def primitive(function: Function) -> Function:
    """Declare a function of `primitives.cu`."""
    declared = declare(function)
    PRIMITIVE_NAMES[id(declared)] = function.__name__
    return cast(Function, declared)


def collective(function: Function) -> Function:
    """Declare one of Numba's own collectives. Only those are known to be convergent: see `linkage`."""
    compiled = device(function)
    PRIMITIVE_NAMES[id(compiled)] = function.__name__
    return compiled


# mypy: disable-error-code="empty-body"


@primitive
def multiply_high(a: int, b: int) -> int:
    """The upper word of the product of two words, neither negative."""


@primitive
def remainder(a: int, b: int) -> int:
    """`a % b` of numbers below 2**32. The `%` of two words is a call of some hundred instructions."""


@primitive
def copy_vectors(target: Address, twin: Address, source: Address, count: int, burst: int) -> None:
    """Copy `count` aligned vectors that lie `ROW_BYTES` apart, past L1, with BURST or SHORT_BURST of them in flight.

    `twin` is a second target, or 0.
    """


@primitive
def copy_shifted_vector(target: Address, source: Address) -> None:
    """Copy 16 bytes to an aligned target. The source is not aligned: both vectors that it lies in are loaded."""


@primitive
def copy_clipped(target: Address, source: Address, size_bytes: int, start: int, stride: int, is_still: int) -> None:
    """Copy what lies within a range of SHORT_BURST aligned vectors of its source, the first at the offset `start`.

    That may be negative: a vector that holds one byte of the range is loaded whole. The target may have any alignment.

    A source that `is_still` is one that no kernel or server changes, so its loads may be cached. Those that pass the
    caches by queue behind each other at any one address of the host.
    """


@primitive
def copy_ranges(target: Address, source: Address, size_bytes: int, is_still: int) -> None:
    """By a whole warp, before a `sync`: copy each per-lane range of aligned vectors, up to SHORT_RANGE_BYTES.

    None is local, and not all are empty. The lanes deal all the vectors out, and each keeps BURST in flight.
    """


@primitive
def copy_alike(
    target: Address, twin: Address, source: Address, lanes: int, size_bytes: int, is_still: int, at_hand: Address
) -> None:
    """Like `copy_ranges`, for the ranges of these lanes, which have one size of up to ALIKE_RANGE_BYTES.

    Each goes to its `target` and its `twin`, unless that is 0. `at_hand` is any vector that may be loaded.
    """


@primitive
def crc_share(guard: int, seed: int, address: Address, size_bytes: int, place: int) -> int:
    """One of 32 values whose XOR is the CRC of a range of 1 to 2**30 bytes that follows bytes whose CRC is `seed`.

    The range is in global memory. A place loads every 32nd aligned vector, past L1, and those at the ends whole.
    """


@primitive
def crc_shift(guard: int, crc: int, size_bytes: int) -> int:
    """What a range's CRC adds, by XOR, to the CRC of that range and `size_bytes` more."""


@primitive
def sum_parities(vector: Address, blocks: int, block_bytes: int) -> None:
    """Compute a lane's share of RAID6's P and Q of consecutive blocks, and store those as the next two blocks.

    The share is the vector at this address in the first block, and each one that is ROW_BYTES on. It is loaded past L1.
    """


@primitive
def clock_ns() -> int:
    """A positive time that all warps share."""


@primitive
def sleep_ns(duration_ns: int) -> None: ...
