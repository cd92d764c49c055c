"""Items at any strides and in either byte order: in place if they lie as rows, and otherwise put in order by chunks."""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rpc_server.formats.contents import MAX_CHUNKS, Chunked
from rpc_server.formats.layout import Layout, Shape, brief, checked_layout, native
from rpc_server.formats.source import Source

_CHUNK_BYTES = 512 << 10
_LEAST_RUN_BYTES = 512  # In Fortran order a chunk takes a run from each column. Wide rows make runs short, so...
_WIDE_CHUNK_BYTES = 64 << 20  # ...their chunks may grow to this size.
_READ_BYTES = 4 << 20
_GAP_BYTES = 8 << 10  # It is cheaper to read through a shorter gap than to skip it.


class View(NamedTuple):
    dtype: np.dtype  # As saved, and no subarray.
    shape: Shape
    strides: Shape  # In bytes, none negative.
    offset: int

    @property
    def span(self) -> int:
        """The bytes from the start of the first item to the end of the last."""
        reach = sum((axis - 1) * stride for axis, stride in zip(self.shape, self.strides, strict=True))
        return 0 if 0 in self.shape else reach + self.dtype.itemsize

    @property
    def is_in_row_order(self) -> bool:
        axes = zip(self.shape, self.strides, dense(self.dtype, self.shape, 0).strides, strict=True)
        return 0 in self.shape or all(axis == 1 or stride == wanted for axis, stride, wanted in axes)

    def part(self, axis: int, start: int, stop: int) -> "View":
        shape = (*self.shape[:axis], min(stop, self.shape[axis]) - start, *self.shape[axis + 1 :])
        return View(self.dtype, shape, self.strides, self.offset + start * self.strides[axis])

    def over(self, data: bytes | memoryview) -> np.ndarray:
        """Return the items, from bytes that start with the first."""
        strides = [stride if axis > 1 else 0 for axis, stride in zip(self.shape, self.strides, strict=True)]
        return np.ndarray(self.shape, self.dtype, data, strides=strides)


def dense(dtype: np.dtype, shape: Shape, offset: int, fortran_order: bool = False) -> View:
    """Return the view of items with no gaps between them."""
    step = 1 if fortran_order else -1
    strides = tuple(itertools.accumulate(shape[::step], operator.mul, initial=dtype.itemsize))[:-1]
    return View(dtype, shape, strides[::step], offset)


def rows_of(source: Source, view: View) -> Layout | Chunked:
    layout = checked_layout(native(view.dtype), view.shape, view.offset)
    if view.is_in_row_order and layout.dtype == view.dtype:
        return layout
    if (end := view.offset + view.span) > source.size_bytes:
        raise ValueError(
            f"the file is cut short: shape {brief(view.shape)} of {brief(view.dtype)} needs {end} bytes, and it has "
            f"{source.size_bytes}; fetch it again"
        )
    step = _rows_per_chunk(view, layout)
    bounds = [*range(0, layout.rows, step), layout.rows]
    return Chunked(layout.dtype, layout.shape, bounds, functools.partial(_decode, source, view, step))


def _rows_per_chunk(view: View, layout: Layout) -> int:
    if not (view.shape and layout.row_bytes):
        return max(1, layout.rows)
    for_long_runs = min(_LEAST_RUN_BYTES // max(1, view.strides[0]), _WIDE_CHUNK_BYTES // layout.row_bytes)
    return max(1, _CHUNK_BYTES // layout.row_bytes, for_long_runs, math.ceil(layout.rows / MAX_CHUNKS))


def _decode(source: Source, view: View, step: int, chunk: int) -> np.ndarray:
    part = view.part(0, chunk * step, (chunk + 1) * step) if view.shape else view
    is_by_columns = bool(part.shape) and part.strides[0] < part.strides[-1]
    out = np.zeros(part.shape, native(part.dtype), "F" if is_by_columns else "C")  # A record's padding stays zero.
    if out.size:
        _fill(source, part, out)
    return out


def _fill(source: Source, view: View, out: np.ndarray) -> None:
    """Read a view's items into `out`: at once if they lie close, or else in parts along the widest axis."""
    if _is_one_read(view):
        out[...] = view.over(_read(source, [view.offset], view.span))
        return
    stride, axis = _widest(view)
    first, count = view.part(axis, 0, 1), view.shape[axis]
    is_in_runs = stride - first.span > _GAP_BYTES and _is_one_read(first)
    step = max(1, _READ_BYTES // first.span if is_in_runs else min(_READ_BYTES // max(1, stride), count // 2))
    for start in range(0, count, step):
        part, target = view.part(axis, start, start + step), out[(slice(None),) * axis + (slice(start, start + step),)]
        if is_in_runs:  # Join the runs, so that NumPy copies them in one call.
            runs = _read(source, range(part.offset, part.offset + part.shape[axis] * stride, stride), first.span)
            target[...] = part._replace(strides=(*part.strides[:axis], first.span, *part.strides[axis + 1 :])).over(
                runs
            )
        else:
            _fill(source, part, target)


def _widest(view: View) -> tuple[int, int]:
    """Return the largest stride of an axis with several items, and that axis."""
    return max((stride, axis) for axis, stride in enumerate(view.strides) if view.shape[axis] > 1)


def _is_one_read(view: View) -> bool:
    if math.prod(view.shape) == 1:
        return True
    stride, axis = _widest(view)
    first = view.part(axis, 0, 1)
    return view.span <= _READ_BYTES and stride - first.span <= _GAP_BYTES and _is_one_read(first)


def _read(source: Source, offsets: Sequence[int], count: int) -> bytes:
    if len(data := b"".join([source.read(offset, count) for offset in offsets])) < len(offsets) * count:
        raise ValueError("the file has been cut short")
    return data
