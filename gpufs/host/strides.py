"""From the strides of a user's array to the `Strided` by which a kernel finds its rows."""

import math
from typing import NamedTuple

import numpy as np

from gpufs.cuda.buffers import Buffer, Shape
from gpufs.device.entry.batches import ITEM_BYTES
from gpufs.device.entry.strided import MOST_AXES, Strided
from gpufs.device.layout import Descriptor
from gpufs.device.layout import Shape as CellShape
from gpufs.device.tables.rows import Rows
from gpufs.device.values import NONE
from gpufs.device.warp.primitives import LANES, SHORT_BURST, VECTOR_BYTES
from gpufs.device.warp.sums import FLOATS, Kind
from gpufs.host.plans import LATE

LONGEST_TILE_BYTES = 32 << 10  # A longer row that does not lie together in the user's array passes the cache by.

_LEAST_STRETCH_BYTES = 512  # Shorter runs cost less through a tile than as extents of their own.

Axis = tuple[int, int]  # A length, and a step in bytes.


class Form(NamedTuple):
    """All of a call's arguments that its plan depends on, but for the count of ids."""

    shape: Shape
    strides: Shape
    dtype: np.dtype
    misalignment: int
    columns: range  # The bytes of a file's row that it moves.
    place_bytes: int  # Or 0 if the rows are in the order of the ids.


def form_of(array: Buffer, columns: range, places: Buffer | None) -> Form:
    place_bytes = places.dtype.itemsize if places else 0
    return Form(array.shape, array.strides, array.dtype, array.address % VECTOR_BYTES, columns, place_bytes)


def is_convertible(dtype: np.dtype) -> bool:
    """Whether this is one of the floating types that a gather converts between."""
    return dtype.isnative and any(kind.name == dtype.name.upper() for kind in FLOATS)


def _kind_of(dtype: np.dtype) -> int:
    return int(Kind[dtype.name.upper()])


def _joined(axes: list[Axis]) -> list[Axis]:
    """Drop the axes of one element, and merge each that continues the one inside it. The innermost is first."""
    joined: list[Axis] = []
    for length, step in axes:
        if joined and step == math.prod(joined[-1]):
            joined[-1] = joined[-1][0] * length, joined[-1][1]
        elif length != 1:
            joined.append((length, step))
    return joined


def _in_units(form: Form, file_dtype: np.dtype) -> tuple[list[Axis], int]:
    """The array's axes from the innermost on, and the size of their unit in the file."""
    axes = list(zip(form.shape[::-1], form.strides[::-1], strict=True))
    if 0 in form.shape:
        return [(1, 1)], 1
    if form.dtype != file_dtype:
        return _joined(axes) or [(1, 0)], file_dtype.itemsize
    axes = _joined([(form.dtype.itemsize, 1), *axes])
    run_bytes = axes.pop(0)[0] if axes and axes[0][1] == 1 else 1
    sizes = run_bytes, form.misalignment, form.columns.start, len(form.columns), *(step for _, step in axes)
    unit_bytes = math.gcd(VECTOR_BYTES, *sizes)
    return _joined([(run_bytes // unit_bytes, unit_bytes), *axes]) or [(1, unit_bytes)], unit_bytes


def lay_out(form: Form, rows: Rows, dtype: np.dtype, writes: bool) -> Strided:
    """Choose how to move the rows of a file of this dtype. The caller sets `winner_slots` and `warp_tiles`."""
    axes, unit_bytes = _in_units(form, dtype)
    if len(axes) > MOST_AXES:
        name = "rows" if writes else "out"
        raise ValueError(f"{name} has {len(axes)} axes that do not continue one another, and may have {MOST_AXES}")
    length, converts = len(form.columns), form.dtype != dtype
    run_bytes = 0 if converts else unit_bytes * (axes[0][0] if axes[0][1] == unit_bytes else 1)
    is_together = length == 0 or (run_bytes != 0 and run_bytes % length == 0)
    has_all, cell_bytes = length == rows.row_bytes, rows.shape & CellShape.BYTES_MASK
    is_cached = has_all and cell_bytes == length if writes else cell_bytes >= (1 if has_all else rows.row_bytes)
    is_whole = is_cached and length != 0 and (rows.row_bytes <= LONGEST_TILE_BYTES or (is_together and has_all))
    is_split = not (is_whole or is_together) and length > ITEM_BYTES and run_bytes >= _LEAST_STRETCH_BYTES
    is_direct = is_split or (is_together and (has_all or not is_whole))
    stretch_bytes = run_bytes if is_split else length
    item_bytes = length if is_whole else min(stretch_bytes, ITEM_BYTES)
    tile_bytes = 0 if is_direct else rows.row_bytes if is_whole else item_bytes
    group = min(-(-min(axes[0][0], item_bytes // unit_bytes) // SHORT_BURST), LANES)
    passes_by = writes and not is_together and length > LONGEST_TILE_BYTES
    return Strided(
        places=LATE,
        winners=LATE,
        first_place=LATE,
        tiles=LATE,
        place_bytes=form.place_bytes,
        place_count=form.shape[0] if form.place_bytes else 0,
        winner_slots=0,
        flags=int(Descriptor.UNCACHED | Descriptor.IN_PLACE) if passes_by else 0,
        is_whole=int(is_whole),
        skipped_bytes=form.columns.start,
        stretch_bytes=stretch_bytes,
        stretch_items=-(-stretch_bytes // item_bytes) if length else 1,
        item_bytes=item_bytes,
        tile_bytes=tile_bytes + -tile_bytes % VECTOR_BYTES,
        warp_tiles=0,
        group_shift=max(group - 1, 0).bit_length(),
        file_kind=_kind_of(dtype) if converts else NONE,
        array_kind=_kind_of(form.dtype) if converts else NONE,
        unit_shift=unit_bytes.bit_length() - 1,
        row_units=length // unit_bytes,
        axes=len(axes),
        **{f"length_{index}": axis[0] for index, axis in enumerate(axes)},
        **{f"step_{index}": axis[1] for index, axis in enumerate(axes)},
    )


def parts_of(strided: Strided) -> int:
    """Count the items of each row."""
    length = strided.row_units << strided.unit_shift
    return length // strided.stretch_bytes * strided.stretch_items if length else 1
