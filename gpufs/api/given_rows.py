"""The rows that a user gives to an array's calls: those to write, and an `out` to fill."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from gpufs.api.ids import ID_DTYPES, as_int64, range_of
from gpufs.cuda.buffers import Buffer, Shape, describe, on_host, refuse_copy
from gpufs.host.casts import cast_rows, cast_values
from gpufs.host.strides import is_convertible
from gpufs.host.workspace import Workspace, bytes_of, from_bytes, has_dtype
from rpc_server.formats.layout import Layout

_PIECE_BYTES = 256 << 20
_BYTES_AN_ID = 40  # Of a scatter: the id itself, and at most four slots of its table.


def in_pieces(layout: Layout, ids: Any, rows: Any) -> Iterator[tuple[Any, Any]]:
    """Split the ids and rows of a long slice into pieces, since its rows may not fit in GPU memory."""
    numbers, ndim = range_of(ids, layout.rows) or range(0), len(layout.shape)
    step = max(1, _PIECE_BYTES // (layout.row_bytes + _BYTES_AN_ID))
    shape = describe(rows).shape if len(numbers) > step else None
    if shape is None or len(shape) > ndim or not _broadcasts(shape, (len(numbers), *layout.shape[1:])):
        yield ids, rows
        return
    for start in range(0, len(numbers), step):
        piece = numbers[start : start + step]
        is_shared = len(shape) < ndim or shape[0] == 1
        yield np.arange(piece.start, piece.stop, piece.step), rows if is_shared else rows[start : start + step]


def describe_rows(rows: Any, dtype: np.dtype, stream: Any) -> Buffer:
    """Find the memory of rows of this dtype. Those on the host are converted to it."""
    if isinstance(rows, list | tuple):  # NumPy can tell records from axes only by the dtype.
        return describe(cast_values(rows, dtype))
    source = describe(rows, stream)
    if not source.on_gpu:
        return describe(cast_rows(on_host(source), dtype))
    if source.dtype == np.uint8 != dtype and not has_dtype(dtype):
        source = from_bytes(source, dtype)
    if source.dtype != dtype:
        raise TypeError(f"the rows are {source.dtype}, and the array is {dtype}; convert them first")
    return source


def plain_rows(space: Workspace, layout: Layout, given: Buffer, source: Buffer) -> tuple[Buffer, Buffer]:
    """Return the ids, and a row for each, as a kernel takes them."""
    dtype, row_shape = layout.dtype, layout.shape[1:]
    is_plain = given.dtype in ID_DTYPES and source.shape == given.shape + row_shape
    if is_plain and space.holds(given) and space.holds(source) and source.address % dtype.alignment == 0:
        return given, source
    with space.arrays("the ids and the rows are not contiguous arrays on the GPU, with a row for each id") as xp:
        numbers = as_int64(xp, given)
        shape = numbers.shape + row_shape
        while len(source.shape) > len(shape) and source.shape[0] == 1:
            source = source._replace(shape=source.shape[1:], strides=source.strides[1:])
        if not _broadcasts(source.shape, shape):
            raise ValueError(f"rows of the shape {source.shape} do not fit {shape}, which is what these ids select")
        data = xp.ascontiguousarray(xp.broadcast_to(bytes_of(xp, source), (*shape, dtype.itemsize)))
        if data.size and describe(data).address % dtype.alignment:
            data = data.copy()
    return describe(numbers), describe(data).as_dense(shape, dtype)


def placed_rows(space: Workspace, layout: Layout, source: Buffer) -> Buffer:
    """Return the rows that `row_ids` pick from, where a kernel can read them."""
    if not source.shape or source.shape[1:] != layout.shape[1:]:
        raise ValueError(f"with row_ids, rows must be any number of the shape {layout.shape[1:]}, not {source.shape}")
    if space.reaches(source):
        return source
    with space.arrays("the rows are not on the GPU") as xp:
        return describe(bytes_of(xp, source)).as_dense(source.shape, source.dtype)


def typed_out(out: Any, target: Buffer, dtype: np.dtype, shape: tuple[int | None, ...], stream: Any) -> Buffer:
    """Check that `out`, which `target` describes, can take a result of this dtype and shape. None is any length.

    Return it with the result's dtype if it is that result's bytes. It may also be of another floating type.
    """
    if not hasattr(out, "shape") and not target.on_gpu:
        raise TypeError(f"out must be an array, not {type(out).__name__}")
    lengths = tuple(length for length in shape if length is not None)
    if target.dtype == np.uint8:
        whole = target.shape[: len(shape) - len(lengths)] + lengths
        if target.contiguous and target.size == math.prod(whole) * dtype.itemsize:
            target = target.as_dense(whole, dtype)
        elif target.on_gpu and not has_dtype(dtype):
            target = from_bytes(target, dtype)
    converts = target.dtype != dtype and is_convertible(dtype) and is_convertible(target.dtype)
    has_shape = len(target.shape) == len(shape) and target.shape[len(shape) - len(lengths) :] == lengths
    if not (has_shape and (converts or target.dtype == dtype)):
        wanted = f"{dtype}{', or another floating type,' * is_convertible(dtype)} of the shape {shape}"
        raise ValueError(f"out must be {wanted.replace('None', 'any')}, not {target.dtype} of {target.shape}")
    if not target.writable:
        raise ValueError("out must be writable")
    if target.overlaps_itself():
        raise ValueError(f"out overlaps itself, or interleaves its axes, with the strides {target.strides}")
    if converts and target.size and math.gcd(target.address, *target.strides) % target.dtype.itemsize:
        raise ValueError(
            f"to take converted rows, the elements of out must be aligned to {target.dtype.itemsize} bytes"
        )
    refuse_copy("out", out, target, stream)
    return target


def _broadcasts(shape: Shape, to: Shape) -> bool:
    return len(shape) <= len(to) and all(own in (1, wanted) for own, wanted in zip(shape[::-1], to[::-1], strict=False))
