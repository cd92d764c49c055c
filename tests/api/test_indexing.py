"""Indexing an array by a tuple, and arrays with no axis. What they do must be what NumPy does."""

import numpy as np
import pytest
from numba import cuda
from support import any_way, to_numpy

from gpufs import gread_row

TABLE = np.arange(120, dtype=np.float32).reshape(12, 2, 5)
ALL = slice(None)


def test_a_tuple_that_takes_whole_rows_picks_them(fs, tmp_path):
    table = TABLE.copy()
    np.save(tmp_path / "t.npy", table)
    keys = [([3, -1], ALL), ([3, 1], ...), (4, ALL, ALL), (slice(2, 9, 3), ..., ALL), (), (..., ALL), ((1, 2),)]
    with fs.array("t.npy", mode="r+") as array:
        for key in [*keys, np.where(table[:, 0, 0] > 70)]:
            np.testing.assert_array_equal(to_numpy(array[key]), table[key], strict=True)
            array[key] = table[key] = table[key] + 1000
        np.testing.assert_array_equal([to_numpy(row) for row in array], table)
    np.testing.assert_array_equal(np.load(tmp_path / "t.npy"), table)


def test_a_tuple_that_would_take_parts_of_rows_is_refused(fs, tmp_path):
    np.save(tmp_path / "t.npy", TABLE)
    causes = {
        "rows alone": [
            ([1], 0),
            ([1], ALL, slice(1)),
            (..., 0),
            ([1], None),
            ([1], np.arange(2)),
        ],
        "follow one another": [(1, slice(None, None, -1))],
        "too many": [([1], ALL, ALL, ALL)],
        "single ellipsis": [(1, ..., ...)],
    }
    with fs.array("t.npy", mode="r+") as array:
        for cause, key in [(cause, key) for cause, keys in causes.items() for key in keys]:
            with pytest.raises(IndexError, match=cause):
                array[key]
            with pytest.raises(IndexError, match=cause):
                array[key] = 0
    np.testing.assert_array_equal(np.load(tmp_path / "t.npy"), TABLE)


@any_way
def test_an_array_with_no_axis_gives_its_value(fs, tmp_path, way):
    np.save(tmp_path / "step.npy", np.float64(2.5))
    with fs.array("step.npy", **way) as array:
        assert (array.shape, array.ndim, array.nbytes) == ((), 0, 8)
        for key in (..., (), (...,)):
            np.testing.assert_array_equal(to_numpy(array[key]), np.array(2.5), strict=True)
        for key in (0, ALL, [0]):
            with pytest.raises(IndexError, match=r"a\[\.\.\.\]"):
                array[key]
        for call in (len, list):
            with pytest.raises(TypeError, match="unsized"):
                call(array)


@cuda.jit
def read_first_row(fs, array, out):
    if cuda.grid(1) == 0:
        gread_row(fs, array, 0, out)


def test_an_array_with_no_axis_is_set_and_is_row_0_to_a_kernel(fs, tmp_path):
    np.save(tmp_path / "step.npy", np.int64(3))
    out = np.zeros(1, np.int64)
    with fs.array("step.npy", mode="r+") as array:
        array[...] = 7
        array[()] = array[()] + 1
        fs.launch(read_first_row, 1, 32, fs, array, out)
    assert out[0] == 8
    np.testing.assert_array_equal(np.load(tmp_path / "step.npy"), np.array(8), strict=True)
