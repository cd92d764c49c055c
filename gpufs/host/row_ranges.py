"""Planning and launching the kernel of windows and slices, which `device.entry.row_ranges` describes."""

from collections.abc import Sequence
from typing import Any

from gpufs.backend import Prepared
from gpufs.cuda.buffers import Buffer, host_arrays
from gpufs.device.entry.batches import ITEM_BYTES
from gpufs.device.entry.row_ranges import ITEMS_A_SLICE, MOST_LISTED, Listed, Ranges, read_row_ranges
from gpufs.device.tables.rows import Rows
from gpufs.host.plans import LATE, Plans, batch_for, records_for
from gpufs.host.tables import Tables
from gpufs.host.workspace import Workspace

# A small batch takes as long as its slowest request, so it is spread over many, which the server's workers share.
_SPREAD = 256  # So many are sent at once, with a slot each.
_LEAST_SHARE = 3  # The items of a window of about a unit. One of no more is not split between requests.
_MOST_SHARE = 30  # Whole windows of 2 or 3 items, and little enough that a slot holds them at any alignment.
_MOST_WARPS = 1024


class RowRanges:
    """One array's. Any thread may call it. Errors go to completion records, as in `Gathers.launch_at`."""

    def __init__(self, tables: Tables, handle: int, rows: Rows) -> None:
        self._tables, self._handle, self._rows = tables, handle, rows
        self._unit_shift = min(tables.fs.page_shift, ITEM_BYTES.bit_length() - 1)
        self._plans = Plans[Prepared]()

    def launch_windows(
        self,
        length: int,
        space: Workspace,
        starts: int | list[int],
        id_bytes: int,
        count: int,
        out: int,
        arrays: Sequence[Any],
        for_bad_id: int | None,
        completion: int,
    ) -> None:
        """Queue the kernel that reads windows to an address. The starts are at another, or are MOST_LISTED or fewer."""
        records = records_for(completion, for_bad_id)
        words = (0, out, *records, *starts) if isinstance(starts, list) else (starts, out, *records)
        key = length, id_bytes, count, isinstance(starts, list)
        (self._plans.get(key) or self._add_plan(key))(space.stream, words, arrays)

    def launch_slices(self, space: Workspace, starts: Buffer, bounds: Buffer, out: Buffer, completion: int) -> None:
        """Queue the kernel that reads slices, which must fill `out`."""
        if not out.size_bytes:
            return
        items = starts.size * ITEMS_A_SLICE + (out.size_bytes >> self._unit_shift)
        launch = self._prepare(starts.dtype.itemsize, ITEMS_A_SLICE, (starts.size, 0, bounds.address), items, 0)
        launch(space.stream, (starts.address, out.address, completion, completion), host_arrays(starts, bounds, out))

    def _add_plan(self, key: tuple[int, int, int, bool]) -> Prepared:
        length, id_bytes, count, is_listed = key
        parts = 2 + ((length * self._rows.row_bytes - 2) >> self._unit_shift)  # If its first byte ends a unit.
        plan = self._prepare(id_bytes, parts, (count, length, 0), count * parts, count * is_listed)
        return self._plans.add(key, plan)

    def _prepare(self, id_bytes: int, parts: int, sizes: tuple[int, int, int], items: int, listed: int) -> Prepared:
        """`sizes` are the first fields of `Ranges`. A launch gives the batch's late words, and so many starts."""
        group = min(parts, _LEAST_SHARE)
        share = min(-(-items // (_SPREAD * group)) * group, _MOST_SHARE)
        batch = batch_for(self._handle, id_bytes, parts)
        starts = Listed(*[LATE] * listed, *[0] * (MOST_LISTED - listed))
        arguments = self._tables.fs, batch, self._rows, Ranges(*sizes, self._unit_shift, items, share), starts
        return self._tables.backend.prepare(read_row_ranges, arguments, min(-(-items // share), _MOST_WARPS))
