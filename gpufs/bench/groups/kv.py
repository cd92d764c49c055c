"""Scattered blocks between a paged KV cache and a pool file, with a default mount and a default array."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
from numba import cuda

import gpufs
from gpufs.bench.data import pattern
from gpufs.bench.harness import Harness
from gpufs.bench.peers import kvik, why_missing
from gpufs.bench.results import OURS, Figure, Row, Rows
from gpufs.bench.serving.paged import Blocks, PagedCache
from gpufs.bench.serving.staged import Staged
from gpufs.bench.timing import Run, Timing, Work, best, fastest, in_turns
from gpufs.bench.training.steps import needs_tensors
from gpufs.units import format_size

_POOL = "pool.npy"
_SAVE_TRIAL_SHARE = 8


def _blocks_of(cache: PagedCache) -> str:
    return f"{cache.count} scattered KV blocks of {format_size(cache.block_bytes)}"


def _pinned_copy(harness: Harness, cache: PagedCache) -> Figure:
    target = harness.rows(cache.block_bytes, cache.count)
    pinned = cuda.pinned_array(target.shape, np.int64)
    for index, block in enumerate(pinned):
        block[:] = pattern(index * cache.block_bytes, cache.block_bytes)
    seconds = harness.measure(lambda: harness.time_read(lambda: target.copy_to_device(pinned), target))
    return replace(seconds, name="pinned cudaMemcpy", cpu=None)  # The CPU only waits.


def _kvikio_restore(harness: Harness, cache: PagedCache) -> Figure:
    """A restore is short, so each setting is tried on a whole one."""
    if why := why_missing("kvikio"):
        return Figure(name=kvik.NAME, detail=why)
    staged, last = Staged(harness, cache), None

    def run(opener: kvik.Opener, count: int) -> Timing:
        nonlocal last
        restore = partial(staged.restore, opener)
        if opener is not last:  # New threads first make their streams and bounce buffers, which is not their speed.
            cache.time_restore(restore, cache.draw(max(1, cache.count // 2)))
        last = opener
        return cache.time_restore(restore, cache.draw(count))

    with kvik.for_reading(cache.pool.path, cache.block_bytes) as openers:
        runs = {setting: partial(run, opener) for setting, opener in openers.items()}
        return best(runs, cache.count, harness.repeats, kvik.NAME, trial_share=1)


def _uncached_blocks(cache: PagedCache, fs: gpufs.Mount) -> Iterator[Blocks]:
    """Yield blocks that the mount's own cache cannot hold, so that every byte crosses the link."""
    while True:
        yield from cache.deal()
        fs.invalidate()


@needs_tensors("Restoring KV blocks")
def restore(harness: Harness) -> Rows:
    cache = PagedCache(harness)
    ceiling, peer = _pinned_copy(harness, cache), _kvikio_restore(harness, cache)
    with harness.default_mount() as fs, fs.array(cache.pool.path.name) as pool:

        def gather(blocks: Blocks) -> Work:
            return partial(pool.gather, blocks.ids, cache.by_slot, out_ids=blocks.slots)

        fresh = _uncached_blocks(cache, fs)
        ours = harness.measure(lambda: cache.time_restore(gather, next(fresh), fs))
    yield Row(f"Restoring {_blocks_of(cache)}", "ms", ours.times(1e3), ceiling.times(1e3), [peer.times(1e3)])


@contextlib.contextmanager
def _our_saves(harness: Harness, cache: PagedCache) -> Iterator[Run]:
    with harness.default_mount() as fs, fs.array(_POOL, mode="r+") as pool:

        def scatter(blocks: Blocks) -> None:
            pool.scatter(blocks.ids, cache.by_slot, row_ids=blocks.slots)
            fs.flush()

        yield lambda count: cache.time_save(lambda blocks: partial(scatter, blocks), cache.draw(count), fs)


def _saves_beside(harness: Harness, cache: PagedCache, absent: Figure) -> list[Figure]:
    with _our_saves(harness, cache) as ours:
        return [harness.measure(partial(ours, cache.count)), absent]


def _saves(harness: Harness, cache: PagedCache) -> list[Figure]:
    """Time our saves and KvikIO's best in turns, so that both find as many of the host's pages dirty already."""
    if why := why_missing("kvikio"):
        return _saves_beside(harness, cache, Figure(name=kvik.NAME, detail=why))
    staged = Staged(harness, cache)

    def run(opener: kvik.Opener, count: int) -> Timing:
        return cache.time_save(partial(staged.save, opener), cache.draw(count))

    with kvik.for_overwriting(cache.pool.path, cache.block_bytes) as openers:
        runs = {setting: partial(run, opener) for setting, opener in openers.items()}
        choice = fastest(runs, cache.count, _SAVE_TRIAL_SHARE)
        if choice.setting is None:
            return _saves_beside(harness, cache, Figure(name=kvik.NAME, error=choice.errors[0]))
        with _our_saves(harness, cache) as our_run:
            turns = {OURS: partial(our_run, cache.count), kvik.NAME: partial(runs[choice.setting], cache.count)}
            ours, peer = in_turns(turns, harness.repeats)
    return [ours, choice.noted(peer)]


@needs_tensors("Saving KV blocks")
def save(harness: Harness) -> Rows:
    """Write over blocks that the file has, until the bytes are in it. Nobody syncs."""
    cache = PagedCache(harness)
    cache.pool.path = cache.pool.path.replace(harness.folder / _POOL)  # No other group may find the table changed.
    try:
        ours, peer = _saves(harness, cache)
        if not (ours.error or peer.error):
            cache.check_pool()
    finally:
        cache.pool.path.unlink()
    yield Row(f"Saving {_blocks_of(cache)}", "ms", ours.times(1e3), peers=[peer.times(1e3)])
