"""Any worker serves any read, and workers poll only while they are needed."""

import contextlib
import os
import platform
import random
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from by_hand import Client
from stores import hooked_store
from support import effort, make_file, wait_until

from rpc_server.data.pacing import SLICE_NS
from rpc_server.data.worker_state import Worker
from rpc_server.wire.linux import ask_for_slice
from rpc_server.wire.protocol import MAX_SLOTS, METADATA_SLOTS, SEQUENCE_MASK, Op

SIZE = 1 << 16
STUCK_AT = SIZE - 1  # A transfer at this offset waits for its `Gate`.


class Gate:
    """A store's hook. It notes the thread of each transfer."""

    def __init__(self):
        self.reached, self.opened, self.threads = threading.Event(), threading.Event(), []

    def __call__(self, offset, length):
        self.threads.append(threading.get_ident())
        if offset == STUCK_AT:
            self.reached.set()
            self.opened.wait(60)
        return length


@pytest.fixture
def gate(connect):
    gate = Gate()
    yield gate
    gate.opened.set()


def column(client, field):
    return client.workers[:, field // 8].tolist()


def wait_until_parked(client):
    wait_until(lambda: all(column(client, Worker.PARKED)))


def send_write(client, inode, offset, data, index):
    client.shared.bytes[client.staging(index) : client.staging(index) + len(data)] = data
    client.send([(inode, offset, len(data))], index, Op.WRITE)


def test_reads_on_every_ring_are_answered_while_all_workers_but_one_are_stuck(connect, tmp_path, gate):
    data = make_file(tmp_path / "f", SIZE)
    client = connect(store=hooked_store(on_read=gate), workers=3)
    inode = client.open(b"f")
    for index in (1, 2):
        client.send([(inode, STUCK_AT, 1)], index)
    wait_until(lambda: len(gate.threads) == 2)
    for ring in (1, 2, 3):
        wait_until(lambda: any(column(client, Worker.PARKED)))
        client.send([(inode, ring, 9)], ring=ring)
        assert client.receive([(inode, ring, 9)]) == [bytes(data[ring:][:9])]
    gate.opened.set()
    assert [client.receive([(inode, STUCK_AT, 1)], index) for index in (1, 2)] == [[bytes(data[-1:])]] * 2


def test_a_rings_writes_keep_to_its_worker_and_reads_pass_them(connect, tmp_path, gate):
    data = bytes(make_file(tmp_path / "f", SIZE))
    client = connect(store=hooked_store(on_write=gate), workers=3)
    inode = client.open(b"f", os.O_RDWR)
    send_write(client, inode, STUCK_AT, b"!", 1)
    assert gate.reached.wait(20)
    for index in (2, 3, 4):
        send_write(client, inode, index, b"%d" % index, index)
    assert client.read([(inode, 0, 9)]) == [data[:9]]
    gate.opened.set()
    assert [client.counts([(inode, 0, 1)], index) for index in (1, 2, 3, 4)] == [[1]] * 4
    assert (tmp_path / "f").read_bytes() == data[:2] + b"234" + data[5:-1] + b"!"
    assert len(set(gate.threads)) == 1


def test_a_recovery_forgets_the_writes_that_were_passed_on(connect, tmp_path, gate):
    data = bytes(make_file(tmp_path / "f", SIZE))
    client = connect(store=hooked_store(on_write=gate), workers=2)
    inode = client.open(b"f", os.O_RDWR)
    send_write(client, inode, STUCK_AT, b"!", 1)
    assert gate.reached.wait(20)
    passed = column(client, Worker.PASSED_TAIL)[0]
    send_write(client, inode, 0, b"abandoned", 2)
    wait_until(lambda: column(client, Worker.PASSED_TAIL)[0] > passed)
    assert not client.call("halt", 0)
    gate.opened.set()
    assert client.call("halt", 20)
    client.start(held=[inode])
    assert client.write(inode, 100, b"new") == 3
    assert (tmp_path / "f").read_bytes() == data[:100] + b"new" + data[103:-1] + b"!"


def test_a_faulty_client_cannot_overrun_the_queue_of_passed_writes(connect, tmp_path, gate):
    make_file(tmp_path / "f", SIZE)
    client = connect(store=hooked_store(on_write=gate), workers=2)
    inode = client.open(b"f", os.O_RDWR)
    send_write(client, inode, STUCK_AT, b"!", 1)
    assert gate.reached.wait(20)
    send_write(client, inode, 0, b"x", 2)
    for _ in range(3):
        client.post(1, *[METADATA_SLOTS + 2] * (MAX_SLOTS // 2))
        client.read([(inode, 0, 1)])
    gate.opened.set()
    wait_until(lambda: len(gate.threads) > MAX_SLOTS)
    wait_until_parked(client)
    assert len(gate.threads) == 1 + MAX_SLOTS
    assert column(client, Worker.PASSED_HEAD) == column(client, Worker.PASSED_TAIL)
    assert client.write(inode, 0, b"y") == 1


def test_a_busy_worker_leaves_no_ring_behind(tmp_path, gate):
    make_file(tmp_path / "f", SIZE)
    offsets, count = [], 200
    store = hooked_store(on_read=lambda offset, length: offsets.append(offset) or gate(offset, length))
    with contextlib.closing(Client(tmp_path, store, workers=2, slots=count + 3, stage_bytes=64)) as client:
        client.start()
        inode = client.open(b"f")
        for index in (count + 1, count + 2):
            client.send([(inode, STUCK_AT, 1)], index)
        wait_until(lambda: len(offsets) == 2)
        client.workers[1, Worker.STOP // 8] = 1
        for index in range(count):
            client.send([(inode, 0, 1)], index)
        client.send([(inode, 7, 1)], count, ring=2)
        gate.opened.set()
        client.wait(METADATA_SLOTS + count)
    assert offsets.index(7) < count // 2


@pytest.mark.parametrize("ticket", [0, SEQUENCE_MASK - 100])
def test_each_request_is_answered_once_however_workers_race_for_it(connect, tmp_path, ticket):
    data, rng, slots = make_file(tmp_path / "f", SIZE), random.Random(ticket), MAX_SLOTS - METADATA_SLOTS
    client = connect(ticket=ticket, workers=4, slots=slots, stage_bytes=64)
    inode, rounds = client.open(b"f"), effort(50, 1000)
    for index in range(slots):
        client.send([(inode, index, 9)], index)
    for _ in range(rounds):
        wait_until(lambda: all(map(client.is_done, range(METADATA_SLOTS, MAX_SLOTS))))
        client.post(rng.randint(1, 4), *range(METADATA_SLOTS, MAX_SLOTS))
    for index in range(slots):
        assert client.receive([(inode, index, 9)], index) == [bytes(data[index:][:9])]
    wait_until_parked(client)
    assert sum(column(client, Worker.TAKEN)) == (1 + rounds) * slots


def test_a_request_on_any_ring_ends_the_parking_and_all_park_again(connect, tmp_path):
    data = make_file(tmp_path / "f", SIZE)
    client = connect(workers=4)
    inode = client.open(b"f")
    wait_until(lambda: all(column(client, Worker.RUNNER)))
    for ring in (1, 2, 3, 4):
        wait_until_parked(client)
        client.send([(inode, ring, 9)], ring=ring)
        assert client.receive([(inode, ring, 9)]) == [bytes(data[ring:][:9])]
    wait_until_parked(client)
    assert sum(column(client, Worker.TAKEN)) == 4


def test_a_backlog_on_one_ring_brings_in_every_worker(connect, tmp_path, gate):
    make_file(tmp_path / "f", SIZE)
    client = connect(store=hooked_store(on_read=gate), workers=4)
    inode = client.open(b"f")
    wait_until_parked(client)
    for index in range(4):
        client.send([(inode, STUCK_AT, 1)], index)
    wait_until(lambda: len(set(gate.threads)) == 4)


def test_a_thread_that_asks_for_short_slices_keeps_its_priority():
    def ask():
        os.setpriority(os.PRIO_PROCESS, 0, 19)
        ask_for_slice(SLICE_NS)
        return os.getpriority(os.PRIO_PROCESS, 0), Path("/proc/thread-self/sched").read_text()

    if tuple(map(int, re.findall(r"\d+", platform.release())[:2])) < (6, 12) or not Path("/proc/self/sched").exists():
        pytest.skip("this Linux has no slice to ask for, or does not show it")
    with ThreadPoolExecutor(1) as pool:
        nice, status = pool.submit(ask).result()
    assert nice == 19
    assert re.search(rf"se\.slice +: +{SLICE_NS}\n", status)
