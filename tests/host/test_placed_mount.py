"""Placement with real threads and memory, on a tree that gives one of this machine's CPUs a node of its own."""

import contextlib
import os
import threading
import time

import pytest
from by_hand import Client
from machines import Layout, write_sysfs
from script import contents

from gpufs.cuda.gpu import Gpu
from gpufs.host import memory
from gpufs.host.memory import SharedMemory
from gpufs.sim.simulator import Simulator
from rpc_server.wire import placement
from rpc_server.wire.protocol import Geometry
from rpc_server.wire.topology import format_list

ALL = frozenset(os.sched_getaffinity(0))
NEAR = frozenset([max(ALL)])
GEOMETRY = Geometry(workers=1, slots=8, stage_bytes=128 << 10, inodes=8)

pytestmark = pytest.mark.skipif(len(ALL) < 2, reason="two nodes need two CPUs")


@pytest.fixture(autouse=True)
def two_nodes(monkeypatch, tmp_path):
    layout = Layout({0: format_list(ALL - NEAR), 1: format_list(NEAR)}, ["10 21", "21 10"])
    write_sysfs(monkeypatch, tmp_path / "sys", layout)
    monkeypatch.setattr(placement, "_SPARE_CPUS", 0)


def allocated_bytes(shared):
    return os.fstat(shared.fd).st_blocks * 512


def test_a_mount_touches_its_memory_from_the_gpus_node_and_tells_its_server(mount, monkeypatch, tmp_path):
    def keep_to(cpus):
        placement.keep_to(cpus)
        affinities.append(os.sched_getaffinity(0))

    affinities = []
    monkeypatch.setattr(memory, "keep_to", keep_to)
    for backend in (Gpu, Simulator):
        monkeypatch.setattr(backend, "numa_node", lambda self: 1)
    (tmp_path / "f").write_bytes(b"placed")
    fs = mount()
    assert contents(fs, "f") == b"placed"
    assert affinities == [NEAR, NEAR]  # For the shared memory, and for the completion records.
    assert os.sched_getaffinity(0) == ALL
    assert fs._parts.settings.geometry.gpu_node == 1


def test_every_page_is_allocated_if_memory_is_placed_and_only_then():
    with (
        contextlib.closing(SharedMemory(GEOMETRY, NEAR)) as placed,
        contextlib.closing(SharedMemory(GEOMETRY)) as plain,
    ):
        assert allocated_bytes(placed) >= GEOMETRY.pinned_bytes > allocated_bytes(plain)
        assert placed.bytes[:] == plain.bytes[:]


def test_memory_is_made_even_if_no_thread_can_place_it(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    with contextlib.closing(SharedMemory(GEOMETRY, NEAR)) as shared:
        assert len(shared.bytes) == GEOMETRY.pinned_bytes


@pytest.mark.parametrize(("node", "workers", "cpus"), [(1, 1, NEAR), (1, 2, ALL), (-1, 1, ALL), (1 << 40, 1, ALL)])
def test_only_the_workers_and_the_waker_are_confined_and_only_with_room(tmp_path, node, workers, cpus):
    with contextlib.closing(Client(tmp_path, workers=workers, gpu_node=node)) as client:
        client.start()
        session = client.server._session
        expected = [("gpufs-metadata", ALL), ("gpufs-waker", cpus), *[("gpufs-worker", cpus)] * workers]

        def affinities():
            return [(thread.name, os.sched_getaffinity(thread.native_id)) for thread in session._threads]

        deadline = time.monotonic() + 20
        while (session.is_working or affinities() != expected) and time.monotonic() < deadline:
            time.sleep(0.005)
        assert affinities() == expected
    assert not placement._claims


@pytest.mark.parametrize("node", ["../0", 1.0, None, [1]])
def test_a_node_that_is_no_number_is_refused(node):
    with pytest.raises(ValueError, match="gpu_node must be a whole number"):
        Geometry(1, 8, 4096, 8, gpu_node=node)
