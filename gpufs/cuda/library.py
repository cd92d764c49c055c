"""The device library on disk: compiled once for its sources, a toolchain and an architecture, then only linked."""

import functools
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numba_cuda
from numba import cuda
from numba.cuda import dispatcher

from gpufs.cuda import compiler, shared_code, toolchain
from gpufs.device import layout
from gpufs.device.warp import linkage
from rpc_server.wire import protocol
from rpc_server.wire.caches import Files, cache_folder, ensure_entry
from rpc_server.wire.text import printable

_Compile = Callable[[compiler.Capability], Files]


def _build(folder: Path, title: str, compile_files: _Compile, capability: compiler.Capability) -> Files:
    started = time.monotonic()
    target = compiler.architecture(capability)
    print(f"gpufs: compiling {title} for {target} into {printable(folder)}; this happens once", file=sys.stderr)
    files = compile_files(capability)
    print(f"gpufs: compiled in {time.monotonic() - started:.0f} s", file=sys.stderr)
    return files


@functools.cache
def _folder(prefix: str, title: str, compile_files: _Compile, capability: compiler.Capability) -> Path:
    """The folder of compiled files, which have been checked."""
    device = Path(layout.__file__).parent
    sources = [*device.rglob("*.py"), *device.rglob("*.cu"), Path(protocol.__file__)]
    sources += [Path(compiler.__file__), Path(shared_code.__file__)]
    tools = toolchain.checked_versions(capability), numba.__version__, numba_cuda.__version__, sys.version_info[:2]
    folder = cache_folder(prefix + compiler.architecture(capability), sources, tools)
    return ensure_entry(folder, lambda: _build(folder, title, compile_files, capability))


def capability() -> compiler.Capability:
    """The current GPU's compute capability."""
    major, minor = dispatcher.get_current_device().compute_capability
    return major, minor


def parse_architecture(name: str) -> compiler.Capability:
    """Return the compute capability that a name such as "sm_90", "sm_90a" or "9.0" stands for."""
    if not (isinstance(name, str) and (found := re.fullmatch(r"(?:sm_)?(\d\d?)\.?(\d)[af]?", name))):
        raise ValueError(f'an architecture is a name such as "sm_90" or "9.0", not {name!r}')
    return int(found[1]), int(found[2])


def file(name: str, target: compiler.Capability | None = None) -> Path:
    """One of the library's files, by default for the current GPU."""
    return _folder("", "the device library", compiler.compile_library, target or capability()) / name


def integrity_file(capability: compiler.Capability) -> Path:
    """The kernels of `gpufs.integrity`."""
    return _folder("integrity-", "gpufs.integrity", compiler.compile_integrity, capability) / compiler.KERNELS


class _Piece:
    """One of the library's files, for Numba to link.

    Numba keeps a compiled device function, with what it links, for kernels of every architecture. So the file is chosen
    at each link. Until then nothing needs the library, or the compilers that make it.
    """

    name: str

    @property
    def data(self) -> bytes:
        return _contents(file(self.name))


class _CubinPiece(_Piece, cuda.Cubin): ...


class _LtoirPiece(_Piece, cuda.LTOIR): ...


_contents = functools.cache(Path.read_bytes)


@functools.cache
def _piece(name: str) -> _Piece:
    """One object for each file, so that Numba links it once however many calls need it."""
    return (_CubinPiece if name.endswith(".cubin") else _LtoirPiece)(b"", name=name)


def is_linked_by(code: Any) -> bool:
    """Whether one of Numba's code libraries calls the device library."""
    return _piece(compiler.RUNTIME) in code._linking_files


@functools.cache
def call_entry(function: Callable[..., Any]) -> Callable[..., Any]:
    """Device code that calls an entry of the library, and has Numba link it."""
    runtime = _piece(compiler.RUNTIME)
    if function in linkage.OUTLINED:
        return linkage.call_outlined(function, (runtime,))
    inlined = _piece(compiler.entry_file(function)), _piece(compiler.PRIMITIVES)
    return linkage.call_inlined(function, (*inlined, runtime))


@functools.cache
def declare_pointer() -> Any:
    """The primitive that makes a pointer of an address."""
    link = [_piece(compiler.PRIMITIVES)]
    return cuda.declare_device("gpufs_pointer", numba.types.voidptr(numba.types.int64), link=link, abi="c")
