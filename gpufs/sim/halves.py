"""The stand-ins for `cuda.fp16` in a simulated kernel.

`FP16` has them by each function's own name, which for `hadd` is `__hadd`. Each computes in float64 and rounds once. A
GPU's `hsin`, `hexp`, `hrcp` and the like may differ in the last bit.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from gpufs.sim.scalars import Int32, NumberType, scalar

Function = Callable[..., Any]

_INFINITY = np.float16(np.inf)
_INTEGERS = {"short": "i2", "ushort": "u2", "int": "i4", "uint": "u4", "ll": "i8", "ull": "u8"}
_ROUNDINGS: dict[str, Function] = {"rn": np.rint, "rz": np.trunc, "rd": np.floor, "ru": np.ceil}

_ARITHMETIC: dict[str, Function] = {
    "hadd": operator.add,
    "hsub": operator.sub,
    "hmul": operator.mul,
    "hdiv": operator.truediv,
    "hfma": lambda a, b, c: a * b + c,
    "hneg": operator.neg,
    "habs": abs,
    "hmax": np.fmax,
    "hmin": np.fmin,
}
_COMPARISONS: dict[str, Function] = {
    "heq": operator.eq,
    "hne": lambda a, b: a < b or a > b,  # False for a NaN, as the others are.
    "hge": operator.ge,
    "hgt": operator.gt,
    "hle": operator.le,
    "hlt": operator.lt,
}
_NUMPY_NAMES = "ceil cos exp exp2 floor log log10 log2 rint sin sqrt tanh trunc"


def _widen(values: tuple[Any, ...]) -> list[np.float64]:
    return [np.float64(np.float16(value)) for value in values]


def _arithmetic(function: Function) -> Function:
    return lambda *values: np.float16(function(*_widen(values)))


def _comparison(function: Function) -> Function:
    return lambda *values: bool(function(*_widen(values)))


def _or_unordered(function: Function) -> Function:
    return _comparison(lambda a, b: math.isnan(a) or math.isnan(b) or function(a, b))


def _saturating(function: Function) -> Function:
    """Clamp a function's result to between 0 and 1. A NaN becomes 0."""
    return _arithmetic(lambda *values: np.fmin(np.fmax(function(*values), 0.0), 1.0))


def _to_half(source: str, rounding: str) -> Function:
    cast = NumberType(np.dtype(source))

    def convert(value: Any) -> np.float16:
        exact = float(cast(value))
        nearest = np.float16(exact)
        is_downward = rounding == "rd" or (rounding == "rz" and exact > 0)
        has_overshot = float(nearest) > exact if is_downward else float(nearest) < exact
        if rounding == "rn" or not has_overshot:
            return nearest
        return np.nextafter(nearest, -_INFINITY if is_downward else _INFINITY)

    return convert


def _to_integer(target: str, rounding: str) -> Function:
    """Make a conversion that saturates. A NaN becomes 0, or only the top bit of 64."""
    cast, limits = NumberType(np.dtype(target)), np.iinfo(target)

    def convert(value: Any) -> Any:
        whole = float(_ROUNDINGS[rounding](np.float16(value)))
        if math.isnan(whole):
            return cast(1 << 63)
        return cast(int(min(max(whole, limits.min), limits.max)))

    return convert


def _from_bits(bits: Any) -> np.float16:
    return np.uint16(int(bits) & 0xFFFF).view(np.float16)


FP16: dict[str, Function] = {
    **{f"__{name}": _arithmetic(function) for name, function in _ARITHMETIC.items()},
    **{f"__{name}": _comparison(function) for name, function in _COMPARISONS.items()},
    **{f"__{name}u": _or_unordered(function) for name, function in _COMPARISONS.items()},
    **{f"__{name}_rn": _arithmetic(_ARITHMETIC[name]) for name in ("hadd", "hsub", "hmul")},
    **{f"__{name}_sat": _saturating(_ARITHMETIC[name]) for name in ("hadd", "hsub", "hmul", "hfma")},
    "__hfma_relu": _arithmetic(lambda a, b, c: np.maximum(a * b + c, 0.0)),
    "__hmax_nan": _arithmetic(np.maximum),
    "__hmin_nan": _arithmetic(np.minimum),
    "__hisnan": _comparison(math.isnan),
    "__hisinf": lambda value: Int32(math.copysign(math.isinf(np.float16(value)), value)),
    **{f"h{name}": _arithmetic(getattr(np, name)) for name in _NUMPY_NAMES.split()},
    "htanh_approx": _arithmetic(np.tanh),
    "hexp10": _arithmetic(lambda value: 10.0**value),
    "hrcp": _arithmetic(np.reciprocal),
    "hrsqrt": _arithmetic(lambda value: 1.0 / np.sqrt(value)),
    "__double2half": _to_half("f8", "rn"),
    "__float2half": _to_half("f4", "rn"),
    "__half2float": lambda value: np.float32(np.float16(value)),
    **{f"__float2half_{mode}": _to_half("f4", mode) for mode in _ROUNDINGS},
    **{f"__{name}2half_{mode}": _to_half(kind, mode) for name, kind in _INTEGERS.items() for mode in _ROUNDINGS},
    **{f"__half2{name}_{mode}": _to_integer(kind, mode) for name, kind in _INTEGERS.items() for mode in _ROUNDINGS},
    "__half2char_rz": _to_integer("i1", "rz"),
    "__half2uchar_rz": _to_integer("u1", "rz"),
    "__short_as_half": _from_bits,
    "__ushort_as_half": _from_bits,
    "__half_as_short": lambda value: scalar(np.float16(value).view(np.int16)),
    "__half_as_ushort": lambda value: scalar(np.float16(value).view(np.uint16)),
}
