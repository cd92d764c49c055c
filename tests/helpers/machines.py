"""Sysfs trees of machines with several NUMA nodes.

They are reconstructed, not recorded. The nodes' CPUs and distances follow listings of `numactl --hardware` that owners
of such machines have published, except where a comment says otherwise. Memory sizes, the pairing of hardware threads
and the GPUs' places are made up.
"""

import os
from typing import NamedTuple

from rpc_server.wire import topology
from rpc_server.wire.topology import parse_list


class Layout(NamedTuple):
    cpus: dict[int, str]  # By node.
    distances: list[str]
    cores: int = 0  # If there are two threads to a core, the distance between their numbers.
    without_memory: tuple[int, ...] = ()


def by_socket(nodes_a_socket, near, far):
    """The distances of two sockets that are cut into nodes."""
    nodes = range(2 * nodes_a_socket)
    return [
        " ".join(str(10 if a == b else near if a // nodes_a_socket == b // nodes_a_socket else far) for b in nodes)
        for a in nodes
    ]


def in_runs(nodes, cores, threads=1):
    """The CPUs of nodes that each have so many cores, numbered in a run for each hardware thread."""
    starts = {node: [(thread * nodes + node) * cores for thread in range(threads)] for node in range(nodes)}
    return {node: ",".join(f"{start}-{start + cores - 1}" for start in starts[node]) for node in starts}


ONE_NODE = Layout({0: "0-63"}, ["10"])
XEON = Layout({0: "0-17,36-53", 1: "18-35,54-71"}, ["10 21", "21 10"], 36)  # An EC2 c5n.18xlarge.
EPYC_NPS4 = Layout(in_runs(8, 8, 2), by_socket(4, 12, 32), 64)  # Four nodes to a socket.
EPYC_FEW_DIMMS = Layout(in_runs(8, 24), by_socket(4, 12, 32), without_memory=(1, 2, 3, 5, 6, 7))
# Sub-NUMA clusters, and two nodes of persistent memory. The distances are of an emulated machine; the CPUs are made up.
XEON_SNC = Layout(
    in_runs(4, 12, 2) | {4: "", 5: ""},
    [
        "10 11 21 21 17 28",
        "11 10 21 21 28 28",
        "21 21 10 11 28 17",
        "21 21 11 10 28 28",
        "17 28 28 28 10 28",
        "28 28 17 28 28 10",
    ],
    48,
)
# A POWER9, for its gaps in the nodes' numbers. The last two are GPUs' memory, of which the listing has four.
SPARSE = Layout(
    {0: "0-63", 8: "64-127", 254: "", 255: ""}, ["10 40 80 80", "40 10 80 80", "80 80 10 80", "80 80 80 10"]
)


def write_sysfs(monkeypatch, root, layout, gpu_nodes=()):
    """Put a machine's tree in the place of /sys. Its GPUs are on the PCI buses from 0x3b on."""

    def write(path, text):
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(f"{text}\n")

    write("devices/system/node/online", ",".join(map(str, layout.cpus)))
    for (node, cpus), distances in zip(layout.cpus.items(), layout.distances, strict=True):
        total = 0 if node in layout.without_memory else 64 << 20
        write(f"devices/system/node/node{node}/cpulist", cpus)
        write(f"devices/system/node/node{node}/distance", distances)
        write(f"devices/system/node/node{node}/meminfo", f"Node {node} MemTotal: {total:>14} kB")
    for cpu in range(2 * layout.cores):
        core = cpu % layout.cores
        write(f"devices/system/cpu/cpu{cpu}/topology/thread_siblings_list", f"{core},{core + layout.cores}")
    write("bus/pci/drivers/nvidia/bind", "")
    for bus, node in enumerate(gpu_nodes, 0x3B):
        write(f"bus/pci/devices/0000:{bus:x}:00.0/numa_node", node)
        (root / f"bus/pci/drivers/nvidia/0000:{bus:x}:00.0").symlink_to(f"../../devices/0000:{bus:x}:00.0")
    monkeypatch.setattr(topology, "_SYSFS", root)


def pretend(monkeypatch, root, layout, gpu_nodes=(), allowed=None):
    """Give this process a machine's tree, and an affinity on it: by default all its CPUs."""
    write_sysfs(monkeypatch, root, layout, gpu_nodes)
    cpus = parse_list(allowed or ",".join(layout.cpus.values()))
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(cpus))
