"""The device library: compiled once for a toolchain and an architecture, kept on disk, and linked into kernels.

It is one piece of LTO-IR for each entry, so a kernel links only the calls that it makes; one for the primitives; and
the host's service kernel as a finished cubin.
"""

import fcntl
import functools
import inspect
import shutil
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numba
import numba_cuda
from cuda import core
from cuda.bindings import nvjitlink, nvrtc, nvvm
from numba import cuda, types
from numba.cuda import dispatcher

from gpufs.device import calls, primitives, service
from gpufs.device.layout import Fs
from rpc_server import protocol
from rpc_server.caches import cache_folder

Capability = tuple[int, int]

FS_TYPE = types.NamedUniTuple(types.int64, len(Fs._fields), Fs)
SERVICE_KERNEL = "gpufs_service"

_DEVICE_FOLDER = Path(primitives.__file__).parent
_PRIMITIVES = "primitives.ltoir"
_SERVICE = "service.cubin"


def _signature(function: Callable[..., Any]) -> Any:
    parameters = inspect.signature(function).parameters.values()
    return types.int64(*(FS_TYPE if parameter.annotation is Fs else types.int64 for parameter in parameters))


def _compile_entry(entry: Any, capability: Capability) -> bytes:
    function = entry.py_func
    name = {"abi_name": f"gpufs_{function.__name__}"}
    options = {"device": True, "abi": "c", "abi_info": name, "output": "ltoir", "cc": capability, "forceinline": True}
    return bytes(cuda.compile(function, _signature(function), **options)[0])


def _architecture(capability: Capability) -> str:
    return "sm_{}{}".format(*capability)


def _compile_primitives(capability: Capability, *macros: str) -> bytes:
    constants = [f"{name}={getattr(primitives, name)}" for name in ("LANES", "ROW_BYTES", "BURST")]
    options = core.ProgramOptions(
        arch=_architecture(capability),
        link_time_optimization=True,
        relocatable_device_code=True,
        define_macro=[*constants, *macros],
    )
    return bytes(core.Program((_DEVICE_FOLDER / "primitives.cu").read_text(), "c++", options).compile("ltoir").code)


def _link(pieces: Iterable[bytes], capability: Capability) -> bytes:
    options = core.LinkerOptions(arch=_architecture(capability), link_time_optimization=True)
    return bytes(core.Linker(*map(core.ObjectCode.from_ltoir, pieces), options=options).link("cubin").code)


def _build(folder: Path, capability: Capability) -> None:
    started = time.monotonic()
    message = f"gpufs: compiling the device library for {_architecture(capability)}, once, into {folder} ... "
    print(message, end="", file=sys.stderr, flush=True)
    draft = folder.with_suffix(".draft")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir()
    (draft / _PRIMITIVES).write_bytes(_compile_primitives(capability))
    for entry in calls.ENTRIES:
        (draft / f"{entry.__name__}.ltoir").write_bytes(_compile_entry(entry, capability))
    pieces = _compile_entry(service.serve, capability), _compile_primitives(capability, "SERVICE_KERNEL")
    (draft / _SERVICE).write_bytes(_link(pieces, capability))
    draft.rename(folder)
    print(f"{time.monotonic() - started:.0f} s", file=sys.stderr)


@functools.cache
def _folder(capability: Capability) -> Path:
    """It appears whole or not at all. Of several processes that need it, one builds it and the others wait."""
    sources = [*_DEVICE_FOLDER.glob("*.py"), *_DEVICE_FOLDER.glob("*.cu"), Path(protocol.__file__), Path(__file__)]
    toolchain = numba.__version__, numba_cuda.__version__, nvvm.version(), nvrtc.nvrtcVersion()[1:], nvjitlink.version()
    folder = cache_folder(_architecture(capability), sources, toolchain, sys.version_info[:2])
    if not folder.exists():
        with folder.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not folder.exists():
                _build(folder, capability)
    return folder


def _current_folder() -> Path:
    return _folder(tuple(dispatcher.get_current_device().compute_capability))


def service_cubin() -> bytes:
    return (_current_folder() / _SERVICE).read_bytes()


@functools.cache
def _piece(path: Path) -> Any:
    """One object for each file, so that Numba links it once however many calls need it."""
    return cuda.LTOIR(path.read_bytes(), name=path.name)


@functools.cache
def declare(function: Callable[..., Any]) -> Any:
    """An entry as something that a kernel can call."""
    pieces = [_piece(_current_folder() / name) for name in (f"{function.__name__}.ltoir", _PRIMITIVES)]
    return cuda.declare_device(f"gpufs_{function.__name__}", _signature(function), link=pieces, abi="c")
