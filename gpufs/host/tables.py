"""A mount's GPU memory, as the host sets it up, reads and changes it. `device.layout` defines it."""

import contextlib
import errno
import mmap
from collections import deque
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from gpufs.backend import Backend
from gpufs.device.layout import (
    FD_MASK,
    FD_SHIFT,
    FDS_A_MOUNT,
    INODE_MASK,
    INODE_SHIFT,
    SET_BYTES,
    WHOLE_WARP,
    Descriptor,
    Detail,
    Fs,
    Inode,
    Set,
    State,
)
from gpufs.device.tables.descriptors import detail_address, word_offset
from gpufs.device.tables.row_frames import index_bytes
from gpufs.host.memory import HostMemory
from gpufs.host.settings import Settings
from gpufs.units import format_size
from rpc_server.wire.protocol import METADATA_SLOTS, staging_stride

Inodes = dict[Inode, NDArray[np.int64]]  # The columns of one table, which is their `base`.

_word_offset, _detail_address = cast(Any, word_offset).py_func, cast(Any, detail_address).py_func

# The ranges of fds, each by its first. A freed one is used last. None starts at 0, where Linux's descriptors are.
_free_fds = deque(range(FDS_A_MOUNT, FD_MASK, FDS_A_MOUNT))
_taken_fds: set[tuple[int, mmap.mmap]] = set()


def _take_fds(memory: mmap.mmap) -> int:
    """Return the first of a range of fds that is a mount's own until its memory is closed. Each step is atomic."""
    for first, its_memory in _taken_fds.copy():
        with contextlib.suppress(KeyError):
            if its_memory.closed:
                _taken_fds.remove((first, its_memory))
                _free_fds.append(first)
    try:
        first = _free_fds.popleft()
    except IndexError:
        raise OSError(errno.EMFILE, f"a process may have {FD_MASK // FDS_A_MOUNT} mounts open; close one") from None
    _taken_fds.add((first, memory))
    return first


def bookkeeping(settings: Settings) -> dict[str, int]:
    """The bytes of each part of GPU memory but the pages, by its name."""
    sizes = {
        "state": State.DESCRIPTORS + (8 + Detail.BYTES) * settings.max_open,
        "inodes": settings.geometry.inodes * Inode.BYTES,
        "sets": settings.set_count * Set.BYTES,
        "frames": settings.set_count * SET_BYTES + sum(index_bytes(settings.cache_bytes)),
        "masks": 0 if settings.readonly else settings.cache_bytes // 8,
        "verify_buffers": settings.read_slots * staging_stride(settings.slot_bytes) if settings.verify else 0,
        "pin_checksums": 8 * settings.max_open if settings.verify else 0,
    }
    return {part: size + -size % 512 for part, size in sizes.items()}


class Tables:
    """The GPU's tables. No method waits for running kernels, and the memory lasts until the backend closes."""

    def __init__(self, backend: Backend, settings: Settings, shared: HostMemory) -> None:
        self.backend = backend
        sizes = bookkeeping(settings)
        zeroed_bytes = sum(sizes.values())
        try:
            address = backend.allocate(zeroed_bytes + settings.cache_bytes, zeroed_bytes)
        except MemoryError as error:
            needed = f"{format_size(zeroed_bytes + settings.cache_bytes)} on the {backend.name}"
            raise MemoryError(f"gpufs cannot allocate {needed} ({error}); lower cache_size") from None
        addresses = {}
        for part, size in sizes.items():
            addresses[part] = address if size else 0
            address += size
        long_slots = settings.slots if settings.direct_io else settings.long_read_slots  # A disk uses no CPU cache.
        constants = {
            State.FIRST_FD: _take_fds(shared.bytes),
            State.VERIFY_BUFFERS: addresses.pop("verify_buffers"),
            State.PIN_CHECKSUMS: addresses.pop("pin_checksums"),
            State.LONG_READ_SLOTS: min(long_slots, settings.read_slots),
            State.FIRST_PREFETCH_SLOT: METADATA_SLOTS + settings.waited_slots,
            State.PREFETCH_SLOTS: settings.prefetch_slots,
        }
        self.fs = Fs(
            team=WHOLE_WARP,
            **addresses,
            pages=address,
            host=shared.pin(backend),
            set_count=settings.set_count,
            set_inverse=(1 << 62) // settings.set_count,
            page_shift=settings.page_bytes.bit_length() - 1,
            slots=settings.read_slots,
            workers=settings.geometry.workers,
            stage_bytes=settings.slot_bytes,
            max_open=settings.max_open,
            index_mask=(1 << (settings.max_open - 1).bit_length()) - 1,
            timeout_ns=max(1, int(settings.timeout_s * 1e9)),
        )
        self._store(self.fs.state + State.FS, *self.fs)
        for field, value in constants.items():
            self[field] = value

    def _store(self, address: int, *words: int) -> None:
        self.backend.write(address, np.array(words, np.int64))

    def __getitem__(self, offset: int) -> int:
        """A word of the State."""
        return int(self.backend.read(self.fs.state + offset, 1)[0])

    def __setitem__(self, offset: int, word: int) -> None:
        self._store(self.fs.state + offset, word)

    def descriptor(self, fd: int) -> int:
        """The descriptor's word."""
        return self[State.DESCRIPTORS + _word_offset(self.fs, fd)]

    def is_open(self, fd: int) -> bool:
        """Whether no one has closed a descriptor. If a kernel has, its Detail may be another's by now."""
        word = self.descriptor(fd)
        return bool(word & Descriptor.OPEN) and word >> FD_SHIFT == fd

    def add_flag(self, fd: int, flag: int) -> None:
        """Change a descriptor that no kernel knows of yet."""
        self[State.DESCRIPTORS + _word_offset(self.fs, fd)] = self.descriptor(fd) | flag

    def set_detail(self, fd: int, first: Detail, *words: int) -> None:
        self._store(_detail_address(self.fs, fd) + first, *words)

    def set_pin_checksums(self, fd: int, address: int) -> None:
        self._store(self[State.PIN_CHECKSUMS] + _word_offset(self.fs, fd), address)

    def inode(self, fd: int) -> tuple[int, dict[Inode, int]]:
        """The number of an open descriptor's inode, and its fields."""
        inode = (self.descriptor(fd) >> INODE_SHIFT) & INODE_MASK
        words = self.backend.read(self.fs.inodes + inode * Inode.BYTES, Inode.BYTES // 8)
        return inode, {field: int(words[field // 8]) for field in Inode if field != Inode.BYTES}

    def size_if_writing(self, inode: int) -> int:
        """A file's size with its unwritten bytes, or 0 if the host's file lacks none."""
        if inode >= self[State.INODE_END]:
            return 0
        words = self.backend.read(self.fs.inodes + inode * Inode.BYTES, Inode.BYTES // 8)
        return int(words[Inode.SIZE // 8]) if words[Inode.WRITING // 8] else 0

    def inodes(self) -> Inodes:
        """A copy of each field of the inodes that were ever used."""
        count = self[State.INODE_END]
        table = self.backend.read(self.fs.inodes, count * Inode.BYTES // 8).reshape(count, Inode.BYTES // 8)
        return {field: table[:, field // 8] for field in Inode if field != Inode.BYTES}
