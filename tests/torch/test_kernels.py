"""What the simulator cannot show of the kernels: that they compile, and take the words that a launch gives them."""

import re

import ml_dtypes
import numpy as np
import pytest
import torch
from compiling import link
from numba import cuda
from support import scaled
from twins import Twins, step, tensor

from gpufs.torch import floats, launching, runs


@pytest.mark.skipif(cuda.is_available(), reason="a GPU runs them in every test")
def test_each_kernel_compiles_and_takes_the_launchs_words(fs, monkeypatch, sm_90):
    launches, simulate = {}, launching._simulate

    def record(simulator, kernel, blocks, stream, arguments):
        launches[kernel] = arguments
        simulate(simulator, kernel, blocks, stream, arguments)

    monkeypatch.setattr(launching, "_simulate", record)
    twins = Twins(fs, "EmbeddingBag")
    twins.backward(tensor([[1]]))
    runs.coalesced(twins.array, twins.ours._table.gradients.parts()[0])
    step(twins.optimizers()[0])
    assert len(launches) == 4
    for kernel, arguments in launches.items():
        library, words = link(kernel, *launching.samples_of(arguments)), []
        launching.add_words(arguments, words, [])
        ptx = library.get_asm_str()
        kinds = re.findall(r"\.param \.(\w+)", re.search(r"\.entry[^)]*", ptx)[0])
        assert kinds == ["f64" if isinstance(word, float) else "u64" for word in words]
        assert not re.search(r"\b(atom|red)\.|ld\.global\.nc", ptx)


@cuda.jit
def convert(values, halves, brains, widened):
    for index in range(cuda.grid(1), len(values), cuda.gridsize(1)):
        halves[index], brains[index] = floats.to_float16(values[index]), floats.to_bfloat16(values[index])
        widened[index] = floats.from_float16(np.int64(halves[index]))


def test_short_floats_are_converted_as_pytorch_does(fs):
    exact = np.arange(0, 1 << 16, scaled(251, 1), dtype=np.uint16)
    with np.errstate(invalid="ignore"):
        bits = exact.view(np.float16).astype(np.float32).view(np.uint32)
    edges = np.array([np.inf, -np.inf, 65504, 65519.9, 65520, 1e38, 3.4e38, -0.0, 2**-25, 3 * 2**-25, 6.1e-5], "f4")
    values = np.concatenate([edges, *((bits + tail).view(np.float32) for tail in (0, 0xFFF, 0x1000, 0x1001, 0x8000))])
    halves, brains, widened = np.zeros(len(values), np.uint16), np.zeros(len(values), np.uint16), np.zeros_like(values)
    fs.launch(convert, 1, 32, values, halves, brains, widened)
    np.testing.assert_array_equal(widened, torch.from_numpy(values).half().float())
    np.testing.assert_array_equal(widened, halves.view(np.float16))
    np.testing.assert_array_equal(
        brains.view(ml_dtypes.bfloat16).astype("f4"), torch.from_numpy(values).bfloat16().float()
    )
