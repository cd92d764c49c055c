"""NumPy's .npz files, and so SciPy's sparse matrices: a zip archive of .npy files.

A stored member lies in place. Deflate cannot start in the middle, so a compressed one is a single chunk.
"""

import functools
import zipfile

import numpy as np

from rpc_server.formats import npy, strided, zips
from rpc_server.formats.contents import Chunked, Contents, Rows
from rpc_server.formats.layout import brief, checked_layout, native
from rpc_server.formats.source import Source

SUFFIXES = (".npz",)

_FIRST_BYTES = 1 << 10  # Of a member, which hold its header unless the dtype has many fields.


def matches(source: Source, start: bytes) -> bool:
    if name := zips.first_name(start):
        return name.endswith(b".npy") or (source.path.endswith(SUFFIXES) and not name.endswith(b"/data.pkl"))
    return start == zips.EMPTY


def read(source: Source) -> Contents:
    members = zips.members(source, "numpy.savez").items()
    return {
        name.removesuffix(".npy"): functools.cache(functools.partial(_rows, source, info))
        for name, info in members
        if name.endswith(".npy")
    }


def _rows(source: Source, info: zipfile.ZipInfo) -> Rows:
    member = zips.Member(source, info)
    first = member.start(_FIRST_BYTES)

    def read_header(offset: int, count: int) -> bytes:
        end = offset + count
        return bytes((first if end <= len(first) else member.start(end))[offset:end])

    try:
        view = npy.parse_header(read_header)
        if (needed := view.offset + view.span) != member.size_bytes:
            raise ValueError(f"it is damaged: its shape needs {needed} bytes, and it has {member.size_bytes}")
    except ValueError as error:
        raise ValueError(f"its .npz member {brief(repr(info.filename))}: {error}") from None
    if member.is_stored:
        return strided.rows_of(source, view._replace(offset=member.offset + view.offset))
    layout = checked_layout(native(view.dtype), view.shape, 0)
    bounds = [0, layout.rows] if layout.rows else [0]
    return Chunked(layout.dtype, layout.shape, bounds, functools.partial(_inflate, member, view))


def _inflate(member: zips.Member, view: strided.View, chunk: int) -> np.ndarray:
    saved = view.over(memoryview(member.whole())[view.offset :])
    if native(view.dtype) == view.dtype:
        return saved
    rows = np.zeros_like(saved, native(view.dtype))  # A record's padding stays zero.
    rows[...] = saved
    return rows
