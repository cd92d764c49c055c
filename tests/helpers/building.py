"""Building with nvcc, which the `test` extra brings."""

import subprocess

import pytest
from support import ON_GPU

import gpufs
from gpufs.cuda import compiler, library, nvcc, toolchain


def find_nvcc():
    """Return nvcc's path. Only under CUDA 12, whose wheels hold no nvcc, does the lack of one skip the test."""
    _, assembler, _ = toolchain.checked_versions((9, 0))
    try:
        return nvcc.find(assembler).path
    except RuntimeError as error:
        (pytest.skip if assembler[0] == 12 else pytest.fail)(f"{error} Run `make dev`.")


def architecture():
    return compiler.architecture(library.capability()) if ON_GPU else "sm_90"


def run(*command, **options):
    """Return all that a command printed, or raise ChildProcessError with that."""
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)
    if done.returncode:
        raise ChildProcessError(done.stdout)
    return done.stdout


def build_shared(sources, folder):
    """Build a shared library by the manual's command, with no warning, and return its path."""
    command = find_nvcc(), f"-arch={architecture()}", "-rdc=true", "-shared", "-Xcompiler", "-fPIC"
    files = *sources, *gpufs.get_libraries(architecture())
    assert run(*command, f"-I{gpufs.get_include()}", *files, "-o", folder / "built.so") == ""
    return folder / "built.so"
