"""`gpufs.check` compiles and links with no GPU, raises what a launch would, and disturbs no launch."""

import threading
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numba
import numpy as np
import pytest
from numba import cuda
from numba.core.errors import TypingError
from support import ON_GPU

import gpufs
from gpufs import O_RDONLY, Mount, gclose, gopen, gread
from gpufs.cuda import compiler, dry_run, library
from gpufs.cuda.target import H100, compiling_for
from gpufs.device.warp.linkage import FS_TYPE

BYTES = np.zeros(4, np.uint8)
TOTAL = """
#include <gpufs.cuh>
extern "C" __global__ void first(gpufs::Array<float> values, float *out) { *out = values[0]; }
"""


@cuda.jit(device=True)
def read_start(fs, out):
    fd = gopen(fs, "f", O_RDONLY)
    gread(fs, fd, out, 0)
    gclose(fs, fd)


@cuda.jit
def load(fs, out):
    read_start(fs, out)


@cuda.jit
def clear(out):
    out[0] = 0


@cuda.jit
def takes_any(*values):
    pass


def test_a_check_from_another_thread_runs_nothing_and_the_kernel_then_launches(fs, tmp_path):
    (tmp_path / "f").write_bytes(b"data")
    out = BYTES.copy()
    with ThreadPoolExecutor() as pool:
        pool.submit(gpufs.check, load, fs, out).result()
    assert not (out.any() or load.overloads)
    fs.launch(load, 1, 32, fs, out)
    assert out.tobytes() == b"data"


def test_a_check_for_another_architecture_leaves_launches_alone(fs):
    out = np.ones(1)
    gpufs.check(clear, out, arch="8.0")
    fs.launch(clear, 1, 32, out)
    assert out[0] == 0


def test_a_target_holds_only_in_its_thread_and_its_block():
    def this_threads():
        try:
            return library.capability()
        except cuda.CudaSupportError:
            return None

    real, seen = this_threads(), []
    with compiling_for((7, 2)):
        other = threading.Thread(target=lambda: seen.append(this_threads()))
        other.start()
        other.join()
        with compiling_for((8, 7)):
            seen.append(this_threads())
        seen.append(this_threads())
    assert [*seen, this_threads()] == [real, (8, 7), (7, 2), real]


def test_a_device_function_that_is_compiled_once_links_each_architectures_own_library(monkeypatch, tmp_path):
    def file(name):
        path = tmp_path / compiler.architecture(library.capability())
        path.write_text(path.name)
        return path

    with compiling_for(H100):
        code = dry_run.lower(load, dry_run.argument_types(load, [Mount, BYTES]))
    monkeypatch.setattr(library, "file", file)
    for capability in (8, 0), H100:
        with compiling_for(capability):
            assert {piece.data.decode() for piece in code._linking_files} == {compiler.architecture(capability)}


class Pair(NamedTuple):
    count: int
    values: np.ndarray


def test_arguments_have_the_types_that_a_launch_gives_them(fs, torch):
    matrix, frozen = np.zeros((4, 4), np.float32), np.frombuffer(b"ab", np.uint8)
    with fs.array("t.npy", mode="w+", dtype=np.int32, shape=(2, 2)) as table:
        cases = [
            *((mount, FS_TYPE) for mount in (fs, Mount)),
            *((number, numba.int64) for number in (table, gpufs.Array, 3)),
            *((array, numba.float32[:, ::1]) for array in (matrix, matrix[::2, ::2], torch.zeros(2, 2))),
            *((array, numba.float32[::1, :]) for array in (matrix.T, torch.zeros(2, 3).T)),
            (frozen, numba.uint8[::1].copy(readonly=True)),
            (np.float16(1), numba.types.float16),
            ((fs, torch.zeros(1)), numba.types.Tuple([FS_TYPE, numba.float32[::1]])),
            (Pair(1, BYTES), numba.typeof(Pair(1, BYTES))),
        ]
        values, expected = zip(*cases, strict=True)
        assert dry_run.argument_types(takes_any, values) == expected


@pytest.mark.gpu
def test_gpu_arrays_have_the_types_that_a_launch_gives_them(fs, cupy):
    kernel, matrix = cuda.jit(lambda a, b, c, d: None), cupy.zeros((4, 4), np.float32)
    arrays = matrix, matrix.T, matrix[::2, ::2], cuda.device_array(3)
    fs.launch(kernel, 1, 32, *arrays)
    assert list(kernel.overloads) == [dry_run.argument_types(kernel, arrays)]


@pytest.mark.gpu
def test_a_kernel_with_signatures_is_checked_for_those():
    kernel = cuda.jit(["void(float32[::1])", "void(int64[::1])"])(clear.py_func)
    gpufs.check(kernel, np.zeros(1, np.int64))
    with pytest.raises(TypeError, match="no signature"):
        gpufs.check(kernel, BYTES)


def test_numbas_error_comes_with_its_remedy():
    @cuda.jit
    def kernel(fs):
        gopen(fs, f"part-{cuda.blockIdx.x}", O_RDONLY)

    with pytest.raises(TypingError, match=r"(?s)In short: .*gpufs\.paths.*test_check\.py"):
        gpufs.check(kernel, Mount)


def test_what_only_the_linker_finds_is_raised():
    missing = cuda.declare_device("missing_function", "void()")
    with pytest.raises(Exception, match="missing_function"):
        gpufs.check(cuda.jit(lambda: missing()))


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        ((load, Mount), TypeError, r"load\(fs, out\) cannot take 1 argument"),
        ((clear, "f"), TypeError, "not str; for a path"),
        ((clear, [1]), TypeError, "not list; pass np.array"),
        ((clear, object()), TypeError, "not object"),
        ((clear, np.zeros(1, np.longdouble)), TypeError, "no arrays of float128; .* pass its bits"),
        ((clear, np.frombuffer(b"a", np.uint8)), Exception, "readonly"),
        ((clear.py_func, BYTES), TypeError, "check takes a kernel"),
        ((read_start, Mount, BYTES), TypeError, "read_start is not a kernel"),
        ((gpufs.RawModule(TOTAL), 1), TypeError, "no arguments after a RawModule"),
    ],
)
def test_bad_input_is_named(given, error, message):
    with pytest.raises(error, match=message):
        gpufs.check(*given)


@pytest.mark.parametrize(("arch", "error"), [("hopper", ValueError), (90, ValueError), ("sm_11", ImportError)])
def test_an_unknown_architecture_is_named(arch, error):
    with pytest.raises(error, match=str(arch)):
        gpufs.check(clear, BYTES, arch=arch)


def test_cpp_is_compiled_and_its_name_and_arrays_are_checked(fs, cupy):
    kernel = gpufs.RawKernel(TOTAL, "first")
    with fs.array("t.npy", mode="w+", dtype=np.float32, shape=(2,)) as table:
        out = np.ones(1, np.float32)
        gpufs.check(kernel, table, out)
        if ON_GPU:
            fs.launch(kernel, 1, 32, table, out)
            assert out[0] == 0
    with fs.array("u.npy", mode="w+", dtype=np.float64, shape=(2,)) as table, pytest.raises(TypeError, match="float64"):
        gpufs.check(kernel, table, out)
    with pytest.raises(ValueError, match="no kernel 'firs'"):
        gpufs.check(gpufs.RawKernel(TOTAL, "firs"))
    with pytest.raises(cupy.cuda.compiler.CompileException, match="valves"):
        gpufs.check(gpufs.RawModule(TOTAL.replace("= values", "= valves")))
