"""The parts of the cache that open arrays have reserved. `device.tables.reserves` marks them."""

import errno
import os
from typing import NamedTuple

from gpufs.device.codes import Service
from gpufs.device.layout import MAX_OWNER, WAYS
from gpufs.host.calls import HostCalls, Opened
from gpufs.threads import Turns
from gpufs.units import format_size

_WARPS = 256


class _Reserve(NamedTuple):
    file: Opened
    size_bytes: int


class Reserves:
    """A mount's reserves, each with a number from 1. Any thread may call it."""

    def __init__(self, calls: HostCalls, cache_bytes: int) -> None:
        self._calls = calls
        self._most_bytes = cache_bytes // WAYS * (WAYS - 1)
        self._by_owner: dict[int, _Reserve] = {}
        self._turns = Turns("the reserving of cache")

    def add(self, file: Opened, size_bytes: int) -> int:
        """Count a descriptor's reserve until it is removed, and return its number; or 0 if it is empty."""
        return self._turns.run(self._add, _Reserve(file, size_bytes)) if size_bytes else 0

    def take_ways(self, owner: int) -> None:
        """Mark a reserve in the cache, once the GPU knows its array."""
        if owner:
            file, size_bytes = self._by_owner[owner]
            frames = -(-size_bytes >> self._calls.tables.fs.page_shift)
            self._calls.serve("array", Service.RESERVE, file.fd, frames, file.path, _WARPS)

    def deal_again(self, owner: int) -> None:
        """Spread a reserve over the sets of an array that has grown."""
        self._calls.serve("array", Service.END_RESERVE, owner, 0, self._by_owner[owner].file.path, _WARPS)
        self.take_ways(owner)

    def remove(self, fd: int) -> None:
        for owner, (file, _) in self._by_owner.copy().items():
            if file.fd == fd:
                self._calls.wait_for_abandoned()  # Such as the kernel of its `take_ways`.
                self._calls.serve("close", Service.END_RESERVE, owner, 0, file.path, _WARPS)
                del self._by_owner[owner]

    def _add(self, reserve: _Reserve) -> int:
        others, name = self._by_owner.copy(), os.fsdecode(reserve.file.path)
        left_bytes = self._most_bytes - sum(other.size_bytes for other in others.values())
        if reserve.size_bytes > left_bytes:
            sizes = f"{format_size(reserve.size_bytes)}, and only {format_size(left_bytes)} is left"
            advice = "reserves may take seven eighths of cache_size in all"
            raise OSError(errno.ENOMEM, f"array: reserve asks for {sizes}; {advice}", name)
        if len(others) == MAX_OWNER:
            raise OSError(errno.ENOMEM, f"array: at most {MAX_OWNER} open arrays of a mount may have a reserve", name)
        owner = min(set(range(1, MAX_OWNER + 1)) - others.keys())
        self._by_owner[owner] = reserve
        return owner
