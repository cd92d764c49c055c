"""CUDA C++ kernels: compiled and linked everywhere, and run where there is a GPU."""

import errno
import io
import os
import pickle
import re
from pathlib import Path

import numpy as np
import pytest
from support import ON_GPU, any_way, make_file

import gpufs
from gpufs.cuda import calls, header
from gpufs.cuda.programs import compile_program

cupy = pytest.importorskip("cupy")

SOURCE = Path(__file__).with_name("every_call.cu").read_text()
TEMPLATES = ("of_array<int>", "of_array<Triple>")
READ = """
#include <gpufs.cuh>
extern "C" __global__ void load(gpufs::Fs fs, int fd, char *out, long long size) {
  const long long warp = (blockIdx.x * blockDim.x + threadIdx.x) / 32;
  gread(fs, fd, out + warp * size, size, warp * size);
}
"""
# It works on more values than a large block has registers for. The last store never happens.
HUNGRY = """
#include <gpufs.cuh>
extern "C" __global__ void load(gpufs::Fs fs, int fd, char *out, long long size) {
  const long long warp = (blockIdx.x * blockDim.x + threadIdx.x) / 32;
  unsigned kept[96];
#pragma unroll
  for (int i = 0; i < 96; i++) kept[i] = clock();
  unsigned mixed = 0;
  for (long long turns = gread(fs, fd, out + warp * size, size, warp * size); turns > 0; turns -= 64) {
#pragma unroll
    for (int i = 0; i < 96; i++) kept[i] = mixed = mixed * mixed + kept[i];
  }
  if (size == 0) out[0] = mixed;
}
"""
MODULE = gpufs.RawModule(SOURCE, name_expressions=TEMPLATES)


def test_a_kernel_with_every_call_compiles_and_links_with_no_warning(sm_90, tmp_path, monkeypatch):
    program = compile_program(SOURCE, name_expressions=TEMPLATES)
    monkeypatch.setenv("GPUFS_CACHE_DIR", str(tmp_path))
    assert program.log == ""
    assert all(name.encode() in program.cubin().read_bytes() for name in program.lowered_names.values())
    assert not [name for name in calls.NAMES if not re.search(rf"\b{name}[(<]", SOURCE)]
    assert ".nc" not in program.ptx().replace("ld.global.nc.u8", "")
    assert not program.has_variables()


def test_the_link_is_kept_for_just_that_code(sm_90):
    first, again, other = (compile_program(READ.replace("32", lanes)).cubin() for lanes in ("32", "32", "64"))
    assert first == again != other


def test_the_constants_are_pythons_beside_cudas_headers_and_any_macros(sm_90):
    names = {name: getattr(gpufs, name) for name in gpufs.__all__ if name.startswith(("O_", "PROT_"))}
    names |= {"EINVAL": errno.EINVAL, "ERANGE": errno.ERANGE}
    assert names.items() <= header.constants().items()
    checks = "".join(f"static_assert({name} == {value} && gpufs::{name} == {value});" for name, value in names.items())
    includes = ["cuda_fp16.h", "cupy/complex.cuh", "cuda/std/cstdint", "gpufs.cuh", "gpufs.cuh"]
    code = f"#define ENOENT {errno.ENOENT}\n" + "".join(f"#include <{name}>\n" for name in includes)
    assert compile_program(code + "using namespace gpufs;" + checks).log == ""


@pytest.mark.parametrize("call", ["gread(fs, 1, out, 4, 0.5)", "gread(fs, 1, constant, 4, 0)", "table[0] = 1"])
def test_a_float_offset_or_a_read_only_destination_does_not_compile(sm_90, call):
    kernel = "__global__ void k(gpufs::Fs fs, gpufs::Array<int> table, int *out, const int *constant) { %s; }"
    compile_program("#include <gpufs.cuh>\n" + kernel % "gread(fs, 1, out, sizeof(int), 0u)")
    with pytest.raises(cupy.cuda.compiler.CompileException, match=r"kernel.cu\(2\)"):
        compile_program("#include <gpufs.cuh>\n" + kernel % call)


def test_options_reach_the_machine_code(sm_90):
    code = 'extern "C" __global__ void k(float *x) { x[0] = x[1] * x[2] + OP(x[3], x[4]); }'
    plain = compile_program(code, ["-DOP(a,b)=a/b"]).ptx()
    assert "div.rn.ftz" in plain
    assert "fma" in plain
    changed = compile_program(code, ["-DOP(a,b)=a/b", "--ftz=false", "--fmad=false", "--prec-div=false"]).ptx()
    assert not re.search("ftz|fma|div.rn", changed)
    assert compile_program("__device__ int n; __global__ void k() { n++; }").has_variables()
    with pytest.raises(ValueError, match="64 registers"):
        compile_program(READ, ["--maxrregcount=32"])


def test_the_simulator_refuses_clearly(mount):
    fs, kernel = mount(seed=0), gpufs.RawKernel(READ, "load")
    attempts = [lambda: fs.launch(kernel, 1, 32, fs, 1, np.zeros(1), 8)]
    if not ON_GPU:
        attempts += [lambda: kernel((1,), (32,), ()), kernel.compile, lambda: MODULE.get_function("every_call")]
    for attempt in attempts:
        with pytest.raises(RuntimeError, match=r"C\+\+ kernels need a GPU"):
            attempt()
    copy = pickle.loads(pickle.dumps(kernel))
    assert (copy.code, copy.name) == (READ, "load")


@pytest.mark.gpu
def test_every_call_does_what_pythons_does(fs, tmp_path):
    np.save(tmp_path / "t.npy", np.arange(40, dtype=np.int32).reshape(20, 2))
    (tmp_path / "old").touch()
    text, results = np.zeros(21, np.uint8), np.full(19, -99)
    with fs.array("t.npy", mode="r+") as table:
        fs.launch(MODULE.get_function("every_call"), 1, 32, fs, table, gpufs.paths(["new"]), text, results)
    assert results.tolist() == [0, 12, 12, 0, 13, 5, 0, 0, 2, 0, 0, 13, 13, 0, 0, 0, 2, 0, 1]
    assert text.tobytes().rstrip(b"\0").decode() == "Hello, World!é"
    assert (tmp_path / "d" / "é").read_bytes() == b"Hello, World!"
    assert np.load(tmp_path / "t.npy").tolist() == [[4 * row + 1, 2 * row + 1] for row in range(20)]


def walk(fs, kernel, values, *first):
    random = np.random.default_rng(0)
    starts, lengths = random.integers(0, len(values), 1 << 15), random.integers(-300, 300, 1 << 15)
    starts[:4], lengths[:4] = [0, len(values) - 1] * 2, [300, -300, 1, 1]
    lengths, sums = np.clip(lengths, -starts - 1, len(values) - starts).astype(np.int32), np.zeros(len(starts), int)
    fs.launch(MODULE.get_function(kernel), len(starts) // 128, 128, *first, starts, lengths, sums)
    steps = np.arange(300)
    places = starts[:, None] + np.sign(lengths)[:, None] * steps
    assert (sums == (values.take(places, mode="clip") * (steps + 1) * (steps < abs(lengths)[:, None])).sum(1)).all()


@pytest.mark.gpu
@any_way
@pytest.mark.parametrize("cache_bytes", [64 * 4096, 256 << 20])
def test_cursors_read_any_element_through_any_cache(mount, tmp_path, way, cache_bytes):
    fs, values = mount(cache_bytes=cache_bytes), np.random.default_rng(1).integers(0, 1 << 30, (700_001, 3), np.int32)
    np.save(tmp_path / "t.npy", values)
    with fs.array("t.npy", **way) as array:
        walk(fs, "of_array<int>", values.ravel().astype(int), array)
        walk(fs, "of_array<Triple>", values @ [1, 2, 3], array)


@pytest.mark.gpu
def test_each_launch_has_the_rows_of_the_last_append_or_refresh(mount, tmp_path):
    fs, other, values = mount(), mount(), np.random.default_rng(1).integers(0, 1 << 30, (3000, 3), np.int32)
    np.save(tmp_path / "t.npy", values[:1000])
    with fs.array("t.npy", mode="r+") as writer, other.array("t.npy") as reader:
        for mounted, array in ((fs, writer), (other, reader)):
            walk(mounted, "of_array<int>", values[:1000].ravel().astype(int), array)
        writer.append(values[1000:])
        reader.refresh()
        for mounted, array in ((fs, writer), (other, reader)):
            walk(mounted, "of_array<int>", values.ravel().astype(int), array)


@pytest.mark.gpu
def test_cursors_read_shards_that_lie_in_place_or_are_decoded(fs, tmp_path):
    values = np.random.default_rng(1).integers(0, 1 << 30, (3000, 3), np.int32)
    np.save(tmp_path / "plain.npy", values[:1001])
    np.save(tmp_path / "fortran.npy", np.asfortranarray(values[1001:]))
    with fs.array(["plain.npy", "fortran.npy"]) as array:
        walk(fs, "of_array<int>", values.ravel().astype(int), array)


@pytest.mark.gpu
@pytest.mark.parametrize("offset", [4092, 3])
def test_an_array_over_a_descriptor_may_begin_anywhere(fs, tmp_path, offset):
    values = make_file(tmp_path / "f", offset + 400_000)[offset:].view(np.int32)
    with fs.open("f") as file:
        walk(fs, "of_file", values.astype(int), fs, file.fd, offset, len(values))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("count", "start", "error"), [(10, 9, "no element 10"), (10, -1, "no element -1"), (30, 19, "no longer holds")]
)
def test_an_element_outside_the_array_or_the_file_is_zero_and_raised(fs, tmp_path, count, start, error):
    np.full(20, 7, np.int32).tofile(tmp_path / "f")
    arrays = cupy.full(32, start), cupy.full(32, 2, np.int32), cupy.zeros(32, int)
    with fs.open("f") as file, pytest.raises(OSError, match=error):
        fs.launch(MODULE.get_function("of_file"), 1, 32, fs, file.fd, 0, count, *arrays)
    assert (arrays[-1] == (14 if start < 0 else 7)).all()


@pytest.mark.gpu
@pytest.mark.parametrize("threads", [32, 736, 1024])
def test_it_is_called_as_cupys_is_with_any_block_and_array(fs, tmp_path, torch, threads):
    data, kernel = make_file(tmp_path / "f", threads * 200), gpufs.RawKernel(HUNGRY, "load")
    kernel.max_dynamic_shared_size_bytes = 100_000
    with fs.open("f") as file:
        for out in (cupy.zeros(data.size, np.uint8), torch.zeros(data.size, dtype=torch.uint8, device="cuda")):
            kernel((2,), (threads,), (fs, file.fd, out, 3200), shared_mem=100_000)
            assert (cupy.asarray(out).get() == data).all()
        kernel((1,), (32,), (fs, file.fd, out, -1))
        with pytest.raises(OSError, match="negative"):
            fs.synchronize()
    assert kernel.attributes["num_regs"] == kernel.num_regs > 80


@pytest.mark.gpu
def test_it_is_captured_in_a_graph(fs, tmp_path):
    data, kernel = make_file(tmp_path / "f", 4096), gpufs.RawKernel(READ, "load")
    out, stream = cupy.zeros(4096, np.uint8), cupy.cuda.Stream()
    kernel.compile()
    with fs.open("f") as file, stream:
        stream.begin_capture()
        fs.launch(kernel, 1, 32, fs, file.fd, out, 4096, stream=stream, wait=False)
        stream.end_capture().launch()
    assert (out.get() == data).all()


@pytest.mark.gpu
def test_a_module_has_globals_a_log_and_clear_errors(fs):
    code = HUNGRY.replace("unsigned kept", "int unused; atomicAdd(&calls, 1); unsigned kept")
    module, log = gpufs.RawModule("__device__ int calls = 5;" + code), io.StringIO()
    module.compile(log)
    assert "unused" in log.getvalue()
    with fs.open("f", "w+") as file:
        fs.launch(module.get_function("load"), 1, 32, fs, file.fd, np.zeros(1), 8)
        with pytest.raises(ValueError, match=r"__launch_bounds__\(1024\)"):
            fs.launch(module.get_function("load"), 1, 1024, fs, file.fd, np.zeros(32), 8)
    assert cupy.ndarray((), np.int32, module.get_global("calls")) == 37
    with pytest.raises(cupy.cuda.driver.CUDADriverError, match='extern "C"'):
        module.get_function(os.name)
