"""A kernel that waits for the server needs nothing that it may itself be blocking."""

import subprocess

import pytest
from support import make_file, python

pytestmark = pytest.mark.gpu

PROGRAM = """
import ctypes, subprocess, time
import numpy as np
from cuda.bindings import driver
from numba import cuda
import gpufs
from gpufs.cuda.gpu import checked
from common_kernels import read_ranges
from support import stop

@cuda.jit
def another(out):
    out[0] = 1

def first_launch():
    another[1, 1, cuda.stream()](cuda.device_array(1))

def free():
    checked(driver.cuMemFree(block))

def copy_back():
    out.copy_to_host()

def hold_the_gil():
    ctypes.PyDLL(None).sleep(4)
    assert driver.cuStreamQuery(0)[0] == driver.CUresult.CUDA_SUCCESS

data = np.fromfile("f", np.uint8)
with gpufs.mount(cache_size="1MiB", workers=2) as fs, fs.open("f") as file:
    block = checked(driver.cuMemAlloc(64 << 20))
    ranges, results = cuda.to_device(np.array([[0, 0, data.size]])), cuda.device_array(1, np.int64)
    another.compile("void(float64[::1])")
    read_ranges[1, 32](fs, file.fd, ranges, cuda.to_device(data), results)
    for action in (first_launch, free, copy_back, hold_the_gil):
        fs.synchronize()
        fs.invalidate()
        out = cuda.to_device(np.zeros_like(data))
        stop(fs.server_pid)
        waker = subprocess.Popen(["sh", "-c", f"sleep 1; kill -CONT {fs.server_pid}"])
        read_ranges[1, 32](fs, file.fd, ranges, out, results)
        was_waiting = driver.cuStreamQuery(0)[0] != driver.CUresult.CUDA_SUCCESS
        action()
        fs.synchronize()
        print(action.__name__, was_waiting, np.array_equal(out.copy_to_host(), data))
        waker.wait()
"""


@pytest.mark.parametrize("blocking", ["0", "1"])
def test_nothing_that_the_host_does_meanwhile_keeps_it_from_its_bytes(tmp_path, blocking):
    make_file(tmp_path / "f", 50_000)
    options = python(PROGRAM, CUDA_LAUNCH_BLOCKING=blocking)
    result = subprocess.run(**options, cwd=tmp_path, capture_output=True, timeout=200)
    actions = "first_launch", "free", "copy_back", "hold_the_gil"
    assert result.stdout.splitlines() == [f"{name} {blocking == '0'} True" for name in actions], result.stderr
