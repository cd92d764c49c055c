"""What the row cache keeps, and what crosses the link."""

import lanes
import numpy as np
import pytest
from common_kernels import read_by_name
from stores import SettledStore
from support import any_way, make_file, sampled, to_numpy

from gpufs.device.layout import Shape
from gpufs.device.tables.row_frames import LONGEST_ROW_BYTES, shape_for
from gpufs.host import gathers

CACHE_BYTES = 256 << 10
RANDOM = np.random.default_rng(0)


@pytest.fixture
def fs(mount):
    return mount(cache_bytes=CACHE_BYTES, store=SettledStore)


@pytest.fixture(params=["one kernel", "two kernels"])
def any_size(request, monkeypatch):
    """Have a few ids go the way of many, and in several launches."""
    if request.param == "two kernels":
        monkeypatch.setattr(gathers, "SMALL_ITEMS", 1)
        monkeypatch.setattr(gathers, "MOST_ITEMS", 200)


@pytest.mark.parametrize("pin", [False, True])
@pytest.mark.parametrize("row_bytes", sampled([1, 12, 32, 100, 160, 496, 512, 3000, 4096, 4100, 9001], [12, 160, 4100]))
def test_scattered_rows_stay_cached_though_their_pages_would_not(fs, table, cost, row_bytes, pin):
    data = table((4 << 20) // row_bytes, row_bytes)
    ids = np.random.default_rng(1).choice(len(data), min(100, CACHE_BYTES // 6 // row_bytes), replace=False)
    ids[:2] = 0, len(data) - 1
    with fs.array("t.npy", pin=pin) as array:
        first, second = cost(fs, array, data, ids), cost(fs, array, data, ids)
    assert first.bytes_fetched <= len(ids) * max(128, row_bytes * 1.02)
    assert (second.hits, second.bytes_fetched, first.requests == 0) == (len(ids), 0, pin)


@pytest.mark.parametrize("page_bytes", [512, 4096, 2 << 20])
def test_every_row_size_has_cells_that_fit_a_frame_and_fill_half_of_it(page_bytes):
    for row_bytes in [*range(1, 1100), *RANDOM.integers(1, LONGEST_ROW_BYTES, 500).tolist(), LONGEST_ROW_BYTES]:
        shape = shape_for(row_bytes, 1000, page_bytes)
        size, cells = shape & Shape.BYTES_MASK, shape >> Shape.COUNT_SHIFT & Shape.COUNT_MASK
        stride = size + -size % 16
        assert 0.45 * page_bytes < cells * (stride + 16 * (stride < 512)) <= page_bytes
        assert size == row_bytes << (shape >> Shape.GROUP_SHIFT) or page_bytes < row_bytes
    assert shape_for(LONGEST_ROW_BYTES + 1, 5, page_bytes) == shape_for(0, 5, page_bytes) == shape_for(5, 0, 512) == 0


def test_a_table_as_large_as_the_cache_stays_across_closes(fs, tmp_path, cost):
    data = make_file(tmp_path / "raw", CACHE_BYTES).reshape(-1, 2048)
    for misses in (len(data), 0):
        with fs.array("raw", dtype=np.uint8, shape=data.shape) as array:
            assert cost(fs, array, data, np.arange(len(data))).misses == misses


def test_a_kernel_and_the_host_share_the_rows(fs, table, cost):
    data = table(5000, 200)
    ids = RANDOM.choice(len(data), 60, replace=False)
    with fs.array("t.npy") as array:
        cost(fs, array, data, ids[:30])
        before = fs.stats()
        calls = [lanes.read_row(array, row, 200, space=index % 3) for index, row in enumerate([*ids, *ids])]
        assert lanes.run(fs, calls) == [data[row].tobytes() for row in [*ids, *ids]]
        assert (fs.stats() - before).bytes_fetched == 30 * 200
        assert cost(fs, array, data, ids).misses == 0


@any_way
@pytest.mark.usefixtures("any_size")
@pytest.mark.parametrize("row_bytes", [256, 8192])
def test_a_row_that_repeats_crosses_the_link_once_even_if_the_cache_cannot_keep_it(mount, table, cost, way, row_bytes):
    fs, data = mount(cache_bytes=64 * 512, page_bytes=512), table(300, row_bytes)
    distinct = RANDOM.choice(len(data), 90 if row_bytes == 256 else 7, replace=False)
    with fs.array("t.npy", **way) as array:
        ids = np.concatenate([distinct, distinct[::-1] - len(data), [distinct[0]] * 5])
        assert cost(fs, array, data, ids).bytes_fetched == len(distinct) * row_bytes


@any_way
@pytest.mark.usefixtures("any_size")
def test_a_bad_id_among_hits_and_misses_is_named_and_zeroes_only_its_row(fs, table, cost, way):
    data, ids = table(300, 48), np.arange(250)
    with fs.array("t.npy", **way) as array:
        cost(fs, array, data, ids[::2])
        ids[[7, 231]] = 300
        with pytest.raises(IndexError, match="300"):
            array[ids]
        out = np.ones((len(ids), 48), np.uint8)
        array.gather(ids, out)
        with pytest.raises(IndexError, match="300"):
            fs.synchronize()
    assert (out == np.vstack([data, np.zeros(48)])[ids]).all()


@pytest.mark.parametrize("flood", ["a scan", "uniform ids", "a scan of other rows"])
def test_rows_that_seldom_repeat_do_not_flush_hot_ones(fs, table, cost, flood):
    data, other = table(640, 4096), table(1200, 2048, "other.npy")
    hot = RANDOM.choice(len(data), 20, replace=False)
    with fs.array("t.npy") as array, fs.array("other.npy") as second:
        for _ in range(6):
            cost(fs, array, data, hot)
        if flood == "a scan of other rows":
            cost(fs, second, other, np.arange(len(other) // 2))
        else:
            cost(fs, array, data, np.arange(len(data)) if flood == "a scan" else RANDOM.integers(640, size=640))
        assert cost(fs, array, data, hot).misses <= 2


def test_new_hot_rows_take_the_place_of_old_ones(fs, table, cost):
    data = table(640, 4096)
    with fs.array("t.npy") as array:
        for ids, rounds in ((np.arange(64), 4), (np.arange(320, 352), 20)):
            misses = [cost(fs, array, data, ids).misses for _ in range(rounds)]
        assert misses[0] == 32
        assert misses[-1] <= 3


def test_rows_and_pages_take_the_one_cache_from_each_other(fs, table, cost, tmp_path):
    data, other = table(48, 4096), make_file(tmp_path / "f", CACHE_BYTES * 3 // 4)
    with fs.array("t.npy") as array:
        for _ in range(2):
            assert [cost(fs, array, data, np.arange(48)).misses for _ in range(5)][-1] == 0
            for _ in range(4):
                before = fs.stats()
                assert read_by_name(fs, ["f"], other.size) == [other.tobytes()]
            assert (fs.stats() - before).misses == 0


@pytest.mark.parametrize(("row_bytes", "pin"), [(3000, False), (3000, True), (20_000, False)])
def test_a_row_is_all_old_or_all_new_after_another_program_rewrote_it(fs, tmp_path, row_bytes, pin):
    rows = 3 * CACHE_BYTES // 2 // row_bytes
    np.save(tmp_path / "t.npy", np.zeros((rows, row_bytes), np.uint8))
    with fs.array("t.npy", pin=pin) as array:
        array[::2]
        array[::3]
        mapped = np.load(tmp_path / "t.npy", mmap_mode="r+")
        mapped[:] = 1
        mapped.flush()
        seen = to_numpy(array[:])
        assert (seen == seen[:, :1]).all()
        assert pin or set(seen[:, 0]) == {0, 1}
        fs.invalidate("t.npy")
        assert to_numpy(array[:]).all()


@pytest.mark.usefixtures("any_size")
def test_rows_of_no_bytes_still_have_bad_ids(fs, table):
    table(5, 0)
    with fs.array("t.npy") as array:
        assert array[[4, 0]].shape == (2, 0)
        with pytest.raises(IndexError, match="99"):
            array[[1, 99]]


@pytest.mark.gpu
@pytest.mark.parametrize("count", [100, 50_000])
def test_tensors_are_gathered_at_once_and_in_a_graph_whose_ids_change(fs, table, torch, count):
    data = torch.from_numpy(table(3000, 512)).cuda()
    ids, out = torch.randint(3000, (count,), device="cuda"), torch.empty(count, 512, dtype=torch.uint8, device="cuda")
    with fs.array("t.npy") as array:
        assert array.gather(ids, out) is out
        assert out.equal(data[ids])
        assert torch.as_tensor(array[ids.int().reshape(2, -1)], device="cuda").equal(data[ids].reshape(2, -1, 512))
        with pytest.raises(IndexError, match="3000"):
            array[torch.full_like(ids, 3000)]
        with pytest.raises(ValueError, match="shape"):
            array.gather(ids, out[1:])
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            array.gather(ids, out)
        for _ in range(3):
            ids.random_(3000)
            graph.replay()
            assert out.equal(data[ids])
