"""The choice of CPUs near a GPU, on the reconstructed machines of `machines`."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from machines import EPYC_FEW_DIMMS, EPYC_NPS4, ONE_NODE, SPARSE, XEON, XEON_SNC, pretend

from rpc_server.wire.placement import ANYWHERE, claimed_cpus, cpus_for_memory, cpus_for_workers, keep_to
from rpc_server.wire.topology import NO_NODE, format_list, node_of_device, read_nodes

NODE_0, NODE_1 = XEON.cpus.values()

# A machine, its GPUs' nodes with the mount's first, the affinity and the workers. Then the CPUs for memory and workers.
CASES = {
    "first socket": (XEON, [0], None, 16, NODE_0, NODE_0),
    "second socket": (XEON, [1, 0], None, 16, NODE_1, NODE_1),
    "one node": (ONE_NODE, [0], None, 16, "", ""),
    "node -1": (XEON, [-1], None, 16, "", ""),
    "no such node": (XEON, [1 << 62], None, 16, "", ""),
    "affinity excludes the node": (XEON, [1], NODE_0, 4, "", ""),
    "affinity is within the node": (XEON, [1], "18-30", 4, "", ""),
    "affinity leaves a few CPUs": (XEON, [1], "0-20", 16, "18-20", ""),
    "affinity leaves none to spare": (XEON, [1], "0-22", 4, "18-22", ""),
    "affinity leaves just enough": (XEON, [1], "0-23", 4, "18-23", "18-23"),
    "too few cores": (XEON, [1], None, 19, NODE_1, ""),
    "two GPUs fit a node": (XEON, [0, 0, 1, 1], None, 16, NODE_0, NODE_0),
    "four GPUs do not": (XEON, [0, 0, 0, 0], None, 16, NODE_0, ""),
    "a cluster has room": (XEON_SNC, [3], None, 8, "36-47,84-95", "36-47,84-95"),
    "a cluster widens to its socket": (XEON_SNC, [3], None, 16, "36-47,84-95", "24-47,72-95"),
    "a quarter widens to its socket": (EPYC_NPS4, [5], None, 16, "40-47,104-111", "32-63,96-127"),
    "affinity leaves a neighbour": (EPYC_NPS4, [5], "0-39", 4, "32-39", "32-39"),
    "no CPUs": (XEON_SNC, [5], None, 8, "24-35,72-83", "24-35,72-83"),
    "no memory": (EPYC_FEW_DIMMS, [5], None, 16, "120-143", "120-143"),
    "gaps in the numbers": (SPARSE, [8], None, 16, "64-127", "64-127"),
    "no CPUs, and all are as far": (SPARSE, [255], None, 16, "", ""),
    "equal distances": (XEON._replace(distances=["10 10"] * 2), [1], None, 16, NODE_1, NODE_1),
}


@pytest.fixture
def on(monkeypatch, tmp_path):
    return partial(pretend, monkeypatch, tmp_path)


@pytest.mark.parametrize("case", CASES)
def test_the_nearest_cpus_with_room_are_chosen(on, case):
    layout, gpu_nodes, allowed, workers, for_memory, for_workers = CASES[case]
    on(layout, gpu_nodes, allowed)
    node = node_of_device("0000:3B:00.0")
    assert node == gpu_nodes[0]
    assert format_list(cpus_for_memory(node)) == for_memory
    assert format_list(cpus_for_workers(node, workers)) == for_workers


def test_the_mounts_of_one_server_make_room_for_each_other(on):
    on(XEON_SNC)
    with claimed_cpus(0, 12) as first, claimed_cpus(0, 12) as second, claimed_cpus(0, 12) as third:
        assert [*map(format_list, (first, second, third))] == ["0-11,48-59", "0-23,48-71", ""]
        with claimed_cpus(2, 12) as elsewhere:
            assert format_list(elsewhere) == "24-35,72-83"
    with claimed_cpus(0, 12) as later:
        assert later == first


@pytest.mark.parametrize("name", ["online", "node1/cpulist", "node1/distance"])
@pytest.mark.parametrize("text", [None, b"10 x", b"\xff"])
def test_a_hidden_or_garbled_tree_places_nothing(on, tmp_path, name, text):
    on(XEON)
    path = tmp_path / "devices/system/node" / name
    path.write_bytes(text) if text else path.unlink()
    assert (read_nodes(), cpus_for_memory(0), cpus_for_workers(0, 4)) == ({}, ANYWHERE, ANYWHERE)


def test_a_device_is_found_by_any_spelling_of_its_address(on):
    on(XEON, [1])
    assert {node_of_device(address) for address in ("0000:3b:00.0", "00000000:3B:00.0")} == {1}
    assert {node_of_device(address) for address in ("0001:3b:00.0", "", "GPU 0")} == {NO_NODE}


def test_a_thread_is_left_as_it_is_if_its_cpus_are_gone_or_the_call_is_forbidden(monkeypatch):
    def affinity_after(cpus):
        with ThreadPoolExecutor(1, initializer=keep_to, initargs=[frozenset(cpus)]) as pool:
            return pool.submit(os.sched_getaffinity, 0).result()

    def forbidden(pid, cpus):
        raise PermissionError

    usual = os.sched_getaffinity(0)
    assert affinity_after({min(usual)}) == {min(usual)}
    assert affinity_after(ANYWHERE) == affinity_after({min(usual), max(usual) + 1}) == usual
    monkeypatch.setattr(os, "sched_setaffinity", forbidden)
    assert affinity_after({min(usual)}) == usual
