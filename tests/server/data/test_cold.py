"""Reads that wait for the disk are queued, and the worker goes on."""

import errno
import os
import threading
import time

import pytest
from by_hand import expected
from disk import check_requests, check_scattered, evict, make_cold_file
from support import make_file, wait_until
from truncating import read_amid_truncations

from rpc_server.data import direct_io, jobs, uring
from rpc_server.data.worker_state import Handle, Known, Uring, Worker
from rpc_server.wire.native import word_at
from rpc_server.wire.protocol import METADATA_SLOTS, Op

SIZE = (8 << 20) + 77


def read_cold_until(client, total, least, inode, path, data):
    """A quick disk can answer even an RWF_NOWAIT read, so one round may not do."""
    for seed in range(200):
        evict(path)
        check_scattered(client, inode, data, seed)
        if client.total(total) >= least:
            return
    pytest.fail(f"too few {total}: {client.call('totals')}")


def send_cold(client, inode, path, offset, length):
    """While no job may run, send a request in the first slot whose read is queued, and return its extents."""
    for _ in range(200):
        evict(path)
        client.send([(inode, offset, length)])
        wait_until(lambda: client.worker[Worker.JOBS // 8] or client.is_done(METADATA_SLOTS))
        if not client.is_done(METADATA_SLOTS):
            return [(inode, offset, length)]
    pytest.fail("no read was cold")


@pytest.mark.parametrize("process", [False, True])
def test_cold_rows_are_the_files_bytes(connect, tmp_path, queued, process):
    data = make_cold_file(tmp_path / "f", SIZE)
    client = connect(slots=64, process=process)
    read_cold_until(client, queued, 1000, client.open(b"f"), tmp_path / "f", data)
    totals = client.call("totals")
    assert totals["uring_reads"] + totals["thread_reads"] == totals[queued]
    assert totals["queued_redone"] == 0


def test_cold_streams_and_the_end_of_the_file_are_read(connect, tmp_path, queued):
    data = make_cold_file(tmp_path / "f", SIZE)
    client = connect(slots=66)
    inode = client.open(b"f")
    requests = [[(inode, (32 * index + page) * 4096, 4096) for page in range(32)] for index in range(66)]
    check_requests(client, requests[::-1], data)
    totals = client.call("totals")
    assert totals[queued] > 0
    assert totals[queued] + totals["pread_reads"] == len(requests)


def test_one_request_may_mix_files_and_errors(connect, tmp_path, queued):
    cold, warm = make_cold_file(tmp_path / "cold", SIZE), make_file(tmp_path / "warm", 5000, 1)
    client = connect(direct_io=True)
    first, second = client.open(b"cold"), client.open(b"warm")
    extents = [(first, 1 << 20, 9), (7, 0, 5), (second, 4990, 20), (first, -1, 3), (first, 5 << 20, 700)]
    rows = [bytes(cold[1 << 20 :][:9]), -errno.EBADF, bytes(warm[4990:]), -errno.EINVAL, bytes(cold[5 << 20 :][:700])]
    assert client.read(extents) == rows
    assert client.total(queued) == 3


def test_requests_wait_their_turn_for_a_full_queue(connect, tmp_path, queued, monkeypatch):
    monkeypatch.setattr(jobs, "JOBS_A_WORKER", 2)
    data = make_cold_file(tmp_path / "f", SIZE)
    client = connect(slots=32)
    read_cold_until(client, queued, 300, client.open(b"f"), tmp_path / "f", data)


def test_threads_take_over_where_io_uring_is_forbidden(connect, tmp_path, monkeypatch):
    monkeypatch.setattr(uring, "_SETUP", -1)
    data = make_cold_file(tmp_path / "f", SIZE)
    client = connect()
    read_cold_until(client, "thread_reads", 50, client.open(b"f"), tmp_path / "f", data)


def test_a_worker_with_neither_io_uring_nor_threads_says_so_and_reads(connect, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(uring, "_SETUP", -1)
    monkeypatch.setattr(jobs, "THREADS", 0)
    data = make_cold_file(tmp_path / "f", SIZE)
    client = connect(direct_io=True)
    check_scattered(client, client.open(b"f"), data)
    assert "pread alone" in caplog.text


def test_reads_that_io_uring_will_not_take_are_done_by_pread(connect, tmp_path, with_uring):
    data = make_cold_file(tmp_path / "f", SIZE)
    client = connect(slots=32)
    wait_until(lambda: client.worker[Worker.RUNNER // 8])
    client.worker[(Worker.URING + Uring.FD) // 8] = -1
    read_cold_until(client, "queued_redone", 200, client.open(b"f"), tmp_path / "f", data)
    assert client.total("uring_reads") == 0


def test_cold_reads_are_queued_where_the_file_system_will_not_say_what_is_cold(connect, tmp_path, queued):
    data = make_cold_file(tmp_path / "f", SIZE)
    client = connect()
    inode = client.open(b"f")
    client.read([(inode, 0, 1)])
    client.worker[(Worker.KNOWN + inode * Known.BYTES + Known.WAITS) // 8] = 1
    read_cold_until(client, queued, 100, inode, tmp_path / "f", data)
    (tmp_path / "f").read_bytes()
    for seed in range(10):
        check_scattered(client, inode, data, seed)
    before = client.total("pread_reads") + client.total("mapped_reads")
    check_scattered(client, inode, data)
    assert client.total("pread_reads") + client.total("mapped_reads") > before


def test_a_warm_read_passes_one_that_waits(connect, tmp_path, jobs_may_run):
    cold, warm = make_cold_file(tmp_path / "cold", SIZE), make_file(tmp_path / "warm", 100, 1)
    client = connect()
    waiting = send_cold(client, client.open(b"cold"), tmp_path / "cold", 1 << 20, 100_000)
    passing = [(client.open(b"warm"), 0, 100)]
    assert client.read(passing, 1) == [bytes(warm)]
    wait_until(lambda: client.worker[Worker.PARKED // 8])
    assert not client.is_done(METADATA_SLOTS)
    jobs_may_run.set()
    assert client.receive(waiting) == expected(cold, waiting)


@pytest.mark.parametrize("direct_io", [False, True])
@pytest.mark.parametrize("size", [0, (1 << 20) + 10, SIZE - 1])
def test_a_read_that_a_truncation_overtakes_is_done_again(connect, tmp_path, jobs_may_run, direct_io, size):
    data = make_cold_file(tmp_path / "f", SIZE)
    client = connect(direct_io=direct_io)
    extents = send_cold(client, client.open(b"f"), tmp_path / "f", 1 << 20, 100_000)
    os.truncate(tmp_path / "f", size)
    jobs_may_run.set()
    assert client.receive(extents) == expected(data[:size], extents)
    assert client.total("queued_redone") == 1


def test_a_read_is_done_again_even_if_the_file_has_grown_back(connect, tmp_path, jobs_may_run):
    data = make_cold_file(tmp_path / "f", SIZE)
    made_ns = (tmp_path / "f").stat().st_ctime_ns
    client = connect()
    extents = send_cold(client, client.open(b"f"), tmp_path / "f", 1 << 20, 100_000)
    while (tmp_path / "f").stat().st_ctime_ns == made_ns:
        data.tofile(tmp_path / "f")
    jobs_may_run.set()
    assert client.receive(extents) == expected(data, extents)
    assert client.total("queued_redone") == 1


@pytest.mark.parametrize("direct_io", [False, True])
def test_rows_are_short_or_right_while_another_process_truncates_the_file(connect, tmp_path, queued, direct_io):
    data = bytes(make_cold_file(tmp_path / "f", 256 << 10) | 1)
    (tmp_path / "f").write_bytes(data)
    client = connect(process=True, direct_io=direct_io)
    inode = client.open(b"f")
    read_amid_truncations(
        client,
        inode,
        tmp_path / "f",
        data,
        lambda totals: totals["queued_redone"] >= 20 and totals[queued] >= 2000,
        cold=True,
    )


def test_a_close_waits_for_the_files_reads(connect, tmp_path, jobs_may_run):
    data = make_cold_file(tmp_path / "f", SIZE)
    client = connect()
    inode = client.open(b"f")
    extents = send_cold(client, inode, tmp_path / "f", 1 << 20, 100_000)
    client.submit(0, Op.CLOSE, 0, inode, 1)
    wait_until(lambda: word_at(int(client.worker[Worker.HANDLES // 8]) + inode * Handle.BYTES).value == -errno.EBADF)
    time.sleep(0.05)
    assert not client.is_done(0)
    jobs_may_run.set()
    assert client.receive(extents) == expected(data, extents)
    client.wait(0)


def test_a_halt_waits_for_a_threads_read(connect, tmp_path, jobs_may_run):
    data = make_cold_file(tmp_path / "f", SIZE)
    client = connect()
    extents = send_cold(client, client.open(b"f"), tmp_path / "f", 1 << 20, 100_000)
    assert not client.call("halt", 0.1)
    jobs_may_run.set()
    assert client.call("halt", 20)
    assert client.is_done(METADATA_SLOTS)
    assert client.receive(extents) == expected(data, extents)


def test_a_halt_waits_for_a_read_in_io_uring(connect, tmp_path, with_uring, monkeypatch):
    (tmp_path / "f").write_bytes(bytes(4096))
    slow_disk, feed = os.pipe()
    monkeypatch.setattr(direct_io, "reopen", lambda fd: slow_disk)
    client = connect(direct_io=True)
    extents = [(client.open(b"f"), 0, 4096)]
    with open(feed, "wb") as disk:
        client.send(extents)
        wait_until(lambda: client.worker[Worker.JOBS // 8])
        assert not client.call("halt", 0.1)
        disk.write(b"x" * 4096)
    assert client.call("halt", 20)
    assert client.is_done(METADATA_SLOTS)
    assert client.receive(extents) == [b"x" * 4096]


def test_a_restart_leaves_no_thread_or_descriptor_behind(connect, tmp_path, queued):
    data = make_cold_file(tmp_path / "f", SIZE)
    client = connect(direct_io=True)
    inode, left = client.open(b"f"), set()
    for ticket in (5, 1 << 40, 0):
        check_scattered(client, inode, data)
        client.release(inode)
        wait_until(lambda: client.worker[Worker.PARKED // 8])
        assert client.call("halt", 20)
        left.add((threading.active_count(), len(os.listdir("/proc/self/fd"))))
        client.start(ticket)
        inode = client.open(b"f")
    assert len(left) == 1
