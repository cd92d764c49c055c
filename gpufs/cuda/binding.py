"""How a user's kernel reaches the device library. Both kinds of stand-in carry `py_func`, as a Numba dispatcher does."""

import functools
from collections.abc import Callable
from typing import Any, cast

from numba import types
from numba.core.errors import TypingError
from numba.cuda.extending import overload

from gpufs.cuda import library
from gpufs.device.linkage import FS_TYPE, Function


def _stand_in(function: Callable[..., Any]) -> Any:
    @functools.wraps(function)
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        raise TypeError(f"{function.__name__} can only be called in a kernel; run one with fs.launch(kernel, ...)")

    stand_in.__dict__["py_func"] = function
    return stand_in


def kernel_call(function: Function) -> Function:
    """A public call. Its body is compiled with the user's kernel, so it does no more than convert arguments."""
    stand_in = _stand_in(function)

    def select(fs: Any, *args: Any, **kwargs: Any) -> Callable[..., Any]:
        if fs != FS_TYPE:
            raise TypingError(f"gpufs: the first argument of {function.__name__} is the mount, not {fs}")
        return function

    overload(stand_in, target="cuda", strict=False, prefer_literal=True, jit_options={"forceinline": True})(select)
    return cast(Function, stand_in)


def linked(entry: Function) -> Function:
    """An entry of `device.calls`, which kernels link from the compiled library and do not compile again."""
    function = cast(Any, entry).py_func
    stand_in = _stand_in(function)

    def select(*args: types.Type) -> Callable[..., Any]:
        declared = library.declare_entry(function)
        return lambda *args: declared(*args)

    overload(stand_in, target="cuda", strict=False, jit_options={"forceinline": True})(select)
    return cast(Function, stand_in)
