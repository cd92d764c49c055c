"""`Array.windows` and `Array.slices`, which must give what NumPy's slices do."""

import errno
import io
import itertools
import os

import lanes
import numpy as np
import pytest
from spoiling import BLOCK, flip
from support import UNTOUCHED, any_way, effort, make_file, sampled, scaled, to_numpy

import gpufs
from gpufs.device.entry.row_ranges import MOST_LISTED
from gpufs.host import row_ranges
from rpc_server.stores.protection import protect

TOKENS = 40_000


@pytest.fixture
def tokens(tmp_path):
    tokens = np.random.default_rng(0).integers(1, 1 << 16, TOKENS, np.uint16)
    np.save(tmp_path / "t.npy", tokens)
    return tokens


def assert_same(actual, expected):
    np.testing.assert_array_equal(to_numpy(actual), expected, strict=True)


def windows_of(table, starts, length):
    starts = np.asarray(starts, np.int64)
    return table[np.where(starts < 0, starts + len(table), starts)[..., None] + np.arange(length)]


def check_slices(array, table, starts, stops):
    values, bounds = array.slices(starts, stops)
    parts = [table[start:stop] for start, stop in zip(starts, stops, strict=True)]
    assert_same(values, np.concatenate([table[:0], *parts]))
    assert_same(bounds, np.cumsum([0, *map(len, parts)]))


def check_both(array, table):
    starts = [0, len(table) // 3, len(table) - 2049]
    assert_same(array.windows(starts, 2049), windows_of(table, starts, 2049))
    check_slices(array, table, starts, [7, starts[1] + 5000, len(table)])


def test_starts_may_be_any_ids(fs, tokens):
    starts = [[5, 0, 5, -9, -TOKENS, TOKENS - 9], [], 17, np.array([[1, 2], [-30, 4]], np.int32), np.arange(40)[::-9]]
    starts += np.array([7, 8], np.uint8), np.array([7, 8], ">i8"), np.arange(MOST_LISTED), np.arange(MOST_LISTED + 1)
    with fs.array("t.npy", pin=True) as array:
        for some in starts:
            assert_same(array.windows(some, 9), windows_of(tokens, some, 9))
        assert_same(array.windows(slice(0, 36, 9), 9), tokens[:36].reshape(4, 9))


def test_starts_and_out_may_be_tensors_on_the_host(fs, tokens, torch):
    starts, out = torch.tensor([[3, 9], [-20, 7]]).T, torch.zeros((2, 2, 5), dtype=torch.uint16)
    with fs.array("t.npy") as array:
        assert_same(array.windows(starts, 5), windows_of(tokens, starts.numpy(), 5))
        assert array.windows(starts, 5, out) is out
        check_slices(array, tokens, starts[0], starts[0] + 4)
    assert_same(out.numpy(), windows_of(tokens, starts.numpy(), 5))


@any_way
@pytest.mark.parametrize("row_bytes", sampled([1, 2, 7, 16, 160, 4096, 9001], [1, 9001]))
@pytest.mark.parametrize("page_bytes", sampled([512, 4096, 16384], [4096]))
def test_rows_of_any_size_come_right_from_a_cache_too_small_for_them(mount, tmp_path, way, row_bytes, page_bytes):
    fs, rows = mount(page_bytes=page_bytes, cache_bytes=64 * page_bytes), scaled(300_000, 8_000_000) // row_bytes
    table = make_file(tmp_path / "raw", 47 + rows * row_bytes)[47:].reshape(rows, row_bytes)
    random, count = np.random.default_rng(row_bytes), scaled(effort(2, 4), 200)
    with fs.array("raw", dtype=np.uint8, shape=table.shape, offset=47, **way) as array:
        for length in sorted({1, 4097 // row_bytes, 20_000 // row_bytes}):
            starts = random.integers(0, rows - length + 1, count)
            assert_same(array.windows(starts, length), windows_of(table, starts, length))
        starts = random.integers(0, rows + 1, 3 * count)
        lengths = (2 ** random.uniform(0, 15, len(starts)) // row_bytes).astype(np.int64)
        check_slices(array, table, starts, np.minimum(starts + lengths, rows))


@pytest.mark.parametrize("length", sampled([0, 1, 2, 511, 512, 513, 514, 1025, 1026], [2, 514]))
def test_a_range_may_begin_and_end_anywhere_in_a_page(mount, tmp_path, length):
    data, starts = make_file(tmp_path / "raw", 4096), np.array([0, 1, 510, 511, 512, 4096 - length])
    with mount(page_bytes=512).array("raw", dtype=np.uint8, cache=False) as array:
        assert_same(array.windows(starts, length), windows_of(data, starts, length))
        check_slices(array, data, starts, starts + length)


@any_way
def test_warps_that_take_many_items_and_many_turns_miss_none(fs, tokens, monkeypatch, way):
    monkeypatch.setattr(row_ranges, "_SPREAD", 1)
    monkeypatch.setattr(row_ranges, "_MOST_WARPS", 2)
    starts = np.random.default_rng(1).integers(0, TOKENS - 30, 70)
    with fs.array("t.npy", **way) as array:
        assert_same(array.windows(starts, 30), windows_of(tokens, starts, 30))
        check_slices(array, tokens, np.insert(starts, 9, 1), np.insert(starts + starts % 3, 9, TOKENS))


@pytest.mark.parametrize("cache", [True, False])
def test_each_window_of_a_small_batch_is_one_request_and_is_cached_if_its_array_is(fs, tokens, cache):
    starts = 2000 + 8000 * np.arange(4)
    with fs.array("t.npy", cache=cache) as array:
        for requests in (len(starts), 0 if cache else len(starts)):
            before = fs.stats()
            for start in starts:  # Alone, since a read that finds its set locked may pass the cache by.
                assert_same(array.windows(start, 2049), tokens[start : start + 2049])
            assert (fs.stats() - before).requests == requests


def test_one_long_slice_among_many_short_ones_is_dealt_out_with_them(fs, tmp_path, monkeypatch):
    """A warp's share is one request, for 15 short slices or 120 KiB of the long one."""
    monkeypatch.setattr(row_ranges, "_SPREAD", 8)
    data, starts = make_file(tmp_path / "raw", 9 * (120 << 10) - 8192), np.arange(1 + 13 * 15) * 5000
    with fs.array("raw", dtype=np.uint8, cache=False) as array:
        before = fs.stats()
        check_slices(array, data, starts, np.where(starts, starts + 3, len(data)))
        assert (fs.stats() - before).requests == 9 + 13


@any_way
@pytest.mark.parametrize(
    "bad", sampled([TOKENS - 2048, -2048, -TOKENS - 1, 2**63 - 1, -(2**63)], [TOKENS - 2048, -2048])
)
def test_a_window_outside_the_array_is_an_index_error_and_never_wrong_rows(fs, tokens, way, bad):
    with fs.array("t.npy", **way) as array:
        with pytest.raises(IndexError, match=f"windows: the window that starts at {bad} "):
            array.windows([1, bad], 2049)
        fs.synchronize()
        memory = np.full(3 * 4098 + 2, UNTOUCHED, np.uint8)
        array.windows([1, bad, -2049], 2049, memory[1:-1])
        with pytest.raises(IndexError, match=f"windows: the window that starts at {bad} "):
            fs.synchronize()
    expected = np.concatenate([tokens[1:2050], np.zeros(2049, np.uint16), tokens[-2049:]])
    assert_same(memory, np.pad(expected.view(np.uint8), 1, constant_values=UNTOUCHED))


def test_unfit_arguments_of_windows_are_refused(fs, tokens):
    refusals = [
        (([0], -1), ValueError, "negative"),
        (([0], 1.5), TypeError, "whole number"),
        (([0], 10**15), IndexError, "too few"),
        (([0.0], 1), IndexError, "integers"),
        (([TOKENS + 1], 0), IndexError, "starts at"),
        (([0, 1], 3, np.zeros((2, 4), np.uint16)), ValueError, "out must be"),
    ]
    with fs.array("t.npy") as array:
        for arguments, error, cause in refusals:
            with pytest.raises(error, match=cause):
                array.windows(*arguments)
    with pytest.raises(ValueError, match="closed"):
        array.windows([0], 1)


def test_slices_may_be_empty_or_count_from_the_end(fs, tokens):
    with fs.array("t.npy") as array:
        check_slices(array, tokens, [], [])
        check_slices(array, tokens, [0, TOKENS, -1], [0, TOKENS, -1])
        check_slices(array, tokens, np.array([4, -5, 4, 9, -9], np.int32), np.array([4, -2, 9, 9, TOKENS]))


def test_what_is_no_slice_of_the_array_is_refused(fs, tokens):
    with fs.array("t.npy") as array:
        for start, stop in [
            (5, 4),
            (0, TOKENS + 1),
            (TOKENS + 1,) * 2,
            (-TOKENS - 1, 0),
            (-1, 3),
            (-(2**63), 2**63 - 1),
        ]:
            with pytest.raises(IndexError, match=f"{start}:{stop}, at index 1,"):
                array.slices([0, start], [1, stop])
        for starts, stops in [([0, 1], [2]), (0, 1), ([[0]], [[1]])]:
            with pytest.raises(ValueError, match="1-D and of one length"):
                array.slices(starts, stops)


def test_rows_of_no_bytes_have_ranges_too(fs, tmp_path):
    np.save(tmp_path / "t.npy", table := np.zeros((2**62, 0), np.uint8))
    with fs.array("t.npy") as array:
        assert_same(array.windows([3, -4], 4), np.zeros((2, 4, 0), np.uint8))
        check_slices(array, table, [1, 7], [5, 9])
        with pytest.raises(IndexError):
            array.windows([-3], 4)
        with pytest.raises(ValueError, match="more rows together"):
            array.slices([0] * 4, [2**62] * 4)


@pytest.mark.parametrize("cache", [True, False])
def test_ranges_have_this_mounts_unwritten_rows_and_bytes(fs, tmp_path, cache):
    table = make_file(tmp_path / "raw", 300 * 64).reshape(300, 64)
    options = {"dtype": np.uint8, "shape": table.shape}
    with fs.array("raw", mode="r+", **options) as writer, fs.array("raw", cache=cache, **options) as reader:
        for array, ids in itertools.product((reader, writer), ([11, 70], [12, 70])):
            writer[ids] = table[ids] = ~table[ids]
            assert_same(array.windows([10, 60], 20), windows_of(table, [10, 60], 20))
        with fs.open("raw", "r+") as file:
            lanes.run(fs, [lanes.scatter(file.fd, 4000, bytes(range(100)))])
            table.reshape(-1)[4000:4100] = range(100)
            check_slices(reader, table, [60, 0], [70, 13])


@pytest.mark.parametrize("cache", [True, False])
def test_a_range_that_a_truncation_cut_is_an_error(fs, tmp_path, tokens, cache):
    with fs.array("t.npy", cache=cache) as array:
        os.truncate(tmp_path / "t.npy", 128 + 2 * 5000)
        fs.invalidate()
        assert_same(array.windows(4990, 10), tokens[4990:5000])
        for call in (lambda: array.windows([4991], 10), lambda: array.slices([9000], [9001])):
            with pytest.raises(OSError, match="truncated") as caught:
                call()
            assert (caught.value.errno, caught.value.filename) == (errno.EIO, "t.npy")


@any_way
def test_the_ranges_of_a_protected_file_are_checked(verifying, tmp_path, tokens, way):
    protect(str(tmp_path / "t.npy"))
    flip(tmp_path / "t.npy", 3 * BLOCK + 9)
    with verifying().array("t.npy", **way) as array:
        check_both(array, tokens)
        with pytest.raises(gpufs.ChecksumError) as caught:
            array.windows([0, 5000], 2049)
        assert caught.value.offset == 3 * BLOCK


def test_the_ranges_of_a_url_are_read(mount_url, site, tokens):
    np.save(file := io.BytesIO(), tokens)
    site.put("t.npy", file.getvalue())
    with mount_url(site.url).array("t.npy") as array:
        check_both(array, tokens)


def test_ranges_past_2_to_the_32_are_found_from_int32_starts(fs, tmp_path):
    with (tmp_path / "sparse").open("wb") as file:
        os.pwrite(file.fileno(), (values := np.arange(1, 101, dtype=np.uint32)).tobytes(), 2**32 + 40)
    starts = np.full(MOST_LISTED + 1, 2**30 + 10, np.int32)
    with fs.array("sparse", dtype=np.uint32) as array:
        assert_same(array.windows(starts, 2), np.tile(values[:2], (len(starts), 1)))
        assert_same(array.slices(starts[:1], starts[:1] + 100)[0], values)


@pytest.mark.gpu
@pytest.mark.parametrize("count", [16, 512])
def test_starts_and_out_may_be_any_librarys(fs, tokens, cupy, torch, count):
    on_gpu = [cupy.asarray, lambda array: torch.from_numpy(array).cuda()]
    with fs.array("t.npy") as array:
        for seed, make in enumerate([*on_gpu, np.asarray, torch.from_numpy]):
            starts = np.random.default_rng(seed).integers(0, TOKENS - 2049, count, np.int32 if seed % 2 else np.int64)
            expected = windows_of(tokens, starts, 2049)
            assert_same(array.windows(make(starts), 2049), expected)
            assert_same(array.slices(make(starts), starts + 2049)[0], expected.ravel())
            for make_out in on_gpu:
                out = array.windows(make(starts), 2049, make_out(np.zeros_like(expected)))
                fs.synchronize()
                assert_same(out.cpu().numpy() if torch.is_tensor(out) else out, expected)
        with pytest.raises(IndexError, match="9:8, at index 1"):
            array.slices(cupy.array([0, 9]), cupy.array([1, 8]))


@pytest.mark.gpu
@any_way
def test_a_million_short_slices_and_a_long_one_come_right(fs, tmp_path, way):
    data, starts = make_file(tmp_path / "raw", 64 << 20), np.random.default_rng(0).integers(0, 100_000, 10**6)
    lengths = starts % 5
    starts[7], lengths[7] = 0, len(data)
    with fs.array("raw", dtype=np.uint8, **way) as array:
        values, bounds = array.slices(starts, starts + lengths)
    assert_same(bounds, np.cumsum(np.insert(lengths, 0, 0)))
    assert np.array_equal(values.get(), data[np.arange(len(values)) + np.repeat(starts - bounds.get()[:-1], lengths)])


@pytest.mark.gpu
def test_captured_windows_replay_with_new_starts(fs, tokens, torch):
    starts, graph = torch.zeros(16, dtype=torch.int64, device="cuda"), torch.cuda.CUDAGraph()
    out = torch.empty((16, 2049), dtype=torch.uint16, device="cuda")
    with fs.array("t.npy") as array:
        with torch.cuda.graph(graph):
            array.windows(starts, 2049, out)
            with pytest.raises(ValueError, match="cannot be captured"):
                array.windows(np.arange(16), 2049, out)
        for step in range(1, 4):
            fs.invalidate()
            starts += 500 * torch.arange(16, device="cuda")
            graph.replay()
            assert_same(out.cpu().numpy(), windows_of(tokens, 500 * step * np.arange(16), 2049))
    graph.replay()
    with pytest.raises(OSError, match="not an open array"):
        fs.synchronize()
