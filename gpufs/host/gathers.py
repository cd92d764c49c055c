"""Planning and launching the kernels of a gather or a prefetch, which `device.entry.gather` describes."""

import itertools
from typing import Any

from gpufs.cuda.buffers import Buffer, host_arrays
from gpufs.device.entry.batches import Batch, items_in
from gpufs.device.entry.gather import gather_hits, gather_misses
from gpufs.device.entry.miss_queue import NO_QUEUE, Queue, queue_for
from gpufs.device.entry.repeats import MOST_LAUNCHES, Repeats
from gpufs.device.layout import REPEAT_SLOTS, Shape, State
from gpufs.device.warp.primitives import LANES, WORD_BYTES
from gpufs.host.tables import Tables
from gpufs.host.workspace import Workspace

MOST_ITEMS = 1 << 20  # Of a launch, so that its scratch memory is at most 26 MiB.
SMALL_ITEMS, SMALL_BYTES = REPEAT_SLOTS // 2, 1 << 20  # The most that `gather_misses` takes alone, hits and all.

_MISS_BLOCKS = 4  # Each takes a multiprocessor from other work. So many fill the link with rows of the next size.
_FILLING_ROW_BYTES = 512
_MOST_MISS_BLOCKS = 12  # Their warps have a slot each.
_SMALL_SHARE = 16  # The items that a warp of a small gather takes.
_HIT_SHARE_BYTES = 8 << 10  # What a warp copies at a time, unless there is more than the GPU has warps for.
_MANY_WARPS = 4096

_NO_REPEATS = Repeats(0, 0, 0)
_launches = itertools.count()


class Gathers:
    """One array's. Any thread may call it."""

    def __init__(self, tables: Tables, handle: int, row_bytes: int, shape: int, pinned_bytes: int) -> None:
        self.is_cached = shape != 0
        self._fs, self._backend = tables.fs, tables.backend
        self._handle, self._row_bytes, self._pinned_bytes = handle, row_bytes, pinned_bytes
        self._parts = 1 if shape else items_in(row_bytes)
        self._most_ids = max(1, MOST_ITEMS // self._parts)
        self._small_items = min(SMALL_ITEMS, SMALL_BYTES // row_bytes) if shape else SMALL_ITEMS
        self._most_share = 1 if shape and row_bytes > shape & Shape.BYTES_MASK else LANES  # A warp shares a long row.
        blocks = -(-_MISS_BLOCKS * _FILLING_ROW_BYTES // max(row_bytes, 1))
        self._blocks = max(_MISS_BLOCKS, min(blocks, _MOST_MISS_BLOCKS))

    def launch(self, space: Workspace, ids: Buffer, out: Buffer | None, completion: int, for_bad_id: int) -> None:
        """Queue the kernels that read these rows to `out`, or only to the cache. Errors go to these two records."""
        count, id_bytes, arrays = ids.size, ids.dtype.itemsize, [] if ids.on_gpu else host_arrays(ids, out)
        for start in range(0, count, self._most_ids):
            target = out.address + start * self._row_bytes if out else 0
            first_id = ids.address + start * id_bytes
            batch = Batch(self._handle, first_id, id_bytes, self._parts, target, completion, for_bad_id)
            items = min(self._most_ids, count - start) * self._parts
            if items > self._small_items:
                self._launch_large(space, batch, items, arrays)
            elif space.capturing:  # Every replay would have the same number, and believe the last one's entries.
                self._launch_misses(space, batch, NO_QUEUE, _NO_REPEATS, items, arrays)
            else:
                table = Repeats(self._fs.state + State.REPEATS, REPEAT_SLOTS, next(_launches) % MOST_LAUNCHES + 1)
                self._launch_misses(space, batch, NO_QUEUE, table, items, arrays)

    def _launch_large(self, space: Workspace, batch: Batch, items: int, arrays: list[Any]) -> None:
        queue, queue_bytes = queue_for(items, self._pinned_bytes)
        if not self.is_cached and queue.windows == 1:  # There is nothing to leave out, or to put in order.
            queue_bytes = 0
        slots = 2 << (items - 1).bit_length() if batch.buffer else 0
        with space.zeros(slots * WORD_BYTES + queue_bytes) as scratch:
            arrays = arrays + host_arrays(scratch)
            queue = Queue(scratch.address + slots * WORD_BYTES, *queue[1:]) if queue_bytes else NO_QUEUE
            if queue_bytes:
                share = max(1, items // _MANY_WARPS, _HIT_SHARE_BYTES // max(self._row_bytes, 1))
                share = min(share, self._most_share)
                arguments = self._fs, batch, queue, items, share
                self._backend.launch_library(gather_hits, arguments, -(-items // share), space.stream, 0, arrays)
            table = Repeats(scratch.address, slots, 1) if slots else _NO_REPEATS
            self._launch_misses(space, batch, queue, table, items, arrays)

    def _launch_misses(
        self, space: Workspace, batch: Batch, queue: Queue, table: Repeats, items: int, arrays: list[Any]
    ) -> None:
        share = max(1, min(_SMALL_SHARE, self._most_share, _HIT_SHARE_BYTES * self._parts // max(self._row_bytes, 1)))
        arguments = self._fs, batch, queue, table, items, self._most_share
        self._backend.launch_library(gather_misses, arguments, -(-items // share), space.stream, self._blocks, arrays)
