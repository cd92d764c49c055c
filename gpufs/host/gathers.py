"""Planning and launching the kernels of a gather or a prefetch, which `device.entry.gather` describes."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from gpufs.backend import Prepared
from gpufs.cuda.buffers import Buffer, host_arrays
from gpufs.device.entry.batches import ITEM_BYTES
from gpufs.device.entry.gather import Work, gather_hits, gather_misses
from gpufs.device.entry.miss_queue import Queue, queue_for
from gpufs.device.entry.repeats import MOST_LAUNCHES, Repeats
from gpufs.device.io.row_pieces import Aim
from gpufs.device.layout import LINE_BYTES, REPEAT_SLOTS, Shape, State
from gpufs.device.tables.rows import Rows
from gpufs.device.warp.primitives import LANES, WORD_BYTES
from gpufs.host.plans import LATE, Plans, batch_for, items_in, records_for
from gpufs.host.tables import Tables
from gpufs.host.workspace import Workspace

MOST_ITEMS = 1 << 20  # Of a launch, so that its scratch memory is at most 26 MiB.
SMALL_ITEMS, SMALL_BYTES = REPEAT_SLOTS // 2, 1 << 20  # The most that `gather_misses` takes alone, hits and all.
NO_QUEUE = Queue(LATE, 1, 0, 0)  # Of a gather with no first kernel.

# Each block takes a multiprocessor from other work. Four nearly fill the link with 512 B rows; shorter need more.
_MISS_BLOCKS = 4
_FILLING_ROW_BYTES = 512
_MOST_MISS_BLOCKS = 12  # Their warps have a slot each.
_SHARE_BYTES = 8 << 10  # What a warp that looks for hits takes at a time, unless the GPU has too few warps for that.
_MANY_WARPS = 4096
_BRIEF_ITEMS = 1 << 16  # A gather of no more is bound by latency,
_SPREAD = 8  # and spreads over so many times the blocks.
_BULK_ITEMS = 1 << 19  # One of more is bound by the link, whose last tenth takes twice the blocks.

_READ, _AHEAD, _MISSED = int(Aim.READ), int(Aim.AHEAD), int(Aim.MISSED)  # An enum's operators are slow.
_launches = itertools.count()


class _Plan(NamedTuple):
    """The kernels for a count of ids. Scratch memory is a line for the cursor, the table of repeats, and the queue."""

    hits: Prepared | None
    misses: Prepared
    scratch_bytes: int  # 0 for a small gather.
    queue_start: int


def is_small(items: int, item_bytes: int) -> bool:
    """Whether the second kernel takes these items alone."""
    return items <= SMALL_ITEMS and items * item_bytes <= SMALL_BYTES


def share_of_misses(tables: Tables, rows: Rows, item_bytes: int) -> int:
    """The most items that a warp takes at a time: as many as one request can hold."""
    is_long = 0 < rows.shape & Shape.BYTES_MASK < rows.row_bytes  # Then a whole warp reads each.
    return 1 if is_long else max(1, min(LANES, tables.fs.stage_bytes // item_bytes))


def share_of_hits(items: int, item_bytes: int, most: int) -> int:
    """The items that a warp of the first kernel takes at a time."""
    return min(most, max(1, items // _MANY_WARPS, _SHARE_BYTES // item_bytes))


class Gathers:
    """One array's. Any thread may call it.

    With `in_file_order`, a large gather reads its misses a window of the file at a time.
    """

    def __init__(self, tables: Tables, handle: int, rows: Rows, in_file_order: bool) -> None:
        row_bytes = max(rows.row_bytes, 1)
        self._tables, self._handle, self._rows = tables, handle, rows
        self._ordered_bytes = rows.total * rows.row_bytes if in_file_order else 0
        self._parts = 1 if rows.shape else items_in(row_bytes)
        self._item_bytes = row_bytes if rows.shape else min(row_bytes, ITEM_BYTES)
        self._most_ids = max(1, MOST_ITEMS // self._parts)
        self._share = share_of_misses(tables, rows, self._item_bytes)
        self._blocks = max(_MISS_BLOCKS, min(-(-_MISS_BLOCKS * _FILLING_ROW_BYTES // row_bytes), _MOST_MISS_BLOCKS))
        self._shared_table = tables.fs.state + State.REPEATS
        self._plans = Plans[_Plan]()

    def launch_ahead(self, space: Workspace, ids: Buffer, completion: int) -> None:
        """Queue the kernels that read these rows only to the cache."""
        self.launch_at(space, ids.address, ids.dtype.itemsize, ids.size, 0, host_arrays(ids), None, completion)

    def launch_at(
        self,
        space: Workspace,
        ids: int,
        id_bytes: int,
        count: int,
        out: int,
        arrays: Sequence[Any],
        for_bad_id: int | None,
        completion: int,
        skip: int | None = None,
    ) -> None:
        """Queue the kernels that read rows to `out`, unless 0. `arrays` are those on the host that addresses lie in.

        Errors go to a completion record. That of a bad id goes to another, unless it is None.
        """
        records = records_for(completion, for_bad_id)
        for start in range(0, count, self._most_ids):
            key = min(self._most_ids, count - start), id_bytes, not out, skip
            hits, misses, scratch_bytes, queue_start = self._plans.get(key) or self._add_plan(key)
            batch = ids + start * id_bytes, out and out + start * self._rows.row_bytes, *records
            if not scratch_bytes:
                # In a graph, every replay would have the same number, and believe the last one's entries.
                table = self._shared_table if out and not space.capturing else 0
                misses(space.stream, (*batch, 0, table, next(_launches) % MOST_LAUNCHES + 1, 0), arrays)
                continue
            with space.scratch(scratch_bytes, scratch_bytes) as scratch:
                held = arrays if scratch.on_gpu else [*arrays, *host_arrays(scratch)]
                queue, table = scratch.address + queue_start if hits else 0, scratch.address + LINE_BYTES if out else 0
                if hits:
                    hits(space.stream, (*batch, queue), held)
                misses(space.stream, (*batch, queue, table, 1, scratch.address), held)

    def _add_plan(self, key: tuple[int, int, bool, int | None]) -> _Plan:
        count, id_bytes, is_ahead, skip = key
        batch = batch_for(self._handle, id_bytes, self._parts, skip)
        first, items, aim = (self._tables.fs, batch, self._rows), count * self._parts, _AHEAD if is_ahead else _READ
        plan = self._plan_small if is_small(items, self._item_bytes if self._rows.shape else 0) else self._plan_large
        return self._plans.add(key, plan(first, items, aim))

    def _plan_small(self, first: tuple, items: int, aim: int) -> _Plan:
        share = max(1, min(self._share, _SHARE_BYTES // self._item_bytes))
        warps = min(-(-items // share), self._blocks * LANES)
        work = Work(items, self._share, aim if self._rows.shape else aim | _MISSED, warps, LATE)
        arguments = *first, NO_QUEUE, Repeats(LATE, REPEAT_SLOTS, LATE), work
        return _Plan(None, self._tables.backend.prepare(gather_misses, arguments, warps, self._blocks * _SPREAD), 0, 0)

    def _plan_large(self, first: tuple, items: int, aim: int) -> _Plan:
        prepare, (queue, queue_bytes), hits = self._tables.backend.prepare, queue_for(items, self._ordered_bytes), None
        queue = Queue(LATE, *queue[1:])
        if self._rows.shape or queue.windows > 1:  # Otherwise there is nothing to leave out, or to put in order.
            share = share_of_hits(items, self._item_bytes, self._share)
            hits = prepare(gather_hits, (*first, queue, Work(items, share, aim, 0, 0)), -(-items // share))
        slots = 0 if aim & _AHEAD else 2 << (items - 1).bit_length()
        staying = min(2 * self._blocks, _MOST_MISS_BLOCKS) if items > _BULK_ITEMS else self._blocks
        work = Work(items, self._share, aim | _MISSED, staying * LANES, LATE)
        blocks = staying * (_SPREAD if items <= _BRIEF_ITEMS else 2)
        misses = prepare(gather_misses, (*first, queue, Repeats(LATE, slots, LATE), work), blocks * LANES, blocks)
        queue_start = LINE_BYTES + slots * WORD_BYTES
        return _Plan(hits, misses, queue_start + (queue_bytes if hits else 0), queue_start)
