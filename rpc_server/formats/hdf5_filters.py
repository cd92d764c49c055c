"""The filters of an HDF5 dataset: undo the usual ones, and check a chunk before HDF5 undoes the rest.

HDF5 trusts a chunk's size. It would inflate a long one without bound, and fill out a short one with stray memory.
"""

import math
import zlib
from typing import Any

import numpy as np

from rpc_server.formats.layout import brief
from rpc_server.formats.libraries import Refusal, inflate

_DEFLATE, _SHUFFLE, _FLETCHER32, _SZIP, _SCALE_OFFSET, _LZF = 1, 2, 3, 4, 6, 32000
_CHAINS = [  # Each may have Fletcher-32 too, at either end.
    *([*first, *last] for first in ([], [_SHUFFLE]) for last in ([], [_DEFLATE], [_SZIP], [_LZF])),
    [_SCALE_OFFSET],
    [_SCALE_OFFSET, _DEFLATE],
]
_SCALE_OFFSET_HEADER_BYTES = 21


class Filters:
    def __init__(self, what: str, dataset: Any) -> None:
        options = dataset.id.get_create_plist()
        filters = [options.get_filter(index) for index in range(options.get_nfilters())]
        self.codes = [code for code, *_ in filters]
        self.are_usual = self.codes in ([], [_DEFLATE], [_SHUFFLE, _DEFLATE])
        self._items, self._item_bytes = math.prod(dataset.chunks), dataset.id.get_type().get_size()
        self.chunk_bytes = self._items * self._item_bytes
        self.most_bytes = 2 * self.chunk_bytes + 4096  # That they make of a chunk which they cannot shrink.
        if not any(self.codes in (chain, [_FLETCHER32, *chain], [*chain, _FLETCHER32]) for chain in _CHAINS):
            named = ", ".join(f"{code} ({brief(name.decode(errors='replace'))})" for code, _, _, name in filters)
            raise Refusal(f"{what} uses filters that gpufs does not run: {named}; save it with gzip")
        for code, _, values, _ in filters:
            if code == _SHUFFLE and values != (self._item_bytes,):
                raise ValueError("its shuffle filter does not suit its dtype")
            if code == _SZIP and not _suits_szip(*values):
                raise ValueError("its szip filter has impossible settings")
            if code == _SCALE_OFFSET and (values[2], values[4]) != (self._items, self._item_bytes):
                raise ValueError("its scale-offset filter does not suit its chunks")

    def undo(self, data: Any, skipped: int) -> Any:
        """Decode a chunk whose filters `are_usual`. `skipped` has a bit for each that its writer left out."""
        applied = self._applied(skipped)
        if _DEFLATE in applied:
            data = inflate(zlib.decompressobj(), data, self.chunk_bytes)
        if _SHUFFLE in applied:  # Stacking the planes of the items' bytes is quicker than a transpose.
            data = np.stack(list(np.frombuffer(data, np.uint8).reshape(self._item_bytes, -1)), axis=1)
        return data

    def check(self, data: bytes, skipped: int) -> None:
        """Raise unless a stored chunk decodes to the right size."""
        size_bytes = len(data)
        for code in reversed(self._applied(skipped)):
            if not 0 < size_bytes <= self.most_bytes:
                break
            if code == _FLETCHER32:
                data, size_bytes = data[:-4], size_bytes - 4
            elif code == _DEFLATE:
                data = zlib.decompressobj().decompress(data, self.most_bytes + 1)
                size_bytes = len(data)
            elif code == _LZF:
                size_bytes = _lzf_bytes(data)
            elif code == _SZIP:
                size_bytes = int.from_bytes(data[:4], "little") if size_bytes > 4 else 0
            elif code == _SCALE_OFFSET:
                bits = int.from_bytes(data[:4], "little")
                needed = _SCALE_OFFSET_HEADER_BYTES + -(-self._items * bits // 8)
                size_bytes = self.chunk_bytes if bits <= 8 * self._item_bytes and size_bytes >= needed else 0
        if size_bytes != self.chunk_bytes:
            raise ValueError(f"a chunk does not decompress to its {self.chunk_bytes} bytes")

    def _applied(self, skipped: int) -> list[int]:
        return [code for bit, code in enumerate(self.codes) if not skipped >> bit & 1]


def _suits_szip(options: int, in_block: int, bits: int, in_line: int) -> bool:
    """Check the pixels in a block and in a line, and their bits. The decoder divides by each."""
    return in_block in range(2, 33, 2) and bits in (*range(1, 25), 32, 64) and in_block <= in_line <= 4096


def _lzf_bytes(data: bytes) -> int:
    """Add up the lengths of an LZF stream's literal runs and back references."""
    position, size_bytes, end = 0, 0, len(data) - 1
    while position < end:
        control = data[position]
        if control < 32:
            size_bytes, position = size_bytes + control + 1, position + control + 2
        elif control < 224:
            size_bytes, position = size_bytes + (control >> 5) + 2, position + 2
        else:
            size_bytes, position = size_bytes + data[position + 1] + 9, position + 3
    return size_bytes if position == len(data) else 0
