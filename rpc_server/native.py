"""What the compiled loops stand on: ordered loads and stores at addresses, libc, and a cache that sees every edit."""

import platform
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from rpc_server.caches import cache_folder

Address = int
Function = TypeVar("Function", bound=Callable[..., Any])

_WORD = ir.IntType(64)
_int, _word = types.int32, types.int64

# Numba's own key covers a function's file alone, not the constants and functions that it imports.
_CACHE = cache_folder("server", Path(__file__).parent.glob("*.py"), numba.__version__)


def compiled(function: Function) -> Function:
    """Compile a function that Python calls. It runs without the GIL."""
    usual, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(_CACHE)
    try:
        return cast(Function, numba.njit(nogil=True, cache=True, error_model="numpy")(function))
    finally:
        numba.config.CACHE_DIR = usual


def inner(function: Function) -> Function:
    """Compile a function that only compiled code calls."""
    return cast(Function, numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)(function))


def _operation(result: Any, *arguments: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make an intrinsic from a function of an LLVM builder and the arguments' values."""

    def make(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            value = emit(builder, *values)
            return context.get_dummy_value() if result == types.void else value

        typed = result(*arguments), generate
        typers: dict[int, Callable[..., Any]] = {
            0: lambda context: typed,
            1: lambda context, a: typed,
            2: lambda context, a, b: typed,
            5: lambda context, a, b, c, d, e: typed,
        }
        return intrinsic(typers[len(arguments)])

    return make


def _pointer(builder: Any, address: Any, bits: int = 64) -> Any:
    return builder.inttoptr(address, ir.IntType(bits).as_pointer())


@_operation(_word, _word)
def load(builder: Any, address: Any) -> Any:
    """An acquire: what its writer did before the store is visible after it."""
    return builder.load_atomic(_pointer(builder, address), "acquire", 8, typ=_WORD)


@_operation(types.void, _word, _word)
def store(builder: Any, address: Any, value: Any) -> None:
    """A release."""
    builder.store_atomic(value, _pointer(builder, address), "release", 8)


@_operation(types.void)
def fence(builder: Any) -> None:
    """Keeps a store ahead of a later load, which neither an acquire nor a release does."""
    builder.fence("seq_cst")


@_operation(types.void, _word, _word)
def store_byte(builder: Any, address: Any, value: Any) -> None:
    builder.store(builder.trunc(value, ir.IntType(8)), _pointer(builder, address, 8))


@_operation(_word, _word)
def lowest_bit(builder: Any, word: Any) -> Any:
    """64 if there is none."""
    return builder.cttz(word, ir.Constant(ir.IntType(1), 0))


@_operation(_word)
def last_errno(builder: Any) -> Any:
    locate = cgutils.get_or_insert_function(builder.module, ir.FunctionType(_WORD, []), "__errno_location")
    return builder.sext(builder.load(_pointer(builder, builder.call(locate, []), 32), typ=ir.IntType(32)), _WORD)


@_operation(types.void)
def relax(builder: Any) -> None:
    """Leave the core to its other hardware thread for a moment."""
    if platform.machine() == "x86_64":
        pause = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(ir.VoidType(), []), "llvm.x86.sse2.pause"
        )
        builder.call(pause, [])


@_operation(_word, _word, _int, _word, _word, _word)
def call_transfer(builder: Any, function: Any, *arguments: Any) -> Any:
    """Call the function at an address as `pread` is called."""
    kind = ir.FunctionType(_WORD, [argument.type for argument in arguments])
    return builder.call(builder.inttoptr(function, kind.as_pointer()), arguments)


# A C int must be declared as int32, or -1 reads as 4294967295.
c_open = types.ExternalFunction("open", _int(_word, _int))
c_close = types.ExternalFunction("close", _int(_int))
c_lseek = types.ExternalFunction("lseek", _word(_int, _word, _int))
c_fallocate = types.ExternalFunction("fallocate", _int(_int, _int, _word, _word))
c_fstatfs = types.ExternalFunction("fstatfs", _int(_int, _word))
c_memset = types.ExternalFunction("memset", _word(_word, _int, _word))
c_clock_gettime = types.ExternalFunction("clock_gettime", _int(_int, _word))
c_eventfd_read = types.ExternalFunction("eventfd_read", _int(_int, _word))
c_eventfd_write = types.ExternalFunction("eventfd_write", _int(_int, _word))
c_sched_yield = types.ExternalFunction("sched_yield", _int())
c_usleep = types.ExternalFunction("usleep", _int(_int))
