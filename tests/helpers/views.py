"""Strided arrays where a mount's kernels run, each with a NumPy twin that holds what it should."""

import math

import numpy as np
import pytest
from support import ON_GPU, random_bytes, to_numpy

_MARGIN = 256


def placed(array):
    """A contiguous array's copy where kernels run."""
    return pytest.importorskip("cupy").asarray(array) if ON_GPU else array.copy()


class _OnGpu:
    def __init__(self, address, twin, owner):
        self.shape, self.dtype, self._owner = twin.shape, twin.dtype, owner
        layout = {"shape": twin.shape, "strides": twin.strides, "typestr": f"|V{twin.itemsize}"}
        self.__cuda_array_interface__ = layout | {"data": (address, False), "version": 3}


class View:
    """`array` is what `cut` makes of a contiguous one of random bytes, which starts `shift` bytes out of line."""

    def __init__(self, shape, dtype, cut=lambda whole: whole, shift=0, seed=7):
        size_bytes = math.prod(shape) * np.dtype(dtype).itemsize
        self._expected = random_bytes(size_bytes + 2 * _MARGIN, seed).copy()
        self.twin = cut(self._expected[_MARGIN + shift :][:size_bytes].view(dtype).reshape(shape))
        self._memory = placed(self._expected)
        offset = self.twin.ctypes.data - self._expected.ctypes.data if self.twin.size else 0
        if ON_GPU:
            self.array = _OnGpu(self._memory.__cuda_array_interface__["data"][0] + offset, self.twin, self._memory)
        else:
            self.array = np.ndarray(self.twin.shape, dtype, self._memory, offset, self.twin.strides)

    def check(self):
        """Compare every byte, those around and between the elements too."""
        np.testing.assert_array_equal(to_numpy(self._memory), self._expected)
