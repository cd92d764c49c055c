"""Choose a file's format, and find where an array's rows lie in it. A new format is one module and a row of _FORMATS.

No header is trusted. Whatever the bytes, the result is a layout within the file or a ValueError that names the cause.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Iterator
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np

from rpc_server.formats import fbin, npy, raw, safetensors
from rpc_server.formats.layout import (
    MAX_FILE_BYTES,
    Header,
    Layout,
    Read,
    Shape,
    brief,
    checked_layout,
    split_subarray,
    to_dtype,
)
from rpc_server.wire.numbers import whole_number


class _Format(NamedTuple):
    suffixes: Collection[str]
    read: Callable[[Header, str | None], Layout]  # Parses the header, and finds the array of that name.
    matches: Callable[[bytes], bool] | None = None  # Recognises a file with no known suffix by its first bytes.
    new_header: Callable[[Layout, str], bytes] | None = None  # Takes the suffix too. None if we only read the format.
    has_names: bool = False  # Whether a file holds several arrays, which `name` picks among.


_FORMATS = (
    _Format([".npy"], npy.read, npy.matches, npy.new_header),
    _Format([".safetensors"], safetensors.read, safetensors.matches, has_names=True),
    _Format(fbin.DTYPES, fbin.read, new_header=fbin.new_header),
)


def read_layout(
    path: str, read: Read, size_bytes: int, *, name: str | None, dtype: Any, shape: Any, offset: int
) -> Layout:
    """Find an existing array's layout. `read` is called once for most headers, and never for a raw file."""
    with _naming(path):
        dtype, shape, offset = _parse_arguments(name, dtype, shape, offset)
        suffix, format = _by_suffix(path)
        if offset or (not format and dtype is not None and name is None):
            _check_name(name, None)
            return _check_fits(raw.layout_of(size_bytes, dtype, shape, offset), size_bytes)
        header = Header(read, size_bytes, suffix)
        format = format or next((each for each in _FORMATS if each.matches and each.matches(header.fetched)), None)
        _check_name(name, format)
        if not format:
            raise ValueError("it is in no known format; give dtype, and perhaps shape, to read it as raw rows")
        return _reconcile(_check_fits(format.read(header, name), size_bytes), dtype, shape)


def new_layout(path: str, *, name: str | None, dtype: Any, shape: Any, offset: int) -> tuple[Layout, bytes]:
    """Return the layout of a file yet to be made, and the header to write at its start."""
    with _naming(path):
        dtype, shape, offset = _parse_arguments(name, dtype, shape, offset)
        suffix, format = _by_suffix(path)
        if format and not format.new_header:
            raise ValueError(f"gpufs cannot make a {suffix} file; make it with that library, or make a .npy file")
        _check_name(name, format)
        if dtype is None or shape is None or shape[0] == -1:
            raise ValueError("a new array needs dtype and shape, with the number of rows")
        if format and offset:
            raise ValueError(f"offset is for raw files; the rows of a new {suffix} file follow its header")
        layout = checked_layout(dtype, shape, offset)
        header = format.new_header(layout, suffix) if format and format.new_header else b""
        return checked_layout(dtype, shape, offset + len(header)), header


def header_of_copy(path: str, layout: Layout, is_raw: bool) -> tuple[bytes, int]:
    """Return the header for a copy of an array, and the offset of its rows.

    The suffix picks the format. With no known one, the arguments that opened the array will open the copy.
    """
    with _naming(path):
        suffix, format = _by_suffix(path)
        if not format and is_raw:
            return b"", layout.offset
        if format and format.new_header:
            header = format.new_header(layout, suffix)
        elif format or layout.name is not None:
            header = safetensors.header_of_one(layout, "array" if layout.name is None else layout.name)
        else:
            header = npy.new_header(layout, suffix)
        return header, len(header)


@contextlib.contextmanager
def _naming(path: str) -> Iterator[None]:
    """Put the path at the start of any ValueError's message."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{path!r}: {error}") from None


def _by_suffix(path: str) -> tuple[str, _Format | None]:
    suffix = PurePath(path).suffix.lower()
    return suffix, next((each for each in _FORMATS if suffix in each.suffixes), None)


def _check_name(name: str | None, format: _Format | None) -> None:
    if name is not None and not (format and format.has_names):
        advice = "leave it out, or give a mode or a dtype by keyword"
        raise ValueError(f"name={name!r} picks a tensor of a .safetensors file, and this is not read as one; {advice}")


def _parse_arguments(name: Any, dtype: Any, shape: Any, offset: Any) -> tuple[np.dtype | None, Shape | None, int]:
    if name is not None and not isinstance(name, str):
        raise TypeError(f"name must be a string, not {name!r}; give a dtype or a shape by keyword")
    if not 0 <= whole_number("offset", offset) <= MAX_FILE_BYTES:
        raise ValueError(f"offset must be from 0 to {MAX_FILE_BYTES}, not {offset}")
    if shape is not None:
        shape = tuple(whole_number("each axis of shape", axis) for axis in (shape if np.iterable(shape) else [shape]))
        if not shape or shape[0] < -1 or any(axis < 0 for axis in shape[1:]):
            raise ValueError(f"shape needs at least one axis, and none negative but -1 for the first, not {shape}")
    return None if dtype is None else to_dtype(dtype), shape, int(offset)


def _check_fits(layout: Layout, size_bytes: int) -> Layout:
    if layout.end > size_bytes:
        raise ValueError(
            f"the file is cut short: shape {layout.shape} of {brief(layout.dtype)} needs {layout.end} bytes, and it "
            f"has {size_bytes}; fetch it again, or give dtype, a smaller shape and offset={layout.offset} to read part"
        )
    return layout


def _reconcile(found: Layout, dtype: np.dtype | None, shape: Shape | None) -> Layout:
    """Check the caller's dtype and shape against the header's. The caller's dtype may name what is opaque there."""
    base, inner = split_subarray(found.dtype if dtype is None else dtype)
    if shape is None:
        shape = found.shape[: max(1, len(found.shape) - len(inner))]
    wanted = checked_layout(base, (found.shape[0] if shape[0] == -1 else shape[0], *shape[1:], *inner), found.offset)
    is_same = found.dtype in (wanted.dtype, npy.as_saved(wanted.dtype)) or wanted.dtype == npy.as_saved(found.dtype)
    if wanted.shape != found.shape or not is_same:
        raise ValueError(
            f"its header says shape {found.shape} of {brief(found.dtype)}, not {wanted.shape} of "
            f"{brief(wanted.dtype)}; leave dtype and shape out, or add offset={found.offset} to read it as raw rows"
        )
    return dataclasses.replace(wanted, name=found.name)
