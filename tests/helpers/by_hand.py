"""The ring protocol by hand, with no GPU and no simulator."""

import os
import struct
import time

from servers import fork_private
from support import ThreadedServer, effort

from gpufs.host.memory import SharedMemory
from rpc_server.wire.client import PrivateServer, SharedServer
from rpc_server.wire.protocol import (
    HINT_ENTRIES,
    HINT_RING_BYTES,
    MAX_SLOTS,
    METADATA_SLOTS,
    METADATA_STAGE_BYTES,
    PATH_BYTES,
    RING_BYTES,
    SEQUENCE_MASK,
    SEQUENCE_SHIFT,
    SLOT_BYTES,
    Area,
    Extent,
    Geometry,
    Mark,
    Op,
    Slot,
    Status,
    staging_stride,
)


class Client:
    """A mount. An extent is an inode, an offset and a length. A request's are staged end to end."""

    def __init__(self, root, store=None, *, process=False, server=None, slots=8, stage_bytes=128 << 10, **options):
        self.geometry = Geometry(slots=slots, stage_bytes=stage_bytes, **{"workers": 1, "inodes": 8} | options)
        self.shared = SharedMemory(self.geometry)
        self._root_fd = os.open(root, os.O_PATH)
        arguments = self.shared.fd, self._root_fd, self.geometry
        self._start_process = effort(fork_private, PrivateServer)
        try:
            if server:
                self.server = SharedServer(server, 20, *arguments)
            else:
                self.server = self._start_process(*arguments) if process else ThreadedServer(*arguments, store)
        except OSError:
            self._release()
            raise
        self._tickets = [0] * (1 + self.geometry.workers)
        self._hints = 0
        self._sent = {}

    def call(self, method, *arguments):
        return self.server.call(method, *arguments, timeout_s=20)

    def start(self, ticket=0, held=()):
        self.shared.rewind(ticket)
        self._tickets, self._hints = [ticket] * len(self._tickets), ticket
        self.call("start", ticket, list(held), 0)

    def total(self, name):
        return self.call("totals")[name]

    @property
    def workers(self):
        """The words of each worker for file data, if the server is in this process."""
        return self.server._session.workers.words[1:]

    @property
    def worker(self):
        return self.workers[0]

    def replace_server(self):
        self.server.stop(10)
        self.server = self._start_process(self.shared.fd, self._root_fd, self.geometry)

    def close(self):
        if self.shared.bytes.closed:
            return
        self.server.stop(10)
        self._release()

    def _release(self):
        self.shared.close()
        os.close(self._root_fd)

    def post(self, ring, *slots):
        """Put slots in a ring. The first is stored last, so that the server finds them all at once."""
        entries = []
        for slot in slots:
            place = Area.RINGS + ring * RING_BYTES + 8 * (self._tickets[ring] % MAX_SLOTS)
            self._tickets[ring] = (self._tickets[ring] + 1) & SEQUENCE_MASK
            entries.append((place, self._tickets[ring] << SEQUENCE_SHIFT | slot))
            self._sent[slot] = self._tickets[ring] << SEQUENCE_SHIFT | ring << 1
        for place, entry in reversed(entries):
            self.shared[place] = entry

    def submit(self, slot, *words, ring=1):
        struct.pack_into(f"{len(words)}q", self.shared.bytes, Area.SLOTS + slot * SLOT_BYTES, *words)
        self.post(ring if slot >= METADATA_SLOTS else 0, slot)

    def is_done(self, slot):
        return self.field(slot, Slot.DONE) & ~1 == self._sent[slot]

    def field(self, slot, offset):
        return self.shared[Area.SLOTS + slot * SLOT_BYTES + offset]

    def wait(self, slot):
        deadline = time.monotonic() + 20
        while not self.is_done(slot):
            assert time.monotonic() < deadline
            os.sched_yield()

    def ask(self, ring, *words):
        """Make a request in a ring's first slot, and return its first result."""
        self.submit(ring * METADATA_SLOTS, *words)
        self.wait(ring * METADATA_SLOTS)
        return self.field(ring * METADATA_SLOTS, Slot.RESULTS)

    def open(self, path, flags=os.O_RDONLY, length=None):
        self.stage_paths(0, path)
        reply = self.ask(0, Op.OPEN, 0, flags, len(path) if length is None else length)
        return reply if reply < 0 else reply & ~Mark.CHANGED  # This client caches nothing.

    def stage_paths(self, slot, *paths):
        for index, path in enumerate(paths):
            start = Area.METADATA_STAGING + slot * METADATA_STAGE_BYTES + index * PATH_BYTES
            self.shared.bytes[start : start + len(path)] = path

    def on_path(self, op, path, second=b""):
        """Ask for an UNLINK, a RENAME or a MKDIR, or for the first name of a LIST."""
        self.stage_paths(0, path, second)
        return self.ask(0, op, 0, len(second), len(path))

    def names(self, path):
        """All the names in a folder, or a negative errno."""
        names, start = [], Area.METADATA_STAGING + PATH_BYTES
        self.stage_paths(0, path)
        while (length := self.ask(0, Op.LIST, 0, len(names), len(path))) > 0:
            names.append(self.shared.bytes[start : start + length])
        return length or names

    def contents(self, path):
        """The start of a file, or the negative errno of its open."""
        inode = self.open(path)
        if inode < 0:
            return inode
        (data,) = self.read([(inode, 0, 4096)])
        self.release(inode)
        return data

    def release(self, inode):
        assert self.ask(0, Op.CLOSE, 0, inode, 1) == 0

    def staging(self, index):
        return Area.STAGING + index * staging_stride(self.geometry.stage_bytes)

    def send(self, extents, index=0, op=Op.READ, ring=1):
        words, place = [], 0
        for inode, offset, length in extents:
            words += offset, inode | length << Extent.LENGTH_SHIFT | place << Extent.STAGE_SHIFT
            place += length
        self.submit(METADATA_SLOTS + index, op, len(extents), *words, ring=ring)

    def counts(self, extents, index=0):
        slot = METADATA_SLOTS + index
        self.wait(slot)
        if self.field(slot, Slot.DONE) & 1 == Status.WHOLE:
            return [length for _, _, length in extents]
        return [self.field(slot, Slot.RESULTS + 8 * lane) for lane in range(len(extents))]

    def receive(self, extents, index=0):
        """Each extent's bytes, or its negative errno."""
        rows, place = [], self.staging(index)
        for count, (_, _, length) in zip(self.counts(extents, index), extents, strict=True):
            rows.append(count if count < 0 else self.shared.bytes[place : place + count])
            assert count < 0 or self.shared.bytes[place + count : place + length] == bytes(length - count)
            place += length
        return rows

    def read(self, extents, index=0):
        self.send(extents, index)
        return self.receive(extents, index)

    def write(self, inode, offset, data):
        self.shared.bytes[self.staging(0) : self.staging(0) + len(data)] = data
        self.send([(inode, offset, len(data))], op=Op.WRITE)
        return self.counts([(inode, offset, len(data))])[0]

    def hint(self, inode, first_unit, units):
        place = Area.HINTS + HINT_RING_BYTES + 16 * (self._hints % HINT_ENTRIES)
        self._hints = (self._hints + 1) & SEQUENCE_MASK
        self.shared[place + 8] = first_unit << 20 | inode
        self.shared[place] = self._hints << SEQUENCE_SHIFT | units


def scattered(rng, inode, size, most_bytes=4096):
    """A request of 32 extents or fewer, at any alignment, that end within `size`. Some continue the one before."""
    extents = []
    for _ in range(rng.randint(1, 32)):
        length = rng.choice([0, 1, 160, 511, most_bytes, rng.randint(1, most_bytes)])
        follows = extents and rng.random() < 0.2 and sum(extents[-1][1:]) + length <= size
        extents.append((inode, sum(extents[-1][1:]) if follows else rng.randint(0, size - length), length))
    return extents


def expected(data, extents):
    return [bytes(data[offset : offset + length]) for _, offset, length in extents]
