"""The one definition of a mount's GPU memory and of its completion records.

state | inodes | sets | frames | row tags | sightings | masks | verify buffers | pin checksums | pages
"""

import mmap
from enum import IntEnum, unique
from typing import Any, NamedTuple

from gpufs.device.values import Address
from rpc_server.wire.protocol import MAX_INODES, MAX_SLOTS, MAX_TAG, MAX_WORKERS, PATH_BYTES, Area, Layout, field

WHOLE_WARP = (1 << 32) - 1
LINE_BYTES = 128  # Words that many warps change lie this far apart.
PROT_READ, PROT_WRITE = mmap.PROT_READ, mmap.PROT_WRITE


def _lines(size_bytes: int = LINE_BYTES) -> Any:
    """Declare a field that shares no cache line with another."""
    return field(size_bytes + -size_bytes % LINE_BYTES, LINE_BYTES)


def assert_disjoint(*masks: int) -> None:
    """Check that the bit fields of a word overlap neither each other nor its sign."""
    assert sum(masks).bit_count() == sum(mask.bit_count() for mask in masks) and sum(masks) < 1 << 63


class Fs(NamedTuple):
    """What a kernel gets for a mount. It is passed by value, so inlined code reads a field with no load."""

    team: int  # A bit for each lane that makes the call in hand.
    state: Address
    inodes: Address
    sets: Address
    frames: Address
    masks: Address  # A bit for each byte of the pages, set if it is dirty. 0 on a read-only mount.
    pages: Address
    host: Address  # The memory shared with the server.
    set_count: int
    set_inverse: int  # 2**62 // set_count, since a division would be a call.
    page_shift: int
    slots: int  # For reads.
    workers: int
    stage_bytes: int
    max_open: int
    index_mask: int  # The bits of an fd that are its place in the table of descriptors.
    timeout_ns: int


COUNTER_SHARDS = 256  # One word takes only 0.4 G atomics a second.
OPENING_COUNT = 32
VIEW_BUCKETS = 2048
STREAM_COUNT = 8192
MOST_PREFETCHES = 32  # Under way or unread, each in a slot of its own.
PREFETCH_PAGES = 32  # Of each, at most.
PREFETCH_INDEX_WORDS = 8192
COMPLETION_COUNT = 66
REMEMBERED = 0  # The completion record of every call that the host does not wait for.
FOR_RECOVERY = 1  # That of recovery's own calls, which can wait for no other.
REPEAT_SLOTS = 8192  # Of the table that small gathers share.
ROW_LOCK_WORDS = 16384
FLUSH_WARPS = 64  # That share a big flush. Enough to keep every slot for writes full.
TAKEN = 1  # The bit of a word that `wait.claim_any` sets.
ABORT = int(Area.CLIENT)  # In the shared memory, written by the host: an errno that ends every wait, or 0.


class Pool(Layout):
    """Admits warps to slots, each by its turn and the number of slots released."""

    ASKED = _lines()
    RELEASED = _lines()
    BYTES = field(0)


class Counter(Layout):
    """One shard of the totals in `Stats`."""

    HITS = field()
    MISSES = field()
    EVICTIONS = field()
    REQUESTS = field()
    BYTES_FETCHED = field()
    BYTES_WRITTEN = field()
    OPENS = field()
    BYPASSES = field()
    READ_AHEAD = field()
    BLOCKS_VERIFIED = field()
    BAD_BLOCKS = field()


class Opening(Layout):
    """A single-flight open, which concurrent opens of one path join."""

    STATE = field()  # At the Opening's own address.
    FLAGS = field()
    LENGTH = field()
    RESULT = field()
    PATH = _lines(PATH_BYTES)
    BYTES = field(0)


class Prefetched(Layout):
    """A page of a Prefetch."""

    KEY = field()  # Or 0.
    EPOCH = field()  # Of its file, before the request was sent.
    EXTENT = field()  # The index of its extent in the request.
    SKIPPED = field()  # The bytes of that extent before it.
    BYTES = field(0)


class Prefetch(Layout):
    """The last request of a slot for prefetches."""

    WORD = field()  # `prefetches` describes it.
    RECEIPT = field()
    SENT_NS = field()
    WRITE_ENDS = field()  # As the State had it before the request was sent.
    PAGES = _lines(PREFETCH_PAGES * Prefetched.BYTES)  # In the order of their staging.
    BYTES = field(0)


class State(Layout):
    # From here to COUNTERS, recovery sets everything anew.
    FAILED = _lines()  # An errno that fails every call, or 0.
    PROGRESS_NS = _lines()  # When the server last answered.
    OPEN_COUNT = _lines()
    METADATA_POOL = _lines(Pool.BYTES)
    READ_POOL = _lines(Pool.BYTES)
    WRITE_POOL = _lines(Pool.BYTES)
    SLOTS = _lines(8 * MAX_SLOTS)  # A word each, for `claim_any`.
    TICKETS = _lines((1 + MAX_WORKERS) * LINE_BYTES)  # A line for each ring: its next ticket, then that of its hints.
    OPENINGS = _lines(OPENING_COUNT * Opening.BYTES)
    VIEWS = _lines(8 * 32 * VIEW_BUCKETS)  # A word for each lane, in each bucket.
    STREAMS = _lines(8 * STREAM_COUNT)  # A word each, for `readahead`.
    WRITE_ENDS = _lines()  # How often an inode's written range has been emptied, or its changes forgotten.
    NEXT_PREFETCH = _lines()
    PREFETCHES = _lines(MOST_PREFETCHES * Prefetch.BYTES)
    PREFETCH_INDEX = _lines(8 * PREFETCH_INDEX_WORDS)
    ROW_LOCKS = _lines(8 * ROW_LOCK_WORDS)
    COUNTERS = _lines(COUNTER_SHARDS * LINE_BYTES)  # A line for each shard.
    INODE_END = _lines()  # No inode from here on was ever used.
    FILLS = _lines()  # Gives each fill of a cell its serial.
    REPEATS = _lines(8 * REPEAT_SLOTS)  # A word each, for `repeats`.
    # These eight are set at the mount, and never change.
    FS = _lines(8 * len(Fs._fields))  # A copy of the `Fs`.
    COMPLETIONS = field()  # The address of the completion records.
    FIRST_FD = field()  # Of the mount's FDS_A_MOUNT, which no other open mount of the process has.
    LONG_READ_SLOTS = field()  # How many slots long reads may hold at once.
    FIRST_PREFETCH_SLOT = field()
    PREFETCH_SLOTS = field()
    VERIFY_BUFFERS = field()  # Their address, or 0 unless the mount verifies.
    PIN_CHECKSUMS = field()  # Likewise, of a word for each PINNED descriptor: the address of its block 0's checksum.
    # A word for each completion record, since no atomic crosses PCIe. The host clears them.
    ERROR_CLAIMS = _lines(8 * COMPLETION_COUNT)  # Set by the lane that reports the record's first error.
    SHORTFALLS = _lines(8 * COMPLETION_COUNT)  # The bytes that a transfer did not move.
    NEXT_DESCRIPTOR = _lines()
    DESCRIPTORS = field(0)  # A word each, for `claim_any`. Then a Detail each.


@unique
class Descriptor(IntEnum):
    """The flags of a descriptor's word. Above them are its inode and its fd: `FIRST_FD | generation | index`."""

    OPEN = 2
    READS = 4
    WRITES = 8
    UNCACHED = 16
    # Where its bytes come from: see `sources`. With neither, they come unchecked from the server.
    PINNED = 32
    VERIFIED = 64
    IN_PLACE = 128  # Only a call sets it: an UNCACHED write that is within the file may be shared among the workers.


INODE_SHIFT, INODE_MASK = 8, MAX_INODES - 1
FD_SHIFT, FD_MASK = 32, (1 << 31) - 1  # An fd fits an int32. An array's handle is `a serial << FD_SHIFT | its fd`.
FDS_A_MOUNT = 1 << 23
assert_disjoint(TAKEN, *Descriptor, INODE_MASK << INODE_SHIFT, FD_MASK << FD_SHIFT)


class Detail(Layout):
    """What the host adds to a descriptor that it opened, before any kernel can know of it."""

    # If it is an array's.
    HANDLE = field()  # What kernels get for the array; negated while its file has another header.
    FIRST_ROW = field()  # An offset in the file.
    ROW_BYTES = field()
    ROWS = field()
    DTYPE = field()  # What `rows` makes of its element type.
    SHAPE = field()  # A `Shape`, or 0 if its rows are not cached.
    # If it is PINNED.
    PIN_ADDRESS = field()  # That offset 0 would have.
    PIN_END = field()  # An offset in the file.
    PIN_CHANGES = field()  # The pinned bytes are the file's while its inode's CHANGES is this.
    BYTES = field(0)


class Inode(Layout):
    """What the GPU knows of a file. The server picks its place in the table."""

    # Read by every call; changed as `inodes.snapshot` describes.
    EPOCH = field()  # And WRITES_CELLS.
    SIZE = field()
    # The pages that were written since WRITING was set. Both only rise.
    WRITTEN_FROM = field()  # Counted down from `1 << PAGE_BITS`, so that 0 means none.
    WRITTEN_END = field()
    # Changed by atomics.
    HOST_SIZE = field()  # A size that the host's file is known to have reached. What it lacks from here on is a hole.
    OPENS = field()  # Descriptors and views.
    WRITERS = field()  # Writable descriptors.
    VIEWS = field()  # Writable views.
    DIRTY = field()  # Pages and cells.
    DIRTY_PAGES = field()
    GRID = field()  # The size and placing of the only rows that may be dirty in cells, or 0.
    CURSOR = field()  # Deals out the work of a flush.
    FAILURES = field()  # Of write-backs.
    FAILURES_MENDED = field()  # How many of them a later flush has made good.
    HELPERS = field()  # Closes that have stayed to flush.
    LOCK = field()
    # Guarded by LOCK.
    VERSION = field()
    OPEN_REFS = field()  # The server's references to the file, which the last close returns.
    WRITING = field()  # The host may lack bytes, so the file may be larger than it says.
    APPENDING = field()  # An `Appending`, or 0.
    SCRATCH = field()
    TRUNCATING = field()  # One more than the size of a truncation under way, which recovery does again; or 0.
    CHANGES = field()  # Raised before a new size is set, by each writable open, and as bytes are outdated.
    SOURCE = field()  # For a verified file `a block that lately failed its check << TAG_BITS | its tag`, or else 0.
    BYTES = field(0)


WRITES_CELLS = 1 << 62  # Set in an inode's EPOCH from its first write to a cell until it stops WRITING.


class Appending(IntEnum):
    """The states of an inode whose server has taken the file's append lock."""

    UNSURE = 1  # A sync or a recovery came since the last append, so another program may have taken a turn.
    AT_END = 2  # The inode's size is the file's end.


TAG_BITS = MAX_TAG.bit_length()
TAG_MASK = (1 << TAG_BITS) - 1
assert (Inode.EPOCH, Inode.SIZE, Inode.BYTES % 16) == (0, 8, 0)  # One aligned load takes the pair.
assert max(Counter) < LINE_BYTES

WAY_BITS = 3
WAYS = 1 << WAY_BITS
SET_BYTES = 16 * WAYS  # The keys of its frames, then their words.
PAGE_BITS = 42  # A key is `(inode + 1) << PAGE_BITS | page`, or 0 for a frame that was never used.
MAX_FILE_BYTES = 512 << PAGE_BITS  # 2 PiB. Bytes past it do not exist for a mount.
assert MAX_INODES << PAGE_BITS < 1 << 63


class Set(Layout):
    LOCK = field()  # And the CLOCK hand.
    OWNERS = field()  # OWNER_BITS for each way: the number of the array that has reserved it, or 0.
    VIEWS = field()  # WRITABLE_VIEW_BITS for each way: the count of its writable views.
    HOLDERS = field(4 * WAYS)  # HOLDER_BITS for each way, two to a word: the count of its cursors.
    BYTES = field(0)


WRITABLE_VIEW_BITS, HOLDER_BITS, OWNER_BITS = 7, 31, 7
MAX_OWNER = (1 << OWNER_BITS) - 1
assert WAYS * max(WRITABLE_VIEW_BITS, OWNER_BITS) < 64


@unique
class Frame(IntEnum):
    """The fields of a frame's word, which `cache` describes. It changes only by atomics."""

    REF = 1
    REFS = (1 << 15) - 1
    VIEW = 1 << 15
    VIEWS = ((1 << 14) - 1) * VIEW
    VALID = 1 << 29
    BUSY = 1 << 30
    DIRTY = 1 << 31
    ACCESSED = 1 << 32
    KEYED = 1 << 33  # It has had a key.
    STUCK = 1 << 34
    SWEPT = 1 << 35
    EPOCH = 1 << 36  # A row frame counts its dirty cells here.
    EPOCHS = ((1 << 27) - 1) * EPOCH


assert_disjoint(*set(Frame) - {Frame.REF, Frame.VIEW, Frame.EPOCH})  # Those three are the units of counts.


TAGGED_SHIFT = 9  # The table of row tags has one for each so many bytes of the cache.
SIGHTING_SHIFT = 7  # And that of sightings has a byte.


class Tag(Layout):
    """What a cell of a row frame holds."""

    KEY = field()  # `(inode + 1) << PAGE_BITS | the low bits of its offset`, or 0.
    WORD = field()  # A `Cell`.
    BYTES = field(0)


@unique
class Cell(IntEnum):
    """The fields of a cell's word, which `cells` describes."""

    VALID = 1
    BUSY = 2
    USE = 4
    USES = 7 * USE
    AHEAD = 1 << 5
    DIRTY = 1 << 6
    STUCK = 1 << 7
    EPOCH = 1 << 8
    EPOCHS = ((1 << 27) - 1) * EPOCH
    SERIAL = 1 << 36
    SERIALS = ((1 << 27) - 1) * SERIAL


assert_disjoint(*set(Cell) - {Cell.USE, Cell.EPOCH, Cell.SERIAL})


@unique
class Shape(IntEnum):
    """The fields of the word that says how an array's rows are cached."""

    BYTES_MASK = (1 << 22) - 1  # Of the file, in each cell.
    COUNT_SHIFT = 22  # The cells of a frame.
    COUNT_MASK = (1 << 18) - 1
    GROUP_SHIFT = 40  # The logarithm of the rows that share a cell.
    GROUP_MASK = 7
    OWNER_SHIFT = 43  # The number of its reserve, or 0.


@unique
class View(IntEnum):
    """The fields of a word that stands for one `gmmap`. It is 0 when free, and lies in its warp's bucket."""

    WRITABLE = 2
    FRAME_SHIFT = 3
    FRAME_MASK = (1 << 33) - 1
    WARP_SHIFT = 36
    WARP_MASK = (1 << 27) - 1


VIEW_SIZE_BITS = 22  # The entry of `gmmap` returns `offset in the pages << VIEW_SIZE_BITS | size`.
assert_disjoint(TAKEN, View.WRITABLE, View.FRAME_MASK << View.FRAME_SHIFT, View.WARP_MASK << View.WARP_SHIFT)


class Completion(Layout):
    """How one call of the host went. These records lie in pinned memory that the server cannot reach."""

    LENGTH = field()  # Written by the host: of the bytes in DATA, or of a range. The GPU writes the rest.
    RESULT = field()
    INODE = field()  # Or NONE.
    IS_SHORT = field()  # Its word of State.SHORTFALLS is not 0.
    HOST_MAY_MOVE = field()  # No byte of the range is dirty, and the file's source lets the host move them itself.
    REVISION = field()  # Only in REMEMBERED: the last new version of a file that had other opens.
    HOST_SIZE = field()  # The inode's. A file that ends before this was truncated; after it, the rest is a hole.
    # The call's first error. The lane that set the record's word of State.ERROR_CLAIMS writes it, and INODE.
    ERROR = field()  # An errno with its Reason. It is stored last.
    CALL = field()
    WARP = field()
    FD = field()
    VERSION = field()  # The inode's.
    WHERE = field()  # The row of a Reason.NO_ROW, or the offset of a Reason.CORRUPT.
    PATH_LENGTH = field()  # Of the path in DATA, or NONE.
    DATA = _lines(4 * PATH_BYTES)  # Written by either.
    BYTES = field(0)
