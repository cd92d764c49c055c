"""With `direct_io`, reads bypass the host's page cache."""

import errno
import os
import random
import tempfile
from pathlib import Path

import numpy as np
import pytest
from by_hand import Client
from disk import cached_pages, check_requests, check_scattered, make_cold_file
from stores import hooked_store
from support import make_file

from rpc_server.data import direct_io, uring
from rpc_server.data.worker_state import Worker
from rpc_server.wire.linux import sealed_memory

SIZE = (2 << 20) + 777


@pytest.fixture
def data(tmp_path):
    data = make_cold_file(tmp_path / "f", SIZE)
    try:
        os.close(os.open(tmp_path / "f", os.O_RDONLY | os.O_DIRECT))
    except OSError:
        pytest.skip("the temporary folder refuses O_DIRECT")
    return data


def test_reads_at_any_alignment_leave_nothing_in_the_hosts_cache(connect, tmp_path, data, queued):
    before = cached_pages(tmp_path / "f")
    client = connect(direct_io=True, slots=32)
    inode = client.open(b"f")
    for seed in range(3):
        check_scattered(client, inode, data, seed)
    edges = [0, 1, 4095, 4096, SIZE & -4096, SIZE - 1, SIZE, SIZE + 1, 1 << 40]
    for length in (1, 4095, 4096, 4097, (128 << 10) - 1, 128 << 10):
        check_requests(client, [[(inode, offset, length)] for offset in edges], data)
    totals = client.call("totals")
    assert totals["direct_reads"] == totals[queued] > totals["bounced_reads"] > 0
    assert totals["queued_redone"] == totals["mapped_reads"] == 0
    assert not (cached_pages(tmp_path / "f") & ~before).any()


def test_only_unaligned_reads_are_bounced(connect, data, queued):
    client = connect(direct_io=True)
    inode = client.open(b"f")
    check_requests(client, [[(inode, 8192 * row, 4096) for row in range(32)]], data)
    assert (client.total("direct_reads"), client.total("bounced_reads")) == (32, 0)
    check_requests(client, [[(inode, 0, 100), (inode, 8192, 4096)]], data)  # The second, by its place in staging.
    assert (client.total("direct_reads"), client.total("bounced_reads")) == (34, 2)


def test_the_largest_pages_are_read(connect, data, queued):
    client = connect(direct_io=True, stage_bytes=2 << 20, slots=20)
    inode = client.open(b"f")
    check_requests(client, [[(inode, 273 * index, 2 << 20)] for index in range(20)], data)
    assert client.total("direct_reads") == 20


def test_reads_see_the_writes_before_them(connect, tmp_path, data, queued):
    client, rng, model = connect(direct_io=True), random.Random(0), bytearray(data)
    inode = client.open(b"f", os.O_RDWR)
    with open(tmp_path / "f", "r+b", buffering=0) as other:
        for round in range(40):
            offset, new = rng.choice([rng.randrange(SIZE), len(model)]), rng.randbytes(rng.choice([1, 700, 9000]))
            written = client.write(inode, offset, new) if round % 2 else os.pwrite(other.fileno(), new, offset)
            assert written == len(new)
            model[offset : offset + len(new)] = new
            check_requests(client, [[(inode, max(0, offset - 5000), 20000)]], model)
    assert client.total("direct_reads") == 40
    assert (tmp_path / "f").read_bytes() == model


def test_a_file_in_memory_is_read_as_usual(connect):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        data = make_file(Path(folder) / "f", SIZE)
        client = connect(folder, direct_io=True)
        check_scattered(client, client.open(b"f"), data)
    assert client.total("direct_reads") == 0


def test_a_file_system_that_refuses_to_open_directly_is_read_as_usual(connect, tmp_path, monkeypatch):
    data, real_open = make_file(tmp_path / "f", SIZE), os.open

    def refuse(path, flags, *arguments, **options):
        if flags & os.O_DIRECT:
            raise OSError(errno.EINVAL, "no direct I/O")
        return real_open(path, flags, *arguments, **options)

    monkeypatch.setattr(os, "open", refuse)
    client = connect(direct_io=True)
    check_scattered(client, client.open(b"f"), data)
    assert client.total("direct_reads") == 0


def test_a_file_that_refuses_to_be_read_directly_is_not_asked_again(connect, tmp_path, monkeypatch, queued):
    data = make_file(tmp_path / "f", SIZE)
    monkeypatch.setattr(direct_io, "reopen", lambda fd: os.open("/proc/self/ns/mnt", os.O_RDONLY))  # Reads give EINVAL.
    client = connect(direct_io=True)
    inode = client.open(b"f")
    for offset in range(5):
        check_requests(client, [[(inode, offset, 100)]], data)
    assert (client.total("queued_redone"), client.total("direct_reads")) == (1, 0)


def test_a_store_with_hooks_still_sees_every_read(connect, data):
    offsets = []
    client = connect(direct_io=True, store=hooked_store(on_read=lambda offset, size: offsets.append(offset) or size))
    check_requests(client, [[(client.open(b"f"), 4096, 4096)]], data)
    assert offsets == [4096]


def test_a_ring_keeps_the_staging_lock_after_its_descriptor_is_closed(with_uring, monkeypatch):
    monkeypatch.setattr(direct_io, "_LOCK_TIMEOUT_S", 0)
    worker = np.zeros(Worker.BYTES // 8, np.int64)
    worker[Worker.WAKE_FD // 8] = wake_fd = os.eventfd(0)
    memory_fd = sealed_memory(0)
    dead, successor = direct_io.StagingLock(memory_fd), direct_io.StagingLock(memory_fd)
    dead.acquire()
    with uring.opened(worker.ctypes.data, 1, dead.fd):
        os.close(dead.fd)
        with pytest.raises(TimeoutError, match="last server"):
            successor.acquire()
    monkeypatch.undo()
    successor.acquire()
    successor.close()
    os.close(memory_fd)
    os.close(wake_fd)


def test_a_server_starts_only_once_it_has_the_staging_lock(tmp_path, monkeypatch):
    monkeypatch.setattr(direct_io, "_LOCK_TIMEOUT_S", 0)
    client = Client(tmp_path, direct_io=True)
    predecessor = direct_io.StagingLock(client.shared.fd)
    predecessor.acquire()
    with pytest.raises(TimeoutError, match="last server"):
        client.start()
    predecessor.close()
    client.start()
    client.close()


def test_a_server_killed_amid_reads_is_replaced(connect, data, queued):
    client = connect(direct_io=True, process=True, slots=64)
    inode = client.open(b"f")
    for index in range(64):
        client.send([(inode, 4096 * index, 128 << 10)], index)
    client.replace_server()
    client.start(held=[inode])
    check_scattered(client, inode, data)
