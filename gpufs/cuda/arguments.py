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
from numba.cuda.np.numpy_support import as_dtype, carray

from gpufs.cuda import library
from gpufs.device.tables.rows import ANY_DTYPE, dtype_code
from gpufs.device.values import STRIDED

# mypy: disable-error-code="empty-body"

NUMPY_NAMES = {  # Of the types that only numba.cuda has.
    "__nv_bfloat16": "bfloat16",
    "fp8_e4m3": "float8_e4m3fn",
    "fp8_e5m2": "float8_e5m2",
    "fp8_e8m0": "float8_e8m0fnu",
}
RUN_TIME_STRING = (
    "a kernel cannot choose or build a string as it runs; give each call one literal, or pass the strings as the rows "
    "of gpufs.paths(names) and index those"
)
_CHECKED_ELEMENTS = types.Float, types.Complex, types.Boolean, types.NPDatetime, types.NPTimedelta


def integer(value: Any) -> int:
    """A descriptor, an offset, a size or flags, as an int64."""


def destination(buf: Any) -> tuple[int, int]:
    """The span of an array that a call writes to."""


def source(buf: Any) -> tuple[int, int]:
    """The span of an array, or of a string literal as UTF-8, that a call only reads."""


def row_destination(buf: Any) -> tuple[int, int, int]:
    """`destination`, and the `rows.dtype_code` of the elements."""


def row_source(buf: Any) -> tuple[int, int, int]:
    """`source`, and the `rows.dtype_code` of the elements."""


def item_bytes(dtype: Any) -> int:
    """The size of one element."""


def array_at(address: int, count: int, dtype: Any, writable: bool) -> Any:
    """An array over the cache's own memory. Only the simulator can enforce `writable`."""


def path_span(path: Any) -> tuple[int, int]:
    """The span of a string literal, as UTF-8, or of a uint8 array."""


def encode(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


@overload(integer, target="cuda", strict=False, inline="always")
def _integer(value: Any) -> Callable[..., Any]:
    if not isinstance(value, types.Integer | types.IntEnumMember):
        is_text = isinstance(value, types.UnicodeType | types.StringLiteral)
        advice = "flags are such as gpufs.O_RDONLY" if is_text else "divide with //"
        raise TypingError(f"gpufs: descriptors, offsets, sizes and flags are integers, not {value}; {advice}")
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
        return lambda path: source(path)
    if isinstance(path, types.UnicodeType):
        raise TypingError(f"gpufs: {RUN_TIME_STRING}")
    if not (isinstance(path, types.Array) and path.dtype == types.uint8):
        raise TypingError(f"gpufs: a path is a string literal or a uint8 array (see gpufs.paths), not {path}")
    return lambda path: _array_span(path)


@overload(source, target="cuda", strict=False, prefer_literal=True)
def _source(buf: Any) -> Callable[..., Any]:
    if isinstance(buf, types.StringLiteral):
        size_bytes = len(encode(buf.literal_value))
        text = np.frombuffer(encode(buf.literal_value) + b"\0", np.uint8)
        return lambda buf: (np.int64(cuda.const.array_like(text).ctypes.data), size_bytes)
    if isinstance(buf, types.UnicodeType):
        raise TypingError(f"gpufs: {RUN_TIME_STRING}")
    if not isinstance(buf, types.Array):
        raise TypingError(f"gpufs: buf must be an array or a string literal, not {buf}")
    return lambda buf: _array_span(buf)


@overload(row_destination, target="cuda", strict=False)
def _row_destination(buf: Any) -> Callable[..., Any]:
    _destination(buf)  # For its errors.
    code = _element_code(buf)
    return lambda buf: destination(buf) + (code,)  # noqa: RUF005


@overload(row_source, target="cuda", strict=False, prefer_literal=True)
def _row_source(buf: Any) -> Callable[..., Any]:
    _source(buf)  # For its errors.
    code = _element_code(buf)
    return lambda buf: source(buf) + (code,)  # noqa: RUF005


def _element_code(buf: Any) -> int:
    element = buf.dtype if isinstance(buf, types.Array) else types.uint8
    if isinstance(element, _CHECKED_ELEMENTS) or element.name in NUMPY_NAMES:
        return dtype_code(NUMPY_NAMES.get(element.name, element.name))
    return ANY_DTYPE


@overload(item_bytes, target="cuda", strict=False)
def _item_bytes(dtype: Any) -> Callable[..., Any]:
    if not isinstance(dtype, types.DTypeSpec):
        raise TypingError(f"gpufs: dtype must be a NumPy or Numba type such as np.float32, not {dtype}")
    size_bytes = as_dtype(dtype.dtype).itemsize
    return lambda dtype: size_bytes


@overload(array_at, target="cuda", strict=False, inline="always")
def _array_at(address: Any, count: Any, dtype: Any, writable: Any) -> Callable[..., Any]:
    pointer = library.declare_pointer()
    return lambda address, count, dtype, writable: carray(pointer(address), count, dtype)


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
