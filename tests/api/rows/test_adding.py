"""`Array.scatter_add`, and scatters that do not wait."""

from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from numba import cuda
from support import ON_GPU, sampled, scaled, seeds_from, to_numpy

from gpufs.device.entry import scatter
from gpufs.device.tables import dirty_cells
from gpufs.device.warp.linkage import device

DTYPES = [np.float16, ml_dtypes.bfloat16, np.float32, np.float64, np.int32, np.int64]


def on_device(values):
    return cuda.to_device(values) if ON_GPU else values


@pytest.mark.parametrize("dtype", DTYPES, ids=lambda dtype: dtype.__name__)
@pytest.mark.parametrize("way", sampled([(1, True), (37, True), (2100, True), (37, False)], [(37, True)]), ids=str)
def test_every_repeat_of_an_id_counts(fs, tmp_path, dtype, way):
    width, cache = way
    chance, count = np.random.default_rng(0), scaled(70, 3000)
    table = chance.integers(-4, 5, (count // 3, width)).astype(dtype)
    ids, rows = chance.integers(-len(table), len(table), count), chance.integers(-4, 5, (count, width)).astype(dtype)
    table.tofile(tmp_path / "t")
    with fs.array("t", mode="r+", dtype=dtype, shape=table.shape, cache=cache) as array:
        array.scatter_add(ids, rows)
        array.scatter_add(ids[:5].astype(np.int32), 1)
    np.add.at(table, ids, rows)
    np.add.at(table, ids[:5], dtype(1))
    assert (tmp_path / "t").read_bytes() == table.tobytes()


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_narrow_floats_are_summed_before_they_are_rounded(fs, tmp_path, dtype):
    values = np.array([[2048, 2048, 1, np.inf, 1]], dtype)
    rows = np.array([[0.5, 0.25, np.nan, 1, 2.0**-13]] * 48, dtype)
    values.tofile(tmp_path / "t")
    with fs.array("t", mode="r+", dtype=dtype, shape=values.shape) as array:
        array.scatter_add(np.zeros(48, int), rows)
    expected = (values.astype(np.float32) + rows.astype(np.float32).sum(axis=0)).astype(dtype)
    np.testing.assert_array_equal(np.fromfile(tmp_path / "t", dtype).astype(float), expected[0].astype(float))


def test_concurrent_calls_all_count(mount, tmp_path):
    fs, calls = mount(cache_bytes=256 << 10), scaled(2, 40)
    ids = np.random.default_rng(0).integers(scaled(50, 2000), size=scaled(40, 4000))
    arrays = [fs.array("t.npy", mode="w+", dtype=np.int32, shape=(2000, 128))]
    arrays += [fs.array("t.npy", mode="r+", cache=cache) for cache in (True, False)]

    def add(array):
        stream = cuda.stream() if ON_GPU else None
        for _ in range(calls):
            array.scatter_add(ids, 1, stream=stream)

    with ThreadPoolExecutor() as pool:
        list(pool.map(add, arrays))
    fs.flush()
    assert (3 * calls * np.bincount(ids, minlength=2000) == np.load(tmp_path / "t.npy").T).all()


def add_twice_at_once(mount, monkeypatch, seed):
    """The simulator runs one launch at a time, so here each id is its own winner, and the warps are the calls."""
    monkeypatch.setattr(scatter, "_winner_of", device(lambda batch, rows, winners, index: index))
    with mount(seed=seed) as fs, fs.array(f"{seed}.npy", mode="w+", dtype=np.int32, shape=(32, 8)) as array:
        array.scatter_add(np.arange(96) % 32, 1)
        assert (array[:] == 3).all(), "a sum was lost"


def test_adders_of_one_row_take_turns_by_its_lock(mount, monkeypatch):
    add_twice_at_once(mount, monkeypatch, 0)
    monkeypatch.setattr(dirty_cells, "try_lock", device(lambda fs, inode, offset: True))
    with pytest.raises(AssertionError, match="a sum was lost"):
        for seed in seeds_from(1, 10):
            add_twice_at_once(mount, monkeypatch, seed)


@pytest.mark.parametrize(("call", "expected"), [("scatter", [3, 0, 4]), ("scatter_add", [3, 0, 5])])
def test_a_bad_id_stops_a_call_that_waits_and_is_left_out_of_one_that_does_not(fs, call, expected):
    ids, rows = on_device(np.array([2, 3, 0, -1])), on_device(np.array([1, 2, 3, 4]))
    with fs.array("t.npy", mode="w+", dtype=np.int64, shape=(3,)) as array:
        with pytest.raises(IndexError, match=f"{call}: the array has no row 3"):
            getattr(array, call)(ids, rows)
        assert not to_numpy(array[:]).any()
        getattr(array, call)(ids, rows, wait=False)
        with pytest.raises(IndexError, match=f"{call}: the array has no row 3"):
            fs.synchronize()
        assert to_numpy(array[:]).tolist() == expected


def test_a_wrong_dtype_or_a_read_only_array_is_refused(fs):
    with (
        fs.array("t.npy", mode="w+", dtype=np.uint8, shape=(3,)) as array,
        pytest.raises(TypeError, match="not of uint8"),
    ):
        array.scatter_add([0], [1])
    fs.array("u.npy", mode="w+", dtype=np.int32, shape=(3,)).close()
    with fs.array("u.npy") as array, pytest.raises(ValueError, match="open for reading"):
        array.scatter_add([0], [1])


@pytest.mark.gpu
def test_each_replay_of_a_graph_adds(fs, torch):
    ids, rows = torch.arange(5000, device="cuda") % 500, torch.ones(5000, 16, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with fs.array("t.npy", mode="w+", dtype=np.float32, shape=(500, 16)) as array:
        with torch.cuda.graph(graph):
            array.scatter_add(ids, rows)
        for _ in range(3):
            graph.replay()
        torch.cuda.synchronize()
        assert (to_numpy(array[:]) == 30).all()
