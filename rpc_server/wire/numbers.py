"""Checking that an argument is a whole number."""

import operator
from typing import Any


def is_integer(value: Any) -> bool:
    """Whether a value may stand for an integer. An `fs.array` may not, though Numba needs it to have `__index__`."""
    return hasattr(value, "__index__") and not hasattr(value, "_device_view")


def whole_number(name: str, value: Any) -> int:
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, bool) or not is_integer(value):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    return operator.index(value)
