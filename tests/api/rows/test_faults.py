"""The row cache across a lost server, a timeout, Ctrl-C and wild ids."""

import errno
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from common_kernels import read_by_name
from support import assert_at_rest, make_file, sampled, stop, wait_until

from gpufs.device.tables.rows import NO_ROW
from gpufs.host import gathers

CACHE_BYTES = 256 << 10
HELD, WANTED = np.arange(4), np.arange(2, 7).repeat(8)
any_row = pytest.mark.parametrize("row_bytes", sampled([12, 200, 5000], [200]))


@pytest.fixture(params=sampled(["one kernel", "two kernels"], ["one kernel"]))
def any_size(request, monkeypatch):
    if request.param == "two kernels":
        monkeypatch.setattr(gathers, "SMALL_ITEMS", 1)


def spread(ids, row_bytes):
    """No two of these rows share a cell."""
    return ids * max(1, 128 // row_bytes)


def hold(fs, array, data, cost, ids=HELD):
    """Cache rows, and count the misses. Each is read alone, since one that finds its set locked may pass it by."""
    return sum(cost(fs, array, data, [row]).misses for row in spread(np.unique(ids), data.shape[1]))


def kill(fs):
    stop(fs.server_pid)  # So that it answers nothing while it dies.
    os.kill(fs.server_pid, signal.SIGKILL)


def assert_whole_again(fs, array, data, cost):
    """The rows from before the fault still hit, and those whose fetch it ended can be cached."""
    assert_at_rest(fs)
    assert cost(fs, array, data, spread(HELD, data.shape[1])).bytes_fetched == 0
    assert hold(fs, array, data, cost, WANTED) == 3
    assert cost(fs, array, data, spread(WANTED, data.shape[1])).bytes_fetched == 0


@any_row
@pytest.mark.usefixtures("any_size")
def test_rows_stay_cached_across_a_killed_server(mount, table, cost, row_bytes):
    fs, data = mount(process=True), table(200, row_bytes)
    with fs.array("t.npy") as array:
        hold(fs, array, data, cost)
        kill(fs)
        with pytest.raises(ConnectionResetError):
            array[spread(WANTED, row_bytes)]
        fs.recover()
        assert_whole_again(fs, array, data, cost)


@any_row
def test_rows_that_were_written_over_cached_ones_outlast_a_killed_server(mount, tmp_path, table, cost, row_bytes):
    fs, data = mount(process=True), table(200, row_bytes)
    ids = spread(HELD, row_bytes)
    with fs.array("t.npy", mode="r+") as array:
        hold(fs, array, data, cost)
        array[ids[::2]] = data[ids[::2]] = 7
        kill(fs)
        with pytest.raises(ConnectionResetError):
            array.fsync()
        fs.recover()
        cost(fs, array, data, ids)
        array.fsync()
        assert [hold(fs, array, data, cost) > 0 for _ in range(2)] == [True, False]
    assert (np.load(tmp_path / "t.npy") == data).all()


@any_row
@pytest.mark.parametrize("call", sampled(["gather", "prefetch"], ["prefetch"]))
def test_a_timeout_leaves_no_cell_half_filled(mount, table, cost, row_bytes, call):
    fs, data = mount(process=True, timeout_s=1), table(200, row_bytes)
    with fs.array("t.npy") as array:
        hold(fs, array, data, cost)
        stop(fs.server_pid)
        if call == "prefetch":
            array.prefetch(spread(WANTED, row_bytes))
            wait_until(fs._parts.recovery.has_failed)
            fs._parts.backend.synchronize()  # A warp that is still asleep would take the server's late reply.
        with pytest.raises(OSError) as caught:
            array[spread(WANTED, row_bytes)]
        assert caught.value.errno == errno.ETIMEDOUT
        os.kill(fs.server_pid, signal.SIGCONT)
        fs.recover()
        assert_whole_again(fs, array, data, cost)


@any_row
@pytest.mark.parametrize("call", sampled(["gather", "prefetch"], ["gather"]))
def test_ctrl_c_leaves_no_cell_half_filled(mount, table, cost, monkeypatch, row_bytes, call):
    monkeypatch.setattr(gathers, "SMALL_ITEMS", 1)
    fs, data = mount(process=True, timeout_s=100), table(200, row_bytes)

    def interrupt(requests):
        wait_until(lambda: fs.stats().requests > requests, 90)
        time.sleep(0.2)  # A GPU's prefetch returns at once, and the wait is to have begun.
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with fs.array("t.npy") as array, ThreadPoolExecutor(1) as pool:
        hold(fs, array, data, cost)
        requests = fs.stats().requests
        stop(fs.server_pid)
        with pytest.raises(KeyboardInterrupt):
            pool.submit(interrupt, requests)
            getattr(array, call)(spread(WANTED, row_bytes))
            fs.synchronize()
        assert_whole_again(fs, array, data, cost)


@pytest.mark.gpu
@pytest.mark.usefixtures("any_size")
def test_an_id_whose_offset_wraps_round_to_a_cached_row_is_bad(fs, tmp_path, cost):
    offset, rows = NO_ROW % 512, 8 - NO_ROW // 512  # So NO_ROW, less the bytes from the last row to this id, is row 8.
    data = make_file(tmp_path / "raw", offset + rows * 512)[offset:].reshape(rows, 512)
    with fs.array("raw", dtype=np.uint8, shape=data.shape, offset=offset) as array:
        cost(fs, array, data, np.arange(16))
        with pytest.raises(IndexError):
            array[[0, 2**63 - 1]]


def test_a_reserve_outlasts_a_recovery_and_ends_with_its_array(mount, tmp_path, table, cost):
    fs, data = mount(process=True, cache_bytes=CACHE_BYTES), table(400, 1024)
    scanned = make_file(tmp_path / "scanned", 2 * CACHE_BYTES)

    def misses_after_a_scan(array):
        assert read_by_name(fs, ["scanned"], scanned.size) == [scanned.tobytes()]
        return cost(fs, array, data, np.arange(32)).misses

    with fs.array("t.npy") as plain:
        with fs.array("t.npy", reserve=CACHE_BYTES // 2) as reserved:
            for _ in range(2):
                cost(fs, reserved, data, np.arange(32))
            kill(fs)
            with pytest.raises(ConnectionResetError):
                reserved[300]
            fs.recover()
            assert misses_after_a_scan(reserved) == 0
        assert misses_after_a_scan(plain) == 32


@pytest.mark.parametrize("row_bytes", sampled([200, 1024], [1024]))
def test_reserved_rows_follow_writes_by_another_descriptor(mount, table, cost, row_bytes):
    fs, data = mount(cache_bytes=CACHE_BYTES), table(CACHE_BYTES * 3 // 4 // row_bytes, row_bytes)
    ids = np.linspace(0, len(data) - 1, 24).astype(np.int64)
    with fs.array("t.npy", reserve=CACHE_BYTES // 8 * 7) as reserved, fs.array("t.npy", mode="r+") as writable:
        cost(fs, reserved, data, np.arange(len(data)))
        writable[ids] = data[ids] = ~data[ids]
        cost(fs, reserved, data, ids)
        writable.fsync()
        assert [cost(fs, reserved, data, ids).misses for _ in range(3)][-1] == 0
