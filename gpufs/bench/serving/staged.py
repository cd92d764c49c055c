"""KvikIO, between a pool and a paged KV cache: a call for each block, by way of a staging buffer on the GPU."""

from numba import cuda

from gpufs.bench.harness import Harness
from gpufs.bench.peers import torch
from gpufs.bench.peers.kvik import Opener
from gpufs.bench.serving.paged import Blocks, PagedCache
from gpufs.bench.timing import Work

_COPY_BLOCKS = 32


class Staged:
    """Its methods put a setting in force and make every view, so that the work which they return is only calls."""

    def __init__(self, harness: Harness, cache: PagedCache) -> None:
        self._cache, self._stream = cache, torch.cuda.Stream()  # The default stream would hold KvikIO's up.
        words = cache.block_bytes // 8
        self._buffers = [harness.buffer[index * words : (index + 1) * words] for index in range(cache.count)]

    def _calls(self, blocks: Blocks) -> list[tuple[object, int, int]]:
        """The buffer, the size and the file's offset of each block."""
        offsets = self._cache.offset_of(blocks.host_ids).tolist()
        return [(self._buffers[index], self._cache.block_bytes, offset) for index, offset in enumerate(offsets)]

    def restore(self, opener: Opener, blocks: Blocks) -> Work:
        """Start all the reads. Copy the blocks to their slots a few at a time, while the later ones are read."""
        file, calls, cache = opener(), self._calls(blocks), self._cache
        copies = list(
            zip(blocks.slots.split(_COPY_BLOCKS), cache.staging[: len(calls)].split(_COPY_BLOCKS), strict=True)
        )

        def work() -> None:
            reads = [file.pread(*call) for call in calls]
            with torch.cuda.stream(self._stream):
                for index, (slots, staged) in enumerate(copies):
                    for read in reads[index * _COPY_BLOCKS : (index + 1) * _COPY_BLOCKS]:
                        read.get()
                    cache.by_slot.index_copy_(0, slots, staged)

        return work

    def save(self, opener: Opener, blocks: Blocks) -> Work:
        """Copy the blocks from their slots, start all the writes, and wait for them."""
        file, calls, cache = opener(), self._calls(blocks), self._cache
        staged = cache.staging[: len(calls)]

        def work() -> None:
            torch.index_select(cache.by_slot, 0, blocks.slots, out=staged)
            cuda.synchronize()
            for write in [file.pwrite(*call) for call in calls]:
                write.get()

        return work
