"""A mount's counters."""

from dataclasses import astuple, dataclass, fields

from gpufs.device.layout import COUNTER_SHARDS, LINE_BYTES, Counter, State
from gpufs.host.memory import SharedMemory
from gpufs.host.tables import Tables
from rpc_server.wire.protocol import Area, Header


@dataclass(frozen=True, kw_only=True)
class Stats:
    """Running totals since the mount. Subtract an earlier one to see what happened in between.

    Where an array's rows are cached, each counts as a page does.
    """

    hits: int
    """Pages that a call found in the cache, or that another warp was already fetching."""
    misses: int
    """Pages that a call asked the server for."""
    bypasses: int
    """Misses that were not cached, because every frame that could have held the page was in use."""
    evictions: int
    """Pages that gave up their frame to another."""
    requests: int
    """Round trips to the server. One carries up to 32 pages."""
    bytes_fetched: int
    bytes_written: int
    """Written back to the host."""
    opens: int
    read_ahead: int
    """Pages that were fetched before any call asked for them. They are no `misses`."""
    blocks_verified: int
    """Blocks of protected files that passed their check on the GPU."""
    bad_blocks: int
    """Times that one failed it."""
    blocks_rebuilt: int
    """Blocks of volumes that the server worked out from parity."""
    blocks_repaired: int
    """Bad blocks of volumes that it wrote anew."""

    def __sub__(self, earlier: "Stats") -> "Stats":
        if not isinstance(earlier, Stats):
            return NotImplemented
        changes = zip(fields(self), astuple(self), astuple(earlier), strict=True)
        return Stats(**{field.name: now - then for field, now, then in changes})


def read_stats(tables: Tables, shared: SharedMemory) -> Stats:
    shards = tables.backend.read(tables.fs.state + State.COUNTERS, COUNTER_SHARDS * LINE_BYTES // 8)
    totals = shards.reshape(COUNTER_SHARDS, -1).sum(axis=0)
    on_device = {counter.name.lower(): int(totals[counter // 8]) for counter in Counter}
    words = Header.BLOCKS_REBUILT, Header.BLOCKS_REPAIRED
    of_server = {word.name.lower(): shared[Area.HEADER + word] for word in words}
    return Stats(**on_device, **of_server)
