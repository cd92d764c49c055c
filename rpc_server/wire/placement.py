"""Choosing the CPUs near a GPU, for a mount's workers and for the thread that first touches its memory.

A choice starts from the GPU's NUMA node, and takes in the next nearest nodes until there is room. It is always a part
of the calling thread's affinity, which Linux keeps within the cgroup's cpuset. `ANYWHERE` means that nothing is to be
changed, as on a machine with one node.
"""

import contextlib
import os
import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rpc_server.wire.topology import NO_NODE, count_cores, nodes_of_gpus, read_nodes

Cpus = frozenset[int]

ANYWHERE: Cpus = frozenset()

_SPARE_CPUS = 2  # For the waker, and for the user's thread, which may be on the same node.


class Claim(NamedTuple):
    """The CPUs that a mount's workers keep to."""

    cpus: Cpus
    workers: int


class _Neighbourhood(NamedTuple):
    """The nodes within some distance of a GPU's."""

    nodes: frozenset[int]
    cpus: Cpus
    allowed: Cpus  # Those of its CPUs that the calling thread may use.


_claims: list[Claim] = []  # Those of this process, which has several if it is a shared server.
_claims_lock = threading.Lock()


def _neighbourhoods(gpu_node: int) -> Iterator[_Neighbourhood]:
    """Yield ever wider neighbourhoods of a node, as long as they leave out some CPU that the thread may use."""
    if gpu_node == NO_NODE or gpu_node not in (nodes := read_nodes()):
        return
    allowed = frozenset(os.sched_getaffinity(0))
    distances = nodes[gpu_node].distances | {gpu_node: 0}  # Some firmware gives every pair the same distance.
    for reach in sorted(set(distances.values()))[:-1]:  # The last would be the whole machine.
        near = frozenset(number for number, distance in distances.items() if distance <= reach)
        cpus = frozenset(cpu for number in near for cpu in nodes[number].cpus)
        if allowed <= cpus:
            return
        yield _Neighbourhood(near, cpus, cpus & allowed)


def cpus_for_memory(gpu_node: int) -> Cpus:
    """Choose the usable CPUs that are nearest to a GPU, however few they are."""
    return next((near.allowed for near in _neighbourhoods(gpu_node) if near.allowed), ANYWHERE)


def cpus_for_workers(gpu_node: int, workers: int, claims: Sequence[Claim] = ()) -> Cpus:
    """Choose the nearest CPUs that give each worker a core, beside the workers of other mounts.

    The mounts of other processes cannot be seen, so the nodes must also have CPUs for as many workers for each GPU.
    """
    for near in _neighbourhoods(gpu_node):
        together = workers + sum(claim.workers for claim in claims if claim.cpus & near.allowed)
        gpus = sum(node in near.nodes for node in nodes_of_gpus())
        fits = len(near.allowed) >= together + _SPARE_CPUS and count_cores(near.allowed) >= together
        if fits and len(near.cpus) >= gpus * (workers + _SPARE_CPUS):
            return near.allowed
    return ANYWHERE


@contextlib.contextmanager
def claimed_cpus(gpu_node: int, workers: int) -> Iterator[Cpus]:
    """Choose CPUs for a mount's workers, and have this process's later choices count them until the block ends."""
    with _claims_lock:
        _claims.append(claim := Claim(cpus_for_workers(gpu_node, workers, _claims), workers))
    try:
        yield claim.cpus
    finally:
        with _claims_lock:
            _claims.remove(claim)


def keep_to(cpus: Cpus) -> None:
    """Confine the calling thread, and those that it starts, to these CPUs, unless it has lost the use of any."""
    with contextlib.suppress(OSError):  # A sandbox may forbid the call.
        if cpus and cpus <= os.sched_getaffinity(0):
            os.sched_setaffinity(0, cpus)
