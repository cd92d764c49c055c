"""Numbers that compute as Numba's do.

An integer remembers its type, but arithmetic widens it to 64 bits and wraps there: the result is unsigned only if both
operands are. Floats are NumPy scalars, whose promotion among themselves is already Numba's.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

_MASK = (1 << 64) - 1
_HALF = 1 << 63
_LOWEST = -_HALF


class Integer(int):
    __slots__ = ()
    dtype: ClassVar[np.dtype[Any]]
    bits: ClassVar[int]
    lowest: ClassVar[int]
    mask: ClassVar[int]

    @classmethod
    def cast(cls, value: Any) -> "Integer":
        """Convert a number to this type, keeping the low bits of an integer, or of a float's whole part."""
        if type(value) is cls:
            return value
        if not isinstance(value, int) and not math.isfinite(value):
            return cls(cls.lowest)
        return cls(((int(value) - cls.lowest) & cls.mask) + cls.lowest)

    def view(self, dtype: Any) -> Any:
        return scalar(self.dtype.type(self).view(dtype_of(dtype)))

    def __neg__(self) -> "Integer":
        return _widened(self)(self.cast(-int(self)))  # Numba negates and inverts before it widens.

    def __abs__(self) -> "Integer":
        return self.cast(abs(int(self)))

    def __invert__(self) -> "Integer":
        return _widened(self)(self.cast(~int(self)))


def _integer_type(name: str) -> type[Integer]:
    dtype = np.dtype(name.lower())
    bits, lowest = np.iinfo(dtype).bits, int(np.iinfo(dtype).min)
    facts = {"dtype": dtype, "bits": bits, "lowest": lowest, "mask": (1 << bits) - 1}
    return type(name, (Integer,), {"__slots__": (), **facts})


_TYPES = [_integer_type(name) for name in ("Int64", "UInt64", "Int32", "UInt32", "int16", "uint16", "int8", "uint8")]
Int64, UInt64, Int32, UInt32 = _TYPES[:4]
_INTEGERS = {kind.dtype: kind for kind in _TYPES}
_UNSIGNED = frozenset(kind for kind in _TYPES if kind.lowest == 0)


def _widened(value: int) -> type[Integer]:
    return UInt64 if type(value) in _UNSIGNED else Int64


def _with_other_number(name: str, left: Any, right: Any) -> Any:
    """Apply an operator to an integer and something that is not a Python int."""
    operation = getattr(operator, f"__{name}__")
    other = right if isinstance(left, int) else left
    if isinstance(other, np.integer | np.bool_):
        return operation(scalar(left), scalar(right))
    if isinstance(other, float | complex | np.inexact):
        return operation(np.float64(left), right) if other is right else operation(left, np.float64(right))
    return NotImplemented


def _wrapping(name: str) -> Callable[[Any, Any], Any]:
    """Make an operator whose low 64 bits do not depend on whether its operands are signed."""
    exact = getattr(int, f"__{name}__")

    def operation(left: Any, right: Any) -> Any:
        value = exact(left, right)
        if value is NotImplemented:
            return _with_other_number(name, left, right)
        if type(left) in _UNSIGNED and type(right) in _UNSIGNED:
            return UInt64(value & _MASK)
        return Int64(value if _LOWEST <= value < _HALF else ((value + _HALF) & _MASK) - _HALF)

    return operation


def _on_common_type(name: str, exact: Callable[[int, int], int]) -> Callable[[Any, Any], Any]:
    def operation(left: Any, right: Any) -> Any:
        if not isinstance(right, int):
            return _with_other_number(name, left, right)
        kind = UInt64 if type(left) in _UNSIGNED and type(right) in _UNSIGNED else Int64
        return kind.cast(exact(kind.cast(left), kind.cast(right)))

    return operation


def _shift(exact: Callable[[int, int], int]) -> Callable[[Any, Any], Any]:
    """Make a shift. Only the left operand decides the sign, and a GPU takes any count outside 0 to 63 as 64."""

    def operation(left: Any, count: Any) -> Any:
        value = exact(left, operator.index(count) if 0 <= count < 64 else 64)
        if type(left) in _UNSIGNED:
            return UInt64(value & _MASK)
        return Int64(value if _LOWEST <= value < _HALF else ((value + _HALF) & _MASK) - _HALF)

    return operation


def _power(base: int, exponent: int) -> int:
    return pow(int(base), int(exponent), 1 << 64) if exponent >= 0 else int(int(base) ** int(exponent))


def _define(name: str, operation: Callable[[Any, Any], Any]) -> None:
    def reflected(right: Any, left: Any) -> Any:
        return operation(left, right) if isinstance(left, int) else _with_other_number(name, left, right)

    setattr(Integer, f"__{name}__", operation)
    setattr(Integer, f"__r{name}__", reflected)


for _name in ("add", "sub", "mul", "and", "or", "xor"):
    _define(_name, _wrapping(_name))
_define("floordiv", _on_common_type("floordiv", int.__floordiv__))
_define("mod", _on_common_type("mod", int.__mod__))
_define("pow", _on_common_type("pow", _power))
_define("lshift", _shift(int.__lshift__))
_define("rshift", _shift(int.__rshift__))
_define("truediv", lambda left, right: np.float64(left) / right)


def scalar(value: Any) -> Any:
    """Give a host number the type that Numba would. Return anything else as it is."""
    if isinstance(value, Integer | bool):
        return value
    if isinstance(value, int):
        return (Int64 if value < _HALF else UInt64).cast(value)
    if isinstance(value, np.integer):
        return _INTEGERS[value.dtype](value)
    if isinstance(value, np.bool_):
        return bool(value)
    if isinstance(value, float):
        return np.float64(value)
    return np.complex128(value) if isinstance(value, complex) else value


def map_tuple(convert: Callable[[Any], Any], values: tuple[Any, ...]) -> tuple[Any, ...]:
    """Convert each item. A named tuple keeps its class."""
    return tuple.__new__(type(values), map(convert, values))


@functools.cache
def converter(dtype: np.dtype[Any]) -> Callable[[Any], Any]:
    """Return the function that converts any number to a dtype, as a cast or a store does."""
    if dtype in _INTEGERS:
        return _INTEGERS[dtype].cast
    return bool if dtype.kind == "b" else dtype.type


@functools.cache
def reader(dtype: np.dtype[Any]) -> Callable[[Any], Any]:
    """Return the function that turns an array's element into a kernel's number."""
    return _INTEGERS.get(dtype) or converter(dtype)


class NumberType:
    """Stands for `np.uint32` or `numba.uint32`: a cast when called, and a dtype when passed."""

    def __init__(self, dtype: np.dtype[Any]) -> None:
        self.dtype = dtype
        self.type = self
        self._convert = converter(dtype)

    def __call__(self, value: Any) -> Any:
        return self._convert(value)


def dtype_of(kind: Any) -> np.dtype[Any]:
    return kind.dtype if isinstance(kind, NumberType) else np.dtype(kind)
