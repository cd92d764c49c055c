"""`Array.gather` and the scatters: choosing the kernels that their arguments need."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpufs.api.array_calls import ArrayCalls, Reading
from gpufs.api.given_rows import describe_rows, in_pieces, placed_rows, plain_rows
from gpufs.api.ids import describe_ids, picked_by, plain_ids, plain_places
from gpufs.cuda.buffers import Buffer, host_arrays
from gpufs.device.entry.strided import MOST_AXES
from gpufs.device.layout import REMEMBERED
from gpufs.device.tables.rows import Rows
from gpufs.host.gathers import Gathers
from gpufs.host.scatters import Scatters
from gpufs.host.strided_calls import Moved, StridedCalls
from gpufs.host.strides import form_of
from gpufs.host.tables import Tables
from gpufs.host.workspace import Workspace
from rpc_server.formats.layout import Layout
from rpc_server.wire.numbers import whole_number

_INT64 = np.iinfo(np.int64)


class Options(NamedTuple):
    """What a gather or a scatter may take besides its ids and rows."""

    skip: Any = None
    places: Any = None  # `out_ids` or `row_ids`.
    columns: Any = None


class RowCalls:
    """One array's, while it has this layout. `gathers` also launches its prefetches."""

    def __init__(
        self, calls: ArrayCalls, tables: Tables, handle: int, rows: Rows, layout: Layout, in_file_order: bool
    ) -> None:
        self._calls, self._layout = calls, layout
        self.gathers = Gathers(tables, handle, rows, in_file_order)
        self._scatters = Scatters(tables, handle, rows, layout.dtype)
        self._strided = StridedCalls(tables, handle, rows, layout.dtype, in_file_order)
        self._of_rows = self._reading(None, None)

    def _narrowed(self, columns: Any) -> tuple[Layout, range]:
        """The array as if it had only these columns, and their bytes in each of its rows."""
        layout = self._layout
        if columns is None:
            return layout, range(layout.row_bytes)
        if not isinstance(columns, slice):
            raise TypeError(f"columns is a slice of the second axis, such as slice(2, 6), not {columns!r}")
        if len(layout.shape) < 2:
            raise IndexError(f"columns are of the second axis, and the array has the shape {layout.shape}")
        if (picked := picked_by(columns, layout.shape[1])).step != 1:
            raise IndexError("columns must follow one another; index the result, as in a[ids, 2:8][:, ::2]")
        column_bytes = math.prod(layout.shape[2:]) * layout.dtype.itemsize
        narrowed = dataclasses.replace(layout, shape=(layout.rows, len(picked), *layout.shape[2:]))
        return narrowed, range(picked.start * column_bytes, picked.start * column_bytes + narrowed.row_bytes)

    def _reading(self, skip: int | None, columns: Any) -> Reading:
        layout, picked = self._narrowed(columns)
        launch = self.gathers.launch_at if skip is None else functools.partial(self.gathers.launch_at, skip=skip)
        to_any = functools.partial(_launch_to, self._strided, picked, skip)
        is_plain = layout.row_bytes == self._layout.row_bytes
        return Reading("gather", launch if is_plain else None, layout.shape[1:], 0, to_any, skip)

    def gather(self, ids: Any, out: Any, stream: Any, skip: Any, out_ids: Any, columns: Any) -> Any:
        reading = self._of_rows if skip is None and columns is None else self._reading(_checked_skip(skip), columns)
        return self._calls.read(reading, ids, out, stream, out_ids)

    def write(self, ids: Any, rows: Any, stream: Any, wait: bool, adds: bool, options: Options) -> None:
        (layout, picked), skip = self._narrowed(options.columns), _checked_skip(options.skip)
        pieces = functools.partial(in_pieces, layout, ids, rows) if options.places is None else lambda: [(ids, rows)]
        for _, later_rows in itertools.islice(pieces(), 1, None):
            describe_rows(later_rows, layout.dtype, stream)  # If it is refused, no piece may have been written.
        for some_ids, some_rows in pieces():
            given = describe_ids(some_ids, layout.rows, stream)
            source = describe_rows(some_rows, layout.dtype, stream)
            places = None
            if options.places is not None:
                places = describe_ids(options.places, source.shape[0] if source.shape else 0, stream)
            buffers = [given, source, *([places] if places else [])]
            space = self._calls.workspace(stream, *buffers)
            raises, on_gpu = wait and not space.capturing, all(buffer.on_gpu for buffer in buffers)
            if places:
                given, source = plain_ids(space, given), placed_rows(space, layout, source)
                places = plain_places(space, "row_ids", places, given)
            elif not adds and _is_strided(space, layout, given, source):
                given = plain_ids(space, given)
            else:
                given, source = plain_rows(space, layout, given, source)
            if given.size:
                for_bad_id = None if raises else REMEMBERED
                if places or not source.contiguous or len(picked) != self._layout.row_bytes:
                    moved = Moved(form_of(source, picked, places), places, skip)
                    batch = given.address, given.dtype.itemsize, given.size, source.address, host_arrays(given, source)
                    launch = functools.partial(self._strided.launch, moved, True, space, *batch, for_bad_id)
                else:
                    launch = functools.partial(self._scatters.launch, space, given, source, adds, skip, for_bad_id)
                self._calls.run("scatter_add" if adds else "scatter", space, launch, raises or not on_gpu)


def _launch_to(
    strided: StridedCalls, columns: range, skip: int | None, target: Buffer, places: Buffer | None
) -> Callable[..., None]:
    return functools.partial(strided.launch, Moved(form_of(target, columns, places), places, skip), False)


def _is_strided(space: Workspace, layout: Layout, given: Buffer, source: Buffer) -> bool:
    """Whether the source is a view with a row for each id, which a kernel can read where it is."""
    has_each = given.dtype.kind != "b" and source.shape == given.shape + layout.shape[1:]
    return has_each and space.reaches(source) and not source.contiguous and len(source.shape) < MOST_AXES


def _checked_skip(skip: Any) -> int | None:
    if skip is not None and not _INT64.min <= (skip := whole_number("skip", skip)) <= _INT64.max:
        raise ValueError(f"skip is an id that fits an int64, unlike {skip}")
    return skip
