"""Every kernel of the benchmarks runs here, which also compiles it for a GPU."""

import re

import numpy as np
import pytest
from numba import cuda
from support import IN_FULL

import gpufs
from gpufs.bench import kernels
from gpufs.bench.data import pattern
from gpufs.bench.groups import applications, costs, reads
from gpufs.bench.groups.rows import chain
from gpufs.bench.peers import host, in_memory
from gpufs.bench.training import zero_copy
from gpufs.cuda import compiler
from gpufs.cuda.programs import compile_program


def test_its_check_passes_the_right_words_once_and_no_others(fs, tmp_path):
    pattern(0, 8 * 512).tofile(tmp_path / "f")
    order, out, wrong = np.array([5, 0, 7]), np.zeros((3, 64), np.int64), np.zeros(1, np.int64)
    with fs.open("f") as file:
        fs.launch(kernels.read_rows, 1, 64, fs, file.fd, order, out)
    out[1, 9] ^= 1
    fs.launch(kernels.count_wrong, 1, 64, order, out, 0, wrong)
    assert wrong[0] == 1
    fs.launch(kernels.count_wrong, 1, 64, order, out, 0, wrong)
    assert wrong[0] == 1 + out.size


def test_its_writers_and_their_peers_make_the_same_file(fs, tmp_path):
    order, rows, words = np.arange(6), np.zeros((6, 64), np.int64), pattern(0, 6 * 512)
    fs.launch(kernels.fill, 1, 64, order, rows, 0)
    fs.launch(kernels.open_and_write, 2, 64, fs, gpufs.paths(["0"]), rows, len(rows))
    with fs.open("1", "w") as file:
        fs.launch(kernels.write_rows, 1, 64, fs, file.fd, order, rows)
    for name, write in host.threaded_pwrites(words).items():
        write(tmp_path / name, words.size)
    assert {path.read_bytes() for path in tmp_path.iterdir()} == {words.tobytes()}


def test_its_other_kernels_do_their_work(fs, tmp_path):
    pattern(0, 512).tofile(tmp_path / "f")
    names, out = gpufs.paths(["f"]), np.zeros((1, 64), np.int64)
    fs.launch(kernels.open_and_read, 1, 32, fs, names, out)
    assert (out[0] == pattern(0, 512)).all()
    fs.launch(cuda.jit(costs._plain), 1, 32, names, out)
    assert out[0, 31] == ord("f")
    fs.launch(kernels.chase_pinned, 1, 32, np.repeat([[2], [0], [1]], 512, axis=1), 2, out[0])
    assert out[0, 0] == 1


@pytest.mark.parametrize("width", [20, 64])
def test_its_gather_reads_the_rows_that_its_check_expects(fs, tmp_path, width):
    pattern(0, 50 * width * 8).tofile(tmp_path / "f")
    ids = np.random.default_rng(0).integers(50, size=37)
    out, wrong = np.zeros((len(ids), width), np.int64), np.zeros(1, np.int64)
    with fs.array("f", dtype=np.int64, shape=(50, width), cache=False) as table:
        fs.launch(kernels.read_a_row_each, 1, 64, fs, table, ids, out)
    fs.launch(kernels.count_wrong, 1, 64, ids, out, 0, wrong)
    assert wrong[0] == 0


def test_a_warp_follows_the_chain_that_the_host_works_out(fs, tmp_path):
    rows = pattern(0, 1024 * 512).reshape(1024, 64)
    rows.tofile(tmp_path / "f")
    ids = chain(np.random.default_rng(0), len(rows), 4)
    out = np.zeros((len(ids), 64), np.int64)
    with fs.array("f", dtype=np.int64, shape=rows.shape, cache=False) as table:
        fs.launch(kernels.follow_chain, 1, 32, fs, table, len(rows), ids[:32], out)
    assert (out == rows[ids]).all()


@pytest.mark.parametrize(
    ("source", "loads"),
    [(in_memory.GATHER, 4), (in_memory.COPY_ROWS + in_memory.CHAIN, 32), (zero_copy.SOURCE, 4), (zero_copy.SCATTER, 8)],
    ids=["gather", "chain", "foresight", "scatter"],
)
def test_the_plain_kernels_compile_to_wide_loads(source, loads):
    ltoir = compiler.compile_cpp(source, (9, 0), "ltoir", define_macro=("ROWS", "4"))
    ptx = compiler.link([ltoir], (9, 0), "ptx").decode()
    assert len(re.findall(r"ld\.global\S*\.(?:v4\.[ubf]32|v2\.[ub]64)", ptx)) == loads


@pytest.mark.parametrize("source", [reads.SOURCE, applications.SOURCE], ids=["reads", "applications"])
def test_the_cpp_kernels_compile_and_link(sm_90, cupy, source):
    program, names = compile_program(source, ()), re.findall(r"__global__ void (\w+)", source)
    assert len(names) > 2 and program.ltoir
    if IN_FULL:  # A link takes seconds.
        assert all(name.encode() in program.cubin().read_bytes() for name in names)
