"""Where the rows of an `fs.array` come from, and what they come as."""

import numpy as np
import pytest
from support import ON_GPU, any_way, to_numpy

TABLE = np.arange(40_000, dtype=np.int32).reshape(-1, 10)
IDS = [3999, 5, 2000]


@pytest.fixture(autouse=True)
def _table(tmp_path):
    TABLE.tofile(tmp_path / "raw")


def rows_of(fs, **way):
    return fs.array("raw", dtype=TABLE.dtype, shape=TABLE.shape, **way)


@any_way
def test_a_result_is_cupys_on_a_gpu_and_numpys_on_the_simulator(fs, way):
    kind = (pytest.importorskip("cupy") if ON_GPU else np).ndarray
    with rows_of(fs, **way) as array:
        assert {type(rows) for rows in (array[IDS], array[7], array[:2], array[[]], array.gather(IDS))} == {kind}


@pytest.mark.parametrize(
    ("way", "pages", "asks_again"),
    [({}, 3, False), ({"cache": False}, 0, True), ({"pin": True}, 0, False)],
    ids=["cached", "uncached", "pinned"],
)
def test_only_a_cached_array_takes_room_and_only_an_uncached_one_asks_again(fs, way, pages, asks_again):
    with rows_of(fs, **way) as array:
        for _ in range(2):
            before = fs.stats()
            assert (to_numpy(array[IDS]) == TABLE[IDS]).all()
        assert ((fs.stats() - before).requests > 0, fs.stats().misses) == (asks_again, pages)
