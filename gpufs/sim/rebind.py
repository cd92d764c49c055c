"""Rebuilding a kernel, and all that it calls, to run on the simulator. The originals are never changed.

A rebuilt function has the same bytecode, with its own globals, closure and defaults. There are two dialects. The device
library promises that no value overflows, so it runs on plain ints. In all other code, every number, the literals too,
becomes one of `scalars`; calls from there into the library convert their arguments and results.
"""

import builtins
import contextlib
import enum
import importlib
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numba
import numpy as np
from numba import cuda
from numba.core.errors import TypingError
from numba.np.numpy_support import as_dtype

from gpufs.device.layout import Fs
from gpufs.device.warp.primitives import PRIMITIVE_NAMES
from gpufs.sim import arguments, primitives
from gpufs.sim.arrays import constant
from gpufs.sim.errors import Unsupported, usage
from gpufs.sim.halves import FP16
from gpufs.sim.intrinsics import INTRINSICS, LANE_VALUES
from gpufs.sim.scalars import Int64, Integer, NumberType, map_tuple, scalar
from gpufs.sim.standard import BUILTINS, LIBRARY_BUILTINS, MATH

_ARGUMENTS_MODULE = "gpufs.cuda.arguments"
_FP16_MODULE = "numba.cuda._internal.cuda_fp16"
_KERNEL_BUILTINS = vars(builtins) | BUILTINS
_LIBRARY_BUILTINS = vars(builtins) | LIBRARY_BUILTINS

# By the `id` of the real object, since not all of them can be hashed.
_REPLACEMENTS: dict[int, Any] = {
    **{id(getattr(cuda, name)): replacement for name, replacement in INTRINSICS.items()},
    **{id(function): replacement for function, replacement in MATH.items()},
    **{id(module.literal_unroll): lambda items: items for module in (numba, cuda)},
}


class _Module:
    """Stands for a module, whose attributes it rebinds as they are first used."""

    def __init__(self, module: ModuleType, rebind: Callable[[Any, str], Any]) -> None:
        self.__module = module
        self.__rebind = rebind

    def __getattr__(self, name: str) -> Any:
        if self.__module is cuda and name in LANE_VALUES:
            return LANE_VALUES[name]()
        if self.__module is cuda and name == "fp16":
            importlib.import_module("numba.cuda.fp16")  # It is slow, so Numba leaves it until its first compile.
        value = vars(self)[name] = self.__rebind(getattr(self.__module, name), f"{self.__module.__name__}.{name}")
        return value


class Rebinder:
    """Keeps what it has rebuilt, so globals are frozen at a function's first launch, as Numba freezes them."""

    def __init__(self) -> None:
        self._functions: dict[FunctionType, FunctionType] = {}
        self._objects: dict[tuple[int, bool], tuple[Any, Any]] = {}  # Holds the original too, to keep its `id` taken.

    def rebuild(self, function: FunctionType) -> FunctionType:
        if function in self._functions:
            return self._functions[function]
        library = _in_library(function)
        code = function.__code__.replace() if library else _with_typed_literals(function.__code__)
        namespace = {
            "__builtins__": _LIBRARY_BUILTINS if library else _KERNEL_BUILTINS,
            "__name__": function.__module__,
        }
        cells = tuple(CellType() for _ in code.co_freevars)
        # It is filed before it is filled, since it may reach itself.
        rebuilt = self._functions[function] = FunctionType(code, namespace, function.__name__, None, cells)
        for name in sorted(function.__globals__.keys() & _names(code)):
            namespace[name] = self._rebind(function.__globals__[name], name, library)
        for name, cell, original in zip(code.co_freevars, cells, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # The variable has not been assigned yet.
                cell.cell_contents = self._rebind(original.cell_contents, name, library)
        rebuilt.__defaults__ = self._rebind(function.__defaults__, "a default", library)
        keyword_defaults = function.__kwdefaults__ or {}
        rebuilt.__kwdefaults__ = {name: self._rebind(value, name, library) for name, value in keyword_defaults.items()}
        return rebuilt

    def _rebind(self, value: Any, name: str, library: bool) -> Any:
        """What stands for `value` in the library, or in other code."""
        if isinstance(value, int | float | complex | np.number | np.bool_):
            return _plain(value) if library else scalar(value)
        if isinstance(value, tuple):
            return map_tuple(lambda item: self._rebind(item, name, library), value)
        key = id(value), library
        if key not in self._objects:
            self._objects[key] = value, self._replace(value, name, library)
        return self._objects[key][1]

    def _replace(self, value: Any, name: str, library: bool) -> Any:
        if id(value) in _REPLACEMENTS:
            return _REPLACEMENTS[id(value)]
        if id(value) in PRIMITIVE_NAMES:
            name = PRIMITIVE_NAMES[id(value)]
            primitive = getattr(primitives, name, Unsupported(f"the primitive {name}"))
            return primitive if library else _into_library(primitive)
        if isinstance(value, ModuleType):
            return _Module(value, lambda member, member_name: self._rebind(member, member_name, library))
        if isinstance(value, np.ndarray):
            return constant(value)
        if isinstance(value, type) and issubclass(value, enum.IntEnum | enum.IntFlag):
            members = {key: self._rebind(member, key, library) for key, member in value.__members__.items()}
            return type(value.__name__, (), members)
        if (dtype := _as_number_type(value)) is not None:
            return int if library and dtype == np.int64 else NumberType(dtype)
        if isinstance(getattr(value, "py_func", None), FunctionType):
            return self._replace_device_function(value, library)
        return self._replace_other(value, name)

    def _replace_device_function(self, value: Any, library: bool) -> Any:
        rebuilt = self.rebuild(value.py_func)
        if _in_library(value.py_func):
            return rebuilt if library else _into_library(rebuilt)
        return _taking_mount(rebuilt) if isinstance(value, FunctionType) else rebuilt  # A `kernel_call`, or a user's.

    def _replace_other(self, value: Any, name: str) -> Any:
        module = str(getattr(value, "__module__", None))
        if module == _ARGUMENTS_MODULE and isinstance(value, FunctionType):
            return getattr(arguments, value.__name__, Unsupported(name))
        if module == _FP16_MODULE and isinstance(value, FunctionType):
            return FP16.get(value.__name__, Unsupported(name))
        if isinstance(value, np.ufunc):
            return lambda *values: scalar(value(*(x.dtype.type(x) if isinstance(x, Integer) else x for x in values)))
        if module.partition(".")[0] in ("numba", "numpy") and not isinstance(value, np.dtype):
            return Unsupported(name)
        return self.rebuild(value) if isinstance(value, FunctionType) else value


def _in_library(function: FunctionType) -> bool:
    return str(function.__module__).startswith("gpufs.device.")


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for item in code.co_consts:
        if isinstance(item, CodeType):
            yield from _names(item)


def _with_typed_literals(item: Any) -> Any:
    if isinstance(item, CodeType):
        return item.replace(co_consts=_with_typed_literals(item.co_consts))
    return map_tuple(_with_typed_literals, item) if isinstance(item, tuple) else scalar(item)


def _as_number_type(value: Any) -> np.dtype[Any] | None:
    if isinstance(value, type) and value in np.sctypeDict.values() and issubclass(value, np.number | np.bool_):
        return np.dtype(value)
    if isinstance(value, numba.types.Integer | numba.types.Float | numba.types.Complex):
        return np.dtype(value.name)
    return as_dtype(value) if isinstance(value, numba.types.Boolean | numba.types.Record) else None


def _plain(value: Any) -> Any:
    if type(value) is Int64:
        return int(value)
    if isinstance(value, tuple):
        return map_tuple(_plain, value)
    return int(Int64.cast(value)) if isinstance(value, int | np.integer) and type(value) is not bool else value


def _typed(value: Any) -> Any:
    if type(value) is int:
        return Int64(value)
    return map_tuple(_typed, value) if isinstance(value, tuple) and type(value) is not Fs else value


def _into_library(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        return _typed(function(*_plain(args), **kwargs))

    return call


def _taking_mount(function: FunctionType) -> Callable[..., Any]:
    def call(fs: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            arguments.require_mount(function.__name__, fs)
            return function(fs, *args, **kwargs)
        except (TypeError, TypingError) as error:
            kind = TypingError if isinstance(error, TypingError) else TypeError
            raise kind(f"{error}; the call is {usage(function)}") from error

    return call
