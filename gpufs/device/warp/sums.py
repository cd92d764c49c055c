"""The primitives by which a warp adds rows of numbers. Each lane takes every 32nd element.

A row of *sums* has one for each element of a row: of the same type, or a float32 for a float of two bytes.
"""

from enum import IntEnum

from gpufs.device.values import Address
from gpufs.device.warp.primitives import primitive

# mypy: disable-error-code="empty-body"


class Kind(IntEnum):
    """The types of element, by NumPy's names."""

    FLOAT16, BFLOAT16, FLOAT32, FLOAT64, INT32, INT64, FLOAT8_E4M3FN, FLOAT8_E5M2 = range(8)


SUMMED = Kind.FLOAT16, Kind.BFLOAT16, Kind.FLOAT32, Kind.FLOAT64, Kind.INT32, Kind.INT64
FLOATS = tuple(kind for kind in Kind if "FLOAT" in kind.name)


@primitive
def accumulate(kind: int, sums: Address, row: Address, row_bytes: int) -> None:
    """Add a row to its sums, each by an atomic."""


@primitive
def add_sums(kind: int, row: Address, sums: Address, row_bytes: int) -> None:
    """Add its sums to a row that is this warp's alone."""
