"""Setting up a mount's two memories: the one it shares with its server, and the GPU's."""

import errno
import mmap
import os

import numpy as np

from gpufs.backend import Backend
from gpufs.device.layout import SET_BYTES, WHOLE_WARP, Detail, Fs, Inode, Set, State
from gpufs.host.settings import Settings
from gpufs.units import format_size
from rpc_server.wire import protocol
from rpc_server.wire.linux import sealed_memory
from rpc_server.wire.names import NameTable
from rpc_server.wire.protocol import SEQUENCE_SHIFT, SLOT_BYTES, Area, Geometry, Header, Slot, staging_stride


class SharedMemory:
    """A sealed memfd, which needs neither /dev/shm nor a name. `rpc_server.wire.protocol` lays it out."""

    def __init__(self, geometry: Geometry) -> None:
        self.fd = sealed_memory(NameTable(-1, geometry).end)
        try:
            self.names = NameTable(self.fd, geometry)
            self.bytes = mmap.mmap(self.fd, geometry.pinned_bytes)
        except BaseException:
            os.close(self.fd)
            raise
        self.bytes.madvise(mmap.MADV_DONTFORK)
        self._words = np.frombuffer(self.bytes, np.int64)
        self.address: int = self._words.ctypes.data
        self[Area.HEADER + Header.VERSION] = protocol.VERSION

    def __getitem__(self, offset: int) -> int:
        return int(self._words[offset // 8])

    def __setitem__(self, offset: int, word: int) -> None:
        self._words[offset // 8] = word

    def rewind(self, ticket: int) -> None:
        """With both sides at rest: make every ring entry and DONE word older than this ticket."""
        self._words[Area.RINGS // 8 : Area.SLOTS // 8] = ticket << SEQUENCE_SHIFT
        self._words[(Area.SLOTS + Slot.DONE) // 8 : Area.METADATA_STAGING // 8 : SLOT_BYTES // 8] = (
            ticket << SEQUENCE_SHIFT
        )

    def close(self) -> None:
        del self._words
        self.bytes.close()
        os.close(self.fd)


def bookkeeping(settings: Settings) -> dict[str, int]:
    """The bytes of each part of GPU memory but the pages, by its name."""
    sizes = {
        "state": State.DESCRIPTORS + (8 + Detail.BYTES) * settings.max_open,
        "files": settings.geometry.inodes * Inode.BYTES,
        "sets": settings.set_count * Set.BYTES,
        "frames": settings.set_count * SET_BYTES,
        "masks": 0 if settings.readonly else settings.cache_bytes // 8,
        "landings": settings.read_slots * staging_stride(settings.slot_bytes) if settings.verify else 0,
        "pin_checksums": 8 * settings.max_open if settings.verify else 0,
    }
    return {part: -(-size // 512) * 512 for part, size in sizes.items()}


def set_up_device(backend: Backend, settings: Settings, shared: SharedMemory) -> Fs:
    geometry = settings.geometry
    sizes = bookkeeping(settings)
    zeroed_bytes = sum(sizes.values())
    try:
        address = backend.allocate(zeroed_bytes + settings.cache_bytes, zeroed_bytes)
    except MemoryError as error:
        needed = format_size(zeroed_bytes + settings.cache_bytes)
        raise MemoryError(f"gpufs cannot allocate {needed} on the {backend.name} ({error}); lower cache_size") from None
    try:
        host = backend.share(shared.address, geometry.pinned_bytes)
    except (MemoryError, OSError) as error:
        advice = "raise `ulimit -l`, or lower page_size if it is above 128 KiB"
        raise OSError(
            errno.ENOMEM, f"gpufs cannot pin {format_size(geometry.pinned_bytes)} ({error}); {advice}"
        ) from None
    addresses = {}
    for part, size in sizes.items():
        addresses[part] = address if size else 0
        address += size
    long_read_slots = settings.slots if settings.direct_io else settings.long_read_slots  # A disk uses no CPU cache.
    constants = addresses.pop("landings"), addresses.pop("pin_checksums"), long_read_slots
    backend.write(addresses["state"] + State.LANDINGS, np.array(constants, np.int64))
    fs = Fs(
        team=WHOLE_WARP,
        **addresses,
        pages=address,
        host=host,
        set_count=settings.set_count,
        set_inverse=(1 << 62) // settings.set_count,
        page_shift=settings.page_bytes.bit_length() - 1,
        slots=settings.read_slots,
        workers=geometry.workers,
        stage_bytes=geometry.stage_bytes,
        max_open=settings.max_open,
        timeout_ns=max(1, int(settings.timeout_s * 1e9)),
    )
    backend.write(fs.state + State.FS, np.array(fs, np.int64))
    return fs
