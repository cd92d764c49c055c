"""`Array.append` adds rows that NumPy and every call then see, or refuses and changes nothing."""

import errno
import os
import signal
import threading
import time
import warnings

import ml_dtypes
import numpy as np
import pytest
from growing import FBIN, NPY, RAW, WIDTH, any_kind, rows, watch_steps
from manual import ROOT, examples
from numba import cuda
from numpy.testing import assert_array_equal
from support import to_numpy

from gpufs import gappend, gread_row
from gpufs.api import growing


@cuda.jit
def read_row(fs, array, row, out):
    gread_row(fs, array, row, out)


@cuda.jit
def append_bytes(fs, fd, data):
    gappend(fs, fd, data)


def warm(fs, array):
    """Read until every row hits. One pass may not do: a miss that meets another may pass it by, or take its cell."""
    for _ in range(8):
        fetched = fs.stats().bytes_fetched
        array[:]
        if fs.stats().bytes_fetched == fetched:
            return
    pytest.fail("the rows do not stay in the cache")


def npy_with(path, text, data):
    path.write_bytes(b"\x93NUMPY\1\0" + (len(text) + 1).to_bytes(2, "little") + text + b"\n" + data.tobytes())


@any_kind
@pytest.mark.parametrize("cache", [True, False])
def test_an_empty_array_grows(fs, tmp_path, kind, cache):
    options = {"format": "fbin"} if kind.name == "a.bin" else {}
    with fs.array(kind.name, mode="w+", dtype=np.float32, shape=(0, WIDTH), cache=cache, **options) as array:
        assert [array.append(each) for each in (rows(0, 9), rows(9, 10)[0], [], rows(10, 101))] == [0, 9, 10, 10]
        assert (len(array), array.shape, array.nbytes) == (101, (101, WIDTH), rows(0, 101).nbytes)
        assert_array_equal(to_numpy(array[[0, 9, -1]]), rows(0, 101)[[0, 9, -1]])
        assert_array_equal(kind.load(tmp_path), rows(0, 101))
        array[100] = 7
        with pytest.raises(IndexError):
            array[101]
    assert_array_equal(kind.load(tmp_path), np.vstack([rows(0, 100), np.full(WIDTH, 7)]))


def test_rows_are_converted_and_checked_as_by_scatter(fs, tmp_path, monkeypatch):
    monkeypatch.setattr(growing, "_PIECE_BYTES", 4)
    with fs.array("a.npy", mode="w+", dtype=np.int8, shape=(0, 2)) as array:
        array.append([[1, 2], [3.0, 4]])
        array.append(np.arange(6, dtype=np.int8).reshape(2, 3).T[::-1])
        for bad in ([[1, 300]], [[1, 2.5]], [1, 2, 3], [[1]], 5, np.zeros((1, 1, 2))):
            with pytest.raises(ValueError, match=r"cannot hold|takes a row"):
                array.append(bad)
    assert np.load(tmp_path / "a.npy").tolist() == [[1, 2], [3, 4], [2, 5], [1, 4], [0, 3]]


@pytest.mark.parametrize("dtype", [np.int64, ml_dtypes.bfloat16, "M8[s]", [("shape", "i4"), ("b", "f8")]])
def test_an_array_of_one_axis_takes_items_of_any_type(fs, tmp_path, dtype):
    items = np.arange(12).astype(dtype)
    with fs.array("a.npy", mode="w+", dtype=dtype, shape=(0,)) as array:
        assert (array.append(items[:11]), array.append(items[11])) == (0, 11)
    assert np.load(tmp_path / "a.npy").tobytes() == items.tobytes()
    assert fs.arrays("a.npy")[None] == (items.dtype, (12,))


@pytest.mark.gpu
def test_rows_may_be_on_the_gpu(fs, tmp_path, cupy, torch, monkeypatch):
    monkeypatch.setattr(growing, "_PIECE_BYTES", 1000)
    NPY.save(tmp_path, rows(0, 0))
    with NPY.open(fs, "r+") as array:
        array.append(cupy.asarray(rows(0, 30)))
        array.append(cupy.asfortranarray(cupy.asarray(rows(30, 60))))
        array.append(torch.from_numpy(rows(60, 61)).cuda()[0])
        with pytest.raises(TypeError, match="convert"):
            array.append(cupy.zeros((1, WIDTH), np.int32))
    assert_array_equal(NPY.load(tmp_path), rows(0, 61))


@pytest.mark.gpu
def test_a_graph_follows_the_growth(fs, tmp_path, cupy):
    NPY.save(tmp_path, rows(0, 2))
    ids, out, stream = cupy.array([-1, 1]), cupy.zeros((2, WIDTH), np.float32), cupy.cuda.Stream(non_blocking=True)
    with NPY.open(fs, "r+") as array:
        array.gather(ids, out)
        fs.synchronize()
        with stream:
            stream.begin_capture()
            array.gather(ids, out, stream=stream)
            graph = stream.end_capture()
        array.append(rows(2, 5))
        graph.launch(stream)
        fs.synchronize()
        assert_array_equal(out.get(), rows(0, 5)[[4, 1]])


@any_kind
def test_every_reader_sees_new_rows_in_a_page_that_was_cached(fs, tmp_path, kind):
    kind.save(tmp_path, rows(0, 50))
    out = np.zeros(WIDTH, np.float32)
    with kind.open(fs, "r+") as array:
        handle = int(array)
        array.windows([48], 2)
        array.append(rows(50, 52))
        assert_array_equal(to_numpy(array.windows([49], 3))[0], rows(49, 52))
        fs.launch(read_row, 1, 32, fs, handle, 51, out)
        assert_array_equal(out, rows(51, 52)[0])
        assert array._file.size == (tmp_path / kind.name).stat().st_size
        array.snapshot("copy.npy")
    assert_array_equal(np.load(tmp_path / "copy.npy"), rows(0, 52))


def test_a_cached_header_is_not_left_behind(fs, tmp_path):
    FBIN.save(tmp_path, rows(0, 50))
    with FBIN.open(fs, "r+") as array:
        array.windows([0], 1)
        array.append(rows(50, 52))
        assert fs._parts.calls.read_bytes(array._header.file, 0, 4) == (52).to_bytes(4, "little")


@any_kind
def test_cached_and_written_rows_stay(fs, tmp_path, kind):
    kind.save(tmp_path, rows(0, 0) if kind.name != "a.bin" else rows(0, 1))
    with kind.open(fs, "r+") as array:
        array.append(rows(len(array), 20))
        warm(fs, array)
        array[3] = rows(3, 4) * 2
        array.append(rows(20, 200))
        fetched = fs.stats().bytes_fetched
        assert_array_equal(to_numpy(array[:20]), rows(0, 20) * np.where(np.arange(20) == 3, 2, 1)[:, None])
        assert fs.stats().bytes_fetched == fetched


def test_a_reserve_is_spread_over_the_new_rows(mount, tmp_path):
    fs = mount(cache_bytes=128 << 10)
    (tmp_path / "scan").write_bytes(bytes(256 << 10))
    with fs.array("a.raw", mode="w+", dtype=np.float32, shape=(0, WIDTH), reserve="96KiB") as array:
        array.append(rows(0, 170))
        warm(fs, array)
        with fs.array("scan", dtype=np.uint8) as other:
            other.windows([0], len(other))
        fetched = fs.stats().bytes_fetched
        array[:]
        assert fs.stats().bytes_fetched == fetched


def test_an_append_touches_little_of_a_large_file(fs, tmp_path, monkeypatch):
    steps = []
    watch_steps(monkeypatch, steps.append)
    with fs.array("a.npy", mode="w+", dtype=np.float32, shape=(10**9 - 1, WIDTH)) as array:
        assert array.append(rows(0, 1)) == 10**9 - 1
        assert_array_equal(to_numpy(array[-1]), rows(0, 1)[0])
    assert sum(len(step[1]) for step in steps if step[0] == "write") < 200
    assert np.load(tmp_path / "a.npy", mmap_mode="r").shape == (10**9, WIDTH)
    (tmp_path / "a.npy").unlink()


def test_a_full_npy_header_is_squeezed_and_then_refused(fs, tmp_path):
    npy_with(tmp_path / "a.npy", b"{'descr': '|u1', 'fortran_order': False, 'shape': (9, 1)}", np.ones(9, np.uint8))
    with fs.array("a.npy", mode="r+") as array:
        array.append(np.ones((90, 1)))
        with pytest.raises(ValueError, match=r"no room.*snapshot"):
            array.append([1])
        array.snapshot("b.npy")
    with fs.array("b.npy", mode="r+") as array:
        assert array.append([1]) == 99
    assert np.load(tmp_path / "a.npy").tolist() == [[1]] * 99


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (b"{'descr': '|u1', 'fortran_order': True, 'shape': (1, 9)}    ", "would not describe"),
        (b"{'descr': '|u1', 'fortran_order': False,".ljust(491) + b"'shape': (9, 1)}    ", "two sectors"),
        (b"{'descr': '|u1', 'fortran_order': False, 'shape': (8, 1)}    ", "1 bytes follow"),
        (b"{'descr': '|u1', 'fortran_order': False, 'shape': (9, 0)}    ", "no rows of bytes"),
        (b"{'descr': '|u1', 'fortran_order': False, 'shape': ()}    ", "no rows of bytes"),
    ],
    ids=["fortran", "sectors", "followed", "no bytes", "0-d"],
)
def test_a_npy_file_that_cannot_grow_safely_is_left_alone(fs, tmp_path, text, cause):
    npy_with(tmp_path / "a.npy", text, np.ones(9, np.uint8))
    before = (tmp_path / "a.npy").read_bytes()
    with fs.array("a.npy", mode="r+") as array, pytest.raises(ValueError, match=cause):
        array.append(np.zeros((1, *array.shape[1:]), np.uint8))
    assert (tmp_path / "a.npy").read_bytes() == before


def test_fbin_headers_of_both_widths(fs, tmp_path):
    (tmp_path / "a.fbin").write_bytes(np.array([0, WIDTH], np.uint64).tobytes())
    with FBIN.open(fs, "r+") as array:
        array.append(rows(0, 2))
    assert (tmp_path / "a.fbin").read_bytes() == np.array([2, WIDTH], np.uint64).tobytes() + rows(0, 2).tobytes()
    full = fs.array("a.u8bin", mode="w+", dtype=np.uint8, shape=(2**32 - 1, 1))
    with full, pytest.raises(ValueError, match=r"2\*\*32"):
        full.append([1])
    (tmp_path / "a.u8bin").unlink()


def test_a_raw_array_with_a_count_grows_only_at_the_files_end(fs, tmp_path):
    (tmp_path / "a").write_bytes(b"start" + rows(0, 3).tobytes())
    with fs.array("a", mode="r+", dtype=np.float32, shape=(2, WIDTH), offset=5) as inner:
        with pytest.raises(ValueError, match="96 bytes follow"):
            inner.append(rows(0, 1))
        with fs.array("a", mode="r+", dtype=np.float32, shape=(3, WIDTH), offset=5) as last:
            assert (last.append(rows(3, 4)), last.append(rows(4, 5))) == (3, 4)
            inner.refresh()
            last.refresh()
            assert (len(inner), len(last)) == (2, 5)
    assert (tmp_path / "a").read_bytes() == b"start" + rows(0, 5).tobytes()


def test_other_arrays_are_refused(fs, tmp_path):
    NPY.save(tmp_path, rows(0, 2))
    FBIN.save(tmp_path, rows(0, 2))
    with NPY.open(fs) as array:
        array.snapshot("a.safetensors")
        with pytest.raises(ValueError, match=r'mode="r\+"'):
            array.append(rows(0, 1))
    with pytest.raises(ValueError, match="closed"):
        array.append(rows(0, 1))
    for path, cause in (("a.safetensors", "in a safetensors file"), (["a.npy", "a.fbin"], "a list of shards")):
        with fs.array(path, mode="r+") as array, pytest.raises(ValueError, match=cause):
            array.append(rows(0, 1))


@pytest.mark.parametrize("new", [rows(0, 1), rows(0, 5).astype(np.int32)], ids=["fewer rows", "another dtype"])
def test_a_file_that_was_saved_anew_unnoticed_is_not_appended_to(fs, tmp_path, new):
    NPY.save(tmp_path, rows(0, 2))
    with NPY.open(fs, "r+") as array:
        NPY.save(tmp_path, new)
        with pytest.raises(OSError, match=r"saved anew|lost some") as raised:
            array.append(rows(2, 3))
    assert raised.value.errno == errno.ESTALE
    assert_array_equal(NPY.load(tmp_path), new)


@pytest.mark.parametrize("kind", [NPY, RAW], ids=["npy", "raw"])
def test_threads_and_mounts_that_append_at_once_lose_no_row(mount, tmp_path, kind, monkeypatch):
    monkeypatch.setattr(growing, "_PATIENCE_S", 60)
    kind.save(tmp_path, rows(0, 0))
    one, other, firsts = kind.open(mount(), "r+"), kind.open(mount(), "r+"), {}

    def work(array, start):
        for row in range(start, start + 8, 2):
            firsts[row] = array.append(rows(row, row + 2))

    threads = [threading.Thread(target=work, args=each) for each in ((one, 0), (one, 8), (other, 16))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    stored = kind.load(tmp_path)
    assert (len(stored), len(firsts)) == (24, 12)
    for row, first in firsts.items():
        assert_array_equal(stored[first : first + 2], rows(row, row + 2))
    for array in (one, other):
        assert_array_equal(to_numpy(array[:]), stored[: len(array)])
        array.close()


def test_a_mount_that_holds_the_file_for_gappend_gives_ebusy(mount, tmp_path, monkeypatch):
    monkeypatch.setattr(growing, "_PATIENCE_S", 0.01)
    RAW.save(tmp_path, rows(0, 1))
    other = mount()
    with RAW.open(mount(), "r+") as array:
        with other.open("a.raw", "r+") as file:
            other.launch(append_bytes, 1, 32, other, file.fd, rows(1, 2)[0])
            with pytest.raises(OSError, match="gappend") as raised:
                array.append(rows(2, 3))
        assert (raised.value.errno, array.append(rows(2, 3))) == (errno.EBUSY, 2)
        assert_array_equal(to_numpy(array[:]), rows(0, 3))


def test_the_guide_prints_what_it_shows(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (example,) = examples(ROOT / "notes/guide/growing.md")
    exec(example.code, {})
    assert capsys.readouterr().out == example.output


def test_a_child_that_is_forked_during_an_append_does_not_keep_the_lock(fs, tmp_path, monkeypatch):
    def fork(step):
        if not children:
            children.append(os.fork())
            if not children[0]:
                os.write(told, b"!")
                time.sleep(60)
                os._exit(0)
            os.read(hears, 1)

    RAW.save(tmp_path, rows(0, 0))
    children, (hears, told) = [], os.pipe()
    watch_steps(monkeypatch, fork)
    try:
        with RAW.open(fs, "r+") as array, warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            assert (array.append(rows(0, 1)), array.append(rows(1, 2))) == (0, 1)
    finally:
        os.close(hears)
        os.close(told)
        os.kill(children[0], signal.SIGKILL)
        os.waitpid(children[0], 0)


def test_mounts_of_a_shared_server(mount, serve, tmp_path):
    FBIN.save(tmp_path, rows(0, 2))
    address = serve().address
    with FBIN.open(mount(server=address, max_open=16), "r+") as writer:
        with FBIN.open(mount(server=address, max_open=16)) as reader:
            assert_array_equal(to_numpy(reader[:]), rows(0, 2))
            writer.append(rows(2, 99))
            reader.refresh()
            assert_array_equal(to_numpy(reader[:]), rows(0, 99))
        writer[98] = 1
    assert_array_equal(FBIN.load(tmp_path), np.vstack([rows(0, 98), np.ones(WIDTH)]))
