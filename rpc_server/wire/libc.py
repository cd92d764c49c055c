"""The system calls that compiled code makes. A `scratch` argument is the address of 256 bytes for the call's use."""

import resource
from enum import IntEnum
from typing import Any

from numba.core import cgutils
from numba.types import ExternalFunction, int32, int64, void

from rpc_server.wire.linux import IS_ARM
from rpc_server.wire.native import Address, get, inner, operation
from rpc_server.wire.stamps import SECOND_NS

SCRATCH_BYTES = 256

_FSTAT = 80 if IS_ARM else 5  # libc's is a slower call, or in old versions no symbol at all.
_SECTOR_BYTES = 512


class _Stat(IntEnum):
    SIZE = 48
    SECTORS = 64
    MTIME_S = 88
    MTIME_NS = 96
    CTIME_S = 104
    CTIME_NS = 112


class Usage(IntEnum):
    """Offsets in struct rusage."""

    MAJOR_FAULTS = 72
    WAITS = 128  # Voluntary context switches.


# A C int must be declared as int32, or -1 reads as 4294967295.
clock_gettime = ExternalFunction("clock_gettime", int32(int32, int64))
close = ExternalFunction("close", int32(int32))
eventfd_read = ExternalFunction("eventfd_read", int32(int32, int64))
eventfd_write = ExternalFunction("eventfd_write", int32(int32, int64))
fadvise = ExternalFunction("posix_fadvise", int32(int32, int64, int64, int32))
fallocate = ExternalFunction("fallocate", int32(int32, int32, int64, int64))
fstatfs = ExternalFunction("fstatfs", int32(int32, int64))
futimens = ExternalFunction("futimens", int32(int32, int64))
getrlimit = ExternalFunction("getrlimit", int32(int32, int64))
getrusage = ExternalFunction("getrusage", int32(int32, int64))
longjmp = ExternalFunction("_longjmp", void(int64, int32))
lseek = ExternalFunction("lseek", int64(int32, int64, int32))
madvise = ExternalFunction("madvise", int32(int64, int64, int32))
memcmp = ExternalFunction("memcmp", int32(int64, int64, int64))
mincore = ExternalFunction("mincore", int32(int64, int64, int64))
mmap = ExternalFunction("mmap", int64(int64, int64, int32, int32, int32, int64))
munmap = ExternalFunction("munmap", int32(int64, int64))
open = ExternalFunction("open", int32(int64, int32))
poll = ExternalFunction("poll", int32(int64, int64, int32))
pread = ExternalFunction("pread", int64(int32, int64, int64, int64))
preadv2 = ExternalFunction("preadv2", int64(int32, int64, int32, int64, int32))
pwrite = ExternalFunction("pwrite", int64(int32, int64, int64, int64))
raise_signal = ExternalFunction("raise", int32(int32))
read = ExternalFunction("read", int64(int32, int64, int64))
sched_yield = ExternalFunction("sched_yield", int32())
signal = ExternalFunction("signal", int64(int32, int64))
syscall = ExternalFunction("syscall", int64(*[int64] * 7))
usleep = ExternalFunction("usleep", int32(int32))
write = ExternalFunction("write", int64(int32, int64, int64))


@operation(int64, int64, int64)
def proc_path(builder: Any, fd: Any, scratch: Any) -> Any:
    """Write the path under /proc that opens a descriptor's file again, and return its address."""
    buffer = builder.inttoptr(scratch, cgutils.voidptr_t)
    cgutils.snprintf(builder, buffer, cgutils.intp_t(SCRATCH_BYTES), "/proc/self/fd/%ld", fd)
    return scratch


@inner
def clock_ns(clock: int, scratch: Address) -> int:
    clock_gettime(clock, scratch)
    return get(scratch) * SECOND_NS + get(scratch + 8)


@inner
def file_system(fd: int, scratch: Address) -> int:
    """The magic number of a descriptor's file system, or 0."""
    return get(scratch) if fstatfs(fd, scratch) == 0 else 0


@inner
def file_status(fd: int, scratch: Address) -> tuple[int, int, int]:
    """The file's size, or -1; its ctime; and the bytes allocated to it."""
    if syscall(_FSTAT, fd, scratch, 0, 0, 0, 0):
        return -1, 0, 0
    ctime_ns = get(scratch + _Stat.CTIME_S) * SECOND_NS + get(scratch + _Stat.CTIME_NS)
    return get(scratch + _Stat.SIZE), ctime_ns, get(scratch + _Stat.SECTORS) * _SECTOR_BYTES


@inner
def size_and_mtime(fd: int, scratch: Address) -> tuple[int, int]:
    """The file's size, or -1; and its mtime."""
    size = file_status(fd, scratch)[0]
    return size, get(scratch + _Stat.MTIME_S) * SECOND_NS + get(scratch + _Stat.MTIME_NS)


@inner
def soft_limit(kind: int, scratch: Address) -> int:
    """The process's limit on a resource. It is negative if there is none."""
    return get(scratch) if getrlimit(kind, scratch) == 0 else -1


@inner
def thread_usage(field: Usage, scratch: Address) -> int:
    getrusage(resource.RUSAGE_THREAD, scratch)
    return get(scratch + field)
