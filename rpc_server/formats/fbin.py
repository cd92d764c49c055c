"""The .fbin family of the nearest-neighbour benchmarks: two uint32 or uint64 axes, and then the rows.

There is no magic number and no dtype. A header is known by giving the file's exact size, and the dtype by the suffix or
from the caller. Ground truth has int32 ids, and then a float32 distance for each.
"""

import math
import re
import struct

import numpy as np

from rpc_server.formats.contents import Contents
from rpc_server.formats.layout import Layout, Read, brief, checked_layout
from rpc_server.formats.source import Source, take

DTYPES = {".fbin": "float32", ".f16bin": "float16", ".ibin": "int32", ".u8bin": "uint8", ".i8bin": "int8"}
SUFFIXES = tuple(DTYPES)

_HEADER, _WIDE_HEADER = struct.Struct("<II"), struct.Struct("<QQ")
_ITEM_BYTES = 1, 2, 4, 8
_LEAST_ITEMS = 8  # In a smaller file of integers, the first two may well give its size by chance.
_SUFFIX = re.compile(r"(\.\w+)(\.crop_nb_\d+)?\Z")


def suffix_of(path: str) -> str:
    """Return a path's suffix in lower case, not counting the one that marks the first rows of a larger data set."""
    return found[1] if (found := _SUFFIX.search(path.lower())) else ""


def matches(source: Source, start: bytes) -> bool:
    return _exact_header(source) is not None


def could_be_chance(source: Source, raw: Layout) -> bool:
    """Tell whether a file that matches may as well hold these raw rows, which fill it."""
    header = _exact_header(source)
    if header is None or raw.dtype.kind == "f" or raw.shape[1:] == header.shape[1:]:  # Small counts are odd floats.
        return False
    return math.prod(header.shape) < _LEAST_ITEMS


def read(source: Source, dtype: np.dtype | None = None) -> Contents:
    layout = _layout(source, dtype)
    return {None: lambda: layout}


def _exact_header(source: Source) -> Layout | None:
    """Find the header that gives the file's size, with some size of item. Its items are opaque."""
    for header in _HEADER, _WIDE_HEADER:
        if len(data := source.read(0, header.size)) == header.size and 0 not in (shape := header.unpack(data)):
            item_bytes, spare = divmod(source.size_bytes - header.size, shape[0] * shape[1])
            if item_bytes in _ITEM_BYTES and not spare:
                return Layout(np.dtype(f"V{item_bytes}"), shape, header.size)
    return None


def _layout(source: Source, given: np.dtype | None) -> Layout:
    named = np.dtype(DTYPES[suffix]) if (suffix := suffix_of(source.path)) in DTYPES else None
    dtypes = [dtype for dtype in (named, given) if dtype is not None]
    if header := _exact_header(source):
        for dtype in dtypes:
            is_ground_truth = header.dtype.itemsize == 8 and dtype in ("int32", "uint32")
            if is_ground_truth or dtype.itemsize == header.dtype.itemsize:
                return checked_layout(dtype, header.shape, header.offset)
        raise _wrong_dtype(header, dtypes)
    shape = _HEADER.unpack(take(source.read, 0, _HEADER.size))
    if not dtypes:
        raise ValueError(f"its .fbin header says shape {shape}, and neither its size nor its name shows the dtype")
    wide = source.read(0, _WIDE_HEADER.size)
    if not shape[1] and wide[12:] == bytes(4):  # Those are the upper halves of two wide counts.
        layout = checked_layout(dtypes[0], _WIDE_HEADER.unpack(wide), _WIDE_HEADER.size)
    else:
        layout = checked_layout(dtypes[0], shape, _HEADER.size)
    if (spare := source.size_bytes - layout.end) > 0:
        raise ValueError(
            f"{spare} bytes follow the shape {layout.shape} of {brief(layout.dtype)} that its .fbin header promises; "
            f"give dtype, shape and offset={layout.offset} to read it as raw rows"
        )
    return layout


def _wrong_dtype(header: Layout, tried: list[np.dtype]) -> ValueError:
    is_short = any(dtype.itemsize > header.dtype.itemsize for dtype in tried)
    advice = "it may be cut short, or else " * is_short + "give a dtype of that size"
    if header.dtype.itemsize == 8:
        advice += (
            f", or for ground truth int32; its distances are raw rows at offset={(header.offset + header.end) // 2}"
        )
    unlike = f", unlike {brief(tried[-1])}" if tried else ""
    return ValueError(
        f"it has an .fbin header of shape {header.shape}, and items of {header.dtype.itemsize} bytes{unlike}; {advice}"
    )


def new_header(layout: Layout, suffix: str) -> bytes:
    holds = DTYPES.get(suffix, "items of 1, 2, 4 or 8 bytes")
    is_right_type = layout.dtype == holds if suffix in DTYPES else layout.dtype.itemsize in _ITEM_BYTES
    if not is_right_type or len(layout.shape) != 2 or max(layout.shape) >= 2**32:
        raise ValueError(
            f"a {suffix if suffix in DTYPES else '.fbin'} file holds {holds} on two axes, each under 2**32, "
            f"not shape {layout.shape} of {brief(layout.dtype)}"
        )
    return _HEADER.pack(*layout.shape)


def count_rows(read: Read, header_bytes: int) -> int:
    """Return the number of rows that a header of this length gives."""
    header = _WIDE_HEADER if header_bytes == _WIDE_HEADER.size else _HEADER
    return int(header.unpack(take(read, 0, header.size))[0])


def with_count(header: bytes, rows: int) -> bytes:
    """Return a header with another number of rows."""
    width = len(header) // 2
    if rows >> (8 * width):
        raise ValueError(f"its .fbin header counts under 2**{8 * width} rows")
    return rows.to_bytes(width, "little") + header[width:]
