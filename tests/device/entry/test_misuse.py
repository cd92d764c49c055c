import errno
import os

import numpy as np
import pytest
from common_kernels import gclose_many, gopen_many, gread_one
from numba import cuda
from numba.core.errors import TypingError

import gpufs
from gpufs import O_RDONLY, SimulationError, gfsize, gopen, gread


@pytest.fixture
def file(fs, tmp_path):
    (tmp_path / "f").write_bytes(bytes(range(1, 200)))
    with fs.open("f") as file:
        yield file


@cuda.jit
def misread(fs, fd, how, out, results):
    lane = cuda.laneid
    if how == 1 and lane % 8 == 0:
        return
    own = cuda.local.array(8, np.uint8)
    if how == 2:
        results[lane] = gread(fs, fd, own, 0)
    else:
        step = 2 if how == 3 else -1 if how == 4 else 1
        offset = -1 if how == 5 else 1 if how == 6 and lane == 31 else 0
        results[lane] = gread(fs, fd, out[lane if how == 0 else 0, ::step], offset)


@pytest.mark.parametrize(
    ("how", "code", "words"),
    [
        (0, errno.EINVAL, "same arguments"),
        (1, errno.EINVAL, "none may have returned"),
        (2, errno.EFAULT, "local array"),
        (3, errno.EINVAL, "not contiguous.*pass a row"),
        (4, errno.EINVAL, "not contiguous"),
        (5, errno.EINVAL, "negative"),
        (6, errno.EINVAL, "same arguments"),
    ],
)
def test_a_misuse_moves_no_bytes_is_raised_once_and_leaves_the_mount_usable(fs, file, how, code, words):
    out, results = np.zeros((32, 8), np.uint8), np.full(32, 1, np.int64)
    with pytest.raises(OSError, match=f"gread: .*{words}") as raised:
        fs.launch(misread, 1, 32, fs, file.fd, how, out, results)
    assert (raised.value.errno, raised.value.filename) == (code, "f")
    assert results.tolist() == [1 if how == 1 and lane % 8 == 0 else -code for lane in range(32)]
    assert not out.any()
    assert gread_one(fs, file.fd, 0, 2) == b"\1\2"


@pytest.mark.parametrize("fd", [0, 3, 1 << 20, (1 << 20) - 1, 1 << 62, -5000, -(1 << 63)])
def test_a_number_that_is_no_descriptor_is_ebadf(fs, fd):
    assert gread_one(fs, fd, 0, 1, check=False) == -errno.EBADF
    with pytest.raises(OSError, match=f"gread on descriptor {fd}"):
        fs.synchronize()


def test_a_closed_descriptor_stays_bad_when_its_place_is_used_again(mount, tmp_path):
    (tmp_path / "f").write_bytes(b"x")
    fs = mount(max_open=1)
    [old] = gopen_many(fs, ["f"])
    assert sorted(gclose_many(fs, [old, old], check=False)) == [-errno.EBADF, 0]
    with pytest.raises(OSError, match="gclose"):
        fs.synchronize()
    with fs.open("f"), pytest.raises(OSError, match="not open"):
        gread_one(fs, old, 0, 1)


def test_the_next_launch_raises_an_error_that_was_left_though_its_own_calls_succeed(fs, file):
    assert gread_one(fs, file.fd, -1, 1, check=False) == -errno.EINVAL
    assert gread_one(fs, file.fd, 0, 1, check=False) == b"\1"
    with pytest.raises(OSError, match=r"gread: .*negative: 'f'"):
        gopen_many(fs, ["f"])
    assert gread_one(fs, file.fd, 1, 1) == b"\2"


@cuda.jit
def skip_a_call(fs, fd):
    if cuda.laneid < 8:
        gfsize(fs, fd)
    cuda.syncthreads()


def test_the_simulator_names_the_line_of_a_call_that_live_lanes_skip(mount):
    fs, line = mount(seed=0), skip_a_call.py_func.__code__.co_firstlineno + 3
    with fs.open("f", "w") as file, pytest.raises(SimulationError, match=rf"lanes 0-7 .*test_misuse\.py:{line}\b"):
        fs.launch(skip_a_call, 1, 32, fs, file.fd)


@cuda.jit
def careless(fs, names, out):
    warp = cuda.grid(1) // 32
    fd = gopen(fs, names[warp], O_RDONLY)
    if warp == 1:
        gread(fs, fd, out, 0)


def test_using_a_failed_open_raises_its_error_with_its_path(fs):
    with pytest.raises(FileNotFoundError, match="gread was given the result of a failed gopen") as raised:
        fs.launch(careless, 1, 128, fs, gpufs.paths(["a", "the one", "c", "d"]), np.zeros(4, np.uint8))
    assert raised.value.filename == "the one"


@pytest.mark.parametrize(("flags", "words"), [(os.O_TRUNC | os.O_WRONLY, r'fs\.open\(path, "w"\)'), (1 << 40, "flags")])
def test_bad_flags_are_explained(fs, flags, words):
    assert gopen_many(fs, ["out.bin"], flags, check=False) == [-errno.EINVAL]
    with pytest.raises(OSError, match=f"gopen: .*{words}.*out.bin"):
        fs.synchronize()


def test_o_trunc_empties_nothing(fs, file, tmp_path):
    assert gopen_many(fs, ["f"], os.O_TRUNC | gpufs.O_RDWR, check=False) == [-errno.EINVAL]
    with pytest.raises(OSError, match="no O_TRUNC"):
        fs.synchronize()
    assert file.size == (tmp_path / "f").stat().st_size == 199


@cuda.jit
def float_offset(fs, out):
    gread(fs, 1, out, out.size / 2)


@cuda.jit
def plain_read(fs, out):
    gread(fs, 1, out, 0)


@cuda.jit
def forgot_the_mount(fs, out):
    gread(1, 1, out, 0)


@cuda.jit
def array_of_ints_as_path(fs, out):
    gopen(fs, out, O_RDONLY)


@pytest.mark.parametrize(
    ("kernel", "words"),
    [
        (float_offset, "integers, not float"),
        (plain_read, "read-only"),
        (forgot_the_mount, "first argument of gread is the mount"),
        (array_of_ints_as_path, "string literal or a uint8 array"),
    ],
)
def test_what_makes_no_sense_does_not_compile(fs, compile_kernel, kernel, words):
    out = np.zeros(4, np.int32)
    out.flags.writeable = kernel is not plain_read
    with pytest.raises(TypingError, match=words):
        fs.launch(kernel, 1, 32, fs, out)
    with pytest.raises(TypingError, match=words):
        compile_kernel(kernel, "fs", out)


BYTES, CONSTANT = np.zeros(4, np.uint8), np.frombuffer(bytes(4), np.uint8)
WRONG_TYPES = [
    *((name, (1, BYTES, 0.5), "not float") for name in ("gwrite", "ggather", "gscatter")),
    *((name, (1, 0.5, BYTES), "not float") for name in ("gread_row", "gwrite_row")),
    *((name, (1, 0.5, 4), "not float") for name in ("gmmap", "gprefetch")),
    ("glistdir", (BYTES, 0.5, BYTES), "not float"),
    ("ggather", (1, CONSTANT, 0), "read-only"),
    ("gread_row", (1, 0, CONSTANT), "read-only"),
    ("glistdir", (BYTES, 0, CONSTANT), "read-only"),
]


@pytest.mark.parametrize(("name", "arguments", "words"), WRONG_TYPES)
def test_no_call_compiles_with_a_float_offset_or_a_read_only_destination(fs, compile_kernel, name, arguments, words):
    call = getattr(gpufs, name)

    @cuda.jit
    def kernel(fs, first, second, third):
        call(fs, first, second, third)

    with pytest.raises(TypingError, match=words):
        fs.launch(kernel, 1, 32, fs, *arguments)
    with pytest.raises(TypingError, match=words):
        compile_kernel(kernel, "fs", *arguments)


def test_a_call_on_the_host_says_where_it_belongs(fs):
    with pytest.raises(TypeError, match="gopen can only be called in a kernel"):
        gopen(fs, "f", O_RDONLY)
