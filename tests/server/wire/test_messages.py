"""Seeded nonsense in each direction of the control plane: it gives a result of the right shape, or a clear error."""

import contextlib
import copy
import errno
import functools
import json
import os
import random
import socket
import sys
import threading
import tracemalloc
from pathlib import Path

import msgpack
import pytest
import servers
from support import effort

from gpufs.cli import stat
from rpc_server.control import channel
from rpc_server.wire import addresses, client, messages, protocol
from rpc_server.wire.messages import MAX_CONTROL_BYTES

ROUNDS = effort(300, 5000)
SECRET = bytes(range(16))
ODD = (None, True, -1, 0, 1, 7, 4096, 2**31, 2**63, 2**64 - 1, -(2**63), 0.5, 1e308, float("inf"), float("nan"))
ODD += ("", "start", "\x1b[2J\n", "tcp", b"", b"f", b"\0", b"\xff\n" * 40, [], {}, [[]], msgpack.ExtType(1, b"x"))


def changed(value, chance):
    """A value with one part, at any depth, replaced, dropped or added."""
    if not (isinstance(value, list | dict) and value) or chance.random() < 0.1:
        return copy.deepcopy(chance.choice(ODD))
    value, draw = value.copy(), chance.random()
    key = chance.choice(list(value)) if isinstance(value, dict) else chance.randrange(len(value))
    if draw < 0.1:
        del value[key]
    elif draw < 0.2:
        return value | {"more": 1} if isinstance(value, dict) else [*value, value[key]]
    else:
        value[key] = changed(value[key], chance)
    return value


def spoilt(values, chance):
    """The message of one of these values: whole, or with a part or some bytes changed. It is never empty."""
    value, draw = chance.choice(values), chance.random()
    message = bytearray(msgpack.packb(changed(value, chance) if draw < 0.5 else value))
    for _ in range(chance.randrange(1, 4) if draw > 0.75 else 0):
        start = chance.randrange(len(message))
        message[start : start + chance.choice([1, 1, 1, 4, 999])] = chance.randbytes(chance.choice([1, 1, 1, 5]))
    return bytes(message)


def outcome(call):
    """Make a call, which may raise only an OSError with an errno and one line of text. Returns the errno, or 0."""
    try:
        call()
    except OSError as error:
        assert error.errno and error.strerror.isprintable() and len(error.strerror) < 9000
        return error.errno
    return 0


def test_a_server_answers_every_greeting(serve, connect, tmp_path):
    server, chance = serve(), random.Random(1)
    sound = connect(server=server.address)
    geometry = {"workers": 1, "slots": 2, "stage_bytes": 64, "inodes": 4, "readonly": False, "verify": 0}
    greetings = [
        messages.greeting(*each) for each in (["attach", geometry], ["attach", geometry], ["stat"], ["describe"])
    ]
    fds, codes = [sound.shared.fd, sound._root_fd], set()
    for _ in range(ROUNDS // 2):
        with addresses.connect(server.address, 20) as connection:
            given = chance.choice([fds] * 4 + [fds[::-1], fds[:1], fds * 2, []])
            socket.send_fds(connection, [spoilt(greetings, chance)], given)
            reply = connection.recv(messages.MAX_REPLY_BYTES)
            assert messages.decode(reply, len(reply), (int, object))
            codes.add(outcome(functools.partial(messages.result_of, reply)))
            connection.shutdown(socket.SHUT_WR)
            assert connection.recv(1) == b""
    assert codes >= {0, errno.EINVAL, errno.EPROTO}
    assert (len(server.stat()["clients"]), sound.open(b"missing")) == (1, -errno.ENOENT)


def test_a_server_answers_every_call_and_every_request_for_a_descriptor(connect, tmp_path):
    (tmp_path / "f").write_bytes(b"abc")
    mount, chance, codes = connect(), random.Random(2), set()
    calls = [["start", [5, [0], 9]], ["halt", [20]], ["find", [b"f"]], ["find", [b"f"]], ["totals", []]]
    calls = [[SECRET, *call] for call in calls]
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with ours, theirs:
        assert mount.open(b"f") == 0
        for _ in range(ROUNDS * 2):
            reply = msgpack.packb(channel._answer(mount.server._control, SECRET, spoilt(calls, chance)))
            codes.add(outcome(functools.partial(messages.result_of, reply)))
            channel._send_descriptor(mount.server._session, spoilt([[0, 0], [0, 1], [0, 2]], chance), theirs.fileno())
            with messages.received(ours, messages.MAX_REPLY_BYTES) as (reply, fds):
                codes.add(outcome(functools.partial(messages.result_of, reply)))
                assert [os.pread(fd, 9, 0) for fd in fds] in ([], [b"abc"])
    assert codes >= {0, errno.EINVAL, errno.EACCES, errno.EBADF, errno.ENOENT}
    assert mount.call("halt", 20)
    mount.start()
    assert mount.contents(b"f") == b"abc"


@contextlib.contextmanager
def answering(make_reply):
    """Yield the address of a server of the test's own, which gives each connection one reply."""

    def serve():
        with contextlib.suppress(OSError):
            while True:
                with listener.accept()[0] as connection, messages.received(connection, 4096):
                    connection.send(make_reply())

    address = servers.new_address()
    with addresses.listening(address) as listener:
        thread = threading.Thread(target=serve)
        thread.start()
        try:
            yield address
        finally:
            listener.shutdown(socket.SHUT_RDWR)
            thread.join()


def test_gpufs_stat_shows_any_report_or_refuses_it(serve, connect):
    server, chance = serve(), random.Random(3)
    assert connect(server=server.address).open(b"missing") < 0
    first = server.stat()
    replies = [[0, first | {"uptime_s": first["uptime_s"] + 1}]] * 3 + [[errno.EUSERS, "too many"]]

    def show(address):
        report = client.inquire(address, "stat", 20)
        if stat._follows(first, report):
            report = stat._compare(address, first, report)
            json.dumps(report, allow_nan=False)
            assert all(
                line.isprintable() for part in stat._render(report).renderables[:2] for line in part.plain.splitlines()
            )

    with answering(lambda: spoilt(replies, chance)) as address:
        codes = {outcome(functools.partial(show, address)) for _ in range(ROUNDS)}
    assert codes >= {0, errno.EPROTO, errno.EUSERS}


def test_a_client_takes_any_reply_to_an_attach_a_call_or_a_request_for_a_descriptor(connect):
    mount, chance, codes = connect(), random.Random(4), set()

    def answer_call(requests):
        requests.recv()
        requests.send_multipart([spoilt([[0, [1, 2]], [errno.ENOENT, "no"]], chance)] * chance.choice([1, 1, 2]))

    def answer_borrow(theirs):
        with messages.received(theirs, 4096) as (_, fds), socket.socket(fileno=os.dup(fds[0])) as asker:
            reply = spoilt([[0, None], [errno.EBADF, "no"]], chance)
            (theirs if chance.random() < 0.3 else asker).send(reply)

    def find(link):
        assert all(type(inode) is int for inode in link.call("find", b"f", timeout_s=20))

    def attach_reply(address):
        """One that names a socket names the test's own."""
        while True:
            reply = spoilt([[0, [address, SECRET, False]], [errno.EUSERS, "no"]], chance)
            if address.encode() in reply or b"://" not in reply:
                return reply

    for _ in range(ROUNDS // 10):
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        address = f"ipc://@gpufs-{os.urandom(12).hex()}"
        with ours, theirs, channel._bound(address) as requests, contextlib.ExitStack() as stack:
            link = client._Link(ours, mount.shared.fd, mount._root_fd, mount.geometry)
            stack.callback(link._close)
            with messages.received(theirs, 4096):
                theirs.send(attach_reply(address))
                codes.add(code := outcome(functools.partial(link._connect, 20)))
                steps = [(answer_call, requests, functools.partial(find, link))]
                steps += [(answer_borrow, theirs, functools.partial(link.borrow, 0, 0, 20))]
                for answer, end, ask in [] if code else steps * 15:
                    thread = threading.Thread(target=answer, args=(end,))
                    thread.start()
                    codes.add(outcome(ask))
                    thread.join()
    assert codes >= {0, errno.EPROTO, errno.ENOENT, errno.EBADF}


BOMBS = {
    "lists that claim a million items": lambda: b"\xdd\0\x10\0\0" * 1000 + bytes(1 << 20),
    "millions of empty lists": lambda: b"\x97" + (b"\xdd\0\x10\0\0" + b"\x90" * (1 << 20)) * 7,
    "millions of empty maps": lambda: b"\x97" + (b"\xdd\0\x10\0\0" + b"\x80" * (1 << 20)) * 7,
    "a million timestamps": lambda: b"\xdd\0\x10\0\0" + b"\xd6\xff\0\0\0\1" * (1 << 20),
    "millions of numbers": lambda: b"\x97" + (b"\xdd\0\x10\0\0" + bytes(1 << 20)) * 7,
    "deep lists": lambda: b"\x91" * 1000 + b"\0",
    "endless depth": lambda: b"\x91" * MAX_CONTROL_BYTES,
    "a string that claims 4 GiB": lambda: b"\xdb\xff\xff\xff\xff",
}


@pytest.mark.parametrize("name", BOMBS)
def test_a_message_that_would_unpack_to_much_memory_is_refused(name):
    message = BOMBS[name]()
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="no message of gpufs's"):
            messages.decode(message, MAX_CONTROL_BYTES, object)
        assert tracemalloc.get_traced_memory()[1] < 32 << 20
    finally:
        tracemalloc.stop()


def test_the_largest_sound_messages_pass(serve):
    held = list(range(protocol.MAX_INODES))
    assert messages.decode(msgpack.packb([SECRET, "start", [0, held, 0]]), MAX_CONTROL_BYTES, object)[2][1] == held
    one = {"id": 1, "pid": 1, "attached_s": 0.5, "open_files": 0, **dict.fromkeys(client._SUMS, 0)}
    report = serve().stat() | {"clients": [one] * 512, "latencies": [[1, 1]] * 256}
    assert messages.result_of(msgpack.packb([0, report]), client._SHAPES["stat"]) == report


def test_a_private_server_starts_whatever_is_in_sys_path(connect, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "path", [Path("/a"), b"/b", None, "/c\0", "/d:e", "", *sys.path, "/f"])
    entries = client.child_environment()["PYTHONPATH"].split(os.pathsep)
    assert (entries[-1], {"/a", "/b", "/d", "e", ""} & set(entries)) == ("/f", set())
    mount = connect(process=True)
    mount._start_process = client.PrivateServer
    mount.replace_server()
    mount.start()
    assert mount.open(b"missing") == -errno.ENOENT
