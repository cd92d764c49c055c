"""A gather into an array of another floating type."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from support import random_bytes, sampled, to_numpy
from views import View

from gpufs.host import gathers

NARROW = np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
FLOATS = [np.dtype(kind) for kind in (np.float64, np.float32, *NARROW)]
PAIRS = list(itertools.permutations(FLOATS, 2))


def hard_values(dtype, count):
    """Every FP8 value, the ties between them and their neighbours, and any other bits."""
    eights = np.concatenate([np.arange(256, dtype=np.uint8).view(kind).astype(np.float32) for kind in NARROW[2:]])
    with np.errstate(all="ignore"):
        ties = (eights[1:] + eights[:-1]) / 2
        values = np.concatenate([eights, ties, np.nextafter(ties, np.inf), np.nextafter(ties, 0), [464, 465, 61440]])
        return np.concatenate([values.astype(dtype), random_bytes(count * dtype.itemsize).view(dtype)])[:count]


@pytest.mark.parametrize("pair", sampled(PAIRS, PAIRS[::4]), ids=lambda pair: f"{pair[0]} to {pair[1]}")
def test_values_are_rounded_through_float32(fs, tmp_path, pair):
    stored, wanted = pair
    data = hard_values(stored, 3 * 1200).reshape(3, 1200)
    data.tofile(tmp_path / "t.bin")
    with np.errstate(all="ignore"):
        expected = data[[2, 0, 1]].astype(np.float32).astype(wanted).astype(np.float64)
    with fs.array("t.bin", dtype=stored, shape=data.shape, cache=stored.itemsize != 8) as array:
        out = array.gather([2, 0, 1], np.zeros(data.shape, wanted))
    with np.errstate(all="ignore"):
        out = out.astype(np.float64)
    np.testing.assert_array_equal(out, expected)
    assert (np.signbit(out) == np.signbit(expected))[~np.isnan(expected)].all()


@pytest.mark.parametrize("small_items", [0, 100])
def test_columns_are_converted_into_a_transposed_array_from_the_cache_too(fs, tmp_path, monkeypatch, small_items):
    monkeypatch.setattr(gathers, "SMALL_ITEMS", small_items)
    data = np.arange(600, dtype=np.float16).reshape(10, 60)
    np.save(tmp_path / "t.npy", data)
    with fs.array("t.npy") as array:
        to_numpy(array[[4]])
        out, before = View((37, 5), np.float32, np.transpose), fs.stats()
        array.gather([4, 9, 10], out.array, out_ids=[3, 0, 1], columns=slice(3, 40))
        with pytest.raises(IndexError, match="no row 10"):
            fs.synchronize()
        assert (fs.stats() - before).hits == 1
    out.twin[[3, 0]], out.twin[1] = data[[4, 9], 3:40], 0
    out.check()


def test_tensors_take_converted_rows(fs, tmp_path, torch):
    data = np.random.default_rng(0).normal(size=(10, 24)).astype(np.float32)
    np.save(tmp_path / "t.npy", data)
    where = "cpu" if fs.device == "sim" else "cuda"
    ids, out = torch.tensor([7, 2], device=where), torch.zeros((2, 24), dtype=torch.bfloat16, device=where)
    with fs.array("t.npy") as array:
        assert torch.equal(array.gather(ids, out).cpu(), torch.from_numpy(data[[7, 2]]).bfloat16())


def test_only_aligned_floats_of_the_known_types_take_converted_rows(fs, tmp_path):
    np.save(tmp_path / "floats.npy", np.ones((2, 4), np.float32))
    np.save(tmp_path / "integers.npy", np.ones((2, 4), np.int32))
    with fs.array("floats.npy") as floats, fs.array("integers.npy") as integers:
        others = np.int32, ">f4", np.complex64, ml_dtypes.float8_e4m3fnuz
        for array, dtype in (*((floats, dtype) for dtype in others), (integers, np.float32)):
            with pytest.raises(ValueError, match="out must be"):
                array.gather([0], np.zeros((1, 4), dtype))
        with pytest.raises(ValueError, match="aligned to 2 bytes"):
            floats.gather([0], View((1, 4), np.float16, shift=1).array)
