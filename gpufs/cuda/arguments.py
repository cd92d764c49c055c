"""Turning a kernel's arguments into the integers that the device library takes, and refusing those that make no sense.

Each function exists only as a Numba overload; `gpufs.sim` has the same ones for its own arrays. A *span* is an address
and a size in bytes. An array that is not C-contiguous has the size `STRIDED`.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import cuda, types
from numba.core.errors import TypingError
from numba.cuda.extending import overload

from gpufs.device.layout import STRIDED

# mypy: disable-error-code="empty-body"


def integer(value: Any) -> int:
    """A descriptor, an offset, a size or flags, as an int64."""


def destination(buf: Any) -> tuple[int, int]:
    """The span of an array that a call writes to."""


def path_span(path: Any) -> tuple[int, int]:
    """The span of a string literal, as UTF-8, or of a uint8 array."""


def encode(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


@overload(integer, target="cuda", strict=False, inline="always")
def _integer(value: Any) -> Callable[..., Any]:
    if not isinstance(value, types.Integer | types.IntEnumMember):
        raise TypingError(f"gpufs: descriptors, offsets, sizes and flags are integers, not {value}; divide with //")
    return lambda value: np.int64(value + 0)


@overload(destination, target="cuda", strict=False)
def _destination(buf: Any) -> Callable[..., Any]:
    if not isinstance(buf, types.Array):
        raise TypingError(f"gpufs: buf must be an array, not {buf}; for one element, pass a slice such as a[i:i + 1]")
    if not buf.mutable:
        raise TypingError("gpufs: buf is read-only, so nothing can be read into it")
    return lambda buf: _array_span(buf)


@overload(path_span, target="cuda", strict=False, prefer_literal=True)
def _path_span(path: Any) -> Callable[..., Any]:
    if isinstance(path, types.StringLiteral):
        size_bytes = len(encode(path.literal_value))
        text = np.frombuffer(encode(path.literal_value) + b"\0", np.uint8)
        return lambda path: (np.int64(cuda.const.array_like(text).ctypes.data), size_bytes)
    if not (isinstance(path, types.Array) and path.dtype == types.uint8):
        raise TypingError(f"gpufs: a path is a string literal or a uint8 array (see gpufs.paths), not {path}")
    return lambda path: _array_span(path)


def _array_span(array: Any) -> tuple[int, int]: ...


@overload(_array_span, target="cuda", strict=False)
def _array_span_overload(array: Any) -> Callable[..., Any]:
    if array.layout == "C":
        return lambda array: (np.int64(array.ctypes.data), array.size * array.itemsize)

    def by_strides(array: Any) -> tuple[Any, int]:
        # Numba types many contiguous slices, such as a[i:j, :], as having any layout.
        size_bytes = array.itemsize
        strided = False
        for axis in range(array.ndim - 1, -1, -1):
            strided |= array.shape[axis] > 1 and array.strides[axis] != size_bytes
            size_bytes *= array.shape[axis]
        return np.int64(array.ctypes.data), STRIDED if strided and size_bytes > 0 else size_bytes

    return by_strides
