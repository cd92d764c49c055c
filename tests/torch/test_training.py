"""The optimizers against PyTorch's own, in the loops that users write."""

import gc
import weakref

import pytest
import torch
from support import effort, sampled, scaled
from twins import DEVICE, OPTIMIZERS, Twins, in_file, new_array, randn, skewed_ids, step, tensor

from gpufs.torch import SGD, Adagrad, Embedding, EmbeddingBag, SparseAdam


@pytest.mark.parametrize("name", sampled(OPTIMIZERS, ["SGD", "Adagrad"]))
def test_steps_equal_pytorchs_under_a_scheduler(fs, name):
    twins = Twins(fs, rows=scaled(200, 20_000), width=scaled(5, 130))  # On a GPU, ten times the cache.
    optimizers = twins.optimizers(name, **({} if name == "SGD" else {"eps": 1e-2}), lr=0.01)
    schedulers = [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5) for optimizer in optimizers]
    for seed in range(3):
        twins.backward(skewed_ids(len(twins.array), scaled(effort(100, 600), 30_000), seed=seed), seed=seed)
        step(*optimizers)
        for scheduler in schedulers:
            scheduler.step()
    twins.assert_equal()


@pytest.mark.long
def test_a_table_larger_than_the_cache_trains_to_the_same_bits(mount):
    fs, tables = mount(cache_bytes=scaled(64 << 10, 1 << 20)), []
    for name in "ab":
        twins = Twins(fs, "EmbeddingBag", rows=scaled(600, 50_000), width=32, name=name)
        optimizers = twins.optimizers("SparseAdam", eps=1e-2)
        for seed in range(3):
            twins.backward(skewed_ids(len(twins.array), scaled(200, 20_000), 4, seed=seed), seed=seed)
            step(*optimizers)
        twins.assert_equal()
        tables.append(in_file(fs, twins.array))
    assert torch.equal(*tables)
    assert fs.stats().evictions


@pytest.mark.parametrize("lengths", [[1], [16], [17], [15, 1, 16, 33, 3], [1] * 70 + [40]])
def test_repeats_are_summed_wherever_their_chunks_end(fs, lengths):
    array = new_array(fs, torch.zeros(len(lengths), 2))
    module, ids = Embedding(array, trainable=True), torch.repeat_interleave(tensor(lengths)).flip(0)
    values = torch.arange(2.0 * len(ids), device=DEVICE).view(-1, 2)
    module(ids).backward(values)
    step(SGD(module, 1))
    assert torch.equal(in_file(fs, array), values.new_zeros(array.shape).index_add(0, ids, -values))


def test_rowwise_adagrad_keeps_the_mean_square_of_a_row(fs):
    twins, sums = Twins(fs), torch.zeros(50, 1, device=DEVICE)
    optimizer = Adagrad(twins.ours, 0.1, eps=0.01, rowwise=True)
    for seed in range(2):
        twins.backward(skewed_ids(50, 60, seed=seed))
        step(optimizer)
        gradient, twins.theirs.weight.grad = twins.theirs.weight.grad.to_dense(), None
        sums += gradient.square().mean(1, keepdim=True)
        twins.theirs.weight.data -= 0.1 * gradient / (sums.sqrt() + 0.01)
    twins.assert_equal()
    torch.testing.assert_close(in_file(fs, optimizer._stored()["0.sum"]), sums)


@pytest.mark.parametrize("dtype", sampled([torch.float16, torch.bfloat16], [torch.float16]))
def test_short_floats_are_updated_in_float32(fs, dtype):
    first = randn(20, 5).to(dtype)
    array, exact = new_array(fs, first), torch.nn.Embedding.from_pretrained(first.float(), freeze=False, sparse=True)
    module = Embedding(array, trainable=True)
    optimizers = SparseAdam(module, 0.1), torch.optim.SparseAdam(exact.parameters(), 0.1)
    for seed in range(2):
        ids, values = skewed_ids(20, 30, seed=seed), (randn(30, 5, seed=seed) / 1000).to(dtype)  # Squares underflow.
        module(ids).backward(values)
        exact(ids).backward(values.float())
        step(*optimizers)
        exact.weight.data = exact.weight.data.to(dtype).float()
    torch.testing.assert_close(in_file(fs, array), exact.weight.to(dtype))


@pytest.mark.parametrize("width", sampled([1, 1030], [1]))
def test_rows_may_be_a_word_or_longer_than_a_page(fs, width):
    twins = Twins(fs, "EmbeddingBag", rows=6, width=width)
    twins.backward(tensor([[5, 0], [5, 2]]))
    step(*twins.optimizers("Adagrad"))
    twins.assert_equal()


def test_an_uncached_array_trains(fs):
    array = new_array(fs, torch.zeros(4, 2), cache=False)
    module = EmbeddingBag(array, trainable=True)
    module(tensor([[1, 3]])).sum().backward()
    step(Adagrad(module, 1))
    assert in_file(fs, array)[:, 0].tolist() == [0, -1, 0, -1]


def test_gradients_add_up_over_calls_modules_and_passes(fs):
    twins, ids = Twins(fs), skewed_ids(50, 4, 5)
    bags = EmbeddingBag(twins.array, trainable=True), torch.nn.EmbeddingBag(50, 6, sparse=True)
    bags[1].weight = twins.theirs.weight
    optimizers = SparseAdam([twins.ours, bags[0]], 0.1), torch.optim.SparseAdam(twins.theirs.parameters(), 0.1)
    for module, bag, optimizer in zip((twins.ours, twins.theirs), bags, optimizers, strict=True):
        buffer, values = ids.clone(), randn(4, 5, 6)
        (module(ids[0]) * module(ids[1]) + bag(ids.T)).sum().backward()
        module(buffer).backward(values)
        if module is twins.ours:
            buffer.zero_(), values.zero_()
        optimizer.step()
        optimizer.step()
        module(ids[2]).sum().backward()
        optimizer.step()
    twins.assert_equal()


def test_each_group_has_its_options_and_an_unused_table_takes_no_step(fs):
    one, two, three = (Twins(fs, name=name) for name in "abc")
    ours = SparseAdam([{"params": [one.ours, two.ours]}], 0.1)
    ours.add_param_group({"params": three.ours, "lr": 0.5, "betas": (0.5, 0.6)})
    groups = [{"params": [one.theirs.weight, two.theirs.weight]}, {"params": three.theirs.weight, "lr": 0.5}]
    theirs = torch.optim.SparseAdam([groups[0], groups[1] | {"betas": (0.5, 0.6)}], 0.1)
    for seed, used in enumerate([(one, three), (one, two, three)]):
        for twins in used:
            twins.backward(tensor([1, 2]), seed=seed)
        step(ours, theirs)
    for twins in (one, two, three):
        twins.assert_equal()


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("of_model", [True, False])
def test_zero_grad_drops_the_gradient(fs, of_model, set_to_none):
    twins = Twins(fs)
    optimizers = twins.optimizers()
    for row, steps in [(1, True), (2, False), (3, False), (4, True), (5, False)]:
        twins.backward(tensor([row]))
        for model, optimizer in zip((twins.ours, twins.theirs), optimizers, strict=True):
            if steps:
                optimizer.step()
            (torch.nn.Sequential(model) if of_model else optimizer).zero_grad(set_to_none)
    step(*optimizers)
    twins.assert_equal()


@pytest.mark.parametrize("way", [{"foreach": False}, {"foreach": True}, {"fused": True}], ids=str)
def test_a_dense_optimizer_of_all_the_parameters_does_no_harm(fs, way):
    twins = Twins(fs)
    model = torch.nn.Sequential(twins.ours, torch.nn.Linear(6, 1, device=DEVICE))
    dense, sparse = torch.optim.AdamW(model.parameters(), **way), twins.optimizers()
    for row in (1, 2):
        twins.backward(tensor([row]))
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), 1e-3, float("inf")) == 0
        step(dense, *sparse)
    twins.assert_equal()


def test_nothing_is_kept_unless_the_table_needs_a_gradient(fs):
    twins = Twins(fs, "EmbeddingBag", mode="sum")
    optimizer, ids, weights = twins.optimizers()[0], tensor([[1, 2]]), randn(1, 2).requires_grad_()
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert not twins.ours(ids).requires_grad
    torch.autograd.grad(twins.ours(ids, None, weights).sum(), weights)
    twins.ours.requires_grad_(False)(ids, None, weights).sum().backward()
    gradients = twins.ours._table.gradients
    assert not (gradients._parts or gradients._staged)
    twins.ours.requires_grad_().eval()
    twins.backward(ids + 5)
    step(optimizer, twins.optimizers()[1])
    twins.assert_equal()


@pytest.mark.parametrize("reentrant", [True, False])
def test_activation_checkpoints_count_a_gradient_once(fs, reentrant):
    twins, scale = Twins(fs), randn(6).requires_grad_()
    for module in (twins.ours, twins.theirs):
        inner = torch.utils.checkpoint.checkpoint(
            lambda scale, module=module: module(tensor([1])) * scale, scale, use_reentrant=reentrant
        )
        (inner + module(tensor([2]))).sum().backward()
    step(*twins.optimizers())
    twins.assert_equal()


@pytest.mark.parametrize("unscales", [False, True])
def test_autocast_and_a_grad_scaler_work(fs, unscales):
    twins, linear = Twins(fs, "EmbeddingBag"), torch.nn.Linear(6, 1, device=DEVICE)
    for module, optimizer in zip((twins.ours, twins.theirs), twins.optimizers(), strict=True):
        scaler = torch.amp.GradScaler(DEVICE, init_scale=2.0**18)
        for _ in range(4):  # The first three overflow.
            with torch.autocast(DEVICE, torch.float16):
                loss = linear(module(tensor([[1, 2, 3, 1]]))).float().sum()
            scaler.scale(loss).backward()
            if unscales:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        assert scaler.get_scale() == 2.0**15
    twins.assert_equal()


def test_a_closure_and_a_tensor_rate_work(fs):
    twins = Twins(fs)
    assert SGD(twins.ours, tensor(0.1)).step(lambda: twins.backward(tensor([1])) or 7) == 7
    step(twins.optimizers()[1])
    twins.assert_equal()


def test_wrong_options_are_refused(fs):
    module = Twins(fs).ours
    for error, call in [
        (TypeError, lambda: SGD(module.parameters(), 0.1)),
        (ValueError, lambda: SGD([], 0.1)),
        (ValueError, lambda: SGD(module, -1)),
        (ValueError, lambda: SGD([{"params": module, "momentum": 0.9}], 0.1)),
        (ValueError, lambda: SGD([{"params": module}, {"params": module}], 0.1)),
        (ValueError, lambda: SparseAdam(module, 0.1, betas=(0.9, 1))),
        (ValueError, lambda: Adagrad(module, 0.1, state="../outside")),
    ]:
        with pytest.raises(error):
            call()


@pytest.mark.long
def test_a_dropped_model_frees_its_arrays(fs):
    twins = Twins(fs)
    optimizer = twins.optimizers("Adagrad")[0]
    twins.backward(tensor([1]))
    optimizer.step()
    references = [weakref.ref(each) for each in (twins.ours._table.gradients, *optimizer._stored().values())]
    del twins, optimizer
    gc.collect()
    assert not any(reference() for reference in references)


def test_a_replaced_parameter_is_refused(fs):
    module = Twins(fs).ours
    module._anchor = torch.nn.Parameter(module._anchor.detach().clone())
    with pytest.raises(RuntimeError, match="replaced"):
        module(tensor([1]))
