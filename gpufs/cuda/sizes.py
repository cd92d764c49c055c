"""Estimates of what device functions cost to compile. They decide only the order of the work, and never its result."""

import functools
import inspect
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from gpufs.device.warp.linkage import OUTLINED

_OVERHEAD = 200  # What any function costs Numba, as so many bytes of bytecode.


def inlined_size(function: Any) -> int:
    """Return the size of a function with all that is inlined into it."""
    sizes, waiting = {}, [getattr(function, "py_func", function)]
    while waiting:
        if (code := (caller := waiting.pop()).__code__) not in sizes:
            sizes[code] = _OVERHEAD + len(code.co_code)
            waiting += _inlined_callees(caller)
    return sum(sizes.values())


@functools.cache
def _inlined_callees(function: FunctionType) -> list[FunctionType]:
    bodies = (getattr(value, "py_func", None) for value in _named_by(function))
    return [body for body in bodies if inspect.isfunction(body) and body not in OUTLINED]


def _named_by(function: FunctionType) -> Iterator[Any]:
    """Yield what a function may refer to: its closure, its globals, and the members of modules among those."""
    names = function.__code__.co_names
    yield from (cell.cell_contents for cell in function.__closure__ or ())
    for value in map(function.__globals__.get, names):
        yield from map(vars(value).get, names) if inspect.ismodule(value) else [value]
