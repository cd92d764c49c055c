"""The names, argument order and defaults of `gpufs.torch`."""

import inspect

import pytest

import gpufs.torch

SIGNATURES = {
    "gather_rows": lambda a, ids: ...,
    "Embedding": lambda a, *, trainable=False, padding_idx=None, group=None: ...,
    "EmbeddingBag": lambda a, *, mode="mean", trainable=False, padding_idx=None, group=None: ...,
    "SGD": lambda modules, lr: ...,
    "Adagrad": lambda modules, lr, *, eps=1e-10, rowwise=False, state=None: ...,
    "SparseAdam": lambda modules, lr, *, betas=(0.9, 0.999), eps=1e-8, state=None: ...,
    "load": lambda path, *, device=None, keys=None, storage_options=None: ...,
    "save": lambda tensors, path, *, max_shard_size=None, metadata=None: ...,
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_call_keeps_its_arguments(name):
    found = inspect.signature(getattr(gpufs.torch, name)).parameters.values()
    promised = inspect.signature(SIGNATURES[name]).parameters.values()
    assert [one.replace(annotation=one.empty) for one in found] == list(promised)
