"""The memory that kernels may touch. Addresses are this process's real ones, so each is checked before its use."""

import ctypes
import enum
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from gpufs.sim.errors import SimulationError

POISON_BYTE = 0xCD
_POISON_LIMIT_BYTES = 32 << 20  # The rest of a larger allocation stays untouched, and so takes no room until used.
_ALIGNMENT_BYTES = 256

# The whole address space, so no view of anyone's buffer is ever held. An item of WORDS is one 8-byte load or store.
BYTES = memoryview((ctypes.c_char * (sys.maxsize & ~7)).from_address(0)).cast("B")
WORDS = BYTES.cast("q")


class Space(enum.Enum):
    DEVICE = "device memory"
    HOST = "shared host memory"
    SHARED = "a block's shared memory"
    LOCAL = "local memory"
    CONSTANT = "constant memory"


class Region(NamedTuple):
    start: int
    end: int
    space: Space
    writable: bool = True
    lane_stride: int = 0  # Local memory has lane 0's addresses in every lane. The lanes' copies are this far apart.
    owner: object = None  # Keeps the memory alive.


NO_REGION = Region(0, 0, Space.CONSTANT, writable=False)


def region_of(array: NDArray[Any], space: Space, lane_stride: int = 0) -> Region:
    start, end = byte_bounds(array)
    return Region(start, end, space, array.flags.writeable, lane_stride, array)


def new_bytes(size_bytes: int, zeroed_bytes: int = 0) -> NDArray[np.uint8]:
    """Allocate aligned memory. After its first `zeroed_bytes` it holds poison, to show reads of what was never set."""
    try:
        padded = np.zeros(size_bytes + _ALIGNMENT_BYTES, np.uint8)
    except (MemoryError, ValueError):
        raise MemoryError(f"the simulator cannot allocate {size_bytes:,} bytes") from None
    skipped = -padded.ctypes.data % _ALIGNMENT_BYTES
    aligned = padded[skipped : skipped + size_bytes]
    aligned[zeroed_bytes : zeroed_bytes + _POISON_LIMIT_BYTES] = POISON_BYTE
    return aligned


def find(regions: Iterable[Region], address: int, size_bytes: int, storing: bool) -> Region:
    """Return the region that allows an access, or raise. Regions may overlap, as two views of one array do."""
    reason = "is outside all live memory"
    for region in regions:
        if region.start <= address < region.end:
            if address + size_bytes > region.end:
                reason = f"runs {address + size_bytes - region.end} bytes past the end of {region.space.value}"
            elif storing and not region.writable:
                reason = f"is in read-only {region.space.value}"
            else:
                return region
    raise SimulationError(f"a {'store' if storing else 'load'} of {size_bytes} bytes at {address:#x} {reason}")


def check_alignment(address: int, alignment_bytes: int) -> None:
    if address % alignment_bytes:
        raise SimulationError(f"the address {address:#x} is not aligned to {alignment_bytes} bytes")


def check_words(regions: Iterable[Region], address: int, size_bytes: int, space: Space, storing: bool) -> Region:
    check_alignment(address, WORDS.itemsize)
    region = find(regions, address, size_bytes, storing)
    if region.space is not space:
        raise SimulationError(f"the word at {address:#x} is in {region.space.value}, not in {space.value}")
    return region
