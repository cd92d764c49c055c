import numpy as np
import pytest
from support import random_bytes, to_numpy


@pytest.fixture
def table(tmp_path):
    """Make a .npy file of so many rows of bytes, and return them."""

    def make(rows, row_bytes, name="t.npy", seed=0):
        data = random_bytes(rows * row_bytes, seed).reshape(rows, row_bytes)
        np.save(tmp_path / name, data)
        return data

    return make


@pytest.fixture
def cost():
    """Gather rows, check them, and return what the mount counted meanwhile."""

    def gather(fs, array, data, ids):
        before = fs.stats()
        assert (to_numpy(array[np.asarray(ids)]) == data[ids]).all()
        return fs.stats() - before

    return gather
