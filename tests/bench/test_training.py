"""The benchmarks that change a table, on the simulator."""

import importlib
import os

import numpy as np
import pytest
from support import ON_GPU

import gpufs
from gpufs.bench.groups import recommender, sgd, updates
from gpufs.bench.training import twin, zero_copy

pytestmark = [
    pytest.mark.skipif(ON_GPU, reason="the whole command runs there"),
    pytest.mark.usefixtures("steps_on_the_cpu"),
]

SIZE_KIB = 16


@pytest.fixture(autouse=True)
def _small(monkeypatch, torch):
    importlib.import_module(
        "gpufs.torch"
    )  # Before `run` hides CuPy, which would break the import of PyTorch's compiler.
    monkeypatch.setattr(twin, "_CHUNK_BYTES", 6 << 10)
    monkeypatch.setattr(recommender, "_BOTTOM", (twin.WIDTH,))
    monkeypatch.setattr(recommender, "_SPARSE_FEATURES", 2)
    monkeypatch.setattr(recommender, "_TOP", (8, 1))
    monkeypatch.setattr(recommender, "_TABLE_RATE", 0.1)


def measured(found):
    assert [figure.error for row in found for figure in row.figures if figure.error] == []
    assert all(row.ours.samples for row in found)
    return [row.work for row in found]


def test_rows_are_changed_beside_zero_copy_and_then_flushed_in_the_same_file(run, tmp_path):
    found = run(updates.steady_state, 4 * SIZE_KIB)
    assert [work.rpartition(": ")[2] for work in measured(found)] == ["gather, add, scatter", "scatter_add"]
    assert all(row.peers[0].name == "zero-copy" and row.ratio(row.peers[0]) for row in found)
    before = np.load(tmp_path / twin.FILE)
    [row] = run(updates.flush, 4 * SIZE_KIB)
    assert measured([row]) == ["A flush of 2 KiB of scattered dirty rows"]
    assert row.ours.detail == "2 KiB or more written"
    changes = (np.load(tmp_path / twin.FILE) - before) / twin.UNIT
    assert sorted(changes.sum(axis=1))[-5:] == [0] + 4 * [2 * twin.WIDTH]
    assert os.listdir(tmp_path) == [twin.FILE]


def test_a_lost_update_fails_its_group_and_the_next_gets_a_new_table(run, monkeypatch, tmp_path):
    scatter = gpufs.Array.scatter
    monkeypatch.setattr(gpufs.Array, "scatter", lambda table, ids, rows: scatter(table, ids[1:], rows[1:]))
    with pytest.raises(AssertionError, match="wrong by 2 updates"):
        run(updates.flush, 4 * SIZE_KIB)
    assert not (tmp_path / twin.FILE).exists()


def test_a_peer_that_writes_nothing_fails_alone(run, harness, monkeypatch):
    monkeypatch.setattr(zero_copy.Table, "scatter_add", lambda *arguments, wait: None)
    right, wrong = zero_copy.updates(twin.Twin(harness(SIZE_KIB << 10), distinct=True), updates._WAYS.values())
    assert right.samples and not right.error
    assert not wrong.samples and "wrong by" in wrong.error


def test_sgd_steps_are_timed_beside_wholegraph(run, monkeypatch):
    monkeypatch.setattr(sgd, "COUNTS", (2, 8))
    found = run(sgd.steady_state, SIZE_KIB)
    assert measured(found) == ["An SGD step of 2 Zipf ids", "An SGD step of 8 Zipf ids"]
    assert all(row.hit_rate > 0.5 and row.peers[0].label == "WholeGraph, not installed" for row in found)


def test_memory_is_shown_before_and_after_many_steps(run):
    step, _, client, server = found = run(sgd.long_run, SIZE_KIB // 4)
    assert measured(found)[0] == "10 SGD steps of 2 Zipf ids: a step"
    assert len(step.ours.samples) == 10
    assert all(figure.median > 1 for figure in client.figures + server.figures)


def test_sgd_steps_are_taken_from_the_disk(run):
    found = run(sgd.cold, SIZE_KIB // 2)
    if not found[0].ours.samples and not found[0].ours.error:
        pytest.skip(found[0].ours.detail)
    assert measured(found) == ["Cold disk, an SGD step of 4 Zipf ids", "Cold disk, a flush after 4 such steps"]


def test_a_recommender_trains_its_file_as_it_does_a_table_in_memory(run):
    found = run(recommender.dlrm, SIZE_KIB)
    assert [work.rpartition(", ")[2] for work in measured(found)] == ["with prefetch", "without prefetch"]
    assert all(row.ratio(row.ceiling) for row in found)


def test_a_recommender_whose_file_does_not_learn_fails(run, monkeypatch):
    monkeypatch.setattr("gpufs.torch.SGD.step", lambda optimizer: None)
    with pytest.raises(AssertionError, match="wrong by"):
        run(recommender.dlrm, SIZE_KIB)
