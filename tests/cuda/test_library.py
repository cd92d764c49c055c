import locale
import os
import re
import struct
import subprocess
import sys

import numpy as np
import pytest
from numba import cuda
from support import environment

from gpufs import gread, gwrite
from gpufs.cuda import compiler, library, toolchain
from gpufs.cuda.programs import Program, compile_program
from rpc_server.wire.caches import cache_folder

BUILD = """
import time, types
from numba.cuda import dispatcher
dispatcher.get_current_device = lambda: types.SimpleNamespace(compute_capability=(9, 0))
from gpufs.cuda import compiler, library
# The real compiler fills the cache that every other test uses, and is slow.
compiler.compile_library = lambda capability: time.sleep(2) or {compiler.KERNELS: b"code"}
print(flush=True)
input()
print(library.file(compiler.KERNELS).stat().st_size)
"""


def test_two_processes_may_fill_the_cache_at_once_and_only_one_compiles(tmp_path):
    options = {"env": environment(GPUFS_CACHE_DIR=str(tmp_path)), "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    command = [sys.executable, "-c", BUILD]
    processes = [subprocess.Popen(command, stdin=subprocess.PIPE, text=True, **options) for _ in range(2)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        print(file=process.stdin, flush=True)
    (first, first_log), (second, second_log) = (process.communicate(timeout=250) for process in processes)
    assert int(first) == int(second) > 0
    assert (first_log + second_log).count("compiling the device library for sm_90") == 1


def test_the_cache_is_keyed_by_every_source_and_fact(tmp_path):
    source = tmp_path / "source.py"
    source.write_text("a")
    folders = {cache_folder("kind", [source], "13.0"), cache_folder("kind", [source], "13.0")}
    assert len(folders) == 1
    folders.add(cache_folder("kind", [source], "13.1"))
    source.write_text("b")
    assert len(folders | {cache_folder("kind", [source], "13.0")}) == 3


@pytest.fixture
def new_process(monkeypatch, tmp_path, sm_90):
    """Use an empty cache, and forget between calls what has been checked."""
    monkeypatch.setenv("GPUFS_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(library, "_folder", library._folder.__wrapped__)


@pytest.mark.parametrize(
    "find",
    [
        lambda: library.file(compiler.KERNELS),
        lambda: library.integrity_file((9, 0)),
        lambda: Program(b"user's code", {}, "", {}).cubin(),
    ],
    ids=["library", "integrity", "program"],
)
def test_a_cubin_that_is_cut_short_is_compiled_again(new_process, monkeypatch, find):
    files = dict.fromkeys([compiler.KERNELS, compiler.RUNTIME], b"machine code")
    monkeypatch.setattr(compiler, "compile_library", lambda capability: files)
    monkeypatch.setattr(compiler, "compile_integrity", lambda capability: files)
    monkeypatch.setattr(Program, "_link", lambda *arguments: b"machine code")
    os.truncate(find(), 7)
    assert find().read_bytes() == b"machine code"


def test_a_gpu_that_the_compilers_have_dropped_is_refused_with_what_to_install(new_process, monkeypatch):
    monkeypatch.setattr(toolchain.nvrtc, "nvrtcGetSupportedArchs", lambda: (0, [75, 90]))
    monkeypatch.setattr(library, "capability", lambda: (7, 0))
    for find in (lambda: library.file(compiler.KERNELS), lambda: library.integrity_file((7, 0))):
        with pytest.raises(ImportError, match=r'cannot compile for sm_70. Install "gpufs\[cu12\]"'):
            find()


@pytest.mark.parametrize("build", [compile_program, lambda code: compiler.compile_cpp(code, (9, 0), "ltoir")])
def test_a_compile_leaves_pythons_default_encoding_alone(sm_90, build):
    """Only an old NVRTC, as `make minimum` installs, would change it."""
    usual = locale.getencoding()
    build("__global__ void nothing() {}")
    assert locale.getencoding() == usual


@cuda.jit(max_registers=64)
def frugal(fs, fd, out):
    gread(fs, fd, out, 0)


def test_a_kernel_links_within_the_registers_of_the_largest_block(compile_kernel):
    assert "gpufs_finish_gread" in compile_kernel(frugal, "fs", 1, np.zeros(1, np.uint8))


REGISTERS, FRAME_BYTES, STACK_BYTES = 0x2F, 0x11, 0x12  # Attributes in a cubin's .nv.info. Only a kernel has the last.


def attribute(cubin, code):
    """By the number of a function's symbol."""
    records = re.findall(re.escape(bytes([4, code, 8, 0])) + b"(.{8})", cubin, re.DOTALL)
    return dict(struct.unpack("<II", record) for record in records)


@pytest.mark.parametrize("call", [gread, gwrite])
def test_a_kernel_that_only_makes_one_call_takes_64_registers_and_spills_none(cubin_of, call):
    @cuda.jit
    def kernel(fs, fd, buf, offset):
        call(fs, fd, buf, offset)

    cubin = cubin_of(kernel, "fs", 1, np.zeros(1, np.uint8), 0)
    (symbol,) = attribute(cubin, STACK_BYTES)
    assert 16 < attribute(cubin, REGISTERS)[symbol] <= 64
    assert attribute(cubin, FRAME_BYTES)[symbol] <= 32  # The last arguments of the call that a miss makes.
