"""The benchmarks themselves, on the simulator and a tiny file. NumPy stands in for the GPU's memory."""

import ctypes
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from numba import cuda
from support import ON_GPU

import gpufs
from gpufs.bench import steps
from gpufs.bench.data import words_at
from gpufs.bench.groups import applications, cold, reads, remote, rows, scaling, variants, zipf
from gpufs.bench.harness import Harness
from gpufs.bench.peers import host, in_memory, pytorch, zero_copy
from gpufs.bench.results import Figure
from gpufs.bench.runner import GROUPS
from rpc_server.wire.protocol import Verify

pytestmark = pytest.mark.skipif(ON_GPU, reason="the whole command runs there")


class DeviceArray(np.ndarray):
    def copy_to_device(self, source):
        self[...] = source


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

    def free_bytes(self):
        return 0

    def fill(self, order, out):
        out[...] = expected(order, out)

    def check(self, order, out):
        np.testing.assert_array_equal(out[: len(order)], expected(order, out))
        out[: len(order)] = 0


def take(table):
    return {"np.take": lambda batch: lambda: np.take(table, batch.ids, axis=0, out=batch.out)}


@pytest.fixture
def run(monkeypatch, tmp_path, mount):
    """A benchmark's rows, for a file of so many KiB."""
    monkeypatch.setattr(cuda, "synchronize", lambda: None)
    monkeypatch.setattr(cuda, "to_device", np.array)
    monkeypatch.setattr(cuda, "device_array", np.empty)
    monkeypatch.setitem(sys.modules, "kvikio", None)
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setattr(pytorch, "why_absent", lambda: "")
    monkeypatch.setattr(pytorch, "overlapped_gathers", take)
    monkeypatch.setattr(pytorch, "round_trips", take)
    monkeypatch.setattr(in_memory, "gathers", take)
    return lambda benchmark, size_kib=128: list(benchmark(SimulatedHarness(tmp_path, size_kib << 10, mount)))


def measured(found):
    """The works of these rows, each of which must have our figure, no error, and something to compare."""
    assert [figure.error for row in found for figure in row.figures if figure.error] == []
    assert all(row.ours.cpu and any(map(row.ratio, row.figures[1:])) for row in found)
    return [row.work for row in found]


@pytest.mark.parametrize(
    ("benchmark", "works"),
    [
        (reads.sequential, ["Sequential read, cold cache"]),
        (
            rows.uncached,
            [
                "Random 512 B rows, uncached",
                "Random 512 B rows, uncached, user's kernel",
                "Random 160 B rows, uncached",
                "Random 4 KiB rows, uncached",
            ],
        ),
        (reads.to_gpu, ["f.read to the GPU"]),
        (reads.to_host, ["f.read to a NumPy array"]),
        (rows.pinned, ["Random 512 B rows, pin=True"]),
        (rows.steps, ["One dependent step of 32 rows, uncached", "One dependent step of 32 rows, pin=True"]),
    ],
    ids=["sequential", "rows", "to the GPU", "to the host", "pinned-rows", "steps"],
)
def test_a_benchmark_reads_the_right_words_for_each_of_its_rows(run, benchmark, works):
    assert measured(run(benchmark)) == works


def test_a_shared_server_is_timed_beside_a_private_one(run):
    found = run(variants.shared)
    assert len(measured(found)) == 4
    assert {peer.name for row in found for peer in row.peers} == {"a private server"}


@pytest.mark.parametrize(
    ("benchmark", "size_kib"), [(scaling.file_size, 1280), (scaling.files, 80), (scaling.warps, 80)]
)
def test_ten_times_the_work_is_measured_beside_a_tenth(run, benchmark, size_kib):
    seconds, _, server_mib = run(benchmark, size_kib)
    measured([seconds])
    assert server_mib.ours.median > 1 and server_mib.peers[0].median > 1


def test_a_web_server_is_read_beside_fsspec(run):
    found = run(remote.over_http)
    assert len(measured(found)) == 3
    assert {peer.name for row in found for peer in row.peers} == {"fsspec with no GPU"}


def test_protected_data_is_timed_beside_plain_data(run):
    assert measured(run(variants.verified)) == ["Sequential read, verify=True"]
    assert len(measured([row for benchmark in GROUPS["volumes"] for row in run(benchmark)])) == 6


@pytest.fixture
def torch_on_the_cpu(monkeypatch, torch):
    """The host gather itself, with no pinned memory, events or graphs to be had."""
    empty, event = torch.empty, SimpleNamespace(synchronize=lambda: None, record=lambda: None)
    monkeypatch.setitem(vars(pytorch.torch), "empty", lambda *size, pin_memory, dtype: empty(*size, dtype=dtype))
    monkeypatch.setitem(vars(pytorch.torch), "set_num_threads", lambda threads: None)
    monkeypatch.setattr(torch.cuda, "Event", lambda: event)
    monkeypatch.setattr(pytorch, "on_gpu", torch.from_numpy)
    monkeypatch.setattr(applications, "_captured", lambda step: step)
    for name, value in {"_BATCH_NODES": 2, "_STEP_IDS": 8, "_STEPS": 2}.items():
        monkeypatch.setattr(applications, name, value)


@pytest.mark.parametrize("benchmark", [applications.gnn, applications.embedding])
def test_a_model_gets_the_same_rows_from_gpufs_and_from_the_host_gather(run, torch_on_the_cpu, benchmark):
    [row] = run(benchmark)
    measured([row])
    assert row.peers[0].name == "PyTorch" and row.peers[0].samples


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


@pytest.fixture
def steps_on_the_cpu(monkeypatch, torch):
    monkeypatch.setattr(pytorch, "on_gpu", torch.as_tensor)
    monkeypatch.setattr(steps, "why_missing", lambda module: "")
    monkeypatch.setattr(cuda, "mapped_array", np.empty)
    monkeypatch.setattr(cuda, "as_cuda_array", np.asarray)
    monkeypatch.setattr(in_memory, "address", lambda array: array.ctypes.data)
    monkeypatch.setattr(zero_copy, "_kernel", lambda rows: pinned_gather)
    monkeypatch.setitem(sys.modules, "pylibwholegraph", None)


def test_steps_are_timed_beside_foresight_and_zero_copy(run, steps_on_the_cpu):
    found = run(zipf.standard, 16)
    ways = [work.removeprefix("A step of 8 ") for work in measured(found)]
    assert list(dict.fromkeys(ways)) == [
        "Zipf ids",
        "Zipf ids, a[ids]",
        "Zipf ids, workers=4",
        "Zipf ids, pin=True",
        "uniform ids",
    ]
    assert [peer.name for peer in found[0].peers] == ["foresight", "zero-copy", "WholeGraph"]
    assert [peer.name for peer in found[-1].peers] == ["gpufs, cache=False", "zero-copy"]
    assert found[0].hit_rate > 0.5


def test_steps_read_other_sizes_of_row_from_the_same_file(run, steps_on_the_cpu, monkeypatch):
    monkeypatch.setattr(zipf, "COUNTS", [4])
    details = [work.partition(", ")[2] for work in measured(run(zipf.other_tables, 40))]
    assert details == ["160 B rows", "4 KiB rows", "exponent 0.8", "exponent 1.2"]


def test_rows_that_are_all_cached_never_miss(run):
    found = run(rows.all_cached, 32)
    assert len(measured(found)) == 2
    assert [row.hit_rate for row in found] == [1, 1]


def test_most_skewed_rows_hit(run):
    found = run(rows.skewed)
    assert len(measured(found)) == 2
    assert all(0.7 < row.hit_rate < 1 for row in found)


def test_the_cold_disk_is_read_directly_and_buffered(run, tmp_path):
    found = run(cold.cold, 512)
    if found[0].ours.detail:
        pytest.skip(found[0].ours.detail)
    assert len(measured(found)) == 4


def test_a_disk_that_refuses_o_direct_is_still_read_buffered(run, monkeypatch):
    monkeypatch.setattr(host, "why_not_direct", lambda path: "refused")
    found = run(cold.cold, 512)
    if found[0].ours.detail != "refused":
        pytest.skip(found[0].ours.detail)
    assert [bool(row.ours.samples) for row in found] == [False, False, True, True]
    assert {row.ceiling.label for row in found} == {"O_DIRECT pread, refused"}


def test_a_gather_that_moves_nothing_fails_alone(run, monkeypatch):
    monkeypatch.setattr(rows, "_by_kernel", lambda fs, table, batch: lambda: None)
    found = run(rows.uncached, 32)
    assert [bool(row.ours.samples) for row in found] == [True, False, True, True]
    assert "not equal" in found[1].ours.error
