"""float16, `cuda.fp16` and the rarer functions of `math` give the same on the simulator and on a GPU."""

import math

import numpy as np
from numba import cuda
from numba.cuda import fp16

from gpufs import gread_row
from gpufs.sim.halves import FP16

NAN, INF = math.nan, math.inf


@cuda.jit
def arithmetic(fs, table, out):
    row = cuda.local.array(4, np.float16)
    gread_row(fs, table, 0, row)
    big, one, small, nan = row[0], row[1], row[2], row[3]
    out[0] = big + one  # 2049 is not a float16.
    out[1] = big + 1
    out[2] = big + np.float32(1)
    out[3] = float(big) + one
    out[4] = big * big
    out[5] = cuda.fp16.hadd(big, one)
    out[6] = cuda.fp16.hfma(one + small, one - small, -one)  # It rounds once.
    out[7] = cuda.fp16.hmax(nan, one) + cuda.fp16.hdiv(one, big)
    out[8] = cuda.fp16.hlt(one, big) + 2 * cuda.fp16.hne(nan, one) + 4 * cuda.fp16.__hneu(nan, one)
    out[9] = cuda.fp16.__hadd_sat(big, one)
    out[10] = cuda.fp16.__half_as_ushort(one)
    out[11] = cuda.fp16.__ushort_as_half(np.uint16(0xC000))
    out[12] = cuda.fp16.__float2half_ru(np.float32(2048.5))
    out[13] = cuda.fp16.__float2half_rz(np.float32(-1e9))
    out[14] = cuda.fp16.__int2half_rd(np.int32(-2049))
    out[15] = cuda.fp16.__half2int_ru(small) + cuda.fp16.__half2int_rn(nan)
    out[16] = cuda.fp16.__half2uchar_rz(big)
    out[17] = cuda.fp16.hceil(small) + math.floor(-small)
    out[18] = math.hypot(big, big + big) ** 2 // 1e3  # It is a float32.


def test_float16_rounds_widens_and_converts_as_on_a_gpu(fs, tmp_path):
    np.save(tmp_path / "t.npy", np.array([[2048, 1, 2**-10, NAN]], np.float16))
    out = np.zeros(19)
    with fs.array("t.npy") as table:
        fs.launch(arithmetic, 1, 32, fs, table, out)
    assert out[:10].tolist() == [2048, 2049, 2049, 2048, INF, 2048, -(2**-20), 1, 5, 1]
    assert out[10:].tolist() == [0x3C00, -2, 2050, -65504, -2050, 1, 255, 0, 20971]


def test_the_simulator_has_each_function_of_fp16_on_numbers():
    names = {name for name in fp16.__all__ if name.lstrip("_") not in ("half", "atomicAdd") and "registry" not in name}
    assert {getattr(fp16, name).__name__ for name in names} == FP16.keys()


@cuda.jit
def rarer_math(x, out):
    out[0], out[1] = math.erf(x), math.erfc(x)
    out[2], out[3] = math.gamma(x), math.lgamma(x)
    out[4], out[5] = math.frexp(x)
    out[6], out[7] = math.modf(x)
    out[8], out[9] = math.ldexp(x, 3), math.remainder(x, 2.0)
    out[10], out[11], out[12] = math.gamma(x - x), math.gamma(x - x - 1), math.lgamma(x - x)


def test_the_rarer_functions_of_math_are_pythons_but_raise_nothing(fs):
    x, out = 3.25, np.zeros(13)
    fs.launch(rarer_math, 1, 32, x, out)
    special = math.erf(x), math.erfc(x), math.gamma(x), math.lgamma(x)
    np.testing.assert_allclose(out, [*special, 0.8125, 2, 0.25, 3, 26, -0.75, INF, NAN, INF], rtol=1e-12)
