"""Sparing the suite's time when it compiles kernels for an H100, by the steps of `gpufs.check`."""

import contextlib
import functools
import hashlib
import re
from pathlib import Path

import pytest
from manual import ROOT
from numba.cuda.cudadrv import driver

import gpufs
from gpufs.cuda import dry_run
from gpufs.cuda.target import H100, compiling_for

_CALLED_OUTSIDE = re.compile(r"^\.extern \.func\s+(?:\(.*?\)\s*)?(\w+)", re.MULTILINE)


@functools.cache
def _link(kernel, argument_types):
    with compiling_for(H100):
        library = dry_run.compile_kernel(kernel, argument_types)
        library.get_cubin()
    return library


def link(kernel, *args):
    """Compile and link a kernel for sample arguments, with "fs" for the mount. Return Numba's code library."""
    return _link(kernel, dry_run.argument_types(kernel, [gpufs.Mount if isinstance(x, str) else x for x in args]))


@contextlib.contextmanager
def _unoptimised():
    """Link twice as fast, for code that never runs."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(driver, "LinkerOptions", functools.partial(driver.LinkerOptions, optimization_level=0))
        yield


class CompileCheck:
    """Shows that kernels compile, and repeats nothing that any worker of this run has marked in `folder`.

    A kernel of the manual or the examples gets the whole of `gpufs.check`. One of the package or the tests is typed and
    compiled to PTX. A link adds that what it calls is defined, and that it fits the GPU's shared memory and any limit
    of its own. So it is linked if it is the first to call a function, or may not fit.
    """

    def __init__(self, folder):
        self._folder, self._passed = folder, set()

    def __call__(self, kernel, *args):
        argument_types = dry_run.argument_types(kernel, args)
        if (kernel, argument_types) in self._passed:
            return
        function = kernel.py_func
        source = Path(function.__code__.co_filename)
        mark = self._mark(source, function.__name__, argument_types, kernel.targetoptions)
        has_one_meaning = function.__globals__.get(function.__name__) is kernel and function.__module__ != "__main__"
        if not (has_one_meaning and mark.exists()):
            with _unoptimised():
                if source.is_relative_to(ROOT / "gpufs") or source.is_relative_to(ROOT / "tests"):
                    self._compile_and_link_if_telling(kernel, argument_types)
                else:
                    gpufs.check(kernel, *args)
            mark.touch()
        self._passed.add((kernel, argument_types))

    def has_passed(self, kernel):
        return any(passed is kernel for passed, _ in self._passed)

    @compiling_for(H100)
    def _compile_and_link_if_telling(self, kernel, argument_types):
        library, options = dry_run.compile_kernel(kernel, argument_types), kernel.targetoptions
        ptx = library.get_asm_str()
        marks = [self._mark(name) for name in _CALLED_OUTSIDE.findall(ptx)]
        may_not_fit = ".shared" in ptx or options.get("max_registers") or options.get("launch_bounds")
        if may_not_fit or not all(mark.exists() for mark in marks):
            library.get_cubin()
            for mark in marks:
                mark.touch()

    def _mark(self, *facts):
        return self._folder / hashlib.sha256(repr(facts).encode()).hexdigest()
