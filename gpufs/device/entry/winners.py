"""The table that settles which of several ids that name one row counts. The last does, and is the row's *winner*.

The table starts as zeros, and is probed linearly. A slot is 0, or one more than the index of an id. It stands for that
id's row for good, and only ever rises to a later index of the same row. At most half the slots are taken. One kernel
enters the ids, and later ones look them up.
"""

from typing import NamedTuple

from gpufs.device.entry.batches import Ids, number_at
from gpufs.device.values import Address
from gpufs.device.warp.atomics import atomic_cas_acquire, atomic_max
from gpufs.device.warp.hashing import mix
from gpufs.device.warp.linkage import by_lane
from gpufs.device.warp.memory import load
from gpufs.device.warp.primitives import WORD_BYTES


class Winners(NamedTuple):
    """A word follows the slots, which is set if a bad id is to stop a whole scatter."""

    address: Address
    slots: int  # A power of two.


def table_for(ids: int) -> tuple[int, int]:
    """On the host, give the slots of the table for so many ids, and its size in bytes."""
    slots = 2 << (ids - 1).bit_length()
    return slots, (slots + 1) * WORD_BYTES


@by_lane
def refusal_of(winners: Winners) -> Address:
    return winners.address + winners.slots * WORD_BYTES


@by_lane
def _slot(winners: Winners, probe: int) -> Address:
    return winners.address + (probe & (winners.slots - 1)) * WORD_BYTES


@by_lane
def _is_of_other_row(ids: Ids, held: int, row: int) -> bool:
    """Whether a slot that holds this is taken by another row."""
    return held != 0 and number_at(ids, held - 1) != row


@by_lane
def enter(winners: Winners, ids: Ids, index: int) -> None:
    """Enter an id that names a row."""
    row = number_at(ids, index)
    probe = mix(row)
    while _is_of_other_row(ids, atomic_cas_acquire(_slot(winners, probe), 0, index + 1), row):
        probe += 1
    atomic_max(_slot(winners, probe), index + 1)


@by_lane
def winner_of(winners: Winners, ids: Ids, index: int) -> int:
    """The index of the last id that was entered for the same row as this one, or NONE."""
    row = number_at(ids, index)
    probe = mix(row)
    while _is_of_other_row(ids, load(_slot(winners, probe)), row):
        probe += 1
    return load(_slot(winners, probe)) - 1
