"""PyTorch modules and optimizers for tables that live in files. Its submodules are private."""

from gpufs.torch.checkpoints import restore, snapshot
from gpufs.torch.modules import Embedding, EmbeddingBag
from gpufs.torch.operators import gather_rows
from gpufs.torch.optimizers import SGD, Adagrad, SparseAdam

__all__ = ["SGD", "Adagrad", "Embedding", "EmbeddingBag", "SparseAdam", "gather_rows", "restore", "snapshot"]
