"""Outdating a file's stale frames and cells for good, before their epochs come round again.

Such a word keeps only the low bits of its epoch, so it would pass as current after WRAP more. Whoever ends an epoch
therefore *sweeps* a few sets now and then, and a *round* of sweeps covers the cache. An inode's first round needs none.

A cell loses VALID. A frame is marked SWEPT instead: only the holder of BUSY may take its VALID, and a page that is
written all the time could be BUSY at every sweep.
"""

from gpufs.device.layout import WAYS, WRITES_CELLS, Cell, Frame, Fs, Tag
from gpufs.device.tables import cache, cells, row_frames
from gpufs.device.warp.atomics import atomic_or
from gpufs.device.warp.linkage import by_lane, outlined_by_lane
from gpufs.device.warp.memory import load

WRAP = min(Frame.EPOCHS // Frame.EPOCH, Cell.EPOCHS // Cell.EPOCH) + 1
ROUND = WRAP // 4
INTERVAL = 64  # Epochs from one sweep to the next.

_SWEEPS_A_ROUND = ROUND // INTERVAL


@by_lane
def _forget_cells(fs: Fs, inode: int, frame: int, frame_key: int) -> None:
    shape = row_frames.shape_in(frame_key)
    for cell in range(row_frames.cells_of(shape)):
        tag = row_frames.tag_of(fs, frame, shape, cell)
        if cache.inode_of(load(tag + Tag.KEY)) == inode:
            cells.forget_cell(fs, frame, frame_key, tag)


@outlined_by_lane
def sweep_sets(fs: Fs, inode: int, first_set: int) -> None:
    """Outdate a file's pages and rows in the sets of one sweep. Its epoch has just ended, so that loses no hits."""
    for set_index in range(first_set, fs.set_count, _SWEEPS_A_ROUND):
        for frame in range(set_index * WAYS, (set_index + 1) * WAYS):
            key = cache.key_in(fs, frame)
            if key < 0:
                _forget_cells(fs, inode, frame, key)
            elif cache.inode_of(key) == inode:
                atomic_or(cache.word_address(fs, frame), Frame.SWEPT)


@by_lane
def sweep_if_due(fs: Fs, inode: int, ended_epoch: int) -> None:
    number = (ended_epoch & ~WRITES_CELLS) >> 1
    if number >= ROUND and number & (INTERVAL - 1) == 0:
        sweep_sets(fs, inode, (number & (ROUND - 1)) // INTERVAL)
