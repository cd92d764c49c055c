"""An unchanged kernel gives the results that Numba gives it."""

import enum
import math
import weakref

import numba
import numpy as np
import pytest
from numba import cuda
from numba.core.errors import TypingError
from numba.cuda import syncthreads, threadIdx

from gpufs.sim import SimulationError

FULL = 0xFFFFFFFF
TABLE = np.arange(10, 42, dtype=np.int16)


class Colour(enum.IntEnum):
    RED = 5


def integer_arithmetic(small, words, big, out):
    out[0] = small[0] + small[1]
    out[1] = (small[1] - small[0]) >> 60
    out[2] = (small[1] - 201) >> 60
    out[3] = (words[0] * words[0]) >> 32
    out[4] = np.uint32(words[0] + 2) + numba.int8(small[0])
    out[5] = ~words[0] + (-words[0] >> 33)
    out[6] = (big[0] + 1) // 7
    out[7] = big[0] // big[1] + big[0] % big[1]
    out[8] = (small[0] << 60) >> 58
    out[9] = np.int32(3.9e3) ** 7
    out[10] = max(small[0], -1) - small[0] - small[0] < 0
    digest = 5381
    for index in range(40):
        digest = digest * 33 + index
    out[11] = digest >> 7
    small[0] = 0x1234
    words[0] = -2


def float_arithmetic(single, count, out):
    out[0] = single[0] * single[1]
    out[1] = single[0] * 0.1
    out[2] = single[0] * count[0]
    out[3] = count[0] / single[1]
    out[4] = math.sqrt(single[1])
    out[5] = math.sqrt(-1.0) + count[0] / 7
    out[6] = np.float32(single[0]).view(np.int32) * 4
    count[0] = single[1] * -10


@pytest.mark.parametrize(
    ("function", "args"),
    [
        (
            integer_arithmetic,
            [np.uint8([200, 100]), np.uint32([FULL]), np.uint64([2**64 - 9, 10]), np.zeros(12, np.int64)],
        ),
        (float_arithmetic, [np.float32([0.1, 0.7]), np.int32([3]), np.zeros(7)]),
    ],
)
def test_arithmetic_matches_compiled_numba(run, function, args):
    compiled, simulated = [array.copy() for array in args], [array.copy() for array in args]
    numba.njit(function)(*compiled)
    run(cuda.jit(function), *simulated, threads=1)
    for actual, expected in zip(simulated, compiled, strict=True):
        np.testing.assert_array_equal(actual, expected)


def test_every_thread_of_a_three_dimensional_grid_runs_once(simulator):
    @cuda.jit
    def kernel(out):
        x, y, z = cuda.grid(3)
        assert cuda.gridsize(3) == out.shape
        thread = threadIdx.x + cuda.blockDim.x * (threadIdx.y + cuda.blockDim.y * threadIdx.z)
        out[x, y, z] += 1 + cuda.laneid - thread % cuda.warpsize

    out = np.zeros((10, 9, 6), np.int32)
    simulator.launch(kernel, (2, 3, 2), (5, 3, 3), [out])
    assert (out == 1).all()


def test_globals_closures_and_device_functions_are_rebound_without_being_changed(run):
    step = np.uint8(200)

    @numba.njit
    def twice(value, factor=2):
        return value * factor

    @cuda.jit(device=True)
    def triangle(n):
        return 0 if n == 0 else n + triangle(n - 1)

    @cuda.jit
    def kernel(out):
        lane = numba.cuda.threadIdx.x
        out[lane] = twice(step) + triangle(3) + Colour.RED + cuda.const.array_like(TABLE)[lane]

    out = np.zeros(32, np.int64)
    run(kernel, out)
    assert (out == 411 + TABLE).all()
    assert kernel.py_func.__globals__["cuda"] is numba.cuda


def test_a_block_shares_arrays_across_its_barriers(run):
    @cuda.jit
    def kernel(out):
        fixed, dynamic = cuda.shared.array(96, np.int32), cuda.shared.array(0, numba.int16)
        alias = cuda.shared.array(0, np.uint8)
        thread = threadIdx.x
        if thread >= 80:
            return
        fixed[thread] = cuda.blockIdx.x
        dynamic[thread] = thread
        syncthreads()
        votes = cuda.syncthreads_count(thread < 50) + cuda.syncthreads_and(thread < 50) + cuda.syncthreads_or(thread)
        out[cuda.blockIdx.x, thread] = fixed[79 - thread] + alias[2 * (79 - thread)] + votes + len(dynamic)

    out = np.zeros((6, 80), np.int64)
    run(kernel, out, blocks=6, threads=96, shared_bytes=200)
    assert (out == np.arange(6)[:, None] + np.arange(79, -1, -1) + 51 + 100).all()


def test_collectives_follow_their_masks(run):
    @cuda.jit
    def kernel(out):
        lane = cuda.laneid
        half = 0xFFFF << (lane & 16)
        out[0, lane] = cuda.shfl_sync(half, lane * 3, lane & 16)
        out[1, lane] = cuda.shfl_down_sync(FULL, lane, 4) + 100 * cuda.shfl_up_sync(FULL, lane, 4)
        out[2, lane] = cuda.shfl_xor_sync(FULL, lane, 1)
        out[3, lane] = cuda.all_sync(half, lane < 20) + 2 * cuda.any_sync(half, lane == 31)
        out[4, lane] = cuda.match_any_sync(FULL, lane // 16)
        out[5, lane] = cuda.match_all_sync(FULL, 7)[1] + 2 * cuda.eq_sync(FULL, lane)
        if lane % 2:
            out[6, lane] = cuda.popc(cuda.activemask() & cuda.lanemask_lt())

    out, lanes = np.zeros((7, 32), np.int64), np.arange(32)
    run(kernel, out)
    down, up = np.where(lanes < 28, lanes + 4, lanes), np.where(lanes >= 4, lanes - 4, lanes)
    low = lanes < 16
    expected = [(lanes & 16) * 3, down + 100 * up, lanes ^ 1, np.where(low, 1, 2), np.where(low, 0xFFFF, -0x10000)]
    np.testing.assert_array_equal(out, [*expected, np.ones(32), lanes % 2 * (lanes // 2)])


def test_a_ballot_is_signed_and_lacks_exited_lanes(run):
    @cuda.jit
    def kernel(out):
        out[0] = cuda.ballot_sync(FULL, True)
        if cuda.laneid < 4:
            out[1] = cuda.ballot_sync(FULL, True)

    out = np.zeros(2, np.int64)
    run(kernel, out)
    assert out.tolist() == [-1, 0xF]


def test_bit_operations_keep_their_operand_width(run):
    @cuda.jit
    def kernel(out):
        out[0], out[1] = cuda.popc(np.int32(-1)), cuda.popc(-1)
        out[2], out[3] = cuda.clz(np.uint32(1)), cuda.clz(1)
        out[4], out[5] = cuda.ffs(0), cuda.ffs(8)
        out[6], out[7] = cuda.brev(np.uint32(2)), cuda.selp(False, 1.0, cuda.fma(2.0, 3.0, 4.0))

    out = np.zeros(8, np.int64)
    run(kernel, out, threads=1)
    assert out.tolist() == [32, 64, 31, 63, 0, 4, 1 << 30, 10]


def test_atomics_lose_no_update(run):
    @cuda.jit
    def kernel(counts, total, tickets):
        thread = cuda.grid(1)
        tickets[thread] = cuda.atomic.add(counts, 0, 1)
        cuda.atomic.max(counts, 1, thread)
        cuda.atomic.inc(counts, 2, 9)
        cuda.atomic.sub(counts, 3, 1)
        cuda.atomic.add(total, (0, 1), 0.5)

    counts, total, tickets = np.zeros(4, np.uint32), np.zeros((1, 2), np.float32), np.zeros(128, np.int64)
    run(kernel, counts, total, tickets, blocks=2, threads=64)
    assert counts.tolist() == [128, 127, 8, 2**32 - 128]
    assert total[0, 1] == 64
    assert sorted(tickets) == list(range(128))


def test_views_slices_and_records_reach_the_callers_memory(run):
    @cuda.jit
    def kernel(raw, records, first):
        raw[4:12].view(np.uint32)[1] = 0x01020304
        raw[:2] = 300
        records[1].count = records[0]["count"] + first.count
        records[1].point[1] = records.count[1] * 2

    raw, records = np.zeros(12, np.uint8), np.zeros(2, [("count", np.uint8), ("point", np.float32, 2)])
    records["count"][0] = 200
    run(kernel, raw, records, records[0], threads=1)
    assert raw.tolist() == [44, 44, 0, 0, 0, 0, 0, 0, 4, 3, 2, 1]
    assert records["count"][1] == 144
    assert records["point"][1, 1] == 288


def test_a_kernel_prints(run, capsys):
    @cuda.jit
    def kernel(value):
        print("lane", cuda.laneid, value)

    run(kernel, 1.5, threads=1)
    assert capsys.readouterr().out == "lane 0 1.500000\n"


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda out: cuda.cg.this_grid(), "cuda.cg.this_grid"),
        (lambda out: cuda.ldcv(out, 0), "cuda.ldcv"),
        (lambda out: cuda.atomic.nand(out, 0, 1), "cuda.atomic.nand"),
        (lambda out: np.zeros(4), "numpy.zeros"),
        (lambda out: out.sum(), "attribute sum"),
    ],
)
def test_what_is_not_offered_is_named(run, function, name):
    with pytest.raises(SimulationError, match=f"does not offer .*{name}"):
        run(cuda.jit(function), np.zeros(1))


def test_an_index_out_of_range_names_its_thread_and_line_and_spares_the_simulator(run):
    @cuda.jit
    def kernel(out):
        syncthreads()
        out[cuda.grid(1)] = 1

    line = kernel.py_func.__code__.co_firstlineno + 3
    place = rf"block \(1, 0, 0\), thread \(63, 0, 0\), at .*test_kernels.py:{line} "
    with pytest.raises(SimulationError, match=rf"(?s)IndexError.*{place}"):
        run(kernel, np.zeros(127), blocks=2, threads=64)
    out = np.zeros(128)
    run(kernel, out, blocks=2, threads=64)
    assert out.all()


def test_a_launch_keeps_none_of_its_arrays(run):
    array = np.zeros(64)
    reference = weakref.ref(array)
    run(cuda.jit(lambda array: cuda.atomic.add(array, cuda.grid(1), 1)), array, blocks=2)
    del array
    assert reference() is None


def test_a_global_array_is_read_only(run):
    @cuda.jit
    def kernel():
        TABLE[0] = 1

    with pytest.raises(TypingError, match="read-only"):
        run(kernel)
