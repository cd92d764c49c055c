"""Seeded schedules of the row cache, which is tiny here. Warps read rows while others write, flush and take frames.

Version `v` of a byte is its first value plus `v`, so whoever reads a byte can tell which write it came from.
"""

import contextlib
import itertools
import random

import numpy as np
import pytest
from exerciser import Do, Script, check_host_file, compile_while_whole, run
from file_model import row_sizes
from stores import SettledStore
from support import UNTOUCHED, assert_at_rest, effort, make_file, sampled, seeds_from

from gpufs import O_NOCACHE
from gpufs.device.entry import repeats
from gpufs.device.io import row_pieces, row_reads
from gpufs.device.layout import WAYS, Cell, Frame, Tag
from gpufs.device.sources import miss
from gpufs.device.sources.miss import finish
from gpufs.device.tables import cache, cells
from gpufs.device.tables.cells import _forget_cell, _set_before, claim, find, release
from gpufs.device.values import CONTENDED, NONE
from gpufs.device.warp.lanes import ballot, warp_id
from gpufs.device.warp.linkage import device
from gpufs.device.warp.memory import load
from gpufs.device.warp.primitives import sleep_ns
from gpufs.device.warp.team import place, width
from gpufs.host import gathers

ALL_SEEDS = 60
PAGE = 512
CACHE_PAGES = 64
FILE_BYTES = 3 * CACHE_PAGES * PAGE
HOT_BYTES = 4 * PAGE
VERSIONS = 16
CACHED, UNCACHED = 0, 1
ROLES = "write", "read", "scan", "read", "write", "read"  # Of the warps.


@contextlib.contextmanager
def tiny_mount(mount, seed):
    chance = random.Random(-seed)
    options = {"slots": chance.choice([1, 2, 4]), "stage_bytes": chance.choice([2048, 16384]), "resident_blocks": 6}
    fs = mount(seed=seed, store=SettledStore, page_bytes=PAGE, cache_bytes=CACHE_PAGES * PAGE, max_open=8, **options)
    try:
        yield fs
        assert_at_rest(fs)
    finally:
        fs.close(discard=True)


def open_rows(fs, row_bytes, offset=0, **options):
    return fs.array("f", dtype=np.uint8, shape=(-1, row_bytes), offset=offset, **options)


def open_some_rows(fs, chance, sizes, **options):
    row_bytes, offset = chance.choice(sizes), chance.randrange(PAGE)
    shape = (FILE_BYTES - offset) // row_bytes, row_bytes
    return fs.array("f", dtype=np.uint8, shape=shape, offset=offset, **options), offset


class Crowd:
    """One file, whose writers each own every second stretch of a few hot pages. Anyone reads any bytes."""

    def __init__(self, fs, path, seed):
        self.fs, self.path, self.chance = fs, path, random.Random(seed)
        self.first = make_file(path, FILE_BYTES, seed)
        self.pool = np.concatenate([self.first + np.uint8(version) for version in range(VERSIONS)])
        self.versions = np.zeros(FILE_BYTES, np.uint8)
        self.hot = self.chance.randrange(4 * PAGE, FILE_BYTES - HOT_BYTES - 4 * PAGE)
        edges = sorted(self.chance.sample(range(self.hot, self.hot + HOT_BYTES), 13))
        self.stretches = list(itertools.pairwise(edges))
        reserve = 5 * CACHE_PAGES * PAGE // WAYS if seed % 5 == 4 else 0
        kinds = self.chance.sample(row_sizes(PAGE), 3)
        self.arrays = [open_some_rows(fs, self.chance, sizes, reserve=reserve * (sizes is kinds[0])) for sizes in kinds]
        self.files = fs.open("f", "r+"), fs.open("f", "r+", flags=O_NOCACHE)

    def read_rows(self, script, offsets):
        """Read the row of each array that has each of these bytes."""
        rows = []
        for offset in offsets:
            for array, first in self.arrays:
                number = min(max(offset - first, 0) // array.shape[1], len(array) - 1)
                start = first + number * array.shape[1]
                rows.append((array, number, start))
        script.add_rows(Do.READ_ROWS, self.chance, [(array, n, bytes(array.shape[1])) for array, n, _ in rows])
        for (_, _, start), row in zip(rows, script.rows[-len(rows) :], strict=True):
            script.reads.append((row.place, start, script.least[start : start + row.length].copy()))

    def write(self, script, warp):
        start, end = self.chance.choice(self.stretches[warp // 4 :: 2])
        version = int(self.versions[start]) + 1
        self.versions[start:end] = script.least[start:end] = version
        script.add(Do.WRITE, CACHED, start, end - start, version * FILE_BYTES + start, end - start)
        if self.chance.random() < 0.4:
            self.read_rows(script, [start, end - 1])
        if self.chance.random() < 0.8:
            script.add(Do.SYNC)
            self.read_rows(script, [start, end - 1])

    def read(self, script, warp):
        hot = [self.chance.choice(self.stretches)[0] for _ in range(self.chance.choice([1, 3]))]
        self.read_rows(script, hot + [self.chance.randrange(FILE_BYTES) for _ in range(self.chance.choice([0, 1, 3]))])

    def scan(self, script, warp):
        length = self.chance.choice([8, 32]) * PAGE
        start = self.chance.randrange(FILE_BYTES - length)
        script.reads.append((len(script.expected), start, script.least[start : start + length].copy()))
        script.add_input(Do.READ, CACHED, start, length, bytes(length))

    def new_script(self):
        script = Script("f")
        script.reads, script.least = [], self.versions.copy()
        return script

    def run(self, scripts, where):
        """A byte is no older than the last write ordered before its read, and is one that somebody wrote."""
        run(self.fs, scripts, np.array([[file.fd for file in self.files]] * len(scripts)), self.pool, where)
        for warp, script in enumerate(scripts):
            wrong = script.output != UNTOUCHED
            for at, start, least in script.reads:
                end = start + len(least)
                seen = script.output[at : at + len(least)] - self.first[start:end]
                wrong[at : at + len(least)] = (seen < least) | (seen > self.versions[start:end])
            script.check_output(wrong, f"{where}, warp {warp}")

    def work(self, where):
        scripts = [self.new_script() for _ in ROLES]
        for warp, (script, role) in enumerate(zip(scripts, ROLES, strict=True)):
            for _ in range(5 if role == "read" else 3):
                getattr(self, role)(script, warp)
        self.run(scripts, where)
        last = self.new_script()
        last.add(Do.SYNC)
        self.read_rows(last, [start for start, _ in self.stretches[:10]])
        self.run([last], f"{where}, afterwards")
        check_host_file(self.path, (self.first + self.versions).tobytes(), where)


@device
def doze():
    for _ in range(3 * (warp_id() & 1)):
        sleep_ns(1_000_000)


@device
def find_and_doze(fs, column, epoch):
    way, word = find(fs, column, epoch)
    if way != NONE:
        doze()
    return way, word


@device
def arrive_and_doze(fs, started, file, extent):
    arrival = finish(fs, started, file, extent)
    doze()
    return arrival


# Legal schedules that few seeds draw: much happens between a lookup and its copy, or before fetched bytes are stored.
DOZES = [], [(cells, "find", find_and_doze)], [(miss, "finish", arrive_and_doze)]


def crowd(mount, folder, seed):
    with pytest.MonkeyPatch.context() as patch:
        for change in DOZES[seed % len(DOZES)]:
            patch.setattr(*change)
        with tiny_mount(mount, seed) as fs:
            Crowd(fs, folder / "f", seed).work(f"seed {seed}")
            return fs.stats()


def rewrite_under_long_rows(mount, folder, seed):
    """Another program rewrites the file, while an array of short rows keeps cells that one of long rows shares."""
    chance, pieces = np.random.default_rng(seed), 2 + seed % 3
    (folder / "f").write_bytes(bytes(12 * pieces * PAGE))
    with tiny_mount(mount, seed) as fs, open_rows(fs, PAGE) as short, open_rows(fs, pieces * PAGE) as long:
        long[chance.integers(len(long), size=4)]
        short[chance.integers(len(short), size=len(short) // 2)]
        with (folder / "f").open("r+b") as file:
            file.write(b"\1" * long.nbytes)
        short[chance.integers(len(short), size=2 * len(short))]
        rows = long[:]
        assert (rows == rows[:, :1]).all(), f"seed {seed}: wrong bytes, as a row is part old and part new"


def gather_repeats(mount, folder, seed):
    """Each id comes several times, in several warps. Odd seeds take the two kernels of a large gather."""
    chance, data = random.Random(seed), make_file(folder / "f", FILE_BYTES, seed)
    way = chance.choice([{}, {}, {"cache": False}, {"pin": True}])
    with pytest.MonkeyPatch.context() as patch, tiny_mount(mount, seed) as fs:
        if seed % 2:
            patch.setattr(gathers, "SMALL_ITEMS", 1)
        array, offset = open_some_rows(fs, chance, row_sizes(PAGE)[seed // 2 % 4], **way)
        rows = data[offset:][: array.nbytes].reshape(array.shape)
        distinct = chance.sample(range(-len(rows), len(rows)), 8 if array.shape[1] > PAGE else 40)
        for some in (distinct[::2], distinct):
            ids = np.array(chance.choices(some, k=3 * len(some)))
            out = array.gather(ids, np.full((len(ids), array.shape[1]), UNTOUCHED, np.uint8))
            assert (out == rows[ids]).all(), f"seed {seed}: wrong bytes"
        fs.synchronize()


@pytest.mark.parametrize("seed", sampled(range(ALL_SEEDS), [1, 5]))
def test_a_row_is_no_older_than_the_writes_before_its_read(mount, tmp_path, seed):
    compile_while_whole(mount)
    stats = crowd(mount, tmp_path, seed)
    assert stats.hits and stats.evictions and stats.bytes_written


def test_a_long_row_is_whole_among_cells_of_several_ages(mount, tmp_path):
    for seed in range(effort(1, 12)):
        rewrite_under_long_rows(mount, tmp_path, seed)


@pytest.mark.parametrize("seed", sampled(range(ALL_SEEDS), [0, 3, 5, 6]))
def test_a_gather_gives_each_repeat_of_an_id_its_row(mount, tmp_path, seed):
    gather_repeats(mount, tmp_path, seed)


@device
def forget_unless_busy(fs, frame, frame_key, tag):
    if load(tag + Tag.WORD) & Cell.BUSY == 0:
        _forget_cell(fs, frame, frame_key, tag)


@device
def claim_with_no_ref(fs, column, filler, refills):
    way = claim(fs, column, filler, refills)
    if way >= 0:
        cache.change(fs, column.set_index * WAYS + way, -Frame.REF)
    return way


@device
def release_with_no_ref(fs, column, way, serial, is_whole):
    cache.change(fs, column.set_index * WAYS + way, Frame.REF)
    release(fs, column, way, serial, is_whole)


@device
def hit_pieces_of_any_age(fs, file, row, pieces, aim):
    for first in range(0, pieces, width(fs)):
        index = first + place(fs)
        serial = row_pieces.hit_pieces(fs, file, row_reads._piece_at(row, index, pieces), aim)
        if ballot(fs, index < pieces and serial == NONE):
            return False, True
    return True, True


BROKEN_RULES = {
    "a write-back forgets the cells of its page": [(cells, "forget_pages", device(lambda fs, page_key: None))],
    "it forgets BUSY ones": [(cells, "_forget_cell", forget_unless_busy)],
    "it forgets those that begin in the page before": [
        (cells, "_set_before", device(lambda fs, page_key, back: _set_before(fs, page_key, 0)))
    ],
    "a row that overlaps a dirty page is read from pages": [
        (row_pieces, "is_dirty", device(lambda fs, file, piece: False))
    ],
    "a reader confirms its cell": [(cells, "confirm", device(lambda fs, column, way, word, is_ahead: True))],
    "a fill holds a reference": [(cells, "claim", claim_with_no_ref), (cells, "release", release_with_no_ref)],
    "a long row's serials must match": [(row_reads, "_hit_long", hit_pieces_of_any_age)],
    "a follower waits for its leader": [
        (repeats, "wait_for_leader", device(lambda fs, table, slot, leading: leading != NONE))
    ],
}
SCENARIOS = {
    "a long row's serials must match": rewrite_under_long_rows,
    "a follower waits for its leader": gather_repeats,
}
TELLING_SEEDS = {
    "it forgets BUSY ones": 24,
    "it forgets those that begin in the page before": 1,
    "a reader confirms its cell": 1,
}


@pytest.mark.parametrize("rule", BROKEN_RULES)
def test_the_schedules_notice_when_a_rule_of_rows_is_broken(mount, tmp_path, monkeypatch, rule):
    compile_while_whole(mount)
    for change in BROKEN_RULES[rule]:
        monkeypatch.setattr(*change)
    with pytest.raises(AssertionError, match="wrong bytes"):
        for seed in seeds_from(TELLING_SEEDS.get(rule, 0), ALL_SEEDS):
            SCENARIOS.get(rule, crowd)(mount, tmp_path, seed)


@pytest.mark.parametrize("row_bytes", [100, 1500])
def test_a_read_that_always_loses_its_frame_passes_the_cache_by(mount, tmp_path, monkeypatch, row_bytes):
    compile_while_whole(mount)
    monkeypatch.setattr(cells, "claim", device(lambda fs, column, filler, refills: CONTENDED))
    monkeypatch.setattr(row_pieces, "_QUICK_TRIES", 1)
    fs, data = mount(seed=0, page_bytes=512), make_file(tmp_path / "rows", 3 * row_bytes).reshape(3, -1)
    with fs.array("rows", dtype=np.uint8, shape=data.shape) as array:
        assert (array[[2, 0]] == data[[2, 0]]).all()
    assert fs.stats().bypasses == 2
