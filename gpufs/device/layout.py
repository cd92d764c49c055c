"""The one definition of a mount's GPU memory, and of the words that its kernels share with its host code.

    state: pools | tickets | counters | gates | descriptors      files: records      sets      frames      pages

Every enum of offsets is in bytes, and every field is a word.
"""

from enum import IntEnum
from typing import NamedTuple

from rpc_server.protocol import MAX_SLOTS, MAX_WORKERS, PATH_BYTES, Area

LINE_BYTES = 128  # Words that many warps change lie this far apart.
NONE = -1
PENDING = -(1 << 30)  # Neither a count nor an error: try again.
STRIDED = -1  # The size of a buffer that is not contiguous.


class Fs(NamedTuple):
    """What a kernel gets for a mount. It is passed by value, so reading a field costs no load."""

    state: int
    files: int
    sets: int
    frames: int
    pages: int
    host: int  # The memory shared with the server.
    set_count: int
    set_inverse: int  # 2**62 // set_count, since a division would be a call.
    page_shift: int
    slots: int
    workers: int
    stage_bytes: int
    max_open: int
    timeout_ns: int


class Pool(IntEnum):
    """Admits warps to slots in the order of their arrival."""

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


COUNTER_SHARDS = 256  # One word takes only 0.4 G atomics a second.


class Gate(IntEnum):
    """Where concurrent opens of one path gather."""

    WORD = 0
    FLAGS = 8
    LENGTH = 16
    RESULT = 24
    PATH = LINE_BYTES
    BYTES = PATH + PATH_BYTES


GATE_COUNT = 32


class State(IntEnum):
    # From here to COUNTERS, recovery sets everything anew.
    FAILED = 0  # An errno that fails every call, or 0.
    PROGRESS_NS = LINE_BYTES  # When the server last answered.
    OPEN_COUNT = 2 * LINE_BYTES
    SLOW_POOL = 3 * LINE_BYTES
    DATA_POOL = SLOW_POOL + Pool.BYTES
    SLOTS = DATA_POOL + Pool.BYTES  # A word each, for `claim_any`.
    TICKETS = SLOTS + 8 * MAX_SLOTS  # A line for each ring.
    GATES = TICKETS + (1 + MAX_WORKERS) * LINE_BYTES
    COUNTERS = GATES + GATE_COUNT * Gate.BYTES  # A line for each shard.
    REPORT_TAKEN = COUNTERS + COUNTER_SHARDS * LINE_BYTES  # Set by the warp that reports, cleared by the host.
    FS = REPORT_TAKEN + LINE_BYTES  # A copy of the `Fs`, which never changes.
    NEXT_DESCRIPTOR = FS + 2 * LINE_BYTES
    DESCRIPTORS = NEXT_DESCRIPTOR + LINE_BYTES  # A word each, for `claim_any`.


TAKEN = 1  # The bit of a word that `claim_any` sets.


class Descriptor(IntEnum):
    """The fields of a descriptor's word. The number that a kernel holds is `generation << INDEX_BITS | index`."""

    OPEN = 2
    RECORD_SHIFT = 8
    GENERATION_SHIFT = 32
    INDEX_BITS = 20
    GENERATIONS = 2047  # From 1, so that 0 is no descriptor, and up to what an int32 holds.


class Record(IntEnum):
    """A file. The server picks its place in the table."""

    # Read by every call; changed as `files.snapshot` describes.
    EPOCH = 0
    SIZE = 8
    # Changed by atomics.
    OPENS = 32
    LOCK = 40
    # Guarded by LOCK.
    VERSION = 48
    GRANTS = 56
    BYTES = 64


WAY_BITS = 3
WAYS = 1 << WAY_BITS
SET_BYTES = 16 * WAYS  # The keys of its frames, then their words.
PAGE_BITS = 42  # A key is `(record + 1) << PAGE_BITS | page`, or 0 for a frame that was never used.
MAX_FILE_BYTES = 512 << PAGE_BITS  # 2 PiB. Bytes past it do not exist for a mount.


class Frame(IntEnum):
    """The fields of a frame's word. It changes only by atomics."""

    PIN = 1
    PINS = (1 << 15) - 1
    VALID = 1 << 29
    BUSY = 1 << 30
    DIRTY = 1 << 31
    REF = 1 << 32
    KEYED = 1 << 33  # It has had a key.
    EPOCH_SHIFT = 34
    EPOCH_MASK = (1 << 29) - 1


class Call(IntEnum):
    GOPEN = 1
    GCLOSE = 2
    GREAD = 3
    GFSIZE = 4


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


class Client(IntEnum):
    """The client's own area of the shared memory."""

    ABORT = Area.CLIENT  # Written by the host: an errno that ends every wait, or 0.
    REPORT = ABORT + LINE_BYTES
    MAILBOX = REPORT + 2 * PATH_BYTES


class Report(IntEnum):
    """The first error since the host last looked. The warp that set REPORT_TAKEN writes it."""

    SERIAL = 0  # Raised last.
    ERROR = 8
    CALL = 16
    WARP = 24
    FD = 32
    RECORD = 40
    VERSION = 48
    PATH_LENGTH = 56  # Or NONE.
    PATH = 64


class Service(IntEnum):
    OPEN = 1  # (flags, length of the path)
    CLOSE = 2  # (fd)
    SIZE = 3  # (fd)
    INVALIDATE = 4  # (first record, end)


class Mailbox(IntEnum):
    """What a call by the host cannot pass as an argument."""

    RESULT = 0  # Written by the GPU.
    PATH = LINE_BYTES
