"""Seeded schedules on the simulator, with a tiny cache and few slots. A failure's seed replays it exactly."""

import random

import pytest
from common_kernels import read_by_name
from stores import SettledStore
from support import assert_at_rest, make_file, sampled, seeds_from

from gpufs import SimulationError
from gpufs.device.files import paths, single_flight
from gpufs.device.layout import WAYS, Frame
from gpufs.device.tables import cache
from gpufs.device.values import NONE, PENDING
from gpufs.device.warp.atomics import atomic_add
from gpufs.device.warp.linkage import device
from gpufs.device.warp.memory import load, store
from gpufs.device.warp.primitives import sleep_ns

ALL_SEEDS = 60
BYPASSING_SEED = 18


def crowd(mount, tmp_path, seed):
    """Warps open, read and close a few files, which together are larger than the cache. Returns the schedule."""
    chance = random.Random(seed)
    files = {name: make_file(tmp_path / name, chance.randrange(9000, 40_000), seed=ord(name)) for name in "abc"}
    names = chance.choices("abc", k=20)
    offsets = [chance.randrange(files[name].size // chance.choice([1, 8])) for name in names]
    options = {"slots": chance.choice([1, 2, 3]), "stage_bytes": chance.choice([512, 4096, 16384])}
    options["long_read_slots"] = 1 + seed % 3
    fs = mount(
        seed=seed, store=SettledStore, page_bytes=512, cache_bytes=64 * 512, max_open=8, spare_inodes=1, **options
    )
    try:
        length = chance.choice([700, 6000, 16_000])
        answers = read_by_name(fs, names, length, offsets=offsets)
        wanted = [files[name][at : at + length].tobytes() for name, at in zip(names, offsets, strict=True)]
        wrong = [warp for warp, (got, right) in enumerate(zip(answers, wanted, strict=True)) if got != right]
        assert not wrong, f"seed {seed}: wrong bytes in warps {wrong}"
        assert_at_rest(fs)
        return fs._parts.backend.trace, fs.stats()
    finally:
        fs.close()


@pytest.mark.parametrize("seed", sampled(range(ALL_SEEDS), range(6)))
def test_any_schedule_reads_the_right_bytes(mount, tmp_path, seed):
    crowd(mount, tmp_path, seed)


def test_a_seed_replays_exactly(mount, tmp_path):
    first, again, other = (crowd(mount, tmp_path, seed) for seed in (1, 1, 2))
    assert first == again != other


def test_the_schedules_reach_the_rare_paths(mount, tmp_path):
    reached = set()
    for seed in seeds_from(BYPASSING_SEED, ALL_SEEDS):
        stats = crowd(mount, tmp_path, seed)[1]
        reached |= {name for name in ("hits", "evictions", "bypasses") if getattr(stats, name)}
        if len(reached) == 3:
            break
    assert reached == {"hits", "evictions", "bypasses"}


def compile_while_whole(mount):
    """A kernel's first launch compiles it for a GPU, and the library too, which must not be a changed one."""
    with mount(seed=0) as fs:
        read_by_name(fs, ["missing"], 1)


find = cache.find


@device
def find_and_doze(fs, set_index, key):
    """A legal schedule that few seeds draw: the frame may go to another page before a reference to it is taken."""
    frame = find(fs, set_index, key)
    if frame != NONE:
        for _ in range(20):
            sleep_ns(1_000_000)
    return frame


@pytest.mark.parametrize("seed", sampled(range(15), range(3)))
def test_a_lookup_that_goes_stale_reads_no_other_page(mount, tmp_path, monkeypatch, seed):
    compile_while_whole(mount)
    monkeypatch.setattr(cache, "find", find_and_doze)
    crowd(mount, tmp_path, seed)


@device
def ref_without_checking_the_key(fs, frame, key, epoch):
    if not cache.is_ready(load(cache.word_address(fs, frame)), epoch):
        return False
    atomic_add(cache.word_address(fs, frame), Frame.REF)
    return True


@device
def insert_without_looking_again(fs, set_index, frame, key, epoch):
    claim, word, _ = cache._survey(fs, set_index, NONE, 0)
    frame = set_index * WAYS + claim % WAYS
    if claim >= cache._IN_USE_NOW or not cache.seize(fs, frame, word):
        return PENDING
    store(cache.key_address(fs, frame), key)
    return frame


BROKEN_RULES = {
    "a reference keeps a frame": [(cache, "_IN_USE", Frame.BUSY)],
    "a hit checks the key after its reference": [
        (cache, "find", find_and_doze),
        (cache, "try_ref_once", ref_without_checking_the_key),
    ],
    "an insert locks and scans its set": [(cache, "claim_to_fill", insert_without_looking_again)],
    "a waiter compares its path": [
        (paths, "hash_of", device(lambda fs, path, flags: 0)),
        (paths, "equal", device(lambda fs, other, path: True)),
    ],
    "a sender counts its waiters": [(single_flight, "_WAITER_SHIFT", 62)],
}


@pytest.mark.parametrize("rule", BROKEN_RULES)
def test_the_schedules_notice_when_a_rule_is_broken(mount, tmp_path, monkeypatch, rule):
    compile_while_whole(mount)
    for module, name, broken in BROKEN_RULES[rule]:
        monkeypatch.setattr(module, name, broken)
    with pytest.raises((AssertionError, OSError, SimulationError)) as caught:
        for seed in range(ALL_SEEDS):
            crowd(mount, tmp_path, seed)
    assert "AttributeError" not in str(caught.getrepr(style="native"))  # The broken code must itself have run.


@pytest.mark.parametrize("seed", sampled(range(5), range(2)))
def test_paths_that_hash_alike_open_their_own_files(mount, tmp_path, monkeypatch, seed):
    compile_while_whole(mount)
    monkeypatch.setattr(paths, "hash_of", device(lambda fs, path, flags: 0))
    crowd(mount, tmp_path, seed)
