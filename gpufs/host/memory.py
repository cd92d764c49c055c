"""A mount's host memory, which kernels reach over the link."""

import errno
import mmap
import os
import threading

import numpy as np

from gpufs.backend import Backend
from gpufs.units import format_size
from rpc_server.wire import protocol
from rpc_server.wire.linux import sealed_memory
from rpc_server.wire.names import NameTable
from rpc_server.wire.placement import ANYWHERE, Cpus, keep_to
from rpc_server.wire.protocol import SEQUENCE_SHIFT, SLOT_BYTES, Area, Geometry, Header, Slot


def _allocate_near(memory: mmap.mmap, cpus: Cpus) -> None:
    """Have Linux allocate a new mapping's pages on the NUMA node of these CPUs, by touching each from there.

    Docker's default filter forbids `mbind`. A touch needs no right, obeys the cpuset and any policy from `numactl`, and
    takes the next nearest memory if the node has none free. Pinning then keeps the pages where they are.
    """

    def touch() -> None:
        keep_to(cpus)
        for offset in range(0, len(memory), mmap.PAGESIZE):
            memory[offset] = 0

    thread = threading.Thread(target=touch, name="gpufs-placement", daemon=True)
    try:
        thread.start()
    except RuntimeError:  # There is no room for a thread, so the pages go where they are first used.
        return
    thread.join()


class HostMemory:
    """A mapping whose words are indexed by their offsets in bytes. A forked child does not inherit it."""

    def __init__(self, size_bytes: int, fd: int = -1, near: Cpus = ANYWHERE, start: int = 0) -> None:
        self.bytes = mmap.mmap(fd, size_bytes + -size_bytes % mmap.PAGESIZE, offset=start)
        self.bytes.madvise(mmap.MADV_DONTFORK)
        if near:
            _allocate_near(self.bytes, near)
        self._words = np.frombuffer(self.bytes, np.int64)

    def __getitem__(self, offset: int) -> int:
        return self._words.item(offset // 8)

    def __setitem__(self, offset: int, word: int) -> None:
        self._words[offset // 8] = word

    @property
    def address(self) -> int:
        return self._words.ctypes.data

    def pin(self, backend: Backend) -> int:
        """Let kernels reach it until the backend closes, and return the address that they use."""
        try:
            return backend.share(self.address, len(self.bytes))
        except (MemoryError, OSError) as error:
            advice = "raise `ulimit -l`, or lower page_size if it is above 128 KiB"
            message = f"gpufs cannot pin {format_size(len(self.bytes))} ({error}); {advice}"
            raise OSError(errno.ENOMEM, message) from None

    def close(self) -> None:
        del self._words
        self.bytes.close()


def _make_memfd(size_bytes: int) -> int:
    try:
        return sealed_memory(size_bytes)
    except OSError as error:
        if error.errno != errno.EFBIG:
            raise
        cause = f"gpufs shares {format_size(size_bytes)} of memory with its server, which Linux counts as a file"
        raise OSError(errno.EFBIG, f"{cause}; raise `ulimit -f`") from None


class SharedMemory(HostMemory):
    """What the server maps too: a sealed memfd, which needs neither /dev/shm nor a name. `protocol` lays it out."""

    def __init__(self, geometry: Geometry, near: Cpus = ANYWHERE) -> None:
        self.fd = _make_memfd(NameTable(-1, geometry).end)
        try:
            super().__init__(geometry.pinned_bytes, self.fd, near)
        except BaseException:
            os.close(self.fd)
            raise
        self.names = NameTable(self.fd, geometry)
        self[Area.HEADER + Header.VERSION] = protocol.VERSION

    def rewind(self, ticket: int) -> None:
        """With both sides at rest, make every ring entry and DONE word older than this ticket."""
        sequence = ticket << SEQUENCE_SHIFT
        self._words[Area.RINGS // 8 : Area.SLOTS // 8] = sequence
        self._words[(Area.SLOTS + Slot.DONE) // 8 : Area.METADATA_STAGING // 8 : SLOT_BYTES // 8] = sequence

    def close(self) -> None:
        super().close()
        os.close(self.fd)
