"""Holding files in host memory, where warps read them with no server.

A pin is a read-only mapping of the file, registered with CUDA, so its bytes are the host's page cache itself. Where the
driver refuses that, it is a copy; so it is of a remote file or a volume, and on the simulator, whose process would die
of a truncated mapping.

A pin serves one descriptor until the mount sees the file change (`pinned.is_current`). The descriptor then reads as any
other does. Memory is given back only after the kernels that may read it have ended.
"""

import contextlib
import errno
import logging
import mmap
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from gpufs.cuda.gpu import Gpu
from gpufs.device.layout import TAG_MASK, Descriptor, Detail, Inode
from gpufs.device.values import NONE
from gpufs.host.calls import HostCalls, Opened
from gpufs.host.files.native_reads import read_natively
from gpufs.host.files.transfers import Transfer
from gpufs.threads import Turns
from gpufs.units import format_size
from rpc_server.wire import sidecars
from rpc_server.wire.cgroups import memory_room_bytes
from rpc_server.wire.protocol import BLOCK_BYTES, CHECKSUM_BYTES, PassedFd

_log = logging.getLogger("gpufs")


@dataclass
class _Pin:
    file: Opened
    start: int
    end: int | None  # None for the end of the file.
    changes: int = NONE  # Its inode's count of them when the bytes were pinned.
    memories: list[mmap.mmap] = field(default_factory=list)  # Its bytes; then their checksums, if it is protected.

    @property
    def name(self) -> str:
        return os.fsdecode(self.file.path)


class Pins:
    """A mount's pins. Any thread may call it."""

    def __init__(self, calls: HostCalls) -> None:
        self._calls, self._tables, self._backend = calls, calls.tables, calls.tables.backend
        self._turns = Turns("the pinning of a file")
        self._by_fd: dict[int, _Pin] = {}

    def add(self, file: Opened, start: int, end: int | None) -> None:
        """Pin the bytes from `start` to `end`, all that a descriptor will read. No kernel may know of it yet."""
        self._turns.run(self._add, _Pin(file, start - start % mmap.PAGESIZE, end))

    def remove(self, fd: int, wait: Callable[[], None]) -> None:
        """End a descriptor's pin, if it has one. `wait` waits for the kernels that may be reading by it."""
        if fd in self._by_fd:
            self._turns.run(self._remove, fd, wait)

    def renew(self, inode: int | None) -> None:
        """Pin this file, or every file, as it now is. One that no longer can be is read through the server."""
        self._turns.run(self._renew, inode)

    def follow(self, fd: int, end: int) -> None:
        """Renew a descriptor's pin, if it has one, and its file has changed or its bytes now end elsewhere."""
        if fd in self._by_fd:
            self._turns.run(self._follow, self._by_fd[fd], end)

    def _add(self, pin: _Pin) -> None:
        self._by_fd[pin.file.fd] = pin
        self._tables.set_detail(pin.file.fd, Detail.PIN_CHANGES, NONE)
        self._hold(pin)
        self._tables.add_flag(pin.file.fd, Descriptor.PINNED)

    def _remove(self, fd: int, wait: Callable[[], None]) -> None:
        self._withdraw(self._by_fd[fd], wait)
        del self._by_fd[fd]

    def _renew(self, inode: int | None) -> None:
        for pin in self._by_fd.values():
            if inode in (None, self._tables.inode(pin.file.fd)[0]):
                self._hold_anew(pin)

    def _follow(self, pin: _Pin, end: int) -> None:
        if (pin.end, pin.changes) != (end, self._tables.inode(pin.file.fd)[1][Inode.CHANGES]):
            pin.end = end
            self._hold_anew(pin)

    def _hold_anew(self, pin: _Pin) -> None:
        self._withdraw(pin, self._calls.wait)
        with contextlib.suppress(OSError):
            if self._tables.is_open(pin.file.fd):
                self._hold(pin)

    def close(self) -> None:
        """Release every pin, with the GPU at rest."""
        for pin in self._by_fd.values():
            self._release(pin)

    def _withdraw(self, pin: _Pin, wait: Callable[[], None]) -> None:
        pin.changes = NONE
        if self._tables.is_open(pin.file.fd):
            self._tables.set_detail(pin.file.fd, Detail.PIN_CHANGES, NONE)
        wait()
        self._release(pin)

    def _release(self, pin: _Pin) -> None:
        while pin.memories:
            memory = pin.memories.pop()
            self._backend.unshare(_address(memory))
            memory.close()

    def _hold(self, pin: _Pin) -> None:
        tables = self._tables
        changes = tables.inode(pin.file.fd)[1][Inode.CHANGES]  # Before WRITING: an open sets them the other way.
        inode, fields = tables.inode(pin.file.fd)
        if fields[Inode.WRITING] or fields[Inode.SCRATCH]:
            raise OSError(errno.EBUSY, "pin: this mount is writing the file; close its writable descriptors", pin.name)
        size, tag = fields[Inode.SIZE], fields[Inode.SOURCE] & TAG_MASK
        end = size if pin.end is None else pin.end
        if tag:
            end = max(end, min(size, sidecars.blocks_in(end) * BLOCK_BYTES))
        if end <= pin.start:
            return
        try:
            with self._calls.passed_fd(inode, PassedFd.READ) as fd:
                address = self._fetch(pin, end - pin.start) if fd is None else self._load(pin, fd, end)
            if tag:
                with (
                    contextlib.nullcontext()
                    if fd is None
                    else self._calls.passed_fd(inode, PassedFd.SIDECAR) as sidecar_fd
                ):
                    tables.set_pin_checksums(pin.file.fd, self._hold_checksums(pin, end, tag, sidecar_fd))
        except BaseException:
            self._release(pin)
            raise
        tables.set_detail(pin.file.fd, Detail.PIN_ADDRESS, address - pin.start, end)
        tables.set_detail(pin.file.fd, Detail.PIN_CHANGES, changes)  # Last: kernels may be running.
        pin.changes = changes

    def _load(self, pin: _Pin, fd: int, end: int) -> int:
        """Give the pin its memory, and return the address at which kernels see it."""
        if os.fstat(fd).st_size < end:
            raise OSError(errno.ESTALE, "pin: the file was truncated after it was opened", pin.name)
        size_bytes = end - pin.start
        with _naming_shortage(pin, size_bytes):
            self._check_room(size_bytes)
            if isinstance(self._backend, Gpu):
                try:
                    mapping = mmap.mmap(fd, size_bytes, prot=mmap.PROT_READ, offset=pin.start)
                    return self._register(pin, mapping, readonly=True)
                except (MemoryError, OSError) as error:  # Not every driver has read-only memory.
                    _log.info("pinning a copy of %r, since its mapping cannot be: %s", pin.name, error)
                    self._release(pin)
            return self._register(pin, _copy(fd, pin.start, size_bytes), readonly=False)

    def _fetch(self, pin: _Pin, size_bytes: int) -> int:
        """Fill the pin with a copy of a file that only the server can read, and return as `_load` does."""
        with _naming_shortage(pin, size_bytes):
            self._check_room(size_bytes)
            memory = mmap.mmap(-1, size_bytes, mmap.MAP_PRIVATE)
        count = Transfer(self._calls, pin.file, False, np.frombuffer(memory, np.uint8), pin.start, None).run()
        if count < size_bytes:
            raise OSError(errno.ESTALE, "pin: the file is shorter than its array", pin.name)
        with _naming_shortage(pin, size_bytes):
            return self._register(pin, memory, readonly=False)

    def _hold_checksums(self, pin: _Pin, end: int, tag: int, sidecar_fd: int | None) -> int:
        """Pin the checksums, and return as State.PIN_CHECKSUMS says. Those of a fetched copy are computed anew."""
        first = pin.start // BLOCK_BYTES
        blocks = sidecars.blocks_in(end) - first
        if sidecar_fd is not None:
            with _naming_shortage(pin, blocks * CHECKSUM_BYTES):
                checksums = _copy(sidecar_fd, sidecars.checksum_offset(first), blocks * CHECKSUM_BYTES)
        else:
            from rpc_server.wire.checksums import make_checksums  # It loads Numba's compiler for the CPU.

            checksums = mmap.mmap(-1, blocks * CHECKSUM_BYTES, mmap.MAP_PRIVATE)
            make_checksums(_address(pin.memories[0]), blocks, _address(checksums), tag, first)
        with _naming_shortage(pin, len(checksums)):
            return self._register(pin, checksums, readonly=False) - first * CHECKSUM_BYTES

    def _check_room(self, size_bytes: int) -> None:
        memories = [memory for other in self._by_fd.values() for memory in other.memories]
        mapped_bytes = sum(len(memory) for memory in memories if memoryview(memory).readonly)
        if size_bytes > (available := max(0, _available_bytes() - mapped_bytes)):
            raise MemoryError(f"only {format_size(available)} is available")

    def _register(self, pin: _Pin, memory: mmap.mmap, readonly: bool) -> int:
        pin.memories.append(memory)
        memory.madvise(mmap.MADV_DONTFORK)
        whole_pages = len(memory) + -len(memory) % mmap.PAGESIZE  # Warps load the last vector, or block, whole.
        return self._backend.share(_address(memory), whole_pages, readonly)


@contextlib.contextmanager
def _naming_shortage(pin: _Pin, size_bytes: int) -> Iterator[None]:
    try:
        yield
    except (MemoryError, OSError) as error:
        if isinstance(error, OSError) and error.errno == errno.ESTALE:
            raise OSError(errno.ESTALE, f"pin: {error.strerror}", pin.name) from None
        cause = f"cannot hold {format_size(size_bytes)} in host memory ({error})"
        raise OSError(errno.ENOMEM, f"pin: {cause}; open it without pin=True", pin.name) from None


def _address(memory: mmap.mmap) -> int:
    return int(np.frombuffer(memory, np.uint8).ctypes.data)


def _copy(fd: int, start: int, size_bytes: int) -> mmap.mmap:
    memory = mmap.mmap(-1, size_bytes, mmap.MAP_PRIVATE)
    if read_natively(fd, np.frombuffer(memory, np.uint8), start) < size_bytes:
        raise OSError(errno.ESTALE, "the file was truncated after it was opened")
    return memory


def _available_bytes() -> float:
    """How much more can be held before Linux would kill some process. The page cache counts, even where pinned."""
    limits = [float("inf")]
    with contextlib.suppress(OSError):
        limits += [int(kib) << 10 for kib in re.findall(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text())]
    if (room := memory_room_bytes()) is not None:
        limits.append(room)
    return min(limits)
