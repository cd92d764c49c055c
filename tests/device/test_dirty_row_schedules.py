"""Seeded schedules of dirty rows. Warps write rows by every kind of call, while others read, evict and add to them."""

import numpy as np
import pytest
from crowd import (
    CACHE_PAGES,
    CACHED,
    FILE_BYTES,
    PAGE,
    UNCACHED,
    VERSIONS,
    Crowd,
    crowd,
    open_some_rows,
    tiny_mount,
)
from exerciser import Do, Script, compile_while_whole, run
from numba import cuda
from support import effort, make_file, sampled, seeds_from

from gpufs import PROT_READ, PROT_WRITE, gmmap, gmunmap, gread_row, gwrite_row
from gpufs.device.files import views
from gpufs.device.io import ranges, row_pieces, row_writes
from gpufs.device.layout import WAYS, Frame, Tag
from gpufs.device.tables import cache, cells, dirty_cells, inodes
from gpufs.device.tables.cells import _survey
from gpufs.device.tables.row_frames import tag_in
from gpufs.device.warp.lanes import first_bit, warp_id
from gpufs.device.warp.linkage import device
from gpufs.device.warp.memory import load
from gpufs.device.warp.primitives import sleep_ns

ALL_SEEDS = 60
RACED = 8


class Trainers(Crowd):
    """The two writers own every second row of a table, and mostly write a few hot ones."""

    def __init__(self, fs, path, seed):
        super().__init__(fs, path, seed)
        self.table, self.start = open_some_rows(fs, self.chance, (20, 100, 160, 500, PAGE), mode="r+")
        self.arrays[0] = self.table, self.start
        first = (self.hot - self.start) // self.table.shape[1]
        self.hot_rows = range(first, first + 6)
        self.stretches = [self.stretch_of(row) for row in self.hot_rows]

    def stretch_of(self, row):
        start = self.start + row * self.table.shape[1]
        return start, start + self.table.shape[1]

    def renew(self, script, row):
        """Raise a row's version, and return where the pool has that."""
        start, end = self.stretch_of(row)
        version = min(int(self.versions[start]) + 1, VERSIONS - 1)
        self.versions[start:end] = script.least[start:end] = version
        return version * FILE_BYTES + start

    def write(self, script, warp):
        hot = self.chance.sample([row for row in self.hot_rows if row % 2 == warp // 4], 2)
        cold = self.chance.sample(range(warp // 4, len(self.table), 2), self.chance.choice([0, 4, 29]))
        rows = [(self.table, row, self.renew(script, row)) for row in {*hot, *cold}]
        script.add_rows(Do.WRITE_ROWS, self.chance, rows)
        (start, end), draw = self.stretch_of(hot[0]), self.chance.random()
        if draw < 0.2:
            which = self.chance.choice([CACHED, UNCACHED])
            script.add(Do.WRITE, which, start, end - start, self.renew(script, hot[0]), end - start)
        elif draw < 0.5:
            script.add(Do.SYNC)
        if self.chance.random() < 0.5:
            self.read_bytes(script, start, end - start)
        self.read_rows(script, [self.stretch_of(row)[0] for row in hot + cold[:2]])

    def read(self, script, warp):
        if self.chance.random() < 0.3:
            self.read_bytes(script, self.chance.choice(self.stretches)[0], 1)
        super().read(script, warp)


def train(mount, folder, seed):
    return crowd(mount, folder, seed, Trainers)


@pytest.mark.parametrize("seed", sampled(range(ALL_SEEDS), [0, 4]))
def test_no_call_sees_a_row_older_than_the_writes_before_it(mount, tmp_path, seed):
    compile_while_whole(mount)
    stats = train(mount, tmp_path, seed)
    assert stats.hits and stats.evictions and stats.bytes_written


@cuda.jit
def write_amid_misses(fs, table, rows, out):
    """Odd warps write the rows that the others read."""
    warp, lane = cuda.grid(1) // 32, cuda.laneid
    if lane < RACED and warp % 2:
        gwrite_row(fs, table, lane, rows[warp])
    elif lane < RACED:
        gread_row(fs, table, lane, out[warp, lane])


@device
def survey_and_differ(fs, column, filler, ageing):
    """A legal schedule: by the time that a warp acts on its survey, others have chosen other victims."""
    best, word, ways, aged = _survey(fs, column, filler, ageing)
    if best >> 32 and ways >> warp_id() & 1:
        best, word = best & -WAYS | warp_id(), load(tag_in(column, warp_id()) + Tag.WORD)
    for _ in range(3):
        sleep_ns(1_000_000)
    return best, word, ways, aged


def race_for_cells(mount, folder, seed):
    """Whatever cells the race leaves, the next write to a row is the one that lasts."""
    make_file(folder / "f", FILE_BYTES, seed)
    with pytest.MonkeyPatch.context() as patch, tiny_mount(mount, seed) as fs:
        patch.setattr(cells, "_survey", survey_and_differ)
        table = fs.array("f", mode="r+", dtype=np.uint8, shape=(-1, PAGE))
        for first in range(CACHE_PAGES, 2 * CACHE_PAGES, RACED):  # A row for each set at a time fills every frame.
            table[first : first + RACED]
        rows = np.arange(4, dtype=np.uint8).repeat(PAGE).reshape(4, PAGE)
        fs.launch(write_amid_misses, 4, 32, fs, table, rows, np.zeros((4, RACED, PAGE), np.uint8))
        assert np.isin(table[:RACED], [1, 3]).all(), f"seed {seed}: wrong bytes after the race"
        table[:RACED] = 9
        for _ in range(2):
            assert (table[:RACED] == 9).all(), f"seed {seed}: wrong bytes after the last write"
            fs.flush()
        assert (np.fromfile(folder / "f", np.uint8, RACED * PAGE) == 9).all(), f"seed {seed}: wrong bytes in the file"


@pytest.mark.parametrize("seed", sampled(range(ALL_SEEDS // 3), [0, 1]))
def test_the_last_write_lasts_whatever_cells_a_race_left(mount, tmp_path, seed):
    compile_while_whole(mount)
    race_for_cells(mount, tmp_path, seed)


@cuda.jit
def map_beside_a_write(fs, table, fd, row):
    if cuda.blockIdx.x == 0:
        view, _ = gmmap(fs, fd, PAGE, PAGE, PROT_READ | PROT_WRITE)
        view[0] = 5
        gmunmap(fs, view)
    elif cuda.laneid == 0:
        gwrite_row(fs, table, PAGE // len(row) + 1, row)


def race_with_a_view(mount, folder, seed):
    """The view counts as wholly written, and must not bring the old row back."""
    (folder / "f").write_bytes(bytes(4 * PAGE))
    with tiny_mount(mount, seed) as fs:
        with fs.array("f", mode="r+", dtype=np.uint8, shape=(-1, 128)) as table, fs.open("f", "r+") as file:
            if seed % 2:
                run(fs, [reading_a_page()], np.array([[file.fd] * 2]), np.zeros(1, np.uint8), f"seed {seed}")
            fs.launch(map_beside_a_write, 2, 32, fs, table, file.fd, np.full(128, 9, np.uint8))
            assert (table[PAGE // 128 + 1] == 9).all(), f"seed {seed}: wrong bytes"
        found = (folder / "f").read_bytes()[PAGE:]
        assert found[:256] == b"\5" + bytes(127) + b"\x09" * 128, f"seed {seed}: wrong bytes"


def reading_a_page():
    script = Script("f")
    script.add_input(Do.READ, CACHED, PAGE, 1, b"\0")
    return script


def test_a_view_never_undoes_a_row_that_was_written_as_it_was_mapped(mount, tmp_path):
    compile_while_whole(mount)
    for seed in effort((0, 1, 10), range(ALL_SEEDS)):
        race_with_a_view(mount, tmp_path, seed)


@device
def is_in_use_before_the_write(fs, file, row):
    is_written = cells.ways_holding(fs, row_pieces.column_for(fs, file, row)) != 0
    return not is_written and row_pieces.has_page_with(fs, file, row, Frame.DIRTY | Frame.VIEWS)


@device
def outdate_no_cell(fs, column, frame):
    page = cache.page_number(column.key) >> fs.page_shift
    for each in range(page, page + 2):
        if not cache.try_outdate(fs, cache.inode_of(column.key), each):
            inodes.invalidate(fs, cache.inode_of(column.key))


BROKEN_RULES = {
    "a byte call writes dirty cells back": (train, ranges, "settle", device(lambda fs, file, span: file)),
    "so does a row of another grid": (train, inodes, "has_grid", device(lambda fs, inode, epoch, grid: True)),
    "a write-back outdates pages": (train, cache, "try_outdate", device(lambda fs, inode, page: True)),
    "a row goes to its page if that is dirty": (
        train,
        row_pieces,
        "has_page_with",
        device(lambda fs, file, piece, bits: False),
    ),
    "a dirty cell keeps its frame": (train, cache, "holds_dirty", device(lambda word: word & Frame.DIRTY != 0)),
    "a write-back outdates other cells": (race_for_cells, dirty_cells, "outdate_copies", outdate_no_cell),
    "a dirty cell hides another": (
        race_for_cells,
        cells,
        "_first_unhidden",
        device(lambda column, ways: first_bit(ways)),
    ),
    "a mapper looks for cells": (race_with_a_view, views, "_settled", device(lambda fs, file, piece: file)),
    "a writer looks for views again": (race_with_a_view, row_writes, "_is_page_in_use", is_in_use_before_the_write),
    "a writer locks its row": (race_for_cells, dirty_cells, "try_lock", device(lambda fs, inode, offset: True)),
}
TELLING_SEEDS = {
    "a row goes to its page if that is dirty": 7,
    "a writer locks its row": 1,
    "a writer looks for views again": 13,
}


@pytest.mark.parametrize("rule", BROKEN_RULES)
def test_the_schedules_notice_when_a_rule_of_dirty_rows_is_broken(mount, tmp_path, monkeypatch, rule):
    compile_while_whole(mount)
    scenario, *change = BROKEN_RULES[rule]
    monkeypatch.setattr(*change)
    with pytest.raises(AssertionError, match="wrong bytes"):
        for seed in seeds_from(TELLING_SEEDS.get(rule, 0), ALL_SEEDS):
            scenario(mount, tmp_path, seed)
