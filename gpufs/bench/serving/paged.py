"""A paged KV cache on the GPU, a pool of blocks in a `.npy` file, and checked runs that move blocks between them."""

import math
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from numba import cuda

import gpufs
from gpufs.bench.data import Words, pattern, require_words
from gpufs.bench.harness import Harness
from gpufs.bench.peers import pytorch, torch
from gpufs.bench.timing import Timing, Work, timed
from rpc_server.wire.cgroups import usable_cpus

LAYERS = 32
PIECE_BYTES = 32 << 10  # A block's keys, or its values, in one layer.

_MOST_BLOCKS = 256  # Of a run.
_RUN_SHARE = 8  # Of the pool, at most.


class Blocks(NamedTuple):
    """Block `ids[i]` of the pool belongs in slot `slots[i]` of the cache. Nobody pays for moving the ids."""

    host_ids: Words
    ids: Any
    slots: Any


Move = Callable[[Blocks], Work]  # Only the work that it returns is timed.


class PagedCache:
    """The cache is the second half of the harness's buffer, and the pool is its table, warm in the host's page cache.

    Attributes:
        by_slot: The cache, which is shaped (layers, 2, slots, words), seen with its slots first.
        staging: Room for a run's blocks, one after another, for the checks and the peers.
    """

    def __init__(self, harness: Harness) -> None:
        self._harness = harness
        block_shape = LAYERS, 2, PIECE_BYTES // 8
        self.block_bytes = 8 * math.prod(block_shape)
        self.pool = harness.table_file(self.block_bytes, inner_axes=block_shape[:2])
        self.pool.warm()
        self._salts = np.zeros(harness.size_bytes // self.block_bytes, np.int64)  # What saves added to a block's words.
        self.count = min(_MOST_BLOCKS, len(self._salts) // _RUN_SHARE)
        first_half, self._words = pytorch.on_gpu(harness.buffer).zero_().chunk(2)
        self.by_slot = self._words.view(LAYERS, 2, -1, block_shape[2]).movedim(2, 0)
        self.staging = first_half.view(-1, *block_shape)[: self.count]

    def offset_of(self, block: Any) -> Any:
        """The byte of the pool's file at which a block starts."""
        return self.pool.header_bytes + block * self.block_bytes

    def draw(self, count: int) -> Blocks:
        """Draw distinct blocks and slots."""
        return self._with_slots(self._harness.random.choice(len(self._salts), count, replace=False))

    def deal(self) -> Iterator[Blocks]:
        """Yield the blocks of as many full runs as can be had with none twice."""
        order = self._harness.random.permutation(len(self._salts))
        for start in range(0, len(order) - self.count + 1, self.count):
            yield self._with_slots(order[start : start + self.count])

    def _with_slots(self, ids: Words) -> Blocks:
        slots = self._harness.random.choice(len(self.by_slot), len(ids), replace=False)
        return Blocks(ids, pytorch.on_gpu(ids), pytorch.on_gpu(slots))

    def time_restore(self, move: Move, blocks: Blocks, fs: gpufs.Mount | None = None) -> Timing:
        """Time a restore. Check the slots and zero them, after which the whole cache must be zeros again."""
        count = len(blocks.host_ids)
        try:
            timing = timed(move(blocks), fs)
            torch.index_select(self.by_slot, 0, blocks.slots, out=self.staging[:count])
            self._harness.check(cuda.to_device(blocks.host_ids), self._harness.rows(self.block_bytes, count))
            self.by_slot.index_fill_(0, blocks.slots, 0)
            if self._words.any():
                raise AssertionError("the benchmark wrote outside its slots; please report this")
        finally:
            self._words.zero_()  # Or a run that failed would fail the next.
        return timing

    def time_save(self, move: Move, blocks: Blocks, fs: gpufs.Mount | None = None) -> Timing:
        """Fill the slots with words that the pool has never held, time their save, and read them from the file."""
        count, salt = len(blocks.host_ids), int(self._harness.random.integers(1, 1 << 62))
        self._harness.fill(cuda.to_device(blocks.host_ids), self._harness.rows(self.block_bytes, count), salt)
        self.by_slot.index_copy_(0, blocks.slots, self.staging[:count])
        self.staging.zero_()
        self._salts[blocks.host_ids] = salt
        timing = timed(move(blocks), fs)
        self._check_blocks(blocks.host_ids.tolist())
        return timing

    def check_pool(self) -> None:
        """Check every block, and so that no save wrote outside its own."""
        self._check_blocks(list(range(len(self._salts))))

    def _check_blocks(self, ids: list[int]) -> None:
        """This also brings back into the page cache the blocks that direct writes dropped from it."""
        with self.pool.path.open("rb", buffering=0) as file, ThreadPoolExecutor(usable_cpus()) as threads:

            def check(block: int) -> None:
                found = np.frombuffer(os.pread(file.fileno(), self.block_bytes, self.offset_of(block)), np.int64)
                require_words(found, pattern(block * self.block_bytes, self.block_bytes) + self._salts[block])

            list(threads.map(check, ids))
