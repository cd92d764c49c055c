"""Full grids on several streams race over a tiny row cache. Only a GPU can show a missing fence in its lock-free read.

Each 32-bit word of the file holds its own index, so a row proves itself.
"""

import time

import numpy as np
import pytest
from numba import cuda
from support import to_numpy

from gpufs import gread, gread_row, gwrite_row

PAGE, CACHE_BYTES = 4096, 1 << 20
FILE_WORDS = 2 * CACHE_BYTES
SHORT_WORDS, LONG_WORDS = (3, 40, 128, 150), (1250, 2048)  # Of each array's rows.
SECONDS = 3


@cuda.jit(device=True)
def _draw(seed, thread, turn, end):
    """A number below `end`. Half are in its first sixteenth, so that rows are hit while others take their cells."""
    mixed = (thread * 0x2545F491 + (seed * 64 + turn) * 0x4F1BBCDD) & 0x7FFFFFFF
    mixed = ((mixed ^ mixed >> 15) * 0x6A09E667) >> 16 & 0x7FFFFFFF
    return (mixed >> 1) % (end if mixed & 1 else end // 16)


@cuda.jit(device=True)
def _is_wrong(buf, words, first, count):
    wrong = count != 4 * words
    for index in range(words):
        wrong |= buf[index] != first + index
    return wrong


@cuda.jit
def read_rows(fs, arrays, seed, turns, writers, buffers, wrong):
    """A row of `arrays` is a handle, the first word, the words of a row, and the rows. A warp's lanes use them all.

    The first `writers` threads write each row back as it is, which makes its page dirty and its cell stale.
    """
    thread = cuda.grid(1)
    buf = buffers[thread]
    for turn in range(turns):
        array = arrays[(thread + turn) % len(arrays)]
        row = _draw(seed, thread, turn, array[3])
        count = gread_row(fs, array[0], row, buf)
        if _is_wrong(buf, array[2], array[1] + row * array[2], count):
            cuda.atomic.add(wrong, 0, 1)
        elif thread < writers:
            gwrite_row(fs, array[0], row, buf)


@cuda.jit
def scan_pages(fs, fd, seed, turns, buffers, wrong):
    """Take frames from the rows, and fill them with other bytes."""
    warp = cuda.grid(1) // 32
    buf = buffers[warp]
    for turn in range(turns):
        first = _draw(seed, warp, turn, FILE_WORDS // len(buf)) * len(buf)
        if _is_wrong(buf, len(buf), first, gread(fs, fd, buf, 4 * first)):
            cuda.atomic.add(wrong, 0, 1)
        cuda.syncwarp()


def open_arrays(fs, sizes, **options):
    """Returns them, and their description for `read_rows`."""
    shapes = [((FILE_WORDS - 32) // words, words) for words in sizes]
    arrays = [fs.array("words", dtype=np.int32, shape=shape, offset=128, **options) for shape in shapes]
    return arrays, np.array([(int(array), 32, array.shape[1], len(array)) for array in arrays], np.int64)


@pytest.fixture
def words(tmp_path):
    np.arange(FILE_WORDS, dtype=np.int32).tofile(tmp_path / "words")


@pytest.mark.usefixtures("words")
def test_the_kernels_of_the_race_notice_a_wrong_word(fs, tmp_path):
    table, file = open_arrays(fs, SHORT_WORDS, mode="r+")[1], fs.open("words")

    def count_wrong():
        wrong = np.zeros(2, np.int64)
        fs.launch(read_rows, 1, 32, fs, table, 0, 1, 2, np.zeros((32, max(SHORT_WORDS)), np.int32), wrong[:1])
        fs.launch(scan_pages, 1, 32, fs, file.fd, 0, 1, np.zeros((1, 16), np.int32), wrong[1:])
        fs.flush()
        return wrong.tolist()

    assert count_wrong() == [0, 0]
    with (tmp_path / "words").open("r+b") as host_file:
        host_file.write(np.full(FILE_WORDS, -1, np.int32))
    fs.invalidate()
    assert count_wrong() == [32, 32]


@pytest.mark.gpu
@pytest.mark.usefixtures("words")
@pytest.mark.parametrize("pin", [False, True], ids=["beside writers", "pinned"])
def test_no_reader_believes_a_cell_that_changed_under_it(mount, cupy, pin):
    fs = mount(page_bytes=PAGE, cache_bytes=CACHE_BYTES, workers=4)
    options = {"pin": True} if pin else {"mode": "r+"}
    (short, short_table), (_, long_table) = (open_arrays(fs, sizes, **options) for sizes in (SHORT_WORDS, LONG_WORDS))
    file, streams = fs.open("words"), [cupy.cuda.Stream(non_blocking=True) for _ in range(6)]
    wrong, random = cupy.zeros(1, np.int64), np.random.default_rng(0)
    races = [  # A kernel, its blocks of 256 threads, what it reads, its arguments after the seed, and its buffers.
        (scan_pages, 4, file.fd, (64,), cupy.empty((32, PAGE // 4), np.int32)),
        (read_rows, 8, cupy.asarray(long_table), (1, 0), cupy.empty((8 * 256, max(LONG_WORDS)), np.int32)),
        (read_rows, 512, cupy.asarray(short_table), (2, 0 if pin else 32), cupy.empty((512 * 256, 150), np.int32)),
    ]
    gathers = []
    for array, count in ((short[2], 100_000), (short[1], 3000), (short[0], 3000)):  # The small ones share a table.
        ids = np.where(
            random.random(count) < 0.5, random.integers(64, size=count), random.integers(len(array), size=count)
        )
        right = 32 + ids[:, None] * array.shape[1] + np.arange(array.shape[1])
        gathers.append((array, cupy.asarray(ids), cupy.empty(right.shape, np.int32), cupy.asarray(right, np.int32)))
    seed, deadline = 0, float("inf")
    while time.monotonic() < deadline:
        for _, _, out, _ in gathers:
            out.fill(-1)
        fs.synchronize()
        for stream, (kernel, blocks, source, arguments, buffers) in zip(streams, races, strict=False):
            fs.launch(kernel, blocks, 256, fs, source, seed, *arguments, buffers, wrong, stream=stream, wait=False)
        for stream, (array, ids, out, _) in zip(streams[len(races) :], gathers, strict=True):
            array.prefetch(ids[:1000], stream=stream)
            array.gather(ids, out, stream=stream)
        fs.synchronize()
        assert to_numpy(wrong)[0] == 0, f"round {seed}"
        assert all(bool((out == right).all()) for _, _, out, right in gathers), f"round {seed}"
        seed, deadline = seed + 1, min(deadline, time.monotonic() + SECONDS)  # The first round compiles.
    assert fs.stats().hits and fs.stats().evictions
