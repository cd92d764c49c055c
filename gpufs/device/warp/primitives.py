"""The operations that Python cannot express. `primitives.cu` implements them for a GPU, and `gpufs.sim` without one.

A word is an aligned int64. Operations on words of GPU memory have `.gpu` scope and those named `host` have `.sys`
scope; each is relaxed unless its name gives an order.
"""

from typing import cast

import numpy as np
from numba import cuda

from gpufs.device.layout import WHOLE_WARP, Address, Fs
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

PRIMITIVE_NAMES: dict[int, str] = {}  # By the `id` of the declaration, which is how the simulator recognises one.


def _primitive(function: Function) -> Function:
    declared = declare(function)
    PRIMITIVE_NAMES[id(declared)] = function.__name__
    return cast(Function, declared)


def _collective(function: Function) -> Function:
    """Declare one of Numba's own collectives. Only those are known to be convergent: see `linkage`."""
    compiled = device(function)
    PRIMITIVE_NAMES[id(compiled)] = function.__name__
    return compiled


# mypy: disable-error-code="empty-body"


@_primitive
def lane_id() -> int:
    """This lane's place in its warp."""


@_primitive
def warp_id() -> int:
    """This warp's place in the grid."""


@_primitive
def grid_threads() -> int: ...


@_collective
def arrived() -> int:
    """The lanes that happen to be here together, which are a team from then on."""
    return int(np.int64(cuda.activemask()) & WHOLE_WARP)


@_collective
def sync(fs: Fs) -> None:
    """Order the team's memory accesses; no other collective does."""
    cuda.syncwarp(fs.team)


@_collective
def ballot(fs: Fs, vote: int) -> int:
    """One bit for each live lane of the team whose per-lane `vote` is not zero. Never negative."""
    return int(np.int64(cuda.ballot_sync(fs.team, vote != 0)) & WHOLE_WARP)


@_collective
def shuffle(fs: Fs, value: int, lane: int) -> int:
    """The per-lane `value` of the lane of the team that each lane names."""
    return cuda.shfl_sync(fs.team, np.int64(value), np.int32(lane))


@_collective
def match(fs: Fs, value: int) -> int:
    """One bit for each lane of the team whose per-lane `value` is the same as this lane's."""
    return int(np.int64(cuda.match_any_sync(fs.team, np.int64(value))) & WHOLE_WARP)


@_collective
def agree(fs: Fs, a: int, b: int, c: int, d: int) -> bool:
    """`sync` a warp, which may have exited lanes, and return whether all 32 gave the same values."""
    sync(fs)
    differ = (a ^ shuffle(fs, a, 0)) | (b ^ shuffle(fs, b, 0)) | (c ^ shuffle(fs, c, 0)) | (d ^ shuffle(fs, d, 0))
    return ballot(fs, differ == 0) == WHOLE_WARP


@_primitive
def multiply_high(a: int, b: int) -> int:
    """The upper word of the product of two words, neither negative."""


@_primitive
def remainder(a: int, b: int) -> int:
    """`a % b` of numbers below 2**32. The `%` of two words is a call of some hundred instructions."""


@_primitive
def count_bits(lanes: int) -> int:
    """Count the set bits of a ballot."""


@_primitive
def first_bit(lanes: int) -> int:
    """The lowest set bit of a ballot, or -1."""


@_primitive
def load(word: Address) -> int: ...


@_primitive
def load_acquire(word: Address) -> int: ...


@_primitive
def load_pair_acquire(vector: Address) -> int:
    """Load two words at one instant, folded into `second << FOLD_BITS | the low bits of the first`."""


@_primitive
def match_pair(vector: Address, value: int) -> int:
    """Load two words, and set bit 0 if the first is `value` and bit 1 if the second is."""


@_primitive
def load_constant(word: Address) -> int:
    """Load a word that no one changes while kernels run. The compiler may move or drop the load."""


@_primitive
def load_int32(address: Address) -> int: ...


@_primitive
def prefetch(word: Address) -> None:
    """Start a word on its way into the L2 cache."""


@_primitive
def store(word: Address, value: int) -> None: ...


@_primitive
def fence() -> None:
    """Acquire and release: the next store or atomic publishes all that came before."""


@_primitive
def atomic_add(word: Address, value: int) -> int:
    """Add to a word. Like every atomic, it returns the word's old value."""


@_primitive
def atomic_add_acquire(word: Address, value: int) -> int: ...


@_primitive
def atomic_and(word: Address, value: int) -> int: ...


@_primitive
def atomic_or(word: Address, value: int) -> int: ...


@_primitive
def atomic_or_acquire(word: Address, value: int) -> int: ...


@_primitive
def atomic_xor(word: Address, value: int) -> int: ...


@_primitive
def atomic_max(word: Address, value: int) -> int: ...


@_primitive
def atomic_cas_acquire(word: Address, expected: int, value: int) -> int: ...


@_primitive
def load_host(word: Address) -> int: ...


@_primitive
def load_host_acquire(word: Address) -> int: ...


@_primitive
def store_host(word: Address, value: int) -> None: ...


@_primitive
def store_host_pair(vector: Address, first: int, second: int) -> None:
    """Store two words at once, in an aligned vector."""


@_primitive
def store_host_release(word: Address, value: int) -> None: ...


@_primitive
def load_byte(address: Address) -> int:
    """Load from any kind of memory, past the L1 cache unless it is local."""


@_primitive
def store_byte(address: Address, value: int) -> None:
    """Store the low 8 bits of `value`, to any kind of memory."""


@_primitive
def copy_vectors(target: Address, twin: Address, source: Address, count: int, burst: int) -> None:
    """Copy `count` aligned vectors that lie `ROW_BYTES` apart, past L1, with BURST or SHORT_BURST of them in flight.

    `twin` is a second target, or 0.
    """


@_primitive
def copy_shifted_vector(target: Address, source: Address) -> None:
    """Copy 16 bytes to an aligned target. The source is not aligned: both vectors that it lies in are loaded."""


@_primitive
def copy_clipped(target: Address, source: Address, size_bytes: int, start: int, stride: int) -> None:
    """Copy what lies within a range of SHORT_BURST aligned vectors of its source, the first at the offset `start`.

    That may be negative: a vector that holds one byte of the range is loaded whole. The target may have any alignment.
    """


@_primitive
def copy_ranges(target: Address, source: Address, size_bytes: int) -> None:
    """By a whole warp, before a `sync`: copy each per-lane range of aligned vectors, up to SHORT_RANGE_BYTES.

    None is local, and not all are empty. The lanes deal all the vectors out, and each keeps BURST in flight.
    """


@_primitive
def crc_share(guard: int, seed: int, address: Address, size_bytes: int, place: int) -> int:
    """One of 32 values whose XOR is the CRC of a range of 1 to 2**30 bytes that follows bytes whose CRC is `seed`.

    The range is in global memory. A place loads every 32nd aligned vector, past L1, and those at the ends whole.
    """


@_primitive
def crc_shift(guard: int, crc: int, size_bytes: int) -> int:
    """What a range's CRC adds, by XOR, to the CRC of that range and `size_bytes` more."""


@_primitive
def is_local(address: Address) -> int:
    """1 if the address is in a lane's private memory, else 0."""


@_primitive
def clock_ns() -> int:
    """A positive time that all warps share."""


@_primitive
def sleep_ns(duration_ns: int) -> None: ...
