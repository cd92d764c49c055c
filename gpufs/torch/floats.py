"""Reading and writing a table's elements as float32, in a kernel.

The 16-bit formats are converted by their bits, so that one compiled kernel serves every dtype.
"""

from typing import Any, NamedTuple

import numpy as np

from gpufs.cuda.calls import gread_row, gwrite_row
from gpufs.device.warp.linkage import device

FORMATS = "float32", "float16", "bfloat16"
_FLOAT32, _FLOAT16 = 0, 1
_INFINITY = 0x7F800000
_REBIAS = 112 << 23  # From float16's exponent to float32's.
_LEAST_NORMAL, _TOO_LARGE = 113 << 23, 143 << 23  # For float16.


class Tile(NamedTuple):
    """Scratch memory for rows, each in a slot of its own."""

    words: Any  # As float32.
    halves: Any  # The same memory, as uint16.
    slot_words: int
    format: int  # The table's, as an index of FORMATS.


@device
def _float_of(bits: Any) -> Any:
    return np.uint32(bits).view(np.float32)


@device
def _bits_of(value: Any) -> Any:
    return np.int64(np.float32(value).view(np.uint32))


@device
def from_float16(bits: Any) -> Any:
    sign, size = (bits & 0x8000) << 16, bits & 0x7FFF
    if size < 0x400:
        return _float_of(sign | _bits_of(np.float32(size) * np.float32(2.0**-24)))
    return _float_of(sign | (size << 13 | _INFINITY if size >= 0x7C00 else (size << 13) + _REBIAS))


@device
def to_float16(value: Any) -> Any:
    """Round to the nearest, and a tie to the even."""
    sign, size = _bits_of(value) >> 16 & 0x8000, _bits_of(value) & 0x7FFFFFFF
    if size >= _TOO_LARGE:
        return sign | (0x7E00 if size > _INFINITY else 0x7C00)
    if size < _LEAST_NORMAL:  # Beside one half, float32's last place is float16's least number.
        return sign | _bits_of(_float_of(size) + np.float32(0.5)) - _bits_of(0.5)
    return sign | (size - _REBIAS + 0xFFF + (size >> 13 & 1)) >> 13


@device
def to_bfloat16(value: Any) -> Any:
    """Round to the nearest, and a tie to the even."""
    bits = _bits_of(value)
    return 0x7FC0 if bits & 0x7FFFFFFF > _INFINITY else (bits + 0x7FFF + (bits >> 16 & 1)) >> 16


@device
def read_slot(fs: Any, array: int, row: int, tile: Tile, slot: int) -> int:
    return gread_row(fs, array, row, tile.halves[2 * slot * tile.slot_words : 2 * (slot + 1) * tile.slot_words])


@device
def write_slot(fs: Any, array: int, row: int, tile: Tile, slot: int) -> int:
    return gwrite_row(fs, array, row, tile.halves[2 * slot * tile.slot_words : 2 * (slot + 1) * tile.slot_words])


@device
def load(tile: Tile, slot: int, column: int) -> Any:
    if tile.format == _FLOAT32:
        return tile.words[slot * tile.slot_words + column]
    bits = np.int64(tile.halves[2 * slot * tile.slot_words + column])
    return from_float16(bits) if tile.format == _FLOAT16 else _float_of(bits << 16)


@device
def store(tile: Tile, slot: int, column: int, value: Any) -> None:
    if tile.format == _FLOAT32:
        tile.words[slot * tile.slot_words + column] = value
    else:
        bits = to_float16(value) if tile.format == _FLOAT16 else to_bfloat16(value)
        tile.halves[2 * slot * tile.slot_words + column] = bits
