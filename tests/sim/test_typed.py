"""The simulator refuses what would not compile for a GPU, with the cause, the remedy and the line."""

import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from manual import ROOT
from numba import cuda
from numba.core.errors import TypingError

import gpufs
from gpufs import O_RDONLY, gclose, gopen, gread, gwrite
from gpufs.cuda import dry_run

NAMES, SIZES, PACKED = ("a", "b"), [1, 2], np.zeros(1, [("narrow", np.uint8), ("wide", np.float32)])
WITHOUT_COMPILERS = """
import numpy as np
from cuda.bindings import nvjitlink, nvrtc, nvvm
from numba import cuda

def absent(*arguments):
    raise RuntimeError("not installed")

nvvm.ir_version = nvvm.version = nvvm.create_program = nvrtc.nvrtcVersion = nvjitlink.create = absent
import gpufs

@cuda.jit
def kernel(fs, out):
    gpufs.gread(fs, 0, out, 0) if out[0] else 0
    out[1] = cuda.fp16.hadd(out[0], 2)

out = np.zeros(2, np.float16)
with gpufs.mount(device="sim") as fs:
    fs.launch(kernel, 1, 32, fs, out)
    try:
        fs.launch(cuda.jit(lambda: [1].clear()), 1, 32)
    except Exception as error:
        print(out[1], error)
"""


@pytest.fixture(autouse=True)
def _as_users_have_it(monkeypatch):
    monkeypatch.delenv("GPUFS_SIM_CHECK")


@pytest.fixture
def launch(mount):
    fs = mount(seed=0)
    return lambda kernel, *args: fs.launch(kernel, 1, 32, fs, *args)


def plain(value):
    return value


@cuda.jit(device=True)
def open_numbered(fs, number):
    return gopen(fs, f"part-{number}", O_RDONLY)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("gopen(fs, 'a' if out[0] else 'b', O_RDONLY)", r"cannot choose or build a string.*gpufs\.paths"),
        ("gopen(fs, NAMES[out[0]], O_RDONLY)", "cannot choose or build a string"),
        ("gopen(fs, f'part-{out[0]}', O_RDONLY)", r"str\(int64\).*gpufs\.paths"),
        ("gopen(fs, NAMES[0] + '.bin', O_RDONLY)", "cannot choose or build a string"),
        ("gwrite(fs, 0, 'yes' if out[0] else 'no', 0)", r"cannot choose.*the call is gwrite\(fs, fd, buf, offset\)"),
        ("gwrite(fs, 0, 'yes', out[0] / 2)", "integers, not float64; divide with //"),
        ("gread(fs, 0, out)", r"the call is gread\(fs, fd, buf, offset\)"),
        ("out[0] = SIZES[0]", "no lists.*use a tuple"),
        ("out[0] = [1, 2][out[0]] + len([out[0]])", "no lists"),
        ("out[:] = out + 1", "arithmetic on whole arrays"),
        ("out[0] = plain(1)", r"'plain'.*@cuda\.jit\(device=True\)"),
        ("cuda.local.array(len(out), np.int32)", "is a constant"),
        ("cuda.local.array(4, ml_dtypes.bfloat16)", "array of uint16"),
        ("print(out if out[0] else 1)", "one type in all branches"),
        ("out[out[0] / 2] = 1", "an index is an integer"),
        ("out[0] = len(out[0])", "integer handle"),
        ("out[0] = np.uint16(out[0]).view(np.float16)", "__ushort_as_half"),
        ("out[0] = threadIdx.x", r"as in cuda\.threadIdx"),
        ("PACKED[0].wide + 1", "align=True"),
        ("PACKED[0] = PACKED[0]", "a global array is read-only"),
        ("return 1", "returns nothing"),
    ],
)
def test_a_line_that_cannot_compile_is_refused_though_it_would_not_run(launch, tmp_path, line, message):
    source = tmp_path / "user.py"
    source.write_text(f"def kernel(fs, out):\n    if out[0] == 7:\n        {line}\n")
    names = {"gopen": gopen, "gread": gread, "gwrite": gwrite, "ml_dtypes": ml_dtypes, "threadIdx": cuda.threadIdx}
    names |= globals()
    exec(compile(source.read_text(), source, "exec"), names)
    with pytest.raises(TypingError, match=rf"(?s)^kernel would not compile.*{message}.*user\.py:\d: ") as raised:
        launch(cuda.jit(names["kernel"]), np.zeros(2, np.int64))
    assert len(str(raised.value).splitlines()) <= 3


def test_the_line_in_a_device_function_is_quoted(launch):
    @cuda.jit
    def kernel(fs):
        open_numbered(fs, cuda.laneid)

    with pytest.raises(TypingError, match=r'test_typed\.py:\d+: return gopen\(fs, f"part'):
        launch(kernel)


def test_recursion_is_refused_only_where_its_types_change(run, capsys):
    @cuda.jit(device=True)
    def triangle(n):
        return 0 if n == 0 else n + triangle(n - 1)

    with pytest.raises(TypingError, match=r"only with the types that it got; cast, as in np\.int64"):
        run(cuda.jit(lambda: print(triangle(3))))
    run(cuda.jit(lambda: print(triangle(np.int64(3)))), threads=1)
    assert capsys.readouterr().out == "6\n"


def closes(fs, fd=-1):
    if fd >= 0:
        gclose(fs, fd)


@pytest.mark.parametrize(
    ("options", "args", "error", "message"),
    [
        ({}, [], TypeError, "those with defaults too"),
        ({}, [None], TypeError, "not NoneType; pass an empty array"),
        ({"device": True}, [-1], TypeError, "not a kernel"),
        ({"cache": True}, [-1], RuntimeError, "remove cache=True"),
        ({"max_registers": 32}, [-1], ValueError, "take 64 registers"),
    ],
)
def test_options_and_arguments_that_a_gpu_refuses_are_refused(launch, options, args, error, message):
    with pytest.raises(error, match=message):
        launch(cuda.jit(**options)(closes), *args)


def test_static_shared_arrays_count_together_and_apart_from_dynamic_ones(run):
    @cuda.jit
    def kernel(is_greedy):
        cuda.shared.array(0, np.uint8)[0] = cuda.shared.array(48 << 10, np.uint8)[0]
        if is_greedy:
            cuda.shared.array(1, np.uint8)[0] = 0

    run(kernel, False, shared_bytes=100)
    with pytest.raises(gpufs.SimulationError, match="at most 48 KiB, not 49153 bytes"):
        run(kernel, True, shared_bytes=100)


def test_a_kernel_is_typed_once_for_each_set_of_types(run, monkeypatch):
    typed, lower = [], dry_run.lower
    monkeypatch.setattr(dry_run, "lower", lambda kernel, kinds: typed.append(kinds) or lower(kernel, kinds))
    kernel = cuda.jit(lambda value: None)
    for value in 1, 2, 0.5, 3:
        run(kernel, value)
    assert [str(kind) for [kind] in typed] == ["int64", "float64"]


def test_the_check_can_be_turned_off_for_debugging(run, monkeypatch, capsys):
    kernel = cuda.jit(lambda: print(f"lane {cuda.laneid}"))
    monkeypatch.setenv("GPUFS_SIM_CHECK", "0")
    run(kernel, threads=1)
    assert capsys.readouterr().out == "lane 0\n"
    monkeypatch.setenv("GPUFS_SIM_CHECK", "no")
    with pytest.raises(ValueError, match="must be 0 or 1"):
        run(kernel)


def test_it_needs_none_of_cudas_compilers():
    done = subprocess.run([sys.executable, "-c", WITHOUT_COMPILERS], capture_output=True, text=True, cwd=ROOT)
    assert done.stdout.startswith("2.0 <lambda> would not compile"), done.stderr
