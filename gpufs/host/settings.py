"""A mount's settings: checking what the user gave, and fitting the rest to the machine."""

import math
import operator
import re
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from gpufs.device.layout import WAYS
from rpc_server.wire.cgroups import usable_cpus
from rpc_server.wire.protocol import MAX_RECORDS, MAX_WORKERS, WRITE_SLOTS, Geometry, Verify, staging_stride
from rpc_server.wire.remote import Remote

MIN_PAGE_BYTES = 512
MAX_PAGE_BYTES = 2 << 20
MIN_PAGES = 64

_MAX_OPEN = MAX_RECORDS // 2
_MAX_TIMEOUT_S = 1e9
_MAX_STAGING_BYTES = 120 << 20
_CACHE_BYTES_A_RECORD = 64 << 10
_SPARE_RECORDS = 1024
_VERIFY = {False: Verify.NOTHING, True: Verify.ALL, "if-protected": Verify.PROTECTED}
_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?b|i?)|b?)\s*", re.IGNORECASE)


def parse_size(name: str, size: int | str) -> int:
    """Bytes. KiB, MiB, GiB and TiB, or the bare letters, are powers of 1024; kB, MB, GB and TB of 1000."""
    if not isinstance(size, str):
        return whole_number(name, size)
    match = _SIZE.fullmatch(size)
    if match is None:
        raise ValueError(f'{name} must be a number of bytes or text such as "512MiB" or "4GiB", not {size!r}')
    number, letter, ending = match.groups()
    unit = (1000 if ending.lower() == "b" else 1024) ** ("kmgt".index(letter.lower()) + 1) if letter else 1
    return int(Fraction(number) * unit)


def format_size(size_bytes: float) -> str:
    power = min(4, max(0, int(size_bytes).bit_length() - 1) // 10)
    return f"{size_bytes / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def whole_number(name: str, value: Any) -> int:
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    return operator.index(value)


def within(name: str, value: Any, most: int) -> int:
    if not 1 <= whole_number(name, value) <= most:
        raise ValueError(f"{name} must be from 1 to {most}, not {value}")
    return int(value)


def default_workers() -> int:
    """Two CPUs are left for the user's own thread and the server's slow calls. Sixteen workers fill any link."""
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
    verify: Verify = Verify.NOTHING
    server: str | None = None  # The address of a shared one.
    remote: Remote | None = None
    # Only tests and measurements change these.
    slots: int = 384
    long_read_slots: int = 160  # A verified stream needs this many. With many more, any stream slows.
    stage_bytes: int = 128 << 10
    first_ticket: int = 0
    spare_records: int | None = None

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
    def geometry(self) -> Geometry:
        slots = self.read_slots + (0 if self.readonly else min(self.read_slots, WRITE_SLOTS))
        spare = self.spare_records  # For closed files, whose pages stay cached while they have a record.
        if spare is None:
            spare = max(_SPARE_RECORDS, self.cache_bytes // _CACHE_BYTES_A_RECORD)
        records = min(self.max_open + spare, MAX_RECORDS)
        options = self.readonly, self.direct_io, int(self.verify)
        return Geometry(min(self.workers, slots), slots, self.slot_bytes, records, *options)


def check_settings(
    cache_size: int | str,
    page_size: int | str,
    readonly: bool,
    workers: int,
    timeout: float,
    max_open: int,
    direct_io: bool,
    verify: bool | str = False,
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
