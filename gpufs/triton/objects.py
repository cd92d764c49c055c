"""The machine code of `entries`: compiled once for each device library, and kept beside it."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from numba import cuda, types
from numba.cuda.np.numpy_support import carray

from gpufs.cuda import compiler, library
from gpufs.device.layout import WHOLE_WARP, Fs, State
from gpufs.device.warp.linkage import signature, symbol, word_names
from gpufs.triton import entries
from rpc_server.wire.caches import Files, cache_folder, ensure_entry

CUBIN = "entries.cubin"  # Relocatable.
PTX = "entries.ptx"  # The same, to read.

_pointer = cuda.declare_device("gpufs_pointer", types.voidptr(types.int64), abi="c")


def triton_read_rows(fs: Fs, table: int, count: int, array: int, dtype: int) -> int:
    words = entries.HEADER_WORDS + count * entries.RECORD_WORDS
    entries.program_read_rows(fs, carray(_pointer(table), words, types.int64), count, array, dtype)
    return 0


def triton_gather(fs: Fs, table: int, count: int) -> int:
    words = entries.HEADER_WORDS + count * entries.RECORD_WORDS
    entries.program_gather(fs, carray(_pointer(table), words, types.int64), count)
    return 0


_ENTRIES: tuple[Callable[..., int], ...] = triton_read_rows, triton_gather


def _callable_by_state(entry: Callable[..., int]) -> str:
    """Define what Triton calls, which takes the mount as its `state`."""
    name, words = symbol(entry), word_names(entry)
    own = words[len(Fs._fields) :]
    fields = [f"{WHOLE_WARP}ll", "state", *(f"__ldg(fields + {index})" for index in range(2, len(Fs._fields)))]
    return f"""extern "C" __device__ long long {name}_body({", ".join(["long long"] * len(words))});
extern "C" __device__ __noinline__ long long {name}({", ".join(f"long long {word}" for word in ["state", *own])}) {{
  const long long *fields = (const long long *)(state + {int(State.FS)});
  return {name}_body({", ".join(fields + own)});
}}"""


def _compile_body(entry: Any, capability: compiler.Capability) -> bytes:
    return compiler.compile_python(entry, f"{symbol(entry)}_body", signature(entry), capability, inline=True)


def _entries_ptx(primitives: bytes, capability: compiler.Capability) -> bytes:
    pieces = [_compile_body(entry, capability) for entry in _ENTRIES]
    pieces.append(compiler.compile_cpp("\n".join(map(_callable_by_state, _ENTRIES)), capability, "ltoir"))
    return compiler.exported_ptx([symbol(entry) for entry in _ENTRIES], [*pieces, primitives], capability).encode()


def _compile(capability: compiler.Capability) -> Files:
    primitives = library.file(compiler.PRIMITIVES, capability).read_bytes()
    ptx = compiler.compile_in_child("Triton's calls", functools.partial(_entries_ptx, primitives), capability).decode()
    functions = compiler.less_header(ptx)
    cubin = compiler.assemble(functions, "gpufs_before_triton", capability, max_register_count=compiler.REGISTERS)
    return {PTX: ptx.encode(), CUBIN: cubin}


@functools.cache
def folder(capability: compiler.Capability) -> Path:
    """The folder of the compiled entries. Its name stands for the device library and for all of this package."""
    runtime = library.file(compiler.RUNTIME, capability)
    sources = Path(__file__).parent.glob("*.py")
    entry = cache_folder(f"triton-{compiler.architecture(capability)}", sources, runtime.parent.name)
    return ensure_entry(entry, lambda: _compile(capability))
