"""Small warm rows come from a mapping of the file, whatever others do to that file."""

import os
import random
import subprocess
import tempfile
import time
from collections import Counter
from pathlib import Path

import pytest
from by_hand import expected, scattered
from disk import make_cold_file
from stores import hooked_store
from support import make_file, wait_until
from truncating import read_amid_truncations

from rpc_server.data.mapped.reads import HITS_UNTIL_MAPPED
from rpc_server.data.worker_state import Worker
from rpc_server.wire.stamps import TICK_NS

SIZE = 1 << 20


def read_until(client, done, inode, data, start=0):
    """Read and check rows from `start` on, until `done(totals)`."""
    rng, deadline = random.Random(0), time.monotonic() + 60
    while not done(client.call("totals")):
        assert time.monotonic() < deadline, client.call("totals")
        extents = [(inode, start + at, length) for _, at, length in scattered(rng, inode, len(data) - start)]
        assert client.read(extents) == expected(data, extents)


def read_mapped(client, inode, data, requests=1, start=0):
    enough = client.total("mapped_requests") + requests
    read_until(client, lambda totals: totals["mapped_requests"] >= enough, inode, data, start)


@pytest.fixture
def remappable(folder):
    if subprocess.check_output(["stat", "-f", "-c", "%T", folder]).startswith(b"overlay"):
        pytest.skip("on overlayfs, a file that has changed is not mapped again")


@pytest.mark.parametrize("mapped_first", [False, True])
def test_a_write_that_copies_a_file_up_from_an_overlays_lower_layer_is_seen(connect, overlay, mapped_first):
    lower, merged = overlay
    data = make_file(lower / "f", SIZE)
    client = connect(merged)
    inode = client.open(b"f")
    if mapped_first:
        read_mapped(client, inode, data)
    data = make_file(merged / "f", SIZE, 1)
    time.sleep(2 * TICK_NS / 1e9)
    for row in range(HITS_UNTIL_MAPPED + 10):
        if row == HITS_UNTIL_MAPPED - 2:  # So that it is back on the descriptor from before the copy.
            wait_until(lambda: client.worker[Worker.PARKED // 8])
        assert client.read([(inode, row, 100)]) == [bytes(data[row:][:100])]
    assert client.total("mapped_requests") > 0


def test_mapped_rows_are_the_files_bytes_at_any_alignment(connect, folder):
    data = make_file(folder / "f", SIZE + 77)
    client = connect(folder)
    inode = client.open(b"f")
    read_mapped(client, inode, data, 300)
    ends = [(inode, len(data) - 5, 5), (inode, len(data) - 5, 100), (inode, len(data), 1), (inode, 1 << 40, 9)]
    for extents in (ends[:1], ends):
        assert client.read(extents) == expected(data, extents)


def test_a_parked_worker_still_uses_the_mapping(connect, tmp_path):
    data = make_file(tmp_path / "f", SIZE)
    client = connect()
    inode = client.open(b"f")
    read_mapped(client, inode, data)
    before = client.total("mapped_requests")
    time.sleep(0.1)
    assert client.read([(inode, 7, 9)]) == [bytes(data[7:16])]
    assert client.total("mapped_requests") == before + 1


@pytest.mark.usefixtures("remappable")
def test_bytes_added_after_the_mapping_was_made_are_read_and_then_mapped(connect, folder):
    data = bytes(make_file(folder / "f", SIZE))
    client = connect(folder)
    inode = client.open(b"f")
    read_mapped(client, inode, data)
    data += data[::-1]
    with open(folder / "f", "ab") as file:
        file.write(data[SIZE:])
    assert client.read([(inode, SIZE - 3, 10)]) == [data[SIZE - 3 : SIZE + 7]]
    read_mapped(client, inode, data, 10, start=SIZE)


@pytest.mark.parametrize(("offset", "faults"), [(5000, 0), (SIZE // 2, 1)])
@pytest.mark.usefixtures("remappable")
def test_a_row_past_a_new_end_is_short_and_not_zeros(connect, folder, offset, faults):
    data = make_file(folder / "f", SIZE)
    client = connect(folder, process=True)
    inode = client.open(b"f")
    for round in range(1, 3):
        read_mapped(client, inode, data)
        os.truncate(folder / "f", 5010)
        assert client.read([(inode, offset, 100)]) == [bytes(data[:5010][offset:])]
        assert (client.total("mapped_redone"), client.total("mapped_faults")) == (round, round * faults)
        data.tofile(folder / "f")


@pytest.mark.usefixtures("remappable")
def test_rows_are_short_or_right_while_another_process_truncates_and_regrows_the_file(connect, folder):
    data = bytes(make_file(folder / "f", 32 << 10) | 1)
    (folder / "f").write_bytes(data)
    client = connect(folder, process=True)
    inode = client.open(b"f")
    read_amid_truncations(
        client,
        inode,
        folder / "f",
        data,
        lambda totals: totals["mapped_redone"] >= 40 and totals["mapped_faults"] >= 5,
    )


def test_a_store_that_returns_no_bytes_fails_the_check_amid_truncations(connect, tmp_path):
    data = bytes(make_file(tmp_path / "f", 32 << 10) | 1)
    (tmp_path / "f").write_bytes(data)
    client = connect(store=hooked_store(on_read=lambda offset, length: 0))
    with pytest.raises(AssertionError, match="too short"):
        read_amid_truncations(client, client.open(b"f"), tmp_path / "f", data, lambda totals: False)


@pytest.mark.usefixtures("remappable")
def test_a_change_that_leaves_the_size_as_it_was_is_seen_through_the_mapping(connect, folder):
    data = make_file(folder / "f", SIZE)
    client = connect(folder)
    inode = client.open(b"f")
    read_mapped(client, inode, data)
    before = client.total("mapped_requests")
    with open(folder / "f", "r+b") as file:
        file.write(b"changed")
    assert client.read([(inode, 0, 9)]) == [b"changed" + bytes(data[7:9])]
    assert client.total("mapped_requests") == before + 1


def test_a_file_on_tmpfs_that_gains_holes_is_no_longer_mapped(connect):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        path = Path(folder, "f")
        data = make_file(path, SIZE)
        client = connect(folder)
        inode = client.open(b"f")
        read_mapped(client, inode, data)
        os.truncate(path, 0)
        os.truncate(path, SIZE)
        for offset in range(0, SIZE, 8192):
            assert client.read([(inode, offset, 9)]) == [bytes(9)]
        assert client.total("mapped_redone") == 1


def test_a_mapping_that_waits_for_the_disk_is_left(connect, tmp_path):
    data = make_cold_file(tmp_path / "f", 64 * SIZE)
    client = connect()
    inode = client.open(b"f")
    read_mapped(client, inode, data[:8192])
    read_until(
        client,
        lambda totals: totals["mapped_cold"] and totals["uring_reads"] + totals["thread_reads"] > 200,
        inode,
        data,
    )


def test_the_totals_count_each_read_by_its_path(connect, tmp_path):
    data = make_file(tmp_path / "f", SIZE)
    client = connect()
    inode = client.open(b"f")
    extents = [(inode, 0, 10), (inode, 10, 10), (inode, 5000, 10)]
    client.read(extents)
    assert {name: count for name, count in client.call("totals").items() if count} == {"pread_reads": 2}
    read_mapped(client, inode, data)
    before = client.call("totals")
    client.read(extents)
    assert Counter(client.call("totals")) - Counter(before) == {"mapped_reads": 2, "mapped_requests": 1}


def test_a_close_unmaps_the_file_and_the_next_file_gets_its_own_bytes(connect, tmp_path):
    client = connect()
    for seed in range(10):
        data = make_file(tmp_path / f"f{seed}", SIZE, seed)
        inode = client.open(b"f%d" % seed)
        read_mapped(client, inode, data, 3)
        assert str(tmp_path) in Path("/proc/self/maps").read_text()
        client.release(inode)
        assert str(tmp_path) not in Path("/proc/self/maps").read_text()


def test_long_runs_are_not_mapped(connect, tmp_path):
    data = make_file(tmp_path / "f", SIZE)
    client = connect()
    inode = client.open(b"f")
    read_mapped(client, inode, data)
    before = client.total("mapped_requests")
    extents = [(inode, 1 + 4096 * page, 4096) for page in range(32)]
    assert client.read(extents) == expected(data, extents)
    assert client.total("mapped_requests") == before


def test_a_store_with_hooks_sees_every_read(connect, tmp_path):
    data, offsets = make_file(tmp_path / "f", SIZE), []
    client = connect(store=hooked_store(on_read=lambda offset, length: offsets.append(offset) or length))
    extents = [(client.open(b"f"), 1000 * row, 10) for row in range(32)]
    for _ in range(50):
        assert client.read(extents) == expected(data, extents)
    assert len(offsets) == 50 * 32
