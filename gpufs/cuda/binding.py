"""How a user's kernel reaches the device library."""

import inspect
from collections.abc import Callable
from typing import Any, cast

from numba.core.errors import TypingError

from gpufs.cuda import library
from gpufs.device.warp.linkage import FS_TYPE, Function, stand_in


def kernel_call(function: Function, inline: str = "never") -> Function:
    """A public call. Its body is compiled with the user's kernel, so it does no more than convert arguments."""

    def select(fs: Any, *args: Any, **kwargs: Any) -> Callable[..., Any]:
        if fs != FS_TYPE:
            raise TypingError(f"gpufs: the first argument of {function.__name__} is the mount, not {fs}")
        return function

    select.__dict__["__signature__"] = inspect.signature(function)  # Numba finds the defaults by it.
    return stand_in(function, select, inline)


def inlined_kernel_call(function: Function) -> Function:
    """One that returns an array, which Numba allows only if it never compiles the function by itself."""
    return kernel_call(function, "always")


def linked(entry: Function) -> Function:
    """An entry of `device.calls`, which kernels link from the compiled library and do not compile again."""
    function = cast(Any, entry).py_func
    return cast(Function, stand_in(function, lambda *args: library.call_entry(function)))
