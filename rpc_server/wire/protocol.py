"""The one definition of the memory that a mount shares with its server.

It is a sealed memfd. The part up to `Geometry.pinned_bytes` is registered with CUDA:

    header | the client's own area | rings | hints | slots | staging

A writable mount's buffers for the bands of volumes follow, and are registered when they are first used. The rest holds
the name table of `names.py`. Each word has one writer, because no atomic crosses PCIe.

A warp fills a slot, takes the next ticket of a ring, and stores `sequence << 16 | slot` at the ticket's place
in the ring, where `sequence` is the ticket plus one. The server answers in the same slot and then stores
`sequence << 16 | ring << 1 | status` in its DONE word: a slot may use any ring, and rings count alike. Ring 0 carries
the metadata requests, in the first `METADATA_SLOTS` slots. The others carry file data. Each has one worker, which makes
its writes; any worker may answer its reads.

Each worker also has a ring of *hints*, which need no slot and get no answer. A hint is two words at its ticket's place:
`sequence << 16 | units`, and `first unit << 20 | inode`. Nothing waits for room, so a worker that is overrun skips.
"""

import errno
import os
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple, Self

VERSION = 11  # Of this layout and of `messages.py`. A server refuses a client of any other.

MAX_SLOTS = 1024  # Also the number of entries in a ring, so a ring has room for every slot.
METADATA_SLOTS = 64
MAX_WORKERS = 64
MAX_EXTENTS = 32
PATH_BYTES = 4096  # A path is shorter than this.

SEQUENCE_SHIFT = 16
SEQUENCE_MASK = (1 << 47) - 1
LOW_MASK = (1 << SEQUENCE_SHIFT) - 1  # The slot of a ring entry.

DENSE_WINDOW_BYTES = 16 << 20  # The longest range that Slot.DENSE may name, in the first extent's file.

WRITE_SLOTS = 32  # At most. Few, so that their bytes are still in the CPU's cache when a worker gets to them.

# A protected file has a *checksum* for each block: T10 protection information of type 1, with no escapes. It holds the
# block's CRC32C (4 bytes), the file's tag (2), zeros (2) and the block's number (8), all big-endian.
BLOCK_SHIFT = 12
BLOCK_BYTES = 1 << BLOCK_SHIFT  # The last block counts as filled with zeros.
CHECKSUM_BYTES = 16
MAX_TAG = 0xFFFE  # Tags start at 1.

# A *band* is consecutive rows of a volume: their blocks by member and row, and then their checksums in the same order.
MAX_BAND_ROWS = 128
BAND_PAIRS = 8, 8, 16, 32  # The members that each pair of buffers for bands has room for.

UNDECODABLE = errno.EILSEQ  # Of a read whose chunk is damaged. The name table has the cause.

HINT_ENTRIES = 256
HINT_UNIT_SHIFT = 12  # A hint's range is in units of 4 KiB.
MAX_HINT_UNITS = 2048

RING_BYTES = 8 * MAX_SLOTS
HINT_RING_BYTES = 16 * HINT_ENTRIES
SLOT_BYTES = 1024
METADATA_STAGE_BYTES = 2 * PATH_BYTES

O_RDONLY, O_WRONLY, O_RDWR, O_CREAT, O_EXCL = os.O_RDONLY, os.O_WRONLY, os.O_RDWR, os.O_CREAT, os.O_EXCL
O_NOCACHE = 1 << 28  # It concerns the client alone.
O_NOSYNC = 1 << 29
O_GWRONCE = O_WRONLY | O_CREAT  # GPUfs's write-once hint needs no bit of its own, since no write here fetches first.
ACCESS_MASK = O_WRONLY | O_RDWR
OPEN_FLAGS = ACCESS_MASK | O_CREAT | O_EXCL | O_NOSYNC


def field(size_bytes: int = 8, align: int = 8) -> Any:
    """Declare the next member of a `Layout`. One of no bytes marks an end."""
    return size_bytes, align


class Layout(IntEnum):
    """The byte offsets of a structure's fields. Each is placed after the one before it, so no two can overlap."""

    _end: int

    def __new__(cls, size_bytes: int, align: int = 8) -> Self:
        offset = -(-getattr(cls, "_end", 0) // align) * align
        cls._end = offset + size_bytes
        member = int.__new__(cls, offset)
        member._value_ = offset
        return member


class Area(Layout):
    """The parts of the shared memory."""

    HEADER = field(4096)
    CLIENT = field(28 << 10)
    RINGS = field((1 + MAX_WORKERS) * RING_BYTES)
    HINTS = field((1 + MAX_WORKERS) * HINT_RING_BYTES)  # Indexed by the number of the worker's ring.
    SLOTS = field(MAX_SLOTS * SLOT_BYTES)
    METADATA_STAGING = field(METADATA_SLOTS * METADATA_STAGE_BYTES)
    STAGING = field(0, align=4096)  # Its size depends on the Geometry.


class Header(Layout):
    VERSION = field()  # Written by the client.
    ALIVE = field(align=64)  # A robust futex that the server holds. Linux clears OWNER_MASK's bits when it dies.
    BLOCKS_REBUILT = field(align=64)  # Of volumes. The server's threads add to this and the next atomically.
    BLOCKS_REPAIRED = field()
    GRACE_NS = field()  # The server adds this to the timeout, while a remote listing makes progress.
    HAS_VOLUMES = field()  # The server sets it before it opens the mount's first.
    BYTES = field(0)


OWNER_MASK = 0x3FFFFFFF


class Slot(Layout):
    # Written by the warp.
    OP = field()
    COUNT = field()  # The number of extents. A metadata request has the warp's id here.
    ARGUMENTS = field(16 * MAX_EXTENTS)  # Two words an extent, or a metadata request's arguments.
    DENSE = field(16)  # For WRITE_MASKED: the start and end of a range that will mostly be written. It may be empty.
    REQUEST_END = field(0)
    # Written by the server.
    DONE = field(align=64)
    RESULTS = field(8 * MAX_EXTENTS, align=64)  # Each extent's count or negative errno, or what `Op` says.
    WRITTEN = field()  # After a write: the bytes that reached the file.
    BYTES = field(0)


assert Header.BYTES <= Area.CLIENT and Slot.BYTES <= SLOT_BYTES


class Extent(IntEnum):
    """An extent is a file offset, then a word of these fields: the inode, the length, and the place in staging."""

    BYTES = 16
    INODE_MASK = (1 << 20) - 1
    LENGTH_SHIFT = 20
    LENGTH_MASK = (1 << 22) - 1
    STAGE_SHIFT = 42


MAX_INODES = Extent.INODE_MASK + 1


class Op(IntEnum):
    """What a slot asks for. A metadata request's first result is a negative errno when it fails."""

    # Requests for file data, which take extents.
    READ = 1  # What the file does not have is filled with zeros.
    WRITE = 2
    WRITE_MASKED = 3  # Only the bytes whose bit is set in the mask that follows the staged bytes. In multiples of 64.
    WRITE_ROWS = 16  # WRITE, of scattered rows. It never grows a file: an extent that ends past the end gets 0.
    READ_WITH_CHECKSUMS = 12  # READ, of whole blocks. A protected file's checksums come too, where a mask would be.
    PREFETCH = 17  # READ, which never waits for a remote or a decoder. What they lack gets EAGAIN, and is hinted.
    FORGET = 13  # These blocks failed their check: a store that keeps copies is to drop them, and their checksums.
    # Metadata requests. A path is at the start of staging, and a second path, or a name in reply, PATH_BYTES after it.
    OPEN = 4  # (flags, path's length) -> (inode, version, size). It counts one open reference.
    CLOSE = 5  # (inode, open references) -> (0, version, size or -1), the last two only with Mark.WROTE.
    SYNC = 6  # (inode)
    TRUNCATE = 7  # (inode, size) -> (0, version)
    UNLINK = 8  # (0, path's length) -> 0; or as OPEN, if a scratch file lost its name, whose reference the client gets.
    RENAME = 9  # (second path's length, path's length) -> as UNLINK
    MKDIR = 10  # (0, path's length)
    LIST = 11  # (index, path's length) -> the name's length, or 0
    MEASURE = 14  # (inode) -> (0, a new version, size)
    APPEND = 15  # (inode) -> as MEASURE, once it has the file's append lock, which a CLOSE with Mark.WROTE releases.
    # (inode | the most pieces of use << TAG_SHIFT, the client's version) -> (count, version, size). Staging gets so
    # many changed pieces, each `offset << BLOCK_SHIFT | length - 1` within a block. Only the last come with a version.
    CHANGES = 18
    WRITE_BAND = 19  # (first row, an `Extent`'s word with the rows, and the place among the buffers in blocks)


class Mark(IntEnum):
    """Bits above the inode in a metadata request's first argument or result."""

    SCRATCH = MAX_INODES  # In a result: the file is an O_NOSYNC one.
    WROTE = MAX_INODES << 1  # To CLOSE: the client has written, and has now written all back.
    DISCARD = MAX_INODES << 2  # From CLOSE: nothing was returned; drop the scratch file's dirty bytes, and say so.
    CHANGED = MAX_INODES << 3  # From OPEN: Op.CHANGES may tell what has changed since the client's version.
    TAG_SHIFT = 32  # In a result, for a mount that verifies: the tag of a protected file.


class Verify(IntEnum):
    """Which files a mount verifies."""

    NOTHING = 0
    PROTECTED = 1  # Other files are read unchecked.
    ALL = 2  # Other files open only for writing.


class PassedFd(IntEnum):
    """Which of an inode's descriptors the client's host code asks for."""

    READ = 0
    WRITE = 1
    SIDECAR = 2


class Status(IntEnum):
    WHOLE = 0  # Every extent was moved in full, so the warp need not cross the link again for the results.
    SEE_RESULTS = 1


class Striping(NamedTuple):
    """What the GPU must know to encode a volume's whole stripes. It is all zeros for any other file."""

    members: int = 0
    parities: int = 0
    chunk_shift: int = 0  # A stripe has `1 << chunk_shift` rows.
    band_shift: int = 0  # No band crosses a multiple of `1 << band_shift` rows.
    tag: int = 0

    @property
    def is_valid(self) -> bool:
        has_parity = self.parities in (1, 2) and self.parities < self.members
        return has_parity and self.chunk_shift <= self.band_shift < MAX_BAND_ROWS.bit_length()


@dataclass(frozen=True)
class Geometry:
    """The sizes that vary from mount to mount."""

    workers: int
    slots: int  # For file data: those for reads, then those for writes and for prefetches.
    stage_bytes: int  # The staging memory of each such slot.
    inodes: int
    readonly: bool = False
    direct_io: bool = False
    verify: int = Verify.NOTHING
    gpu_node: int = -1  # The GPU's NUMA node, if it is known. A server ignores a number that is no node's.

    def __post_init__(self) -> None:
        limits = {
            "workers": MAX_WORKERS,
            "slots": MAX_SLOTS - METADATA_SLOTS,
            "stage_bytes": 1 << 22,
            "inodes": MAX_INODES,
        }
        for name, limit in limits.items():
            if not (isinstance(value := getattr(self, name), int) and 1 <= value <= limit):
                raise ValueError(f"{name} must be from 1 to {limit}, not {value!r}")
        if self.stage_bytes % 64:
            raise ValueError(f"stage_bytes must be a multiple of 64, not {self.stage_bytes}")
        if not isinstance(self.gpu_node, int):
            raise ValueError(f"gpu_node must be a whole number, not {self.gpu_node!r:.40}")

    @property
    def pinned_bytes(self) -> int:
        return -(-(Area.STAGING + self.slots * staging_stride(self.stage_bytes)) // 65536) * 65536

    @property
    def band_bytes(self) -> int:
        """The size of all the buffers for bands."""
        return 0 if self.readonly else 2 * sum(map(band_buffer_bytes, BAND_PAIRS))


def band_buffer_bytes(members: int) -> int:
    return -(-members * MAX_BAND_ROWS * (BLOCK_BYTES + CHECKSUM_BYTES) // 65536) * 65536


def staging_stride(stage_bytes: int) -> int:
    """The distance between two slots' staging: the staged bytes, then a mask with a bit for each."""
    return stage_bytes + (stage_bytes >> 3)
