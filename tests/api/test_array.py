"""`fs.array`, with NumPy's arrays and ids. What it does must be what NumPy does."""

import contextlib
import errno
import os
import struct
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from support import ON_GPU, any_way, effort, make_file, open_descriptors, random_bytes, scaled, to_numpy

from gpufs.device.entry import miss_queue
from gpufs.host import gathers

cached_or_not = pytest.mark.parametrize("cache", [True, False])
ROWS = 300


@pytest.fixture
def fs(mount):
    return mount(page_bytes=512, cache_bytes=64 * 512)


@pytest.fixture
def table(tmp_path):
    table = np.random.default_rng(0).random((ROWS, 2, 5), np.float32)
    np.save(tmp_path / "t.npy", table)
    return table


def assert_same(actual, expected):
    actual = to_numpy(actual)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert actual.tobytes() == expected.tobytes()


IDS = [
    [5, 5, 299, 0, -1, -300, 5],
    [],
    np.array([[1, 2], [-3, 4]], np.int32),
    np.array([7, 8], np.uint8),
    np.array([7, 8], ">i8"),
    np.arange(40)[::-3],
    np.arange(ROWS) % 7 == 0,
    17,
    np.int32(-2),
    slice(10, 200, 9),
    slice(None, None, -50),
    slice(5, 5),
    ...,
]


@any_way
def test_ids_select_as_numpy_does(fs, table, way):
    with fs.array("t.npy", **way) as array:
        assert (array.shape, array.dtype, array.ndim, array.nbytes) == (table.shape, table.dtype, 3, table.nbytes)
        for ids in IDS:
            assert_same(array[ids], table[ids])


@any_way
@pytest.mark.parametrize("row_bytes", [1, 7, 16, 160, 512, 1024, 4096, 9001])
def test_rows_of_any_size_come_right_from_a_cache_too_small_for_them(fs, tmp_path, way, row_bytes):
    rows = min(5000, 400_000 // row_bytes)
    table = make_file(tmp_path / "raw", 48 + rows * row_bytes)[48:].reshape(rows, row_bytes)
    ids = np.random.default_rng(0).zipf(1.2, scaled(min(effort(100, 300), rows // effort(3, 1)), 30 * rows)) % rows
    with fs.array("raw", dtype=np.uint8, shape=(-1, row_bytes), offset=48, **way) as array:
        assert_same(array[ids], table[ids])


@cached_or_not
@pytest.mark.parametrize(("row_bytes", "share"), [(160, 1), (9001, 1), (160, 10)])
def test_a_pinned_array_of_many_windows_gives_each_row_once(fs, tmp_path, monkeypatch, row_bytes, share, cache):
    monkeypatch.setattr(miss_queue, "WINDOW_SHIFT", 14)
    monkeypatch.setattr(gathers, "SMALL_ITEMS", 1)
    table = make_file(tmp_path / "raw", 100 + 100_000 // row_bytes * row_bytes)[100:].reshape(-1, row_bytes)
    ids = np.random.default_rng(0).integers(
        -len(table) // share, len(table) // share, scaled(60_000, 10**8) // row_bytes
    )
    with fs.array("raw", dtype=np.uint8, shape=table.shape, offset=100, pin=True, cache=cache) as array:
        assert_same(array[ids], table[ids])
        assert fs.stats().bytes_fetched == pytest.approx(len(np.unique(ids % len(table))) * row_bytes, rel=0.03)
        with pytest.raises(IndexError):
            array[len(table)]


@any_way
@pytest.mark.parametrize("bad", [ROWS, -ROWS - 1, 2**32 + 1, -(2**63)])
def test_a_bad_id_is_an_index_error_and_never_a_wrong_row(fs, table, way, bad):
    with fs.array("t.npy", **way) as array:
        with pytest.raises(IndexError, match=f"no row {bad}"):
            array[[1, bad]]
        fs.synchronize()
        out = np.ones((3, 2, 5), np.float32)
        assert array.gather(np.array([1, bad, 2]), out) is out
        with pytest.raises(IndexError, match=f"no row {bad}"):
            fs.synchronize()
    assert_same(out, np.stack([table[1], np.zeros_like(table[1]), table[2]]))


@pytest.mark.parametrize("ids", [[1.0], (1, 2), np.ones(3, bool), np.array([2**64 - 1], np.uint64), "1", None])
def test_what_is_no_id_is_an_index_error(fs, table, ids):
    with fs.array("t.npy") as array, pytest.raises(IndexError):
        array[ids]


def test_an_unfit_out_is_refused(fs, table):
    readonly = np.broadcast_to(table[:2].copy(), (2, 2, 5))
    with fs.array("t.npy") as array:
        for out in (np.zeros((3, 2, 5), "f4"), np.zeros((2, 2, 5), "i4"), np.zeros((5, 2, 3), "f4").T, readonly):
            with pytest.raises(ValueError, match="out must be"):
                array.gather([0, 1], out)


@cached_or_not
def test_rows_are_assigned_as_numpy_does(fs, tmp_path, table, cache):
    chance = np.random.default_rng(1)
    with fs.array("t.npy", mode="r+", cache=cache) as array:
        for ids in [*IDS[:-1], [3, -297, 3]]:
            table[ids] = array[ids] = chance.random(table[ids].shape, np.float32)
        for rows in (2.5, [1, 2, 3, 4, 5], np.ones((1, 1, 2, 1)), chance.random((5, 2, 2)).T):
            table[[9, 4]] = array[[9, 4]] = rows
            assert_same(array[[4, 9]], table[[4, 9]])
    assert_same(np.load(tmp_path / "t.npy"), table)


def test_a_long_slice_is_assigned_in_pieces(fs, tmp_path, table, monkeypatch):
    monkeypatch.setattr("gpufs.api.given_rows._PIECE_BYTES", 5000)
    with fs.array("t.npy", mode="r+") as array:
        for ids, rows in [(..., 3), (slice(None, None, -2), table[:150].copy()), (slice(200), table[:1].copy())]:
            array[ids] = table[ids] = rows
        with pytest.raises(ValueError, match="do not fit"):
            array[:] = table[1:]
    assert_same(np.load(tmp_path / "t.npy"), table)


@any_way
@pytest.mark.parametrize(("dtype", "few"), [(np.int64, 0), (np.int32, 200)])
def test_the_ids_may_be_their_own_out(fs, tmp_path, monkeypatch, way, dtype, few):
    monkeypatch.setattr("gpufs.api.ids._FEW_IDS", few)
    monkeypatch.setattr(miss_queue, "WINDOW_SHIFT", 14)
    monkeypatch.setattr(gathers, "SMALL_ITEMS", 1)
    links = np.random.default_rng(0).permutation(10_000).astype(dtype)
    np.save(tmp_path / "links.npy", links)
    ids = (pytest.importorskip("cupy") if ON_GPU else np).arange(0, 10_000, 50, dtype)
    with fs.array("links.npy", **way) as array:
        array.gather(ids, ids)
    assert_same(ids, links[::50])


def test_a_refused_scatter_writes_nothing(fs, tmp_path, table):
    with fs.array("t.npy", mode="r+") as array:
        with pytest.raises(IndexError, match=f"no row {ROWS}"):
            array[[0, ROWS]] = 1
        with pytest.raises(ValueError, match="do not fit"):
            array[[0, 1]] = np.ones((3, 2, 5))
    with fs.array("t.npy") as array, pytest.raises(ValueError, match="open for reading"):
        array[0] = 1
    assert_same(np.load(tmp_path / "t.npy"), table)


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_each_npy_version_opens(fs, tmp_path, table, version):
    with (tmp_path / "v.npy").open("wb") as file:
        np.lib.format.write_array(file, table, version)
    with fs.array("v.npy") as array:
        assert_same(array[[299, 0]], table[[299, 0]])


def test_an_npy_of_objects_names_the_cause_and_is_closed(fs, tmp_path, table):
    np.save(tmp_path / "t.npy", table.astype(object))
    with pytest.raises(ValueError, match="objects"):
        fs.array("t.npy")
    assert open_descriptors(fs) == 0


@any_way
def test_a_tensor_of_a_safetensors_file_opens_by_name(fs, tmp_path, table, way):
    tensors = {"floats": table, "odd": random_bytes(33).reshape(11, 3), "flags": random_bytes(9) > 128}
    safetensors.numpy.save_file(tensors, tmp_path / "m.safetensors")
    for name, tensor in tensors.items():
        with fs.array("m.safetensors", name, **way) as array:
            assert_same(array[[-1, 0, 3]], tensor[[-1, 0, 3]])


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, [("id", "<i2"), ("x", "<f4")]])
def test_dtypes_that_cupy_may_lack_keep_their_bytes(fs, tmp_path, dtype):
    table = make_file(tmp_path / "raw", 600).view(dtype).reshape(-1, 5)
    with fs.array("raw", mode="r+", dtype=dtype, shape=(-1, 5)) as array:
        array[0] = table[0] = table[7]
        array[1], table[1] = array[8], table[8]
        assert to_numpy(array[[0, 1, -1]]).tobytes() == table[[0, 1, -1]].tobytes()


@pytest.mark.parametrize(("suffix", "dtype"), [("fbin", "f4"), ("ibin", "i4"), ("u8bin", "u1"), ("i8bin", "i1")])
def test_the_fbin_family_is_read_and_made(fs, tmp_path, suffix, dtype):
    table = np.arange(60).astype(dtype).reshape(20, 3)
    (tmp_path / f"in.{suffix}").write_bytes(struct.pack("<II", 20, 3) + table.tobytes())
    with fs.array(f"in.{suffix}") as source, fs.array(f"out.{suffix}", mode="x+", dtype=dtype, shape=(20, 3)) as target:
        assert_same(source[:], table)
        target[:] = source[:]
    assert (tmp_path / f"out.{suffix}").read_bytes() == (tmp_path / f"in.{suffix}").read_bytes()


def test_a_new_array_that_is_refused_leaves_the_old_file(fs, tmp_path, table):
    with pytest.raises(ValueError, match="shape"):
        fs.array("t.npy", mode="w+", dtype=np.float32)
    assert_same(np.load(tmp_path / "t.npy"), table)


@cached_or_not
def test_rows_past_2_to_the_32_are_found_from_int32_ids(fs, tmp_path, cache):
    ids, rows = np.array([2**22, 2**23, 2**23 + 5], np.int32), random_bytes(3 * 512).reshape(3, 512)
    with fs.array("sparse", mode="w+", dtype=np.uint8, shape=(2**23 + 6, 512), cache=cache) as array:
        array[ids] = rows
        fs.flush()
        fs.invalidate()
        assert_same(array[ids], rows)
    with (tmp_path / "sparse").open("rb") as file:
        assert os.pread(file.fileno(), 512, 2**32) == rows[1].tobytes()


@cached_or_not
def test_a_row_that_a_truncation_took_is_an_error(fs, tmp_path, table, cache):
    with fs.array("t.npy", cache=cache) as array:
        os.truncate(tmp_path / "t.npy", 128 + 200 * 40 + 7)
        fs.invalidate()
        assert_same(array[199], table[199])
        for row in (200, 299):
            with pytest.raises(OSError, match="truncated") as caught:
                array[row]
            assert (caught.value.errno, caught.value.filename) == (errno.EIO, "t.npy")


@pytest.mark.parametrize("ids", [[0, 299], [ROWS, 299]])
def test_an_out_on_the_host_gets_a_failure_at_once_and_no_stray_bytes(fs, tmp_path, table, ids):
    out = np.full((2, 2, 5), -1, np.float32)
    with fs.array("t.npy") as array:
        os.truncate(tmp_path / "t.npy", 128 + 200 * 40)
        fs.invalidate()
        with pytest.raises(OSError, match="truncated"):
            array.gather(ids, out)
        with pytest.raises(IndexError) if ROWS in ids else contextlib.nullcontext():
            fs.synchronize()
    assert (out[1] == -1).all()


def test_each_thread_gets_its_own_rows_and_errors(fs, table):
    def take(row):
        try:
            return to_numpy(array[row]).tobytes()
        except IndexError as error:
            return error.strerror

    rows = range(ROWS - scaled(10, 200), ROWS + scaled(10, 200))
    with fs.array("t.npy") as array, ThreadPoolExecutor(4) as pool:
        expected = [table[row].tobytes() if row < ROWS else f"gather: the array has no row {row}" for row in rows]
        assert list(pool.map(take, rows)) == expected


def test_a_closed_array_says_so_and_none_is_read_whole_by_accident(fs, table):
    with fs.array("t.npy") as array, pytest.raises(TypeError, match=r"a\[:\]"):
        np.asarray(array)
    array.close()
    with pytest.raises(ValueError, match="closed"):
        array[0]
