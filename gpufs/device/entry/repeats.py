"""The table by which a gather fetches a row once, however often its id comes.

The first lane to enter an item's offset *leads*: it reads the item, and marks its entry. Lanes that find the entry
*follow*: they wait for the mark, and copy from the leader's row of `out`. A warp reads the items that it leads before
it waits for any, and a leader is resident, so every wait ends.

An entry names its launch, and those of other launches count as free. So the table needs no clearing, and small launches
can share one. A follower whose entry is overwritten, or whose leader failed, reads for itself.
"""

from typing import NamedTuple

from gpufs.device.entry.batches import Batch, locate
from gpufs.device.layout import Fs
from gpufs.device.rpc.wait import LONGEST_PAUSE_NS, back_off
from gpufs.device.tables.rows import Rows
from gpufs.device.values import NONE, Address
from gpufs.device.warp.atomics import atomic_cas
from gpufs.device.warp.hashing import mix
from gpufs.device.warp.lanes import ballot, sync
from gpufs.device.warp.linkage import by_lane, by_warp
from gpufs.device.warp.memory import load_acquire
from gpufs.device.warp.primitives import WORD_BYTES

_READ, _FAILED = 1, 2
_ITEM_SHIFT, _LAUNCH_SHIFT = 2, 28
_ITEM_MASK = (1 << (_LAUNCH_SHIFT - _ITEM_SHIFT)) - 1

MOST_LAUNCHES = (1 << (63 - _LAUNCH_SHIFT)) - 1


class Repeats(NamedTuple):
    address: Address  # Or 0 for no table.
    slots: int  # A power of two, and at least twice the items.
    launch: int  # From 1 to MOST_LAUNCHES.


@by_lane
def _entry(table: Repeats, item: int) -> int:
    return table.launch << _LAUNCH_SHIFT | item << _ITEM_SHIFT


@by_lane
def enter(table: Repeats, batch: Batch, rows: Rows, item: int, offset: int) -> tuple[Address, int]:
    """Return the slot for an item at this offset, and the item that leads."""
    probe, free = mix(offset), 0
    while True:
        slot = table.address + (probe & (table.slots - 1)) * WORD_BYTES
        seen = atomic_cas(slot, free, _entry(table, item))
        if seen == free:
            return slot, item
        free = seen
        if seen >> _LAUNCH_SHIFT == table.launch:
            other = (seen >> _ITEM_SHIFT) & _ITEM_MASK
            if locate(batch, rows, other)[1].offset == offset:
                return slot, other
            probe, free = probe + 1, 0


@by_lane
def mark(table: Repeats, slot: Address, item: int, is_read: bool) -> None:
    """After `release_fence`, tell an item's followers how its read went."""
    atomic_cas(slot, _entry(table, item), _entry(table, item) | (_READ if is_read else _FAILED))


@by_warp
def wait_for_leader(fs: Fs, table: Repeats, slot: Address, leading: int) -> bool:
    """Wait for each per-lane item that leads, unless NONE. Return whether its bytes are in place."""
    since_ns = seen = 0
    while since_ns >= 0:
        seen = load_acquire(slot) if leading != NONE else 0
        is_waiting = ballot(fs, leading != NONE and seen == _entry(table, leading))
        since_ns = back_off(fs, since_ns, LONGEST_PAUSE_NS) if is_waiting else -1
    sync(fs)
    return leading != NONE and seen == _entry(table, leading) | _READ
