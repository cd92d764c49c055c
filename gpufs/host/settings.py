"""A mount's settings: checking what the user gave, and fitting the rest to the machine."""

import math
from dataclasses import dataclass

from gpufs.device.layout import MOST_PREFETCHES, WAYS
from gpufs.units import format_size, parse_size, within
from rpc_server.wire.cgroups import usable_cpus
from rpc_server.wire.protocol import MAX_INODES, MAX_WORKERS, WRITE_SLOTS, Geometry, Verify, staging_stride
from rpc_server.wire.remote import Remote
from rpc_server.wire.topology import NO_NODE

MIN_PAGE_BYTES = 512
MAX_PAGE_BYTES = 2 << 20
MIN_PAGES = 64

_MAX_OPEN = MAX_INODES // 2
_MAX_TIMEOUT_S = 1e9
_MAX_STAGING_BYTES = 120 << 20
_PREFETCH_BYTES = 4 << 20  # Of staging.
_CACHE_BYTES_PER_INODE = 64 << 10
_SPARE_INODES = 1024
_VERIFY = {False: Verify.NOTHING, True: Verify.ALL, "if-protected": Verify.PROTECTED}


def default_workers() -> int:
    """Leave two CPUs for the user's own thread and metadata requests. Sixteen workers fill any link."""
    return max(1, min(usable_cpus() - 2, 16))


@dataclass(frozen=True)
class Settings:
    cache_bytes: int
    page_bytes: int
    readonly: bool
    workers: int
    timeout_s: float
    max_open: int
    direct_io: bool = False
    verify: Verify = Verify.PROTECTED
    host_cache_bytes: int = 1 << 30  # For decoded chunks.
    server: str | None = None  # The address of a shared one.
    remote: Remote | None = None
    gpu_node: int = NO_NODE  # The NUMA node that the mount's memory and workers are to be near.
    # Only tests and measurements change these.
    slots: int = 384
    long_read_slots: int = 160  # A verified stream needs this many. With many more, any stream slows.
    stage_bytes: int = 128 << 10
    first_ticket: int = 0
    spare_inodes: int | None = None

    @property
    def set_count(self) -> int:
        return self.cache_bytes // self.page_bytes // WAYS

    @property
    def slot_bytes(self) -> int:
        return max(self.stage_bytes, self.page_bytes)

    @property
    def read_slots(self) -> int:
        room = _MAX_STAGING_BYTES // staging_stride(self.slot_bytes)
        return min(self.slots, max(room - WRITE_SLOTS, room // 2))

    @property
    def waited_slots(self) -> int:
        """Those for reads and those for writes. The slots of prefetches follow them."""
        return self.read_slots + (0 if self.readonly else min(self.read_slots, WRITE_SLOTS))

    @property
    def prefetch_slots(self) -> int:
        return min(self.slots, MOST_PREFETCHES, _PREFETCH_BYTES // self.slot_bytes)

    @property
    def geometry(self) -> Geometry:
        workers, slots = min(self.workers, self.waited_slots), self.waited_slots + self.prefetch_slots
        spare = self.spare_inodes  # For closed files, whose pages stay cached while they have an inode.
        if spare is None:
            spare = max(_SPARE_INODES, self.cache_bytes // _CACHE_BYTES_PER_INODE)
        inodes = min(self.max_open + spare, MAX_INODES)
        options = self.readonly, self.direct_io, int(self.verify), self.gpu_node
        return Geometry(workers, slots, self.slot_bytes, inodes, *options)


def check_settings(
    cache_size: int | str,
    page_size: int | str,
    readonly: bool,
    workers: int,
    timeout: float,
    max_open: int,
    direct_io: bool,
    verify: bool | str,
) -> Settings:
    if verify not in tuple(_VERIFY):
        raise ValueError(f'verify must be True, False or "if-protected", not {verify!r}')
    page_bytes = parse_size("page_size", page_size)
    if not MIN_PAGE_BYTES <= page_bytes <= MAX_PAGE_BYTES or page_bytes & (page_bytes - 1):
        raise ValueError(f'page_size must be a power of two from 512 to "2MiB", not {page_bytes} bytes')
    cache_bytes = parse_size("cache_size", cache_size)
    if cache_bytes < MIN_PAGES * page_bytes:
        least = format_size(MIN_PAGES * page_bytes)
        raise ValueError(f"cache_size must hold {MIN_PAGES} pages, which is {least}, and is {cache_bytes} bytes")
    if timeout is None:
        raise TypeError("timeout is a number of seconds, not None, since every wait must end; give a large one")
    if isinstance(timeout, str) or not (math.isfinite(timeout) and 0 < timeout <= _MAX_TIMEOUT_S):
        raise ValueError(f"timeout must be a positive, finite number of seconds, not {timeout!r}")
    return Settings(
        cache_bytes=cache_bytes - cache_bytes % (WAYS * page_bytes),
        page_bytes=page_bytes,
        readonly=bool(readonly),
        workers=within("workers", workers, MAX_WORKERS),
        timeout_s=float(timeout),
        max_open=within("max_open", max_open, _MAX_OPEN),
        direct_io=bool(direct_io),
        verify=_VERIFY[verify],
    )
