"""The matrix example writes the right product, through a cache that is smaller than the matrix."""

import os
import re
import tempfile

import matvec as example
import numpy as np
import pytest
from support import effort, scaled


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save_matrix(*shape):
    matrix = np.random.default_rng(2).standard_normal(shape, np.float32)
    np.save("matrix.npy", matrix)
    return matrix


def assert_product_of(matrix):
    vector = np.random.default_rng(0).standard_normal(matrix.shape[1], np.float32)
    product = np.load("product.npy")
    assert (product.dtype, product.shape) == (np.float32, matrix.shape[:1])
    np.testing.assert_allclose(product, matrix.astype(np.float64) @ vector, rtol=1e-6, atol=1e-9)


def test_a_matrix_larger_than_the_cache(capsys, monkeypatch):
    monkeypatch.setattr(example, "WARPS", scaled(8, example.WARPS))
    monkeypatch.setattr(example.common, "BLOCK_ELEMENTS", scaled(10_000, example.common.BLOCK_ELEMENTS))
    matrix = save_matrix(scaled(effort(30, 50), 1500), scaled(1301, 17_001))
    assert example.main(["matrix.npy", "--output", "product.npy", "--cache-size", scaled("128KiB", "8MiB")]) == 0
    assert int(re.search(r"([\d,]+) evictions", capsys.readouterr().out)[1].replace(",", "")) > 0
    assert_product_of(matrix)


@pytest.mark.parametrize("shape", [(1, 1), (9, 3)], ids=str)
def test_small_matrices_replace_a_longer_output(shape):
    matrix = save_matrix(*shape)
    np.save("product.npy", np.ones(1000))
    assert example.main(["matrix.npy", "--output", "product.npy"]) == 0
    assert_product_of(matrix)


def test_zeros_infinities_and_nans_pass_the_check():
    matrix = np.array([[0, 0], [np.inf, 1], [np.nan, 1]], np.float32)
    np.save("matrix.npy", matrix)
    assert example.main(["matrix.npy", "--output", "product.npy"]) == 0
    assert_product_of(matrix)


def test_it_makes_its_own_matrix_and_leaves_nothing(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert example.main(["--rows", "5", "--columns", "700"]) == 0
    assert "5 x 700" in capsys.readouterr().out
    assert not os.listdir()


@pytest.mark.parametrize("wrong", [1.0, np.nan])
def test_a_wrong_product_fails_the_check(capsys, monkeypatch, wrong):
    check = example.largest_error
    monkeypatch.setattr(example, "largest_error", lambda matrix, vector, got: check(matrix, vector, got + wrong))
    assert example.main(["--rows", "2", "--columns", "3"]) == 1
    assert "FAILED" in capsys.readouterr().out


@pytest.mark.parametrize(
    "array",
    [np.ones((2, 2)), np.ones(2, "f4"), np.ones((2, 2), ">f4"), np.ones((2, 2), "f4", "F")],
    ids=["float64", "1-D", "big-endian", "Fortran"],
)
def test_other_arrays_are_refused(capsys, array):
    np.save("matrix.npy", array)
    assert example.main(["matrix.npy"]) == 2
    assert "matrix.npy must hold a 2-D float32 array in C order" in capsys.readouterr().err


def test_a_size_is_refused_beside_a_matrix(capsys):
    save_matrix(2, 2)
    assert example.main(["matrix.npy", "--rows", "2"]) == 2
    assert "only for the random matrix" in capsys.readouterr().err


def test_an_empty_matrix_is_refused(capsys):
    save_matrix(2, 0)
    assert example.main(["matrix.npy"]) == 2
    assert "matrix.npy is empty" in capsys.readouterr().err


@pytest.mark.parametrize("size", [0, 20, 200])
def test_a_truncated_file_is_refused(capsys, size):
    save_matrix(10, 10)
    os.truncate("matrix.npy", size)
    assert example.main(["matrix.npy"]) == 2
    assert "matrix.npy is not a whole .npy file" in capsys.readouterr().err


def test_the_matrix_is_never_overwritten():
    matrix = save_matrix(2, 2)
    os.link("matrix.npy", "alias.npy")
    assert example.main(["matrix.npy", "--output", "alias.npy"]) == 2
    assert (np.load("matrix.npy") == matrix).all()


def test_a_name_in_a_complaint_stays_text(capsys):
    name = os.fsdecode(b"a\x1b[2J\xff\nforged.npy")
    np.save(name, np.zeros(3))
    assert example.main([name]) == 2
    assert capsys.readouterr().err.startswith(r"matvec: a\x1b[2J\xff\nforged.npy must hold")
