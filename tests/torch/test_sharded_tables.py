"""Training a table that lies in several files."""

import errno

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from gpufs.torch import Adagrad, Embedding, restore, snapshot  # noqa: E402
from gpufs.torch.claims import claim  # noqa: E402

NAMES = ["a.npy", "b.npy", "c.npy"]
ROWS = np.random.default_rng(0).normal(size=(12, 8)).astype(np.float32)


@pytest.fixture(autouse=True)
def _shards(tmp_path):
    for name, part in zip(NAMES, np.split(ROWS, [5, 5]), strict=True):
        np.save(tmp_path / name, part)


def test_it_trains_as_pytorchs_does_and_is_restored(fs, tmp_path):
    ours = Embedding(array := fs.array(NAMES, mode="r+"), trainable=True)
    theirs = torch.nn.Embedding.from_pretrained(torch.tensor(ROWS), freeze=False, sparse=True)
    optimizers = Adagrad([ours], lr=0.1), torch.optim.Adagrad(theirs.parameters(), lr=0.1)

    def step(module, optimizer, ids):
        optimizer.zero_grad()
        module(torch.tensor(ids)).square().sum().backward()
        optimizer.step()

    step(ours, optimizers[0], [0, 5, 11, 5])
    snapshot(tmp_path / "checkpoint", ours, optimizers[0])
    step(ours, optimizers[0], [1, 5, 6])
    restore(tmp_path / "checkpoint", ours, optimizers[0])
    step(ours, optimizers[0], [4, 5])
    with torch.sparse.check_sparse_tensor_invariants():
        for ids in [0, 5, 11, 5], [4, 5]:
            step(theirs, optimizers[1], ids)
    array.close()
    found = np.concatenate([np.load(tmp_path / name) for name in NAMES])
    np.testing.assert_allclose(found, theirs.weight.detach(), rtol=1e-5)


@pytest.mark.parametrize("rival", [NAMES[::-1], "c.npy"], ids=["another list", "one shard"])
def test_no_shard_has_two_trainers(mount, monkeypatch, rival):
    monkeypatch.setattr("gpufs.torch.claims._PATIENCE_S", 0)
    first, second = mount().array(NAMES, mode="r+"), mount().array(rival, mode="r+")
    for holder, other in (first, second), (second, first):
        held = claim(holder)
        with pytest.raises(OSError, match="training these rows") as caught:
            claim(other)
        assert caught.value.errno == errno.EBUSY
        held.close()
