"""Every kernel of the manual and the examples compiles and links for a GPU. A new one fails here until it is listed."""

import importlib
import runpy
from types import SimpleNamespace

import bfs
import grep
import numpy as np
import pytest
from manual import FENCE, ROOT, kernels_in
from support import ON_GPU

import gpufs
from gpufs import Array, Mount

KERNELS_PAGE, TRITON_PAGE = "notes/guide/kernels.md", "notes/guide/triton.md"


def zeros(dtype, axes=1):
    return np.zeros((2,) * axes, dtype)


WORDS, MATRIX, FLOATS, PATHS = zeros(np.int64), zeros(np.int64, 2), zeros(np.float32, 2), gpufs.paths(["a"])
PATTERNS, SPANS, JOBS, LINES = grep.pack_patterns([b"a"]), zeros(grep.SPAN), zeros(grep.JOB), zeros(grep.LINE)

# With the types that each example gives it, so that it is compiled either here or in that example's tests.
NUMBA_EXAMPLES = {
    ("grep_kernels", "search"): (Mount, PATHS, *PATTERNS, SPANS, MATRIX, WORDS, LINES),
    ("grep_kernels", "append_lines"): (Mount, 0, PATHS, JOBS, LINES, True, zeros(np.uint8)),
    ("grep_kernels", "append_text"): (Mount, 0, zeros(np.uint8)),
    ("matvec", "multiply"): (Mount, 0, 0, 0, zeros(np.float32), 0, 0),
    ("nearest", "search"): (Mount, Array, zeros(np.int32, 2), FLOATS, MATRIX, MATRIX, MATRIX, FLOATS),
}
CPP_IN_THE_MANUAL = "load", "total"

# `test_manual.py` runs these pages' Numba kernels, and fails for one that it has not checked.
PAGES_THAT_RUN = "README.md", "notes/guide/tutorial.md"
CHECKED = {
    *((f"examples/{module}.py", "cuda.jit", name) for module, name in NUMBA_EXAMPLES),
    *((KERNELS_PAGE, "C++", name) for name in CPP_IN_THE_MANUAL),
    *((KERNELS_PAGE, "cuda.jit", name) for name in ("head", "widen_bfloat16", "widen_fp8")),  # In `test_manual.py`.
    ("examples/bfs.py", "C++", "expand"),
    # `gpufs.check` does not take these, so their own compilers do.
    (KERNELS_PAGE, "gpufs.mlir.jit", "load"),
    (TRITON_PAGE, "triton.jit", "row_sums"),
    ("examples/ngram.py", "triton.jit", "look_up"),  # In `examples/test_ngram.py`.
    ("examples/extension/pool.cu", "C++", "pool"),  # In `examples/test_extension.py`.
}


def blocks_of(page):
    return [code for _, code in FENCE.findall((ROOT / page).read_text("utf-8"))]


def block_with(page, kind, name):
    [code] = [code for code in blocks_of(page) if (kind, name) in kernels_in(code)]
    return code


def run_definitions(code, end, tmp_path):
    """Run a block up to the text `end`, from a file, since compilers read a kernel's source."""
    (tmp_path / "block.py").write_text(code[: code.index(end)])
    return runpy.run_path(str(tmp_path / "block.py"))


def test_no_kernel_is_missed():
    pages = [ROOT / "README.md", *(ROOT / "notes").rglob("*.md")]
    programs = [path for path in (ROOT / "examples").rglob("*") if path.suffix in (".py", ".cu", ".cuh")]
    texts = {path: "".join(blocks_of(path)) for path in pages} | {path: path.read_text("utf-8") for path in programs}
    found = {(str(path.relative_to(ROOT)), *kernel) for path, text in texts.items() for kernel in kernels_in(text)}
    assert {each for each in found if not (each[0] in PAGES_THAT_RUN and each[1] == "cuda.jit")} == CHECKED


def test_a_kernel_is_found_however_it_is_written_and_a_device_function_is_not():
    code = (
        "@cuda.jit(device=True)\ndef helper(): ...\n@numba.cuda.jit(\n    fastmath=True,\n)\ndef one(): ...\n"
        "two = cuda.jit(plain)\n__global__ void __launch_bounds__(2 * 32)\n  three(int *out) {}"
    )
    assert kernels_in(code) == [("numba.cuda.jit", "one"), ("cuda.jit", "two"), ("C++", "three")]


@pytest.mark.parametrize(("module", "name"), NUMBA_EXAMPLES)
def test_an_examples_numba_kernel_passes_the_check(check_compiles, module, name):
    kernel = getattr(importlib.import_module(module), name)
    check_compiles(kernel, *NUMBA_EXAMPLES[module, name])
    assert check_compiles.has_passed(kernel)


def test_the_graph_searchs_cpp_kernel_passes_the_check(cupy):
    kernel = gpufs.RawKernel(bfs.SOURCE, "expand", bfs.compile_options(zeros(np.int32), WORDS))
    assert gpufs.check(kernel) is None


@pytest.mark.parametrize("name", CPP_IN_THE_MANUAL)
def test_the_manuals_cpp_kernel_passes_the_check(cupy, name):
    code = block_with(KERNELS_PAGE, "C++", name)
    source = code.split('"""')[1] if '"""' in code else "#include <gpufs.cuh>\n" + code
    assert gpufs.check(gpufs.RawKernel(source, name)) is None


def test_the_manuals_mlir_kernel_compiles(tmp_path, monkeypatch, sm_90):
    types = pytest.importorskip("numba_cuda_mlir.types", reason="needs the mlir extra, which `make dev` installs")
    from numba_cuda_mlir.numba_cuda.cudadrv import devices

    from gpufs.mlir._calls import FS_TYPE

    if not ON_GPU:
        context = SimpleNamespace(device=SimpleNamespace(compute_capability=(9, 0)))
        monkeypatch.setattr(devices, "get_context", lambda *_: context)
    code = "import gpufs\n" + block_with(KERNELS_PAGE, "gpufs.mlir.jit", "load")
    load = run_definitions(code, "with gpufs.mount", tmp_path)["load"]
    assert load.compile(types.void(FS_TYPE, types.int64, types.uint8[:, ::1]))


def test_the_manuals_triton_kernel_compiles_and_links(mount, tmp_path, torch):
    pytest.importorskip("triton")
    import absent_gpu

    row_sums = run_definitions(block_with(TRITON_PAGE, "triton.jit", "row_sums"), "np.save", tmp_path)["row_sums"]
    np.save(tmp_path / "table.npy", np.zeros((2, 4), np.float32))
    fs = mount(seed=0)
    with fs.array("table.npy") as table, absent_gpu.in_place_of_the_driver() as gpu:
        row_sums[(1,)](fs, table, torch.arange(3), torch.empty(3, 4), torch.empty(3), 3, WIDTH=4, BLOCK=256)
    assert len(gpu.launches) == 1
