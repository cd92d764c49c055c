"""Seeded schedules of the row cache. Warps read rows while others write, flush and take frames."""

import random

import numpy as np
import pytest
from crowd import FILE_BYTES, PAGE, crowd, open_rows, open_some_rows, tiny_mount
from exerciser import compile_while_whole
from file_model import row_sizes
from support import UNTOUCHED, effort, make_file, sampled, seeds_from

from gpufs.device.entry import repeats
from gpufs.device.io import row_pieces, row_reads
from gpufs.device.layout import WAYS, Cell, Frame, Tag
from gpufs.device.tables import cache, cells
from gpufs.device.tables.cells import _set_before, claim, forget_cell, release
from gpufs.device.values import CONTENDED, NONE
from gpufs.device.warp.lanes import ballot
from gpufs.device.warp.linkage import device
from gpufs.device.warp.memory import load
from gpufs.device.warp.team import place, width
from gpufs.host import gathers

ALL_SEEDS = 60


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
        forget_cell(fs, frame, frame_key, tag)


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
    "it forgets BUSY ones": [(cells, "forget_cell", forget_unless_busy)],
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
    "it forgets BUSY ones": 23,
    "it forgets those that begin in the page before": 3,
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
