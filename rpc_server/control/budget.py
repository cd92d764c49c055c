"""How a shared server divides its descriptors and its memory.

ZeroMQ aborts the process if it cannot accept a connection. So files keep below a *ceiling* among the descriptors, and a
mount is admitted only if those above it cover all that it may need.
"""

import os
import resource
from collections.abc import Iterable
from typing import NamedTuple

from rpc_server.wire.cgroups import memory_room_bytes

_SPARE = 128  # For connections that are no mount, for the process itself, and for what calls open for a moment.
_USUAL_WORKERS = 16
_TABLE_BYTES = 2 << 30  # The largest composite takes three quarters of it.
_USUAL_CACHE_BYTES = 1 << 30


class Share(NamedTuple):
    """What one mount's composites may take. The defaults are a private server's."""

    max_fds: int = 1 << 31  # For the shards that are kept open, and as many again for the surveys under way.
    max_table_bytes: int = 1 << 62  # To keep track of shards and chunks.
    max_cache_bytes: int = 1 << 62  # For decoded chunks.


UNLIMITED = Share()


def _limit() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def _needed_by(mounts: Iterable[int]) -> int:
    """The descriptors, files apart, of mounts with these numbers of workers. A worker takes up to three."""
    return _SPARE + sum(3 * workers + 16 for workers in mounts)


def ceiling_for(max_clients: int) -> int:
    limit, needed = _limit(), _needed_by([_USUAL_WORKERS] * max_clients)
    return limit - min(max(needed, limit // 8), limit // 2)


def files_a_mount(ceiling: int) -> int:
    """How many files and sidecars a mount may open: half of the descriptors for files."""
    return ceiling // 2


def share_of_a_mount(ceiling: int) -> Share:
    """Allow an eighth as many descriptors again as for files, and a cache of an eighth of the server's memory."""
    memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if (room_bytes := memory_room_bytes()) is not None:
        memory_bytes = min(memory_bytes, room_bytes)
    return Share(max(1, files_a_mount(ceiling) // 8), _TABLE_BYTES, max(_USUAL_CACHE_BYTES, memory_bytes // 8))


def covers(ceiling: int, mounts: Iterable[int]) -> bool:
    """Whether mounts with these numbers of workers fit above the ceiling together."""
    return _needed_by(mounts) <= _limit() - ceiling
