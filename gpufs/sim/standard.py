"""Python's built-in functions and `math`, with the types that they have in a kernel and no exceptions for NaN."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from gpufs.sim.scalars import Int64, Integer, NumberType, scalar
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


def _enumerate(items: Iterable[Any], start: int = 0) -> Iterator[tuple[int, Any]]:
    return ((Int64(index), item) for index, item in enumerate(items, start))


def _extreme(choose: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `min` or `max`, so that its result has a type that fits all the arguments, and not only the chosen one."""

    def extreme(*values: Any) -> Any:
        values = tuple(values[0]) if len(values) == 1 else values
        chosen = choose(values)
        if len(set(map(type, values))) == 1:
            return chosen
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
    "float": NumberType(np.dtype(np.float64)),
    "min": _extreme(min),
    "max": _extreme(max),
    "round": lambda *args: scalar(round(*args)),
    "print": _print,
}


def _on_floats(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *values: scalar(function(*(np.float64(x) if isinstance(x, int) else x for x in values)))


# NumPy has these under the same names. They keep float32, and `floor`, `ceil` and `trunc` give floats, as on a GPU.
_MATH_NAMES = (
    "acos acosh asin asinh atan atan2 atanh ceil copysign cos cosh degrees exp exp2 expm1 fabs floor fmod hypot "
    "isfinite isinf isnan log log10 log1p log2 nextafter pow radians sin sinh sqrt tan tanh trunc"
)
MATH: dict[object, Any] = {getattr(math, name): _on_floats(getattr(np, name)) for name in _MATH_NAMES.split()}
