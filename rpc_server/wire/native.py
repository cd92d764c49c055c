"""What the compiled loops stand on: ordered loads and stores at addresses, libc, and a cache that sees every edit."""

import contextlib
import ctypes
import mmap
import platform
import resource
from collections.abc import Callable, Iterator
from enum import IntEnum
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from rpc_server.wire.caches import cache_folder
from rpc_server.wire.stamps import SECOND_NS

Address = int
Function = TypeVar("Function", bound=Callable[..., Any])

LINE_BYTES = 64
EXT4, TMPFS, OVERLAYFS = 0xEF53, 0x01021994, 0x794C7630  # As `file_system` names them.

_FSTAT = 80 if platform.machine() == "aarch64" else 5  # libc's is a slower call, or in old versions no symbol at all.
_SECTOR_BYTES = 512
_L1, _L2 = 3, 2  # As LLVM's prefetch numbers the caches.
_WORD = ir.IntType(64)
_INT = ir.IntType(32)
_int, _word = types.int32, types.int64

# Numba's own key covers a function's file alone, not the constants and functions that it imports.
_CACHE = cache_folder("server", Path(__file__).parents[1].rglob("*.py"), numba.__version__)


class _Stat(IntEnum):
    SIZE = 48
    SECTORS = 64
    CTIME_S = 104
    CTIME_NS = 112


class Usage(IntEnum):
    """In struct rusage."""

    MAJOR_FAULTS = 72
    WAITS = 128  # Voluntary context switches.


@contextlib.contextmanager
def _own_cache() -> Iterator[None]:
    usual, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(_CACHE)
    try:
        yield
    finally:
        numba.config.CACHE_DIR = usual


def compiled(function: Function) -> Function:
    """Compile a function that Python calls. It runs without the GIL."""
    with _own_cache():
        return cast(Function, numba.njit(nogil=True, cache=True, error_model="numpy")(function))


def brief(function: Function) -> Function:
    """As `compiled`, for one that is over sooner than the GIL could pass to another thread and back."""
    with _own_cache():
        return cast(Function, numba.njit(cache=True, error_model="numpy")(function))


def signal_handler(function: Callable[[int, Address, Address], None]) -> Any:
    """Compile a function for `sigaction`, now. The result has its `address`, and must be kept."""
    with _own_cache():
        return numba.cfunc(types.void(_int, _word, _word), cache=True, error_model="numpy")(function)


def transfer_function(function: Callable[[int, Address, int, int, Address], int]) -> Any:
    """The same, for `call_transfer`."""
    with _own_cache():
        return numba.cfunc(_word(*[_word] * 5), cache=True, error_model="numpy")(function)


def address_of(memory: mmap.mmap) -> Address:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


def word_at(address: Address) -> ctypes.c_int64:
    return ctypes.c_int64.from_address(address)


def private_memory(size_bytes: int) -> mmap.mmap:
    """Zeros that start at a page's edge, and cost nothing until they are touched."""
    return mmap.mmap(-1, size_bytes, mmap.MAP_PRIVATE)


def inner(function: Function) -> Function:
    """Compile a function that only compiled code calls."""
    return cast(Function, numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)(function))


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
    """An acquire: what its writer did before the store is visible after it."""
    return builder.load_atomic(_pointer(builder, address), "acquire", 8, typ=_WORD)


@operation(types.void, _word, _word)
def store(builder: Any, address: Any, value: Any) -> None:
    """A release."""
    builder.store_atomic(value, _pointer(builder, address), "release", 8)


@operation(_word, _word)
def get(builder: Any, address: Any) -> Any:
    """A load that the compiler may move or drop: for a word that no other thread is writing."""
    return builder.load(_pointer(builder, address), typ=_WORD)


@operation(types.void, _word, _word)
def put(builder: Any, address: Any, value: Any) -> None:
    """The store that goes with `get`."""
    builder.store(value, _pointer(builder, address))


@operation(types.void, _word, _word)
def add(builder: Any, address: Any, amount: Any) -> None:
    """A `get` and a `put`."""
    pointer = _pointer(builder, address)
    builder.store(builder.add(builder.load(pointer, typ=_WORD), amount), pointer)


@operation(types.void, _word, _word)
def add_atomically(builder: Any, address: Any, amount: Any) -> None:
    builder.atomic_rmw("add", _pointer(builder, address), amount, "acq_rel")


@operation(_word, _word)
def load_32(builder: Any, address: Any) -> Any:
    """As `load`, of an unsigned 32-bit word."""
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
    """Keeps plain loads ahead of later ones."""
    builder.fence("acquire")


@operation(types.void)
def fence(builder: Any) -> None:
    """Keeps a store ahead of a later load, which neither an acquire nor a release does."""
    builder.fence("seq_cst")


@operation(types.void, _word, _word)
def store_byte(builder: Any, address: Any, value: Any) -> None:
    builder.store(builder.trunc(value, ir.IntType(8)), _pointer(builder, address, 8))


@operation(_word, _word)
def lowest_bit(builder: Any, word: Any) -> Any:
    """64 if there is none."""
    return builder.cttz(word, ir.Constant(ir.IntType(1), 0))


@operation(_word, _word)
def highest_bit(builder: Any, word: Any) -> Any:
    """-1 if there is none."""
    return builder.sub(_WORD(63), builder.ctlz(word, ir.Constant(ir.IntType(1), 0)))


@operation(_word)
def stack_word(builder: Any) -> Any:
    """The address of a word that lasts until the caller returns."""
    return builder.ptrtoint(cgutils.alloca_once(builder, _WORD), _WORD)


def _errno_pointer(builder: Any) -> Any:
    locate = cgutils.get_or_insert_function(builder.module, ir.FunctionType(_WORD, []), "__errno_location")
    return _pointer(builder, builder.call(locate, []), 32)


@operation(_word)
def last_errno(builder: Any) -> Any:
    return builder.sext(builder.load(_errno_pointer(builder), typ=_INT), _WORD)


@operation(types.void, _word)
def set_errno(builder: Any, code: Any) -> None:
    builder.store(builder.trunc(code, _INT), _errno_pointer(builder))


@operation(types.void)
def relax(builder: Any) -> None:
    """Leave the core to its other hardware thread for a moment."""
    if platform.machine() == "x86_64":
        pause = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(ir.VoidType(), []), "llvm.x86.sse2.pause"
        )
        builder.call(pause, [])


def _prefetch(builder: Any, address: Any, to_write: bool, locality: int) -> None:
    pointer = _pointer(builder, address, 8)
    kind = ir.FunctionType(ir.VoidType(), [pointer.type, _INT, _INT, _INT])
    data = _INT(1)
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(function, [pointer, _INT(int(to_write)), _INT(locality), data])


@operation(types.void, _word)
def prefetch(builder: Any, address: Any) -> None:
    """It never faults, like the next two."""
    _prefetch(builder, address, False, _L1)


@operation(types.void, _word)
def prefetch_to_l2(builder: Any, address: Any) -> None:
    """For many lines at once."""
    _prefetch(builder, address, False, _L2)


@operation(types.void, _word)
def prefetch_to_write(builder: Any, address: Any) -> None:
    _prefetch(builder, address, True, _L1)


@operation(_int, _word)
def set_jump(builder: Any, buffer: Any) -> Any:
    """0; and then 1, if `c_longjmp` is given the buffer before the caller has returned."""
    function = cgutils.get_or_insert_function(builder.module, ir.FunctionType(_INT, [_WORD]), "_setjmp")
    function.attributes.add("returns_twice")
    return builder.call(function, [buffer])


@operation(_word, _word, _word, _word, _word, _word, _word)
def call_transfer(builder: Any, function: Any, *arguments: Any) -> Any:
    """Call the function at an address as `Store.pread_address` says."""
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
c_memcpy = types.ExternalFunction("memcpy", _word(_word, _word, _word))
c_preadv2 = types.ExternalFunction("preadv2", _word(_int, _word, _int, _word, _int))
c_read = types.ExternalFunction("read", _word(_int, _word, _word))
c_write = types.ExternalFunction("write", _word(_int, _word, _word))
c_fadvise = types.ExternalFunction("posix_fadvise", _int(_int, _word, _word, _int))
c_mmap = types.ExternalFunction("mmap", _word(_word, _word, _int, _int, _int, _word))
c_munmap = types.ExternalFunction("munmap", _int(_word, _word))
c_madvise = types.ExternalFunction("madvise", _int(_word, _word, _int))
c_getrusage = types.ExternalFunction("getrusage", _int(_int, _word))
c_longjmp = types.ExternalFunction("_longjmp", types.void(_word, _int))
c_signal = types.ExternalFunction("signal", _word(_int, _word))
c_raise = types.ExternalFunction("raise", _int(_int))
c_syscall = types.ExternalFunction("syscall", _word(*[_word] * 7))


@inner
def clock_ns(clock: int, scratch: Address) -> int:
    c_clock_gettime(clock, scratch)
    return get(scratch) * SECOND_NS + get(scratch + 8)


@inner
def file_system(fd: int, scratch: Address) -> int:
    """Its magic number, or 0."""
    return get(scratch) if c_fstatfs(fd, scratch) == 0 else 0


@inner
def file_status(fd: int, scratch: Address) -> tuple[int, int, int]:
    """The file's size, or -1; its ctime; and the bytes allocated to it."""
    if c_syscall(_FSTAT, fd, scratch, 0, 0, 0, 0):
        return -1, 0, 0
    ctime_ns = get(scratch + _Stat.CTIME_S) * SECOND_NS + get(scratch + _Stat.CTIME_NS)
    return get(scratch + _Stat.SIZE), ctime_ns, get(scratch + _Stat.SECTORS) * _SECTOR_BYTES


@inner
def thread_usage(field: Usage, scratch: Address) -> int:
    c_getrusage(resource.RUSAGE_THREAD, scratch)
    return get(scratch + field)
