"""The GNN example averages sampled neighbours' rows, checks itself, and refuses bad files."""

import os
import tempfile

import common
import gnn
import numpy as np
import pytest
from support import scaled

import gpufs

SMALL = ["--batch", scaled("16", "1000"), "--batches", "2", "--fanout", "3"]
FILES = ["features.npy", "--graph", "indptr.npy", "indices.npy"]
FEATURES = np.array([[1, 2], [30, 40], [500, 600], [np.nan, np.inf]], np.float32)
INDPTR, INDICES = np.array([0, 2, 2, 3, 3], np.int32), np.array([1, 2, 3], np.int32)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, array in (("features", FEATURES), ("indptr", INDPTR), ("indices", INDICES)):
        np.save(name, array)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_means_are_of_the_drawn_neighbours_and_zero_without_any(fs, dtype):
    np.save("features.npy", FEATURES.astype(dtype))
    xp, seeds, draws = common.array_module(fs), np.array([0, 0, 1, 2, 3]), np.array([[0, 1], [5, 7], *[[8, 9]] * 3])
    wanted = [[265, 320], [500, 600], [0, 0], [np.nan, np.inf], [0, 0]]
    arrays = map(xp.asarray, (INDPTR, np.append(INDICES, 0), seeds, draws))
    with fs.array("features.npy") as table:
        means = gnn.aggregate(xp, table, xp.empty((10, 2), dtype), *arrays)
    np.testing.assert_array_equal(common.to_numpy(means), wanted)
    np.testing.assert_array_equal(gnn.reference(FEATURES.astype(dtype), INDPTR, INDICES, seeds, draws)[0], wanted)


def test_it_makes_its_own_data_and_leaves_nothing(capsys, monkeypatch, tmp_path):
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    assert gnn.main(["--nodes", scaled("300", "50000"), "--way", "cache", *SMALL]) == 0
    out = capsys.readouterr().out
    assert "gpufs, cache: ok\n" in out
    assert not os.listdir("temporary")


def test_files_may_be_absolute_or_links_and_a_graph_may_have_no_edges(tmp_path):
    os.symlink("features.npy", "link")
    np.save("indptr.npy", 0 * INDPTR)
    np.save("indices.npy", INDICES[:0])
    assert gnn.main([str(tmp_path / "link"), *FILES[1:], *SMALL]) == 0


def test_a_wrong_row_fails_the_check(capsys, monkeypatch):
    gather = gpufs.Array.gather
    monkeypatch.setattr(gpufs.Array, "gather", lambda table, ids, out: gather(table, ids - 1, out))
    assert gnn.main([*FILES, *SMALL, "--way", "uncached"]) == 1
    assert capsys.readouterr().out.endswith("FAILED\n")


@pytest.mark.parametrize(
    ("name", "array", "message"),
    [
        ("features", FEATURES.astype(np.float64), "must hold a 2-D float16 or float32"),
        ("features", FEATURES.astype(">f4"), "must hold a 2-D"),
        ("features", FEATURES[0], "must hold a 2-D"),
        ("features", np.asfortranarray(FEATURES), "must hold a 2-D"),
        ("features", FEATURES[:0], "is empty"),
        ("indptr", INDPTR[:-1], "must hold 5 offsets"),
        ("indptr", np.array([0, 2, 1, 3, 3]), "must hold 5 offsets"),
        ("indptr", np.array([0, 2, 2, 3, 4]), "must hold 5 offsets"),
        ("indices", INDICES + 1, "must hold ids from 0 to 3"),
        ("indices", INDICES - 2, "must hold ids from 0 to 3"),
        ("indices", INDICES / 1, "must hold a 1-D int32 or int64"),
    ],
)
def test_bad_arrays_are_refused(capsys, name, array, message):
    np.save(name, array)
    assert gnn.main(FILES) == 2
    assert f"{name}.npy {message}" in capsys.readouterr().err


@pytest.mark.parametrize("size", [0, 20, 140])
def test_a_truncated_table_is_refused(capsys, size):
    os.truncate("features.npy", size)
    assert gnn.main(FILES) == 2
    assert "features.npy is not a whole .npy file" in capsys.readouterr().err
