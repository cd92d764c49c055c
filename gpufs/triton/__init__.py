"""Calls for `@triton.jit` kernels. Importing this package is all the set-up. Its submodules are private."""

from gpufs.triton import launching, linking
from gpufs.triton.calls import ggather, gread_row

__all__ = ["ggather", "gread_row"]

launching.install()
linking.install()
