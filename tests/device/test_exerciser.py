"""Under the random operations of `file_model`, every file holds what a bytearray would."""

import collections
import random

import pytest
from exerciser import Do, compile_while_whole
from file_model import ARRAYS, CACHE_PAGES, ROW_KINDS, exercise
from stores import CoarseStore, SettledStore
from support import effort, sampled, seeds_from

from gpufs.device.files import lifecycle
from gpufs.device.io import ranges, row_pieces
from gpufs.device.tables import cells, inodes, sweeps
from gpufs.device.warp.linkage import device
from rpc_server.stores.local import LocalStore

SEEDS = 200
GROUPS = 10
RARE_PATHS = {"hits", "evictions", "dirty evictions", "holes", "cuts of unflushed files", "host edits", "scratch files"}
EVERYTHING = RARE_PATHS | {do.name for do in Do} | {*ROW_KINDS, "pinned arrays"}


def simulate(mount, folder, seed, warps=1):
    chance = random.Random(-seed)
    page = chance.choice([512, 512, 512, 512, 1024, 4096])
    store = chance.choice([SettledStore, SettledStore, CoarseStore, LocalStore])
    options = {"slots": chance.choice([1, 3]), "stage_bytes": page * chance.choice([2, 8, 32])}
    options |= {"max_open": 4 * (2 + ARRAYS), "spare_inodes": 1}
    fs = mount(seed=seed, store=store, page_bytes=page, cache_bytes=CACHE_PAGES * page, **options)
    try:
        scratch = [(seed + warp) % 7 == 6 for warp in range(warps)]
        return exercise(fs, folder, seed, store, scratch, launches=4, steps=14, slow_share=0.04)
    finally:
        fs.close(discard=True)


@pytest.mark.parametrize("group", sampled(range(GROUPS), [0]))
def test_a_file_holds_what_a_bytearray_would(mount, tmp_path, group):
    reached = collections.Counter()
    for seed in range(group, SEEDS, GROUPS):
        reached += simulate(mount, tmp_path, seed)
    assert set(reached) == EVERYTHING


def test_files_that_evict_each_other_stay_exact(mount, tmp_path):
    reached = sum((simulate(mount, tmp_path, seed, warps=4) for seed in range(2, 6)), collections.Counter())
    assert set(reached) >= RARE_PATHS


def test_files_stay_exact_if_each_epoch_ends_with_a_sweep_of_the_whole_cache(mount, tmp_path, monkeypatch):
    compile_while_whole(mount)
    for name in "ROUND", "INTERVAL", "_SWEEPS_A_ROUND":
        monkeypatch.setattr(sweeps, name, 1)
    reached = sum((simulate(mount, tmp_path, seed, warps=4) for seed in range(effort(3, 16))), collections.Counter())
    assert set(reached) >= {"hits", "dirty evictions"}


BROKEN_RULES = {
    "a truncation drops the dirty bytes past it": (lifecycle, "cut_to", device(lambda fs, inode, size: 0)),
    "an uncached call flushes its range": (ranges, "flush_range", device(lambda fs, inode, offset, end: 0)),
    "an uncached write outdates the cache": (inodes, "invalidate", device(lambda fs, inode: None)),
    "a write-back forgets the rows that it changed": (cells, "forget_pages", device(lambda fs, page_key: None)),
    "a row that overlaps a dirty page is read from pages": (
        row_pieces,
        "is_dirty",
        device(lambda fs, file, row: False),
    ),
}
TELLING_SEEDS = {"an uncached write outdates the cache": 13}


@pytest.mark.parametrize("rule", BROKEN_RULES)
def test_the_exerciser_notices_when_a_rule_is_broken(mount, tmp_path, monkeypatch, rule):
    compile_while_whole(mount)
    monkeypatch.setattr(*BROKEN_RULES[rule])
    with pytest.raises(AssertionError, match=r"seed \d+, launch \d+, .*wrong bytes"):
        for seed in seeds_from(TELLING_SEEDS.get(rule, 0), SEEDS):
            simulate(mount, tmp_path, seed)


@pytest.mark.gpu
def test_files_that_share_a_tiny_cache_stay_exact_for_a_million_operations(mount, tmp_path):
    reached = collections.Counter()
    for seed, (page, store, warps, launches) in enumerate(
        [(512, LocalStore, 32, 80), (512, CoarseStore, 4, 48), (4096, LocalStore, 16, 20)]
    ):
        fs = mount(store=store, page_bytes=page, cache_bytes=CACHE_PAGES * page, workers=4)
        scratch = [warp % 4 == 3 for warp in range(warps)]
        reached += exercise(fs, tmp_path, seed, store, scratch, launches=launches, steps=400, slow_share=0.004)
        fs.close()
    assert sum(reached[do.name] for do in Do if do not in (Do.LOAD, Do.STORE)) >= 10**6
    assert set(reached) == EVERYTHING
