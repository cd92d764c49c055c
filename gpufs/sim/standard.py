"""Python's built-in functions and `math`, with the types that they have in a kernel and no exceptions for NaN."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from gpufs.sim.scalars import Int64, Integer, NumberType, map_tuple, scalar
from gpufs.sim.warps import current_lane


class _Range:
    def __init__(self, *bounds: int) -> None:
        self._values = range(*bounds)

    def __len__(self) -> int:
        return len(self._values)

    def __iter__(self) -> Iterator[int]:
        warp = current_lane().warp
        for value in self._values:
            warp.advanced = True  # A counted loop ends.
            yield Int64(value)


def _plain_range(*bounds: int) -> range:
    current_lane().warp.advanced = True  # A scan of the cache is many loads and no store, yet it is no wait.
    return range(*bounds)


def _int(value: Any) -> Any:
    """Do as Numba's `int`, which leaves an integer's type as it is."""
    return value if isinstance(value, Integer) else Int64.cast(value)


class _Float(NumberType):
    """Stands for Numba's `float`, which leaves a float's type as it is."""

    def __call__(self, value: Any) -> Any:
        return value if isinstance(value, np.floating) else super().__call__(value)


def _enumerate(items: Iterable[Any], start: int = 0) -> Iterator[tuple[int, Any]]:
    return ((Int64(index), item) for index, item in enumerate(items, start))


def _extreme(choose: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `min` or `max`, so that its result has a type that fits all the arguments, and not only the chosen one."""

    def extreme(*values: Any) -> Any:
        values = tuple(values[0]) if len(values) == 1 else values
        chosen = choose(values)
        if len(set(map(type, values))) == 1:
            return chosen
        if all(isinstance(value, np.floating) for value in values):
            return np.result_type(*values).type(chosen)
        return Int64.cast(chosen) if all(isinstance(value, int) for value in values) else np.float64(chosen)

    return extreme


def _print(*values: Any) -> None:
    print(*(f"{value:f}" if isinstance(value, float | np.floating) else value for value in values))


LIBRARY_BUILTINS: dict[str, Any] = {"range": _plain_range}
BUILTINS: dict[str, Any] = {
    "range": _Range,
    "enumerate": _enumerate,
    "len": lambda items: Int64(len(items)),
    "int": _int,
    "float": _Float(np.dtype(np.float64)),
    "min": _extreme(min),
    "max": _extreme(max),
    "round": lambda *args: scalar(round(*args)),
    "print": _print,
}


def _as_float(value: Any, keeps_half: bool = False) -> Any:
    if isinstance(value, int):
        return np.float64(value)
    return np.float32(value) if type(value) is np.float16 and not keeps_half else value


def _on_floats(function: Callable[..., Any], keeps_half: bool = False) -> Callable[..., Any]:
    return lambda *values: scalar(function(*(_as_float(value, keeps_half) for value in values)))


def _from_python(function: Callable[..., float], at_pole: Callable[..., float]) -> Callable[..., Any]:
    """Wrap a function that NumPy lacks. `at_pole` gives its result where Python's raises."""

    def call(*values: Any) -> Any:
        try:
            result = function(*values)
        except (ValueError, OverflowError):
            result = at_pole(*values)
        return np.result_type(*values).type(result)

    return _on_floats(call)


def _gamma_at_pole(value: float) -> float:
    return math.nan if value <= -1 else math.copysign(math.inf, value)


# NumPy has these under the same names. They keep float32, and `floor`, `ceil` and `trunc` give floats, as on a GPU.
# Only the first group keeps float16 too.
_HALF_MATH_NAMES = "ceil cos exp exp2 fabs floor log log10 log2 sin sqrt tanh trunc"
_MATH_NAMES = (
    "acos acosh asin asinh atan atan2 atanh copysign cosh degrees expm1 fmod hypot isfinite isinf isnan log1p modf "
    "nextafter pow radians sinh tan"
)
MATH: dict[object, Any] = {
    **{getattr(math, name): _on_floats(getattr(np, name), keeps_half=True) for name in _HALF_MATH_NAMES.split()},
    **{getattr(math, name): _on_floats(getattr(np, name)) for name in _MATH_NAMES.split()},
    **{function: _from_python(function, lambda *_: math.nan) for function in (math.erf, math.erfc, math.remainder)},
    math.gamma: _from_python(math.gamma, _gamma_at_pole),
    math.lgamma: _from_python(math.lgamma, lambda value: math.inf),
    math.frexp: lambda value: map_tuple(scalar, np.frexp(_as_float(value))),
    math.ldexp: lambda value, exponent: np.ldexp(_as_float(value), int(exponent)),
}
