"""Written rows stay in the row cache, and reach the file in batches or not at all, with an error."""

import errno
import os
import signal

import numpy as np
import pytest
import script as do
from stores import hooked_store
from support import assert_at_rest, random_bytes, sampled, stop, to_numpy

from gpufs import O_NOCACHE, O_RDONLY, O_RDWR, PROT_READ
from gpufs.device.layout import Inode
from rpc_server.wire.file_io import os_error

CACHE_BYTES = 256 << 10
HEADER = 128
any_row = pytest.mark.parametrize("row_bytes", sampled([4, 100, 512, 4096], [4, 512]))


def change(array, data, ids, seed=1):
    data[ids] = random_bytes((len(ids), data.shape[1]), seed)
    array[ids] = data[ids]


def scattered(count, rows):
    return np.random.default_rng(0).permutation(rows)[:count]


@any_row
def test_rows_are_written_with_no_fetch_and_back_in_batches(fs, tmp_path, table, cost, row_bytes):
    data, ids = table(1000, row_bytes), scattered(64, 1000)
    with fs.array("t.npy", mode="r+") as array:
        before = fs.stats()
        for seed in (1, 2):
            change(array, data, ids, seed)
        cost(fs, array, data, ids)
        assert (fs.stats() - before).requests == 0
        fs.flush()
        flushed = fs.stats() - before
        assert flushed.bytes_written == len(ids) * row_bytes
        assert flushed.requests < len(ids) or row_bytes < 100  # Those lie in one frame.
        assert cost(fs, array, data, ids).bytes_fetched == 0
        assert (np.load(tmp_path / "t.npy") == data).all()


def test_a_write_leaves_other_rows_cached(fs, table, cost):
    data = table(100, 512)
    with fs.array("t.npy", mode="r+") as array:
        for row in range(20, 25):
            cost(fs, array, data, [row])
        change(array, data, [0, 22, 50])
        fs.flush()
        assert cost(fs, array, data, [0, *range(20, 25), 50]).bytes_fetched == 0


def test_a_table_larger_than_the_cache_evicts_its_dirty_rows_in_batches(mount, tmp_path, table, cost):
    fs, data = mount(cache_bytes=CACHE_BYTES), table(1500, 1024)
    with fs.array("t.npy", mode="r+") as array:
        change(array, data, scattered(700, len(data)))
        stats = fs.stats()
        assert stats.bytes_written >= 700 * 1024 - CACHE_BYTES
        assert stats.bytes_written > 4 * 1024 * stats.requests
        cost(fs, array, data, np.arange(0, len(data), 3))
    assert (np.load(tmp_path / "t.npy") == data).all()


def test_pages_and_other_rows_get_room_in_a_cache_that_is_full_of_dirty_rows(mount, tmp_path, table, cost):
    fs, data, other = mount(cache_bytes=CACHE_BYTES), table(80, 4096), table(50, 100, "u.npy")
    third = table(50, 300, "v.npy")
    with fs.array("t.npy", mode="r+") as array, fs.array("u.npy", mode="r+") as late:
        change(array, data, scattered(80, 80))
        change(late, other, [3, 40])
        assert cost(fs, late, other, [3, 40]).requests == 0
        change(array, data, scattered(80, 80), seed=2)
        with fs.array("v.npy") as read_only:
            assert [cost(fs, read_only, third, [7]).hits for _ in range(2)] == [0, 1]
        change(array, data, scattered(80, 80), seed=3)
        (tmp_path / "f").write_bytes(b"abc")
        assert do.run_on(fs, "f", O_RDONLY, do.mmap(3), do.load(), do.munmap()) == [3, b"abc", 0]
    assert (np.load(tmp_path / "t.npy") == data).all()
    assert (np.load(tmp_path / "u.npy") == other).all()


@pytest.mark.parametrize("row_bytes", [4, 128])
def test_a_file_that_is_filled_in_order_goes_back_by_the_page(fs, tmp_path, table, row_bytes):
    data = table(256, row_bytes)
    with fs.array("t.npy", mode="r+") as array:
        change(array, data, np.arange(len(data)))
        before = fs.stats()
        fs.flush()
        assert (fs.stats() - before).requests == 1
    assert (np.load(tmp_path / "t.npy") == data).all()


def test_the_first_rows_of_a_table_stay_in_their_cells_once_they_have_been_read(fs, table, cost):
    data, ids = table(100, 512), np.arange(32)
    with fs.array("t.npy", mode="r+") as array:
        for _ in range(2):
            cost(fs, array, data, ids)
        change(array, data, ids)
        assert fs._parts.tables.inode(array._fd)[1][Inode.DIRTY_PAGES] == 0


@any_row
def test_two_mounts_that_write_neighbouring_rows_keep_each_others(mount, tmp_path, table, cost, row_bytes):
    data, mounts = table(12, row_bytes), (mount(), mount())
    arrays = [fs.array("t.npy", mode="r+") for fs in mounts]
    for array in arrays:
        array[:]
    for first, array in enumerate(arrays):
        change(array, data, np.arange(first, 12, 2), first + 1)
    for array in arrays:
        array.close()
    for fs in mounts:
        with fs.array("t.npy") as array:
            cost(fs, array, data, np.arange(12))


def test_every_other_call_sees_a_dirty_row(fs, table, cost):
    data, offset = table(40, 300), HEADER + 20 * 300
    with fs.array("t.npy", mode="r+") as array, fs.open("t.npy") as file:
        uncached = fs.array("t.npy", cache=False)
        views = do.mmap(300, offset, PROT_READ, file.fd), do.load(), do.munmap()
        reads = (
            lambda: do.run(fs, do.read(300, offset, file.fd))[0],
            lambda: do.run_on(fs, "t.npy", O_RDONLY | O_NOCACHE, do.read(300, offset))[0],
            lambda: do.run(fs, *views)[1],
            lambda: file.read(out := np.zeros(300, np.uint8), offset) and out.tobytes(),
            lambda: to_numpy(uncached[20]).tobytes(),
        )
        for seed, read in enumerate(reads * 2):
            change(array, data, [20], seed)
            assert read() == data[20].tobytes()


def test_a_truncation_keeps_the_dirty_rows_before_it_and_part_of_one(fs, tmp_path, table):
    data, size = table(40, 300), HEADER + 20 * 300 + 7
    with fs.array("t.npy", mode="r+") as array:
        change(array, data, [3, 20, 21, 39])
        do.run_on(fs, "t.npy", O_RDWR, do.truncate(size), do.truncate(HEADER + data.nbytes))
        data.reshape(-1)[size - HEADER :] = 0
        assert (to_numpy(array[:]) == data).all()
    assert (np.load(tmp_path / "t.npy") == data).all()


def test_rows_stay_for_another_try_while_the_disk_is_full(mount, tmp_path, table, cost):
    codes = [errno.ENOSPC]

    def on_write(offset, length):
        if codes:
            raise os_error(codes[0])
        return length

    fs, data = mount(store=hooked_store(on_write=on_write), cache_bytes=CACHE_BYTES), table(400, 2048)
    ids = scattered(40, len(data))
    with fs.array("t.npy", mode="r+") as array:
        change(array, data, ids)
        for call in (fs.flush, array.fsync):
            with pytest.raises(OSError, match=r"t\.npy") as caught:
                call()
            assert caught.value.errno == errno.ENOSPC
            cost(fs, array, data, np.arange(0, len(data), 2))
        assert do.contents(fs, "t.npy", most=6) == b"\x93NUMPY"
        assert_at_rest(fs)
        codes.clear()
    assert (np.load(tmp_path / "t.npy") == data).all()


def test_rows_stay_for_another_try_when_another_program_has_cut_the_file(fs, tmp_path, table):
    data, path = table(40, 512), tmp_path / "t.npy"
    with fs.array("t.npy", mode="r+") as array:
        change(array, data, [3, 30, 39])
        os.truncate(path, HEADER + 30 * 512 + 100)
        with pytest.raises(OSError, match="truncated") as caught:
            fs.flush()
        assert (caught.value.errno, path.stat().st_size) == (errno.EIO, HEADER + 30 * 512 + 100)
        os.truncate(path, HEADER + data.nbytes)
    data[31:39] = 0
    assert (np.load(path) == data).all()


def test_dirty_rows_outlast_a_server_that_dies_as_they_are_evicted(mount, tmp_path, table):
    fs, data = mount(process=True, cache_bytes=CACHE_BYTES), table(200, 4096)
    with fs.array("t.npy", mode="r+") as array:
        change(array, data, scattered(70, 100))
        stop(fs.server_pid)
        os.kill(fs.server_pid, signal.SIGKILL)
        with pytest.raises(ConnectionResetError):
            array[np.arange(100, 140)]
        fs.recover()
        assert_at_rest(fs)
    assert (np.load(tmp_path / "t.npy") == data).all()
