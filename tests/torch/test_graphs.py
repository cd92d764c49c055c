"""Tables under `torch.compile`, and in CUDA graphs."""

import gc
import warnings

import pytest
import torch
from support import ON_GPU, sampled
from twins import DEVICE, OPTIMIZERS, Twins, new_array, randn, skewed_ids, step, tensor

from gpufs.torch import Embedding, gather_rows

any_backend = pytest.mark.parametrize("backend", sampled(["aot_eager", "inductor"], ["aot_eager"]))


@pytest.fixture(autouse=True)
def _forget_compiled():
    yield
    torch.compiler.reset()


@any_backend
def test_gather_rows_compiles_for_each_array(fs, backend):
    compiled = torch.compile(lambda a, ids: gather_rows(a, ids) * 2, fullgraph=True, backend=backend)
    for seed, (width, dtype) in enumerate([(3, torch.float32), (3, torch.float32), (4, torch.bfloat16)]):
        rows, ids = randn(9, width, seed=seed).to(dtype), skewed_ids(9, 2 + seed)
        assert torch.equal(compiled(new_array(fs, rows, f"{seed}.bin"), ids), rows[ids] * 2)


class Model(torch.nn.Module):
    def __init__(self, embedding, mean, weighted):
        super().__init__()
        self.embedding, self.mean, self.weighted = embedding, mean, weighted
        self.scale = torch.nn.Parameter(randn(6))

    def forward(self, ids, offsets, weights):
        twice = self.embedding(ids) + self.embedding(ids)  # The compiler must not merge their gradients.
        pooled = self.mean(ids, offsets) * self.weighted(ids, offsets, weights * self.scale[0])
        return ((twice * self.scale).sum() + pooled.sum()).to(next(self.parameters()).dtype)


def models(fs):
    bags = [Twins(fs, "EmbeddingBag", name=mode, mode=mode, padding_idx=2) for mode in ("mean", "sum")]
    tables = [Twins(fs), *bags]
    return tables, Model(*(twins.ours for twins in tables)), Model(*(twins.theirs for twins in tables))


@any_backend
def test_a_compiled_model_trains_as_pytorchs_does(fs, backend):
    tables, ours, theirs = models(fs)
    compiled = torch.compile(ours, fullgraph=True, backend=backend, dynamic=True)
    optimizers = [optimizer for twins in tables for optimizer in twins.optimizers(lr=0.01)]
    for count in (9, 12):
        inputs = skewed_ids(50, count, seed=count), tensor([0, 4, 4]), randn(count)
        for model in (compiled, theirs):
            model(*inputs).backward()
        torch.testing.assert_close(ours.scale.grad, theirs.scale.grad, rtol=1e-4, atol=1e-4)
    step(*optimizers)
    for twins in tables:
        twins.assert_equal()


@pytest.mark.gpu
def test_the_compilers_own_graphs_lose_no_gradient(fs):
    twins = Twins(fs)
    compiled, optimizers = torch.compile(twins.ours, mode="reduce-overhead"), twins.optimizers()
    for row in range(5):
        for module in (compiled, twins.theirs):
            module(tensor([row, 9])).sum().backward()
        step(*optimizers)
    twins.assert_equal()


def captured(work):
    """Run some work once, as a capture needs, and then capture it."""
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        work()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        result = work()
    return graph, result


@pytest.mark.gpu
def test_gather_rows_reads_the_ids_of_each_replay(fs):
    array, ids = new_array(fs, randn(9, 3)), tensor([0, 1])
    graph, rows = captured(lambda: gather_rows(array, ids))
    ids.copy_(tensor([8, 3]))
    graph.replay()
    assert torch.equal(rows, randn(9, 3)[ids])


@pytest.mark.gpu
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_whole_step_is_replayed(fs, name):
    twins, ids, offsets, values = Twins(fs, "EmbeddingBag"), skewed_ids(50, 40), tensor([0, 9, 20]), randn(3, 6)
    ours, theirs = twins.optimizers(name)
    ours.param_groups[0]["lr"] = lr = tensor(0.1)

    def train(module, optimizer):
        module(ids, offsets).backward(values)
        step(optimizer)

    graph, _ = captured(lambda: train(twins.ours, ours))
    train(twins.theirs, theirs)
    for seed in range(1, 5):
        ids.copy_(skewed_ids(50, 40, seed=seed))
        lr.fill_(0.1 / seed)
        theirs.param_groups[0]["lr"] = 0.1 / seed
        graph.replay()
        train(twins.theirs, theirs)
    twins.assert_equal()


@pytest.mark.gpu
@pytest.mark.parametrize("zeroes", [False, True])
def test_a_replayed_backward_pass_feeds_a_scaler_and_a_step_outside(fs, zeroes):
    twins, ids, values = Twins(fs), tensor([0, 9]), randn(2, 6)
    (ours, theirs), scaler = twins.optimizers(), torch.amp.GradScaler()

    def backward():
        ours.zero_grad()
        scaler.scale((twins.ours(ids) * values).sum()).backward()

    graph, _ = captured(backward)
    for row in range(4):
        ids.copy_(tensor([row, 9]))
        values.copy_(randn(2, 6) * (float("inf") if row == 1 else 1))
        graph.replay()
        scaler.step(ours)
        scaler.update()
        if zeroes:
            twins.ours.zero_grad(set_to_none=False)
        if row != 1:
            twins.theirs(ids).backward(values)
            step(theirs)
    twins.assert_equal()


@pytest.mark.gpu
def test_graphed_callables_are_refused(fs):
    module, ids = Twins(fs).ours, tensor([1])
    with warnings.catch_warnings(action="ignore"), pytest.raises(RuntimeError, match="make_graphed_callables"):
        torch.cuda.make_graphed_callables(module, (ids,))(ids).sum().backward()


@pytest.mark.gpu
def test_a_step_waits_for_nothing_that_it_has_queued(fs):
    twins, ids, offsets = Twins(fs, "EmbeddingBag", padding_idx=3), skewed_ids(50, 5000), tensor([0, 9])
    single, optimizer = Embedding(twins.array, trainable=True), twins.optimizers("SparseAdam")[0]
    for is_held_up in (False, True):
        torch.cuda.synchronize()
        if is_held_up:
            torch.cuda._sleep(2_000_000_000)
        before = torch.cuda.current_stream().record_event()
        (twins.ours(ids, offsets).sum() + single(ids).sum()).backward()
        step(optimizer)
    assert not before.query()


@pytest.mark.long
def test_memory_stays_flat(fs):
    twins, ids, counts = Twins(fs, "EmbeddingBag"), tensor([[1, 2]]), []
    optimizer = twins.optimizers("Adagrad")[0]
    for _ in range(3):
        for _ in range(300 if ON_GPU else 3):
            twins.ours(ids).sum().backward()
            step(optimizer)
            with torch.no_grad():
                twins.ours(ids)
        gc.collect()
        tensors = sum(type(each) is torch.Tensor for each in gc.get_objects())
        counts.append((tensors, torch.cuda.memory_allocated() if DEVICE == "cuda" else 0))
    assert counts[1] == counts[2]
