"""The one definition of a mount's GPU memory, and of the words that its kernels share with its host code.

    state | files | sets | frames | masks | landings | pin checksums | pages
    state: pools | tickets | gates | views | streams | counters | descriptors | details

Every enum of offsets is in bytes, and every field is a word.
"""

import mmap
from enum import IntEnum
from typing import NamedTuple

from rpc_server.wire.protocol import MAX_SLOTS, MAX_WORKERS, PATH_BYTES, Area

WHOLE_WARP = (1 << 32) - 1
LINE_BYTES = 128  # Words that many warps change lie this far apart.
NONE = -1
PENDING = -(1 << 30)  # Neither a count nor an error: try again.
NO_ROOM = PENDING - 1  # Try again after `writeback.make_room`.
ABSENT = PENDING - 2  # Try again, but fetch without looking: no page had a frame a moment ago.
STRIDED = -1  # The size of a buffer that is not contiguous.


class Fs(NamedTuple):
    """What a kernel gets for a mount. It is passed by value, so inlined code reads a field with no load."""

    team: int  # A bit for each lane that makes the call in hand.
    state: int
    files: int
    sets: int
    frames: int
    masks: int  # A bit for each byte of the pages, set if it is dirty. 0 on a read-only mount.
    pages: int
    host: int  # The memory shared with the server.
    set_count: int
    set_inverse: int  # 2**62 // set_count, since a division would be a call.
    page_shift: int
    slots: int  # For reads.
    workers: int
    stage_bytes: int
    max_open: int
    timeout_ns: int


class Pool(IntEnum):
    """Admits warps to slots, each by its turn and the number of slots released."""

    ASKED = 0
    RELEASED = LINE_BYTES
    BYTES = 2 * LINE_BYTES


class Counter(IntEnum):
    HITS = 0
    MISSES = 8
    EVICTIONS = 16
    REQUESTS = 24
    BYTES_FETCHED = 32
    BYTES_WRITTEN = 40
    OPENS = 48
    BYPASSES = 56
    READ_AHEAD = 64
    BLOCKS_VERIFIED = 72
    BAD_BLOCKS = 80


COUNTER_SHARDS = 256  # One word takes only 0.4 G atomics a second.


class Gate(IntEnum):
    """Where concurrent opens of one path gather. Its first word holds its state."""

    FLAGS = 8
    LENGTH = 16
    RESULT = 24
    PATH = LINE_BYTES
    BYTES = PATH + PATH_BYTES


GATE_COUNT = 32
VIEW_BUCKETS = 2048
STREAM_COUNT = 8192
OUTCOME_COUNT = 64


class View(IntEnum):
    """The fields of a word that stands for one `gmmap`. It is 0 when free, and lies in its warp's bucket."""

    WRITABLE = 2
    FRAME_SHIFT = 2
    FRAME_MASK = (1 << 34) - 1
    WARP_SHIFT = 36
    WARP_MASK = (1 << 27) - 1
    SIZE_BITS = 22  # The entry returns `offset in the pages << SIZE_BITS | size`.


PROT_READ, PROT_WRITE = mmap.PROT_READ, mmap.PROT_WRITE


class State(IntEnum):
    # From here to COUNTERS, recovery sets everything anew.
    FAILED = 0  # An errno that fails every call, or 0.
    PROGRESS_NS = LINE_BYTES  # When the server last answered.
    OPEN_COUNT = 2 * LINE_BYTES
    METADATA_POOL = 3 * LINE_BYTES
    READ_POOL = METADATA_POOL + Pool.BYTES
    WRITE_POOL = READ_POOL + Pool.BYTES
    SLOTS = WRITE_POOL + Pool.BYTES  # A word each, for `claim_any`.
    TICKETS = SLOTS + 8 * MAX_SLOTS  # A line for each ring: its next ticket, then that of its hints.
    GATES = TICKETS + (1 + MAX_WORKERS) * LINE_BYTES
    VIEWS = GATES + GATE_COUNT * Gate.BYTES  # A word for each lane, in each bucket.
    STREAMS = VIEWS + VIEW_BUCKETS * 32 * 8  # A word each, for `readahead`.
    COUNTERS = STREAMS + STREAM_COUNT * 8  # A line for each shard.
    REPORT_TAKEN = COUNTERS + COUNTER_SHARDS * LINE_BYTES  # Set by the warp that reports, cleared by the host.
    INODE_END = REPORT_TAKEN + LINE_BYTES  # No inode from here on was ever used.
    FS = INODE_END + LINE_BYTES  # A copy of the `Fs`, which never changes.
    # The addresses of two parts that only a mount that verifies has; else 0. They never change either.
    LANDINGS = FS + LINE_BYTES
    PIN_CHECKSUMS = (
        LANDINGS + 8
    )  # For each descriptor, if it is PINNED: the address that block 0's checksum would have.
    LONG_READ_SLOTS = PIN_CHECKSUMS + 8  # Nor does this: the size of the pool as a long read sees it.
    SHORTFALLS = LANDINGS + LINE_BYTES  # A word for each Outcome, since no atomic crosses PCIe.
    NEXT_DESCRIPTOR = SHORTFALLS + 8 * OUTCOME_COUNT
    DESCRIPTORS = NEXT_DESCRIPTOR + LINE_BYTES  # A word each, for `claim_any`. Then a Detail each.


TAKEN = 1  # The bit of a word that `claim_any` sets.


class Descriptor(IntEnum):
    """The fields of a descriptor's word. The number that a kernel holds is `generation << INDEX_BITS | index`."""

    OPEN = 2
    READS = 4
    WRITES = 8
    UNCACHED = 16
    PINNED = 32
    INODE_SHIFT = 8
    GENERATION_SHIFT = 32
    INDEX_BITS = 20
    GENERATIONS = 2047  # From 1, so that 0 is no descriptor, and up to what an int32 holds.


class Detail(IntEnum):
    """What the host adds to a descriptor that it opened, before any kernel can know of it."""

    # If it is an array's.
    HANDLE = 0  # What kernels get for the array: a number of this process's above the descriptor.
    FIRST_ROW = 8  # An offset in the file.
    ROW_BYTES = 16
    ROWS = 24
    # If it is PINNED.
    PIN_ADDRESS = 32  # That offset 0 would have.
    PIN_END = 40  # An offset in the file.
    PIN_CHANGES = 48  # The pinned bytes are the file's while its inode's CHANGES is this.
    BYTES = 56


HANDLE_SHIFT = 32


class Inode(IntEnum):
    """A file. The server picks its place in the table."""

    # Read by every call; changed as `inodes.snapshot` describes.
    EPOCH = 0
    SIZE = 8
    # The pages that were written since WRITING was set. Both only rise.
    WRITTEN_FROM = 16  # Counted down from `1 << PAGE_BITS`, so that 0 means none.
    WRITTEN_END = 24
    # Changed by atomics.
    OPENS = 32  # Descriptors and views.
    WRITERS = 40  # Writable descriptors.
    VIEWS = 48  # Writable views.
    DIRTY = 56  # Frames.
    CURSOR = 64  # Deals out the work of a flush.
    FAILURES = 72  # Of write-backs.
    FAILURES_MENDED = 80  # How many of them a later flush has made good.
    HELPERS = 88  # Closes that have stayed to flush.
    LOCK = 96
    # Guarded by LOCK.
    VERSION = 104
    OPEN_REFS = 112
    WRITING = 120  # The host may lack bytes, so its size is not to be believed.
    SCRATCH = 128
    TRUNCATING = 136  # One more than the size of a truncation under way, which recovery does again; or 0.
    CHANGES = 144  # Raised before a new size is set, and by each writable open.
    # 0 unless the file is protected and the mount verifies. Stored with LOCK, or with the same tag by any warp.
    PROTECTION = 152  # `a block that has lately failed its check << TAG_BITS | the file's tag`
    BYTES = 160


TAG_BITS = 16
TAG_MASK = (1 << TAG_BITS) - 1


WAY_BITS = 3
WAYS = 1 << WAY_BITS


class Set(IntEnum):
    LOCK = 0  # And the CLOCK hand.
    VIEWS = 8  # VIEW_BITS for each way: the count of its writable views.
    HOLDERS = 16  # HOLDER_BITS for each way, two to a word: the count of its cursors.
    BYTES = HOLDERS + 4 * WAYS
    VIEW_BITS = 7
    HOLDER_BITS = 31


SET_BYTES = 16 * WAYS  # The keys of its frames, then their words.
PAGE_BITS = 42  # A key is `(inode + 1) << PAGE_BITS | page`, or 0 for a frame that was never used.
MAX_FILE_BYTES = 512 << PAGE_BITS  # 2 PiB. Bytes past it do not exist for a mount.


class Frame(IntEnum):
    """The fields of a frame's word. It changes only by atomics."""

    PIN = 1
    PINS = (1 << 15) - 1
    VIEW = 1 << 15
    VIEWS = ((1 << 14) - 1) * VIEW
    VALID = 1 << 29
    BUSY = 1 << 30
    DIRTY = 1 << 31
    REF = 1 << 32
    KEYED = 1 << 33  # It has had a key.
    STUCK = 1 << 34
    EPOCH_SHIFT = 35
    EPOCH_MASK = (1 << 28) - 1


class Call(IntEnum):
    GOPEN = 1
    GCLOSE = 2
    GREAD = 3
    GFSIZE = 4
    GWRITE = 5
    GAPPEND = 6
    GFSYNC = 7
    GFTRUNCATE = 8
    GMMAP = 9
    GMSYNC = 10
    GMUNMAP = 11
    GUNLINK = 12
    GRENAME = 13
    GMKDIR = 14
    GLISTDIR = 15
    GGATHER = 16
    GSCATTER = 17
    GREAD_ROW = 18
    GWRITE_ROW = 19
    GPREFETCH = 20
    GATHER = 21
    SCATTER = 22
    ELEMENT = 23  # Of a gpufs::Array.


ERRNO_MASK = 0xFFF


class Reason(IntEnum):
    """Within the library an error is `-(errno | reason)`. The reason picks the host's message; kernels never see it."""

    LANES = 1 << 12
    STRIDED = 2 << 12
    LOCAL = 3 << 12
    NEGATIVE = 4 << 12
    FAILED_OPEN = 5 << 12
    FLAGS = 6 << 12
    TRUNCATE = 7 << 12
    MAX_OPEN = 8 << 12
    MOUNT = 9 << 12  # The mount as a whole has failed.
    QUIET = 10 << 12  # Only returned: it is no fault, and the kernel can deal with it.
    NO_VIEW = 11 << 12
    ELEMENT = 12 << 12
    STUCK = 13 << 12
    MAPPED = 14 << 12
    ACCESS = 15 << 12
    NO_ARRAY = 16 << 12
    NO_ROW = 17 << 12
    SMALL_BUFFER = 18 << 12
    CUT_SHORT = 19 << 12
    CORRUPT = 20 << 12


class Outcome(IntEnum):
    """How a gather or a transfer went that the host waits for."""

    ERROR = 0
    WHERE = 8  # As in a Report.
    IS_SHORT = 16  # Its word of State.SHORTFALLS has the bytes that were not moved.
    BYTES = 32


class Client(IntEnum):
    """The client's own area of the shared memory."""

    ABORT = Area.CLIENT  # Written by the host: an errno that ends every wait, or 0.
    REPORT = ABORT + LINE_BYTES
    OUTCOMES = REPORT + 2 * PATH_BYTES
    MAILBOX = OUTCOMES + OUTCOME_COUNT * Outcome.BYTES


class Report(IntEnum):
    """The first error since the host last looked. The warp that set REPORT_TAKEN writes it."""

    SERIAL = 0  # Raised last.
    ERROR = 8
    CALL = 16
    WARP = 24
    FD = 32
    INODE = 40
    VERSION = 48
    PATH_LENGTH = 56  # Or NONE.
    WHERE = 64  # The row of a Reason.NO_ROW, or the offset of a Reason.CORRUPT.
    PATH = 72


class Service(IntEnum):
    OPEN = 1  # (flags, length of the path)
    CLOSE = 2  # (fd)
    SIZE = 3  # (fd)
    INVALIDATE = 4  # (first inode, end)
    SYNC = 5  # (fd)
    TRUNCATE = 6  # (fd, size)
    FLUSH = 7  # (inode)
    TRUNCATE_AGAIN = 8  # (inode, size)
    READ = 9  # (fd, offset), to the mailbox
    WRITE = 10
    BEGIN_READ = 11  # (fd, offset), for an array on the host
    BEGIN_WRITE = 12
    END_WRITE = 13  # (fd, end)
    # These are for up to FLUSH_WARPS warps, and report nothing.
    HELP = 14  # (inode)
    FLUSH_MANY = 15  # (end of the inodes)


FLUSH_WARPS = 64  # That share a big flush. Enough to keep every slot for writes full.


class Mailbox(IntEnum):
    """What a call by the host cannot pass as an argument."""

    LENGTH = 0
    # Written by the GPU.
    RESULT = 8
    INODE = 16
    IS_CURRENT = 24  # No byte of the range is dirty, or has to be verified.
    HAS_HOLES = 32  # What the host's file lacks reads as zeros.
    WHERE = 40  # As in a Report.
    # Written by either.
    DATA = LINE_BYTES  # A path, or a file's bytes.


MAILBOX_DATA_BYTES = 16384

assert Client.MAILBOX + Mailbox.DATA + MAILBOX_DATA_BYTES <= Area.RINGS


class Move(IntEnum):
    """What `gather.gather` does. Negative ids count from the end, unless said otherwise."""

    GATHER = 0
    SCATTER = 1
    SCATTER_SOME = 2  # The rows of negative ids are left out.
