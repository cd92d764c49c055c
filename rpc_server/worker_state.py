"""The server's private memory, as its compiled threads address it."""

from enum import IntEnum

from rpc_server.protocol import PATH_BYTES, Slot

OWN_DESCRIPTORS = 16
RESERVED_WINDOWS = 509


class Own(IntEnum):
    """A worker's own descriptor for a file that it reads often."""

    SERIAL = 0  # Of the handle that it copies.
    RECORD = 8
    USES = 16
    FD = 24  # 0 until the file has proved busy. The server's descriptor 0 is never a file of the mount.
    BYTES = 32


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
    # Written by the session.
    STOP = 88
    # Written by the worker.
    HEAD = 128  # The sequence of the last entry taken.
    PARKED = 136
    USING = 144  # One more than the record whose descriptor is in use, or 0.
    WRITTEN = 152  # By the request in hand.
    SCRATCH = 192
    OWN = SCRATCH + 128
    RESERVED = OWN + OWN_DESCRIPTORS * Own.BYTES  # A word for each window that it has reserved lately.
    REQUEST = RESERVED + 8 * RESERVED_WINDOWS  # A copy that the client cannot change.
    BYTES = 2 * PATH_BYTES


assert Worker.REQUEST + Slot.REQUEST_END <= Worker.BYTES


class Handle(IntEnum):
    """What workers know of a record. The session writes it."""

    SERIAL = 0  # Different for every opening of a file; a negative errno while there is none.
    READ_FD = 8  # Or -1, like the next.
    WRITE_FD = 16
    BYTES = 24
