"""The C++ search finds every node's depth, checks itself, and says so where it cannot run."""

import bfs
import numpy as np
import pytest

INDPTR, INDICES = np.array([0, 2, 3, 3, 5, 6], np.int32), np.array([1, 0, 3, 0, 2, 0], np.int64)
FILES = ["--graph", "indptr.npy", "indices.npy"]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("indptr", INDPTR)
    np.save("indices", INDICES)


def test_the_reference_finds_depths_and_leaves_what_is_out_of_reach():
    assert bfs.reference(INDPTR, INDICES, 0).tolist() == [0, 1, 3, 2, -1]
    assert bfs.reference(INDPTR, INDICES, 2).tolist() == [-1, -1, 0, -1, -1]


@pytest.mark.parametrize(("flags", "message"), [(["--device", "sim"], "need a GPU"), (["--start", "5"], "node 5")])
def test_what_cannot_be_done_is_refused(capsys, flags, message):
    assert bfs.main([*FILES, *flags]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.gpu
@pytest.mark.parametrize("flags", [FILES, ["--nodes", "30000", "--degree", "20", "--cache-size", "256KiB"]])
def test_it_agrees_with_the_reference(capsys, flags):
    assert bfs.main(flags) == 0
    assert capsys.readouterr().out.endswith("gpufs, cache: ok\n")


@pytest.mark.gpu
def test_a_wrong_depth_fails_the_check(capsys, monkeypatch):
    monkeypatch.setattr(bfs, "SOURCE", bfs.SOURCE.replace("depths[node] + 1", "depths[node] + 2"))
    assert bfs.main(FILES) == 1
    assert "FAILED" in capsys.readouterr().out
