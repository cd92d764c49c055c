"""NVTX ranges, which show the host's calls on a profiler's timeline if the `nvtx` package is installed."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

try:
    import nvtx
except ImportError:
    nvtx = None

Function = TypeVar("Function", bound=Callable[..., Any])


def traced(function: Function) -> Function:
    if nvtx is None:
        return function

    @functools.wraps(function)
    def within_range(*args: Any, **kwargs: Any) -> Any:
        nvtx.push_range(function.__qualname__, domain="gpufs")
        try:
            return function(*args, **kwargs)
        finally:
            nvtx.pop_range(domain="gpufs")

    return cast(Function, within_range)
