"""`gpufs.check`: finding out with no GPU whether a kernel would compile and link for one."""

from collections.abc import Sequence
from typing import Any

from numba.cuda.core.compiler_lock import global_compiler_lock

from gpufs.api.file import File
from gpufs.api.raw import RawKernel, RawModule, _check_elements
from gpufs.cuda import dry_run, library, toolchain
from gpufs.cuda.diagnosis import diagnose
from gpufs.cuda.programs import Program, compile_program
from gpufs.cuda.signatures import parameters_of
from gpufs.cuda.target import compiling_for
from gpufs.host.workspace import load_cupy


def check(kernel: Any, *arguments: Any, arch: str = "sm_90") -> None:
    """Compile and link a kernel for these arguments, and raise what a launch would. It needs no GPU, and runs nothing.

    It needs CUDA's compilers, which the `cu12` and `cu13` extras install. The first check for an architecture compiles
    the device library.

    Args:
        kernel: A `@cuda.jit` kernel or a `RawKernel`; or a `RawModule`, with no arguments.
        arguments: As for `fs.launch`. Only their types matter, so the classes `gpufs.Mount` and `gpufs.Array` may stand
            for a mount and its array.
        arch: Such as "sm_80" or "8.0".
    """
    capability = library.parse_architecture(arch)
    if not (isinstance(kernel, RawKernel | RawModule) or _is_numbas(kernel)):
        kinds = "a kernel made by numba.cuda.jit, without [grid, block], a gpufs.RawKernel or a gpufs.RawModule"
        raise TypeError(f"check takes {kinds}, not {kernel!r}")
    toolchain.checked_versions(capability)
    with compiling_for(capability):
        if isinstance(kernel, RawKernel):
            _check_raw_kernel(kernel, arguments)
        elif not isinstance(kernel, RawModule):
            _check_numbas(kernel, arguments)
        elif arguments:
            raise TypeError("check takes no arguments after a RawModule, since each of its kernels has its own")
        else:
            _compile_module(kernel).cubin()


def _is_numbas(kernel: Any) -> bool:
    return hasattr(kernel, "py_func") and not type(kernel).__module__.startswith("numba_cuda_mlir.")


@global_compiler_lock  # A launch holds it through the link too.
def _check_numbas(kernel: Any, arguments: Sequence[Any]) -> None:
    kinds = dry_run.argument_types(kernel, arguments)
    try:
        code = dry_run.compile_kernel(kernel, kinds)
    except Exception as error:
        error.add_note(f"In short: {diagnose(error)}")
        raise
    dry_run.check_options(kernel, code)
    code.get_cubin()


def _compile_module(module: RawModule) -> Program:
    load_cupy()  # It says what to install.
    return compile_program(module.code, module.options, module.name_expressions or ())


def _check_raw_kernel(kernel: RawKernel, arguments: Sequence[Any]) -> None:
    parameters = parameters_of(kernel.code, kernel.name, len(arguments))
    for index, (value, parameter) in enumerate(zip(arguments, parameters, strict=True)):
        if isinstance(value, str | list | File):
            raise dry_run.wrong_argument(value)
        if parameter.dtype:
            _check_elements(index, value, parameter.dtype)
    program = _compile_module(kernel._module)
    section = f".text.{program.lowered_names.get(kernel.name, kernel.name)}\0"
    if section.encode() not in program.cubin().read_bytes():
        raise ValueError(
            f'gpufs found no kernel {kernel.name!r}: declare it extern "C", or list it in name_expressions'
        )
