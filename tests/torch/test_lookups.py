"""What `gather_rows` and the modules return, and what they refuse."""

import copy
import pickle
import subprocess

import numpy as np
import pytest
import torch
from support import python, sampled
from twins import DEVICE, DTYPES, Twins, in_file, new_array, randn, skewed_ids, step, tensor

import gpufs.torch
from gpufs.torch import Embedding, EmbeddingBag, gather_rows


@pytest.mark.long
def test_gpufs_does_not_import_pytorch():
    subprocess.run(**python("import sys, gpufs; assert 'torch' not in sys.modules"), check=True)


def test_ids_may_have_any_shape_type_and_strides(fs):
    twins, ids = Twins(fs), skewed_ids(50, 2, 3, 4)
    for given in (
        ids,
        ids.int(),
        ids.permute(2, 0, 1),
        ids[0, :, ::2],
        ids[0, 0, 0],
        ids[:, :0],
        ids[0, :1].expand(2, 4),
    ):
        twins.backward(given)
        assert torch.equal(gather_rows(twins.array, given), twins.first[given.long()])
    step(*twins.optimizers())
    twins.assert_equal()


@pytest.mark.parametrize("dtype, shape", [(np.int16, (9,)), (np.float64, (9, 2, 3)), (np.bool_, (9, 5))])
def test_gather_rows_takes_any_array(fs, tmp_path, dtype, shape):
    data = np.random.default_rng(0).integers(0, 3, shape).astype(dtype)
    np.save(tmp_path / "a.npy", data)
    torch.testing.assert_close(gather_rows(fs.array("a.npy"), tensor([8, 0])), tensor(data[[8, 0]]))


@pytest.mark.parametrize("mode", ["sum", "mean"])
@pytest.mark.parametrize("padding_idx", [None, -50])
def test_bags_equal_pytorchs(fs, mode, padding_idx):
    twins, ids = Twins(fs, "EmbeddingBag", mode=mode, padding_idx=padding_idx), skewed_ids(50, 110)
    ids[:2] = 0  # A bag of padding alone.
    twins.backward(ids, tensor([0, 0, 2, 3, 3, 32, 100, 110, 110]))
    twins.backward(ids[:24].view(4, 6).T.int())
    twins.backward(ids[:0], tensor([0, 0]))
    assert twins.ours(ids, ids[:0]).shape == (0, 6)
    assert not twins.ours(ids[:0].view(3, 0)).any()
    step(*twins.optimizers())
    twins.assert_equal()


def test_many_bags_of_wide_rows(fs):
    twins = Twins(fs, "EmbeddingBag", width=35, mode="sum")
    twins(skewed_ids(50, 300, 1))


@pytest.mark.parametrize("learned", [False, True])
def test_weights_scale_rows_and_get_a_gradient(fs, learned):
    twins = Twins(fs, "EmbeddingBag", mode="sum", padding_idx=1)
    ids, offsets = skewed_ids(50, 40), tensor([0, 7, 7, 30])
    weights = [randn(40).requires_grad_(learned) for _ in range(2)]
    results = [module(ids, offsets, own) for module, own in zip((twins.ours, twins.theirs), weights, strict=True)]
    for result in results:
        result.backward(randn(4, 6))
    torch.testing.assert_close(*results)
    torch.testing.assert_close(weights[0].grad, weights[1].grad)
    step(*twins.optimizers())
    twins.assert_equal()


def test_an_embeddings_padding_row_is_read_and_never_changed(fs):
    twins = Twins(fs, padding_idx=-1)
    twins.backward(tensor([49, 3, 49]))
    step(*twins.optimizers("SparseAdam"))
    twins.assert_equal()
    assert torch.equal(in_file(fs, twins.array)[49], twins.first[49])


@pytest.mark.parametrize("bad", sampled([-1, 50, -(2**63), 2**32 + 3], [-1, 2**32 + 3]))
@pytest.mark.parametrize("kind", ["Embedding", "EmbeddingBag"])
def test_a_bad_id_touches_no_row_and_raises_by_the_next_step(fs, kind, bad):
    twins = Twins(fs, kind)
    optimizer, _ = twins.optimizers()
    result = twins.ours(tensor([[bad], [7], [bad]]))
    assert not result[0].any()
    result.sum().backward()
    with pytest.raises(IndexError, match="negative" if bad < 0 else f"no row {bad}"):
        step(optimizer, optimizer)
    optimizer.zero_grad()
    assert (in_file(fs, twins.array) != twins.first).any(1).nonzero().tolist() == [[7]]
    twins(tensor([[1]]))


def test_with_no_steps_the_next_lookup_raises(fs):
    array = new_array(fs, randn(5, 2))
    module = Embedding(array)
    module(tensor([-1]))
    with pytest.raises(IndexError, match="negative"):
        module(tensor([0]))
    assert not gather_rows(array, tensor([-2])).any()
    with pytest.raises(IndexError):
        fs.synchronize()


@pytest.mark.parametrize("offsets", [[1, 2], [0, 3, 2], [0, 5], [0, -1]])
def test_wrong_offsets_touch_no_row_and_raise(fs, offsets):
    twins = Twins(fs, "EmbeddingBag")
    optimizer, _ = twins.optimizers()
    twins.ours(tensor([1, 2, 3, 4]), tensor(offsets)).sum().backward()
    with pytest.raises(IndexError, match="offsets"):
        step(optimizer, optimizer)
    twins.assert_equal(changed=False)


def test_wrong_arguments_are_refused_at_once(fs, tmp_path):
    for name, data in {"f": np.zeros((4, 2), "f4"), "i": np.ones((4, 2), "i4"), "flat": np.zeros(4, "f4")}.items():
        np.save(tmp_path / f"{name}.npy", data)
    np.save(tmp_path / "text.npy", np.zeros((4, 2), "S4"))
    floats, ids = fs.array("f.npy"), tensor([1, 2])
    bag = EmbeddingBag(floats, mode="sum")
    for error, match, call in [
        (ValueError, "r\\+", lambda: Embedding(floats, trainable=True)),
        (TypeError, "int32", lambda: Embedding(fs.array("i.npy", mode="r+"), trainable=True)),
        (TypeError, "int32", lambda: EmbeddingBag(fs.array("i.npy"))),
        (TypeError, "S4", lambda: Embedding(fs.array("text.npy"))),
        (ValueError, "shape", lambda: Embedding(fs.array("flat.npy"))),
        (TypeError, "gpufs.Array", lambda: Embedding(4)),
        (TypeError, "gpufs.Array", lambda: gather_rows(randn(4, 2), ids)),
        (ValueError, "padding_idx", lambda: Embedding(floats, padding_idx=4)),
        (ValueError, "mode", lambda: EmbeddingBag(floats, mode="max")),
        (TypeError, "float32", lambda: Embedding(floats)(ids.float())),
        (TypeError, "list", lambda: gather_rows(floats, [1])),
        (ValueError, "offsets", lambda: bag(ids)),
        (ValueError, "offsets", lambda: bag(ids[None], ids)),
        (ValueError, "shape", lambda: bag(ids[None], None, randn(2))),
        (NotImplementedError, "sum", lambda: EmbeddingBag(floats)(ids[None], None, randn(1, 2))),
        (ValueError, "trainable", lambda: gpufs.torch.SGD(bag, 0.1)),
    ]:
        with pytest.raises(error, match=match):
            call()
    assert Embedding(fs.array("i.npy"))(ids).tolist() == [[1, 1]] * 2
    floats.close()
    with pytest.raises(ValueError, match="closed"):
        bag(ids[None])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_short_floats_are_pooled_in_float32(fs, dtype):
    rows = torch.ones(2, 3, dtype=dtype)
    rows[0] = 2048  # Adding 1 to it changes nothing in either dtype.
    result = EmbeddingBag(new_array(fs, rows), mode="sum")(tensor([[0] + [1] * 16]))
    assert (result.dtype, result.tolist()) == (dtype, [[2064] * 3])


@pytest.mark.parametrize("kind", ["Embedding", "EmbeddingBag"])
def test_converting_a_model_changes_its_results_and_not_its_table(fs, kind):
    twins = Twins(fs, kind)
    model = torch.nn.Sequential(twins.ours, torch.nn.Linear(6, 1)).cpu().to(DEVICE).half()
    result = model(tensor([[3]]))
    result.backward()
    step(gpufs.torch.SGD(model, 1.0))
    assert result.dtype == torch.float16
    torch.testing.assert_close(in_file(fs, twins.array)[3], twins.first[3] - model[1].weight[0].float())


def test_a_state_dict_says_where_the_table_is(fs, tmp_path):
    twins = Twins(fs)
    torch.save(torch.nn.Sequential(twins.ours).state_dict(), tmp_path / "model.pt")
    state = torch.load(tmp_path / "model.pt")
    assert [each["path"] for each in state.values()] == ["table.bin"]
    for module in (twins.ours, Embedding(fs.array("./table.bin", dtype=DTYPES[torch.float32], shape=(50, 6)))):
        torch.nn.Sequential(module).load_state_dict(state, assign=True)
    with pytest.raises(ValueError, match=r"other\.bin"):
        torch.nn.Sequential(Twins(fs, name="other.bin").ours).load_state_dict(state)
    twins.backward(tensor([1]))
    step(*twins.optimizers())
    twins.assert_equal()


def test_only_a_frozen_module_can_be_copied(fs):
    frozen = Embedding(new_array(fs, randn(5, 2), "frozen.bin"))
    assert torch.equal(copy.deepcopy(frozen)(tensor([4])), randn(5, 2)[4:])
    with pytest.raises(TypeError, match="snapshot"):
        copy.deepcopy(Twins(fs).ours)
    with pytest.raises(TypeError, match="state_dict"):
        pickle.dumps(frozen)


def test_prefetch_brings_the_rows_and_their_state(fs):
    twins, ids = Twins(fs, rows=400, width=32), tensor([[55, 300], [177, 55]])
    optimizers = twins.optimizers("Adagrad")
    twins.backward(tensor([0]))
    step(*optimizers)
    twins.ours.prefetch(tensor([55, 300, 177, 400]))
    fs.synchronize()
    before = fs.stats()
    twins.backward(ids)
    step(*optimizers)
    fs.synchronize()
    assert fs.stats().misses == before.misses
    twins.assert_equal()
