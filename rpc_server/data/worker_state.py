"""The server's private memory, as its compiled threads address it."""

from enum import IntEnum

from rpc_server.wire.protocol import MAX_EXTENTS, Slot

OWN_DESCRIPTORS = 16
KNOWN_FILES = 256
RESERVED_WINDOWS = 509
LATENCY_BUCKETS = 256
ERRNOS = 144


class Own(IntEnum):
    """A worker's own descriptor for a file that it reads often."""

    SERIAL = 0  # Of the handle that it copies.
    INODE = 8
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
    PRESUMED_COLD = 56  # With WAITS: the reads to queue before it looks again whether reads wait.
    REFUSES_DIRECT = 64  # The file could be opened with O_DIRECT, but not read.
    BYTES = 72


class Request(IntEnum):
    """A request in hand. It starts with a copy of the slot's words, which the client cannot change."""

    ENTRY = Slot.REQUEST_END
    STAGING = ENTRY + 8  # Its address.
    STATUS = STAGING + 8
    UNFINISHED = STATUS + 8  # Of a kept request: its jobs, and one more until the last of them has been queued.
    TAKEN_NS = UNFINISHED + 8
    CHECKSUMS = (
        TAKEN_NS + 8
    )  # The address for them, in a FORGET or a READ_WITH_CHECKSUMS, which is a READ here; else 0.
    RESULTS = CHECKSUMS + 8
    BYTES = RESULTS + 8 * MAX_EXTENTS


class Job(IntEnum):
    """One call that may wait for the disk: the read of a run, or a piece of a hint."""

    NEXT = 0  # In the list of free jobs, or of finished ones.
    # The call.
    FD = 8
    OFFSET = 16
    LENGTH = 24
    BUFFER = 32  # 0 for a hint.
    RESULT = 40  # A count or a negative errno. This and NEXT are all that another thread writes.
    # What the worker needs afterwards.
    HANDLE = 48
    REQUEST = 56
    FIRST = 64  # The run's first extent.
    SIZE = 72  # The file's before the read, like the next.
    CTIME_NS = 80
    BOUNCE = 88  # The job's own aligned buffer, in a session with direct I/O.
    WORKER = 96  # Its owner, in a session with a remote store.
    DONE = 104  # There too: how far its run had got.
    BYTES = 128


class Uring(IntEnum):
    """A worker's io_uring. All but the first two are addresses in the memory that it shares with Linux."""

    FD = 0
    ENTRIES = 8  # Of the submission queue, a power of two. The completion queue has twice as many.
    SUBMISSIONS = 16
    SUBMISSION_HEAD = 24
    SUBMISSION_TAIL = 32
    COMPLETIONS = 40
    COMPLETION_HEAD = 48
    COMPLETION_TAIL = 56
    BYTES = 64


class Runner(IntEnum):
    """What runs a worker's jobs."""

    NONE = 0  # So it makes none, and calls only the store's functions.
    URING = 1
    THREADS = 2
    DISPATCHER = 3  # They are for a remote store.


class Total(IntEnum):
    """A worker's running totals. A *read* is one run: extents that continue each other in the file and in staging."""

    MAPPED_REQUESTS = 0  # Answered from a mapping.
    MAPPED_REDONE = 8  # Copied from one, and then read again because the file had changed.
    MAPPED_FAULTS = 16  # Those of them that raised SIGBUS.
    MAPPED_COLD = 24  # Times that a mapping was left because it waited for the disk.
    # Reads, by the path that gave their bytes.
    MAPPED_READS = 32
    PREAD_READS = 40
    URING_READS = 48
    THREAD_READS = 56
    DIRECT_READS = 64  # Those of the last two that bypassed the host's page cache.
    BOUNCED_READS = 72  # Those of them that were not aligned.
    QUEUED_REDONE = 80  # Reads that were queued, and then done again by `pread`.
    HINTS = 88  # Passed on to Linux.
    HINTS_DROPPED = 96  # Overwritten, malformed, or of no use.


class Metrics(IntEnum):
    """What `metrics.py` counts."""

    BYTES_READ = 0
    BYTES_WRITTEN = 8
    LATENCIES = 16  # A word a bucket.
    ERRORS = LATENCIES + 8 * LATENCY_BUCKETS  # A word an errno.
    BYTES = ERRORS + 8 * ERRNOS


class Worker(IntEnum):
    # Set before the thread starts.
    SHARED = 0  # The address of the shared memory.
    RING = 8  # Its number.
    FIRST_SLOT = 16
    END_SLOT = 24
    STAGE_BYTES = 32
    HANDLES = 40  # The address of the handle table.
    INODES = 48
    PREAD = 56  # The address of the function of the mount's own store.
    FORGET = 64  # The same, if it is a remote one.
    STAGING_STRIDE = 72
    WAKE_FD = 80  # An eventfd.
    GUARD = 88  # The address of the thread's `guard.Guard`.
    RUNNER = 96
    JOB_PIPE = 104  # To its threads.
    FD_CEILING = 112  # The store's.
    # Written by the session.
    STOP = 120
    # Written by the worker.
    HEAD = 128  # The sequence of the last entry taken.
    PARKED = 136
    USING = 144  # One more than the inode whose descriptor is in use, or 0.
    WRITTEN = 152  # By the request in hand.
    SERIAL = 160  # Of the handle that was last borrowed.
    GIVE_UP_NS = 168  # When to stop spinning.
    MAJOR_FAULTS = 176  # The thread's, when it last looked.
    FREE_JOBS = 184  # The head of a list, like the next.
    FREE_REQUESTS = 192
    JOBS = 200  # Those that are not free.
    HINT_JOBS = 208  # Those of them that are for hints.
    HINT_HEAD = 216  # The sequence of the last hint taken.
    HINT_INODE = 224  # With the next two: what is left of that hint.
    HINT_OFFSET = 232
    HINT_END = 240
    # Changed by compare and swap, by the worker and its threads.
    FINISHED_JOBS = 256
    # The worker's alone.
    URING = 320
    TOTALS = URING + Uring.BYTES
    SCRATCH = TOTALS + 128
    REQUEST = SCRATCH + 256
    OWN = REQUEST + 1024
    KNOWN = OWN + OWN_DESCRIPTORS * Own.BYTES
    RESERVED = KNOWN + KNOWN_FILES * Known.BYTES  # A word for each window that it has reserved lately.
    METRICS = RESERVED + 8 * RESERVED_WINDOWS
    BYTES = 28 << 10


assert Worker.REQUEST + Request.BYTES <= Worker.OWN
assert Worker.METRICS + Metrics.BYTES <= Worker.BYTES


class Handle(IntEnum):
    """What workers know of an inode."""

    # Written by the session.
    SERIAL = 0  # Different for every opening of a file; 0 before the first, and a negative errno after each.
    READ_FD = 8  # Or -1, like the next three.
    WRITE_FD = 16
    DIRECT_FD = 24  # For reads with O_DIRECT.
    SIDECAR_FD = 32
    PREAD = 40  # The address of its store's function, like the next.
    PWRITE = 48
    # Written by the one worker that claims MAPPING, and cleared by the session once no worker uses the inode.
    MAPPING = 56  # Its address; or 0 before any worker has tried, or NO_MAPPING.
    MAPPED_BYTES = 64
    MAPPED_CTIME_NS = 72  # If not 0, the mapping shows the file only for as long as this is its ctime.
    # Added to atomically, by any worker.
    JOBS = 80  # Those that use one of its descriptors.
    BYTES = 128


NO_MAPPING = -1  # It is being made, or cannot be. This is also what a failed `mmap` returns.
