"""Compile and link the library, and kernels that make every call, for GPUs that are not here. See `make cards`."""

import argparse
import functools
import os
import runpy
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
from cuda.bindings import nvrtc

import gpufs
from gpufs.cuda import compiler, library
from gpufs.cuda.programs import compile_program
from gpufs.cuda.target import compiling_for

CARDS = "sm_70", "sm_75", "sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120"
TESTS = Path(__file__).parents[1]


def build_for(capability):
    library.file(compiler.KERNELS, capability)
    library.integrity_file(capability)
    with compiling_for(capability):
        source = (TESTS / "cuda/every_call.cu").read_text()
        compile_program(source, name_expressions=["of_array<int>"]).cubin(compiler.REGISTERS)
    test = runpy.run_path(str(TESTS / "device/entry/test_every_call.py"))
    rows, memory, words = np.zeros(32, test["ROW"]), np.zeros(16, np.uint8), np.zeros(32, np.int64)
    arguments = gpufs.Mount, 0, rows, gpufs.paths(["f"]), memory, words, words
    gpufs.check(test["call_in_each_lane"], *arguments, arch=compiler.architecture(capability))


def build_for_each(names):
    """Use a process for each, so that one failure hides no other. Return those that failed."""
    version, known, failed = "{}.{}".format(*nvrtc.nvrtcVersion()[1:]), nvrtc.nvrtcGetSupportedArchs()[1], []
    for name in names:
        major, minor = library.parse_architecture(name)
        if 10 * major + minor not in known:
            outcome = "is not supported by"
        elif subprocess.run([sys.executable, __file__, "--alone", name], check=False).returncode:
            outcome = "FAILED under"
            failed.append(name)
        else:
            outcome = "compiles and links under"
        print(name, outcome, "CUDA", version, flush=True)
    return failed


def stand_in_for_this_gpu(capability):
    """Put an earlier architecture's library, assembled for this GPU, in this GPU's place in the compile cache."""
    if not os.environ.get("GPUFS_CACHE_DIR"):
        sys.exit("set GPUFS_CACHE_DIR to a folder for this alone, and run the tests with it")
    files, mark = functools.partial(compiler.compile_library, capability), f"from-{compiler.architecture(capability)}"
    with mock.patch.object(compiler, "compile_library", lambda machine: files(machine) | {mark: b""}):
        if not library.file(mark).exists():
            sys.exit("GPUFS_CACHE_DIR already holds another library for this GPU")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=CARDS)
    parser.add_argument("--alone", type=library.parse_architecture, help="build for one, in this process")
    parser.add_argument("--on-this-gpu", type=library.parse_architecture, help=stand_in_for_this_gpu.__doc__)
    options = parser.parse_args()
    if options.alone:
        build_for(options.alone)
    elif options.on_this_gpu:
        stand_in_for_this_gpu(options.on_this_gpu)
    elif failures := build_for_each(options.names):
        sys.exit(f"failed: {', '.join(failures)}")
