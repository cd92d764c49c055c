"""The kernels compile for a GPU, and the module's benchmark runs."""

import functools
import re

import numpy as np
import pytest
from numba import cuda
from support import ON_GPU

from gpufs import integrity
from gpufs.bench.groups.integrity import protection
from gpufs.bench.harness import Harness
from gpufs.bench.results import Figure
from gpufs.cuda import compiler, library


def test_the_kernels_compile_for_sm_90_without_the_device_library_or_floats(sm_90, monkeypatch):
    monkeypatch.setattr(compiler, "compile_library", None)
    monkeypatch.setattr(compiler, "integrity_pieces", functools.cache(compiler.integrity_pieces))  # It takes seconds.
    cubin = library.integrity_file((9, 0)).read_bytes()
    assert all(compiler.kernel_name(entry).encode() in cubin for entry in compiler.INTEGRITY_KERNELS)
    ptx = compiler.link(compiler.integrity_pieces((9, 0)), (9, 0), "ptx").decode()
    assert "ld.volatile.v2" in ptx
    assert not re.findall(r"\.nc\b|\.f64|\.f32|\bcall\b|^\S* ?\.global ", ptx, re.MULTILINE)


class Words(np.ndarray):
    def copy_to_device(self, source):
        self[...] = source


class SmallHarness(Harness):
    memory_rate = Figure([1e9], "a copy")

    def __init__(self):
        self.size_bytes, self.repeats, self.random = 8192, 1, np.random.default_rng(0)
        self.buffer = np.zeros(1024, np.int64).view(Words)

    def fill(self, order, out):
        out.flat = np.arange(out.size)

    def check(self, order, out):
        assert np.array_equal(out.ravel(), np.arange(out.size))
        out[...] = 0


@pytest.fixture
def harness(monkeypatch):
    monkeypatch.setattr(cuda, "synchronize", lambda: None)
    monkeypatch.setattr(cuda, "to_device", np.array)
    monkeypatch.setattr(cuda, "device_array", lambda size, dtype: np.zeros(size, dtype).view(Words))
    return SmallHarness()


@pytest.mark.skipif(ON_GPU, reason="the whole command runs there")
def test_the_benchmark_measures_every_row_and_fails_a_check_that_finds_nothing(harness, monkeypatch):
    rows = list(protection(harness))
    assert [row.ours.error for row in rows] == [""] * 9
    assert all(row.ratio(row.ceiling) for row in rows)
    monkeypatch.setattr(integrity, "check", lambda *args, **options: None)
    assert "was reported as None" in next(protection(harness)).ours.error
