"""Where an array's rows lie in a file: .npy, .safetensors, the .fbin family, and raw bytes.

No header is trusted. Whatever the bytes, the result is a layout within the file or a ValueError that names the cause.
"""

import ast
import bisect
import contextlib
import difflib
import importlib
import io
import json
import math
import re
import struct
import threading
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import numpy as np
from numpy.lib import format as npy

from gpufs.units import whole_number

MAX_NPY_HEADER_BYTES = 256 << 10  # Python's parser may take 500 times as much memory.
MAX_SAFETENSORS_HEADER_BYTES = 100_000_000
MAX_SAFETENSORS_VALUES = 2_000_000  # A tensor has about eight.

_MAX_AXES = 64
_MAX_BYTES = 2**63 - 1
_FIRST_READ_BYTES = 8 << 10
_BIN_HEADER = struct.Struct("<II")
_BIN_DTYPES = {".fbin": "float32", ".ibin": "int32", ".u8bin": "uint8", ".i8bin": "int8"}
_SUFFIXES = (".npy", ".safetensors", *_BIN_DTYPES)
_SAFETENSORS_DTYPES = {
    "BOOL": "bool",
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "C64": "complex64",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
_DIVIDED_TIME_UNIT = re.compile(r"(?:[Mm]8|datetime64|timedelta64)\[[^][]*/")
_WARNINGS_LOCK = threading.Lock()  # Two threads in catch_warnings at once could leave all warnings off.

Read = Callable[[int, int], bytes]
Shape = tuple[int, ...]


@dataclass(frozen=True)
class Layout:
    dtype: np.dtype  # In native byte order, and never a subarray.
    shape: Shape  # Axis 0 counts the rows.
    offset: int  # Of row 0 in the file.

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    @property
    def end(self) -> int:
        return self.offset + self.shape[0] * self.row_bytes


def read_layout(
    path: str, read: Read, size_bytes: int, *, name: str | None, dtype: Any, shape: Any, offset: int
) -> Layout:
    """`read(offset, count)` is like pread. It is called once for most headers, and never for a raw file."""
    with _about(path):
        dtype, shape, offset = _arguments(name, dtype, shape, offset)
        suffix = "" if offset else _suffix(path)
        if offset or (not suffix and dtype is not None and name is None):
            _refuse_name(name)
            return _within(_raw(size_bytes, dtype, shape, offset), size_bytes)
        header = _Header(read, size_bytes)
        suffix = suffix or header.guess_suffix()
        if suffix == ".safetensors":
            layout = _read_safetensors(header, name)
        else:
            _refuse_name(name)
            if not suffix:
                raise ValueError("it is in no known format; give dtype, and perhaps shape, to read it as raw rows")
            layout = _read_npy(header) if suffix == ".npy" else _read_bin(header, suffix)
        return _agreed(_within(layout, size_bytes), dtype, shape)


def new_layout(path: str, *, name: str | None, dtype: Any, shape: Any, offset: int) -> tuple[Layout, bytes]:
    """The layout of a file yet to be made, and the header to write at its start."""
    with _about(path):
        dtype, shape, offset = _arguments(name, dtype, shape, offset)
        suffix = _suffix(path)
        if suffix == ".safetensors":
            raise ValueError("gpufs cannot make a .safetensors file; make it with that library, or make a .npy file")
        _refuse_name(name)
        if dtype is None or shape is None or shape[0] == -1:
            raise ValueError("a new array needs dtype and shape, with the number of rows")
        if suffix and offset:
            raise ValueError(f"offset is for raw files; the rows of a new {suffix} file follow its header")
        layout = _layout(dtype, shape, offset)
        if not suffix:
            return layout, b""
        header = _npy_header(layout) if suffix == ".npy" else _bin_header(layout, suffix)
        return _layout(dtype, shape, len(header)), header


@contextlib.contextmanager
def _about(path: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{path!r}: {error}") from None


def _brief(value: object) -> str:
    """Text from a file may be of any length, and may hold a terminal's control codes."""
    text = str(value)
    return "".join(char if char.isprintable() else "?" for char in text[:200]) + "..." * (len(text) > 200)


def _suffix(path: str) -> str:
    suffix = PurePath(path).suffix.lower()
    return suffix if suffix in _SUFFIXES else ""


def _refuse_name(name: str | None) -> None:
    if name is not None:
        advice = "leave it out, or give a mode or a dtype by keyword"
        raise ValueError(f"name={name!r} picks a tensor of a .safetensors file, and this is not read as one; {advice}")


def _arguments(name: Any, dtype: Any, shape: Any, offset: Any) -> tuple[np.dtype | None, Shape | None, int]:
    if name is not None and not isinstance(name, str):
        raise TypeError(f"name must be a string, not {name!r}; give a dtype or a shape by keyword")
    if not 0 <= whole_number("offset", offset) <= _MAX_BYTES:
        raise ValueError(f"offset must be from 0 to {_MAX_BYTES}, not {offset}")
    if shape is not None:
        shape = tuple(whole_number("each axis of shape", axis) for axis in (shape if np.iterable(shape) else [shape]))
        if not shape or shape[0] < -1 or any(axis < 0 for axis in shape[1:]):
            raise ValueError(f"shape needs at least one axis, and none negative but -1 for the first, not {shape}")
    return None if dtype is None else to_dtype(dtype), shape, int(offset)


def to_dtype(dtype: Any) -> np.dtype:
    if type(dtype).__module__ == "torch":
        dtype = str(dtype).removeprefix("torch.")
    with contextlib.suppress(TypeError, SyntaxError, OverflowError):
        return np.dtype(dtype)
    importlib.import_module("ml_dtypes")  # It teaches NumPy the names of its types.
    try:
        return np.dtype(dtype)
    except (TypeError, SyntaxError, OverflowError):
        raise TypeError(f"dtype must be a type of NumPy or ml_dtypes, or its name, not {dtype!r}") from None


def _fold(dtype: np.dtype) -> tuple[np.dtype, Shape]:
    shape: Shape = ()
    while dtype.subdtype:
        dtype, shape = dtype.base, shape + dtype.shape
    return dtype, shape


def _check_items(dtype: np.dtype) -> None:
    """Field by field, since `isnative` does not look into subarrays."""
    if dtype.hasobject:
        raise ValueError("the dtype holds Python objects or strings of no fixed size; save plain numbers instead")
    if dtype.byteorder == ">" and dtype.itemsize > 1:
        raise ValueError('the dtype is big-endian; save array.astype(array.dtype.newbyteorder("<")) instead')
    for field, start, *_ in (dtype.fields or {}).values():
        if not 0 <= start <= dtype.itemsize - field.itemsize:  # NumPy lets the sum of their sizes wrap around.
            raise ValueError("the dtype's fields are too large")
        _check_items(_fold(field)[0])


def _layout(dtype: np.dtype, shape: Shape, offset: int) -> Layout:
    dtype, inner = _fold(dtype)
    shape += inner
    _check_items(dtype)
    if dtype.itemsize <= 0:
        raise ValueError(f"the items of dtype {_brief(dtype)} have no size")
    if not shape:
        raise ValueError("the array is 0-d, so it has no rows; save it with the shape (1,)")
    if len(shape) > _MAX_AXES or not all(type(axis) is int and 0 <= axis <= _MAX_BYTES for axis in shape):
        raise ValueError(f"the shape must be at most {_MAX_AXES} whole numbers, none negative or too large")
    if offset + math.prod(filter(None, shape)) * dtype.itemsize > _MAX_BYTES:
        raise ValueError(f"the shape {_brief(shape)} is too large for any file")
    return Layout(dtype if dtype.isnative else dtype.newbyteorder("="), shape, offset)


def _within(layout: Layout, size_bytes: int) -> Layout:
    if layout.end > size_bytes:
        raise ValueError(
            f"the file is cut short: shape {layout.shape} of {_brief(layout.dtype)} needs {layout.end} bytes, and it "
            f"has {size_bytes}; fetch it again, or give dtype, a smaller shape and offset={layout.offset} to read part"
        )
    return layout


def _as_saved(dtype: np.dtype) -> np.dtype:
    """A .npy header cannot name an extension's type, such as bfloat16, and calls it so many opaque bytes."""
    return np.dtype(f"V{dtype.itemsize}") if dtype.isbuiltin == 2 else dtype


def _agreed(found: Layout, dtype: np.dtype | None, shape: Shape | None) -> Layout:
    base, inner = _fold(found.dtype if dtype is None else dtype)
    if shape is None:
        shape = found.shape[: max(1, len(found.shape) - len(inner))]
    wanted = _layout(base, (found.shape[0] if shape[0] == -1 else shape[0], *shape[1:], *inner), found.offset)
    if wanted.shape != found.shape or found.dtype not in (wanted.dtype, _as_saved(wanted.dtype)):
        raise ValueError(
            f"its header says shape {found.shape} of {_brief(found.dtype)}, not {wanted.shape} of "
            f"{_brief(wanted.dtype)}; leave dtype and shape out, or add offset={found.offset} to read it as raw rows"
        )
    return wanted


def _raw(size_bytes: int, dtype: np.dtype | None, shape: Shape | None, offset: int) -> Layout:
    if dtype is None:
        raise ValueError("an offset reads the file as raw rows, which needs dtype")
    if offset > size_bytes:
        raise ValueError(f"offset {offset} is past the end of its {size_bytes} bytes")
    rows, *row_shape = shape or (-1,)
    if rows == -1:
        row_bytes = _layout(dtype, (0, *row_shape), offset).row_bytes
        if not row_bytes:
            raise ValueError("rows of no bytes cannot be counted; give their number in place of -1")
        rows, spare = divmod(size_bytes - offset, row_bytes)
        if spare:
            raise ValueError(
                f"{spare} bytes are left after {rows} rows of {row_bytes} bytes; "
                "check dtype, shape and offset, or give the number of rows"
            )
    return _layout(dtype, (rows, *row_shape), offset)


class _Header:
    """The start of a file. No byte is fetched twice, and none before the file is known to be long enough."""

    def __init__(self, read: Read, size_bytes: int) -> None:
        self.file_bytes = size_bytes
        self._read = read
        self._known = read(0, min(size_bytes, _FIRST_READ_BYTES))

    def take(self, start: int, end: int) -> bytes:
        if len(self._known) < end <= self.file_bytes:
            self._known += self._read(len(self._known), end - len(self._known))
        if len(self._known) < end:
            raise ValueError("the file is cut short within its header, or is of another format; fetch it again")
        return self._known[start:end]

    def sized(self, start: int, width: int, most_bytes: int) -> bytes:
        """The bytes that follow their own length, which is `width` bytes at `start`."""
        length = int.from_bytes(self.take(start, start + width), "little")
        if length > most_bytes:
            raise ValueError(f"its header claims {length} bytes, over the limit of {most_bytes}; check its format")
        return self.take(start + width, start + width + length)

    def guess_suffix(self) -> str:
        if self._known.startswith(npy.MAGIC_PREFIX):
            return ".npy"
        plausible = int.from_bytes(self._known[:8], "little") <= MAX_SAFETENSORS_HEADER_BYTES
        return ".safetensors" if plausible and re.match(rb'\s*\{\s*["}]', self._known[8:]) else ""


def _read_npy(header: _Header) -> Layout:
    magic = header.take(0, npy.MAGIC_LEN)
    if not magic.startswith(npy.MAGIC_PREFIX):
        raise ValueError("it does not start as a .npy file does; save it with numpy.save")
    major, minor = npy.read_magic(io.BytesIO(magic))
    if major not in (1, 2, 3) or minor:
        raise ValueError(f"it is of .npy version {major}.{minor}, and only 1.0, 2.0 and 3.0 are known")
    width = 2 if major == 1 else 4
    body = header.sized(npy.MAGIC_LEN, width, MAX_NPY_HEADER_BYTES)
    try:
        shape, fortran_order, dtype = _parse_npy(body.decode("utf-8" if major == 3 else "latin-1"))
    except Exception as error:  # NumPy lets out whatever Python's parser and np.dtype raise.
        raise ValueError(f"its .npy header is damaged: {_brief(error) or type(error).__name__}") from None
    layout = _layout(dtype, shape, npy.MAGIC_LEN + width + len(body))
    if fortran_order and 0 not in shape and sum(axis > 1 for axis in shape) > 1:
        raise ValueError("it is in Fortran order, so its rows are scattered; save numpy.ascontiguousarray(array)")
    return layout


def _parse_npy(text: str) -> tuple[Shape, bool, np.dtype]:
    """Every version goes to the reader of 2.0, since 3.0 has no public one. Escapes carry what Latin-1 cannot."""
    body = text.encode("latin-1", "backslashreplace")
    with _WARNINGS_LOCK, warnings.catch_warnings(action="ignore"):
        # np.dtype("M8[s/0]") kills the process with SIGFPE. Escapes could hide it, and Python 2 wrote 3 as 3L.
        if _DIVIDED_TIME_UNIT.search(repr(ast.literal_eval(re.sub(r"(?<=\d)L", "", text)))):
            raise ValueError("a unit of time has a divisor")
        return npy.read_array_header_2_0(io.BytesIO(struct.pack("<I", len(body)) + body), max_header_size=len(body))


class _Escaped(list):
    """Fields whose names fit any header, since version 3.0 has no public writer either."""

    def __repr__(self) -> str:
        return ascii(list(self))


def _npy_header(layout: Layout) -> bytes:
    dtype = _as_saved(layout.dtype)
    descr = npy.dtype_to_descr(npy.drop_metadata(dtype))
    fields = {"descr": _Escaped(descr) if dtype.names else descr, "fortran_order": False, "shape": layout.shape}
    out = io.BytesIO()
    try:
        npy.write_array_header_1_0(out, fields)
    except ValueError:  # It is over 64 KiB.
        npy.write_array_header_2_0(out, fields)
    header = out.getvalue()
    with contextlib.suppress(ValueError):
        if _read_npy(_Header(lambda start, count: header[start : start + count], len(header))).dtype == dtype:
            return header
    raise ValueError(f"a .npy header cannot describe the dtype {_brief(dtype)}; make a raw file instead")


def _read_safetensors(header: _Header, name: str | None) -> Layout:
    body = header.sized(0, 8, MAX_SAFETENSORS_HEADER_BYTES)
    tensors = _parse_safetensors(body)
    name = _choose(sorted(tensors), name)
    tensor = f"tensor {_brief(repr(name))}"
    match tensors[name]:
        case {"dtype": str(kind), "shape": list(shape), "data_offsets": [start, end]} if (
            type(start) is type(end) is int and 0 <= start <= end <= _MAX_BYTES
        ):
            if kind not in _SAFETENSORS_DTYPES:
                raise ValueError(f"{tensor} is of dtype {_brief(kind)}, which is unknown or no whole number of bytes")
            layout = _layout(to_dtype(_SAFETENSORS_DTYPES[kind]), tuple(shape), 8 + len(body) + start)
            if (needed := layout.end - layout.offset) != end - start:
                raise ValueError(f"{tensor} is damaged: its shape needs {needed} bytes, its offsets span {end - start}")
            return layout
    raise ValueError(f"{tensor} is damaged: it needs a dtype, a shape, and two data_offsets that are whole and ordered")


def _parse_safetensors(body: bytes) -> dict[str, Any]:
    # Two bytes of JSON can become eighty in memory, so the length alone is no bound.
    if sum(map(body.count, b",[{")) > MAX_SAFETENSORS_VALUES:
        raise ValueError(f"its header has over {MAX_SAFETENSORS_VALUES} values; split it into several files")
    try:
        tensors = json.loads(body.decode(), object_pairs_hook=_unique)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"its .safetensors header is damaged: {_brief(error)}") from None
    if not isinstance(tensors, dict):
        raise ValueError("its .safetensors header is damaged: it is no JSON object")
    tensors.pop("__metadata__", None)
    return tensors


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("a key is there twice")
    return found


def _choose(names: list[str], name: str | None) -> str:
    """`names` is sorted."""
    if not names:
        raise ValueError("it holds no tensors")
    if name is None and len(names) == 1:
        return names[0]
    if name is not None and name in names:
        return name
    place = bisect.bisect(names, name or "")  # Matching is slow, so only the neighbours are tried.
    close = difflib.get_close_matches(name, names[max(0, place - 1000) : place + 1000]) if name else []
    listed = ", ".join(_brief(repr(each)) for each in list(dict.fromkeys(close + names[:5]))[:5])
    problem = "name must say which tensor to read" if name is None else f"no tensor is named {name!r}"
    raise ValueError(f"{problem}; it holds {len(names)}: {listed}{', ...' * (len(names) > 5)}")


def _read_bin(header: _Header, suffix: str) -> Layout:
    shape = _BIN_HEADER.unpack(header.take(0, _BIN_HEADER.size))
    layout = _layout(np.dtype(_BIN_DTYPES[suffix]), shape, _BIN_HEADER.size)
    # With no magic, only the size can show a wrong suffix. Ground truth has a float32 distance for each id.
    spare = header.file_bytes - layout.end
    if spare > 0 and not (suffix == ".ibin" and spare == layout.end - layout.offset):
        raise ValueError(
            f"{spare} bytes follow the shape {shape} of {layout.dtype} that its header and suffix promise; "
            f"give dtype, shape and offset={layout.offset} to read it as raw rows"
        )
    return layout


def _bin_header(layout: Layout, suffix: str) -> bytes:
    if layout.dtype != _BIN_DTYPES[suffix] or len(layout.shape) != 2 or max(layout.shape) >= 2**32:
        raise ValueError(
            f"a {suffix} file holds {_BIN_DTYPES[suffix]} on two axes, each under 2**32, "
            f"not shape {layout.shape} of {_brief(layout.dtype)}"
        )
    return _BIN_HEADER.pack(*layout.shape)
