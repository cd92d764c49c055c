"""`Array.prefetch`."""

import threading

import numpy as np
import pytest
from stores import SettledStore, hooked_store
from support import to_numpy

from gpufs.host import gathers


@pytest.mark.parametrize(("row_bytes", "pin", "small_items"), [(100, False, 1), (512, True, 4096), (9000, False, 1)])
def test_prefetched_rows_hit_and_bad_ids_are_ignored(fs, table, cost, monkeypatch, row_bytes, pin, small_items):
    monkeypatch.setattr(gathers, "SMALL_ITEMS", small_items)
    data, ids = table(400, row_bytes), [3, 399, -2, 3, 150]
    with fs.array("t.npy", pin=pin) as array:
        cost(fs, array, data, [150])
        before = fs.stats()
        assert array.prefetch([*ids, 400, -401]) is None
        array.prefetch([])
        array.prefetch(np.zeros(len(data), bool))
        fs.synchronize()
        counted = fs.stats() - before
        assert counted.read_ahead in (3, 4)  # Two warps that miss row 3 at once may both fetch it.
        assert (counted.misses, counted.hits) == (0, 0)
        assert cost(fs, array, data, ids).bytes_fetched == 0


def test_prefetched_rows_wait_for_their_read_in_a_cache_that_is_full_of_hot_ones(mount, table, cost):
    fs, data = mount(cache_bytes=256 << 10, store=SettledStore), table(640, 4096)
    with fs.array("t.npy") as array:
        for _ in range(4):
            cost(fs, array, data, np.arange(64))
        array.prefetch(slice(320, 344))
        fs.synchronize()
        assert cost(fs, array, data, np.arange(320, 344)).misses <= 1


def test_an_uncached_array_fetches_nothing_and_wrong_ids_are_refused(fs, table):
    table(10, 8)
    with fs.array("t.npy", cache=False) as array:
        before = fs.stats()
        array.prefetch([1, 2])
        fs.synchronize()
        assert (fs.stats() - before).requests == 0
        with pytest.raises(IndexError, match="integers"):
            array.prefetch([0.5])
    with pytest.raises(ValueError, match="closed"):
        array.prefetch([1])


def test_an_error_is_left_for_the_read(mount, table):
    def on_read(offset, length):
        if offset > 100_000:
            raise OSError(5, "")
        return length

    fs, _ = mount(store=hooked_store(on_read)), table(1000, 512)
    with fs.array("t.npy") as array:
        array.prefetch([900])
        fs.synchronize()
        with pytest.raises(OSError, match="Input/output"):
            array[900]


@pytest.mark.gpu
def test_neither_the_host_nor_the_stream_waits_and_the_ids_may_change(mount, table, cupy):
    may_read = threading.Event()

    def on_read(offset, length):
        assert offset < 100_000 or may_read.wait(15)
        return length

    fs, data = mount(store=hooked_store(on_read)), table(1000, 512)
    with fs.array("t.npy") as array, cupy.cuda.Stream(non_blocking=True) as stream:
        ids = cupy.arange(500, 600)
        ids.fill(0)  # Loading a kernel may wait for the GPU.
        ids[:] = cupy.arange(500, 600)
        array.prefetch(ids)
        ids.fill(0)
        stream.synchronize()
        may_read.set()
        fs.synchronize()
        before = fs.stats()
        assert (to_numpy(array[500:600]) == data[500:600]).all()
        assert (fs.stats() - before).misses == 0
        stream.begin_capture()
        with pytest.raises(ValueError, match="cannot be captured"):
            array.prefetch(ids)
        stream.end_capture()
