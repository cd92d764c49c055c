"""`fs.launch`: the shapes that it takes, what waits for it, and what Ctrl-C does to its calls."""

import errno
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from common_kernels import gread_one, read_ranges
from numba import cuda
from support import ON_GPU, make_file, stop, wait_until

from gpufs import ggather, gread, gscatter

SLOW_CYCLES = 200_000_000


@cuda.jit
def reverse_tiles(fs, fd, out):
    """Each thread reads a byte into its block's dynamic shared memory."""
    tile = cuda.shared.array(0, np.uint8)
    thread = (cuda.threadIdx.z * cuda.blockDim.y + cuda.threadIdx.y) * cuda.blockDim.x + cuda.threadIdx.x
    block = cuda.blockIdx.y * cuda.gridDim.x + cuda.blockIdx.x
    ggather(fs, fd, tile[thread : thread + 1], block * len(tile) + thread)
    cuda.syncthreads()
    out[block, thread] = tile[len(tile) - 1 - thread]


@pytest.mark.parametrize(("grid", "block"), [(4, 64), ((2, 2), (8, 4, 2))])
def test_a_block_of_any_shape_reads_into_dynamic_shared_memory(fs, tmp_path, grid, block):
    data, out = make_file(tmp_path / "f", 256).reshape(4, 64), np.zeros((4, 64), np.uint8)
    with fs.open("f") as file:
        fs.launch(reverse_tiles, grid, block, fs, file.fd, out, shared_mem=64)
    assert (out == data[:, ::-1]).all()


@cuda.jit
def hungry(fs, fd, out, seeds, mixed):
    """It keeps more values across the call than the largest block has registers for."""
    kept = cuda.local.array(48, np.int64)
    for i in range(48):
        kept[i] = seeds[i]
    warp = cuda.grid(1) // 32
    value = gread(fs, fd, out[warp], warp * out.shape[1])
    for i in range(48):
        value = value & kept[i] ^ i
    mixed[cuda.grid(1)] = value


def test_the_largest_block_runs_a_kernel_that_would_take_too_many_registers(fs, tmp_path):
    data, out, mixed = make_file(tmp_path / "f", 32 * 64), np.zeros((32, 64), np.uint8), np.zeros(1024, np.int64)
    with fs.open("f") as file:
        fs.launch(hungry, 1, 1024, fs, file.fd, out, np.full(48, -1), mixed)
    assert out.tobytes() == data.tobytes()
    assert (mixed == 64).all()


@pytest.fixture
def ctrl_c():
    """Sends it to the main thread. A program that was started in the background would otherwise ignore it."""
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
    signal.signal(signal.SIGINT, handler)


def test_ctrl_c_fails_a_pending_call_and_the_later_ones_with_ecanceled(mount, tmp_path, ctrl_c):
    fs, data = mount(process=True, timeout_s=100), make_file(tmp_path / "f", 40_000)
    place = cuda.to_device if ON_GPU else np.array  # A NumPy array is not copied back from an interrupted launch.
    hit, miss = (0, 0, 8), (20_000, 8, 8)
    ranges, out, results = map(place, (np.array([hit, miss, hit, miss]), np.zeros(16, np.uint8), np.zeros(4, np.int64)))
    with fs.open("f") as file, ThreadPoolExecutor(1) as pool:
        gread_one(fs, file.fd, 0, 8)
        requests = fs.stats().requests
        stop(fs.server_pid)
        pool.submit(lambda: (wait_until(lambda: fs.stats().requests > requests, 90), ctrl_c()))
        with pytest.raises(KeyboardInterrupt):
            fs.launch(read_ranges, 1, 32, fs, file.fd, ranges, out, results)
        assert (results.copy_to_host() if ON_GPU else results).tolist() == [8, *[-errno.ECANCELED] * 3]
        assert gread_one(fs, file.fd, 20_000, 8) == data[20_000:20_008].tobytes()


@cuda.jit
def write_a_mark(fs, fd, offset):
    if cuda.laneid == 0:
        gscatter(fs, fd, "mark", offset)


@pytest.mark.gpu
@pytest.mark.parametrize("call", ["Mount.flush", "Mount.close", "File.fsync", "File.close"])
def test_what_writes_back_first_waits_for_a_kernel_on_any_stream(fs, tmp_path, torch, call):
    file, side = fs.open("f", "w"), torch.cuda.Stream()
    fs.launch(write_a_mark, 1, 32, fs, file.fd, 0)  # The first launch of a kernel may wait for the GPU.
    with torch.cuda.stream(side):
        torch.cuda._sleep(SLOW_CYCLES)
    fs.launch(write_a_mark, 1, 32, fs, file.fd, 4, stream=side, wait=False)
    owner, method = call.split(".")
    getattr(fs if owner == "Mount" else file, method)()
    assert (tmp_path / "f").read_bytes() == b"markmark"
