"""Gathers and scatters with `skip`, `out_ids`, `row_ids`, strided arrays and columns."""

import errno
import math

import numpy as np
import pytest
from support import ON_GPU, effort, random_bytes, sampled, scaled, seeds_from, to_numpy
from views import View, placed

from gpufs.api.ids import named_rows
from gpufs.cuda.buffers import describe
from gpufs.device.entry import strided
from gpufs.device.warp.linkage import device
from gpufs.host import gathers

ROWS = 12


def save(folder, row_shape, dtype=np.uint16, rows=ROWS, name="t.npy"):
    data = random_bytes(rows * math.prod(row_shape) * np.dtype(dtype).itemsize).view(dtype).reshape(rows, *row_shape)
    np.save(folder / name, data)
    return data.copy()


def paged(blocks, row_shape, dtype=np.uint16):
    """An array whose second axis is its blocks, seen with that axis first."""
    return View((row_shape[0], blocks, *row_shape[1:]), dtype, lambda whole: whole.swapaxes(0, 1))


def random_view(chance, shape, dtype):
    """An array of this shape with its axes in any order, and some of them reversed or with gaps."""
    order = chance.permutation(len(shape)) if chance.random() < 0.6 else np.arange(len(shape))
    steps = chance.choice([1, 1, 1, 1, 2, -1], len(shape))
    whole = [shape[axis] * abs(steps[axis]) for axis in order]

    def cut(array):
        return array.transpose(order.argsort())[tuple(slice(None, None, step) for step in steps)]

    return View(whole, dtype, cut, shift=chance.choice([0, 0, 0, 1, 8]))


def open_table(fs, folder, data, way, mode="r"):
    if way == "sharded":
        for index, part in enumerate(np.array_split(data, 3)):
            np.save(folder / f"{index}.npy", part)
        return fs.array([f"{index}.npy" for index in range(3)], mode=mode)
    return fs.array("t.npy", mode=mode, cache=way not in ("uncached", "pinned alone"), pin=way.startswith("pinned"))


def random_case(seed, folder):
    chance = np.random.default_rng(seed)
    shapes = [(), (3,), (5, 3), (4, 2, 16), (256,), (3, 400), (2, 2, 640), (2, 3, 3000)]
    row_shape = shapes[seed % len(shapes)]
    dtype = np.dtype(chance.choice(["u1", "u2", "u4", "V3", "c16"])) if math.prod(row_shape) < 300 else np.dtype("u2")
    count = 3 if math.prod(row_shape) > 5000 and not ON_GPU else int(chance.choice([1, 7, scaled(9, 300)]))
    return chance, save(folder, row_shape, dtype), chance.integers(-3, ROWS, count).astype(chance.choice(["i4", "i8"]))


@pytest.mark.parametrize("seed", seeds_from(0, effort(24, 96)))
def test_any_gather_fills_what_numpy_would_and_nothing_else(fs, tmp_path, monkeypatch, seed):
    chance, data, ids = random_case(seed, tmp_path)
    if seed % 3 == 0:
        monkeypatch.setattr(gathers, "SMALL_ITEMS", 0)
        monkeypatch.setattr(gathers, "MOST_ITEMS", 5 if seed % 2 else 1 << 20)
    way = chance.choice(["cached", "cached", "uncached", "pinned", "pinned alone", "sharded"])
    with open_table(fs, tmp_path, data, way) as array:
        for _ in range(2):
            columns = (
                slice(*sorted(chance.integers(0, data.shape[1] + 1, 2))) if data.ndim > 1 and seed % 5 < 2 else None
            )
            wanted, skip = data[:, columns] if columns else data, chance.choice([None, -1])
            out_ids = chance.integers(-1, 6, len(ids)) if chance.random() < 0.6 else None
            out = random_view(chance, (len(ids) if out_ids is None else 6, *wanted.shape[1:]), data.dtype)
            options = {"skip": skip, "columns": columns, "out_ids": None if out_ids is None else placed(out_ids)}
            assert array.gather(placed(ids), out.array, **options) is out.array
            fs.synchronize()
            for row, place in zip(ids, range(len(ids)) if out_ids is None else out_ids, strict=True):
                if skip not in (row, place):
                    out.twin[place] = wanted[row]
            out.check()


@pytest.mark.parametrize("seed", seeds_from(0, effort(16, 64)))
def test_any_scatter_writes_what_numpy_would(fs, tmp_path, seed):
    chance, data, ids = random_case(seed, tmp_path)
    way, skip = chance.choice(["cached", "cached", "uncached", "sharded"]), chance.choice([None, -1])
    row_ids = chance.integers(-1, 6, len(ids)) if chance.random() < 0.6 else None
    rows = random_view(chance, (len(ids) if row_ids is None else 6, *data.shape[1:]), data.dtype)
    with open_table(fs, tmp_path, data, way, "r+") as array:
        array[ids[:2]]
        options = {"skip": skip, "row_ids": None if row_ids is None else placed(row_ids), "wait": bool(seed % 2)}
        array.scatter(placed(ids), rows.array, **options)
        for row, place in zip(ids, range(len(ids)) if row_ids is None else row_ids, strict=True):
            if skip not in (row, place):
                data[row] = rows.twin[place]
        assert to_numpy(array[ids]).tobytes() == data[ids].tobytes()
    names = ["0.npy", "1.npy", "2.npy"] if way == "sharded" else ["t.npy"]
    assert b"".join(np.load(tmp_path / name).tobytes() for name in names) == data.tobytes()
    rows.check()


@pytest.mark.parametrize("small_items", [0, 100])
def test_a_new_result_has_zeros_where_ids_are_skipped(fs, tmp_path, monkeypatch, small_items):
    monkeypatch.setattr(gathers, "SMALL_ITEMS", small_items)
    data, ids = save(tmp_path, (8,)), np.array([[3, -1], [-1, ROWS - 1]])
    expected = np.where((ids == -1)[..., None], 0, data[ids])
    with fs.array("t.npy") as array:
        for given in ids, placed(ids), ids.tolist():
            np.testing.assert_array_equal(to_numpy(array.gather(given, skip=-1)), expected)
        np.testing.assert_array_equal(to_numpy(array.gather(ids, skip=-1, columns=slice(2, 5))), expected[..., 2:5])
        assert not to_numpy(array.gather([99], skip=99)).any()


def test_a_skip_that_is_a_rows_number_leaves_places_alone(fs, tmp_path):
    data, out = save(tmp_path, (8,)), np.ones((3, 16), np.uint8)
    with fs.array("t.npy") as array:
        array.gather([3, 4, 0], out, out_ids=[0, 1, 2], skip=0)
    np.testing.assert_array_equal(out.view(np.uint16), [data[3], data[4], [257] * 8])


@pytest.mark.parametrize(("places", "skip", "expected"), [([2, -1, 0, 7], -1, [2]), ([2, -1, 0, -4], 5, [-1, 0])])
def test_only_the_named_rows_go_back_to_the_host(places, skip, expected):
    ids = describe(np.array([5, 1, -1, 2]))
    assert named_rows(np, ids, describe(np.array(places)), skip, 3).tolist() == expected
    assert named_rows(np, ids, None, skip, 4).tolist() == [skip != 5, True, skip != -1, True]


def test_rows_with_any_axes_or_no_columns_are_written(fs, tmp_path):
    data = save(tmp_path, [2] * 7, rows=2)
    with fs.array("t.npy", mode="r+") as array:
        array[:] = data.T
        array[np.array([1], np.int16), 2:] = np.zeros((1, 0, *[2] * 6), np.uint16)
    np.testing.assert_array_equal(np.load(tmp_path / "t.npy"), data.T)


def test_a_padded_id_does_not_overwrite_the_last_row(fs, tmp_path):
    data = save(tmp_path, (8,))
    with fs.array("t.npy", mode="r+") as array:
        array.scatter([2, -1, ROWS - 1, -1], np.arange(4, dtype=np.uint16)[:, None], skip=-1)
    data[2], data[-1] = 0, 2
    np.testing.assert_array_equal(np.load(tmp_path / "t.npy"), data)


@pytest.mark.parametrize("cache", [True, False])
def test_columns_are_read_and_written_by_indexing(fs, tmp_path, cache):
    data = save(tmp_path, (6, 4))
    keys = [([3, 1], slice(2, 5)), (4, slice(-2, None)), (slice(2, 4), slice(1), ...), ([1], slice(4, 2))]
    with fs.array("t.npy", mode="r+", cache=cache) as array:
        array[[3]] = data[[3]] = 9
        for key in [*keys, (..., slice(3, 99), slice(None))]:
            np.testing.assert_array_equal(to_numpy(array[key]), data[key], strict=True)
            array[key] = data[key] = data[key] // 2
        np.testing.assert_array_equal(to_numpy(array[:]), data)
    np.testing.assert_array_equal(np.load(tmp_path / "t.npy"), data)


def test_only_the_columns_of_uncached_rows_are_fetched(fs, tmp_path):
    data = save(tmp_path, (2048,))
    with fs.array("t.npy", cache=False) as array:
        before = fs.stats()
        np.testing.assert_array_equal(to_numpy(array[[5, 0, 7], 512:1024]), data[[5, 0, 7], 512:1024])
        assert (fs.stats() - before).bytes_fetched == 3 * 1024


@pytest.mark.parametrize("row_shape", [(4, 32), (4, 1024)])
def test_rows_that_go_to_a_strided_array_are_cached(fs, tmp_path, row_shape):
    data, fetched = save(tmp_path, row_shape), []
    with fs.array("t.npy") as array:
        for _ in range(2):
            out, before = paged(5, row_shape), fs.stats()
            array.gather([7], out.array, out_ids=[3])
            fs.synchronize()
            out.twin[3] = data[7]
            out.check()
            fetched.append((fs.stats() - before).bytes_fetched)
    assert fetched[0] >= data[0].nbytes and fetched[1] == 0


def test_long_blocks_are_saved_in_place_and_restored_by_another_mount(mount, tmp_path):
    row_shape, fs = (4, scaled(4608, 1 << 18)), mount()
    data, cache = save(tmp_path, row_shape, rows=4), paged(5, row_shape)
    with fs.array("t.npy", mode="r+") as array:
        array[[2]]
        array[0, :1] = data[0, :1] = 7  # Dirty pages, which must not land over the block.
        array.scatter(placed(np.array([2, 0, -1])), cache.array, row_ids=placed(np.array([4, 1, 0])), skip=-1)
        data[[2, 0]] = cache.twin[[4, 1]]
        np.testing.assert_array_equal(np.load(tmp_path / "t.npy"), data)
        np.testing.assert_array_equal(to_numpy(array[[2]]), data[[2]])
    other, restored = mount(), paged(3, row_shape)
    with other.array("t.npy") as array:
        array.gather([0, 2], restored.array, out_ids=[2, 0])
        other.synchronize()
    restored.twin[[2, 0]] = data[[0, 2]]
    restored.check()


def test_a_save_in_place_to_a_file_that_was_cut_short_fails(fs, tmp_path):
    save(tmp_path, (2, 9216), rows=2)
    with fs.array("t.npy", mode="r+") as array:
        with (tmp_path / "t.npy").open("r+b") as file:
            file.truncate(1000)
        with pytest.raises(OSError, match="truncated") as caught:
            array.scatter([1], paged(2, (2, 9216)).array, row_ids=[0])
    assert (caught.value.errno, (tmp_path / "t.npy").stat().st_size) == (errno.EIO, 1000)


def test_a_protected_file_is_checked_on_the_way_to_a_strided_array(verifying, protected_bytes):
    data = np.frombuffer(protected_bytes, np.uint16)[: 5 * 2048].reshape(5, 4, 512)
    fs, out = verifying(), paged(3, (2, 512))
    with fs.array("f", dtype=np.uint16, shape=data.shape, cache=False) as array:
        array.gather([1, 4], out.array, out_ids=[2, 0], columns=slice(1, 3))
        fs.synchronize()
        out.twin[[2, 0]] = data[[1, 4], 1:3]
        out.check()
        assert fs.stats().blocks_verified


@pytest.mark.parametrize("small_items", sampled([0, 100], [0]))
@pytest.mark.parametrize("bad", [4, -5, 1 << 40])
def test_an_out_id_out_of_range_is_as_a_bad_id_and_moves_nothing(fs, tmp_path, monkeypatch, bad, small_items):
    monkeypatch.setattr(gathers, "SMALL_ITEMS", small_items)
    data, out = save(tmp_path, (2, 24)), paged(4, (2, 24))
    with fs.array("t.npy") as array:
        array.gather([1, 2, 3], out.array, out_ids=[0, bad, 3])
        with pytest.raises(IndexError, match=f"`out` has no row {bad}, which out_ids names") as caught:
            fs.synchronize()
        array.gather([99], out.array, out_ids=[1])
        with pytest.raises(IndexError, match="the array has no row 99"):
            fs.synchronize()
    out.twin[[0, 3]], out.twin[1] = data[[1, 3]], 0
    out.check()
    assert caught.value.errno == errno.ERANGE


def test_a_row_id_out_of_range_is_as_a_bad_id(fs, tmp_path):
    data, rows = save(tmp_path, (2, 24)), paged(4, (2, 24))
    ids, row_ids = placed(np.array([1, 2, 2])), placed(np.array([0, 3, 4]))
    with fs.array("t.npy", mode="r+") as array:
        with pytest.raises(IndexError, match="`rows` has no row 4, which row_ids names"):
            array.scatter(ids, rows.array, row_ids=row_ids)
        np.testing.assert_array_equal(to_numpy(array[:]), data)
        array.scatter(ids, rows.array, row_ids=row_ids, wait=False)
        with pytest.raises(IndexError, match="no row 4"):
            fs.synchronize()
        data[[1, 2]] = rows.twin[[0, 3]]
        np.testing.assert_array_equal(to_numpy(array[:]), data)


def gather_to_one_place(fs, data):
    out = np.zeros((1, *data.shape[1:]), data.dtype)
    with fs.array("t.npy", cache=False) as array:
        array.gather(np.arange(ROWS), out, out_ids=np.zeros(ROWS, int))
    return (out[0] == data[-1]).all()


def test_the_last_of_repeated_out_ids_wins_only_by_the_table(mount, tmp_path, monkeypatch):
    data = save(tmp_path, (64,))
    assert all(gather_to_one_place(mount(seed=seed), data) for seed in range(4))
    monkeypatch.setattr(strided, "winner_of", device(lambda winners, ids, index: index))
    assert not all(gather_to_one_place(mount(seed=seed), data) for seed in range(4))


def test_arrays_on_the_host_keep_what_is_not_named(fs, tmp_path):
    data, whole = save(tmp_path, (2, 8)), np.ones((2, 5, 8), np.uint16)
    with fs.array("t.npy", mode="r+") as array:
        array.gather([3, -1], whole.swapaxes(0, 1), out_ids=[4, 0], skip=-1)
        np.testing.assert_array_equal(whole[:, 4], data[3])
        array.scatter([0, 1], whole.swapaxes(0, 1), row_ids=[4, 2])
        np.testing.assert_array_equal(to_numpy(array[:2]), [data[3], np.ones_like(data[3])])
        array.gather([-1, 3, -1, -1, -1], whole.swapaxes(0, 1), skip=-1)
    np.testing.assert_array_equal(whole[:, 1], data[3])
    assert (whole[:, [0, 2, 3]] == 1).all()


def test_out_may_hold_its_own_out_ids(fs, tmp_path):
    data = np.arange(ROWS)[::-1] % 8
    np.save(tmp_path / "t.npy", data)
    out = placed(np.arange(8)[::-1].copy())
    with fs.array("t.npy") as array:
        array.gather(np.arange(8), out, out_ids=out)
        fs.synchronize()
    np.testing.assert_array_equal(to_numpy(out), data[:8][::-1])


def test_wrong_arguments_are_refused_by_name(fs, tmp_path):
    save(tmp_path, (4,))
    np.save(tmp_path / "flat.npy", np.arange(4))
    np.save(tmp_path / "deep.npy", np.zeros((1, *[2] * 8), np.uint16))
    out, as_strided = np.zeros((3, 4), np.uint16), np.lib.stride_tricks.as_strided
    with fs.array("t.npy", mode="r+") as array, fs.array("flat.npy") as flat, fs.array("deep.npy") as deep:
        refusals = [
            (ValueError, "overlaps itself", lambda: array.gather([0, 1], as_strided(out, (2, 4), (4, 2)))),
            (ValueError, "overlaps itself", lambda: array.gather([0], as_strided(out, (3, 4), (0, 2)), out_ids=[0])),
            (ValueError, "give that too", lambda: array.gather([0], out_ids=[0])),
            (ValueError, "out_ids must have the shape", lambda: array.gather([0, 1], out, out_ids=[0])),
            (ValueError, r"of the shape \(any, 4\)", lambda: array.gather([0], out[:, :3], out_ids=[0])),
            (ValueError, "row_ids must have the shape", lambda: array.scatter([0, 1], out, row_ids=[0])),
            (ValueError, "rows must be any number", lambda: array.scatter([0], out[0], row_ids=[0])),
            (ValueError, "fits an int64", lambda: array.gather([0], skip=1 << 63)),
            (ValueError, "contiguous", lambda: array.windows([0], 2, out[None, ::2])),
            (ValueError, "8 axes", lambda: deep.gather([0], View([2] * 8, np.uint16, lambda a: a.T[None]).array)),
            (TypeError, "skip", lambda: array.gather([0], skip=0.5)),
            (TypeError, "columns is a slice", lambda: array.gather([0], columns=2)),
            (IndexError, "follow one another", lambda: array.gather([0], columns=slice(0, 4, 2))),
            (IndexError, "second axis", lambda: flat.gather([0], columns=slice(1))),
        ]
        for kind, message, call in refusals:
            with pytest.raises(kind, match=message):
                call()
    assert not out.any()


@pytest.mark.gpu
@pytest.mark.parametrize(("row_shape", "count"), [((4, 64), 8), ((4, 64), 5000), ((4, 8192), 8)])
def test_a_graph_saves_and_restores_by_the_ids_of_each_replay(mount, tmp_path, torch, row_shape, count):
    fs = mount(cache_bytes=64 << 20)
    np.save(tmp_path / "t.npy", np.zeros((2 * count, *row_shape), np.float16))
    cache = torch.empty((row_shape[0], count, row_shape[1]), dtype=torch.float16, device="cuda")
    wide, ids, places = cache.float(), *torch.zeros((2, count), dtype=torch.int64, device="cuda")
    with fs.array("t.npy", mode="r+") as array:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            array.scatter(ids, cache.transpose(0, 1), row_ids=places, skip=-1)
            array.gather(ids, wide.transpose(0, 1), out_ids=places, skip=-1)
        for _ in range(3):
            cache.normal_(), wide.zero_()
            ids.copy_(torch.randperm(2 * count)[:count]), places.copy_(torch.randperm(count))
            ids[0] = -1
            graph.replay()
            fs.synchronize()
            cache[:, places[0]] = 0
            assert torch.equal(wide, cache.float())


@pytest.mark.gpu
@pytest.mark.parametrize("cache", [True, False])
@pytest.mark.parametrize("count", [8, 5000])
def test_a_graph_reads_the_columns_of_each_replays_ids(fs, tmp_path, torch, cache, count):
    data, chance = save(tmp_path, (64,), np.int32, rows=2000), np.random.default_rng(0)
    ids = torch.zeros(count, dtype=torch.int64, device="cuda")
    out = torch.zeros((count, 20), dtype=torch.int32, device="cuda")
    with fs.array("t.npy", cache=cache) as array:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            array.gather(ids, out, columns=slice(3, 23))
        for _ in range(3):
            ids.copy_(torch.from_numpy(chosen := chance.integers(-len(data), len(data), count)))
            graph.replay()
            fs.synchronize()
            np.testing.assert_array_equal(out.cpu().numpy(), data[chosen, 3:23])


@pytest.mark.gpu
def test_pinned_out_ids_may_change_once_their_gather_is_queued(fs, tmp_path, torch):
    data, ids = save(tmp_path, (8,), np.int32), torch.arange(4, device="cuda")
    with fs.array("t.npy") as array:
        for _ in range(2):  # The first launch of a kernel may wait for the GPU, and so hide a late read.
            out = torch.zeros((4, 8), dtype=torch.int32, device="cuda")
            out_ids = torch.tensor([3, 2, 1, 0]).pin_memory()
            torch.cuda._sleep(100_000_000)
            array.gather(ids, out, out_ids=out_ids)
            out_ids.zero_()
            fs.synchronize()
            np.testing.assert_array_equal(out.cpu().numpy(), data[3::-1])
