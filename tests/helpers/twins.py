"""A table in a file beside PyTorch's own in memory, to be used alike and compared."""

import ml_dtypes
import numpy as np
import torch
from support import ON_GPU

import gpufs.torch

DEVICE = "cuda" if ON_GPU else "cpu"
DTYPES = {torch.float32: np.float32, torch.float16: np.float16, torch.bfloat16: ml_dtypes.bfloat16}
OPTIMIZERS = "SGD", "Adagrad", "SparseAdam"


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE)


def tensor(values, **options):
    return torch.tensor(values, device=DEVICE, **options)


def skewed_ids(rows, *shape, seed=0):
    return tensor((np.random.default_rng(seed).zipf(1.3, shape) - 1) % rows)


def new_array(fs, values, name="table.bin", **options):
    """Save a tensor as a raw file, and open it for writing."""
    values.cpu().view(torch.uint8).numpy().tofile(f"{fs.root}/{name}")
    return fs.array(name, mode="r+", dtype=DTYPES[values.dtype], shape=values.shape, **options)


def in_file(fs, array):
    """What another program would find in an array's file."""
    fs.flush()
    data = np.fromfile(f"{fs.root}/{array._file.name}", np.uint8, offset=array._layout.offset)
    return torch.from_numpy(data).view(getattr(torch, array.dtype.name)).view(array.shape).to(DEVICE)


class Twins:
    """`ours` and `theirs`, with equal rows. Calling it gives both their results, which must be close."""

    def __init__(self, fs, kind="Embedding", rows=50, width=6, name="table.bin", **options):
        self.fs, self.first = fs, randn(rows, width, seed=rows)
        self.array = new_array(fs, self.first, name)
        self.ours = getattr(gpufs.torch, kind)(self.array, trainable=True, **options)
        self.theirs = getattr(torch.nn, kind).from_pretrained(self.first.clone(), freeze=False, sparse=True, **options)

    def optimizers(self, name="SGD", lr=0.1, **options):
        ours = getattr(gpufs.torch, name)(self.ours, lr, **options)
        return ours, getattr(torch.optim, name)(self.theirs.parameters(), lr, **options)

    def __call__(self, *inputs):
        results = self.ours(*inputs), self.theirs(*inputs)
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
        return results

    def backward(self, *inputs, seed=1):
        for result in self(*inputs):
            result.backward(randn(*result.shape, seed=seed))

    def assert_equal(self, changed=True):
        rows = in_file(self.fs, self.array)
        torch.testing.assert_close(rows, self.theirs.weight.detach(), rtol=1e-4, atol=1e-4)
        assert torch.equal(rows, self.first) != changed


def step(*optimizers):
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
