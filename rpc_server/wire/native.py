"""What compiled code is built from: decorators that cache it, and ordered loads and stores at addresses.

Numba does not turn a member of an IntEnum into an integer by itself. Where one is needed, `Enum.MEMBER + 0` does.
"""

import contextlib
import ctypes
import gc
import mmap
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar, cast

import llvmlite
import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils, config
from numba.core.ccallback import CFunc
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher
from numba.extending import as_numba_type, intrinsic

from rpc_server.wire.caches import FunctionCache, cache_folder, taking_turn
from rpc_server.wire.inner_code import InnerCompiler
from rpc_server.wire.linux import IS_ARM

Address = int
Function = TypeVar("Function", bound=Callable[..., Any])

LINE_BYTES = 64

FOR_PYTHON: list[Any] = []  # The `compiled` and `brief` functions of the modules imported so far.

_L1, _L2 = 3, 2  # As LLVM's prefetch numbers the caches.
_WORD = ir.IntType(64)
_INT = ir.IntType(32)
_int, _word = types.int32, types.int64

# A function's code depends on the constants and functions that it imports, so the key covers all that it may.
_PACKAGE = Path(__file__).parents[1]
_SOURCES = [path for folder in ("data", "stores", "wire") for path in (_PACKAGE / folder).rglob("*.py")]
_COMPILER = numba.__version__, llvmlite.__version__, sys.implementation.cache_tag, config.OPT, config.BOUNDSCHECK
_CACHE = cache_folder("server", _SOURCES, _COMPILER)
_OPTIONS = {"nopython": True, "error_model": "numpy"}


@contextlib.contextmanager
def _jit_enabled() -> Iterator[None]:
    """Set NUMBA_DISABLE_JIT aside. It is for debugging the user's own functions, and these cannot run as Python."""
    with global_compiler_lock:
        config.reload_config()  # Otherwise the compiler's own reload might undo the change.
        usual, config.DISABLE_JIT = config.DISABLE_JIT, 0
        try:
            yield
        finally:
            config.DISABLE_JIT = usual


@contextlib.contextmanager
def seldom_collecting() -> Iterator[None]:
    """Make garbage collections rare, for a compile. Most of what Numba makes stays alive, so they only take time."""
    with global_compiler_lock:  # Or another thread might take this threshold for the usual one.
        usual = gc.get_threshold()
        gc.set_threshold(usual[0] and 200_000)  # A 0 turns them off.
        try:
            yield
        finally:
            gc.set_threshold(*usual)


def turn_to_compile() -> contextlib.AbstractContextManager[None]:
    """Wait for any other process that is filling the server's part of the cache."""
    return taking_turn(_CACHE)


class _Dispatcher(CPUDispatcher):
    """What `numba.njit` makes, but whatever NUMBA_DISABLE_JIT says."""

    def compile(self, sig: Any) -> Any:
        with _jit_enabled():
            return super().compile(sig)


class _InnerDispatcher(_Dispatcher):
    def add_overload(self, cres: Any) -> None:
        """Offer a result to compiled callers. Numba finds their callee by its entry point, so any object serves."""
        cres = cres._replace(entry_point=object())
        self.overloads[tuple(cres.signature.args)] = cres
        self.targetctx.insert_user_function(cres.entry_point, cres.fndesc, [cres.library])


def _for_python(function: Function, **options: bool) -> Function:
    dispatcher: Any = _Dispatcher(function, targetoptions=_OPTIONS | options)
    dispatcher._cache = FunctionCache(_CACHE, function)
    FOR_PYTHON.append(dispatcher)
    return cast(Function, dispatcher)


def _c_function(function: Callable[..., Any], signature: Any) -> Any:
    """Do as `numba.cfunc` does, but with gpufs's cache."""
    result: Any = CFunc(function, (signature.args, signature.return_type), locals={}, options={"error_model": "numpy"})
    result._cache = FunctionCache(_CACHE, function)
    with _jit_enabled():
        result.compile()
    return result


def compiled(function: Function) -> Function:
    """Compile a function that Python calls. It runs without the GIL."""
    return _for_python(function, nogil=True)


def brief(function: Function) -> Function:
    """Compile a function that Python calls, and that keeps the GIL: it is over sooner than that could change hands."""
    return _for_python(function)


def inner(function: Function) -> Function:
    """Compile a function that only compiled code calls."""
    options = _OPTIONS | {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(Function, _InnerDispatcher(function, targetoptions=options, pipeline_class=InnerCompiler))


def _annotated_types(function: Any) -> tuple[Any, ...]:
    """An array is taken to be of contiguous words."""
    annotations = [kind for name, kind in function.py_func.__annotations__.items() if name != "return"]
    return tuple(_word[::1] if kind is np.ndarray else as_numba_type(kind) for kind in annotations)


def compile_now(function: Any) -> None:
    """Compile or load a function for the types in its annotations, ahead of its first call."""
    kinds = _annotated_types(function)
    if kinds not in function.signatures:  # It may have others, for the constants that compiled callers pass.
        function.compile(kinds)


def is_compiled(function: Any) -> bool:
    """Whether `compile_now` would find a `compiled` or `brief` function in memory or in the cache."""
    kinds = _annotated_types(function)
    return kinds in function.signatures or function._cache.has_overload(kinds, function.targetctx)


def signal_handler(function: Callable[[int, Address, Address], None]) -> Any:
    """Compile a function for `sigaction`, now. The result has its `address`, and must be kept."""
    return _c_function(function, types.void(_int, _word, _word))


def transfer_function(function: Callable[[int, Address, int, int, Address], int]) -> Any:
    """Compile a store's function for `call_transfer`, now. The result has its `address`, and must be kept."""
    return _c_function(function, _word(*[_word] * 5))


def address_of(memory: mmap.mmap) -> Address:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


def word_at(address: Address) -> ctypes.c_int64:
    return ctypes.c_int64.from_address(address)


def private_memory(size_bytes: int) -> mmap.mmap:
    """Map zeros that start at a page's edge, and cost nothing until they are touched."""
    return mmap.mmap(-1, size_bytes, mmap.MAP_PRIVATE)


def operation(result: Any, *arguments: Any) -> Callable[[Callable[..., Any]], Any]:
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
            3: lambda context, a, b, c: typed,
            6: lambda context, a, b, c, d, e, f: typed,
        }
        return intrinsic(typers[len(arguments)])

    return make


def _pointer(builder: Any, address: Any, bits: int = 64) -> Any:
    return builder.inttoptr(address, ir.IntType(bits).as_pointer())


@operation(_word, _word)
def load(builder: Any, address: Any) -> Any:
    """Load a word with acquire order: what its writer did before the store is visible afterwards."""
    return builder.load_atomic(_pointer(builder, address), "acquire", 8, typ=_WORD)


@operation(types.void, _word, _word)
def store(builder: Any, address: Any, value: Any) -> None:
    """Store a word with release order."""
    builder.store_atomic(value, _pointer(builder, address), "release", 8)


@operation(_word, _word)
def get(builder: Any, address: Any) -> Any:
    """Load a word that no other thread is writing. The compiler may move or drop the load."""
    return builder.load(_pointer(builder, address), typ=_WORD)


@operation(types.void, _word, _word)
def put(builder: Any, address: Any, value: Any) -> None:
    """Store a word that no other thread is reading."""
    builder.store(value, _pointer(builder, address))


@operation(types.void, _word, _word)
def add(builder: Any, address: Any, amount: Any) -> None:
    """Add to a word that no other thread is writing."""
    pointer = _pointer(builder, address)
    builder.store(builder.add(builder.load(pointer, typ=_WORD), amount), pointer)


@operation(types.void, _word, _word)
def add_atomically(builder: Any, address: Any, amount: Any) -> None:
    builder.atomic_rmw("add", _pointer(builder, address), amount, "acq_rel")


@operation(_word, _word)
def load_32(builder: Any, address: Any) -> Any:
    """Load an unsigned 32-bit word with acquire order."""
    return builder.zext(builder.load_atomic(_pointer(builder, address, 32), "acquire", 4, typ=_INT), _WORD)


@operation(types.void, _word, _word)
def store_32(builder: Any, address: Any, value: Any) -> None:
    builder.store_atomic(builder.trunc(value, _INT), _pointer(builder, address, 32), "release", 4)


@operation(types.boolean, _word, _word, _word)
def replace(builder: Any, address: Any, old: Any, new: Any) -> Any:
    """Compare and swap, and say whether it swapped."""
    return builder.extract_value(builder.cmpxchg(_pointer(builder, address), old, new, "acq_rel", "acquire"), 1)


@operation(types.void)
def finish_loads(builder: Any) -> None:
    """Keep the plain loads so far ahead of later loads."""
    builder.fence("acquire")


@operation(types.void)
def fence(builder: Any) -> None:
    """Keep a store ahead of a later load, which neither an acquire nor a release does."""
    builder.fence("seq_cst")


@brief
def load_in_order(address: Address) -> int:
    """Load a word from Python, ahead of all that follows."""
    return load(address)


@brief
def store_in_order(address: Address, value: int) -> None:
    """Store a word from Python. Other threads see it after all that came before, and before all that follows."""
    store(address, value)
    fence()


@operation(_word, _word)
def lowest_bit(builder: Any, word: Any) -> Any:
    """The index of the lowest set bit, or 64."""
    return builder.cttz(word, ir.Constant(ir.IntType(1), 0))


@operation(_word, _word)
def highest_bit(builder: Any, word: Any) -> Any:
    """The index of the highest set bit, or -1."""
    return builder.sub(_WORD(63), builder.ctlz(word, ir.Constant(ir.IntType(1), 0)))


@operation(_word)
def stack_word(builder: Any) -> Any:
    """The address of a word that lasts until the caller returns."""
    return builder.ptrtoint(cgutils.alloca_once(builder, _WORD), _WORD)


def call_function(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    """Emit a call of a function of libc's or of LLVM's."""
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def _errno_pointer(builder: Any) -> Any:
    return _pointer(builder, call_function(builder, "__errno_location", _WORD), 32)


@operation(_word)
def last_errno(builder: Any) -> Any:
    return builder.sext(builder.load(_errno_pointer(builder), typ=_INT), _WORD)


@operation(types.void, _word)
def set_errno(builder: Any, code: Any) -> None:
    builder.store(builder.trunc(code, _INT), _errno_pointer(builder))


@operation(types.void)
def relax(builder: Any) -> None:
    """Leave the core to its other hardware thread for a moment."""
    if not IS_ARM:
        call_function(builder, "llvm.x86.sse2.pause", ir.VoidType())


def _prefetcher(to_write: bool, locality: int) -> Any:
    """Make the operation that prefetches the line at an address. It never faults."""
    flags = _INT(int(to_write)), _INT(locality), _INT(1)  # The last says that it is data, not code.

    def emit(builder: Any, address: Any) -> None:
        call_function(builder, "llvm.prefetch.p0", ir.VoidType(), _pointer(builder, address, 8), *flags)

    return operation(types.void, _word)(emit)


prefetch = _prefetcher(False, _L1)
prefetch_to_l2 = _prefetcher(False, _L2)  # For many lines at once.
prefetch_to_write = _prefetcher(True, _L1)


@operation(_int, _word)
def set_jump(builder: Any, buffer: Any) -> Any:
    """Return 0, and later 1 if `libc.longjmp` is given the buffer before the caller has returned."""
    function = cgutils.get_or_insert_function(builder.module, ir.FunctionType(_INT, [_WORD]), "_setjmp")
    function.attributes.add("returns_twice")
    return builder.call(function, [buffer])


@operation(_word, _word, _word, _word, _word, _word, _word)
def call_transfer(builder: Any, function: Any, *arguments: Any) -> Any:
    """Call the function at an address as `Store.pread_address` says."""
    kind = ir.FunctionType(_WORD, [argument.type for argument in arguments])
    return builder.call(builder.inttoptr(function, kind.as_pointer()), arguments)


c_memcpy = types.ExternalFunction("memcpy", _word(_word, _word, _word))
c_memset = types.ExternalFunction("memset", _word(_word, _int, _word))
