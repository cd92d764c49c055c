"""The one definition of the memory that a mount shares with its server.

It is a sealed memfd. The part up to `Geometry.pinned_bytes` is registered with CUDA:

    header | the client's own area | rings | slots | staging

The rest holds the name table of `names.py`. Each word has one writer, because no atomic crosses PCIe.

A warp fills a slot, takes the next ticket of the slot's ring, and stores `sequence << 16 | slot` at the ticket's place
in the ring, where `sequence` is the ticket plus one. The server answers in the same slot and then stores
`sequence << 16 | status` in its DONE word. Ring 0 carries the slow calls, in the first `SLOW_SLOTS` slots; the others
carry file data, and each has a worker of its own.
"""

import os
from dataclasses import dataclass
from enum import IntEnum

VERSION = 1

MAX_SLOTS = 1024  # Also the entries of a ring, which so has room for every slot.
SLOW_SLOTS = 64
MAX_WORKERS = 64
MAX_EXTENTS = 32
PATH_BYTES = 4096  # A path is shorter than this.

SEQUENCE_SHIFT = 16
SEQUENCE_MASK = (1 << 47) - 1
LOW_MASK = (1 << SEQUENCE_SHIFT) - 1  # The slot of a ring entry, or the status of a DONE word.

RING_BYTES = 8 * MAX_SLOTS
SLOT_BYTES = 1024
SLOW_STAGE_BYTES = 2 * PATH_BYTES

O_RDONLY = os.O_RDONLY


class Area(IntEnum):
    """Where each part begins."""

    HEADER = 0
    CLIENT = 4096
    RINGS = 32768
    SLOTS = RINGS + (1 + MAX_WORKERS) * RING_BYTES
    SLOW_STAGING = SLOTS + MAX_SLOTS * SLOT_BYTES
    STAGING = SLOW_STAGING + SLOW_SLOTS * SLOW_STAGE_BYTES


class Header(IntEnum):
    VERSION = 0  # Written by the client.
    ALIVE = 64  # A robust mutex that the server holds. Linux clears the owner's bits of this word when it dies.


OWNER_MASK = 0x3FFFFFFF


class Slot(IntEnum):
    # Written by the warp.
    OP = 0
    COUNT = 8  # Of extents. A slow call has the warp's id here.
    ARGUMENTS = 16  # Two words an extent, or a slow call's arguments.
    REQUEST_END = ARGUMENTS + 16 * MAX_EXTENTS
    # Written by the server.
    DONE = 576
    RESULTS = 640  # A word an extent: its bytes or a negative errno. A slow call has its own meanings.


class Extent(IntEnum):
    """An extent is a file offset, then a word of these fields: the record, the length, and the place in staging."""

    BYTES = 16
    RECORD_MASK = (1 << 20) - 1
    LENGTH_SHIFT = 20
    LENGTH_MASK = (1 << 22) - 1
    STAGE_SHIFT = 42


MAX_RECORDS = Extent.RECORD_MASK + 1


class Op(IntEnum):
    """A slow call's first result is a negative errno when it fails."""

    READ = 1  # Extents. What the file does not have is filled with zeros.
    OPEN = 2  # (flags, length of the path in staging) -> (record, version, size). It counts one grant.
    CLOSE = 3  # (record, grants)


class Status(IntEnum):
    WHOLE = 0  # Every extent was moved in full, so the warp need not cross the link again for the results.
    SEE_RESULTS = 1


@dataclass(frozen=True)
class Geometry:
    """The sizes that vary from mount to mount."""

    workers: int
    slots: int  # For file data.
    stage_bytes: int  # Of each of those.
    records: int

    def __post_init__(self) -> None:
        limits = {
            "workers": MAX_WORKERS,
            "slots": MAX_SLOTS - SLOW_SLOTS,
            "stage_bytes": 1 << 22,
            "records": MAX_RECORDS,
        }
        for name, limit in limits.items():
            if not 1 <= getattr(self, name) <= limit:
                raise ValueError(f"{name} must be from 1 to {limit}, not {getattr(self, name)}")

    @property
    def pinned_bytes(self) -> int:
        return -(-(Area.STAGING + self.slots * self.stage_bytes) // 65536) * 65536
