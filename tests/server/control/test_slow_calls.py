"""A call that takes long on one file delays no other file's."""

import errno
import os
import subprocess
import sys
import threading

import pytest
from stores import SettledStore, watched_store

from rpc_server.wire.protocol import Mark, Op, Slot

# It takes a lease, says when it has been asked to give that up, and does so once it reads a line.
LEASE_HOLDER = """
import fcntl, os, signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGIO])
fd = os.open(sys.argv[1], os.O_RDWR)
fcntl.fcntl(fd, 1024, fcntl.F_WRLCK)
print(flush=True)
signal.sigwait([signal.SIGIO])
print(flush=True)
input()
os.write(fd, b"late")
"""


@pytest.fixture(autouse=True)
def _files(tmp_path):
    for name in ("slow", "other"):
        (tmp_path / name).write_text(name)


@pytest.mark.parametrize("operation", ["open", "stamp", "token", "watch", "duplicate", "truncate", "publish", "close"])
@pytest.mark.whole_files
def test_other_files_open_and_close_while_a_call_of_the_store_hangs(connect, operation):
    is_armed, has_begun, may_end = threading.Event(), threading.Event(), threading.Event()

    def hang_once(name):
        if name == operation and is_armed.is_set() and not has_begun.is_set():
            has_begun.set()
            may_end.wait()

    client = connect(store=watched_store(hang_once, base=SettledStore))
    inode = None if operation in ("open", "stamp", "token", "watch") else client.open(b"slow", os.O_RDWR)
    is_armed.set()
    try:
        if inode is None:
            client.stage_paths(1, b"slow")
            client.submit(1, Op.OPEN, 0, os.O_RDWR, 4)
        elif operation in ("duplicate", "truncate"):
            client.submit(1, Op.TRUNCATE, 0, inode, 1)
        else:
            client.submit(1, Op.CLOSE, 0, inode | Mark.WROTE, 1)
        assert has_begun.wait(20)
        assert [client.contents(b"other") for _ in range(3)] == [b"other"] * 3
        assert not client.is_done(1)
    finally:
        may_end.set()
    client.wait(1)
    assert client.field(1, Slot.RESULTS) >= 0
    assert client.contents(b"other") == b"other"


def test_an_open_does_not_wait_for_a_rename(connect):
    has_begun, may_end = threading.Event(), threading.Event()
    client = connect(store=watched_store(lambda name: name == "rename" and (has_begun.set() or may_end.wait())))
    try:
        client.stage_paths(1, b"slow", b"new")
        client.submit(1, Op.RENAME, 0, 3, 4)
        assert has_begun.wait(20)
        assert client.contents(b"other") == b"other"
    finally:
        may_end.set()
    client.wait(1)


def test_a_stamp_that_a_truncation_has_overtaken_gets_no_later_version(connect):
    is_armed, has_begun, may_end = threading.Event(), threading.Event(), threading.Event()

    def hang_once(name):
        if name == "stamp" and is_armed.is_set() and not has_begun.is_set():
            has_begun.set()
            may_end.wait()

    client = connect(store=watched_store(lambda name: None, hang_once, SettledStore))
    inode = client.open(b"slow", os.O_RDWR)
    is_armed.set()
    try:
        client.stage_paths(1, b"slow")
        client.submit(1, Op.OPEN, 0, os.O_RDONLY, 4)
        assert has_begun.wait(20)
        assert client.ask(0, Op.TRUNCATE, 0, inode, 1) == 0
    finally:
        may_end.set()
    client.wait(1)
    assert client.field(1, Slot.RESULTS + 8) > client.field(0, Slot.RESULTS + 8)
    assert client.field(1, Slot.RESULTS + 16) == 1


@pytest.fixture
def holder(tmp_path, _files):
    command = [sys.executable, "-I", "-S", "-c", LEASE_HOLDER, tmp_path / "slow"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
        if not process.stdout.readline():
            pytest.skip("this file system has no leases")
        yield process
        process.kill()


def open_under_lease(client, holder):
    client.stage_paths(1, b"slow")
    client.submit(1, Op.OPEN, 0, os.O_RDONLY, 4)
    assert holder.stdout.readline()
    assert client.contents(b"other") == b"other"
    assert not client.is_done(1)


@pytest.mark.parametrize("shared", [False, True])
def test_an_open_waits_for_a_lease_and_sees_what_its_holder_wrote(connect, serve, holder, shared):
    client = connect(server=serve().address if shared else None)
    open_under_lease(client, holder)
    holder.stdin.write(b"\n")
    client.wait(1)
    assert client.read([(client.field(1, Slot.RESULTS), 0, 9)]) == [b"late"]


def test_a_halt_ends_the_wait_for_a_lease(connect, holder):
    client = connect()
    open_under_lease(client, holder)
    assert client.call("halt", 15)
    assert client.field(1, Slot.RESULTS) == -errno.ECANCELED
