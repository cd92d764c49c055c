import numpy as np
import pytest


@pytest.fixture
def table(tmp_path):
    """The rows of "table.npy", which are several times the cache of `fs`."""
    rows = np.random.default_rng(0).integers(-999, 999, (20_000, 32)).astype(np.float32)
    np.save(tmp_path / "table.npy", rows)
    return rows
