"""Compiling kernels for an H100 on a machine that may have no GPU."""

import contextlib
import functools
import hashlib
import re
import types

import numpy as np
import pytest
from numba.cuda import codegen, dispatcher
from numba.cuda.cudadrv import driver
from numba.cuda.typing.typeof import typeof

from gpufs.device.warp.linkage import FS_TYPE

_CALLED_OUTSIDE = re.compile(r"^\.extern \.func\s+(?:\(.*?\)\s*)?(\w+)", re.MULTILINE)


@contextlib.contextmanager
def for_gpu(capability):
    """Let Numba compile and link for a GPU, whether or not there is one."""
    target = *capability, "a" * (capability >= (9, 0))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dispatcher, "get_current_device", lambda: types.SimpleNamespace(compute_capability=capability))
        patch.setattr(codegen.CUDACodeLibrary, "_ensure_cc", lambda self, cc: target)
        yield


for_sm_90 = functools.partial(for_gpu, (9, 0))


def _numba_type(value):
    if isinstance(value, np.ndarray) and not value.flags.writeable:
        return typeof(value.copy()).copy(readonly=True)
    return FS_TYPE if isinstance(value, str) else typeof(value)


def _compile(kernel, argument_types):
    options = {name: value for name, value in kernel.targetoptions.items() if name != "link"}
    return dispatcher._Kernel(kernel.py_func, argument_types, **options).library


@functools.cache
def _link(kernel, argument_types, capability):
    with for_gpu(capability):
        library = _compile(kernel, argument_types)
        library.get_cubin()
    return library


def link(kernel, *args, capability=(9, 0)):
    """Compile and link a kernel for sample arguments, with "fs" for the mount. Return Numba's code library."""
    return _link(kernel, tuple(map(_numba_type, args)), capability)


class CompileCheck:
    """Shows that kernels compile, and repeats nothing that any worker of this run has marked in `folder`.

    Each kernel is typed and compiled to PTX. A link adds that what it calls is defined, and that it fits the GPU's
    shared memory and any limit of its own. So it is linked if it is the first to call a function, or may not fit.
    """

    def __init__(self, folder):
        self._folder, self._passed = folder, set()

    def __call__(self, kernel, *args):
        argument_types = tuple(map(_numba_type, args))
        if (kernel, argument_types) in self._passed:
            return
        function = kernel.py_func
        mark = self._mark(function.__code__.co_filename, function.__name__, argument_types, kernel.targetoptions)
        has_one_meaning = function.__globals__.get(function.__name__) is kernel and function.__module__ != "__main__"
        if not (has_one_meaning and mark.exists()):
            with for_sm_90():
                self._link_if_telling(_compile(kernel, argument_types), kernel.targetoptions)
            mark.touch()
        self._passed.add((kernel, argument_types))

    def _link_if_telling(self, library, options):
        ptx = library.get_asm_str()
        marks = [self._mark(name) for name in _CALLED_OUTSIDE.findall(ptx)]
        may_not_fit = ".shared" in ptx or options.get("max_registers") or options.get("launch_bounds")
        if may_not_fit or not all(mark.exists() for mark in marks):
            with pytest.MonkeyPatch.context() as patch:  # The code never runs, and links twice as fast unoptimised.
                patch.setattr(driver, "LinkerOptions", functools.partial(driver.LinkerOptions, optimization_level=0))
                library.get_cubin()
            for mark in marks:
                mark.touch()

    def _mark(self, *facts):
        return self._folder / hashlib.sha256(repr(facts).encode()).hexdigest()
