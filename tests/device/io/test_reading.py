import errno
import os
import random
import threading
import time

import numpy as np
import pytest
from common_kernels import gread_many, gread_one, read_by_name, read_ranges
from numba import cuda
from stores import hooked_store
from support import ON_GPU, effort, make_file, scaled

from gpufs import O_RDONLY, gclose, gopen, gread
from rpc_server.wire.protocol import SEQUENCE_MASK


def expected(data, reads):
    return [data[offset : offset + length].tobytes() for offset, length, *_ in reads]


def test_a_read_is_short_only_at_the_end_of_the_file(fs, tmp_path):
    data = make_file(tmp_path / "f", 10_000)
    reads = [(8192, 4096), (10_000, 4096), (1 << 40, 4096), ((1 << 63) - 1, 4096), (0, 0), (0, 20_000)]
    with fs.open("f") as file:
        answers = gread_many(fs, file.fd, reads)
    assert [len(answer) for answer in answers] == [1808, 0, 0, 0, 0, 10_000]
    assert answers == expected(data, reads)


def test_an_empty_file_reads_as_nothing(fs, tmp_path):
    (tmp_path / "f").touch()
    assert read_by_name(fs, ["f"], 100) == [b""]


@cuda.jit
def read_by_id(fs, fd, ids, out):
    row = cuda.grid(1) // 32
    gread(fs, fd, out[row], ids[row] * 4096 - 8)


def test_offsets_are_64_bit_even_from_int32_ids(fs, tmp_path):
    marks = {1 << 31: b"left of|right 31", 1 << 32: b"left of|right 32"}
    with open(tmp_path / "sparse", "wb") as file:
        for offset, mark in marks.items():
            os.pwrite(file.fileno(), mark, offset - 8)
    out = np.zeros((2, 16), np.uint8)
    with fs.open("sparse") as file:
        assert file.size == (1 << 32) + 8
        fs.launch(read_by_id, 1, 64, fs, file.fd, np.array([offset // 4096 for offset in marks], np.int32), out)
        assert gread_one(fs, file.fd, 3 << 30, 100) == bytes(100)
    assert [row.tobytes() for row in out] == list(marks.values())


def test_a_buffers_size_is_64_bit(fs, tmp_path):
    data, lengths = make_file(tmp_path / "f", 5000), [(1 << 31) + 8, (1 << 32) + 8]
    if ON_GPU:
        out = cuda.device_array(max(lengths), np.uint8)
    else:  # A sparse file, since the host may not have that much memory to promise.
        out = np.asarray(np.memmap(tmp_path / "out", np.uint8, "w+", shape=max(lengths)))
    ranges, results = np.array([(0, 0, length) for length in lengths]), np.zeros(2, np.int64)
    with fs.open("f") as file:
        fs.launch(read_ranges, 1, 32, fs, file.fd, ranges, out, results)
    assert results.tolist() == [5000, 5000]
    assert ((out[:5000].copy_to_host() if ON_GPU else out[:5000]) == data).all()


@pytest.mark.parametrize("length", [1, 511, 4097])
def test_any_alignment_of_offset_and_buffer_gives_the_files_bytes(fs, tmp_path, length):
    data = make_file(tmp_path / "f", 20_000)
    reads = [(4080 + offset, length, skew) for offset in range(16) for skew in range(16)]
    with fs.open("f") as file:
        assert gread_many(fs, file.fd, reads, warps=4) == expected(data, reads)


@pytest.mark.parametrize("page_bytes", [512, 4096, 65536, 2 << 20])
def test_every_page_size_reads_across_pages(mount, tmp_path, page_bytes):
    data = make_file(tmp_path / "f", max(150_000, page_bytes + 999))
    fs = mount(page_bytes=page_bytes, cache_bytes=64 * page_bytes)
    reads = [(page_bytes - 7, 140_000), (3, 70_001, 3)]
    with fs.open("f") as file:
        assert gread_many(fs, file.fd, reads) == expected(data, reads)


def test_the_smallest_cache_serves_a_crowd_that_reads_many_times_its_size(mount, tmp_path):
    fs = mount(page_bytes=512, cache_bytes=64 * 512)
    data = make_file(tmp_path / "f", effort(24, 64) * fs.cache_size)
    reads = [(offset, 2100) for offset in range(0, data.size, 2048)] * scaled(1, 16)
    random.Random(0).shuffle(reads)
    with fs.open("f") as file:
        assert gread_many(fs, file.fd, reads) == expected(data, reads)
    assert fs.stats().evictions > 1000


@pytest.mark.parametrize("slots", [1, 2, 8])
def test_few_slots_wrapping_counters_and_a_late_server_mix_up_no_answers(mount, tmp_path, slots):
    asked = []

    def dawdle(offset, length):
        asked.append(offset)
        time.sleep(random.random() / 1000)
        return length

    count = scaled(60, 600)
    data = make_file(tmp_path / "f", count * 4096)
    fs = mount(slots=slots, first_ticket=SEQUENCE_MASK - 3, store=hooked_store(dawdle), cache_bytes=4 << 20)
    reads = [(page * 4096, 4096) for page in range(count)]
    with fs.open("f") as file:
        assert gread_many(fs, file.fd, reads) == expected(data, reads)
    assert sorted(asked) == [offset for offset, _ in reads]


def test_short_reads_and_interruptions_are_retried(mount, tmp_path):
    calls = []

    def stutter(offset, length):
        calls.append(offset)
        if len(calls) % 3 == 0:
            raise OSError(errno.EINTR, "")
        return min(length, 1000)

    data = make_file(tmp_path / "f", 30_000)
    assert read_by_name(mount(store=hooked_store(stutter)), ["f"], 40_000) == [data.tobytes()]
    assert len(calls) > 40


@pytest.mark.parametrize(("offset", "length"), [(0, 16384), (8192, 100)])
def test_an_io_error_is_reported_and_its_page_is_not_cached(mount, tmp_path, offset, length):
    broken = [8192]

    def fail(offset, length):
        if offset in broken:
            raise OSError(errno.EIO, "")
        return min(length, 4096)

    data = make_file(tmp_path / "bad.bin", 16384)
    fs = mount(store=hooked_store(fail))
    with fs.open("bad.bin") as file:
        assert gread_one(fs, file.fd, offset, length, check=False) == -errno.EIO
        with pytest.raises(OSError, match=r"gread: Input/output error: 'bad\.bin'") as raised:
            fs.synchronize()
        assert raised.value.errno == errno.EIO
        broken.clear()
        assert gread_one(fs, file.fd, 0, 16384) == data.tobytes()


def test_a_file_truncated_by_another_program_reads_short_and_not_as_zeros(fs, tmp_path):
    data = make_file(tmp_path / "f", 20_000)
    with fs.open("f") as file:
        os.truncate(tmp_path / "f", 5000)
        assert gread_many(fs, file.fd, [(0, 20_000), (12_000, 10)]) == [data[:5000].tobytes(), b""]
        data.tofile(tmp_path / "f")
        assert gread_one(fs, file.fd, 0, 20_000) == data.tobytes()


@pytest.mark.parametrize("page", [512, 4096, 65536])
def test_so_does_a_read_within_the_page_that_was_cut(mount, tmp_path, page):
    data, fs = make_file(tmp_path / "f", 3 * page), mount(page_bytes=page)
    with fs.open("f") as file:
        os.truncate(tmp_path / "f", page + 100)
        assert gread_one(fs, file.fd, page, 200) == data[page : page + 100].tobytes()
        data.tofile(tmp_path / "f")
        assert gread_one(fs, file.fd, page, page) == data[page : 2 * page].tobytes()


def test_a_file_that_keeps_shrinking_and_growing_gives_only_bytes_that_it_held(mount, tmp_path):
    data = np.random.default_rng(0).integers(1, 256, 40_000, np.uint8).tobytes()
    (tmp_path / "f").write_bytes(data)
    fs = mount(process=True, cache_bytes=64 * 4096)
    stop = threading.Event()

    def churn():
        with open(tmp_path / "f", "r+b", buffering=0) as file:
            while not stop.wait(0.0005):
                file.truncate(cut := random.randrange(len(data)))
                time.sleep(0.0005)
                os.pwrite(file.fileno(), data[cut:], cut)

    thread = threading.Thread(target=churn)
    thread.start()
    try:
        answers = read_by_name(fs, ["f"] * scaled(40, 1000), len(data), warps=scaled(4, 200))
    finally:
        stop.set()
        thread.join()
    assert all(data.startswith(answer) for answer in answers)
    assert read_by_name(fs, ["f"], len(data)) == [data]


def test_a_calls_missing_pages_travel_32_to_a_request(fs, tmp_path):
    make_file(tmp_path / "f", 64 * 4096)
    with fs.open("f") as file:
        before = fs.stats()
        gread_one(fs, file.fd, 0, 64 * 4096)
        change = fs.stats() - before
    assert (change.misses, change.bytes_fetched, change.hits) == (64, 64 * 4096, 0)
    assert change.requests <= 3


def test_warps_that_want_one_page_fetch_it_once(fs, tmp_path):
    data = make_file(tmp_path / "f", 4096)
    count = scaled(16, 5000)
    with fs.open("f") as file:
        assert gread_many(fs, file.fd, [(0, 4096)] * count) == [data.tobytes()] * count
    assert (fs.stats().misses, fs.stats().hits) == (1, count - 1)


def test_a_file_that_just_fits_never_misses_twice_even_after_another(mount, tmp_path):
    fs = mount(page_bytes=512, cache_bytes=200 * 512)
    for name in "ab":
        data = make_file(tmp_path / name, fs.cache_size, seed=ord(name))
        assert read_by_name(fs, [name], data.size) == [data.tobytes()]
        before = fs.stats()
        assert read_by_name(fs, [name], data.size) == [data.tobytes()]
        assert (fs.stats() - before).misses == 0


def test_a_hot_page_outlives_a_scan(mount, tmp_path):
    fs = mount(page_bytes=512, cache_bytes=64 * 512)
    make_file(tmp_path / "f", 300 * 512)
    reads = [read for page in range(1, 300) for read in ((0, 1), (page * 512, 1))]
    with fs.open("f") as file:
        gread_many(fs, file.fd, reads, warps=1)
    assert fs.stats().misses <= 302


@cuda.jit
def through_shared_memory(fs, out):
    tile = cuda.shared.array(300, np.float32)
    fd = gopen(fs, "données.bin", O_RDONLY)
    gread(fs, fd, tile, 6)
    for index in range(cuda.laneid, 300, 32):
        out[0, index] = tile[299 - index]  # Another lane copied it.
    gread(fs, fd, out[1:3, :], 0)
    gclose(fs, fd)


def test_a_buffer_may_be_shared_memory_or_a_slice_of_any_dtype(fs, tmp_path):
    data = np.random.default_rng(0).integers(1, 100, 4000, np.uint8)
    data.tofile(tmp_path / "données.bin")
    out = np.zeros((3, 300), np.float32)
    fs.launch(through_shared_memory, 1, 32, fs, out)
    assert out[0, ::-1].tobytes() == data[6:1206].tobytes()
    assert out[1:].tobytes() == data[:2400].tobytes()


@cuda.jit
def verify_random_reads(fs, fd, words, rounds, scratch, totals):
    """Word i of the file is i. Each warp reads into its own row of `scratch`, at offsets that straddle pages."""
    warp = cuda.grid(1) // 32
    state = warp + 1
    wrong = 0
    for _ in range(rounds):
        state = (state * 48271 + 11) % 2147483647
        count = 1 + state % scratch.shape[1]
        first = state // 7 % ((words if state & 1 else words // 64) - count)  # Half of the reads go to a hot part.
        wrong += gread(fs, fd, scratch[warp, :count], first * 8) != count * 8
        for index in range(cuda.laneid, count, 32):
            wrong += scratch[warp, index] != first + index
    cuda.atomic.add(totals, 0, wrong)
    if cuda.laneid == 0:
        cuda.atomic.add(totals, 1, rounds)


@pytest.mark.parametrize("cache_share", [8, 1024])
def test_a_full_grid_reads_right_through_a_cache_far_smaller_than_the_file(mount, tmp_path, cache_share):
    """On a GPU this makes 10^7 reads, and is what would show a missing fence."""
    words, warps, rounds = scaled((1 << 19, 8, 12), (1 << 25, 8448, 1200 if cache_share == 8 else 10))
    np.arange(words).tofile(tmp_path / "f")
    fs = mount(cache_bytes=max(words * 8 // cache_share, 64 * 4096), workers=scaled(1, 8))
    totals = np.zeros(2, np.int64)
    with fs.open("f") as file:
        scratch = np.zeros((warps, 700), np.int64)
        fs.launch(verify_random_reads, warps // 4, 128, fs, file.fd, words, rounds, scratch, totals)
    assert totals.tolist() == [0, warps * rounds]
    assert fs.stats().hits > 0
    assert fs.stats().evictions > 0
