"""The server's private memory, as its compiled threads address it."""

from enum import IntEnum

from rpc_server.wire.libc import SCRATCH_BYTES
from rpc_server.wire.native import LINE_BYTES
from rpc_server.wire.protocol import MAX_EXTENTS, MAX_SLOTS, WRITE_SLOTS, Layout, Slot, field

REOPENED_FILES = 16
KNOWN_FILES = 256
RESERVED_WINDOWS = 509
LATENCY_BUCKETS = 256
ERRNOS = 144
WRITE_MAPPINGS = 6
NO_MAPPING = -1  # It is being made, or cannot be. This is also what a failed `mmap` returns.


class Source(IntEnum):
    """How a file is read. That depends on the store that opened it."""

    HOST_FILE = 0  # Its fds are descriptors, so a worker with a `Runner` may use any system call on them.
    BLOCKING = 1  # Only by its store's `pread`, which may wait.
    FETCHING = 2  # By its store's `pread`, which gives EAGAIN for bytes that a job must first have the store fetch.
    SHARDS = 3  # As BLOCKING, but its fd is a `table.Head`, which leads to mappings of host files.


class Runner(IntEnum):
    """What runs a worker's jobs for host files."""

    NONE = 0  # So it makes none, and calls only the store's functions.
    URING = 1
    THREADS = 2


class Handle(Layout):
    """What workers know of an inode."""

    # Written by the session.
    SERIAL = field()  # Different for every opening of a file; 0 before the first, and a negative errno after each.
    SOURCE = field()
    READ_FD = field()  # Or -1, like the next four.
    WRITE_FD = field()
    DIRECT_FD = field()  # For reads with O_DIRECT.
    SIDECAR_FD = field()
    DISPATCHER_FD = field()  # The pipe that takes jobs to a fetching store.
    PREAD = field()  # The address of its store's function, or 0, like the next three.
    PWRITE = field()
    WRITE_TOGETHER = field()
    FORGET = field()
    RECORD = field()  # The address of its `write_log.Record`, or 0.
    # Written by the one worker that claims MAPPING, and cleared by the session once no worker uses the inode.
    MAPPING = field()  # Its address; or 0 before any worker has tried, or NO_MAPPING.
    MAPPED_BYTES = field()
    MAPPED_CTIME_NS = field()  # If not 0, the mapping shows the file only for as long as this is its ctime.
    # Set by compare and swap, by any worker, and cleared likewise. Each is as MAPPING, with `write_mapping_bytes`.
    WRITE_MAPPINGS = field(8 * WRITE_MAPPINGS)
    # Added to atomically, by any worker.
    JOBS = field()  # Those that use one of its descriptors.
    BYTES = field(0, align=LINE_BYTES)


class Reopened(Layout):
    """A worker's private descriptor for a file that it reads often."""

    SERIAL = field()  # Of the file's handle.
    INODE = field()
    USES = field()
    FD = field()  # 0 until the file has proved busy. The server's descriptor 0 is never a file of the mount.
    BYTES = field(0)


class Known(Layout):
    """What a worker has learnt about a file. Unlike a `Reopened`, this outlasts parking."""

    SERIAL = field()  # Of the file's handle.
    WAITS = field()  # The file system refuses RWF_NOWAIT.
    HITS = field()  # Reads in a row that did not wait for the disk.
    SETBACKS = field()  # Times that the mapping proved cold, or could not be had.
    USABLE_BYTES = field()  # Of the mapping. 0 while the worker does not use it.
    SIZE = field()  # With the next: what the file had when the worker began to use the mapping.
    ALLOCATED = field()  # 0 unless it is on tmpfs.
    SETTLED_CTIME_NS = field()  # See `mapped/reads.py`.
    PRESUMED_COLD = field()  # With WAITS: the reads to defer before it looks again whether reads wait.
    # For shards, that counts the requests that are to ask for their pages first.
    REFUSES_DIRECT = field()  # The file could be opened with O_DIRECT, but not read.
    WARM_STORES = field()  # Requests in a row whose rows were stored without waiting for the disk.
    SLOW_PWRITES = field()  # How many more of its short ones have been slow than quick, lately.
    BYTES = field(0)


class Request(Layout):
    """A request for file data that a worker has taken."""

    SLOT = field(Slot.REQUEST_END)  # A copy of the warp's words, which the client cannot change.
    RING = field()  # The one that it came on.
    ENTRY = field()
    STAGING = field()  # The address of its slot's.
    STATUS = field()
    UNFINISHED = field()  # Of a kept request: its jobs, and one more until the last of them has been queued.
    TAKEN_NS = field()
    CHECKSUMS = field()  # Where they go, for a FORGET or a READ_WITH_CHECKSUMS, which is a READ here; else 0.
    IS_PREFETCH = field()  # That too is a READ here.
    RESULTS = field(8 * MAX_EXTENTS)
    BYTES = field(0)


class Job(Layout):
    """One call that may wait: the read or the fetch of a run, or a piece of a hint."""

    NEXT = field()  # In the list of free jobs, or of finished ones.
    # The call.
    FD = field()
    OFFSET = field()
    LENGTH = field()
    BUFFER = field()  # 0 for a hint.
    RESULT = field()  # A count or a negative errno. This and NEXT are all that another thread writes.
    # What is needed afterwards.
    WORKER = field()
    HANDLE = field()
    REQUEST = field()
    FIRST = field()  # The run's first extent.
    SIZE = field()  # A host file's before the read, like the next.
    CTIME_NS = field()
    BOUNCE = field()  # The job's aligned buffer, in a session with direct I/O.
    DONE = field()  # Of a fetch: the run's bytes that are staged, or minus the bytes of its checksums that are not yet.
    BYTES = field(0, align=LINE_BYTES)


class Uring(Layout):
    """A worker's io_uring. All but the first two are addresses in the memory that it shares with Linux."""

    FD = field()
    ENTRIES = field()  # Of the submission queue, a power of two. The completion queue has twice as many.
    SUBMISSIONS = field()
    SUBMISSION_HEAD = field()
    SUBMISSION_TAIL = field()
    COMPLETIONS = field()
    COMPLETION_HEAD = field()
    COMPLETION_TAIL = field()
    BYTES = field(0)


class Total(Layout):
    """A worker's running totals. A *read* is one run: extents that continue each other in the file and in staging."""

    MAPPED_REQUESTS = field()  # Answered from a mapping.
    MAPPED_REDONE = field()  # Copied from one, and then read again because the file had changed.
    MAPPED_FAULTS = field()  # Those of them that raised SIGBUS.
    MAPPED_COLD = field()  # Times that a mapping was left because it waited for the disk.
    # Reads, by the path that gave their bytes.
    MAPPED_READS = field()
    PREAD_READS = field()
    URING_READS = field()
    THREAD_READS = field()
    DIRECT_READS = field()  # Those of the last two that bypassed the host's page cache.
    BOUNCED_READS = field()  # Those of them that were not aligned.
    QUEUED_REDONE = field()  # Reads that were queued, and then done again by `pread`.
    # Writes.
    MAPPED_WRITES = field()  # Rows and stretches that were stored into a mapping.
    STORE_FAULTS = field()  # Copies into one that raised SIGBUS.
    COLD_ROWS = field()  # Rows whose pages were asked of the disk ahead of their stores.
    # Hints.
    HINTS = field()  # Passed on to Linux or to a store.
    HINTS_DROPPED = field()  # Overwritten, malformed, or of no use.
    BYTES = field(0)


class Metrics(Layout):
    """What `metrics.py` counts."""

    BYTES_READ = field()
    BYTES_WRITTEN = field()
    LATENCIES = field(8 * LATENCY_BUCKETS)
    ERRORS = field(8 * ERRNOS)
    BYTES = field(0)


class Worker(Layout):
    # Set before it serves.
    SHARED = field()  # The address of the shared memory.
    RING = field()  # Its number.
    RINGS = field()  # How many the mount has, with ring 0. Their workers lie in a row.
    FIRST_SLOT = field()
    END_SLOT = field()
    STAGE_BYTES = field()
    STAGING_STRIDE = field()
    HANDLES = field()  # The address of the handle table.
    INODES = field()
    WAKE_FD = field()  # An eventfd.
    GUARD = field()  # The address of the thread's `sigbus.Guard`, or 0.
    RUNNER = field()
    JOB_PIPE = field()  # To its threads.
    FD_CEILING = field()  # As `Store.fd_ceiling`.
    # Written by the session.
    STOP = field()
    CLIENT_FD = field()  # A socket that hangs up when the client ends, or -1.
    # Changed by compare and swap, by any worker.
    HEAD = field(align=LINE_BYTES)  # The sequence of the last entry taken from its ring.
    PARKED = field(align=LINE_BYTES)
    PASSED_TAIL = field(align=LINE_BYTES)  # How many writes have been passed to it.
    PASSED = field(8 * MAX_SLOTS, align=LINE_BYTES)  # Their entries and rings, in a circle. 0 is a free place.
    # The waker's.
    SEEN_WAITING = field(align=LINE_BYTES)  # The next entry of its ring, at the last look.
    # Written by the worker.
    PASSED_HEAD = field(align=LINE_BYTES)  # How many of the passed writes it has taken.
    USING = field(align=LINE_BYTES)  # One more than the inode whose descriptor is in use, or 0.
    WRITTEN = field()  # The bytes that the request in hand has written.
    SERIAL = field()  # Of the handle that was last borrowed.
    DONE = field()  # As Job.DONE, for the run that is about to become a job.
    TAKEN = field()  # A count of its requests.
    LAST_HELPED = field()  # The other ring from which it last took a request.
    POLLS = field()  # Those in a row that found nothing. This and the next four are for `pacing.py`.
    WORKED_NS = field()
    NEEDED_NS = field()
    BUSY_SINCE_NS = field()  # When it was last idle, or last looked for a backlog.
    SLICE_BEGAN_NS = field()
    CLIENT_SEEN_NS = field()  # When the client was last known to be there.
    HELD = field()  # The writes that it has taken and not begun. This and the next are for `held_writes.py`.
    HELD_RUNS = field()
    MAJOR_FAULTS = field()  # The thread's, when it last looked.
    FREE_JOBS = field()  # The head of a list, like the next.
    FREE_REQUESTS = field()
    JOBS = field()  # Those that are not free.
    HINT_JOBS = field()  # Those of them that are for hints.
    HINT_HEAD = field()  # The sequence of the last hint taken.
    HINT_INODE = field()  # With the next two: what is left of that hint.
    HINT_OFFSET = field()
    HINT_END = field()
    # Changed by compare and swap, by the worker and by those who run its jobs.
    FINISHED_JOBS = field(align=LINE_BYTES)
    # The worker's alone.
    URING = field(Uring.BYTES, align=LINE_BYTES)
    TOTALS = field(Total.BYTES)
    SCRATCH = field(SCRATCH_BYTES, align=LINE_BYTES)
    REQUEST = field(Request.BYTES)
    STRETCHES = field(32 * MAX_EXTENTS)  # For `mapped/shards.py`.
    REOPENED = field(REOPENED_FILES * Reopened.BYTES, align=LINE_BYTES)
    KNOWN = field(KNOWN_FILES * Known.BYTES)
    RESERVED = field(8 * RESERVED_WINDOWS)  # A word for each window that it has reserved lately.
    METRICS = field(Metrics.BYTES)
    HELD_REQUESTS = field(WRITE_SLOTS * Request.BYTES)
    HELD_TABLE = field(WRITE_SLOTS * MAX_EXTENTS * 24)  # Their runs, as `Store.write_together_address` says.
    BYTES = field(0, align=LINE_BYTES)
