"""Checkpoints: `calls` has the steps, `objects` what is saved, and `folders` where."""

from gpufs.torch.checkpoints.calls import restore, snapshot

__all__ = ["restore", "snapshot"]
