"""The optimizers' files: who may go on with them, and who empties them."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from twins import Twins, in_file, new_array, randn, skewed_ids, step, tensor

from gpufs.torch import SGD, Adagrad, Embedding, SparseAdam

FIXTURE = Path(__file__).parents[1] / "fixtures" / "optimizer-1"


def train(module, optimizer, *seeds):
    for seed in seeds:
        module(skewed_ids(8, 40, seed=seed)).backward(randn(40, 3, seed=seed))
        step(optimizer)


def test_a_resumed_run_equals_an_unbroken_one_bit_for_bit(mount, tmp_path):
    fs = mount()
    whole, broken = (Embedding(new_array(fs, randn(8, 3), name), trainable=True) for name in ("whole", "broken"))
    train(whole, SparseAdam(whole, 0.1), 0, 1)
    expected, optimizer = in_file(fs, whole._table.array), SparseAdam(broken, 0.1)
    train(broken, optimizer, 0)
    torch.save(optimizer.state_dict(), tmp_path / "optimizer.pt")
    fs.close()

    fs = mount()
    array = fs.array("broken", mode="r+", dtype="float32", shape=(8, 3))
    module = Embedding(array, trainable=True)
    optimizer = SparseAdam(module, 7.0)
    optimizer.load_state_dict(torch.load(tmp_path / "optimizer.pt", map_location="cpu"))
    train(module, optimizer, 1)
    assert torch.equal(in_file(fs, array), expected)


def test_a_new_optimizer_starts_from_zeros_and_ends_the_old_run(fs):
    twins = Twins(fs)
    twins.backward(tensor([1]))
    step(*(old := twins.optimizers("Adagrad")))
    saved, new = old[0].state_dict(), twins.optimizers("Adagrad")
    assert in_file(fs, new[0]._stored()["0.sum"]).any()
    twins.backward(tensor([1]), seed=2)
    step(*new)
    twins.assert_equal()

    new[0].load_state_dict(saved)
    twins.backward(tensor([1]))
    for optimizer in (old[0], new[0]):
        with pytest.raises(ValueError, match="no longer hold"):
            optimizer.step()
    twins.assert_equal()


def test_a_state_whose_files_are_gone_or_of_another_rule_is_refused(fs, tmp_path):
    twins = Twins(fs, rows=8, width=3)
    train(twins.ours, optimizer := Adagrad(twins.ours, 0.1), 0)
    saved = optimizer.state_dict()
    for other in (SGD(twins.ours, 0.1), Adagrad(twins.ours, 0.1, rowwise=True)):
        with pytest.raises(ValueError, match="not that of"):
            other.load_state_dict(saved)
    (tmp_path / "table.bin.adagrad.sum").unlink()
    (optimizer := Adagrad(twins.ours, 0.1)).load_state_dict(saved)
    with pytest.raises(ValueError, match="no longer hold"):
        train(twins.ours, optimizer, 1)


def test_a_table_of_a_new_shape_gets_new_files(fs, tmp_path):
    for rows in (9, 8):
        with new_array(fs, randn(rows, 3)) as array:
            Adagrad(Embedding(array, trainable=True), 0.1)
        assert (tmp_path / "table.bin.adagrad.sum").stat().st_size == rows * 3 * 4


def test_each_table_has_its_own_files_in_a_new_folder(fs, tmp_path):
    (tmp_path / "in").mkdir()
    safetensors.torch.save_file({"a": torch.zeros(8, 3), "b": torch.ones(8, 3)}, tmp_path / "in/two.safetensors")
    modules = [Embedding(fs.array("in/two.safetensors", name, mode="r+"), trainable=True) for name in "ab"]
    for folder in ("state/of/run", tmp_path / "state/other"):
        Adagrad(modules, 0.1, state=folder)
        assert len(list((tmp_path / folder).glob("in%2Ftwo.safetensors.*.adagrad.sum"))) == 2
    assert len(list((tmp_path / "in").iterdir())) == 1


def test_files_of_version_1_are_resumed_and_later_ones_refused(fs, tmp_path):
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    array = new_array(fs, torch.zeros(2, 2))
    module = Embedding(array, trainable=True)
    optimizer = Adagrad(module, 1.0)
    state = optimizer.state_dict()
    optimizer.load_state_dict(state | {"state": {0: {"step": torch.tensor(1), "run": 3}}})
    module(tensor([1])).backward(tensor([[4.0, 3.0]]))
    step(optimizer)
    torch.testing.assert_close(in_file(fs, array), tensor([[0, 0], [-4 / 5, -3 / 5]]))

    np.array([2, 3, 2, 2]).tofile(tmp_path / "table.bin.adagrad.run")
    with pytest.raises(ValueError, match="later version"):
        Adagrad(module, 1.0)
