"""`reserve`."""

import errno

import numpy as np
import pytest
from common_kernels import read_by_name
from stores import SettledStore
from support import make_file, to_numpy

CACHE_BYTES = 256 << 10
MOST_BYTES = CACHE_BYTES // 8 * 7


@pytest.fixture
def fs(mount):
    return mount(cache_bytes=CACHE_BYTES, store=SettledStore)


@pytest.fixture
def scan(fs, tmp_path):
    data = make_file(tmp_path / "scanned", 3 * CACHE_BYTES)

    def read():
        assert read_by_name(fs, ["scanned"], data.size) == [data.tobytes()]

    return read


@pytest.mark.parametrize(("reserve", "lost"), [(0, 64), ("128KiB", 0), (MOST_BYTES, 0)])
def test_another_files_scan_leaves_the_rows_of_a_reserved_array(fs, table, cost, scan, reserve, lost):
    data, hot = table(4000, 1024), np.arange(64)
    scan()  # The cache is full from the start.
    with fs.array("t.npy", reserve=reserve) as array:
        for _ in range(3):
            cost(fs, array, data, hot)
        scan()
        assert cost(fs, array, data, hot).misses == lost


def test_nor_can_the_hot_rows_of_another_array_take_them_until_it_is_closed(fs, table, cost):
    data, other, hot = table(400, 4096), table(400, 4096, "other.npy", seed=1), np.arange(24)
    with fs.array("other.npy") as second:

        def misses_of_second():
            return [cost(fs, second, other, np.arange(56)).misses for _ in range(5)][-1]

        misses_of_second()
        with fs.array("t.npy", reserve=CACHE_BYTES // 2) as array:
            cost(fs, array, data, hot)
            assert misses_of_second() >= 16
            assert cost(fs, array, data, hot).misses == 0
        assert misses_of_second() < 8


def test_reserves_may_take_seven_eighths_in_all_and_a_refusal_empties_nothing(fs, table, tmp_path):
    data = table(100, 64)
    with fs.array("t.npy", reserve=MOST_BYTES - 1000):
        with pytest.raises(OSError, match=r"only 1000 B is left.*seven eighths") as raised:
            fs.array("t.npy", mode="w+", dtype=np.uint8, shape=(5, 5), reserve=1001)
        assert raised.value.errno == errno.ENOMEM
        fs.array("t.npy", reserve=1000).close()
    fs.array("t.npy", reserve=MOST_BYTES).close()
    assert (np.load(tmp_path / "t.npy") == data).all()


def test_files_are_read_and_written_beside_the_largest_reserve(fs, table, cost, scan):
    data = table(200, 4096)
    with fs.array("t.npy", mode="r+", reserve=MOST_BYTES) as array:
        cost(fs, array, data, np.arange(100))
        scan()
        array[::7] = data[::7] = 9
        assert (to_numpy(array[:]) == data).all()


@pytest.mark.parametrize("wrong", [{"reserve": -1}, {"reserve": "lots"}, {"reserve": 1, "cache": False}])
def test_a_reserve_that_means_nothing_is_refused(fs, table, wrong):
    table(2, 2)
    with pytest.raises(ValueError, match="reserve"):
        fs.array("t.npy", **wrong)


def test_prefetched_rows_take_idle_frames_beyond_a_small_reserve(fs, table, cost):
    data, old = table(2000, 512), table(64, 4096, "old.npy")
    ids = np.random.default_rng(0).choice(len(data), 100, replace=False)
    with fs.array("old.npy") as array:
        cost(fs, array, old, np.arange(64))
    with fs.array("t.npy", reserve=4096) as array:
        array.prefetch(ids)
        fs.synchronize()
        assert cost(fs, array, data, ids).misses == 0
