"""A call's arguments are converted, or refused, as they are for a GPU."""

import inspect

import numpy as np
import pytest
from numba import cuda
from numba.core.errors import TypingError
from support import WARP_FS

import gpufs.cuda.arguments
import gpufs.sim.arguments
import gpufs.sim.primitives
from gpufs.cuda.arguments import destination, integer, path_span
from gpufs.device.values import STRIDED
from gpufs.device.warp.memory import load_byte
from gpufs.device.warp.primitives import PRIMITIVE_NAMES
from gpufs.sim import SimulationError

CONSTANT = np.zeros(4, np.uint8)


class Mount:
    def __init__(self, view):
        self._view = view

    def _device_view(self):
        return self._view


def test_every_primitive_and_conversion_has_a_simulated_twin():
    functions = inspect.getmembers(gpufs.cuda.arguments, inspect.isfunction)
    conversions = {name for name, value in functions if value.__module__ == "gpufs.cuda.arguments" and name[0] != "_"}
    assert conversions <= set(vars(gpufs.sim.arguments))
    assert set(PRIMITIVE_NAMES.values()) <= set(vars(gpufs.sim.primitives))


def test_a_span_is_judged_by_its_strides(run):
    @cuda.jit
    def kernel(matrix, out):
        out[0] = destination(matrix[1:3, :])
        out[1] = destination(matrix[:, 1])
        out[2] = destination(matrix[:0, 1])

    matrix, out = np.zeros((4, 5), np.int16), np.zeros((3, 2), np.int64)
    run(kernel, matrix, out)
    assert out[0, 0] == matrix[1].ctypes.data
    assert out[:, 1].tolist() == [20, STRIDED, 0]


def test_a_literal_path_is_its_utf8_bytes(run):
    @cuda.jit
    def kernel(out):
        address, size_bytes = path_span("données")
        if cuda.laneid < size_bytes:
            out[cuda.laneid] = load_byte(address + cuda.laneid)

    out = np.full(9, ord("."), np.uint8)
    run(kernel, out)
    assert out.tobytes().decode() == "données."


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda array: integer(array.size / 2), "integers, not float64; divide with //"),
        (lambda array: integer("r"), "integers, not str; flags are such as gpufs.O_RDONLY"),
        (lambda array: destination(array[0]), "must be an array, not int32"),
        (lambda array: destination(CONSTANT), "read-only"),
        (lambda array: path_span(array), "a path is a string literal or a uint8 array"),
    ],
)
def test_what_would_not_compile_raises_a_typing_error(run, function, message):
    with pytest.raises(TypingError, match=f"(?s){message}.*test_arguments.py"):
        run(cuda.jit(function), np.zeros(4, np.int32))


def test_a_call_takes_the_mount_first(run):
    with pytest.raises(TypingError, match="first argument of gclose is the mount, not int64"):
        run(cuda.jit(lambda: gpufs.gclose(0, 0)))


@pytest.mark.parametrize(
    ("function", "error"),
    [
        (lambda fs, out: gpufs.gread(fs, 1, 0, out), TypingError),
        (lambda fs, out: gpufs.gread(1, out, 0), TypingError),
        (lambda fs, out: gpufs.gread(fs, 1, out), SimulationError),
    ],
)
def test_a_call_with_the_wrong_arguments_shows_the_right_ones(run, function, error):
    with pytest.raises(error, match=r"(?s)the call is gread\(fs, fd, buf, offset\).*test_arguments\.py"):
        run(cuda.jit(function), Mount(WARP_FS), np.zeros(4))


def test_a_launch_that_leaves_the_mount_out_is_told_to_pass_it(run):
    with pytest.raises(SimulationError, match=r"\(fs, out\) cannot take 1 argument.*the mount too"):
        run(cuda.jit(lambda fs, out: None), np.zeros(4))


@pytest.mark.parametrize("names", ["a", ["a"]])
def test_paths_that_are_passed_as_text_are_pointed_to_gpufs_paths(run, names):
    with pytest.raises(TypeError, match=r"gpufs\.paths"):
        run(cuda.jit(lambda names: None), names)


def test_a_host_object_is_passed_as_its_device_view(run):
    @cuda.jit
    def kernel(view, out):
        out[0] = view[1]

    out = np.zeros(1)
    run(kernel, Mount((3, 4)), out)
    assert out[0] == 4
    with pytest.raises(TypeError, match="not list"):
        run(kernel, [3, 4], out)
