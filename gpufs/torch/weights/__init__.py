"""Loading and saving a model's weights whole, in the files that other libraries use."""

from gpufs.torch.weights.loading import load
from gpufs.torch.weights.saving import save

__all__ = ["load", "save"]
