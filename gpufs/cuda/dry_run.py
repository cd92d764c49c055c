"""The steps by which a launch compiles a Numba kernel, with no launch. Take them under `target.compiling_for`.

The kernel itself is left as it was, so a later launch compiles it for its own GPU.
"""

import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
from numba import types
from numba.core.errors import NumbaError
from numba.cuda import dispatcher
from numba.cuda.compiler import compile_cuda
from numba.cuda.core.caching import NullCache
from numba.cuda.typing.typeof import typeof
from numpy.lib.stride_tricks import as_strided

from gpufs.cuda import dlpack, library
from gpufs.cuda.buffers import Buffer, describe_memory, is_copy
from gpufs.cuda.compiler import REGISTERS
from gpufs.cuda.launching import dtype_for_kernels

Types = tuple[Any, ...]

_PASSABLE = (
    *(types.Array, types.Record, types.CPointer, types.EnumMember, types.BaseTuple),
    *(types.Number, types.Boolean, types.NPDatetime, types.NPTimedelta),
)
_ADVICE: dict[type, str] = {
    str: "; for a path, pass gpufs.paths([path])[0]",
    list: "; pass np.array(values), or gpufs.paths(names)",
    type(None): "; pass an empty array",
}


def argument_types(kernel: Any, arguments: Sequence[Any]) -> Types:
    """Return the types that a launch would compile a kernel for. Raise TypeError if it could not pass the arguments."""
    if not isinstance(kernel, dispatcher.CUDADispatcher) or kernel.targetoptions.get("device"):
        raise TypeError(f"{kernel.py_func.__name__} is not a kernel; make it one with @cuda.jit, without device=True")
    parameters = inspect.signature(kernel.py_func).parameters
    is_variadic = any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters.values())
    if len(arguments) != len(parameters) and not is_variadic:
        raise TypeError(
            f"{kernel.__name__}({', '.join(parameters)}) cannot take {len(arguments)} argument(s); pass each one, the "
            "mount and those with defaults too, and not in a tuple"
        )
    kinds = tuple(_type_of(value, bool(kernel.extensions)) for value in arguments)
    return kinds if kernel._can_compile else _declared_types(kernel, kinds)


def lower(kernel: Any, kinds: Types) -> Any:
    """Type a kernel and turn it into LLVM's IR, which needs none of CUDA's compilers. Return Numba's code library."""
    options = {name: kernel.targetoptions.get(name, False) for name in ("debug", "fastmath")}
    return compile_cuda(kernel.py_func, types.void, kinds, cc=library.capability(), **options).library


def compile_kernel(kernel: Any, kinds: Types) -> Any:
    """Compile a kernel to PTX. Return Numba's code library, whose `get_cubin` links it."""
    options = kernel.targetoptions | {"link": list(kernel.targetoptions.get("link") or ())}  # Numba appends to it.
    return dispatcher._Kernel(kernel.py_func, kinds, **options).library


def check_options(kernel: Any, code: Any) -> None:
    """Raise for an option of `cuda.jit` that a kernel cannot have if its code calls the device library."""
    if not library.is_linked_by(code):
        return
    if not isinstance(kernel._cache, NullCache):
        raise RuntimeError(f"{kernel.__name__} links gpufs, and Numba cannot cache such a kernel; remove cache=True")
    if (kernel.targetoptions.get("max_registers") or REGISTERS) < REGISTERS:
        raise ValueError(f"gpufs's own functions take {REGISTERS} registers; max_registers cannot be less")


def wrong_argument(value: Any) -> TypeError:
    advice = "; pass its fd" if hasattr(type(value), "fd") else _ADVICE.get(type(value), "")
    kinds = "arrays, numbers, tuples, mounts and their arrays"
    return TypeError(f"a kernel takes {kinds}, not {type(value).__name__}{advice}")


def _declared_types(kernel: Any, kinds: Types) -> Types:
    """Choose among the signatures that `cuda.jit` was given. With only one, a launch looks at no argument's type."""
    signatures = [compiled.signature for compiled in kernel.overloads.values()]
    chosen = signatures[0] if kernel.specialized else kernel.typingctx.resolve_overload(kernel, signatures, kinds, {})
    if chosen is None:
        raise TypeError(f"no signature of {kernel.__name__} takes {', '.join(map(str, kinds))}")
    return tuple(chosen.args)


def _type_of(value: Any, has_extensions: bool) -> Any:
    """Find an argument's type. Numba's `extensions` can make any type passable."""
    if isinstance(value, tuple):
        return types.BaseTuple.from_types([_type_of(item, has_extensions) for item in value], type(value))
    kind = getattr(value, "_numba_type_", None)
    if kind is None and (
        isinstance(value, np.ndarray) or dlpack.offers(value) or hasattr(value, "__cuda_array_interface__")
    ):
        buffer = describe_memory(value, None)
        return _array_type(buffer, is_writable=buffer.writable and not is_copy(value, buffer, None))
    try:
        kind = typeof(value) if kind is None else kind
    except (NumbaError, ValueError) as error:
        raise wrong_argument(value) from error
    if not (has_extensions or isinstance(kind, _PASSABLE)):
        raise wrong_argument(value)
    return kind


def _array_type(buffer: Buffer, is_writable: bool) -> Any:
    """A launch copies a host array to the GPU, in C order unless it is in Fortran's."""
    try:
        element = typeof(np.empty(0, dtype_for_kernels(buffer.dtype))).dtype
    except NumbaError as error:
        advice = "convert it, or pass its bits as integers, as in array.view(np.uint8)"
        raise TypeError(f"Numba has no arrays of {buffer.dtype}; {advice}") from error
    flags = as_strided(np.empty(0, f"V{buffer.dtype.itemsize}"), buffer.shape, buffer.strides).flags
    layout = "C" if flags.c_contiguous else "F" if flags.f_contiguous else "A" if buffer.on_gpu else "C"
    return types.Array(element, len(buffer.shape), layout, readonly=not is_writable)
