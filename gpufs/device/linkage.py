"""The two ways in which the library's functions are compiled.

A hit must cost as little as a copy, so its path is inlined into the user's kernel, where a mount's fields are kernel
parameters and take no registers. All that waits is `outlined`: compiled once to machine code, within 64 registers, and
only called from kernels. That keeps their link short, and leaves them free to have blocks of any size.
"""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

from numba import cuda, types

from gpufs.device.layout import Fs

Function = TypeVar("Function", bound=Callable[..., Any])

FS_TYPE = types.NamedUniTuple(types.int64, len(Fs._fields), Fs)
OUTLINED: list[Callable[..., Any]] = []


def symbol(function: Callable[..., Any]) -> str:
    return f"gpufs_{function.__name__}"


def signature(function: Callable[..., Any]) -> Any:
    """For the C ABI: every argument is a mount or an int64, and so is the result if there is one."""
    python = inspect.signature(function)
    result = types.void if python.return_annotation is None else types.int64
    return result(*(FS_TYPE if argument.annotation is Fs else types.int64 for argument in python.parameters.values()))


def declare(function: Callable[..., Any], link: tuple[Any, ...] = ()) -> Any:
    return cuda.declare_device(symbol(function), signature(function), link=list(link), abi="c")


def device(function: Function) -> Function:
    """Device code that is inlined into its caller."""
    return cast(Function, cuda.jit(device=True, forceinline=True)(function))


def outlined(function: Function) -> Function:
    """Device code that is called. Its name must be unique in the library."""
    OUTLINED.append(function)
    declared = declare(function)
    declared.py_func = function
    return cast(Function, declared)
