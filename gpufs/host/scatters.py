"""Planning and launching the kernels of a scatter, which `device.entry.scatter` describes."""

from typing import Any, NamedTuple

import numpy as np

from gpufs.backend import Prepared
from gpufs.cuda.buffers import Buffer, host_arrays
from gpufs.device.codes import Call
from gpufs.device.entry.batches import Ids
from gpufs.device.entry.scatter import Sums, find_winners, scatter, scatter_add, sum_repeats
from gpufs.device.entry.winners import Winners, table_for
from gpufs.device.layout import LINE_BYTES, Shape
from gpufs.device.tables.rows import Rows
from gpufs.device.warp.primitives import LANES, VECTOR_BYTES
from gpufs.device.warp.sums import SUMMED, Kind
from gpufs.host.plans import LATE, Plans, batch_for, items_in, records_for
from gpufs.host.tables import Tables
from gpufs.host.workspace import Workspace


class _Plan(NamedTuple):
    """The kernels for a count of ids. Scratch memory is the table of winners, and then any sums."""

    kernels: list[Prepared]
    scratch_bytes: int
    sums_start: int


def kind_of(dtype: np.dtype) -> Kind:
    """How rows of this type are added."""
    if dtype.name not in (names := [kind.name.lower() for kind in SUMMED]):
        raise TypeError(f"scatter_add takes an array of one of the types {', '.join(names)}, not of {dtype}")
    return Kind[dtype.name.upper()]


class Scatters:
    """One array's. Any thread may call it."""

    def __init__(self, tables: Tables, handle: int, rows: Rows, dtype: np.dtype) -> None:
        self._tables, self._handle, self._row_bytes, self._dtype = tables, handle, rows.row_bytes, dtype
        self._parts = 1 if rows.shape & Shape.BYTES_MASK == rows.row_bytes else items_in(rows.row_bytes)
        self._plans = Plans[_Plan]()

    def launch(
        self,
        space: Workspace,
        ids: Buffer,
        rows: Buffer,
        adds: bool,
        skip: int | None,
        for_bad_id: int | None,
        completion: int,
    ) -> None:
        """Queue the kernels that write or add these rows.

        Errors go to a completion record. That of a bad id goes to another, unless it is None.
        """
        key = ids.size, ids.dtype.itemsize, adds, skip
        kernels, scratch_bytes, sums_start = self._plans.get(key) or self._add_plan(key)
        with space.scratch(scratch_bytes, scratch_bytes) as scratch:
            batch = ids.address, rows.address, *records_for(completion, for_bad_id)
            words, arrays = (*batch, scratch.address, scratch.address + sums_start), host_arrays(ids, rows, scratch)
            for kernel in kernels:
                kernel(space.stream, words, arrays)

    def _add_plan(self, key: tuple[int, int, bool, int | None]) -> _Plan:
        count, id_bytes, adds, skip = key
        (slots, table_bytes), parts = table_for(count), 1 if adds else self._parts
        first, winners = (self._tables.fs, batch_for(self._handle, id_bytes, parts, skip)), Winners(LATE, slots)

        def prepare(entry: Any, *arguments: Any) -> Prepared:
            """The last argument counts the work."""
            return self._tables.backend.prepare(entry, (*first, *arguments), -(-arguments[-1] // LANES))

        kernels = [prepare(find_winners, Ids(0, 0, 0), winners, int(Call.SCATTER_ADD if adds else Call.SCATTER), count)]
        if not adds:
            return self._plans.add(key, _Plan([*kernels, prepare(scatter, winners, count * parts)], table_bytes, 0))
        sums, start = self._plan_sums(), table_bytes + -table_bytes % LINE_BYTES
        kernels += prepare(sum_repeats, winners, sums, count), prepare(scatter_add, winners, sums, count)
        return self._plans.add(key, _Plan(kernels, start + count * sums.pitch, start))

    def _plan_sums(self) -> Sums:
        sums_bytes = self._row_bytes * (2 if self._dtype.itemsize == 2 else 1)
        row_start, row_bytes = (size + -size % VECTOR_BYTES for size in (sums_bytes, self._row_bytes))
        return Sums(LATE, row_start + row_bytes, row_start, int(kind_of(self._dtype)))
