"""An open gives a file's last version again only if the file cannot have changed."""

import errno
import fcntl
import mmap
import os
import signal
import tempfile
import threading
import time
from pathlib import Path

import pytest
from stores import SettledStore, watched_store

from rpc_server.stores import leases, local, watching
from rpc_server.stores.local import LocalStore
from rpc_server.wire.linux import is_in_memory
from rpc_server.wire.protocol import Op, Slot
from rpc_server.wire.stamps import SECOND_NS, TICK_NS, UNKNOWN_TIME, Stamp

NFS = 0x6969


def version(client, flags=os.O_RDONLY):
    inode = client.open(b"f", flags)
    found = client.field(0, Slot.RESULTS + 8)
    client.release(inode)
    return found


def next_tick():
    time.sleep(TICK_NS / SECOND_NS)


@pytest.fixture(params=["disk", "tmpfs"])
def path(request, tmp_path):
    with tempfile.TemporaryDirectory(dir=tmp_path if request.param == "disk" else "/dev/shm") as folder:
        Path(folder, "f").write_bytes(b"....")
        yield Path(folder, "f")


@pytest.mark.parametrize("how", ["a lease", "another owner", "our own writer", "too large to write back"])
@pytest.mark.whole_files
def test_stores_through_a_mapping_that_an_earlier_open_met_are_seen(connect, monkeypatch, path, how):
    """Only the first store to a mapped page moves the file's times."""
    if how == "another owner":
        monkeypatch.setattr(watching, "try_lease", lambda fd, is_writable: errno.EACCES)
    elif how == "too large to write back":
        monkeypatch.setattr(watching, "_QUICK_BYTES", 0)
    client = connect(root=path.parent, store=SettledStore)
    if how == "our own writer":
        client.open(b"f", os.O_RDWR)
    with path.open("r+b") as file, mmap.mmap(file.fileno(), 4) as mapped:
        mapped[:] = b"old."
        next_tick()
        before = version(client)
        mapped[:] = b"new."
        mapped.flush()
    after = version(client)
    assert before < after == version(client)


@pytest.mark.whole_files
def test_stores_to_pages_that_a_later_mapping_had_read_are_seen(connect, path):
    """On tmpfs they never move the file's times."""
    client = connect(root=path.parent)
    versions = [version(client)]
    with path.open("r+b") as file, mmap.mmap(file.fileno(), 4) as mapped:
        mapped[0] += 1
    versions.append(version(client))
    with path.open("r+b") as file, mmap.mmap(file.fileno(), 4) as mapped:
        mapped[0] += 1
        mapped.flush()
        versions.append(version(client))
    assert versions == sorted(set(versions))


@pytest.mark.whole_files
def test_a_file_on_tmpfs_whose_watch_made_room_for_another_is_not_trusted(connect, monkeypatch):
    monkeypatch.setattr(watching, "_SHARE_OF_WATCHES", 1 << 62)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        for name in "fg":
            Path(folder, name).write_bytes(b".")
        client = connect(root=folder, store=SettledStore)
        before = version(client)
        assert version(client) == before
        assert client.contents(b"g") == b"."
        assert version(client) > before


@pytest.mark.parametrize("writer", ["ours", "another's"])
def test_a_writer_that_changes_nothing_leaves_the_file_cached(connect, tmp_path, writer):
    (tmp_path / "f").write_bytes(b"....")
    client = connect(store=SettledStore)
    with (tmp_path / "f").open("rb" if writer == "ours" else "r+b") as file:
        if is_in_memory(file.fileno()):
            pytest.skip("on tmpfs any writer may have stored unseen")
        client.open(b"f", os.O_RDWR if writer == "ours" else os.O_RDONLY)
        assert version(client) == version(client) == version(client, os.O_RDWR)


def test_an_open_that_breaks_our_brief_lease_sends_no_signal_that_would_end_us(tmp_path, monkeypatch):
    def open_meanwhile(fd, command, argument):
        if argument == fcntl.F_UNLCK:
            with pytest.raises(BlockingIOError):
                os.open(tmp_path / "f", os.O_WRONLY | os.O_NONBLOCK)
            was_broken.set()
        return real(fd, command, argument)

    (tmp_path / "f").touch()
    real, was_broken, signals = leases._fcntl, threading.Event(), []
    monkeypatch.setattr(leases, "_fcntl", open_meanwhile)
    usual = signal.signal(signal.SIGIO, lambda *_: signals.append(1))
    try:
        with (tmp_path / "f").open("rb") as file:
            if leases.try_lease(file.fileno(), False):
                pytest.skip("this file system has no leases")
            next_tick()
    finally:
        signal.signal(signal.SIGIO, usual)
    assert was_broken.is_set()
    assert not signals


@pytest.mark.parametrize("behind_s", [0.05, 3600, -3600])
def test_a_file_servers_stamp_is_trusted_only_once_it_has_been_seen_for_a_tick(
    connect, tmp_path, monkeypatch, behind_s
):
    class SkewedStore(LocalStore):
        def stamp(self, fd):
            return super().stamp(fd)._replace(mtime_ns=stamped_ns, ctime_ns=stamped_ns)

    stamped_ns = time.time_ns() - int(behind_s * SECOND_NS) | 1
    monkeypatch.setattr(local, "file_system", lambda fd: NFS)
    (tmp_path / "f").write_bytes(b"old")
    client = connect(store=SkewedStore)
    first = version(client)
    (tmp_path / "f").write_bytes(b"new")  # In the same tick of that clock.
    assert version(client) > first
    next_tick()
    assert version(client) == version(client)


def test_a_file_servers_listing_is_kept_once_its_stamp_has_been_seen_for_a_tick(connect, tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(local, "file_system", lambda fd: NFS)
    (tmp_path / "f").touch()
    next_tick()
    client = connect(store=watched_store(calls.append))
    for _ in range(4):
        assert client.on_path(Op.LIST, b".") == 1
        next_tick()
    assert calls.count("list") == 2


def test_a_stamp_is_fresh_for_at_most_one_tick_of_our_own():
    stamp = Stamp(1, 1, 0, 5 * SECOND_NS + 1, 5 * SECOND_NS + 1)
    assert [stamp.fresh_for_ns(UNKNOWN_TIME, seen_ns) for seen_ns in (0, 7, TICK_NS)] == [TICK_NS, TICK_NS - 7, 0]
    assert stamp.fresh_for_ns(stamp.ctime_ns + TICK_NS - 3) == 3
