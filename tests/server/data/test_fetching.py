"""A store whose bytes come later can hold some of the files of a local mount."""

import contextlib
import ctypes
import errno
import os
import queue

import pytest
from by_hand import Client, expected
from support import make_file, wait_until

from rpc_server.data import jobs
from rpc_server.stores.base import FetchingStore
from rpc_server.stores.choice import Stores
from rpc_server.wire.protocol import METADATA_SLOTS, Op
from rpc_server.wire.stamps import Stamp

CHUNK = 1000
DATA = os.urandom(50 * CHUNK + 77)
TRANSFER = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 6, use_errno=True)


class ChunkStore(FetchingStore):
    """It has one file, DATA. A chunk is at hand once it has been wanted and delivered."""

    def __init__(self):
        self.at_hand, self.wants, self.is_prompt = set(), queue.SimpleQueue(), False
        self._functions = TRANSFER(self._pread), TRANSFER(self._forget)
        self.pread_address, self.forget_address = (ctypes.cast(f, ctypes.c_void_p).value for f in self._functions)

    def _pread(self, fd, target, length, offset, checksums):
        if offset < len(DATA) and offset // CHUNK not in self.at_hand:
            ctypes.set_errno(errno.EAGAIN)
            return -1
        part = DATA[offset : offset + min(length, CHUNK - offset % CHUNK)]
        ctypes.memmove(target, part, len(part))
        return len(part)

    def _forget(self, fd, target, length, offset, checksums):
        self.at_hand -= set(range(offset // CHUNK, (offset + length - 1) // CHUNK + 1))
        return 0

    def open(self, path, flags):
        return 1 << 40

    def close(self, fd):
        assert fd == 1 << 40

    def stamp(self, fd):
        return Stamp(0, 0, len(DATA), 0, 0)

    def fetch(self, wants):
        for want in wants:
            (self.deliver if self.is_prompt else self.wants.put)(want)

    def deliver(self, want):
        self.at_hand.add(want.offset // CHUNK)
        want.answer(0)


@pytest.fixture
def store(monkeypatch):
    """The store that opens the path "chunks" in a server of this process."""
    store, usual = ChunkStore(), Stores.open

    def choose(self, path, flags, adopt):
        return adopt(store, store.open(path, flags)) if path == b"chunks" else usual(self, path, flags, adopt)

    monkeypatch.setattr(Stores, "open", choose)
    return store


def test_a_run_goes_on_from_each_missing_byte_while_other_files_are_read(connect, tmp_path, store):
    local = make_file(tmp_path / "f", 100)
    client = connect()
    extents = [(client.open(b"chunks"), CHUNK - 10, CHUNK + 20)]
    client.send(extents)
    for offset in (CHUNK - 10, CHUNK, 2 * CHUNK):
        want = store.wants.get(timeout=20)
        assert (want.offset, want.offset + want.length) == (offset, 2 * CHUNK + 10)
        assert client.read([(client.open(b"f"), 0, 100)], 1) == [bytes(local)]
        assert not client.is_done(METADATA_SLOTS)
        store.deliver(want)
    assert client.receive(extents) == expected(DATA, extents)


def test_a_failed_fetch_fails_only_the_extents_that_lack_bytes(connect, store):
    client = connect()
    inode = client.open(b"chunks")
    store.at_hand.add(0)
    extents = [(inode, 0, CHUNK), (inode, CHUNK, 5), (inode, CHUNK + 5, 5), (inode, 7, 9)]
    client.send(extents)
    store.wants.get(timeout=20).answer(errno.EIO)
    assert client.receive(extents) == [DATA[:CHUNK], -errno.EIO, -errno.EIO, DATA[7:16]]


def test_a_request_may_have_more_misses_than_the_worker_has_jobs(connect, tmp_path, store, queued, monkeypatch):
    monkeypatch.setattr(jobs, "JOBS_A_WORKER", 2)
    local, store.is_prompt = make_file(tmp_path / "f", 100), True
    client = connect(direct_io=True)
    inode = client.open(b"chunks")
    extents = [(inode, 2 * CHUNK * row, CHUNK + 1) for row in range(27)]
    assert client.read([(client.open(b"f"), 0, 100), *extents]) == [bytes(local), *expected(DATA, extents)]


def test_hints_and_failed_checks_reach_the_files_store(connect, store):
    client = connect()
    inode = client.open(b"chunks")
    client.hint(inode, 2, 1)
    assert store.wants.get(timeout=20)[1:] == (8192, 4096, None)
    store.at_hand |= {0, 1}
    client.send([(inode, CHUNK, 10)], op=Op.FORGET)
    wait_until(lambda: client.is_done(METADATA_SLOTS))
    assert store.at_hand == {0}


def test_a_step_waits_for_its_requests_fetches(tmp_path, store):
    store.is_prompt = True
    with contextlib.closing(Client(tmp_path)) as client:
        client.start()
        extents = [(client.open(b"chunks"), 5, 3 * CHUNK)]
        assert client.call("halt", 20)
        client.send(extents)
        assert client.server.step()
        assert client.is_done(METADATA_SLOTS)
        assert client.receive(extents) == expected(DATA, extents)
