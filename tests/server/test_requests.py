"""The server against requests that no sound client makes."""

import errno
import os
import struct

import msgpack
import pytest
import zmq
from support import wait_until

from gpufs._memory import SharedMemory
from rpc_server.client import PrivateServer
from rpc_server.protocol import (
    RING_BYTES,
    SEQUENCE_SHIFT,
    SLOT_BYTES,
    SLOW_SLOTS,
    Area,
    Extent,
    Geometry,
    Header,
    Op,
    Slot,
)

GEOMETRY = Geometry(workers=1, slots=1, stage_bytes=4096, records=4)


class Client:
    """The ring protocol by hand."""

    def __init__(self, root, version=None):
        self.shared = SharedMemory(GEOMETRY)
        if version:
            self.shared[Area.HEADER + Header.VERSION] = version
        self.root_fd = os.open(root, os.O_PATH)
        self.server = PrivateServer(self.shared.fd, self.root_fd, GEOMETRY)
        self.tickets = [0, 0]

    def close(self):
        self.server.stop(10)
        self.shared.close()
        os.close(self.root_fd)

    def post(self, ring, slot):
        self.tickets[ring] += 1
        entry = Area.RINGS + ring * RING_BYTES + 8 * (self.tickets[ring] - 1)
        self.shared[entry] = self.tickets[ring] << SEQUENCE_SHIFT | slot

    def ask(self, ring, *words):
        start = Area.SLOTS + ring * SLOW_SLOTS * SLOT_BYTES
        self.shared.bytes[start : start + 8 * len(words)] = struct.pack(f"{len(words)}q", *words)
        self.post(ring, ring * SLOW_SLOTS)
        wait_until(lambda: self.shared[start + Slot.DONE] >> SEQUENCE_SHIFT == self.tickets[ring])
        return self.shared[start + Slot.RESULTS]

    def open(self, path, length=None):
        self.shared.bytes[Area.SLOW_STAGING : Area.SLOW_STAGING + len(path)] = path
        return self.ask(0, Op.OPEN, 0, os.O_RDONLY, len(path) if length is None else length)

    def read(self, record, offset, length, place=0, op=Op.READ, count=1):
        return self.ask(1, op, count, offset, record | length << Extent.LENGTH_SHIFT | place << Extent.STAGE_SHIFT)


def test_bad_requests_get_errors_and_the_server_goes_on(tmp_path):
    (tmp_path / "f").write_bytes(b"hello")
    client = Client(tmp_path)
    client.server.call("start", 0, [], 0, timeout_s=20)
    record = client.open(b"f")
    invalid = [
        client.read(record, -1, 1),
        client.read(record, 0, 4097),
        client.read(record, 0, 2, place=4095),
        client.read(record, 0, 2, place=-1),
        client.read(record, 0, 1, op=99),
        client.read(record, 0, 1, count=33),
        client.open(b"f\0x"),
        client.ask(0, 99),
        client.ask(0, Op.CLOSE, 0, record, 2),
    ]
    assert invalid == [-errno.EINVAL] * len(invalid)
    assert [client.read(other, 0, 1) for other in (record + 1, 1000)] == [-errno.EBADF] * 2
    assert client.open(b"f", length=1 << 40) == -errno.ENAMETOOLONG
    client.post(1, 5000)
    assert client.read(record, 1, 100) == 4
    assert client.shared.bytes[Area.STAGING : Area.STAGING + 6] == b"ello\0\0"
    assert client.ask(0, Op.CLOSE, 0, record, 1) == 0
    assert client.read(record, 0, 1) == -errno.EBADF
    client.close()


def test_another_version_of_the_layout_is_refused(tmp_path):
    client = Client(tmp_path, version=999)
    with pytest.raises(OSError, match="version 999"):
        client.server.call("start", 0, [], 0, timeout_s=20)
    client.close()


def test_the_control_plane_answers_only_its_own_client(tmp_path):
    client = Client(tmp_path)
    client.server.call("start", 0, [], 0, timeout_s=20)
    with zmq.Context.instance().socket(zmq.REQ) as stranger:
        stranger.connect(client.server._requests.getsockopt(zmq.LAST_ENDPOINT).decode())
        for message, code in ((msgpack.packb([b"guess", "halt", [1]]), errno.EACCES), (b"\xc1", errno.EINVAL)):
            stranger.send(message)
            assert stranger.poll(20_000)
            assert msgpack.unpackb(stranger.recv())[0] == code
    with pytest.raises(OSError, match="no method"):
        client.server.call("__init__", timeout_s=20)
    assert client.open(b"missing") == -errno.ENOENT
    client.close()
