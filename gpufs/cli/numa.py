"""What `gpufs doctor` says of the machine's NUMA nodes, and of where a mount would go on them."""

import os

from gpufs.cuda.toolchain import Misfit
from gpufs.host.settings import default_workers
from gpufs.units import format_size
from rpc_server.wire.cgroups import allowed_memory_nodes
from rpc_server.wire.placement import cpus_for_workers
from rpc_server.wire.topology import Node, format_list

_NO_NODE = Misfit(
    "Linux names no node for the GPU, so a mount is not placed",
    "Turn on NUMA in the firmware or the hypervisor, or choose the GPU's node with `numactl --cpunodebind`.",
)


def describe_nodes(nodes: dict[int, Node]) -> str:
    parts = []
    for number, node in nodes.items():
        if node.cpus or node.memory_bytes:  # A Grace machine has eight empty nodes for each GPU.
            cpus = f"CPUs {format_list(node.cpus)}" if node.cpus else "no CPUs"
            memory = format_size(node.memory_bytes) if node.memory_bytes else "no memory"
            parts.append(f"node {number} has {cpus} and {memory}")
    return "; ".join(parts) or "Linux shows no NUMA nodes"


def describe_placement(gpu_node: int) -> str:
    workers = default_workers()
    cpus = cpus_for_workers(gpu_node, workers) or frozenset(os.sched_getaffinity(0))
    return f"the GPU is on node {gpu_node}, and a mount's workers ({workers}) run on CPUs {format_list(cpus)}"


def find_obstacle(nodes: dict[int, Node], gpu_node: int) -> Misfit | None:
    """Return what keeps a mount off its GPU's node, if the user could mend it."""
    if gpu_node not in nodes:
        return _NO_NODE
    node, memory_nodes = nodes[gpu_node], allowed_memory_nodes()
    if node.cpus and node.cpus.isdisjoint(os.sched_getaffinity(0)):
        fix = f"Allow some of CPUs {format_list(node.cpus)}, by `taskset`, the container's cpuset or the scheduler."
        return Misfit("this process may use no CPU of the GPU's node", fix)
    if node.memory_bytes and memory_nodes and gpu_node not in memory_nodes:
        return Misfit("this process may use no memory of the GPU's node", f"Add {gpu_node} to its cpuset.mems.")
    return None
