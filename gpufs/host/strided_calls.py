"""Planning and launching the gathers and scatters that `device.entry.strided` describes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gpufs.backend import Prepared
from gpufs.cuda.buffers import Buffer, host_arrays
from gpufs.device.codes import Call
from gpufs.device.entry.batches import Batch, Ids
from gpufs.device.entry.gather import Work, gather_strided_hits, gather_strided_misses
from gpufs.device.entry.miss_queue import Queue, queue_for
from gpufs.device.entry.scatter import find_winners, scatter_strided
from gpufs.device.entry.strided import Strided
from gpufs.device.entry.winners import Winners, table_for
from gpufs.device.io.row_pieces import Aim
from gpufs.device.layout import LINE_BYTES
from gpufs.device.tables.rows import Rows
from gpufs.device.warp.primitives import LANES
from gpufs.host import gathers
from gpufs.host.plans import LATE, Plans, batch_for, records_for
from gpufs.host.strides import LONGEST_TILE_BYTES, Form, lay_out, parts_of
from gpufs.host.tables import Tables
from gpufs.host.workspace import Workspace

_TILES_BYTES = 16 << 20  # About the most of a launch.
_MISS_BLOCKS = 8  # Twice a plain gather's, since these make calls, and may have units to move.
_LEAST_SHARE = 4
_UNCACHED_WARPS = 128  # Of a scatter that passes the cache by: a few for each slot.


class _Plan(NamedTuple):
    """The kernels for a count of ids. Scratch memory is the table of winners and the queue, as zeros, and the tiles."""

    kernels: list[Prepared]
    queue_start: int  # With no queue, the tiles start there.
    tiles_start: int
    scratch_bytes: int


class Moved(NamedTuple):
    """What a call moves, besides its ids."""

    form: Form
    places: Buffer | None
    skip: int | None


class StridedCalls:
    """One array's. Any thread may call it. Arguments and errors are as for `Gathers.launch_at`."""

    def __init__(self, tables: Tables, handle: int, rows: Rows, dtype: np.dtype, in_file_order: bool) -> None:
        self._tables, self._handle, self._rows, self._dtype = tables, handle, rows, dtype
        self._ordered_bytes = rows.total * rows.row_bytes if in_file_order else 0
        self._layouts, self._plans = Plans[Strided](), Plans[_Plan]()

    def launch(
        self,
        moved: Moved,
        writes: bool,
        space: Workspace,
        ids: int,
        id_bytes: int,
        count: int,
        array: int,
        arrays: Sequence[Any],
        for_bad_id: int | None,
        completion: int,
    ) -> None:
        """Queue the kernels of a scatter or a gather. A long gather goes in parts, and a later part's rows win."""
        (form, places, skip), records = moved, records_for(completion, for_bad_id)
        strided = self._layouts.get((form, writes))
        strided = strided or self._layouts.add((form, writes), lay_out(form, self._rows, self._dtype, writes))
        most_ids = count if writes else max(1, gathers.MOST_ITEMS // parts_of(strided))
        for start in range(0, count, most_ids):
            key = strided, writes, min(most_ids, count - start), id_bytes, skip
            kernels, queue_start, tiles_start, scratch_bytes = self._plans.get(key) or self._add_plan(*key)
            with space.scratch(scratch_bytes, tiles_start) as scratch:
                at, given = scratch.address, places.address + start * form.place_bytes if places else 0
                queue = 0 if queue_start == tiles_start else at + queue_start
                words = ids + start * id_bytes, array, *records, given, at, start, at + tiles_start, queue
                held = [*arrays, *host_arrays(places, scratch)]
                for kernel in kernels:
                    kernel(space.stream, words, held)

    def _add_plan(self, strided: Strided, writes: bool, count: int, id_bytes: int, skip: int | None) -> _Plan:
        key, batch = (
            (strided, writes, count, id_bytes, skip),
            batch_for(self._handle, id_bytes, parts_of(strided), skip),
        )
        kernels, table_bytes = [], 0
        if writes or strided.place_bytes:
            slots, table_bytes = table_for(count)
            strided, table_bytes = strided._replace(winner_slots=slots), table_bytes + -table_bytes % LINE_BYTES
            tables = Ids(LATE, strided.place_bytes, strided.place_count), Winners(LATE, slots)
            arguments = self._tables.fs, batch, *tables, int(Call.SCATTER if writes else Call.GATHER), count
            kernels.append(self._tables.backend.prepare(find_winners, arguments, -(-count // LANES)))
        plan = self._plan_scatter if writes else self._plan_gather
        movers, queue_bytes, tiles = plan(batch, strided, count * batch.parts)
        tiles_start = table_bytes + queue_bytes + -queue_bytes % LINE_BYTES
        scratch_bytes = tiles_start + tiles * strided.tile_bytes
        return self._plans.add(key, _Plan(kernels + movers, table_bytes, tiles_start, scratch_bytes))

    def _plan_scatter(self, batch: Batch, strided: Strided, items: int) -> tuple[list[Prepared], int, int]:
        """Return the kernels, the size of their queue, and the count of their tiles."""
        share = _share_of_tiles(strided, LANES)
        warps = min(_warps_for(strided, items, share), _UNCACHED_WARPS if strided.flags else items)
        arguments = self._tables.fs, batch, strided._replace(warp_tiles=share), items
        return [self._tables.backend.prepare(scatter_strided, arguments, warps)], 0, (warps + LANES) * share

    def _plan_gather(self, batch: Batch, strided: Strided, items: int) -> tuple[list[Prepared], int, int]:
        """Return as `_plan_scatter` does."""
        prepare, (queue, queue_bytes) = self._tables.backend.prepare, queue_for(items, self._ordered_bytes)
        rows = self._rows if strided.is_whole else self._rows._replace(shape=0)
        read_bytes = rows.row_bytes if strided.is_whole else max(strided.item_bytes, 1)
        share = _share_of_tiles(strided, gathers.share_of_misses(self._tables, rows, read_bytes))
        kernels, tiles, aim = [], 0, Aim.READ if strided.is_whole else Aim.MISSED

        def add(entry: Any, queue: Queue, work: Work, warps: int, blocks: int) -> int:
            arguments = self._tables.fs, batch, rows, strided._replace(warp_tiles=work.share), queue, work
            kernels.append(prepare(entry, arguments, warps, blocks))
            return max(tiles, (warps + LANES) * work.share)

        is_small = gathers.is_small(items, read_bytes)
        if is_small or not (strided.is_whole or queue.windows > 1):
            queue, queue_bytes = gathers.NO_QUEUE, 0
        else:
            queue, own = queue._replace(address=LATE), gathers.share_of_hits(items, read_bytes, share)
            tiles = add(
                gather_strided_hits, queue, Work(items, own, int(Aim.CACHED), 0, 0), _warps_for(strided, items, own), 0
            )
            aim = Aim.MISSED
        warps = min(-(-items // min(share, _LEAST_SHARE)), _MISS_BLOCKS * LANES)
        blocks = _MISS_BLOCKS * (4 if is_small else 1)
        tiles = add(gather_strided_misses, queue, Work(items, share, int(aim), warps, 0), warps, blocks)
        return kernels, queue_bytes, tiles


def _share_of_tiles(strided: Strided, most: int) -> int:
    """The items that a warp takes at a time."""
    return max(1, min(most, LONGEST_TILE_BYTES // strided.tile_bytes if strided.tile_bytes else most))


def _warps_for(strided: Strided, items: int, share: int) -> int:
    return min(-(-items // share), _TILES_BYTES // (share * strided.tile_bytes) if strided.tile_bytes else items)
