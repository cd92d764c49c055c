"""A harness for the simulator and a tiny file. NumPy stands in for the GPU's memory."""

import ctypes
import sys

import numpy as np
import pytest
from numba import cuda

import gpufs
from gpufs.bench.data import words_at
from gpufs.bench.harness import Harness
from gpufs.bench.peers import in_memory, pytorch
from gpufs.bench.results import Figure
from gpufs.bench.training import steps, zero_copy
from rpc_server.wire.protocol import Verify


class DeviceArray(np.ndarray):
    def copy_to_device(self, source):
        self[...] = source

    def copy_to_host(self):
        return np.array(self)


def expected(order, out):
    return words_at(np.asarray(order)[:, None] * out.shape[1] + np.arange(out.shape[1]))


class SimulatedHarness(Harness):
    link_rate = Figure([1e9], "the link")

    def __init__(self, folder, size_bytes, mount):
        self.folder, self.size_bytes, self._mount = folder, size_bytes, mount
        self.repeats = self.blocks = 1
        self.buffer = np.zeros(size_bytes // 8, np.int64).view(DeviceArray)
        self.random = np.random.default_rng(0)
        self.uniform_peers = {}

    def mount(self, cache_bytes=1 << 18, page_size=4096, verify=False, readonly=True, workers=None, **options):
        cache_bytes = max(32 << 10, cache_bytes >> 14 << 14)
        if "root" in options:
            return gpufs.mount(cache_size=cache_bytes, device="sim", **options)
        check = Verify.ALL if verify else Verify.NOTHING
        return self._mount(cache_bytes=cache_bytes, page_bytes=page_size, readonly=readonly, verify=check, **options)

    def default_mount(self):
        return self.mount(readonly=False)

    def free_bytes(self):
        return 0

    def fill(self, order, out, salt=0):
        out[...] = expected(order, out) + salt

    def check(self, order, out, salt=0):
        np.testing.assert_array_equal(out[: len(order)], expected(order, out) + salt)
        out[: len(order)] = 0


def take(table):
    return {"np.take": lambda batch: lambda: np.take(table, batch.ids, axis=0, out=batch.out)}


@pytest.fixture
def harness(tmp_path, mount):
    """Make one for a file of so many bytes."""
    return lambda size_bytes: SimulatedHarness(tmp_path, size_bytes, mount)


@pytest.fixture
def run(monkeypatch, harness):
    """A benchmark's rows, for a file of so many KiB."""
    monkeypatch.setattr(cuda, "synchronize", lambda: None)
    monkeypatch.setattr(cuda, "to_device", np.array)
    monkeypatch.setattr(cuda, "device_array", lambda *arguments: np.empty(*arguments).view(DeviceArray))
    monkeypatch.setitem(sys.modules, "kvikio", None)
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setattr(pytorch, "why_absent", lambda: "")
    monkeypatch.setattr(pytorch, "overlapped_gathers", take)
    monkeypatch.setattr(pytorch, "round_trips", take)
    monkeypatch.setattr(in_memory, "gathers", take)
    return lambda benchmark, size_kib=128: list(benchmark(harness(size_kib << 10)))


def at(address, dtype, *shape):
    size_bytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer((ctypes.c_char * size_bytes).from_address(address), dtype).reshape(shape)


def pinned_gather(grid, block, arguments):
    """What the kernel of zero-copy and foresight does, given its arguments."""
    table, hot, ranks, hot_rows, width, ids, out, count = arguments
    ids, out = at(ids, np.int64, count), at(out, np.int64, count, 2 * width)
    out[:] = at(table, np.int64, ids.max() + 1, 2 * width)[ids]
    if hot_rows:
        ranks = at(ranks, np.int32, ids.max() + 1)[ids]
        out[ranks < hot_rows] = at(hot, np.int64, hot_rows, 2 * width)[ranks[ranks < hot_rows]]


def pinned_scatter(grid, block, arguments):
    table, adds, ids, rows, count = arguments
    ids = at(ids, np.int64, count)
    table = at(table, np.float32, ids.max() + 1, 128)
    table[ids] = at(rows, np.float32, count, 128) + adds * table[ids]


@pytest.fixture
def steps_on_the_cpu(monkeypatch, torch):
    monkeypatch.setattr(pytorch, "on_gpu", torch.as_tensor)
    monkeypatch.setattr(steps, "why_missing", lambda module: "")
    monkeypatch.setattr(cuda, "mapped_array", np.empty)
    monkeypatch.setattr(cuda, "as_cuda_array", np.asarray)
    monkeypatch.setattr(in_memory, "address", lambda array: array.ctypes.data)
    monkeypatch.setattr(
        zero_copy, "_kernel", lambda name, rows: {"gather": pinned_gather, "scatter": pinned_scatter}[name]
    )
    monkeypatch.setitem(sys.modules, "pylibwholegraph", None)
