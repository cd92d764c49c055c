"""A client that sends anything at all, beside one that must notice nothing."""

import contextlib
import os
import random
import socket

import msgpack
import servers
from by_hand import expected, scattered
from support import effort, make_file, wait_until

from rpc_server.control.channel import Control
from rpc_server.wire import addresses, messages, protocol
from rpc_server.wire.protocol import (
    MAX_EXTENTS,
    METADATA_SLOTS,
    O_NOSYNC,
    OPEN_FLAGS,
    SEQUENCE_MASK,
    Area,
    Extent,
    Mark,
    Op,
    Slot,
)

TOTAL = effort(20_000, 100_000)
SECRET = b"<the secret of the outside>"
STAGE_BYTES = 4096
SLOTS = 8
EDGES = (-(1 << 63), -1, 0, 1, 63, 64, 4095, 4096, 4097, 1 << 20, 1 << 31, 1 << 32, 1 << 62, (1 << 63) - 1)
PARTS = (b"a", b"b", b"c", b"d", b"d", b"link", b"link", b"secret", b"outside", b"..", b".", b"", b"\0", b"\xff" * 300)


class Faulty:
    """Most of what it sends is nearly right, so that it gets past the first checks."""

    def __init__(self, client, address, folder, seed):
        self.client, self.address, self.folder = client, address, folder
        self.chance = random.Random(seed)
        self.sent = 0

    def word(self, end):
        """Usually below `end`."""
        draw = self.chance.random()
        if draw < 0.9:
            return int(self.chance.random() * end)
        return self.chance.choice(EDGES) if draw < 0.96 else self.chance.getrandbits(64) - (1 << 63)

    def path(self):
        return b"/".join(self.chance.choices(PARTS, k=self.chance.choice([1, 1, 1, 1, 2, 2, 4])))

    def value(self, depth=2):
        if depth and self.chance.random() < 0.3:
            items = [self.value(depth - 1) for _ in range(self.chance.randrange(4))]
            return items if self.chance.random() < 0.8 else dict(zip("abc", items, strict=False))
        return self.chance.choice([self.word(8), self.word(8), self.path(), "text", None, True, 0.001, float("nan")])

    def metadata_request(self, slot):
        op = self.chance.choice([Op.OPEN] * 3 + [*Op, self.word(16)])
        paths = self.path(), self.path()
        self.client.stage_paths(slot, *paths)
        first, second = map(len, reversed(paths))
        if op == Op.OPEN:
            first = self.chance.getrandbits(32) & OPEN_FLAGS & ~self.chance.choice([0, O_NOSYNC, O_NOSYNC | os.O_EXCL])
        elif op in (Op.CLOSE, Op.SYNC, Op.TRUNCATE):
            first = self.word(8) | self.chance.choice([0, 0, *Mark])
            second = self.word(4 if op == Op.CLOSE else 20_000)
        if self.chance.random() < 0.1:
            first, second = self.word(8), self.word(8)
        self.client.submit(slot, op, self.word(100), first, second)

    def transfer(self, slot):
        count, inode, words = self.chance.choice([1, 1, 2, 3, 3, MAX_EXTENTS]), self.word(8), []
        for _ in range(count):
            inode = inode if self.chance.random() < 0.9 else self.word(8)
            fields = inode | self.word(9) * 64 << Extent.LENGTH_SHIFT | self.word(56) * 64 << Extent.STAGE_SHIFT
            words += self.word(20_000), (fields + (1 << 63)) % (1 << 64) - (1 << 63)
        for field in (Slot.DENSE, Slot.DENSE + 8):
            self.client.shared[Area.SLOTS + slot * protocol.SLOT_BYTES + field] = self.word(20_000)
        writes = Op.WRITE, Op.WRITE_MASKED, Op.WRITE_ROWS
        op = self.chance.choice([Op.READ, Op.PREFETCH, *writes, Op.READ_WITH_CHECKSUMS, Op.FORGET, self.word(5)])
        self.client.submit(slot, op, count if self.chance.random() < 0.9 else self.word(40), *words)

    def ring_entries(self, count):
        """It waits for no reply, so it also changes requests that the server is reading."""
        for _ in range(count):
            draw = self.chance.random()
            if draw < 0.2:
                self.metadata_request(self.chance.randrange(1, METADATA_SLOTS))
            elif draw < 0.75:
                self.transfer(METADATA_SLOTS + self.chance.randrange(1, SLOTS))
            elif draw < 0.9:
                self.client.hint(self.word(8) & Extent.INODE_MASK, self.word(8) % (1 << 43), self.word(8) & 0xFFFF)
            else:
                self.client.post(self.chance.randrange(2), self.word(1000) & 0xFFFF | 1)
        for ring in range(2):  # Each has then been read to its end.
            assert self.client.ask(ring, 99) < 0
        self.sent += count

    def message(self, *well_formed):
        draw, packed = self.chance.random(), msgpack.packb(well_formed)
        if draw < 0.7:
            return packed
        return msgpack.packb(self.value()) if draw < 0.8 else packed[: self.word(30) % 99] + self.chance.randbytes(3)

    def control_messages(self, count):
        link = self.client.server
        for _ in range(count):
            method = self.chance.choice([*Control.METHODS, "find", "__init__", self.value()])
            arguments = [self.value() for _ in range(self.chance.randrange(4))]
            link._requests.send(self.message(link._secret, method, arguments))
            assert link._requests.poll(20_000)
            link._requests.recv()
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with ours, theirs:
            fds = self.chance.choices([theirs.fileno(), theirs.fileno(), self.client.shared.fd], k=self.word(4) % 4)
            socket.send_fds(link._socket, [self.message(self.value(), self.value())], fds)
        self.sent += count + 1

    def greeting(self):
        sizes = {name: self.word(3) for name in ("workers", "slots", "inodes")} | {"stage_bytes": self.word(3) % 3 * 64}
        verb = self.chance.choice(["attach", "attach", "attach", "stat", self.value()])
        fds = [self.client.shared.fd, self.client._root_fd]
        with addresses.connect(self.address, 20) as connection:
            message = self.message(protocol.VERSION, verb, sizes if self.chance.random() < 0.8 else self.value())
            socket.send_fds(connection, [message], self.chance.choice([fds, fds, fds[::-1], fds[:1], fds * 2]))
            with messages.received(connection, messages.MAX_REPLY_BYTES) as (reply, _):
                assert reply

    def start_again(self):
        """With some inodes that it has made up, and a link to the outside if it has removed that."""
        assert self.client.call("halt", 20)
        names = self.client.shared.names
        for inode in range(0, 8, 3):
            names.put(inode, names.get(self.word(8) % 8)._replace(path=self.path(), flags=self.word(3) % (1 << 31)))
        for name in ("link",) if (self.folder / "d").is_symlink() else ("link", "d/link"):  # It may have renamed one.
            with contextlib.suppress(OSError):
                (self.folder / name).symlink_to("../" * (2 + name.count("/")) + "outside")
        ticket = self.chance.choice([0, SEQUENCE_MASK - 50, self.chance.getrandbits(47)])
        self.client.start(ticket, self.chance.sample(range(8), self.chance.randrange(4)))


def test_the_server_stays_up_stays_inside_and_serves_another_client(serve, connect, tmp_path):
    root, outside = tmp_path / "root", tmp_path / "outside"
    for folder in (root / "faulty", root / "sound", outside):
        folder.mkdir(parents=True)
    (outside / "secret").write_bytes(SECRET * 1000)
    changed_ns = {path: path.stat().st_ctime_ns for path in (outside, outside / "secret", tmp_path)}
    data, chance = bytearray(make_file(root / "sound/f", 100_000)), random.Random(1)
    server = serve(root)
    sound = connect(root / "sound", server=server.address)
    inode, before = sound.open(b"f", os.O_RDWR), servers.holdings(server.pid)
    client = connect(root / "faulty", server=server.address, slots=SLOTS, stage_bytes=STAGE_BYTES)
    faulty = Faulty(client, server.address, root / "faulty", seed=0)
    while faulty.sent < TOTAL:
        faulty.start_again()
        extents = scattered(chance, inode, len(data))
        sound.send(extents)
        faulty.ring_entries(900)
        assert sound.receive(extents) == expected(data, extents)
        assert client.shared.bytes.find(SECRET[:12], Area.METADATA_STAGING) < 0
        assert not any(str(outside) in name for name in servers.descriptors(server.pid))
        faulty.control_messages(100)
        faulty.greeting()
        offset = chance.randrange(len(data) - 99)
        data[offset : offset + 99] = content = chance.randbytes(99)
        assert sound.write(inode, offset, content) == 99
    own = next(found for found in server.stat()["clients"] if found["id"] == 2)
    assert own["errors"] > TOTAL / 10
    assert own["requests"] - own["errors"] > TOTAL / 20
    assert min(own["bytes_read"], own["bytes_written"]) > TOTAL
    client.close()
    wait_until(lambda: servers.holdings(server.pid)[1:] == before[1:])
    assert not any(str(root / "faulty") in name for name in servers.descriptors(server.pid))
    assert (root / "sound/f").read_bytes() == data
    assert {path: path.stat().st_ctime_ns for path in changed_ns} == changed_ns
