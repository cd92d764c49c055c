"""What every format shares: the layout of an array's rows, and its checks."""

import contextlib
import importlib
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

MAX_FILE_BYTES = 2**63 - 1
_MAX_AXES = 64

Read = Callable[[int, int], bytes]  # Like pread: it takes an offset and a count.
Shape = tuple[int, ...]


@dataclass(frozen=True)
class Layout:
    dtype: np.dtype  # In native byte order, and never a subarray.
    shape: Shape  # Axis 0 counts the rows. A 0-d array has one.
    offset: int  # Of row 0 in the file.
    name: str | None = field(default=None, compare=False)  # In a file that may hold several arrays.

    @property
    def rows(self) -> int:
        return self.shape[0] if self.shape else 1

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    @property
    def end(self) -> int:
        return self.offset + self.rows * self.row_bytes


def checked_layout(dtype: np.dtype, shape: Shape, offset: int) -> Layout:
    """Build a layout from untrusted values. Raise ValueError unless a kernel could read its rows as they lie."""
    dtype, inner = split_subarray(dtype)
    shape += inner
    _check_items(dtype)
    if dtype.itemsize <= 0:
        raise ValueError(f"the items of dtype {brief(dtype)} have no size")
    if len(shape) > _MAX_AXES or not all(type(axis) is int and 0 <= axis <= MAX_FILE_BYTES for axis in shape):
        raise ValueError(f"the shape must be at most {_MAX_AXES} whole numbers, none negative or too large")
    if offset + math.prod(filter(None, shape)) * dtype.itemsize > MAX_FILE_BYTES:
        raise ValueError(f"the shape {brief(shape)} is too large for any file")
    return Layout(dtype if dtype.isnative else dtype.newbyteorder("="), shape, offset)


def _check_items(dtype: np.dtype) -> None:
    """Refuse objects and big-endian items. It goes field by field, since `isnative` does not look into subarrays."""
    if dtype.hasobject:
        raise ValueError("the dtype holds Python objects or strings of no fixed size; save plain numbers instead")
    if dtype.byteorder == ">" and dtype.itemsize > 1:
        raise ValueError('the dtype is big-endian; use dtype.newbyteorder("<") instead')
    for member, start, *_ in (dtype.fields or {}).values():
        if not 0 <= start <= dtype.itemsize - member.itemsize:  # NumPy lets the sum of their sizes wrap around.
            raise ValueError("the dtype's fields are too large")
        _check_items(split_subarray(member)[0])


def native(dtype: np.dtype) -> np.dtype:
    """Return a dtype with all its fields in this machine's byte order."""
    return dtype if dtype.hasobject or dtype.newbyteorder("=") == dtype else dtype.newbyteorder("=")


def to_dtype(dtype: Any) -> np.dtype:
    """Convert a type of NumPy, ml_dtypes or PyTorch, or its name, to a NumPy dtype."""
    if type(dtype).__module__ == "torch":
        dtype = str(dtype).removeprefix("torch.")
    with contextlib.suppress(TypeError, SyntaxError, OverflowError):
        return np.dtype(dtype)
    importlib.import_module("ml_dtypes")  # It teaches NumPy the names of its types.
    try:
        return np.dtype(dtype)
    except (TypeError, SyntaxError, OverflowError):
        raise TypeError(f"dtype must be a type of NumPy or ml_dtypes, or its name, not {dtype!r}") from None


def split_subarray(dtype: np.dtype) -> tuple[np.dtype, Shape]:
    """Return the dtype of a subarray's items, and the subarray's shape. The shape is () for any other dtype."""
    shape: Shape = ()
    while dtype.subdtype:
        dtype, shape = dtype.base, shape + dtype.shape
    return dtype, shape


def brief(value: object) -> str:
    """Make text from a file safe to print: it may be of any length, and may hold a terminal's control codes."""
    text = str(value)
    return "".join(char if char.isprintable() else "?" for char in text[:200]) + "..." * (len(text) > 200)
