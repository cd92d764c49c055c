"""The graph search finds what the same search in NumPy does, reports true recall, and refuses bad files."""

import os
import re
from pathlib import Path

import common
import nearest
import numpy as np
import pytest
from support import scaled

FILES = ["base.fbin", "--queries", "queries.fbin", "--graph", "graph.ibin", "--beam", "3", "--k", "2"]
BASE = np.array([[0, 0], [1, 0], [2, 0], [2, 0], [3, 0], [9, 0]], np.float32)
GRAPH = np.array([[1, 1, 0], [3, 2, -1], [4, -1, 1], [-1, -1, -1], [2, 3, 4], [0, 1, 2]], np.int32)  # None leads to 5.
QUERIES = np.array([[9, 0], [2, 1]], np.float32)


def save(path, array):
    Path(path).write_bytes(np.array(array.shape, np.uint32).tobytes() + array.tobytes())


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for path, array in (("base.fbin", BASE), ("graph.ibin", GRAPH), ("queries.fbin", QUERIES)):
        save(path, array)


def printed_recall(out):
    return float(re.search(r"recall@\d+: ([\d.]+)", out)[1])


def test_it_makes_its_own_data(capsys):
    assert nearest.main(["--nodes", scaled("300", "50000"), "--way", "cache"]) == 0
    out = capsys.readouterr().out
    assert "gpufs, cache: ok\n" in out
    assert printed_recall(out) >= 0.85


def test_the_reference_breaks_ties_by_id_and_pads_a_short_beam():
    assert nearest.reference(BASE, GRAPH, QUERIES[0], 0, 7) == [4, 2, 3, 1, 0, -1, -1]
    assert nearest.reference(BASE, GRAPH, QUERIES[1], 3, 2) == [3, -1]


def test_ties_repeats_padding_and_more_edges_than_lanes(capsys, tmp_path):
    save("graph.ibin", np.hstack([np.full((6, 31), -1, np.int32), GRAPH]))
    os.symlink("base.fbin", "link.fbin")
    assert nearest.main([str(tmp_path / "link.fbin"), *FILES[1:], "--beam", "7"]) == 0
    assert printed_recall(capsys.readouterr().out) == 0.75


def test_a_wrong_beam_fails_the_check(capsys, monkeypatch):
    reference = nearest.reference
    monkeypatch.setattr(nearest, "reference", lambda *arguments: reference(*arguments)[::-1])
    assert nearest.main(FILES) == 1
    out = capsys.readouterr().out
    assert out.endswith("FAILED\n")
    assert "recall" not in out


def test_a_built_graph_has_good_recall(monkeypatch):
    monkeypatch.setattr(common, "BLOCK_ELEMENTS", 10_000)
    points = nearest.map_bin(nearest.make_base("base.fbin", 5021, 24), ".fbin", np.float32)
    base, queries = points[20:], points[:20]
    graph = nearest.build_graph(base)
    found = np.array([nearest.reference(base, graph, query, 0, 32)[:10] for query in queries])
    truth = nearest.distances(base, queries[:, None]).argsort()[:, :10]
    share = np.mean([np.isin(*pair) for pair in zip(found, truth, strict=True)])
    assert nearest.recall(base, queries, found) == share >= 0.9
    assert nearest.recall(base, queries, truth[::-1]) < 0.1


@pytest.mark.parametrize("count", [1, 6])
def test_a_graph_is_built_for_a_tiny_base(count):
    assert set(nearest.build_graph(BASE[:count]).ravel()) == set(range(count))


@pytest.mark.parametrize(
    ("path", "array", "message"),
    [
        ("base.fbin", BASE.astype(np.float64), "base.fbin is not a whole .fbin file"),
        ("base.fbin", BASE[:0], "base.fbin is not a whole .fbin file"),
        ("base.fbin", BASE + np.float32("nan"), "base.fbin holds numbers that are not finite"),
        ("base.fbin", BASE[:1], "--k no more than"),
        ("queries.fbin", QUERIES[:, :1], "the queries 2 columns"),
        ("graph.ibin", GRAPH[:5], "the graph must have 6 rows"),
        ("graph.ibin", GRAPH + 2, "graph.ibin must hold ids from -1 to 5"),
        ("graph.ibin", GRAPH - 1, "graph.ibin must hold ids from -1 to 5"),
    ],
)
def test_bad_arrays_are_refused(capsys, path, array, message):
    save(path, array)
    assert nearest.main(FILES) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("size", [0, 5, 20])
def test_a_truncated_base_is_refused(capsys, size):
    os.truncate("base.fbin", size)
    assert nearest.main(FILES) == 2
    assert "base.fbin is not a whole .fbin file" in capsys.readouterr().err
