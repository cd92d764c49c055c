"""Scattered rows and short stretches are stored through a mapping, with the outcome that `pwrite` would have."""

import errno
import os
import random
import resource
import signal
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from by_hand import expected, scattered
from disk import make_cold_file
from stores import hooked_store
from support import effort, make_file, stop
from volumes import Volume

from rpc_server.data.mapped.reads import HITS_UNTIL_MAPPED
from rpc_server.data.mapped.writes import SLOW_PWRITES_UNTIL_MAPPED
from rpc_server.data.worker_state import Known, Total, Worker
from rpc_server.wire.protocol import METADATA_SLOTS, Extent, Op, Slot
from rpc_server.wire.stamps import SECOND_NS, TICK_NS

SIZE = 1 << 20


def send(client, rows, index=0, ring=1, op=Op.WRITE_ROWS):
    """Send rows, each an inode, an offset and bytes. Returns their extents."""
    staged, extents = b"".join(row[2] for row in rows), [(inode, at, len(data)) for inode, at, data in rows]
    client.shared.bytes[client.staging(index) : client.staging(index) + len(staged)] = staged
    client.send(extents, index, op, ring)
    return extents


def write(client, *rows, **options):
    return client.counts(send(client, rows, **options))


def write_scattered(client, inode, model, rng, **options):
    """Write a request of random rows to the file and to `model`."""
    rows = [(inode, at, rng.randbytes(length)) for _, at, length in scattered(rng, inode, len(model))]
    assert write(client, *rows, **options) == [len(row[2]) for row in rows]
    assert client.field(METADATA_SLOTS, Slot.WRITTEN) == sum(len(row[2]) for row in rows)
    for _, at, data in rows:
        model[at : at + len(data)] = data
    return len(rows)


def prefer_mapping(client, inode):
    """Make the first worker believe that `pwrite` to an inode is slow."""
    client.write(inode, 0, b"")
    client.worker[(Worker.KNOWN + inode * Known.BYTES + Known.SLOW_PWRITES) // 8] = SLOW_PWRITES_UNTIL_MAPPED


def next_tick():
    time.sleep(TICK_NS / SECOND_NS)


@pytest.mark.parametrize(("flags", "direct_io"), [(os.O_RDWR, False), (os.O_WRONLY, False), (os.O_RDWR, True)])
def test_rows_of_any_alignment_on_any_ring_are_stored(connect, folder, flags, direct_io):
    model, rng = bytearray(make_file(folder / "f", SIZE + 77)), random.Random(0)
    client = connect(folder, workers=4, direct_io=direct_io)
    inode = client.open(b"f", flags)
    rows = sum(write_scattered(client, inode, model, rng, ring=1 + turn % 4) for turn in range(20))
    assert client.total("mapped_writes") == rows
    if flags == os.O_RDWR:
        extents = scattered(rng, inode, len(model))
        assert client.read(extents) == expected(model, extents)
    assert (folder / "f").read_bytes() == model
    client.release(inode)
    assert str(folder) not in Path("/proc/self/maps").read_text()


def test_a_request_may_name_several_files_and_each_row_gets_its_own_result(connect, tmp_path):
    for name in "fgh":
        (tmp_path / name).write_bytes(b"....")
    client = connect(workers=2)
    f, g, read_only = client.open(b"f", os.O_RDWR), client.open(b"g", os.O_RDWR), client.open(b"h")
    assert write(client, (f, 0, b"a"), (g, 1, b"b"), (f, 2, b"c")) == [1, 1, 1]
    assert client.total("mapped_writes") == 3
    counts = write(client, (f, 3, b"d"), (read_only, 0, b"e"), (7, 0, b"f"), (g, -1, b"g"), (g, 3, b"h"))
    assert counts == [1, -errno.EBADF, -errno.EBADF, -errno.EINVAL, 1]
    assert client.field(METADATA_SLOTS, Slot.WRITTEN) == 2
    assert [(tmp_path / name).read_bytes() for name in "fgh"] == [b"a.cd", b".b.h", b"...."]


def test_a_row_that_ends_past_the_end_is_not_written_even_within_the_last_page(connect, folder):
    data = bytes(make_file(folder / "f", SIZE))
    client = connect(folder)
    inode = client.open(b"f", os.O_RDWR)
    assert write(client, (inode, 5000, data[5000:5100])) == [100]
    os.truncate(folder / "f", 5010)
    assert write(client, (inode, 5005, b"across the end")) == [0]
    assert write(client, (inode, 5008, b"in"), (inode, 5010, b"out"), (inode, SIZE // 2, b"far")) == [2, 0, 0]
    assert (folder / "f").stat().st_size == 5010
    os.truncate(folder / "f", 6000)
    assert (folder / "f").read_bytes() == (data[:5008] + b"in").ljust(6000, b"\0")


@pytest.mark.parametrize("kept", [0, 50])
def test_a_row_that_a_truncation_overtakes_is_not_acknowledged(connect, tmp_path, kept):
    """The rows before it take long. With 50 bytes kept its page stays, and otherwise its store raises SIGBUS."""
    length, overtaken = 1 << 20, 0
    client = connect(process=True, stage_bytes=length, slots=1)
    inode = client.open(b"f", os.O_RDWR | os.O_CREAT)
    words = [0, inode | length << Extent.LENGTH_SHIFT] * 31 + [length + 100, inode | 1 << Extent.LENGTH_SHIFT]
    client.shared.bytes[client.staging(0) : client.staging(0) + length] = b"!" * length
    with (tmp_path / "f").open("r+b", buffering=0) as file:
        for _ in range(effort(50, 500)):
            os.pwrite(file.fileno(), b"." * (length + 200), 0)
            client.submit(METADATA_SLOTS, Op.WRITE_ROWS, 32, *words)
            while os.pread(file.fileno(), 1, 0) != b"!":
                os.sched_yield()
            stop(client.server.pid)
            is_ahead = os.pread(file.fileno(), 1, length + 100) == b"."
            file.truncate(length + kept)
            os.kill(client.server.pid, signal.SIGCONT)
            last = client.counts([(inode, 0, 1)] * 32)[-1]
            assert not (is_ahead and last)
            assert os.fstat(file.fileno()).st_size == length + kept
            if (overtaken := overtaken + is_ahead) == effort(3, 100):
                break
    if not overtaken:
        pytest.skip("this machine is too busy to stop a server within a request")
    assert kept or client.total("store_faults") >= overtaken


def test_a_full_disk_gives_its_errno_and_a_later_try_succeeds(small_disk, connect):
    (small_disk / "f").write_bytes(b"....")
    os.truncate(small_disk / "f", SIZE)
    (small_disk / "filler").write_bytes(bytes(60 << 10))
    client = connect(small_disk, process=True, workers=2)
    inode = client.open(b"f", os.O_RDWR)
    rows = (inode, 0, b"a"), (inode, 50_000, b"b"), (inode, 2, b"c")
    assert write(client, *rows) == [1, -errno.ENOSPC, 1]
    assert client.total("store_faults") > 0
    (small_disk / "filler").unlink()
    assert write(client, *rows) == [1, 1, 1]
    assert (small_disk / "f").read_bytes() == (b"a.c.".ljust(50_000, b"\0") + b"b").ljust(SIZE, b"\0")


def test_the_limit_on_a_files_size_holds_for_rows(connect, tmp_path):
    data = bytes(make_file(tmp_path / "f", SIZE))
    client = connect(process=True)
    inode = client.open(b"f", os.O_RDWR)
    assert write(client, (inode, 9000, data[9000:9001])) == [1]
    resource.prlimit(client.server.pid, resource.RLIMIT_FSIZE, (8192, 8192))
    assert write(client, (inode, 0, b"a"), (inode, 9000, b"b")) == [1, -errno.EFBIG]
    assert (tmp_path / "f").read_bytes() == b"a" + data[1:]


def test_a_file_that_outgrows_its_mapping_gets_another(connect, tmp_path):
    client = connect()
    inode = client.open(b"f", os.O_RDWR | os.O_CREAT)
    for size in (100, 1 << 30, (1 << 30) + 1, 100 << 30):
        os.truncate(tmp_path / "f", size)
        assert write(client, (inode, size - 3, b"end")) == [3]
        with (tmp_path / "f").open("rb") as file:
            assert os.pread(file.fileno(), 9, size - 3) == b"end"
    assert client.total("mapped_writes") == 4
    client.release(inode)
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()


def test_rows_go_to_an_overlays_upper_layer_and_are_read_from_a_mapping(overlay, connect):
    lower, merged = overlay
    old, rng = bytes(make_file(lower / "f", SIZE)), random.Random(0)
    client, model = connect(merged), bytearray(old)
    client.open(b"f")
    inode = client.open(b"f", os.O_RDWR)
    for _ in range(HITS_UNTIL_MAPPED // 4):
        write_scattered(client, inode, model, rng)
        extents = scattered(rng, inode, SIZE)
        assert client.read(extents) == expected(model, extents)
    assert client.total("mapped_writes") and client.total("mapped_requests") > 10
    assert ((lower / "f").read_bytes(), (merged / "f").read_bytes()) == (old, model)


def test_an_unknown_file_system_is_written_by_pwrite(unknown_disk, connect):
    model = bytearray(make_file(unknown_disk / "f", SIZE))
    client = connect(unknown_disk, workers=3)
    inode = client.open(b"f", os.O_RDWR)
    for ring in (1, 2, 3):
        write_scattered(client, inode, model, random.Random(ring), ring=ring)
    assert (client.total("mapped_writes"), (unknown_disk / "f").read_bytes()) == (0, model)


def test_the_pages_of_cold_rows_are_asked_for_together(connect, tmp_path):
    model = bytearray(make_cold_file(tmp_path / "f", 8 * SIZE))
    client = connect()
    inode = client.open(b"f", os.O_RDWR)
    rows = [(inode, at, b"row") for at in range(7, len(model), len(model) // 32)]
    assert write(client, *rows) == [3] * 32
    assert client.total("cold_rows") > 16
    for _, at, data in rows:
        model[at : at + 3] = data
    assert (tmp_path / "f").read_bytes() == model


def test_another_stores_rows_keep_to_one_worker_and_reads_pass_them(connect, tmp_path):
    (tmp_path / "f").write_bytes(b"." * 8)
    threads, opened = set(), threading.Event()

    def on_write(offset, length):
        threads.add(threading.get_ident())
        opened.wait(20)
        return length

    client = connect(store=hooked_store(on_write=on_write), workers=4)
    inode = client.open(b"f", os.O_RDWR)
    sent = {ring: send(client, [(inode, ring, b"%d" % ring), (inode, 7, b"no")], ring, ring) for ring in (1, 2, 3, 4)}
    assert client.read([(inode, 0, 8)]) == [b"." * 8]
    opened.set()
    assert [client.counts(extents, ring) for ring, extents in sent.items()] == [[1, 0]] * 4
    assert ((tmp_path / "f").read_bytes(), len(threads)) == (b".1234...", 1)


def test_some_workers_store_no_rows_and_so_stay_free_for_reads(connect, tmp_path):
    model, rng = bytearray(make_file(tmp_path / "f", SIZE)), random.Random(0)
    client = connect(workers=2)
    inode = client.open(b"f", os.O_RDWR)
    rows = sum(write_scattered(client, inode, model, rng, ring=2) for _ in range(30))
    assert client.workers[:, (Worker.TOTALS + Total.MAPPED_WRITES) // 8].tolist() == [rows, 0]


@pytest.mark.parametrize("flags", [os.O_RDWR, os.O_WRONLY])
def test_rows_of_a_volume_do_not_grow_it(connect, tmp_path, flags):
    volume = Volume(tmp_path, 5, 3, 20_000)
    client, model = connect(workers=3), bytearray(volume.data)
    inode = client.open(b"v", flags)
    assert write(client, (inode, 5, b"in"), (inode, 19_999, b"out"), (inode, 19_998, b"in"), ring=2) == [2, 0, 2]
    assert client.read([(inode, 5, 2)]) == [b"in" if flags == os.O_RDWR else -errno.EBADF]
    model[5:7] = model[19_998:] = b"in"
    assert client.read([(client.open(b"v"), 0, 30_000)]) == [model]


def version(client):
    inode = client.open(b"f")
    found = client.field(0, Slot.RESULTS + 8)
    client.release(inode)
    return found


@pytest.mark.parametrize("op", [Op.WRITE_ROWS, Op.WRITE])
def test_a_store_to_a_dirty_page_moves_the_files_times(connect, folder, op):
    make_file(folder / "f", SIZE)
    client, times = connect(folder), []
    inode = client.open(b"f", os.O_RDWR)
    prefer_mapping(client, inode)
    for _ in range(3):
        assert write(client, (inode, 0, b"row"), op=op) == [3]
        times.append((folder / "f").stat().st_mtime_ns)
        next_tick()
    assert (times, client.total("mapped_writes")) == (sorted(set(times)), 3)


@pytest.mark.whole_files
def test_each_of_two_writers_sees_the_others_rows_at_its_next_open_and_no_change_after_a_sync(connect, folder):
    make_file(folder / "f", SIZE)
    clients = connect(folder), connect(folder)
    inodes = [client.open(b"f", os.O_RDWR) for client in clients]
    for turn in range(4):
        writer, inode, reader = clients[turn % 2], inodes[turn % 2], clients[1 - turn % 2]
        assert write(writer, (inode, turn, b"a")) == [1]
        next_tick()
        before = version(reader)
        assert writer.ask(0, Op.SYNC, 0, inode) == 0
        assert version(reader) == before
        assert write(writer, (inode, turn, b"b")) == [1]
        assert version(reader) > before


def test_two_servers_write_interleaved_rows_of_one_file_while_their_reads_stay_mapped(connect, tmp_path):
    width, rng = 100, np.random.default_rng(0)
    table = make_file(tmp_path / "f", 640 * width).reshape(-1, width).copy()
    clients = [connect(process=True) for _ in range(2)]
    inodes = [client.open(b"f", os.O_RDWR) for client in clients]
    for turn in range(effort(60, 2000)):
        if turn == 20:
            before = [client.total("pread_reads") for client in clients]
        ids, sent = rng.permutation(len(table))[:64].reshape(2, 32).tolist(), []
        for client, inode, own in zip(clients, inodes, ids, strict=True):
            table[own] = rng.integers(0, 256, (32, width))
            sent.append(send(client, [(inode, row * width, table[row].tobytes()) for row in own]))
        assert [client.counts(extents) for client, extents in zip(clients, sent, strict=True)] == [[width] * 32] * 2
        for client, inode, others in zip(clients, inodes, ids[::-1], strict=True):
            assert b"".join(client.read([(inode, row * width, width) for row in others])) == table[others].tobytes()
    assert [client.total("pread_reads") for client in clients] == before
    assert (tmp_path / "f").read_bytes() == table.tobytes()


def test_masked_stretches_are_stored_but_long_ones_and_those_that_grow_the_file_are_not(connect, folder):
    model, rng = bytearray(make_file(folder / "f", SIZE)), np.random.default_rng(0)
    client = connect(folder)
    inode = client.open(b"f", os.O_RDWR)
    prefer_mapping(client, inode)
    mask, data, start = np.repeat(rng.random(128) < 0.5, 32), rng.bytes(4096), client.staging(0) + (128 << 10)
    client.shared.bytes[start : start + 512] = np.packbits(mask, bitorder="little").tobytes()
    assert write(client, (inode, 8192, data), op=Op.WRITE_MASKED) == [4096]
    assert client.field(METADATA_SLOTS, Slot.WRITTEN) == mask.sum()
    model[8192:12288] = np.where(mask, list(data), model[8192:12288]).astype(np.uint8).tobytes()
    stretches = np.count_nonzero(np.diff(mask, prepend=False) & mask)
    for at, data in ((20_000, rng.bytes(100_000)), (SIZE - 2, b"longer")):
        assert client.write(inode, at, data) == len(data)
        model[at : at + len(data)] = data
    assert (client.total("mapped_writes"), (folder / "f").read_bytes()) == (stretches, model)


def test_a_short_write_to_a_cold_page_is_left_to_pwrite(connect, tmp_path):
    data = bytes(make_cold_file(tmp_path / "f", SIZE))
    client = connect()
    inode = client.open(b"f", os.O_RDWR)
    prefer_mapping(client, inode)
    assert client.write(inode, 0, bytes(4096)) == 4096
    assert (client.total("mapped_writes"), (tmp_path / "f").read_bytes()) == (0, bytes(4096) + data[4096:])
