"""The `numa` check, on the reconstructed machines of `machines` and with a driver that only names an address."""

from types import SimpleNamespace

import pytest
from cuda.bindings import driver
from machines import EPYC_FEW_DIMMS, ONE_NODE, XEON, XEON_SNC, pretend

from gpufs.cli import doctor, numa
from gpufs.cli.checks import CHECKS, Machine, Result, Status
from gpufs.cuda import gpu
from rpc_server.wire import topology
from rpc_server.wire.cgroups import allowed_memory_nodes

[CHECK] = (check for check in CHECKS if check.name == "numa")
ADDRESS = driver.CUresult.CUDA_SUCCESS, b"0000:3B:00.0\0\xff  "
XEON_NODES = "node 0 has CPUs 0-17,36-53 and 64 GiB; node 1 has CPUs 18-35,54-71 and 64 GiB"


@pytest.fixture
def check(monkeypatch, tmp_path):
    def run(layout, gpu_node, allowed=None, memory_nodes="0-7", returned=ADDRESS, number=0):
        pretend(monkeypatch, tmp_path, layout, [gpu_node], allowed)
        (tmp_path / "status").write_text(f"Mems_allowed:\tff\nMems_allowed_list:\t{memory_nodes}\n")
        monkeypatch.setattr(numa, "allowed_memory_nodes", lambda: allowed_memory_nodes(tmp_path))
        monkeypatch.setattr(numa, "default_workers", lambda: 16)
        monkeypatch.setattr(gpu, "driver", SimpleNamespace(cuDeviceGetPCIBusId=lambda length, number: returned))
        return doctor.attempt(CHECK, Machine(tmp_path, None, gpu=number))

    return run


def test_it_shows_the_nodes_and_where_a_mount_goes(check):
    placed = "the GPU is on node 1, and a mount's workers (16) run on CPUs 18-35,54-71"
    assert check(XEON, 1) == Result(Status.OK, f"{XEON_NODES}; {placed}")


def test_without_a_gpu_it_shows_the_nodes(check):
    assert check(XEON, 1, number=None) == Result(Status.OK, XEON_NODES)


def test_one_node_is_fine_even_if_the_gpu_has_none(check):
    assert check(ONE_NODE, -1) == Result(Status.OK, "node 0 has CPUs 0-63 and 64 GiB")


def test_a_hidden_tree_is_fine(monkeypatch, tmp_path):
    monkeypatch.setattr(topology, "_SYSFS", tmp_path)
    assert doctor.attempt(CHECK, Machine(tmp_path, None, gpu=0)) == Result(Status.OK, "Linux shows no NUMA nodes")


@pytest.mark.parametrize(
    ("layout", "memory_nodes", "said"),
    [(XEON_SNC, "0-5", "node 5 has no CPUs"), (EPYC_FEW_DIMMS, "0,4", "node 5 has CPUs 120-143 and no memory")],
)
def test_what_the_gpus_node_lacks_is_shown_and_is_no_warning(check, layout, memory_nodes, said):
    result = check(layout, 5, memory_nodes=memory_nodes)
    assert (result.status, said in result.detail) == (Status.OK, True)


@pytest.mark.parametrize(
    ("options", "detail", "fix"),
    [
        ({"gpu_node": -1}, "names no node", "numactl"),
        ({"gpu_node": 1, "returned": (driver.CUresult.CUDA_ERROR_NOT_SUPPORTED, None)}, "names no node", "numactl"),
        ({"gpu_node": 1, "allowed": "0-17"}, "run on CPUs 0-17; this process may use no CPU", "18-35,54-71"),
        ({"gpu_node": 1, "memory_nodes": "0"}, "may use no memory", "Add 1 to its cpuset.mems"),
    ],
)
def test_it_warns_of_what_keeps_a_mount_from_its_gpu(check, options, detail, fix):
    result = check(XEON, **options)
    assert result.status == Status.WARNING
    assert detail in result.detail
    assert fix in result.fix
