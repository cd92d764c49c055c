"""The headers and the device library as files, for code that nvcc or numba-cuda-mlir builds.

Such code links only machine code, so it needs no `-dlto`. The entries that other kernels inline are outlined for it,
into a second file beside the runtime. Built code outlives the installation that it was built with, so the headers and
each argument from Python carry a *stamp* of the sources, which `gpufs_host.cuh` compares.
"""

import functools
import hashlib
import platform
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

from gpufs.cuda import compiler, header, library, nvcc, toolchain
from gpufs.device import layout
from gpufs.device.entry import calls
from gpufs.device.layout import WHOLE_WARP, Fs, State
from gpufs.device.warp.linkage import symbol, word_names
from rpc_server.wire import protocol
from rpc_server.wire.caches import cache_folder, ensure_entry

_ENTRIES = "entries.cubin"
CUBINS = _ENTRIES, compiler.RUNTIME
_HOST_HEADER = Path(__file__).parent / "include" / "gpufs_host.cuh"
_COMMON_TARGET = 8, 0  # Every CUDA that gpufs takes can compile for it.


@functools.cache
def stamp() -> int:
    """Return a word that changes with any source on which a built kernel and a mount must agree."""
    device = Path(layout.__file__).parent
    sources = [*sorted([*device.rglob("*.py"), *device.rglob("*.cu")]), Path(protocol.__file__), _HOST_HEADER]
    texts = [*(path.read_bytes() for path in sources), *(text.encode() for text in header.headers(False).values())]
    return int.from_bytes(hashlib.sha256(b"\0".join(texts)).digest()[:7])


def include_folder() -> Path:
    """Write the headers to the compile cache, unless they are there, and return their folder."""
    _, assembler, _ = toolchain.checked_versions(_COMMON_TARGET)
    texts = header.headers(False) | {_HOST_HEADER.name: _HOST_HEADER.read_text()}
    texts["gpufs_build.cuh"] = _build_header(assembler)
    files = {name: text.encode() for name, text in texts.items()}
    return ensure_entry(cache_folder("include", [], files), lambda: files)


def _build_header(assembler: toolchain.Version) -> str:
    """Refuse an nvcc that is older than the library's compiler. Its linker may take the files, but need not."""
    major, minor = assembler
    return f"""#if defined(__NVCC__) && (__CUDACC_VER_MAJOR__ != {major} || __CUDACC_VER_MINOR__ < {minor})
#error "{nvcc.requirement(assembler)}"
#endif
#ifndef __CUDACC_RDC__
#error "gpufs's calls are linked from its library: compile with -rdc=true, and device-link gpufs.get_libraries()"
#endif
namespace gpufs {{ namespace detail {{ constexpr long long STAMP = {stamp()}; }} }}
"""


def object_files(capability: compiler.Capability) -> list[Path]:
    """Return the object files that define all that the headers declare.

    nvcc's device link would take the cubins themselves, but its output then refers to host code that they lack.
    """
    wrapper = nvcc.find(toolchain.checked_versions(capability)[1])
    parts = {f"gpufs_{cubin.stem}.o": cubin for cubin in cubins(capability).values()}
    facts = [cubin.parent.name for cubin in parts.values()], wrapper.version, platform.machine()
    entry = cache_folder("objects", [Path(nvcc.__file__)], *facts)
    folder = ensure_entry(entry, lambda: {name: wrapper.wrap(cubin, capability) for name, cubin in parts.items()})
    return [folder / name for name in parts]


def cubins(capability: compiler.Capability) -> dict[str, Path]:
    """Return the relocatable machine code of every entry, by the names in CUBINS."""
    runtime = library.file(compiler.RUNTIME, capability)
    entry = cache_folder("entries", [Path(__file__), Path(header.__file__)], runtime.parent.name)
    folder = ensure_entry(entry, lambda: {_ENTRIES: _compile_entries(capability)})
    return {_ENTRIES: folder / _ENTRIES, compiler.RUNTIME: runtime}


def _outlined_source(function: Callable[..., Any]) -> str:
    """Wrap an inlined entry so that it is called, and ends, as an outlined warp call does: see `linkage`."""
    words = word_names(function)
    own = words[len(Fs._fields) :]
    fields = [f"gpufs_load_constant(state + {State.FS + 8 * index})" for index in range(2, len(Fs._fields))]
    parameters = ", ".join(["unsigned", *(f"long long {name}" for name in ("state", *own))])
    return f"""
        extern "C" __device__ long long {symbol(function)}({", ".join(["long long"] * len(words))});
        extern "C" __device__ long long {header.outlined_symbol(function)}({parameters}) {{
          const long long result = {symbol(function)}({", ".join([f"{WHOLE_WARP}ll", "state", *fields, *own])});
          __syncwarp();
          return result;
        }}"""


def _entries_ptx(capability: compiler.Capability) -> str:
    """Return the outlined entries with the primitives inlined, less the PTX header."""
    functions = [cast(Any, entry).py_func for entry in calls.INLINED]
    source = f"""extern "C" __device__ long long gpufs_load_constant(long long);
                 {"".join(map(_outlined_source, functions))}"""
    names = [*map(compiler.entry_file, functions), compiler.PRIMITIVES]
    pieces = [compiler.compile_cpp(source, capability, "ltoir")]
    pieces += [library.file(name, capability).read_bytes() for name in names]
    exported = [header.outlined_symbol(function) for function in functions]
    return compiler.less_header(compiler.exported_ptx(exported, pieces, capability))


def _compile_entries(capability: compiler.Capability) -> bytes:
    ptx = _entries_ptx(capability)
    return compiler.assemble(ptx, "gpufs_before_entries", capability, max_register_count=compiler.REGISTERS)
