"""The GNN example trains on the feature store, checks itself, and refuses bad files."""

import os
import re
import tempfile

import gnn
import numpy as np
import pytest
import torch
from support import scaled
from torch_geometric.sampler import NodeSamplerInput

import gpufs

SMALL = ["--batch", scaled("16", "1000"), "--batches", "2", "--fanout", "3"]
FILES = ["features.npy", "--graph", "indptr.npy", "indices.npy", "--labels", "labels.npy"]
FEATURES = np.array([[1, 2], [30, 40], [500, 600], [np.nan, np.inf]], np.float32)
INDPTR, INDICES = np.array([0, 2, 2, 3, 3], np.int32), np.array([1, 2, 3], np.int32)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, array in (("features", FEATURES), ("indptr", INDPTR), ("indices", INDICES), ("labels", INDPTR[1:])):
        np.save(name, array)


def test_the_sampler_draws_only_real_edges_and_lists_each_node_once():
    graph = gnn.as_graph_store(*gnn.make_graph(50))
    seeds = torch.arange(0, 50, 7)
    found = gnn.Sampler(graph, [3, 2]).sample_from_nodes(NodeSamplerInput(None, seeds))
    assert found.node[: len(seeds)].equal(seeds) and len(found.node.unique()) == len(found.node)
    edges = set(zip(found.node[found.row].tolist(), found.node[found.col].tolist(), strict=True))
    assert edges <= set(zip(*graph.edge_index.tolist(), strict=True))
    assert (found.col < len(seeds)).sum() == 3 * torch.isin(seeds, graph.edge_index[1]).sum() < len(found.col)


def test_it_makes_its_own_data_learns_and_removes_them(capsys, monkeypatch, tmp_path):
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    assert gnn.main(["--nodes", "16", "--width", "4", "--batches", "16", "--batch", "32", "--way", "cache"]) == 0
    out = capsys.readouterr().out
    first, last = map(float, re.search(r"loss: (.*) at first, (.*) at last", out).groups())
    assert last < 0.8 * first and "gpufs, cache: ok\n" in out
    assert not list(tmp_path.glob("temporary/**/*.npy"))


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
        ("labels", INDICES, "must hold a class for each of the 4 nodes"),
        ("labels", -INDPTR[1:], "must hold ids from 0"),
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
