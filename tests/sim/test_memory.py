"""Primitives move the right bytes, and only where a GPU would let them."""

import mmap

import numpy as np
import pytest
from numba import cuda
from support import WARP_FS

from gpufs.device.warp import atomics, lanes, primitives
from gpufs.device.warp.memory import is_local, load, load_byte, load_host, store, store_byte, store_host_pair
from gpufs.device.warp.primitives import BURST, ROW_BYTES
from gpufs.sim import SimulationError


def test_only_the_zeroed_part_of_an_allocation_is_zero(simulator):
    address = simulator.allocate(64, 16)
    simulator.write(address + 56, np.array([-7]))
    words = simulator.read(address, 8)
    assert address % 256 == 0
    assert not words[:2].any() and words[2:].all() and words[7] == -7
    with pytest.raises(SimulationError, match="past the end"):
        simulator.read(address, 9)


def test_an_impossible_allocation_raises_memory_error(simulator):
    with pytest.raises(MemoryError):
        simulator.allocate(1 << 60, 0)


def test_shared_and_local_arrays_start_as_junk(run):
    @cuda.jit
    def kernel(out):
        out[0], out[1] = cuda.shared.array(1, np.int32)[0], cuda.local.array((2, 2), np.int32)[1, 1]

    out = np.zeros(2, np.int32)
    run(kernel, out)
    assert out.all()


def test_word_atomics_return_the_old_value(simulator, run):
    @cuda.jit
    def kernel(word, out):
        store(word, 12)
        out[0] = atomics.atomic_add(word, -2)
        out[1] = atomics.atomic_and(word, 6)
        out[2] = atomics.atomic_or(word, 8)
        out[3] = atomics.atomic_max(word, -1)
        out[4] = atomics.atomic_cas_acquire(word, 0, 1)
        out[5] = atomics.atomic_cas_acquire(word, 10, 1)
        out[6] = load(word)

    out = np.zeros(7, np.int64)
    run(kernel, simulator.allocate(8, 0), out, threads=1)
    assert out.tolist() == [12, 10, 2, 10, 10, 10, 1]


@pytest.mark.parametrize("rows", [0, 3, BURST + 1])
def test_a_warp_copies_just_the_rows_that_it_is_asked_to(run, rows):
    @cuda.jit
    def kernel(target, source):
        own = cuda.laneid * 16
        primitives.copy_vectors(target.ctypes.data + own, 0, source.ctypes.data + own, rows, BURST)

    source = np.random.default_rng(0).integers(1, 256, (BURST + 2, ROW_BYTES), np.uint8)
    target = np.zeros_like(source)
    run(kernel, target, source)
    assert (target[:rows] == source[:rows]).all() and not target[rows:].any()


def test_a_shifted_vector_comes_from_any_byte(run):
    @cuda.jit
    def kernel(target, source):
        primitives.copy_shifted_vector(target.ctypes.data, source.ctypes.data + 5)

    target = np.zeros(16, np.uint8)
    run(kernel, target, np.arange(21, dtype=np.uint8), threads=1)
    assert target.tolist() == list(range(5, 21))


def test_a_local_array_has_one_address_and_a_copy_for_each_lane(run):
    @cuda.jit
    def kernel(out):
        lane, own = cuda.laneid, cuda.local.array(3, np.uint8)
        address = own[1:].ctypes.data
        own[1] = lane
        store_byte(address + 1, lane + 0x140)
        out[lane, 0] = lanes.agree(WARP_FS, address, 0, 0, 0)
        out[lane, 1:] = is_local(address), is_local(out.ctypes.data), load_byte(address), own[2]

    out = np.zeros((32, 5), np.int64)
    run(kernel, out)
    assert out.tolist() == [[1, 1, 0, lane, lane + 0x40] for lane in range(32)]


@pytest.mark.parametrize(
    ("access", "message"),
    [
        (lambda device, host: load(device + 1024), "outside all live memory"),
        (lambda device, host: load_byte(0), "outside all live memory"),
        (lambda device, host: store(device + 4, 0), "not aligned to 8"),
        (lambda device, host: load(host), "in shared host memory, not in device memory"),
        (lambda device, host: load_host(device), "in device memory, not in shared host memory"),
        (lambda device, host: load(cuda.shared.array(1, np.int64).ctypes.data), "a block's shared memory"),
        (lambda device, host: store_host_pair(host + 8, 1, 2), "not aligned to 16"),
        (lambda device, host: primitives.copy_vectors(device, 0, host + 8, 1, BURST), "not aligned to 16"),
        (
            lambda device, host: primitives.copy_vectors(device, 0, host, 3, BURST),
            "16 bytes past the end of device memory",
        ),
        (lambda device, host: store_byte(cuda.local.array(3, np.uint8).ctypes.data + 3, 0), "outside all live memory"),
    ],
)
def test_a_bad_access_is_refused(simulator, run, access, message):
    host = np.zeros(4096, np.uint8)
    with pytest.raises(SimulationError, match=message):
        run(cuda.jit(access), simulator.allocate(1024, 0), simulator.share(host.ctypes.data, host.nbytes))


def test_an_array_is_out_of_reach_after_its_launch(run):
    kernel, array = cuda.jit(lambda address, *arrays: load(address)), np.zeros(1, np.int64)
    run(kernel, array.ctypes.data, array)
    with pytest.raises(SimulationError, match="outside all live memory"):
        run(kernel, array.ctypes.data)


def test_shared_host_memory_can_be_unmapped_after_close(simulator, run):
    memory = mmap.mmap(-1, 4096)
    address = simulator.share(np.frombuffer(memory, np.uint8).ctypes.data, 4096)
    kernel = cuda.jit(lambda address: store_host_pair(address, 1, 2))
    run(kernel, address)
    assert np.frombuffer(memory[:16], np.int64).tolist() == [1, 2]
    simulator.close()
    memory.close()
    with pytest.raises(SimulationError, match="outside all live memory"):
        run(kernel, address)
