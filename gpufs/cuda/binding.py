"""How a user's kernel reaches the device library."""

from collections.abc import Callable
from typing import Any, cast

from numba.core.errors import TypingError

from gpufs.cuda import library
from gpufs.device.linkage import FS_TYPE, Function, stand_in


def kernel_call(function: Function) -> Function:
    """A public call. Its body is compiled with the user's kernel, so it does no more than convert arguments."""

    def select(fs: Any, *args: Any, **kwargs: Any) -> Callable[..., Any]:
        if fs != FS_TYPE:
            raise TypingError(f"gpufs: the first argument of {function.__name__} is the mount, not {fs}")
        return function

    return stand_in(function, select)


def linked(entry: Function) -> Function:
    """An entry of `device.calls`, which kernels link from the compiled library and do not compile again."""
    function = cast(Any, entry).py_func
    return cast(Function, stand_in(function, lambda *args: library.call_entry(function)))
