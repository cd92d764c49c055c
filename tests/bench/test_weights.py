"""The benchmarks of whole checkpoints, on the CPU and a tiny model."""

import pickle
import sys

import pytest
from support import ON_GPU

from gpufs.bench.groups import weights
from gpufs.bench.peers import pytorch

pytestmark = pytest.mark.skipif(ON_GPU, reason="the whole command runs there")


@pytest.fixture(autouse=True)
def _on_the_cpu(monkeypatch, torch):
    monkeypatch.setattr(pytorch, "on_gpu", torch.as_tensor)
    monkeypatch.setitem(sys.modules, "instanttensor", None)


@pytest.mark.parametrize(
    ("benchmark", "others"),
    [
        pytest.param(
            weights.warm_load, {"InstantTensor, not installed": False, "safetensors": True}, marks=pytest.mark.long
        ),
        (weights.small_tensors, {"safetensors": True, "InstantTensor, not installed": False}),
        (weights.cold_load, {"O_DIRECT pread, 64 x 4 MiB": True}),
    ],
    ids=["warm", "small", "cold"],
)
def test_later_calls_and_the_first_are_timed_beside_their_peers(run, benchmark, others):
    found = run(pickle.loads(pickle.dumps(benchmark)), 256)
    if "cannot be evicted" in found[0].ours.detail:
        pytest.skip("the temporary folder is not on a disk")
    later, first = found
    assert first.work == f"{later.work}, first call"
    for row in found:
        assert [figure.error for figure in row.figures if figure.error] == []
        assert {figure.label: bool(row.ratio(figure)) for figure in row.figures[1:]} == others


def test_a_save_is_timed_beside_writes_that_sync_as_it_does(run):
    found = run(weights.save, 256)[::2]
    assert [figure.error for row in found for figure in row.figures if figure.error] == []
    assert [(row.work.split(" ", 3)[3], row.ceiling.detail, bool(row.ratio(row.ceiling))) for row in found] == [
        ("to a new folder", "", True),
        ("over an older checkpoint", "synced", True),
    ]


@pytest.mark.long
def test_one_wrong_value_fails_a_load_or_a_save(run, monkeypatch, torch):
    import gpufs.torch

    def spoiled(tensors):
        name, tensor = next(reversed(tensors.items()))
        (tensor := tensor.clone()).view(torch.int16)[-1, -1] ^= 1
        return tensors | {name: tensor}

    save = gpufs.torch.save
    monkeypatch.setattr(gpufs.torch, "save", lambda tensors, path, **options: save(spoiled(tensors), path, **options))
    for benchmark in (weights.small_tensors, weights.save):
        assert "wrong words" in run(benchmark)[0].ours.error


def test_they_are_skipped_without_pytorch(run, monkeypatch):
    monkeypatch.setattr(pytorch, "why_absent", lambda: "not installed")
    assert [row.ours.detail for row in run(weights.save)] == ["PyTorch: not installed"]
