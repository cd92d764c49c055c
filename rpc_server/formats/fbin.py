"""The .fbin family of the nearest-neighbour benchmarks: two uint32 axes, then rows of the suffix's dtype."""

import struct

import numpy as np

from rpc_server.formats.layout import Header, Layout, brief, checked_layout

DTYPES = {".fbin": "float32", ".ibin": "int32", ".u8bin": "uint8", ".i8bin": "int8"}

_HEADER = struct.Struct("<II")


def read(header: Header, name: str | None) -> Layout:
    suffix = header.suffix
    shape = _HEADER.unpack(header.take(0, _HEADER.size))
    layout = checked_layout(np.dtype(DTYPES[suffix]), shape, _HEADER.size)
    # With no magic, only the size can show a wrong suffix. Ground truth has a float32 distance for each id.
    spare = header.file_bytes - layout.end
    if spare > 0 and not (suffix == ".ibin" and spare == layout.end - layout.offset):
        raise ValueError(
            f"{spare} bytes follow the shape {shape} of {layout.dtype} that its header and suffix promise; "
            f"give dtype, shape and offset={layout.offset} to read it as raw rows"
        )
    return layout


def new_header(layout: Layout, suffix: str) -> bytes:
    if layout.dtype != DTYPES[suffix] or len(layout.shape) != 2 or max(layout.shape) >= 2**32:
        raise ValueError(
            f"a {suffix} file holds {DTYPES[suffix]} on two axes, each under 2**32, "
            f"not shape {layout.shape} of {brief(layout.dtype)}"
        )
    return _HEADER.pack(*layout.shape)
