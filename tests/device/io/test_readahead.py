"""Small sequential reads are fetched ahead, and no others are."""

import random

import pytest
from common_kernels import gread_many
from support import make_file

from gpufs import O_NOCACHE

PAGE = 512
PAGES = 400


def read_in_turn(mount, folder, offsets, length, flags=0, size=PAGES * PAGE - 100):
    fs, data = mount(page_bytes=PAGE), make_file(folder / "f", size).tobytes()
    with fs.open("f", flags=flags) as file:
        before = fs.stats()
        results = gread_many(fs, file.fd, [(offset, length) for offset in offsets], warps=1)
        assert results == [data[offset : offset + length] for offset in offsets]
        return fs.stats() - before


@pytest.mark.parametrize("step", [300, PAGE, 3 * PAGE])
def test_small_sequential_steps_take_few_requests_and_fetch_no_byte_twice(mount, tmp_path, step):
    stats = read_in_turn(mount, tmp_path, range(0, PAGES * PAGE, step), step)
    assert stats.requests < 20
    assert stats.misses + stats.read_ahead == PAGES
    assert stats.bytes_fetched == PAGES * PAGE - 100


@pytest.mark.parametrize("order", ["random", "backwards", "strided"])
def test_other_reads_fetch_nothing_ahead(mount, tmp_path, order):
    pages = {
        "random": random.Random(0).sample(range(PAGES), 150),
        "backwards": range(150, 0, -1),
        "strided": range(0, 300, 2),
    }[order]
    stats = read_in_turn(mount, tmp_path, [page * PAGE for page in pages], PAGE)
    assert (stats.read_ahead, stats.misses) == (0, 150)


def test_a_short_run_wastes_little(mount, tmp_path):
    assert 0 < read_in_turn(mount, tmp_path, range(0, 4 * PAGE, PAGE), PAGE).read_ahead <= 4


def test_uncached_steps_fetch_nothing_ahead(mount, tmp_path):
    assert read_in_turn(mount, tmp_path, range(0, 20 * PAGE, PAGE), PAGE, O_NOCACHE).bytes_fetched == 20 * PAGE
