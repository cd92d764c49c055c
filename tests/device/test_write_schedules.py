"""Many warps write their own bytes of one file's pages, while others read, append, map, sync, open and close it.

The file is cut into *cells*, each owned by a warp or by a host program. Version `v` of a byte is its first value plus
`v`, so whoever reads a byte can tell which write it came from.
"""

import itertools
import random

import numpy as np
import pytest
from exerciser import ANY, LAST_RESULT, Do, Script, Step, check_host_file, compile_while_whole, run
from stores import SettledStore
from support import assert_at_rest, effort, random_bytes, sampled, seeds_from

from gpufs import O_NOCACHE, O_RDONLY, O_RDWR, PROT_READ, PROT_WRITE
from gpufs.device.files import lifecycle
from gpufs.device.io import fetch, write, writeback
from gpufs.device.io.writeback import _stage
from gpufs.device.layout import Frame, Inode
from gpufs.device.tables import cache, inodes, masks
from gpufs.device.tables.cache import claim_to_write
from gpufs.device.values import NONE
from gpufs.device.warp.atomics import atomic_or
from gpufs.device.warp.lanes import ballot
from gpufs.device.warp.linkage import device

ALL_SEEDS = 40
SEEDS = effort(8, ALL_SEEDS)
GROUPS = 8
PAGE = 512
VERSIONS = 16
MAIN, SPARE = 0, 1


class Crowd:
    """The warps append to the file; or, if it `grows`, they write cells that lie past its end."""

    def __init__(self, path, seed, warps, pages, hot_pages, grows, sync_share):
        self.path, self.warps, self.grows, self.sync_share = path, warps, grows, sync_share
        self.chance = chance = random.Random(seed)
        self.span = pages * PAGE
        self.size = self.span // 2 + chance.randrange(PAGE) if grows else self.span
        self.first = random_bytes(self.span, seed)
        self.first[self.size :] = 0
        self.first[: self.size].tofile(path)
        self.pool = np.concatenate([self.first + np.uint8(version) for version in range(VERSIONS)])
        self.versions = np.zeros(self.span, np.uint8)
        self.records = {}
        self.is_open = [False] * warps

        # Small cells crowd the pages around the first end of the file. Elsewhere they take a few pages each.
        hot = min(self.size - hot_pages * PAGE // 2, self.span - hot_pages * PAGE)
        self.hot, self.cold = ([[] for _ in range(warps + 1)] for _ in range(2))
        hot_owners, cold_owners = (itertools.cycle([*range(warps), warps]) for _ in range(2))
        start, self.hosts = 0, []
        while start < self.span:
            is_hot = hot <= start < hot + hot_pages * PAGE
            end = start + (chance.choice([1, 3, 17, 64, 150]) if is_hot else chance.randrange(1, 8 * PAGE))
            end = min(end, hot if start < hot else self.span)
            if end <= self.size and chance.random() < 0.15:
                self.hosts.append((start, end))
            else:
                (self.hot[next(hot_owners)] if is_hot else self.cold[next(cold_owners)]).append((start, end))
            start = end

    def plan(self, warp, rounds, floor, is_last):
        """Returns the script, and for each byte of its output the lowest version that it may show, and its place."""
        chance, script, size = self.chance, Script(self.path.name), min(self.size, self.span)
        script.reads, own = [], []

        def look(do, which, start, end):
            place = len(script.expected)
            script.add_input(do, which, start, end - start, bytes(end - start))
            least = floor[start:end].copy()
            for first, last in own:
                first, last = max(first, start), min(last, end)
                if first < last:
                    least[first - start : last - start] = self.versions[first:last]
            script.reads.append((place, start, least))

        def put(do, which, start, end):
            version = min(int(self.versions[start:end].max()) + 1, VERSIONS - 1)
            self.versions[start:end] = version
            own.append((start, end))
            offset, result = (start, end - start) if do == Do.WRITE else (0, 0)
            script.add(do, which, offset, end - start, version * self.span + start, result)

        if not self.is_open[warp]:
            script.add(Do.OPEN, MAIN, detail=O_RDWR, result=ANY)
        for _ in range(rounds):
            cells = self.hot[warp] if chance.random() < 0.6 else self.cold[warp]
            start, end = chance.choice(cells or self.hot[warp] or self.cold[warp])
            draw = chance.random()
            if draw < 0.15 and end <= size:
                end = min(end, (start | PAGE - 1) + 1)
                script.add(Do.MAP, MAIN, start, end - start, PROT_READ | PROT_WRITE, end - start)
                look(Do.LOAD, MAIN, start, end)
                put(Do.STORE, MAIN, start, end)
                if chance.random() < 0.5:
                    script.add(Do.SYNC_VIEW)
                    put(Do.STORE, MAIN, start, end)
                script.add(Do.UNMAP)
            elif draw < 0.25:
                flags = chance.choice([O_RDWR | O_NOCACHE, O_RDWR | O_NOCACHE, O_RDWR])
                script.add(Do.OPEN, SPARE, detail=flags, result=ANY)
                writer, reader = chance.sample([MAIN, SPARE], 2)
                put(Do.WRITE, writer, start, end)
                look(Do.READ, reader, start, end)
                script.add(Do.CLOSE, SPARE)
                size = max(size, end)
            elif draw < 0.35 and not self.grows:
                length = chance.choice([1, 40, 700])
                place = chance.randrange(self.span - length)
                script.add(Do.APPEND, MAIN, 0, length, place, ANY)
                script.add_input(Do.READ, MAIN, LAST_RESULT, length, self.pool[place : place + length].tobytes())
            elif draw < 0.45:
                start = chance.randrange(size)
                look(Do.READ, MAIN, start, min(size, start + chance.randrange(1, 12 * PAGE)))
            else:
                put(Do.WRITE, MAIN, start, end)
                size = max(size, end)
                if chance.random() < 0.6:
                    look(Do.READ, MAIN, max(0, start - 100), min(size, end + 100))
            if chance.random() < self.sync_share:
                script.add(Do.OPEN, SPARE, detail=O_RDONLY, result=ANY)
                script.add(Do.SYNC, SPARE)
                script.add(Do.CLOSE, SPARE)
            if chance.random() < 0.08:
                script.add(Do.CLOSE, MAIN)
                script.add(Do.OPEN, MAIN, detail=O_RDWR, result=ANY)
        self.is_open[warp] = not is_last and chance.random() < 0.5
        if not self.is_open[warp]:
            script.add(Do.CLOSE, MAIN)
        script.size = size
        script.share_among_lanes(chance, 0.25)
        return script

    def check(self, script, where):
        """A byte is no older than the last write ordered before its read, and is one that somebody wrote."""
        wrong = script.output != np.frombuffer(script.expected, np.uint8)
        for place, start, least in script.reads:
            end = start + len(least)
            seen = script.output[place : place + len(least)] - self.first[start:end]
            wrong[place : place + len(least)] = (seen < least) | (seen > self.versions[start:end])
        script.check_output(wrong, where)
        for step, offset in zip(map(Step._make, script.steps), script.results.tolist(), strict=True):
            if step.do == Do.APPEND:
                assert offset not in self.records, f"{where}: two appends returned {offset}"
                self.records[offset] = self.pool[step.detail : step.detail + step.length].tobytes()

    def edit_on_host(self):
        with self.path.open("r+b") as file:
            for start, end in self.hosts:
                self.versions[start:end] += 1
                file.seek(start)
                file.write(self.first[start:end] + self.versions[start:end])

    def work(self, fs, seed, rounds, warps_a_block):
        fds = np.zeros((self.warps, 2), np.int64)
        for launch in range(2):
            floor = self.versions.copy()
            if launch:
                self.edit_on_host()  # After `floor`: a mount that has the file open need not see this.
            scripts = [self.plan(warp, rounds, floor, is_last=launch == 1) for warp in range(self.warps)]
            run(fs, scripts, fds, self.pool, f"seed {seed}, launch {launch}", warps_a_block)
            for warp, script in enumerate(scripts):
                self.check(script, f"seed {seed}, launch {launch}, warp {warp}")
            self.size = max(script.size for script in scripts)
        expected = bytearray((self.first + self.versions)[: self.size].tobytes())
        for offset, record in sorted(self.records.items()):
            assert offset == len(expected), f"seed {seed}: appends overlap or leave a gap at {offset}"
            expected += record
        check_host_file(self.path, expected, f"seed {seed}")
        assert_at_rest(fs)


def simulate(mount, folder, seed):
    """Returns the schedule and the counters."""
    chance = random.Random(-seed)
    options = {"slots": chance.choice([1, 2, 3]), "stage_bytes": chance.choice([512, 4096, 16384])}
    crowd = Crowd(folder / "shared", seed, 6, 160, chance.choice([2, 4]), grows=seed % 3 == 2, sync_share=0.02)
    fs = mount(
        seed=seed, store=SettledStore, page_bytes=PAGE, cache_bytes=64 * PAGE, max_open=16, spare_inodes=1, **options
    )
    try:
        crowd.work(fs, seed, rounds=5, warps_a_block=2)
        return fs._parts.backend.trace, fs.stats()
    finally:
        fs.close(discard=True)


@pytest.mark.parametrize("group", sampled(range(GROUPS), range(3)))
def test_writers_of_different_bytes_never_undo_each_other(mount, tmp_path, group):
    totals = [simulate(mount, tmp_path, seed)[1] for seed in range(group, SEEDS, GROUPS)]
    assert any(stats.hits and stats.evictions for stats in totals)


def test_a_seed_of_writers_replays_exactly(mount, tmp_path):
    first, again = (simulate(mount, tmp_path, 1) for _ in range(2))
    assert first == again


@pytest.mark.gpu
@pytest.mark.parametrize("grows", [False, True])
def test_a_full_grid_of_writers_never_undo_each_other(mount, tmp_path, grows):
    crowd = Crowd(tmp_path / "shared", 0, 2048, 16384, 1024, grows, sync_share=0.001)
    fs = mount(page_bytes=PAGE, cache_bytes=2048 * PAGE, workers=4)
    crowd.work(fs, 0, rounds=6, warps_a_block=8)
    assert fs.stats().hits and fs.stats().evictions


@device
def fill_over_dirty_bytes(fs, frame, source):
    fetch._fill(fs, ballot(fs, frame != NONE), frame, source, 0)


@device
def stage_all_of_a_valid_page(fs, slot, lanes, frame):
    whole = frame != NONE and cache.state_of(fs, frame) & Frame.VALID != 0
    if whole:  # Not the last page, whose excess would give the fault away by the file's size alone.
        key = cache.key_in(fs, frame)
        whole = (cache.page_number(key) + 1) * PAGE <= inodes.get(fs, cache.inode_of(key), Inode.SIZE)
    masks.mark(fs, ballot(fs, whole), frame, 0, PAGE, True)
    _stage(fs, slot, lanes, frame)


@device
def evict_without_writing(fs, slot, frame):
    inode = cache.inode_of(cache.key_in(fs, frame)) if frame != NONE else NONE
    writeback.make_clean(fs, frame, inode, frame != NONE, 0)
    return 0


@device
def claim_only_a_ref(fs, set_index, key):
    frame = claim_to_write(fs, set_index, key)
    if frame >= 0:
        cache.release(fs, frame, Frame.REF)
    return frame


@device
def make_dirty_with_only_a_ref(fs, inode, frame, owns, start, length, extra):
    masks.mark(fs, ballot(fs, frame >= 0), frame, start, start + length, True)
    if owns:
        if atomic_or(cache.word_address(fs, frame), Frame.DIRTY) & Frame.DIRTY == 0:
            writeback._count_dirty(fs, inode, 1)
        cache.unref(fs, frame)


BROKEN_RULES = {
    "a fill merges around dirty bytes": [(masks, "merge", fill_over_dirty_bytes)],
    "a write-back sends only masked bytes": [(writeback, "_stage", stage_all_of_a_valid_page)],
    "a write takes BUSY": [
        (cache, "claim_to_write", claim_only_a_ref),
        (write, "make_dirty", make_dirty_with_only_a_ref),
    ],
    "a writable view's page stays dirty": [(writeback, "writable_views", device(lambda fs, frame: 0))],
    "an eviction writes its victim back": [(writeback, "write_back", evict_without_writing)],
    "the last close flushes": [(lifecycle, "flush", device(lambda fs, inode, thorough: 0))],
}
TELLING_SEEDS = {"a write-back sends only masked bytes": 1, "a write takes BUSY": 38}


@pytest.mark.parametrize("rule", BROKEN_RULES)
def test_the_writers_notice_when_a_rule_is_broken(mount, tmp_path, monkeypatch, rule):
    compile_while_whole(mount)
    for module, name, broken in BROKEN_RULES[rule]:
        monkeypatch.setattr(module, name, broken)
    with pytest.raises(AssertionError, match="wrong bytes"):
        for seed in seeds_from(TELLING_SEEDS.get(rule, 0), 4 * ALL_SEEDS):
            simulate(mount, tmp_path, seed)
