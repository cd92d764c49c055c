"""`Array.scatter`: which of the ids that repeat wins, and which values it refuses to convert."""

import ml_dtypes
import numpy as np
import pytest
from support import ON_GPU, scaled, to_numpy

from gpufs.device.entry import winners
from gpufs.device.warp.hashing import mix
from gpufs.host.casts import cast_rows, cast_values
from gpufs.host.workspace import Workspace

RECORD = np.dtype([("id", "i1"), ("x", "f2", (2,)), ("name", "S2")])


def assigned(table, ids, rows):
    """NumPy does not promise that the last wins."""
    for row, values in zip(ids, rows, strict=True):
        table[row] = values
    return table


@pytest.mark.parametrize(("width", "count", "dtype"), [(3, 300, "i4"), (1100, 20, "i8"), (1, 1, "i8"), (1, 33, "i4")])
def test_the_last_of_the_ids_for_one_row_wins(fs, tmp_path, width, count, dtype):
    count, chance = scaled(count, 100 * count), np.random.default_rng(0)
    table = np.zeros((count // 4 + 1, width), np.int32)
    ids = chance.integers(-len(table), len(table), count, dtype)
    rows = chance.integers(1, 1 << 30, (count, width), np.int32)
    with fs.array("t.npy", mode="w+", dtype=table.dtype, shape=table.shape) as array:
        array[ids] = rows
    assert (np.load(tmp_path / "t.npy") == assigned(table, ids, rows)).all()


@pytest.mark.parametrize("stride", [1, 512, 4096 * 1024, 832_040, 1 << 31, (1 << 31) + 1, 3 << 33])
def test_rows_at_any_stride_take_few_probes(stride):
    count = 4096
    slots, taken, probes = winners.table_for(count)[0], set(), 0
    for row in range(count):
        probe = mix.py_func(128 + row * stride)
        assert 0 <= probe < 1 << 63
        while probe % slots in taken:
            probe, probes = probe + 1, probes + 1
        taken.add(probe % slots)
    assert probes < count  # Random rows take half as many.


@pytest.mark.skipif(ON_GPU, reason="a GPU has real captures")
def test_as_in_a_capture_a_bad_id_is_left_out_and_raised_later(fs, tmp_path, monkeypatch):
    monkeypatch.setattr(Workspace, "capturing", True)
    with fs.array("t.npy", mode="w+", dtype=np.int64, shape=(3,)) as array:
        array.scatter(np.array([2, 3, 0, -1]), np.array([1, 2, 3, 4]))
        with pytest.raises(IndexError, match="scatter: the array has no row 3"):
            fs.synchronize()
    assert np.load(tmp_path / "t.npy").tolist() == [3, 0, 4]


@pytest.mark.gpu
@pytest.mark.parametrize("width", [3, 1100])
def test_the_last_id_wins_at_every_replay(fs, torch, width):
    chance, table = np.random.default_rng(0), np.zeros((500, width), np.float32)
    ids, rows = torch.zeros(5000, dtype=torch.int64, device="cuda"), torch.zeros(5000, width, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with fs.array("t.npy", mode="w+", dtype=table.dtype, shape=table.shape) as array:
        with torch.cuda.graph(graph):
            array.scatter(ids, rows)
        for most in (500, 1, 40, 500):
            new_ids, new_rows = chance.integers(-most, most, len(ids)), chance.random(rows.shape, np.float32)
            ids.copy_(torch.from_numpy(new_ids))
            rows.copy_(torch.from_numpy(new_rows))
            graph.replay()
            torch.cuda.synchronize()
            assert (to_numpy(array[:]) == assigned(table, new_ids, new_rows)).all()
        ids[0] = 500
        graph.replay()
        with pytest.raises(IndexError, match="no row 500"):
            fs.synchronize()
    graph.replay()
    with pytest.raises(OSError, match="not an open array"):
        fs.synchronize()


def cast(rows, dtype):
    is_pythons = isinstance(rows, list | tuple)
    return cast_values(rows, np.dtype(dtype)) if is_pythons else cast_rows(np.asarray(rows), np.dtype(dtype))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("rows", "dtype"),
    [
        (3.0, "i1"),
        ([True, 0, 1.0], "?"),
        ([2**63 + 1, 1.0], "u8"),
        (np.array([255, 0]), "u1"),
        ([0.1, np.inf, np.nan, 1e-30], "f2"),
        (2**70, "f4"),
        (1 + 0j, "c8"),
        ([0.1, np.nan, 448], ml_dtypes.float8_e4m3fn),
        (np.array([0.1, 300], ml_dtypes.bfloat16), "f2"),
        (np.array([3], ml_dtypes.bfloat16), "i1"),
        (5.5, ml_dtypes.float4_e2m1fn),
        (-8, ml_dtypes.int4),
        (["ab", "c"], "S2"),
        (b"ab", "V2"),
        (["2020-01-02", "NaT"], "M8[D]"),
        (np.array(["2020-01-02", "NaT"], "M8[s]"), "M8[D]"),
        ([(1, (0.1, 2), "a"), (-2, (3, 4), b"bc")], RECORD),
        (np.array([(1, 2.5, "a")], "i8,f8,U5"), RECORD),
        (0, RECORD),
    ],
    ids=repr,
)
def test_a_value_that_the_dtype_holds_is_converted_as_by_numpy(rows, dtype):
    assert cast(rows, dtype).tobytes() == np.asarray(rows, dtype).tobytes()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("rows", "dtype"),
    [
        (300.7, "i1"),
        (2.5, "i8"),
        ([1, 2.5], "i8"),
        (np.array([1, 300]), "i1"),
        (np.array([-1], "i1"), "u1"),
        (np.array([2**63], "u8"), "i8"),
        (2**70, "i8"),
        ([np.nan], "i4"),
        (np.array([np.inf]), "i4"),
        (2, "?"),
        (1e5, "f2"),
        (np.array([70_000]), "f2"),
        (1 + 1j, "f4"),
        (1e300j, "c8"),
        (500, ml_dtypes.float8_e4m3fn),
        (np.inf, ml_dtypes.float8_e4m3fn),
        (100, ml_dtypes.float4_e2m1fn),
        (8, ml_dtypes.int4),
        ("abc", "S2"),
        (b"abc", "V2"),
        (np.zeros(1, "V1"), "u1"),
        (np.array(["2020-01-02T03"], "M8[s]"), "M8[D]"),
        ([(300, (1, 2), "a")], RECORD),
        (np.array([(1, 1e9, "a")], "i8,f8,U5"), RECORD),
        (np.zeros(1, "i8,f8"), RECORD),
    ],
    ids=repr,
)
def test_a_value_that_would_change_is_refused(rows, dtype):
    with pytest.raises((ValueError, TypeError), match=r"cannot hold|the rows (are|have)"):
        cast(rows, dtype)


def test_a_value_that_is_refused_in_a_late_piece_leaves_all_unwritten(fs, tmp_path, monkeypatch):
    monkeypatch.setattr("gpufs.api.given_rows._PIECE_BYTES", 100)
    with fs.array("t.npy", mode="w+", dtype=np.int8, shape=(5,)) as array:
        for rows in (300.7, np.array([1, 2, 3, 4, 300.7]), [1, 2, 3, 4, 300.7]):
            with pytest.raises(ValueError, match=r"int8, cannot hold"):
                array[:] = rows
    assert not np.load(tmp_path / "t.npy").any()
