"""NumPy's .npy files, of versions 1.0 to 3.0. NumPy parses and writes the header.

To NumPy an extension's type, such as bfloat16, is opaque bytes. A header that we write names it in a comment.
"""

import ast
import contextlib
import importlib
import io
import math
import re
import struct
import threading
import warnings

import numpy as np
from numpy.lib import format as npy_format

from rpc_server.formats import strided
from rpc_server.formats.contents import Contents
from rpc_server.formats.layout import Layout, Read, Shape, brief, checked_layout, native, split_subarray, to_dtype
from rpc_server.formats.source import Source, take, take_sized

SUFFIXES = (".npy",)
MAX_HEADER_BYTES = 256 << 10  # Python's parser may take 500 times as much memory.

_DIVIDED_TIME_UNIT = re.compile(r"(?:[Mm]8|datetime64|timedelta64)\[[^][]*/")
_START = re.compile(rb"\x93NUMPY[\1-\x09]\0(..|....)\s*\{\s*['\"]", re.DOTALL)
_FLOAT8 = re.compile(r"(?<='descr': )'[<|]f1'")  # NumPy saves float8_e5m2 so, and cannot load it.
_TYPE_COMMENT = re.compile(rb"\} # (\w+) *\n\Z")
_COUNT = re.compile(rb"""(?s)(.*['"]shape['"]\s*:\s*\(\s*)\d+(.*?)\s*\Z""")  # What lies before and after it.
_LAST_AXES = re.compile(rb"[\d\s,L]*\)[\s,]*(?=\})")
_COUNT_DIGITS = 21  # NumPy too leaves room for so many.
_WARNINGS_LOCK = threading.RLock()  # Two threads in catch_warnings at once could leave all warnings off.


def matches(source: Source, start: bytes) -> bool:
    return bool(_START.match(start))


def read(source: Source) -> Contents:
    view = parse_header(source.read)
    return {None: lambda: strided.rows_of(source, view)}


def parse_header(read: Read) -> strided.View:
    """Find where the items lie, counted from the start of the header."""
    magic = take(read, 0, npy_format.MAGIC_LEN)
    if not magic.startswith(npy_format.MAGIC_PREFIX):
        advice = "save it with numpy.save, or give the dtype and shape of rows that fill it"
        raise ValueError(f"it does not start as a .npy file does; {advice}")
    major, minor = npy_format.read_magic(io.BytesIO(magic))
    if major not in (1, 2, 3) or minor:
        raise ValueError(f"it is of .npy version {major}.{minor}, and only 1.0, 2.0 and 3.0 are known")
    width = 2 if major == 1 else 4
    body = take_sized(read, npy_format.MAGIC_LEN, width, MAX_HEADER_BYTES)
    try:
        text, is_float8 = _FLOAT8.subn("'|V1'", body.decode("utf-8" if major == 3 else "latin-1"))
        shape, fortran_order, dtype = _parse(text)
    except Exception as error:  # NumPy lets out whatever Python's parser and np.dtype raise.
        raise ValueError(f"its .npy header is damaged: {brief(error) or type(error).__name__}") from None
    dtype = to_dtype("float8_e5m2") if is_float8 else _named_type(dtype, body)
    layout = checked_layout(native(dtype), shape, npy_format.MAGIC_LEN + width + len(body))
    return strided.dense(split_subarray(dtype)[0], layout.shape, layout.offset, fortran_order)


def _named_type(saved: np.dtype, body: bytes) -> np.dtype:
    """The type that a header's comment gives its opaque bytes, or else the saved one."""
    if saved.type is np.void and (comment := _TYPE_COMMENT.search(body)):
        kind = getattr(importlib.import_module("ml_dtypes"), comment[1].decode(), None)
        if isinstance(kind, type) and issubclass(kind, np.generic) and as_saved(np.dtype(kind)) == saved:
            return np.dtype(kind)
    return saved


def _parse(text: str) -> tuple[Shape, bool, np.dtype]:
    """Parse a header of any version as one of 2.0, escaping what Latin-1 lacks. NumPy has no public reader of 3.0."""
    body = text.encode("latin-1", "backslashreplace")
    with _WARNINGS_LOCK, warnings.catch_warnings(action="ignore"):
        # np.dtype("M8[s/0]") kills the process with SIGFPE. Escapes could hide it, and Python 2 wrote 3 as 3L.
        if re.search(r"[/\\]", text) and _DIVIDED_TIME_UNIT.search(
            repr(ast.literal_eval(re.sub(r"(?<=\d)L", "", text)))
        ):
            raise ValueError("a unit of time has a divisor")
        stream = io.BytesIO(struct.pack("<I", len(body)) + body)
        return npy_format.read_array_header_2_0(stream, max_header_size=len(body))


def new_header(layout: Layout, suffix: str) -> bytes:
    dtype = as_saved(layout.dtype)
    descr = npy_format.dtype_to_descr(npy_format.drop_metadata(dtype))
    fields = {"descr": _Escaped(descr) if dtype.names else descr, "fortran_order": False, "shape": layout.shape}
    out = io.BytesIO()
    try:
        npy_format.write_array_header_1_0(out, fields)
    except ValueError:  # It is over 64 KiB.
        npy_format.write_array_header_2_0(out, fields)
    header = out.getvalue() if dtype == layout.dtype else _with_comment(out.getvalue(), layout.dtype.name)
    with contextlib.suppress(ValueError):
        found = parse_header(lambda start, count: header[start : start + count])
        if found.dtype in (dtype, layout.dtype):
            return header
    raise ValueError(f"a .npy header cannot describe the dtype {brief(dtype)}; make a raw file instead")


def _with_comment(header: bytes, comment: str) -> bytes:
    """End a header of version 1.0 with a comment, and pad it anew."""
    start = npy_format.MAGIC_LEN + 2
    body = header[start:].rstrip() + f" # {comment}".encode()
    body += b" " * (_COUNT_DIGITS + -(start + len(body) + _COUNT_DIGITS + 1) % npy_format.ARRAY_ALIGN) + b"\n"
    return header[: npy_format.MAGIC_LEN] + struct.pack("<H", len(body)) + body


def count_rows(read: Read, header_bytes: int) -> int:
    """Return the number of rows that a header gives."""
    return math.prod(parse_header(read).shape[:1])


def with_count(header: bytes, rows: int) -> bytes:
    """Return a header of the same length with another number of rows, whose digits take the place of padding."""
    if not (parts := _COUNT.match(header)):
        raise ValueError("its .npy header gives no plain number of rows")
    start, rest = parts[1] + b"%d" % rows, parts[2]
    if len(start + rest) >= len(header) and (axes := _LAST_AXES.match(rest)):
        rest = b"".join(axes[0].split()).rstrip(b",") + rest[axes.end() :]
    if len(start + rest) >= len(header):
        raise ValueError("its .npy header has no room for a longer shape; a.snapshot(path) makes a copy that has")
    return (start + rest).ljust(len(header) - 1) + b"\n"


class _Escaped(list):
    """A list of fields that prints as ASCII, to fit a header of 1.0 or 2.0. NumPy has no public writer of 3.0."""

    def __repr__(self) -> str:
        return ascii(list(self))


def as_saved(dtype: np.dtype) -> np.dtype:
    """Return the dtype that a header records for this one. An extension's type, such as bfloat16, is opaque bytes."""
    return np.dtype(f"V{dtype.itemsize}") if dtype.isbuiltin == 2 else dtype
