"""What Linux has and Python lacks, or some builds of it: conda's are made against the headers of a very old Linux."""

import contextlib
import ctypes
import errno
import fcntl
import os
import platform
import resource
import struct
import sys
import threading
from collections.abc import Iterator

from rpc_server.wire.file_io import os_error

IS_ARM = platform.machine() == "aarch64"  # Otherwise it is x86-64: see `check_machine`.
RWF_NOWAIT = 8
CLOCK_REALTIME_COARSE = 5  # The clock that stamps files.
# The magic numbers of file systems.
EXT4, XFS, BTRFS, TMPFS, OVERLAYFS = 0xEF53, 0x58465342, 0x9123683E, 0x01021994, 0x794C7630
# Those whose files get their times from this machine's clock. Any other may have a server with a clock of its own.
LOCAL_FILE_SYSTEMS = (
    *(EXT4, XFS, BTRFS, TMPFS, OVERLAYFS),
    *(0x2FC12FC1, 0xF2F52010, 0xCA451A4E),  # ZFS, F2FS and bcachefs.
    *(0x858458F6, 0x73717368, 0xE0F5E1E2),  # ramfs, SquashFS and EROFS.
)

_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS, _F_GET_SEALS = 1033, 1034
_F_SEAL_SEAL, _F_SEAL_SHRINK, _F_SEAL_GROW = 1, 2, 4
_F_OFD_GETLK, _F_OFD_SETLK = 36, 37
_FLOCK = struct.Struct("hhqqi4x")
_SET_ROBUST_LIST = 99 if IS_ARM else 273
_SCHED_SETATTR = 274 if IS_ARM else 314
_COPY_FILE_RANGE = 285 if IS_ARM else 326
_SCHED_ATTR = struct.Struct("II8xi4xQ16x")  # Its size, the policy, the nice value and the slice.

# They take a page's space at its fault, and keep no other copy.
FOR_MAPPED_STORES = EXT4, XFS, BTRFS, TMPFS, OVERLAYFS

c_library = ctypes.CDLL(None, use_errno=True)


def syscall(*arguments: int | bytes) -> int:
    """Make a system call by its number, which comes first. Raises OSError."""
    result: int = c_library.syscall(*(ctypes.c_long(each) if isinstance(each, int) else each for each in arguments))
    if result < 0:
        raise os_error(ctypes.get_errno())
    return result


def check_machine() -> None:
    """Raise unless the server knows this CPU's system calls and C structures, which it spells out."""
    if platform.machine() not in ("x86_64", "aarch64"):
        raise OSError(errno.ENOTSUP, f"gpufs runs on x86-64 and AArch64, and this machine is {platform.machine()}")


def file_system(fd: int) -> int:
    """The magic number of a descriptor's file system, or 0."""
    status = (ctypes.c_int64 * 16)()  # struct statfs, whose first word is the magic number.
    return int(status[0]) if c_library.fstatfs(fd, status) == 0 else 0


def is_in_memory(fd: int) -> bool:
    """Whether a descriptor's file is on tmpfs."""
    return file_system(fd) == TMPFS


def sealed_memory(size_bytes: int) -> int:
    """Make a memfd whose size can never change."""
    fd = c_library.memfd_create(b"gpufs", _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
    if fd < 0:
        raise OSError(ctypes.get_errno(), f"memfd_create: {os.strerror(ctypes.get_errno())}")
    try:
        os.ftruncate(fd, size_bytes)
        fcntl.fcntl(fd, _F_ADD_SEALS, _F_SEAL_SHRINK | _F_SEAL_GROW | _F_SEAL_SEAL)
    except BaseException:
        os.close(fd)
        raise
    return int(fd)


def cannot_shrink(memory_fd: int) -> bool:
    return bool(fcntl.fcntl(memory_fd, _F_GET_SEALS) & _F_SEAL_SHRINK)


def copy_file_range(source_fd: int, target_fd: int, count: int, source_offset: int, target_offset: int) -> int:
    """As `os.copy_file_range`."""
    offsets = (ctypes.c_int64 * 2)(source_offset, target_offset)
    address = ctypes.addressof(offsets)
    while True:
        with contextlib.suppress(InterruptedError):
            return syscall(_COPY_FILE_RANGE, source_fd, address, target_fd, address + 8, count, 0)


def prepare_process() -> None:
    """Ready a server's process for a quick start and many open files. Call it before importing NumPy and Numba."""
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    sys.modules.setdefault("scipy", None)  # type: ignore[arg-type]  # Numba would spend a third of the start on it.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def ask_for_slice(slice_ns: int) -> None:
    """Ask that this thread's share of a CPU come in slices of this length. Linux before 6.12 ignores the length."""
    with contextlib.suppress(OSError):  # A sandbox may forbid the call, and a real-time policy has no slice to set.
        policy, nice = os.sched_getscheduler(0), os.getpriority(os.PRIO_PROCESS, 0)
        syscall(_SCHED_SETATTR, 0, _SCHED_ATTR.pack(_SCHED_ATTR.size, policy, nice, slice_ns), 0)


@contextlib.contextmanager
def marked_alive(address: int) -> Iterator[None]:
    """Keep this thread's id in a word, which Linux clears if the process dies. That needs no thread of anyone's.

    The word is a robust futex. A pthread mutex would do the same, but keeps pointers beside it, where a client could
    spoil them. The thread can hold no robust mutex of libc's afterwards.
    """
    words = (ctypes.c_int64 * 4)()  # struct robust_list_head, then the list's one entry.
    head = ctypes.addressof(words)
    entry = head + 24
    words[:] = [entry, address - entry, 0, head]
    if c_library.syscall(*map(ctypes.c_long, (_SET_ROBUST_LIST, head, 24))):
        raise OSError(ctypes.get_errno(), "this system has no robust futexes")
    owner = ctypes.c_uint32.from_address(address)
    owner.value = threading.get_native_id()
    try:
        yield
    finally:
        owner.value = 0
        c_library.syscall(*map(ctypes.c_long, (_SET_ROBUST_LIST, 0, 24)))


def set_byte_lock(fd: int, kind: int, byte: int, count: int = 1) -> None:
    """Lock bytes for this open file description, or release them with F_UNLCK. Raises OSError, and never waits."""
    fcntl.fcntl(fd, _F_OFD_SETLK, _FLOCK.pack(kind, os.SEEK_SET, byte, count, 0))


def blocking_lock_start(fd: int, kind: int, byte: int, count: int = 1) -> int | None:
    """The first byte of a lock that stands in the way of this one, or None if none does."""
    wanted = _FLOCK.pack(kind, os.SEEK_SET, byte, count, 0)
    held, _, start, _, _ = _FLOCK.unpack(fcntl.fcntl(fd, _F_OFD_GETLK, wanted))
    return None if held == fcntl.F_UNLCK else int(start)
