"""Compiling with Numba for a GPU that need not be here.

Numba asks the current GPU for its architecture in two places, and NVVM for its version in one. Each is wrapped, once
and for good, to ask first whether this thread has named a target. So other threads go on compiling for their real GPUs.
"""

import contextlib
import functools
import threading
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from numba.cuda import codegen, dispatcher
from numba.cuda.cudadrv import nvvm

from gpufs.cuda.compiler import Capability

H100: Capability = 9, 0
_ANY_IR_VERSION = 2, 0, 3, 1


class _Named(threading.local):
    capability: Capability | None = None


_named = _Named()
_real_device = dispatcher.get_current_device
_real_ensure_cc = codegen.CUDACodeLibrary._ensure_cc
_real_ir_version = nvvm.NVVM.get_ir_version


def _current_device() -> Any:
    return SimpleNamespace(compute_capability=_named.capability) if _named.capability else _real_device()


def _ensure_cc(library: Any, given: Any) -> Any:
    if given is None and _named.capability:
        return *_named.capability, "a" if _named.capability >= H100 else ""  # As Numba names a real GPU's.
    return _real_ensure_cc(library, given)


def _ir_version(compiler: Any) -> Any:
    return _ir_version_or_any(compiler) if _named.capability else _real_ir_version(compiler)


@functools.cache
def _ir_version_or_any(compiler: Any) -> Any:
    """Let Numba write its IR where NVVM is not installed. Nothing can read the version then."""
    try:
        return _real_ir_version(compiler)
    except RuntimeError:
        return _ANY_IR_VERSION


dispatcher.get_current_device = _current_device
codegen.CUDACodeLibrary._ensure_cc = _ensure_cc
nvvm.NVVM.get_ir_version = _ir_version


@contextlib.contextmanager
def compiling_for(capability: Capability) -> Iterator[None]:
    """Have Numba and `library` take this for the current GPU's architecture, in this thread alone."""
    outer, _named.capability = _named.capability, capability
    try:
        yield
    finally:
        _named.capability = outer
