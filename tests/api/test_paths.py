"""`gpufs.paths`, which packs names for a kernel."""

import pytest

import gpufs


def test_paths_makes_one_terminated_row_a_name():
    assert gpufs.paths(["é", b"\xff", ""]).tolist() == [[0xC3, 0xA9, 0], [0xFF, 0, 0], [0, 0, 0]]
    assert gpufs.paths([]).shape == (0, 1)
    with pytest.raises(ValueError, match="NUL"):
        gpufs.paths(["a\0b"])
    with pytest.raises(TypeError, match="list of paths"):
        gpufs.paths("one")
