"""The server's private memory, as its compiled threads address it."""

from enum import IntEnum

from rpc_server.protocol import MAX_EXTENTS, Slot

OWN_DESCRIPTORS = 16
KNOWN_FILES = 256
RESERVED_WINDOWS = 509


class Own(IntEnum):
    """A worker's own descriptor for a file that it reads often."""

    SERIAL = 0  # Of the handle that it copies.
    RECORD = 8
    USES = 16
    FD = 24  # 0 until the file has proved busy. The server's descriptor 0 is never a file of the mount.
    BYTES = 32


class Known(IntEnum):
    """What a worker has learnt about reading a file. Unlike its own descriptor, this outlasts parking."""

    SERIAL = 0  # Of the file's handle.
    WAITS = 8  # The file system refuses RWF_NOWAIT.
    HITS = 16  # Reads in a row that did not wait for the disk.
    SETBACKS = 24  # Times that the mapping proved cold, or could not be had.
    USABLE_BYTES = 32  # Of the mapping. 0 while the worker does not use it.
    SIZE = 40  # The baseline, with the next.
    CTIME_NS = 48
    BYTES = 64


class Request(IntEnum):
    """A request in hand. It starts with a copy of the slot's words, which the client cannot change."""

    ENTRY = Slot.REQUEST_END
    STAGING = ENTRY + 8  # Its address.
    STATUS = STAGING + 8
    RESULTS = STATUS + 8
    BYTES = RESULTS + 8 * MAX_EXTENTS


class Total(IntEnum):
    """A worker's running totals."""

    MAPPED_REQUESTS = 0  # Answered from a mapping.
    MAPPED_REDONE = 8  # Copied from one, and then read again because the file had changed.
    MAPPED_FAULTS = 16  # Those of them that raised SIGBUS.
    MAPPED_COLD = 24  # Times that a mapping was left because it waited for the disk.


class Worker(IntEnum):
    # Set before the thread starts.
    SHARED = 0  # The address of the shared memory.
    RING = 8  # Its number.
    FIRST_SLOT = 16
    END_SLOT = 24
    STAGE_BYTES = 32
    HANDLES = 40  # The address of the handle table.
    RECORDS = 48
    PREAD = 56  # The address of the store's function, like the next.
    PWRITE = 64
    STAGING_STRIDE = 72
    WAKE_FD = 80  # An eventfd.
    GUARD = 88  # The address of the thread's `guard.Guard`.
    FAST = 96  # It may do more than call the store's functions.
    # Written by the session.
    STOP = 120
    # Written by the worker.
    HEAD = 128  # The sequence of the last entry taken.
    PARKED = 136
    USING = 144  # One more than the record whose descriptor is in use, or 0.
    WRITTEN = 152  # By the request in hand.
    SERIAL = 160  # Of the handle that was last borrowed.
    GIVE_UP_NS = 168  # When to stop spinning.
    MAJOR_FAULTS = 176  # The thread's, when it last looked.
    TOTALS = 256
    SCRATCH = TOTALS + 128
    REQUEST = SCRATCH + 256
    OWN = REQUEST + 1024
    KNOWN = OWN + OWN_DESCRIPTORS * Own.BYTES
    RESERVED = KNOWN + KNOWN_FILES * Known.BYTES  # A word for each window that it has reserved lately.
    BYTES = 24 << 10


assert Worker.REQUEST + Request.BYTES <= Worker.OWN
assert Worker.RESERVED + 8 * RESERVED_WINDOWS <= Worker.BYTES


class Handle(IntEnum):
    """What workers know of a record."""

    # Written by the session.
    SERIAL = 0  # Different for every opening of a file; a negative errno while there is none.
    READ_FD = 8  # Or -1, like the next.
    WRITE_FD = 16
    # Written by the one worker that claims MAPPING, and cleared by the session once no worker uses the record.
    MAPPING = 24  # Its address; or 0 before any worker has tried, or NO_MAPPING.
    MAPPED_BYTES = 32
    MAPPED_CTIME_NS = 40  # If not 0, the mapping shows the file only for as long as this is its ctime.
    BYTES = 48


NO_MAPPING = -1  # It is being made, or cannot be. This is also what a failed `mmap` returns.
