"""The server against requests that only a faulty client makes."""

import errno

import msgpack
import pytest
import zmq
from by_hand import Client

from rpc_server.wire import protocol
from rpc_server.wire.protocol import Area, Extent, Op


def read(client, inode, offset, length, place=0, op=Op.READ, count=1):
    return client.ask(1, op, count, offset, inode | length << Extent.LENGTH_SHIFT | place << Extent.STAGE_SHIFT)


def test_bad_requests_get_errors_and_the_server_goes_on(tmp_path, connect):
    (tmp_path / "f").write_bytes(b"hello")
    client = connect(process=True, stage_bytes=4096)
    inode = client.open(b"f")
    invalid = [
        read(client, inode, -1, 1),
        read(client, inode, 0, 4097),
        read(client, inode, 0, 2, place=4095),
        read(client, inode, 0, 2, place=-1),
        read(client, inode, 0, 1, op=99),
        read(client, inode, 0, 1, count=33),
        client.open(b"f\0x"),
        client.ask(0, 99),
        client.ask(0, Op.CLOSE, 0, inode, 2),
    ]
    assert invalid == [-errno.EINVAL] * len(invalid)
    assert [read(client, other, 0, 1) for other in (inode + 1, 1000)] == [-errno.EBADF] * 2
    assert client.open(b"f", length=1 << 40) == -errno.ENAMETOOLONG
    client.post(1, 5000)
    assert read(client, inode, 1, 100) == 4
    assert client.shared.bytes[Area.STAGING : Area.STAGING + 6] == b"ello\0\0"
    assert client.ask(0, Op.CLOSE, 0, inode, 1) == 0
    assert read(client, inode, 0, 1) == -errno.EBADF


def test_another_version_of_the_layout_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(protocol, "VERSION", 999)
    client = Client(tmp_path, process=True)
    with pytest.raises(OSError, match="version 999"):
        client.start()
    client.close()


def test_the_control_plane_answers_only_its_own_client(connect):
    client = connect(process=True, stage_bytes=4096)
    with zmq.Context.instance().socket(zmq.REQ) as stranger:
        stranger.connect(client.server._requests.getsockopt(zmq.LAST_ENDPOINT).decode())
        for message, code in ((msgpack.packb([b"guess", "halt", [1]]), errno.EACCES), (b"\xc1", errno.EINVAL)):
            stranger.send(message)
            assert stranger.poll(20_000)
            assert msgpack.unpackb(stranger.recv())[0] == code
    with pytest.raises(OSError, match="no method"):
        client.server.call("__init__", timeout_s=20)
    assert client.open(b"missing") == -errno.ENOENT
