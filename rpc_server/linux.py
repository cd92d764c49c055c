"""What Linux has and some builds of Python lack: conda's are made against the headers of a very old Linux."""

import ctypes
import fcntl
import os

RWF_NOWAIT = 8

_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS, _F_GET_SEALS = 1033, 1034
_F_SEAL_SEAL, _F_SEAL_SHRINK, _F_SEAL_GROW = 1, 2, 4

_libc = ctypes.CDLL(None, use_errno=True)


def sealed_memory(size_bytes: int) -> int:
    """A new memfd, whose size can never change."""
    fd = _libc.memfd_create(b"gpufs", _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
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
