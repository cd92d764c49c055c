"""The two ways in which the library's functions are compiled.

A hit must cost as little as a copy, so its path is inlined into the user's kernel, where a mount's fields are kernel
parameters and take no registers. All that waits is `outlined`: compiled once to machine code, within 64 registers, and
only called from kernels. That keeps their link short, and leaves them free to have blocks of any size.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

from numba import cuda, types
from numba.cuda.extending import overload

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


def stand_in(function: Function, select: Callable[..., Callable[..., Any]]) -> Function:
    """What device code calls in place of a function. Numba compiles what `select` returns for the arguments' types.

    Like a Numba dispatcher it has a `py_func`, which is what the simulator runs.
    """

    @functools.wraps(function)
    def refuse(*args: Any, **kwargs: Any) -> Any:
        raise TypeError(f"{function.__name__} can only be called in a kernel; run one with fs.launch(kernel, ...)")

    refuse.__dict__["py_func"] = function
    overload(refuse, target="cuda", strict=False, prefer_literal=True, jit_options={"forceinline": True})(select)
    return cast(Function, refuse)


def call_together(declared: Any) -> Callable[..., Any]:
    """An implementation that calls a declared function with the whole warp.

    Numba cannot mark a declaration convergent, so the optimiser may copy the call into both arms of an earlier
    `if lane == 0`, and the lanes then miss each other. It never copies a block that holds a `syncwarp`.
    """

    def call(*args: Any) -> Any:
        result = declared(*args)
        cuda.syncwarp()
        return result

    return call


def outlined(function: Function) -> Function:
    """Device code that a whole warp calls. Its name must be unique in the library."""
    OUTLINED.append(function)
    call = call_together(declare(function))
    return stand_in(function, lambda *args: call)


def outlined_for_lanes(function: Function) -> Function:
    """The same for code that any lane may call."""
    OUTLINED.append(function)
    declared = declare(function)
    return stand_in(function, lambda *args: lambda *args: declared(*args))
