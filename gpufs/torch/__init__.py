"""PyTorch modules and optimizers for tables that live in files, and whole checkpoints. Its submodules are private."""

from gpufs.torch.checkpoints import restore, snapshot
from gpufs.torch.modules import Embedding, EmbeddingBag
from gpufs.torch.operators import gather_rows
from gpufs.torch.optimizers import SGD, Adagrad, SparseAdam
from gpufs.torch.weights import load, save

__all__ = [
    "SGD",
    "Adagrad",
    "Embedding",
    "EmbeddingBag",
    "SparseAdam",
    "gather_rows",
    "load",
    "restore",
    "save",
    "snapshot",
]
